//! A recording of one session from its kernels' own timestamps, which does not slow the runs down.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::timer::TimedRun;
use crate::record::{ApiCall, Detail, Launched, Recording, SyncRecord, WaitKind};

/// The id that the session's one stream has in the recording. The CPU has 1.
const STREAM: u32 = 2;

pub(super) struct SessionRecorder {
    origin: Instant,
    runs: Vec<HostRun>,
    kernels: usize,
    limit: usize,
    dropped: u64,
}

/// The two calls that make a run.
struct HostRun {
    number: u64,
    launch: Range<Duration>,
    wait: Option<Range<Duration>>,
}

impl SessionRecorder {
    pub(super) fn new(kernels: usize, limit: usize) -> Self {
        Self { origin: Instant::now(), runs: Vec::new(), kernels, limit, dropped: 0 }
    }

    pub(super) fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Whether another run fits. If not, it is counted as lost.
    pub(super) fn admits_run(&mut self) -> bool {
        let fits = (self.runs.len() + 1) * self.kernels <= self.limit;
        self.dropped += if fits { 0 } else { self.kernels as u64 };
        fits
    }

    /// Notes a launch that began at `start` and has just returned.
    pub(super) fn launched(&mut self, number: u64, start: Duration) {
        self.runs.push(HostRun { number, launch: start..self.now(), wait: None });
    }

    /// The same for a wait. Gives the number of the run that it ended, if it is the first since one.
    pub(super) fn waited(&mut self, start: Duration) -> Option<u64> {
        let wait = start..self.now();
        let run = self.runs.last_mut().filter(|run| run.wait.is_none())?;
        run.wait = Some(wait);
        Some(run.number)
    }

    /// `kernels` has the driver's name and details for each.
    pub(super) fn finish(self, kernels: &[(Arc<str>, Detail)], timed: &[TimedRun]) -> Recording {
        let mut recording = Recording { dropped: self.dropped, ..Recording::default() };
        for (run, correlation) in self.runs.into_iter().zip((1..).step_by(2)) {
            let found = timed.binary_search_by_key(&run.number, |(number, _)| *number);
            let (Ok(found), Some(wait)) = (found, run.wait) else {
                recording.dropped += kernels.len() as u64;
                continue;
            };
            // The GPU has another clock. The last kernel is taken to end as the wait returns.
            let spans = &timed[found].1;
            let (first, last) = (spans[0].start, spans[spans.len() - 1].end);
            let start = wait.end.saturating_sub(last - first).max(run.launch.start);
            for ((span, (name, detail)), grid_id) in spans.iter().zip(kernels).zip(1..) {
                let span = start + (span.start - first)..start + (span.end - first);
                let launch = Launched::new(name.clone(), span, STREAM, correlation, detail.clone());
                recording.launches.push(Launched { grid_id, ..launch });
            }
            let call = |name: &str, span, correlation| ApiCall {
                name: name.into(),
                span,
                thread: 0,
                correlation,
            };
            recording.calls.push(call("cuGraphLaunch", run.launch, correlation));
            recording.calls.push(call("cuStreamSynchronize", wait, correlation + 1));
            recording.syncs.push(SyncRecord {
                kind: WaitKind::HostForStream,
                correlation: correlation + 1,
                context: 0,
                stream: STREAM,
                event: 0,
            });
        }
        recording
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn micros(span: Range<u64>) -> Range<Duration> {
        Duration::from_micros(span.start)..Duration::from_micros(span.end)
    }

    #[test]
    fn kernels_end_with_their_runs_wait_and_a_run_with_no_stamps_is_lost() {
        let mut recorder = SessionRecorder::new(2, 100);
        let run = |number, at| HostRun {
            number,
            launch: micros(at..at + 5),
            wait: Some(micros(at + 5..at + 40)),
        };
        recorder.runs = vec![run(7, 0), run(8, 100)];
        let kernels = ["a", "b"].map(|name| (name.into(), Detail::Cpu));
        let recording =
            recorder.finish(&kernels, &[(8, vec![micros(9000..9010), micros(9010..9030)])]);
        let spans = recording.launches.iter().map(|launch| launch.start..launch.end());
        assert_eq!(Vec::from_iter(spans), [micros(110..120), micros(120..140)]);
        assert_eq!((recording.dropped, recording.calls.len()), (2, 2));
    }
}
