//! The format of kernym's artifacts, which the compiler writes and the runtime reads.
//!
//! An artifact is a folder that a [`manifest`] describes. This crate defines the manifest, parses
//! and validates it, and checks the other files against it. It is the only code that knows which
//! versions of the format exist. It also defines the types that a manifest refers to: [`DType`],
//! [`Tensor`] and [`Arch`].
//!
//! ```
//! use kernym_format::manifest::{MANIFEST_FILE, Manifest};
//!
//! # let folder = std::path::Path::new("../tests/formats/artifact-1/cuda");
//! let path = folder.join(MANIFEST_FILE);
//! let manifest = Manifest::from_json(&std::fs::read(&path)?, &path)?;
//! for kernel in &manifest.kernels {
//!     println!("{} belongs to {:?}", kernel.symbol, kernel.layer);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Of kernym's crates it uses only `kernym-naming`. It must never depend on the compiler, the
//! runtime, LLVM or CUDA. Programs that run artifacts get these types through `kernym-runtime`.

mod arch;
mod digest;
mod dtype;
mod element;
mod error;
#[doc(hidden)]
pub mod files;
pub mod manifest;
mod narrow;
mod tensor;
mod weak_map;

pub use arch::Arch;
pub use dtype::DType;
pub use element::Element;
pub use error::Error;
pub use narrow::Inexact;
#[doc(hidden)]
pub use narrow::Minifloat;
pub use tensor::{SizeMismatch, Tensor};
#[doc(hidden)]
pub use weak_map::WeakMap;
