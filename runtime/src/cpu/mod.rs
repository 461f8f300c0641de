//! The CPU target: kernels from an ELF library, run by a pool of threads.

mod features;
mod library;
mod pool;
mod region;
mod share;

use std::collections::HashMap;
use std::ffi::c_void;
use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

pub(crate) use features::check_features;
pub(crate) use library::loader_message;
use library::{KernelFn, Library};
use pool::Pool;
use region::Region;
use share::Call;

use crate::backend::Backend;
use crate::manifest::{Launch, WEIGHTS_FILE};
use crate::plan::{Place, Plan};
use crate::trace::{Launched, Recording};
use crate::{Artifact, Error, Result, SessionOptions};

pub(crate) struct CpuBackend {
    pub(crate) steps: Vec<Step>,
    pool: Pool,
    weights: Region,
    arena: Region,
    recorder: Option<Recorder>,
    /// Keeps the code of `steps` loaded. A model with no kernels needs none.
    _library: Option<Library>,
}

/// A launch with nothing left to look up.
pub(crate) struct Step {
    pub(crate) function: KernelFn,
    arguments: Box<[*mut u8]>,
    units: u64,
}

// SAFETY: the arguments point into regions that move to the other thread with the step.
unsafe impl Send for Step {}

impl CpuBackend {
    pub(crate) fn load(artifact: &Artifact, plan: &Plan, options: &SessionOptions) -> Result<Self> {
        let manifest = artifact.manifest();
        let weights = read_weights(artifact)?;
        let arena = Region::new(plan.arena_bytes)?;
        let pointer = |place| match place {
            Place::Weights(offset) => weights.pointer(offset),
            Place::Arena(offset) => arena.pointer(offset),
        };

        let (mut library, mut steps, mut most_scratch) = (None, Vec::new(), 0);
        for (step, kernel) in manifest.kernels.iter().enumerate() {
            let Launch::Cpu { units, scratch_bytes } = kernel.launch else {
                unreachable!("validation matches launches to the machine");
            };
            let library = match &library {
                Some(library) => library,
                None => library.insert(Library::open(artifact.dir())?),
            };
            let arguments = plan.arguments(manifest, step).map(pointer).collect();
            steps.push(Step { function: library.kernel(&kernel.symbol)?, arguments, units });
            most_scratch = scratch_bytes.max(most_scratch);
        }

        let pool = Pool::new(options.threads.map(usize::from), most_scratch)?;
        Ok(Self { steps, pool, weights, arena, recorder: None, _library: library })
    }
}

/// Reads rather than maps the file: its pages would be small, and it could change under us.
fn read_weights(artifact: &Artifact) -> Result<Region> {
    let mut weights = Region::new(artifact.weight_bytes())?;
    if !weights.bytes().is_empty() {
        let path = artifact.dir().join(WEIGHTS_FILE);
        File::open(&path)
            .and_then(|mut file| file.read_exact(weights.bytes_mut()))
            .map_err(Error::io(&path))?;
    }
    Ok(weights)
}

impl Backend for CpuBackend {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.arena.bytes_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()> {
        let (region, offset) = match place {
            Place::Weights(offset) => (&self.weights, offset),
            Place::Arena(offset) => (&self.arena, offset),
        };
        bytes.copy_from_slice(&region.bytes()[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn launch(&mut self) -> Result<()> {
        for step in &self.steps {
            let call = Call { function: step.function, arguments: step.arguments.as_ptr() };
            // SAFETY: the artifact's code is trusted to keep to its manifest, from which these
            // arguments and the pool's scratch memory were sized.
            let mut run = || unsafe { self.pool.run(call, step.units) };
            match &mut self.recorder {
                None => run(),
                Some(recorder) => recorder.record(call.function, run),
            }
        }
        Ok(())
    }

    fn start_recording(&mut self) -> Result<()> {
        self.recorder = Some(Recorder { origin: Instant::now(), calls: Vec::new() });
        Ok(())
    }

    fn stop_recording(&mut self) -> Result<Recording> {
        Ok(self.recorder.take().map(Recorder::finish).unwrap_or_default())
    }
}

/// Notes addresses and times as kernels run, and leaves the slow look-up of names to the end.
struct Recorder {
    origin: Instant,
    calls: Vec<(KernelFn, Duration, Duration)>,
}

impl Recorder {
    fn record(&mut self, function: KernelFn, run: impl FnOnce()) {
        let start = self.origin.elapsed();
        run();
        self.calls.push((function, start, self.origin.elapsed()));
    }

    fn finish(self) -> Recording {
        let mut names = HashMap::new();
        let launches = self.calls.into_iter().map(|(function, start, end)| {
            let address = function as *const c_void;
            let name = names.entry(address).or_insert_with(|| library::name_at(address));
            Launched { name: name.clone(), start, duration: end - start }
        });
        Recording { launches: launches.collect(), dropped: 0 }
    }
}
