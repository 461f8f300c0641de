//! Time by kernel.

use std::time::Duration;

use indexmap::IndexMap;

use super::{Launched, Trace};

/// All the launches of one kernel in a [`Trace`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelSummary {
    /// The kernel's name.
    pub name: String,
    /// How often it ran.
    pub count: usize,
    /// The sum of its durations.
    pub total: Duration,
    /// The median of its durations.
    pub median: Duration,
    /// Its time in the typical run. That differs from `median` if a loop repeats it, or if some runs
    /// skip it.
    pub per_run: Duration,
}

impl Trace {
    /// One row for each kernel, in the order of their first launches.
    pub fn summary(&self) -> Vec<KernelSummary> {
        // For each kernel, the time of each launch, and its time in each run.
        let mut times: IndexMap<&str, [Vec<Duration>; 2]> = IndexMap::new();
        let runs = self.run_spans.len().max(1);
        for (run, launches) in self.launches_by_run().enumerate() {
            for launch in launches {
                let no_times = || [Vec::new(), vec![Duration::ZERO; runs]];
                let [each, by_run] = times.entry(&*launch.name).or_insert_with(no_times);
                each.push(launch.duration);
                by_run[run] += launch.duration;
            }
        }
        let rows = times.into_iter().map(|(name, [mut each, mut by_run])| KernelSummary {
            name: name.to_owned(),
            count: each.len(),
            total: each.iter().sum(),
            median: median(&mut each),
            per_run: median(&mut by_run),
        });
        rows.collect()
    }

    /// The launches of each run. Each run must have finished before the next began.
    pub fn launches_by_run(&self) -> impl Iterator<Item = &[Launched]> {
        let ends = self.run_spans.iter().skip(1).map(|run| run.start).chain([Duration::MAX]);
        ends.scan(&self.launches[..], |later, end| {
            later.split_off(..later.partition_point(|launch| launch.start < end))
        })
    }

    /// The median over the runs of the time in which no kernel ran: launching, and waiting.
    pub fn idle_time(&self) -> Duration {
        let mut launches = self.launches.iter().peekable();
        let idle = self.run_spans.iter().map(|run| {
            let (mut busy, mut until) = (Duration::ZERO, Duration::ZERO);
            while let Some(launch) = launches.next_if(|launch| launch.start < run.end) {
                busy += launch.end().saturating_sub(launch.start.max(until));
                until = until.max(launch.end());
            }
            (run.end - run.start).saturating_sub(busy)
        });
        median(&mut Vec::from_iter(idle))
    }
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    let middle = |at: usize| times.get(at).copied().unwrap_or_default();
    (middle(times.len().saturating_sub(1) / 2) + middle(times.len() / 2)) / 2
}
