//! Everything that can go wrong in the runtime.

use std::io;
use std::path::{Path, PathBuf};

use kernym_format::DType;
use kernym_format::manifest::{FORMAT, SizeError};

/// The result of a runtime operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an artifact could not be loaded, run or traced. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot access {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },

    #[error("{} is not a usable NumPy file: {reason}", path.display())]
    Numpy { path: PathBuf, reason: String },

    #[error(
        "the artifact has format {found}, but this release reads 1 to {FORMAT}; compile it again"
    )]
    Format { found: u64 },

    #[error("the artifact is damaged: {}: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },

    #[error("this processor lacks {}, which the artifact uses; compile it here", missing.join(", "))]
    Processor { missing: Vec<String> },

    #[error("out of {memory} memory: cannot allocate {bytes} bytes")]
    OutOfMemory { memory: &'static str, bytes: u64 },

    #[error("cannot start {threads} threads: {error}")]
    Threads { threads: usize, error: io::Error },

    #[error("the model has no input {name:?}; its inputs are {known:?}")]
    UnknownInput { name: String, known: Vec<String> },

    #[error("the model has no output {name:?}; its outputs are {known:?}")]
    UnknownOutput { name: String, known: Vec<String> },

    #[error("missing inputs: {names:?}")]
    MissingInputs { names: Vec<String> },

    #[error("input {name:?} has shape {found:?}, but the model was compiled for {expected:?}")]
    InputShape { name: String, expected: Vec<usize>, found: Vec<usize> },

    /// The inputs of a model with open dimensions have shapes that it cannot run at, or their
    /// values lead to such a size.
    #[error(transparent)]
    Sizes(SizeError),

    #[error("the model has open dimensions, so the shapes of its inputs must be set first")]
    MissingShapes,

    #[error("input {name:?} has type {found}, but the model takes {expected}")]
    InputType { name: String, expected: DType, found: DType },

    #[error("input {name:?} cannot be converted: {reason}")]
    InexactInput { name: String, reason: kernym_format::Inexact },

    #[error("input {name:?} differs from the values that were compiled in; compile it with these")]
    InputValue { name: String },

    #[error("the artifact is damaged: a step reads buffer {buffer} before anything writes it")]
    Unwritten { buffer: usize },

    #[error(
        "the shapes of this model's outputs depend on data, so they cannot be allocated before it runs"
    )]
    OutputShapesUnknown,

    #[error("there are no outputs to read: no run has succeeded since the inputs were set")]
    NoOutputs,

    /// The cache is as it was, so it can be truncated or given fewer tokens.
    #[error(
        "the cache is full: it has {length} of its {capacity} positions, and the new ones do not fit"
    )]
    CacheFull { length: usize, capacity: usize },

    #[error("the cache cannot be used: {0}")]
    Cache(String),

    /// A kernel met a value that it cannot work with. The session can run again.
    #[error("{fault} (in kernel {symbol})")]
    Fault { symbol: String, fault: String },

    /// The caller stopped a run between two kernels. The session can run again.
    #[error("the run was interrupted")]
    Interrupted,

    #[error("no usable CUDA driver: {reason}")]
    NoDriver { reason: String },

    #[error("there is no GPU {number}; CUDA sees {count}, numbered from 0")]
    NoSuchGpu { number: usize, count: usize },

    #[error("this run cannot be captured in a CUDA graph: {0}")]
    Capture(String),

    #[error("code for {needed} cannot run on this {name} ({found}); compile it for {found}")]
    WrongGpu { name: String, found: String, needed: String },

    #[error(
        "{symbol} needs {needed} bytes of shared memory, and this {name} has {available} for a block; \
         compile the model on this GPU, or for an architecture such as sm_80"
    )]
    TooLittleSharedMemory { symbol: String, name: String, needed: u32, available: u32 },

    #[error("CUDA failed to {action}: {reason}")]
    Cuda { action: String, reason: String },

    #[error(
        "cannot load CUPTI, which tracing on CUDA needs: {reason}. Install the CUDA toolkit or \
         the pip package nvidia-cuda-cupti, or set KERNYM_CUPTI to the path of libcupti.so"
    )]
    NoCupti { reason: String },

    /// Another profiler owns the GPU's records. Running without a tracer still works.
    #[error("the tracer is off, because this process is being profiled by {tool}")]
    OtherProfiler { tool: &'static str },

    #[error("another CUDA tracer is running in this process")]
    TracerBusy,

    #[error("CUPTI failed in {call}: {reason}")]
    Cupti { call: &'static str, reason: String },

    #[error("cannot load the tool in KOKKOS_TOOLS_LIBS: {reason}")]
    Tool { reason: String },

    #[error("there is nothing to focus on: no symbol or layer matches {pattern:?}")]
    NothingInFocus { pattern: String },
}

impl Error {
    /// Names the file in an I/O error, for `map_err`.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { path: path.to_owned(), error }
    }

    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }
}

impl From<kernym_format::Error> for Error {
    fn from(error: kernym_format::Error) -> Self {
        match error {
            kernym_format::Error::Io { path, error } => Self::Io { path, error },
            kernym_format::Error::Version { found } => Self::Format { found },
            kernym_format::Error::Damaged { path, reason } => Self::Damaged { path, reason },
        }
    }
}

impl From<SizeError> for Error {
    fn from(error: SizeError) -> Self {
        if let SizeError::Shape { input, expected, found } = &error
            && let Ok(expected) = expected.iter().map(|size| size.parse()).collect()
        {
            return Self::InputShape { name: input.clone(), expected, found: found.clone() };
        }
        Self::Sizes(error)
    }
}
