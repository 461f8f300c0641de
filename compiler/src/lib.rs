//! The stages of the kernym compiler. Programs should use the `kernym` crate, which has the same
//! items, the runtime and a cache.
//!
//! Each stage has a folder, and `driver.rs` lists them in order. Their IRs are not public. This
//! crate must never depend on the runtime or on cudarc: it only writes artifacts.

mod artifact;
mod aten;
mod constant;
mod device;
mod driver;
pub mod dsl;
mod error;
#[cfg(test)]
mod filetests;
mod fuse;
mod graph;
mod import;
mod kir;
mod llvm;
mod model;
mod name;
mod ops;
mod options;
mod parse;
mod plan;
mod rename;
mod rewrite;
mod schedule;
mod simulate;
mod size;
mod stage;
#[cfg(test)]
mod testing;
mod verify;

#[doc(hidden)]
pub use aten::AtenGraph;
pub use device::{Arch, Device, GpuResources, Isa, Target};
#[doc(hidden)]
pub use device::{Costs, Parameter};
pub use error::Error;
#[doc(hidden)]
pub use import::hosted as onnx;
pub use import::{CacheSettings, Dimensions, Note, Quantization};
pub use model::Model;
pub use name::KernelInfo;
pub use options::Options;
pub use plan::Plan;
#[doc(hidden)]
pub use schedule::{Choices, Decision};
pub use stage::Stage;
#[doc(hidden)]
pub use verify::{Comparison, relative_error};

/// Differs between any two versions of the compiler's source.
#[doc(hidden)]
pub const SOURCE_HASH: &str = env!("COMPILER_SOURCE_HASH");
