//! The phases of a trace whose runs do different work, such as a prompt and the steps after it.

use std::collections::HashSet;
use std::time::Duration;

use super::Trace;

impl Trace {
    /// Gives each run the name of its phase, which a saved trace keeps.
    #[doc(hidden)]
    pub fn label_runs(&mut self, labels: impl IntoIterator<Item = &'static str>) {
        self.run_labels = labels.into_iter().take(self.run_spans.len()).collect();
    }

    /// Only the runs with this label. Each must have finished before the next began.
    #[doc(hidden)]
    pub fn phase(&self, label: &str) -> Self {
        let is_inside = |time: Duration| {
            let run = self.run_spans.partition_point(|run| run.start <= time).saturating_sub(1);
            self.run_labels.get(run) == Some(&label)
        };
        let mut phase = self.clone();
        phase.calls.retain(|call| is_inside(call.span.start));
        let calls: HashSet<_> = phase.calls.iter().map(|call| call.correlation).collect();
        phase.waits.retain(|wait| calls.contains(&wait.correlation));
        phase.launches.retain(|launch| is_inside(launch.start));
        phase.copies.retain(|copy| is_inside(copy.start));
        phase.run_spans.retain(|run| is_inside(run.start));
        phase.run_labels.retain(|it| *it == label);
        Self { runs: phase.run_spans.len(), ..phase }
    }
}
