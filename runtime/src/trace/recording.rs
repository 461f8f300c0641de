//! Records as a backend collects them: in any order, and on the backend's own clock.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexSet;

use super::{EventRecord, Launched, Trace, WaitKind, waits};

#[derive(Default)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Recording {
    pub(crate) launches: Vec<Launched>,
    pub(crate) copies: Vec<Launched>,
    pub(crate) calls: Vec<Call>,
    pub(crate) event_records: Vec<EventRecord>,
    pub(crate) syncs: Vec<Sync>,
    /// The correlation ids of calls that were made only to serve a tool.
    pub(crate) tool_fences: Vec<u32>,
    /// When each run began and ended, on the host.
    pub(crate) runs: Vec<Range<Duration>>,
    /// Whether the session lets independent kernels overlap.
    pub(crate) is_concurrent: bool,
    pub(crate) dropped: u64,
}

/// A call to CUDA's driver or runtime.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Call {
    pub(crate) name: Arc<str>,
    pub(crate) span: Range<Duration>,
    pub(crate) thread: u32,
    pub(crate) correlation: u32,
}

/// What a call waited for. A stream or event that does not apply to its kind means nothing.
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Sync {
    pub(crate) kind: WaitKind,
    pub(crate) correlation: u32,
    pub(crate) context: u32,
    pub(crate) stream: u32,
    pub(crate) event: u32,
}

/// What more is known of a [`Launched`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Detail {
    Cpu,
    Grid { grid: [u32; 3], block: [u32; 3], registers: u16, shared_bytes: u32 },
    Bytes(u64),
}

impl Recording {
    /// How many of the backend's records are kept.
    pub(crate) fn len(&self) -> usize {
        let work = self.launches.len() + self.copies.len() + self.calls.len();
        work + self.event_records.len() + self.syncs.len() + self.tool_fences.len()
    }

    /// Sorts the records, and removes all that is about the tracer or the host rather than the
    /// model: fences made for tools, the time of day, and the system's thread ids.
    pub(crate) fn normalize(&mut self) {
        let hidden: HashSet<u32> = self.tool_fences.drain(..).collect();
        self.calls.retain(|call| !hidden.contains(&call.correlation));
        self.calls.sort_by_key(|call| call.span.start);
        self.launches.sort_by_key(|launch| launch.start);
        if !self.is_concurrent {
            restore_stream_order(&mut self.launches);
        }
        self.copies.sort_by_key(|copy| copy.start);

        let mut threads = IndexSet::new();
        for call in &mut self.calls {
            call.thread = threads.insert_full(call.thread).0 as u32;
        }
        let origin = self.times().map(|time| *time).min().unwrap_or_default();
        self.times().for_each(|time| *time -= origin);
    }

    pub(super) fn times(&mut self) -> impl Iterator<Item = &mut Duration> {
        let spans = self.calls.iter_mut().map(|call| &mut call.span).chain(&mut self.runs);
        let work = self.launches.iter_mut().chain(&mut self.copies);
        spans.flat_map(|s| [&mut s.start, &mut s.end]).chain(work.map(|work| &mut work.start))
    }

    pub(crate) fn into_trace(mut self) -> Trace {
        self.normalize();
        let waits = waits::link(&self);
        let Self { launches, copies, calls, runs, is_concurrent, dropped, .. } = self;
        let (runs, run_spans) = (runs.len(), runs);
        Trace {
            launches,
            copies,
            waits,
            dropped,
            runs,
            run_spans,
            calls,
            is_concurrent,
            gpu_name: None,
        }
    }
}

/// CUPTI now and then sets its GPU clock back by a few microseconds, which would swap short
/// kernels. A stream runs them in the order of their launches, which their ids keep.
fn restore_stream_order(launches: &mut [Launched]) {
    let streams: IndexSet<u32> = launches.iter().map(|launch| launch.stream).collect();
    for stream in streams {
        let key = |launch: &Launched| (launch.correlation, launch.grid_id);
        let own = || launches.iter().filter(|launch| launch.stream == stream);
        if own().is_sorted_by_key(key) {
            continue;
        }
        let mut ordered: Vec<_> = own().cloned().collect();
        ordered.sort_by_key(key);
        let places = launches.iter_mut().filter(|launch| launch.stream == stream);
        places.zip(ordered).for_each(|(place, launch)| *place = launch);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_steps_back_does_not_reorder_a_stream() {
        // A graph of two kernels and a plain launch, with another stream's kernel among them.
        let records =
            [("a", 7, 1, 1, 10), ("b", 7, 1, 2, 6), ("c", 7, 2, 0, 8), ("other", 9, 0, 0, 7)];
        let launch = |(name, stream, correlation, grid_id, start): (&str, _, _, _, _)| {
            let span = Duration::from_micros(start)..Duration::from_micros(start + 1);
            Launched {
                grid_id,
                ..Launched::new(name.into(), span, stream, correlation, Detail::Cpu)
            }
        };
        let recording = Recording { launches: records.map(launch).into(), ..Recording::default() };
        assert!(recording.into_trace().names().eq(["a", "other", "b", "c"]));
    }
}
