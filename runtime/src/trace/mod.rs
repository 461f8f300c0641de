//! Reading back which kernels ran, and for how long.
//!
//! Names never come from the manifest. On CUDA they are the driver's, through CUPTI; on the CPU
//! they are the loader's, for the address that was called. That is what makes [`Trace::check`]
//! worth running.

mod check;
mod summary;

use std::time::Duration;

pub use check::{Difference, Mismatch};
pub use summary::KernelSummary;

use crate::{Result, Session};

/// Records the kernels that run between [`start`](Self::start) and [`stop`](Self::stop).
///
/// On CUDA there is one tracer at a time, and it sees every kernel that the process launches.
#[derive(Debug)]
pub struct Tracer<'s> {
    session: &'s mut Session,
    runs: usize,
}

impl<'s> Tracer<'s> {
    /// Starts to trace. Under nsys, ncu or compute-sanitizer, tracing CUDA would spoil that tool's
    /// report, so this fails with [`Error::OtherProfiler`](crate::Error::OtherProfiler).
    pub fn start(session: &'s mut Session) -> Result<Self> {
        session.backend.start_recording()?;
        Ok(Self { session, runs: 0 })
    }

    /// Runs the model once, as [`Session::run`] does.
    pub fn run(&mut self) -> Result<()> {
        let result = self.session.run();
        // A fault is found only after every kernel has run.
        self.runs += usize::from(matches!(result, Ok(()) | Err(crate::Error::Fault { .. })));
        result
    }

    /// Stops, and gives what was recorded.
    pub fn stop(self) -> Result<Trace> {
        let Recording { mut launches, dropped } = self.session.backend.stop_recording()?;
        launches.sort_by_key(|launch| launch.start);
        let origin = launches.first().map_or(Duration::ZERO, |first| first.start);
        launches.iter_mut().for_each(|launch| launch.start -= origin);
        Ok(Trace { launches, dropped, runs: self.runs })
    }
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
    /// How many records were lost. Unless this is 0, `launches` is incomplete.
    pub dropped: u64,
    /// How many times the model ran.
    pub runs: usize,
}

impl Trace {
    /// The name of each launch, in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.launches.iter().map(|launch| launch.name.as_str())
    }
}

/// One execution of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launched {
    /// The name that the driver or the loader has for the kernel.
    pub name: String,
    /// When it started, counted from the first launch of the trace.
    pub start: Duration,
    /// How long it ran.
    pub duration: Duration,
}

/// Launches as a backend collects them: in any order, and on the backend's own clock.
#[derive(Default)]
pub(crate) struct Recording {
    pub(crate) launches: Vec<Launched>,
    pub(crate) dropped: u64,
}
