//! How much each launch had to do.
//!
//! A symbol is the same at every size and precision, so it does not say how much work a launch did.
//! The tracer knows which model ran and at which sizes, and attaches that workload to each launch.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use kernym_format::manifest::{Launch, Manifest, Sizes, Step};

use crate::record::{ApiCall, Detail, Launched, Recording, Workload};
use crate::session::Session;

/// The kernels of one model at one size, by symbol.
pub(crate) struct Workloads(HashMap<String, (Launch, Arc<Workload>)>);

/// One run of a model on the GPU, as the host saw it.
pub(crate) struct Submission {
    /// On CUPTI's clock.
    pub(crate) span: Range<Duration>,
    pub(crate) thread: ThreadIds,
    /// An index into the list of workloads.
    pub(crate) model: usize,
}

/// CUPTI identifies a thread by its pthread id, unless a client such as PyTorch asked for the
/// system's id. So we keep both.
pub(crate) type ThreadIds = [u32; 2];

pub(super) fn this_thread() -> ThreadIds {
    // SAFETY: neither call has a precondition.
    unsafe { [libc::pthread_self() as u32, libc::syscall(libc::SYS_gettid) as u32] }
}

/// How many threads run a session's kernels, on the CPU.
pub(super) fn threads_of(session: &Session) -> Option<usize> {
    let threads = || session.model.0.threads.or_else(|| thread::available_parallelism().ok());
    if session.is_on_gpu() { None } else { threads().map(usize::from) }
}

/// The kernels of loops whose work may differ from round to round. A run keeps only its last sizes.
fn varying_kernels(manifest: &Manifest) -> HashSet<usize> {
    let Some(open) = manifest.open.as_ref().filter(|it| it.loops().next().is_some()) else {
        return HashSet::new();
    };
    let repeated = open.loops().flat_map(|steps| &open.steps[steps]).flat_map(|step| match step {
        Step::Launch { kernels } => kernels.clone(),
        _ => 0..0,
    });
    let last_found = open.last_found();
    let varies = |&step: &usize| {
        [open.kernels[step].flops, open.kernels[step].bytes]
            .iter()
            .any(|id| last_found[id.0].is_some())
    };
    repeated.filter(varies).collect()
}

impl Workloads {
    pub(crate) fn new(manifest: &Manifest, sizes: &Sizes, threads: Option<usize>) -> Self {
        let varying = varying_kernels(manifest);
        let steady =
            manifest.kernels.iter().enumerate().filter(|(step, _)| !varying.contains(step));
        let entries = steady.map(|(step, kernel)| {
            let workload = Workload::new(manifest, step, sizes, threads);
            (kernel.symbol.to_string(), (sizes.launches[step].1, Arc::new(workload)))
        });
        Self(entries.collect())
    }

    /// Shares the workloads that are the same in `other`, so that a trace's file has them once.
    pub(super) fn share_with(&mut self, other: &Self) {
        for (symbol, (_, workload)) in &mut self.0 {
            if let Some((_, same)) = other.0.get(symbol).filter(|(_, it)| it == workload) {
                *workload = Arc::clone(same);
            }
        }
    }

    /// Attaches its workload to each launch that belongs to this model.
    pub(crate) fn mark(&self, launches: &mut [Launched]) {
        launches.iter_mut().for_each(|launch| launch.workload = self.find(launch).cloned());
    }

    /// CUPTI sees the whole process, in which another model may have the same symbol. So the
    /// launch's grid must match too.
    fn find(&self, launch: &Launched) -> Option<&Arc<Workload>> {
        let (planned, workload) = self.0.get(&*launch.name)?;
        let agrees = match (*planned, &launch.detail) {
            (Launch::Cpu { .. }, Detail::Cpu) => true,
            (Launch::Cuda { blocks, threads, .. }, Detail::Grid { grid, block, .. }) => {
                (*grid, *block) == ([blocks, 1, 1], [threads, 1, 1])
            }
            _ => false,
        };
        agrees.then_some(workload)
    }
}

impl Recording {
    /// Attaches to each of CUPTI's launches the workload from the model whose run launched it. A
    /// launch that could belong to two models with different workloads gets none.
    pub(crate) fn mark_submitted(&mut self, models: &[Workloads], submissions: &[Submission]) {
        let mut by_thread = HashMap::<_, Vec<_>>::new();
        submissions.iter().for_each(|run| by_thread.entry(run.thread).or_default().push(run));
        let models_for_call = |call: &ApiCall| -> Vec<usize> {
            let time = call.span.start;
            let open = by_thread.values().filter_map(|runs| {
                let begun = &runs[..runs.partition_point(|run| run.span.start <= time)];
                begun.last().filter(|run| time <= run.span.end)
            });
            let own = open.clone().find(|run| run.thread.contains(&call.thread));
            own.map_or_else(|| open.map(|run| run.model).collect(), |run| vec![run.model])
        };
        let calls: HashMap<_, _> = self.calls.iter().map(|call| (call.correlation, call)).collect();
        for launch in &mut self.launches {
            let mut candidates =
                calls.get(&launch.correlation).map_or(Vec::new(), |call| models_for_call(call));
            // The caller may replay a graph of its own that captured our kernels.
            if candidates.is_empty() {
                candidates.extend(0..models.len());
            }
            let mut found = candidates.iter().filter_map(|&model| models[model].find(launch));
            launch.workload = found.next().filter(|&first| found.all(|it| it == first)).cloned();
        }
    }
}

#[cfg(test)]
mod tests {
    use kernym_format::manifest::Work;

    use super::*;

    fn micros(span: Range<u64>) -> Range<Duration> {
        Duration::from_micros(span.start)..Duration::from_micros(span.end)
    }

    fn model(blocks: u32, flops: u64) -> Workloads {
        let work = Work { flops, ..Work::default() };
        let workload = Workload { work, schedule: String::new(), precision: None, threads: None };
        let launch = Launch::Cuda { blocks, threads: 32, shared_bytes: 0 };
        Workloads([("a_compute_x".into(), (launch, Arc::new(workload)))].into())
    }

    #[test]
    fn a_launch_on_the_gpu_gets_the_work_of_the_run_that_made_its_call() {
        let models = [model(1, 100), model(1, 200), model(2, 400)];
        let submissions = [(0..10, 7, 0), (20..40, 7, 1), (30..50, 8, 0)].map(|run| Submission {
            span: micros(run.0),
            thread: [run.1, 1000 + run.1],
            model: run.2,
        });
        // The time and the thread of each call, the blocks of its kernel, and the FLOPs that it gets.
        let cases = [
            (5, 7, 1, Some(100)),
            (25, 99, 1, Some(200)),
            (35, 7, 1, Some(200)),
            (35, 1008, 1, Some(100)),
            (35, 99, 1, None),
            (60, 7, 1, None),
            (60, 7, 2, Some(400)),
            (5, 7, 3, None),
        ];
        let mut recording = Recording::default();
        for (correlation, (time, thread, blocks, _)) in (1..).zip(cases) {
            let (name, span) = ("cuGraphLaunch".into(), micros(time..time + 1));
            recording.calls.push(ApiCall { name, span, thread, correlation });
            let (grid, block) = ([blocks, 1, 1], [32, 1, 1]);
            let detail = Detail::Grid { grid, block, registers: 0, shared_bytes: 0 };
            // The kernels run long after their calls have returned.
            let launch =
                Launched::new("a_compute_x".into(), micros(90..91), 1, correlation, detail);
            recording.launches.push(launch);
        }
        recording.mark_submitted(&models, &submissions);
        let flops = recording.launches.iter().map(|it| Some(it.workload.as_ref()?.work.flops));
        assert_eq!(Vec::from_iter(flops), cases.map(|case| case.3));
    }
}
