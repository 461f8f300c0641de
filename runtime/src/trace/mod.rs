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
mod paths;
mod phases;
mod rank;
mod save;
mod shared;
mod summary;
mod tracer;
mod waits;
mod workload;

use std::ops::Range;
use std::time::Duration;

pub use check::{Difference, Mismatch};
pub use shared::SharedTracer;
pub use summary::KernelSummary;
pub use tracer::Tracer;
pub use waits::Wait;
#[cfg(test)]
pub(crate) use workload::Workloads;

pub use crate::cuda::cupti::set_timed_by_other;
use crate::record::{ApiCall, Recording};
pub use crate::record::{EventRecord, Launched, WaitKind, Workload};

/// What a [`Tracer`] saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trace {
    /// The kernels that ran, in the order that they started.
    pub launches: Vec<Launched>,
    /// CUDA: the copies and fills that the GPU made, in the order that they started.
    pub copies: Vec<Launched>,
    /// CUDA: the waits, in the order that they were asked for, except for fences made for a tool.
    pub waits: Vec<Wait>,
    /// How many records were lost. Unless this is 0, the trace is incomplete.
    pub dropped: u64,
    /// How many times the model ran.
    pub runs: usize,
    pub(crate) run_spans: Vec<Range<Duration>>,
    /// The phase of each run, if they have any.
    pub(crate) run_labels: Vec<&'static str>,
    pub(crate) calls: Vec<ApiCall>,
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

impl Recording {
    pub(crate) fn into_trace(mut self) -> Trace {
        self.normalize();
        let waits = waits::link(&self);
        let Self { launches, copies, calls, runs, is_concurrent, dropped, .. } = self;
        let (runs, run_spans) = (runs.len(), runs);
        Trace {
            launches,
            copies,
            waits,
            dropped,
            runs,
            run_spans,
            run_labels: Vec::new(),
            calls,
            is_concurrent,
            gpu_name: None,
        }
    }
}
