//! A tensor compiler whose kernels are named for the layers that they compute.
//!
//! A [`Model`] is planned, which names its kernels; the plan is written as an [`Artifact`]; a
//! [`Session`] runs that; and a [`Tracer`] reads back the names of the kernels that really ran.
//!
//! ```
//! use kernym::{Cache, Dimensions, Model, Options, Session, SessionOptions, Tracer};
//!
//! let model = Model::open("examples/tiny_encoder.onnx", &Dimensions::default())?;
//! # let folder = tempfile::tempdir()?;
//! let artifact = Cache::at(folder.path()).compile(&model, &Options::default())?;
//! let mut session = Session::new(&artifact, &SessionOptions::default())?;
//! session.seed_missing_inputs(0)?;
//!
//! let mut tracer = Tracer::start(&mut session)?;
//! tracer.run()?;
//! let trace = tracer.stop()?;
//! assert!(trace.names().any(|name| name == "layers_1_mlp_up_compute_matmul_add_gelu"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Request`] does the first steps in one call, from a path, ONNX bytes or a program's text. The
//! command line and the Python package are both built on it.

// The command line imports this crate by name, as any other client does.
extern crate self as kernym;

mod cache;
#[doc(hidden)]
pub mod cli;
mod description;
mod error;
mod escape;
mod read_files;
mod request;
mod setting;
mod snapshot;
mod threads;
mod tune;

pub use cache::Cache;
pub use description::{Description, Explanation, OpenDimension};
pub use error::{Conflict, Error, catch_panic};
pub use kernym_compiler::{
    Arch, CacheSettings, Device, Dimensions, GpuResources, Isa, KernelInfo, Model, Note, Options,
    Plan, Quantization, Stage, Target,
};
pub use kernym_naming::{Origin, Removed, Source, Symbol};
pub use kernym_runtime::manifest::{Precision, Schedule, Shaped, SizeError, Sizes, Work};
pub use kernym_runtime::monitor::{self, Monitor};
pub use kernym_runtime::{
    Address, Artifact, DType, KeyValueCache, Lent, LoadedModel, Session, SessionOptions, Tensor,
    Trace, Tracer, numpy,
};
pub use request::{Event, ModelSource, Opened, Purpose, Request, Settings, present_gpu};
pub use setting::{Setting, Spelling, TargetKind};

pub mod dsl {
    //! The compute DSL. It says what a task computes, and leaves how to the schedule.
    //!
    //! A [`Task`] has inputs and named compute nodes. Each node gives one element of a tensor as an
    //! [`Expr`] of its [`Index`]es, or is a scan, a scatter or a sort of such elements.

    pub use kernym_compiler::dsl::{Expr, Index, Order, Reduction, Task};

    /// Builds a [`Task`], node by node.
    pub type TaskBuilder = kernym_compiler::dsl::TaskBuilder<usize>;
    /// An input or compute node of the task that is being built.
    pub type TensorRef = kernym_compiler::dsl::TensorRef<usize>;
}

/// What the command line, the Python package and the benchmarks share. This is not a stable API.
#[doc(hidden)]
pub mod client {
    pub use kernym_compiler::{AtenGraph, Error as CompileError, onnx};

    pub use crate::read_files::ReadFiles;
    pub use crate::request::{EXPORT_READER, parse};
    pub use crate::snapshot::{Change, Snapshot};
    pub use crate::threads::on_new_threads;
    pub use crate::tune::Sample;
}

/// The symbols of the model at `path`, one a line in launch order, as `kernym names` prints them.
///
/// This is for snapshot tests: `insta::assert_snapshot!(kernym::symbols("model.onnx")?)`.
pub fn symbols(path: impl AsRef<std::path::Path>) -> Result<String, Error> {
    let model = Model::open(path, &Dimensions::default())?;
    let plan = model.plan(&Options::default())?;
    Ok(plan.kernels().iter().map(|kernel| format!("{}\n", kernel.symbol)).collect())
}
