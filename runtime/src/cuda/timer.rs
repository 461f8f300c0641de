//! Hands the times in a session's [`TimestampLog`] to the monitors and to a trace.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::device::Device;
use super::timestamps::{Row, TimestampLog};
use crate::error::Result;
use crate::monitor::{self, Meter, Phase, Polled};

/// A run's number, and the span of each of its kernels on the GPU's clock.
pub(super) type TimedRun = (u64, Vec<Range<Duration>>);

pub(super) struct Timer {
    shared: Arc<Shared>,
    /// For each kernel, its arguments for the start and the end.
    arguments: Vec<[u64; 2]>,
    capacity: u64,
    /// That of the latest run.
    phase: Phase,
}

/// What the monitors' thread uses too.
struct Shared {
    reader: Mutex<Reader>,
    submitted: AtomicU64,
    /// Whether a caller's graph runs the kernels, so that the host does not know how often.
    is_captured: bool,
}

struct Reader {
    log: TimestampLog,
    meter: Meter,
    /// Each phase, with its first run. The first is that of the next run to be read.
    phases: VecDeque<(u64, Phase)>,
    /// The runs that were read during a trace.
    kept: Option<Vec<TimedRun>>,
}

impl Timer {
    /// The context must be bound.
    pub(super) fn new(device: &Device, row: Row, meter: Meter, is_captured: bool) -> Result<Self> {
        let log = TimestampLog::new(device, row)?;
        let arguments = (0..row.kernels).map(|step| log.arguments(step)).collect();
        let reader = Mutex::new(Reader { log, meter, phases: [(0, None)].into(), kept: None });
        let shared = Arc::new(Shared { reader, submitted: AtomicU64::new(0), is_captured });
        monitor::poll_regularly(Arc::downgrade(&shared) as _);
        Ok(Self { shared, arguments, capacity: row.capacity().into(), phase: None })
    }

    pub(super) fn arguments(&self, step: usize) -> [u64; 2] {
        self.arguments[step]
    }

    /// Counts a run that is about to be submitted, and gives its number.
    pub(super) fn begin_run(&mut self) -> u64 {
        let (run, phase) =
            (self.shared.submitted.fetch_add(1, Ordering::Relaxed), monitor::phase());
        if phase != self.phase {
            self.shared.reader().phases.push_back((run, phase.clone()));
            self.phase = phase;
        }
        run
    }

    /// Keeps the runs that finish from now on, for [`take_kept`](Self::take_kept).
    pub(super) fn keep_runs(&self) -> Result<()> {
        let mut reader = self.shared.reader();
        reader.read()?;
        reader.kept = Some(Vec::new());
        Ok(())
    }

    /// Reads the log if it is half full after `run`. A trace has no thread that would.
    pub(super) fn make_room(&self, run: u64) -> Result<()> {
        let is_due = (run + 1).is_multiple_of(self.capacity.div_ceil(2));
        if is_due { self.shared.reader().read() } else { Ok(()) }
    }

    pub(super) fn take_kept(&self) -> Result<Vec<TimedRun>> {
        let mut reader = self.shared.reader();
        let read = reader.read();
        let kept = reader.kept.take().unwrap_or_default();
        read.map(|()| kept)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.shared.poll();
    }
}

impl Shared {
    fn reader(&self) -> MutexGuard<'_, Reader> {
        self.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Polled for Shared {
    fn poll(&self) {
        let mut reader = self.reader();
        if self.is_captured || reader.log.runs_read() < self.submitted.load(Ordering::Relaxed) {
            // This fails only if the context is lost, which the session's next run reports.
            let _ = reader.read();
        }
    }
}

impl Reader {
    fn read(&mut self) -> Result<()> {
        let Self { log, meter, phases, kept } = self;
        log.read(|run, spans| {
            while phases.get(1).is_some_and(|&(first, _)| first <= run) {
                phases.pop_front();
            }
            meter.add_run(&phases[0].1, spans.iter().map(|span| span.end - span.start));
            if let Some(kept) = kept {
                kept.push((run, spans));
            }
        })
    }
}
