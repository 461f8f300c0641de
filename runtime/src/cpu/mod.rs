//! The CPU target: kernels from an ELF library, run by a pool of threads.

mod library;
mod pool;
mod queue;
mod recorder;
mod region;
mod weights;

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kernym_format::manifest::Launch;
use library::{KernelFn, Library};
pub(crate) use pool::Guests;
use pool::Pool;
use queue::KernelCall;
use recorder::Recorder;
use region::Region;
use weights::{HostWeights, load_weights};

use crate::artifact::Artifact;
use crate::backend::{Backend, Code};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::monitor::Meter;
use crate::options::SessionOptions;
use crate::order::StreamSchedule;
use crate::plan::Place;
use crate::record::{Recording, Scope};

/// A model's kernels and weights in host memory.
pub(crate) struct CpuCode {
    kernels: Vec<KernelFn>,
    /// For each kernel, whether its body is one of the manifest's `merging_bodies`.
    merges: Vec<bool>,
    weights: Vec<HostWeights>,
    threads: Option<usize>,
    borrows_threads: bool,
    /// Each session takes a copy.
    meter: Meter,
    /// Keeps `kernels` loaded. A model with no kernels needs none.
    _library: Option<Library>,
}

pub(crate) struct CpuBackend {
    pub(crate) steps: Vec<Step>,
    pub(crate) committed: Range<usize>,
    pool: Pool,
    arena: Region,
    recorder: Option<Recorder>,
    meter: Meter,
    /// Whether the current run is timed for a monitor.
    is_metered: bool,
    code: Arc<CpuCode>,
}

/// A launch whose function and arguments have been resolved.
pub(crate) struct Step {
    pub(crate) function: KernelFn,
    /// Pointers, and then sizes in the place of pointers.
    arguments: Vec<*mut u8>,
    units: u64,
    scratch_bytes: u64,
}

// SAFETY: the arguments point into regions that the backend owns, or into memory that the caller of
// `run_on` keeps alive.
unsafe impl Send for Step {}

impl CpuCode {
    pub(crate) fn load(artifact: &Artifact, options: &SessionOptions) -> Result<Self> {
        let weights = load_weights(artifact, options.cache_dir.as_deref())?;
        let (mut library, mut kernels) = (None, Vec::new());
        for kernel in &artifact.manifest().kernels {
            let library = match &library {
                Some(library) => library,
                None => library.insert(Library::open(artifact, options.cache_dir.as_deref())?),
            };
            kernels.push(library.kernel(&kernel.symbol)?);
        }
        let threads = options.threads.map(usize::from);
        let manifest = artifact.manifest();
        let merges = manifest.kernels.iter().map(|it| manifest.merging_bodies.contains(&it.body));
        let (merges, meter) = (merges.collect(), Meter::new(manifest));
        let borrows_threads = options.borrows_threads;
        Ok(Self { kernels, merges, weights, threads, borrows_threads, meter, _library: library })
    }
}

impl Code for CpuCode {
    fn weights_address(&self, file: usize) -> u64 {
        self.weights[file].bytes().as_ptr().addr() as u64
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Region::new(bytes)?))
    }

    fn backend(self: Arc<Self>, _order: &StreamSchedule) -> Result<Box<dyn Backend>> {
        Ok(Box::new(CpuBackend::new(self)?))
    }
}

impl CpuBackend {
    fn new(code: Arc<CpuCode>) -> Result<Self> {
        let step = |&function| Step { function, arguments: Vec::new(), units: 0, scratch_bytes: 0 };
        let new_pool = if code.borrows_threads { Pool::for_guests } else { Pool::new };
        let (steps, pool) = (code.kernels.iter().map(step).collect(), new_pool(code.threads)?);
        let (arena, meter) = (Region::new(0)?, code.meter.clone());
        Ok(Self {
            steps,
            committed: 0..0,
            pool,
            arena,
            recorder: None,
            meter,
            is_metered: false,
            code,
        })
    }

    pub(crate) fn guests(&self) -> Option<Guests> {
        self.pool.guests()
    }

    fn pointer(&self, place: Place) -> *mut u8 {
        match place {
            // Validation ensures that no kernel writes to a weight.
            Place::Weights { file, offset } => {
                self.code.weights[file].bytes()[offset as usize..].as_ptr().cast_mut()
            }
            Place::Arena(offset) => self.arena.pointer(offset),
            Place::Address(address) => pointer_to(address),
        }
    }
}

fn pointer_to(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Backend for CpuBackend {
    fn allocate_arena(&mut self, bytes: u64) -> Result<()> {
        self.arena = Region::new(bytes)?;
        Ok(())
    }

    fn address(&self, place: Place) -> u64 {
        self.pointer(place).expose_provenance() as u64
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.arena.bytes_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: a session reads only its fault words, and buffers that it has found to be large enough.
        unsafe { ptr::copy_nonoverlapping(self.pointer(place), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(pointer_to(from), pointer_to(to), bytes) };
        Ok(())
    }

    fn set_launch(&mut self, step: usize, _body: usize, launch: Launch, arguments: &[u64]) {
        let Launch::Cpu { units, scratch_bytes } = launch else {
            unreachable!("validation matches launches to the machine");
        };
        let step = &mut self.steps[step];
        (step.units, step.scratch_bytes) = (units, scratch_bytes);
        step.arguments.clear();
        step.arguments.extend(arguments.iter().copied().map(pointer_to));
    }

    fn commit_launches(&mut self, kernels: Range<usize>) -> Result<()> {
        self.committed = kernels.clone();
        self.pool.reserve_scratch(
            self.steps[kernels].iter().map(|it| it.scratch_bytes).max().unwrap_or(0),
        )
    }

    fn begin_run(&mut self) {
        self.is_metered = self.meter.begin();
    }

    fn end_run(&mut self) {
        if self.is_metered {
            self.meter.end();
        }
    }

    fn submit(&mut self, index: usize) -> Result<()> {
        let (step, start) = (&self.steps[index], self.is_metered.then(Instant::now));
        let call = KernelCall { function: step.function, arguments: step.arguments.as_ptr() };
        // SAFETY: the artifact's code is trusted to keep to its manifest, from which these
        // arguments and the pool's scratch memory were sized.
        let mut launch = || unsafe {
            self.pool.launch(call, step.units);
            if self.code.merges[index] {
                self.pool.merge(call, step.units);
            }
        };
        match &mut self.recorder {
            None => launch(),
            Some(recorder) => recorder.record(call.function, launch),
        }
        if let Some(start) = start {
            self.meter.add(index, start.elapsed());
        }
        Ok(())
    }

    fn submit_all(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        self.committed.clone().try_for_each(|step| {
            if step > 0 && is_interrupted() { Err(Error::Interrupted) } else { self.submit(step) }
        })
    }

    /// A kernel has finished when `submit` returns.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// A process cannot turn an attached perf on or off.
    fn set_profiling(&mut self, _on: bool) -> Result<()> {
        Ok(())
    }

    fn start_recording(&mut self, _scope: Scope, limit: usize) -> Result<()> {
        self.recorder = Some(Recorder::new(limit));
        Ok(())
    }

    fn now(&self) -> Result<Duration> {
        Ok(self.recorder.as_ref().map(Recorder::now).unwrap_or_default())
    }

    fn stop_recording(&mut self) -> Result<Recording> {
        Ok(self.recorder.take().map(Recorder::finish).unwrap_or_default())
    }
}
