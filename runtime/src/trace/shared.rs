//! One trace of many sessions.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use kernym_format::manifest::{Manifest, Sizes};

use super::Trace;
use super::tracer::{DEFAULT_LIMIT, has_run};
use super::workload::{Submission, Workloads, this_thread, threads_of};
use crate::cuda::{ContextRecorder, Gpu};
use crate::error::Result;
use crate::record::{Recording, Scope};
use crate::session::{ModelState, Session};

/// Records any number of sessions, on any threads and both targets, in one [`Trace`].
///
/// From its first run on CUDA, it also sees every other kernel that the process launches. A
/// program that is made of several models runs each of them once, so a new run of the trace starts
/// when a model runs again.
pub struct SharedTracer {
    origin: Instant,
    scope: Scope,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The launches that sessions recorded themselves, and the runs, timed from `origin`.
    host: Recording,
    gpu: Option<ContextRecorder>,
    /// The first GPU that a session ran on.
    gpu_number: Option<usize>,
    /// Each model that ran, and the last run that it was part of.
    models: Vec<(Weak<ModelState>, usize)>,
    manifests: Vec<Manifest>,
    threads: Vec<Option<usize>>,
    /// The sizes that ran, by model, open dimensions and the bytes of buffers that data decides.
    /// Their workloads are worked out at the end,
    /// so that this does not delay the traced program.
    sizes: IndexMap<(usize, Vec<usize>, Vec<u64>), Arc<Sizes>>,
    /// For each such run, its launches in `host` and its position in `sizes`.
    host_runs: Vec<(Range<usize>, usize)>,
    /// The model behind each run on the GPU. CUPTI gives only names, which models may share.
    submissions: Vec<Submission>,
}

impl SharedTracer {
    /// Starts to trace. CUPTI is not touched until a session on CUDA runs.
    pub fn start() -> Self {
        Self { origin: Instant::now(), scope: Scope::Process, state: Mutex::default() }
    }

    /// Starts a trace of the sessions alone, as [`Tracer::start_alone`](super::Tracer::start_alone)
    /// does. Each run on the GPU is then waited for.
    pub fn start_alone() -> Self {
        Self { scope: Scope::Session, ..Self::start() }
    }

    /// Records `run`, which is to run `session` once.
    pub fn record(
        &self,
        session: &mut Session,
        run: impl FnOnce(&mut Session) -> Result<()>,
    ) -> Result<()> {
        if self.scope == Scope::Session || !session.is_on_gpu() {
            return self.record_alone(session, run);
        }
        let submitted = self.state().start_gpu(session)?;
        let start = self.origin.elapsed();
        let result = run(session);
        let span = start..self.origin.elapsed();
        if has_run(&result) {
            let mut state = self.state();
            if let Some(model) = state.add(session, span, Recording::default()) {
                let span = submitted..state.start_gpu(session)?;
                state.submissions.push(Submission { span, thread: this_thread(), model });
            }
        }
        result
    }

    fn record_alone(
        &self,
        session: &mut Session,
        run: impl FnOnce(&mut Session) -> Result<()>,
    ) -> Result<()> {
        session.backend.start_recording(session.own_scope(), DEFAULT_LIMIT)?;
        let (start, origin) = (self.origin.elapsed(), session.backend.now());
        let result = run(session).and_then(|()| session.backend.wait_for_external_stream());
        let span = start..self.origin.elapsed();
        let (mut recorded, origin) = (session.backend.stop_recording()?, origin?);
        if has_run(&result) {
            recorded.times().for_each(|time| *time = time.saturating_sub(origin));
            self.state().add(session, span, recorded);
        }
        result
    }

    /// Gives all that was recorded, and the manifest of each model that ran. It waits for the GPU.
    pub fn stop(&self) -> Result<(Trace, Vec<Manifest>)> {
        let State {
            mut host,
            gpu,
            gpu_number,
            manifests,
            threads,
            sizes,
            host_runs,
            submissions,
            ..
        } = std::mem::take(&mut *self.state());
        let mut workloads: Vec<Workloads> = Vec::new();
        for ((model, ..), sizes) in &sizes {
            let mut next = Workloads::new(&manifests[*model], sizes, threads[*model]);
            if let Some(previous) = workloads.last() {
                next.share_with(previous);
            }
            workloads.push(next);
        }
        for (launches, sizes) in host_runs {
            workloads[sizes].mark(&mut host.launches[launches]);
        }
        let gpu_name = gpu_number.map(Gpu::numbered).transpose()?.map(|gpu| gpu.name);
        if let Some(gpu) = gpu {
            let origin = gpu.now()?.saturating_sub(self.origin.elapsed());
            host.times().for_each(|time| *time += origin);
            let mut all = gpu.stop()?;
            all.mark_submitted(&workloads, &submissions);
            all.launches.append(&mut host.launches);
            all.dropped += host.dropped;
            host = Recording { runs: host.runs, is_concurrent: host.is_concurrent, ..all };
        }
        Ok((Trace { gpu_name, ..host.into_trace() }, manifests))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Starts CUPTI, unless it is on already, and gives the time on its clock.
    fn start_gpu(&mut self, session: &Session) -> Result<Duration> {
        match &self.gpu {
            Some(gpu) => gpu.now(),
            None => {
                self.gpu.insert(ContextRecorder::start(session.model.0.gpu, DEFAULT_LIMIT)?).now()
            }
        }
    }

    /// Gives the position of the run's sizes, unless the trace is full.
    fn add(
        &mut self,
        session: &Session,
        span: Range<Duration>,
        mut recorded: Recording,
    ) -> Option<usize> {
        let Recording { launches, calls, syncs, runs, dropped, is_concurrent, .. } = &mut self.host;
        if launches.len() + runs.len() + self.submissions.len() >= DEFAULT_LIMIT {
            *dropped += 1 + recorded.launches.len() as u64;
            return None;
        }
        recorded.times().for_each(|time| *time += span.start);
        // Each recording numbers its own calls.
        let last_id = calls.last().map_or(0, |call| call.correlation);
        recorded.calls.sort_by_key(|call| call.correlation);
        recorded.correlations().filter(|id| **id != 0).for_each(|id| *id += last_id);
        calls.append(&mut recorded.calls);
        syncs.append(&mut recorded.syncs);
        *dropped += recorded.dropped;
        self.gpu_number = self.gpu_number.or(session.model.gpu());
        *is_concurrent |= session.model.0.planner.order.streams.len() > 1;

        let model = Arc::downgrade(&session.model.0);
        let known = self.models.iter().position(|(other, _)| other.ptr_eq(&model));
        let is_repeat = known.is_some_and(|known| self.models[known].1 == runs.len());
        match runs.last_mut() {
            // Runs on several threads that overlap count as one.
            Some(last) if !is_repeat || span.start < last.end => last.end = last.end.max(span.end),
            _ => runs.push(span),
        }
        let index = known.unwrap_or_else(|| {
            self.models.push((model, 0));
            self.manifests.push(session.manifest().clone());
            self.threads.push(threads_of(session));
            self.models.len() - 1
        });
        self.models[index].1 = runs.len();
        let first = launches.len();
        launches.append(&mut recorded.launches);
        let sizes = session.sizes.as_ref()?;
        let found = if session.has_steps() { sizes.buffers.clone() } else { Vec::new() };
        let (position, _) =
            self.sizes.insert_full((index, sizes.dims.clone(), found), Arc::clone(sizes));
        self.host_runs.push((first..launches.len(), position));
        Some(position)
    }
}

impl fmt::Debug for SharedTracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedTracer").field("origin", &self.origin).finish_non_exhaustive()
    }
}
