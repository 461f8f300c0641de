//! Code and weights that are loaded once, and shared by every thread that runs them.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use crate::backend::Code;
use crate::cpu::CpuCode;
use crate::cuda::CudaCode;
use crate::manifest::{Machine, Manifest};
use crate::plan::Plan;
use crate::tools::{Allocation, Hooks};
use crate::{Artifact, Result, Session};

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
    /// A folder in which to keep assembled CUDA kernels, and the copy of a CPU library that is
    /// loaded. By default nothing is kept, and the artifact's own library is loaded.
    pub cache_dir: Option<PathBuf>,
    /// Shows profilers and tools only the kernels with this symbol or within this layer, where
    /// `*` stands for any text. If there are none, it picks those whose names contain the pattern.
    pub focus: Option<String>,
    /// CUDA: lets a kernel start before the last has ended even in a trace, whose times then
    /// include waiting. It is for the tuner.
    #[doc(hidden)]
    pub overlaps_when_traced: bool,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            threads: None,
            graph: true,
            streams: NonZeroUsize::MIN,
            cache_dir: None,
            focus: None,
            overlaps_when_traced: false,
        }
    }
}

/// An artifact's code and weights in memory. Clones are cheap, and share them.
///
/// Each thread runs the model through a [`Session`] of its own, and none waits for another.
///
/// ```
/// # use kernym_runtime::{Artifact, LoadedModel, SessionOptions};
/// # let folder = "../tests/formats/artifact-1/cpu";
/// let model = LoadedModel::load(&Artifact::open(folder)?, &SessionOptions::default())?;
/// let mut session = model.session()?;
/// let worker = std::thread::spawn(move || {
///     session.seed_missing_inputs(0)?;
///     session.run()?;
///     session.outputs()
/// });
/// let outputs = worker.join().expect("it does not panic")?;
/// # Ok::<(), kernym_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct LoadedModel(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) manifest: Manifest,
    pub(crate) plan: Plan,
    pub(crate) hooks: Option<Hooks>,
    pub(crate) threads: Option<NonZeroUsize>,
    /// Comes before `code`, so that tools hear of the end of the weights before they are freed.
    _weights: Option<Allocation>,
    pub(crate) code: Arc<dyn Code>,
}

impl LoadedModel {
    /// Loads `artifact` on the target that it was compiled for.
    pub fn load(artifact: &Artifact, options: &SessionOptions) -> Result<Self> {
        let manifest = artifact.manifest().clone();
        let hooks = Hooks::new(&manifest, options.focus.as_deref())?;
        let (code, streams): (Arc<dyn Code>, _) = match &manifest.machine {
            Machine::Cpu { .. } => (Arc::new(CpuCode::load(artifact, options)?), 1),
            Machine::Cuda { arch } => {
                (Arc::new(CudaCode::load(artifact, arch, options)?), options.streams.get())
            }
        };
        let plan = Plan::new(&manifest, streams);
        let _weights = hooks.as_ref().and_then(|hooks| {
            hooks.allocated(c"kernym::weights", code.weights_address(), artifact.weight_bytes())
        });
        Ok(Self(Arc::new(Shared {
            manifest,
            plan,
            hooks,
            threads: options.threads,
            _weights,
            code,
        })))
    }

    /// Allocates the inputs, outputs and working memory for one thread's runs.
    pub fn session(&self) -> Result<Session> {
        Session::of(self.clone())
    }

    /// The manifest of the artifact that was loaded.
    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }
}

impl fmt::Debug for LoadedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadedModel")
            .field("machine", &self.0.manifest.machine)
            .field("kernels", &self.0.manifest.kernels.len())
            .field("arena_bytes", &self.0.plan.arena_bytes)
            .finish_non_exhaustive()
    }
}
