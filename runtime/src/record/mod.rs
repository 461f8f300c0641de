//! Records as a backend collects them: in any order, and on the backend's own clock.

mod launched;
mod workload;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexSet;
pub(crate) use launched::Detail;
pub use launched::Launched;
pub use workload::Workload;

/// How much a recording on CUDA must hold. One on the CPU holds its session's kernels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The session's kernels, and its waits for them.
    Session,
    /// Every kernel, copy and wait of the process.
    Process,
}

#[derive(Default)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Recording {
    pub(crate) launches: Vec<Launched>,
    pub(crate) copies: Vec<Launched>,
    pub(crate) calls: Vec<ApiCall>,
    pub(crate) event_records: Vec<EventRecord>,
    pub(crate) syncs: Vec<SyncRecord>,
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
pub(crate) struct ApiCall {
    pub(crate) name: Arc<str>,
    pub(crate) span: Range<Duration>,
    pub(crate) thread: u32,
    pub(crate) correlation: u32,
}

/// What a call waited for. `stream` and `event` are meaningful only for the kinds that have them.
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct SyncRecord {
    pub(crate) kind: WaitKind,
    pub(crate) correlation: u32,
    pub(crate) context: u32,
    pub(crate) stream: u32,
    pub(crate) event: u32,
}

/// The ways to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum WaitKind {
    /// `cuStreamWaitEvent`.
    StreamForEvent,
    /// `cuEventSynchronize`.
    HostForEvent,
    /// `cuStreamSynchronize`.
    HostForStream,
    /// `cuCtxSynchronize`.
    HostForDevice,
}

/// One recording of an event in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct EventRecord {
    /// CUDA's id for the call that recorded it.
    pub correlation: u32,
    /// The stream that it was recorded in.
    pub stream: u32,
    /// The event's id, which stays the same when it is recorded again.
    pub event: u32,
    pub(crate) context: u32,
}

impl Recording {
    /// How many of the backend's records are kept.
    pub(crate) fn len(&self) -> usize {
        let work = self.launches.len() + self.copies.len() + self.calls.len();
        work + self.event_records.len() + self.syncs.len() + self.tool_fences.len()
    }

    /// Sorts the records, and removes details of the tracer and the host: the fences that were made
    /// for tools, the time of day, and the system's thread ids.
    pub(crate) fn normalize(&mut self) {
        let hidden: HashSet<u32> = self.tool_fences.drain(..).collect();
        self.calls.retain(|call| !hidden.contains(&call.correlation));
        self.copies.retain(|copy| !hidden.contains(&copy.correlation));
        self.calls.sort_by_key(|call| call.span.start);
        self.launches.sort_by_key(|launch| launch.start);
        if !self.is_concurrent {
            restore_stream_order(&mut self.launches);
            remove_overlap(&mut self.launches);
        }
        self.copies.sort_by_key(|copy| copy.start);

        let mut threads = IndexSet::new();
        for call in &mut self.calls {
            call.thread = threads.insert_full(call.thread).0 as u32;
        }
        let origin = self.times().map(|time| *time).min().unwrap_or_default();
        self.times().for_each(|time| *time -= origin);
    }

    pub(crate) fn correlations(&mut self) -> impl Iterator<Item = &mut u32> {
        let launches = self.launches.iter_mut().map(|launch| &mut launch.correlation);
        let calls = self.calls.iter_mut().map(|call| &mut call.correlation);
        launches.chain(calls).chain(self.syncs.iter_mut().map(|sync| &mut sync.correlation))
    }

    pub(crate) fn times(&mut self) -> impl Iterator<Item = &mut Duration> {
        let spans = self.calls.iter_mut().map(|call| &mut call.span).chain(&mut self.runs);
        let work = self.launches.iter_mut().chain(&mut self.copies);
        spans.flat_map(|s| [&mut s.start, &mut s.end]).chain(work.map(|work| &mut work.start))
    }
}

/// A kernel that starts early only waits until the previous one of its graph has ended, so its time
/// counts from then.
fn remove_overlap(launches: &mut [Launched]) {
    let mut previous = HashMap::new();
    for launch in launches.iter_mut().filter(|launch| launch.detail != Detail::Cpu) {
        let end = launch.end();
        if let Some((graph, ready)) = previous.insert(launch.stream, (launch.correlation, end))
            && graph == launch.correlation
            && (launch.start..end).contains(&ready)
        {
            (launch.start, launch.duration) = (ready, end - ready);
        }
    }
}

/// CUPTI sometimes sets its GPU clock back by a few microseconds, so sorting by time could swap
/// short kernels. A stream runs kernels in launch order, which their ids preserve.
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
