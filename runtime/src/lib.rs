//! Runs and traces kernym artifacts on the CPU and on CUDA.
//!
//! An [`Artifact`] is a folder that the compiler wrote. A [`Session`] loads it, plans and allocates
//! all its memory, and runs it; a [`LoadedModel`] shares code and weights among the sessions of
//! many threads. A [`Tracer`] reads back the names of the kernels that really ran, and
//! a [`Monitor`] gives time by layer while a program keeps running.
//!
//! ```
//! use kernym_runtime::{Artifact, Session, SessionOptions, Tracer, numpy};
//!
//! # let folder = "../tests/formats/artifact-1/cpu";
//! # let inputs = "../tests/formats/artifact-1/inputs.npz";
//! # let scratch = tempfile::tempdir()?;
//! # let outputs = scratch.path().join("outputs.npz");
//! let artifact = Artifact::open(folder)?;
//! let mut session = Session::new(&artifact, &SessionOptions::default())?;
//! for (name, tensor) in numpy::read_npz(inputs)? {
//!     session.set_input(&name, &tensor)?;
//! }
//! session.run()?;
//! numpy::write_npz(outputs, &session.outputs()?)?;
//!
//! let mut tracer = Tracer::start(&mut session)?;
//! tracer.run()?;
//! let trace = tracer.stop()?;
//! trace.check(artifact.manifest())?;
//! for kernel in trace.summary() {
//!     println!("{:>10.1?}  {}", kernel.total, kernel.name);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate must never depend on the compiler or on LLVM: the [`manifest`] is all that it knows
//! of them. Nor does it link to CUDA; the driver and CUPTI are loaded when they are first needed.

mod artifact;
mod backend;
mod buffer;
mod cpu;
mod cpu_features;
mod cuda;
mod error;
mod input;
mod key_value_cache;
mod lifetimes;
mod loader;
pub mod monitor;
pub mod numpy;
mod options;
mod order;
#[doc(hidden)]
pub mod pattern;
mod plan;
mod record;
mod session;
mod tools;
pub mod trace;
mod weights;

pub use artifact::Artifact;
pub use cuda::Gpu;
#[doc(hidden)]
pub use cuda::GpuAllocator;
pub use error::{Error, Result};
pub use input::{Conversion, accept_input};
pub use kernym_format::{DType, Element, SizeMismatch, Tensor, manifest};
pub use key_value_cache::KeyValueCache;
pub use monitor::Monitor;
pub use options::SessionOptions;
pub use session::{Address, Allocate, Lent, LoadedModel, Session};
pub use trace::{Trace, Tracer};

/// What `kernym doctor` asks. This is not a stable API.
#[doc(hidden)]
pub mod probe {
    pub use crate::cuda::probe::{cupti_library, driver_version};
    pub use crate::tools::nvtx_is_attached;
}

#[cfg(test)]
mod tests;
