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
            durations.sort_unstable();
            let count = durations.len();
            let median = (durations[(count - 1) / 2] + durations[count / 2]) / 2;
            KernelSummary { name: name.to_owned(), count, total: durations.iter().sum(), median }
        });
        rows.collect()
    }
}
