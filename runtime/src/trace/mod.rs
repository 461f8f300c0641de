//! Reading back which kernels ran, for how long, and who waited for whom.
//!
//! Names never come from the manifest. On CUDA they are the driver's, through CUPTI; on the CPU
//! they are the loader's, for the address that was called. That is what makes [`Trace::check`]
//! worth running.
//!
//! ```
//! # use kernym_runtime::{Artifact, Session, Tracer};
//! # let artifact = Artifact::open("../tests/formats/artifact-1/cpu")?;
//! # let session = &mut Session::new(&artifact, &Default::default())?;
//! # session.seed_missing_inputs(0)?;
//! let mut tracer = Tracer::start(session)?;
//! tracer.run()?;
//! let trace = tracer.stop()?;
//! trace.assert_ran("*_compute_matmul_add_gelu");
//! trace.assert_did_not_run("*_compute_erf");
//! trace.assert_ran_in_order(["layers_0_*", "layers_1_*"]);
//! # Ok::<(), kernym_runtime::Error>(())
//! ```

mod assert;
mod check;
mod critical;
mod kineto;
mod rank;
mod recording;
mod shared;
mod summary;
mod waits;
mod workload;

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use check::{Difference, Mismatch};
pub(crate) use recording::{Call, Detail, Recording, Sync};
pub use shared::SharedTracer;
pub use summary::KernelSummary;
pub use waits::{EventRecord, Wait, WaitKind};
pub use workload::Workload;
pub(crate) use workload::Workloads;

pub use crate::cuda::cupti::set_timed_by_other;
use crate::{Error, Gpu, Result, Session};

/// Enough for a million launches with their calls, events and waits.
const DEFAULT_LIMIT: usize = 1 << 23;

/// Records the kernels that run between [`start`](Self::start) and [`stop`](Self::stop).
///
/// On CUDA there is one tracer at a time, and it sees every kernel that the process launches. On
/// the CPU it sees those of its session.
#[derive(Debug)]
pub struct Tracer<'s> {
    session: &'s mut Session,
    runs: usize,
    /// When each run began and ended, for as many runs as there may be records.
    spans: Vec<Range<Duration>>,
    limit: usize,
}

impl<'s> Tracer<'s> {
    /// Starts to trace. Under nsys, ncu or compute-sanitizer, tracing CUDA would spoil that tool's
    /// report, so this fails with [`Error::OtherProfiler`].
    pub fn start(session: &'s mut Session) -> Result<Self> {
        Self::start_with_limit(session, DEFAULT_LIMIT)
    }

    /// Starts a trace that keeps at most `records`, of about 100 bytes each, and counts the rest
    /// as [`dropped`](Trace::dropped). [`start`](Self::start) keeps eight million.
    pub fn start_with_limit(session: &'s mut Session, records: usize) -> Result<Self> {
        session.backend.start_recording(records)?;
        Ok(Self { session, runs: 0, spans: Vec::new(), limit: records })
    }

    /// Runs the model once, as [`Session::run`] does.
    pub fn run(&mut self) -> Result<()> {
        let start = self.session.backend.now()?;
        let result = self.session.run();
        // A fault is found only after every kernel has run.
        if matches!(result, Ok(()) | Err(Error::Fault { .. })) {
            self.runs += 1;
            if self.spans.len() < self.limit {
                self.spans.push(start..self.session.backend.now()?);
            }
        }
        result
    }

    /// Stops, and gives what was recorded.
    pub fn stop(mut self) -> Result<Trace> {
        self.finish()
    }

    /// Stops, and also takes CUPTI 13 or newer out of the driver. After a plain
    /// [`stop`](Self::stop), it adds some 20 microseconds to every run for the rest of the process.
    ///
    /// # Safety
    ///
    /// For a session on CUDA, no other thread may use CUDA during this call.
    pub unsafe fn stop_and_detach(mut self) -> Result<Trace> {
        let trace = self.finish()?;
        // SAFETY: the caller's promise.
        unsafe { self.session.backend.detach_recorder() }?;
        Ok(trace)
    }

    fn finish(&mut self) -> Result<Trace> {
        let mut trace = self.take_recording()?.into_trace();
        Workloads::of(self.session).mark(&mut trace.launches);
        let gpu_name = self.session.is_on_gpu().then(gpu_name).flatten();
        Ok(Trace { runs: self.runs, gpu_name, ..trace })
    }

    pub(crate) fn take_recording(&mut self) -> Result<Recording> {
        Ok(Recording {
            runs: mem::take(&mut self.spans),
            is_concurrent: self.session.model.0.plan.order.streams.len() > 1,
            ..self.session.backend.stop_recording()?
        })
    }
}

fn gpu_name() -> Option<String> {
    Gpu::detect().ok().map(|gpu| gpu.name)
}

impl Drop for Tracer<'_> {
    fn drop(&mut self) {
        // Nobody is left to read an abandoned recording, or to be told that it failed.
        let _ = self.session.backend.stop_recording();
    }
}

/// What a [`Tracer`] saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trace {
    /// The kernels that ran, in the order that they started.
    pub launches: Vec<Launched>,
    /// CUDA: the copies and fills that the GPU made, in the order that they started.
    pub copies: Vec<Launched>,
    /// CUDA: the waits, in the order that they were asked for, but for fences made for a tool.
    pub waits: Vec<Wait>,
    /// How many records were lost. Unless this is 0, the trace is incomplete.
    pub dropped: u64,
    /// How many times the model ran.
    pub runs: usize,
    pub(crate) run_spans: Vec<Range<Duration>>,
    pub(crate) calls: Vec<Call>,
    pub(crate) is_concurrent: bool,
    pub(crate) gpu_name: Option<String>,
}

impl Trace {
    /// The name of each launch, in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.launches.iter().map(|launch| &*launch.name)
    }

    /// How long all the runs took, as the host saw it.
    pub fn run_time(&self) -> Duration {
        self.run_spans.iter().map(|span| span.end.saturating_sub(span.start)).sum()
    }
}

/// One execution of a kernel, or one copy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Launched {
    /// The name that the driver or the loader has for the kernel, or one like `Memcpy HtoD`.
    pub name: Arc<str>,
    /// When it started, counted from the first thing in the trace.
    pub start: Duration,
    /// How long it ran.
    pub duration: Duration,
    /// CUDA's id for the stream that it ran on; 1 on the CPU.
    pub stream: u32,
    /// CUDA's id for the call that launched it, which a graph's kernels share; 0 on the CPU.
    pub correlation: u32,
    /// CUDA's id for a kernel's grid, which rises along a graph; 0 for all else.
    #[cfg_attr(test, serde(default))]
    pub(crate) grid_id: i64,
    pub(crate) detail: Detail,
    /// For a kernel of a model that was traced, how much it had to do.
    #[cfg_attr(test, serde(skip))]
    pub(crate) workload: Option<Arc<Workload>>,
}

impl Launched {
    pub(crate) fn new(
        name: Arc<str>,
        Range { start, end }: Range<Duration>,
        stream: u32,
        correlation: u32,
        detail: Detail,
    ) -> Self {
        let duration = end - start;
        Self { name, start, duration, stream, correlation, grid_id: 0, detail, workload: None }
    }

    /// When it finished.
    pub fn end(&self) -> Duration {
        self.start + self.duration
    }
}
