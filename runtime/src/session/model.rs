//! Code and weights that are loaded once, and shared by every thread that runs them.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use kernym_format::WeakMap;
use kernym_format::files::InUse;
use kernym_format::manifest::{Machine, Manifest, Open};

use crate::artifact::Artifact;
use crate::backend::Code;
use crate::cpu::CpuCode;
use crate::cuda::CudaCode;
use crate::error::Result;
use crate::options::SessionOptions;
use crate::plan::Planner;
use crate::tools::{Allocation, Hooks};

/// An artifact's code and weights in memory. Clones are cheap, and share them. Models that have
/// equal weights share those too.
///
/// Each thread runs the model through a [`Session`](crate::Session) of its own, and none waits for another.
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
pub struct LoadedModel(pub(crate) Arc<ModelState>);

pub(crate) struct ModelState {
    pub(crate) manifest: Manifest,
    pub(crate) planner: Planner,
    pub(crate) hooks: Option<Hooks>,
    pub(crate) threads: Option<NonZeroUsize>,
    pub(crate) gpu: usize,
    pub(super) seed: u64,
    /// How many random numbers its sessions have drawn.
    pub(super) draws: AtomicU64,
    /// For each formula, the last found size that it depends on.
    pub(super) last_found: Vec<Option<usize>>,
    /// Declared before `code`, so that tools are told of the weights' release before they are
    /// freed.
    _weights: Vec<Arc<Option<Allocation>>>,
    pub(crate) code: Arc<dyn Code>,
    _in_use: InUse,
}

impl LoadedModel {
    /// Loads `artifact` on the target that it was compiled for.
    pub fn load(artifact: &Artifact, options: &SessionOptions) -> Result<Self> {
        let manifest = artifact.manifest().clone();
        let hooks = Hooks::new(&manifest, options)?;
        let (code, streams): (Arc<dyn Code>, _) = match &manifest.machine {
            Machine::Cpu { .. } => (Arc::new(CpuCode::load(artifact, options)?), 1),
            Machine::Cuda { arch } => {
                (Arc::new(CudaCode::load(artifact, arch, options)?), options.streams.get())
            }
        };
        // The host waits between stretches of kernels, and their memory counts on a single order.
        let planner =
            Planner::new(&manifest, if manifest.steps().is_empty() { streams } else { 1 });
        let announce = |hooks| announce_weights(hooks, &manifest, &*code);
        let _weights = hooks.as_ref().map(announce).unwrap_or_default();
        Ok(Self(Arc::new(ModelState {
            seed: options.seed,
            draws: AtomicU64::new(0),
            last_found: manifest.open.as_ref().map(Open::last_found).unwrap_or_default(),
            manifest,
            planner,
            hooks,
            threads: options.threads,
            gpu: options.gpu,
            _weights,
            code,
            _in_use: artifact.files.in_use(),
        })))
    }

    /// The manifest of the artifact that was loaded.
    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    /// The number of the GPU that it runs on, if it is for one.
    pub fn gpu(&self) -> Option<usize> {
        matches!(self.0.manifest.machine, Machine::Cuda { .. }).then_some(self.0.gpu)
    }
}

/// Tells tools of each weight file in memory, once however many models share it.
fn announce_weights(
    hooks: &Hooks,
    manifest: &Manifest,
    code: &dyn Code,
) -> Vec<Arc<Option<Allocation>>> {
    /// By address and size.
    static ANNOUNCED: WeakMap<(u64, u64), Option<Allocation>> = WeakMap::new();

    let announce = |(file, bytes)| {
        let key @ (address, _) = (code.weights_address(file), bytes);
        let new = || ANNOUNCED.share(key, hooks.allocated(c"kernym::weights", address, bytes));
        ANNOUNCED.get(&key).unwrap_or_else(new)
    };
    manifest.weight_files().into_values().enumerate().map(announce).collect()
}

impl fmt::Debug for LoadedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadedModel")
            .field("machine", &self.0.manifest.machine)
            .field("kernels", &self.0.manifest.kernels.len())
            .field("is_open", &self.0.manifest.open.is_some())
            .finish_non_exhaustive()
    }
}
