//! Tracing one session.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kernym_format::manifest::Sizes;

use super::Trace;
use super::workload::{Workloads, threads_of};
use crate::cuda::Gpu;
use crate::error::{Error, Result};
use crate::record::{Recording, Scope};
use crate::session::Session;

/// Enough for a million launches with their calls, events and waits.
pub(super) const DEFAULT_LIMIT: usize = 1 << 23;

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
    /// The sizes of the runs, each with when the first run at them began. Only data can change them.
    sizes: Vec<(Duration, Arc<Sizes>)>,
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
        Self::start_in(session, Scope::Process, records)
    }

    /// Starts a trace of the session alone, which does not slow its runs down.
    ///
    /// On CUDA, the kernels then time themselves, and the driver names them, with no CUPTI. That
    /// needs a graph on one stream, no focus or tool, a driver for CUDA 12.3, and an artifact whose
    /// kernels write timestamps. Otherwise this is the same as [`start`](Self::start).
    pub fn start_alone(session: &'s mut Session) -> Result<Self> {
        let scope = session.own_scope();
        Self::start_in(session, scope, DEFAULT_LIMIT)
    }

    fn start_in(session: &'s mut Session, scope: Scope, records: usize) -> Result<Self> {
        session.backend.start_recording(scope, records)?;
        Ok(Self { session, runs: 0, spans: Vec::new(), sizes: Vec::new(), limit: records })
    }

    /// Runs the model once, as [`Session::run`] does.
    pub fn run(&mut self) -> Result<()> {
        self.record(Session::run)
    }

    /// Runs the model once, as [`Session::launch`] does.
    pub fn launch(&mut self) -> Result<()> {
        self.record(Session::launch)
    }

    fn record(&mut self, run: fn(&mut Session) -> Result<()>) -> Result<()> {
        let start = self.session.backend.now()?;
        let result = run(self.session);
        if has_run(&result) {
            self.runs += 1;
            if self.spans.len() < self.limit {
                self.spans.push(start..self.session.backend.now()?);
                let is_new = |now: &Arc<Sizes>| {
                    self.sizes.last().is_none_or(|it| it.1.buffers != now.buffers)
                };
                let changed = self.session.sizes.clone().filter(is_new);
                self.sizes.extend(changed.map(|sizes| (start, sizes)));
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
        let mut recording = self.take_recording()?;
        recording.launches.sort_by_key(|launch| launch.start);
        let mut earlier = &mut recording.launches[..];
        for (position, (start, sizes)) in self.sizes.iter().enumerate().rev() {
            let first = earlier.partition_point(|launch| position > 0 && launch.start < *start);
            let (rest, own) = earlier.split_at_mut(first);
            Workloads::new(self.session.manifest(), sizes, threads_of(self.session)).mark(own);
            earlier = rest;
        }
        let trace = recording.into_trace();
        let gpu_name = self.session.is_on_gpu().then(|| Gpu::numbered(self.session.model.0.gpu));
        let gpu_name = gpu_name.transpose()?.map(|gpu| gpu.name);
        Ok(Trace { runs: self.runs, gpu_name, ..trace })
    }

    pub(crate) fn take_recording(&mut self) -> Result<Recording> {
        Ok(Recording {
            runs: mem::take(&mut self.spans),
            is_concurrent: self.session.model.0.planner.order.streams.len() > 1,
            ..self.session.backend.stop_recording()?
        })
    }
}

/// A fault is found only after every kernel has run.
pub(super) fn has_run(result: &Result<()>) -> bool {
    matches!(result, Ok(()) | Err(Error::Fault { .. }))
}

impl Session {
    /// The least that a recording of this session must hold. With hooks it does not run as a graph.
    pub(super) fn own_scope(&self) -> Scope {
        if self.model.0.hooks.is_some() { Scope::Process } else { Scope::Session }
    }
}

impl Drop for Tracer<'_> {
    fn drop(&mut self) {
        // Nobody is left to read an abandoned recording, or to be told that it failed.
        let _ = self.session.backend.stop_recording();
    }
}
