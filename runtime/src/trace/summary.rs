//! Time by kernel.

use std::time::Duration;

use indexmap::IndexMap;

use super::Trace;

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
}

impl Trace {
    /// One row for each kernel, in the order of their first launches.
    pub fn summary(&self) -> Vec<KernelSummary> {
        let mut durations: IndexMap<&str, Vec<Duration>> = IndexMap::new();
        for launch in &self.launches {
            durations.entry(&*launch.name).or_default().push(launch.duration);
        }
        let rows = durations.into_iter().map(|(name, mut durations)| {
            let (count, median) = (durations.len(), median(&mut durations));
            KernelSummary { name: name.to_owned(), count, total: durations.iter().sum(), median }
        });
        rows.collect()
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
