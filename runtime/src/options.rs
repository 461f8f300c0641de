//! How to run an artifact.

use std::num::NonZeroUsize;
use std::path::PathBuf;

/// How to run an artifact. Each target ignores the options of the other.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionOptions {
    /// CPU: how many threads compute for each session, the caller included. The default is one
    /// for each core.
    pub threads: Option<NonZeroUsize>,
    /// CUDA: whether a run is replayed as a graph, the default, or launched kernel by kernel.
    pub graph: bool,
    /// CUDA: how many independent branches may run at once. The default is 1; at most 32 are used.
    pub streams: NonZeroUsize,
    /// A folder in which to keep assembled CUDA kernels, and the copies of a CPU library and its
    /// weights that are mapped. By default nothing is kept and the artifact's own files are mapped,
    /// so they must not be overwritten in place while the model is loaded.
    pub cache_dir: Option<PathBuf>,
    /// Shows profilers and tools only the kernels with this symbol or within this layer, where
    /// `*` stands for any text. If there are none, it picks those whose names contain the pattern.
    pub focus: Option<String>,
    /// CUDA: which of the visible GPUs to run on. The default is 0.
    pub gpu: usize,
    /// CUDA: runs under another profiler, such as nsys, just as with none. There are then no NVTX
    /// ranges, and the profiler's time for a kernel that starts early includes its wait.
    pub real_run: bool,
    /// CUDA: makes a fault fail a device-side assertion, as PyTorch's own kernels do, so that a run
    /// need not wait to learn of one. The next wait then fails, and the GPU's context is lost.
    pub asserts: bool,
    /// CPU: starts no threads, so a run has only those that
    /// [`Session::with_threads`](crate::Session::with_threads) brings, up to `threads`.
    pub borrows_threads: bool,
    /// Starts the random numbers of the model's operators. Each run takes the next ones, so the same
    /// seed gives the same series of results. The default is 0.
    pub seed: u64,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            threads: None,
            graph: true,
            streams: NonZeroUsize::MIN,
            cache_dir: None,
            focus: None,
            gpu: 0,
            real_run: false,
            asserts: false,
            borrows_threads: false,
            seed: 0,
        }
    }
}
