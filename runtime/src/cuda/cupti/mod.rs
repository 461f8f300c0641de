//! Kernels, copies, calls and waits, from CUPTI's activity records.

mod api;
mod buffers;
mod locate;
mod records;

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{env, mem, ptr};

use api::{Api, Kind, MAX_LIMIT_REACHED, MULTIPLE_SUBSCRIBERS, TOOL_FENCE};
use buffers::collector;
use records::Collector;

use crate::error::{Error, Result};
use crate::record::Recording;

/// Also delivers buffers that are not full, or that hold an unfinished record.
const FORCED_FLUSH: u32 = 1;

/// Variables that tools set in the processes they watch.
const TOOL_VARIABLES: [(&str, &str); 5] = [
    ("NSYS_PROFILING_SESSION_ID", "nsys"),
    ("NV_COMPUTE_PROFILER_PERFWORKS_DIR", "ncu"),
    ("NV_NSIGHT_INJECTION_PORT_BASE", "ncu"),
    ("NV_SANITIZER_INJECTION_PORT_BASE", "compute-sanitizer"),
    ("CUDA_INJECTION64_PATH", "the tool in CUDA_INJECTION64_PATH"),
];

static EPOCH: AtomicU64 = AtomicU64::new(0);

/// A number that is odd during a recording, and changes whenever one starts or ends.
pub(super) fn epoch() -> u64 {
    EPOCH.load(Ordering::Relaxed)
}

static OTHER_CLIENT: AtomicBool = AtomicBool::new(false);

/// Tells the runtime whether another profiler in this process, such as PyTorch's, is timing the
/// GPU. If so, kernels do not start early, unless the options ask for the real run, and those that
/// the profiler may have seen are never unloaded.
pub fn set_timed_by_other(is_timing: bool) {
    if OTHER_CLIENT.swap(is_timing, Ordering::Relaxed) != is_timing {
        EPOCH.fetch_add(2, Ordering::Relaxed);
    }
}

pub(super) fn other_profiler() -> Option<&'static str> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    TOOL_VARIABLES.iter().find(|(name, _)| is_set(name)).map(|&(_, tool)| tool)
}

pub(super) fn has_recorded_since(then: u64) -> bool {
    then % 2 == 1 || epoch() != then || OTHER_CLIENT.load(Ordering::Relaxed)
}

/// Whether a profiler other than our tracer is timing the kernels.
pub(super) fn is_timed_by_other() -> bool {
    OTHER_CLIENT.load(Ordering::Relaxed) || other_profiler().is_some()
}

/// A subscription to CUPTI, with activity records enabled. CUPTI allows one subscriber at a time.
pub(crate) struct Subscription {
    api: &'static Api,
    /// Null once the subscription has ended.
    subscriber: *mut c_void,
    _collector: CollectorGuard,
}

// SAFETY: a subscriber belongs to the process, not to a thread.
unsafe impl Send for Subscription {}

impl Subscription {
    pub(crate) fn start(driver_version: i32, limit: usize) -> Result<Self> {
        // Under nsys, subscribing can succeed and take its records, so CUPTI is not even loaded.
        if let Some(tool) = other_profiler() {
            return Err(Error::OtherProfiler { tool });
        }
        let collector = CollectorGuard::acquire(limit)?;
        let api = Api::load(driver_version)?;

        // We want no API callbacks, but subscribing is how CUPTI's clients exclude each other.
        extern "C" fn ignore(_: *mut c_void, _: u32, _: u32, _: *const c_void) {}
        let mut subscriber = ptr::null_mut();
        // SAFETY: the call writes the handle, and the callback is valid for ever.
        match unsafe { (api.subscribe)(&mut subscriber, ignore, ptr::null_mut()) } {
            MULTIPLE_SUBSCRIBERS | MAX_LIMIT_REACHED => {
                return Err(Error::OtherProfiler { tool: "another client of CUPTI" });
            }
            status => api.check("cuptiSubscribe", status)?,
        }
        let subscription = Self { api, subscriber, _collector: collector };
        EPOCH.fetch_add(1, Ordering::Relaxed);

        // SAFETY: the callbacks keep CUPTI's contract for buffers, and are valid for ever.
        let status = unsafe { (api.register_callbacks)(buffers::on_request, buffers::on_complete) };
        api.check("cuptiActivityRegisterCallbacks", status)?;
        for kind in Kind::ALL {
            // SAFETY: the call takes no pointers.
            api.check("cuptiActivityEnable", unsafe { (api.enable)(kind) })?;
        }
        Ok(subscription)
    }

    /// The time on the clock of the records.
    pub(crate) fn now(&self) -> Result<Duration> {
        let mut nanoseconds = 0;
        // SAFETY: the call writes one integer.
        self.api.check("cuptiGetTimestamp", unsafe { (self.api.timestamp)(&mut nanoseconds) })?;
        Ok(Duration::from_nanos(nanoseconds))
    }

    /// Gives the records of all that has finished.
    pub(crate) fn stop(mut self) -> Result<Recording> {
        let dropped = self.end()?;
        let mut recording = collector().as_mut().map(mem::take).unwrap_or_default().recording;
        recording.dropped += dropped;
        Ok(recording)
    }

    /// Gives the number of records that CUPTI dropped. Every call is made even if one fails, so
    /// that nothing is left over for the next trace.
    fn end(&mut self) -> Result<u64> {
        let (api, subscriber) = (self.api, mem::take(&mut self.subscriber));
        let mut dropped = 0;
        if !subscriber.is_null() {
            EPOCH.fetch_add(1, Ordering::Relaxed);
            // SAFETY: we are subscribed until the last call, and hold no lock that a callback takes.
            let mut steps = unsafe {
                let disabled = Kind::ALL.map(|kind| ("cuptiActivityDisable", (api.disable)(kind)));
                disabled.into_iter().chain([
                    ("cuptiActivityFlushAll", (api.flush_all)(FORCED_FLUSH)),
                    (
                        "cuptiActivityGetNumDroppedRecords",
                        (api.dropped_records)(ptr::null_mut(), 0, &mut dropped),
                    ),
                    ("cuptiUnsubscribe", (api.unsubscribe)(subscriber)),
                ])
            };
            steps.try_for_each(|(call, status)| api.check(call, status))?;
        }
        Ok(dropped as u64)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // Only a trace that was abandoned or has failed already ends here.
        let _ = self.end();
    }
}

/// Loads CUPTI, and gives its file.
pub(super) fn library(driver_version: i32) -> Result<PathBuf> {
    Ok(locate::file_of(Api::load(driver_version)?.subscribe as *const c_void).unwrap_or_default())
}

/// Removes CUPTI's hooks from the driver, which unsubscribing leaves in place.
///
/// # Safety
///
/// The GPU must be idle, and no other thread may be using CUDA. Otherwise kernels fail and the
/// context is lost, even if this is done from the exit callback that NVIDIA recommends.
pub(crate) unsafe fn detach() -> Result<()> {
    /// Older ones have crashed with graphs, or hung.
    const CUPTI_13: u32 = 130_000;
    let Some(api) = Api::loaded() else { return Ok(()) };
    let mut version = 0;
    // SAFETY: the call writes one integer.
    api.check("cuptiGetVersion", unsafe { (api.version)(&mut version) })?;
    if version < CUPTI_13 {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    api.check("cuptiFinalize", unsafe { (api.finalize)() })
}

/// Makes `calls` to CUDA on behalf of a tool, so that a trace leaves them out.
pub(super) fn untraced<T>(calls: impl FnOnce() -> T) -> T {
    let Some(api) = Api::loaded().filter(|_| collector().is_some()) else { return calls() };
    let (kind, mut id) = TOOL_FENCE;
    // SAFETY: the call takes no pointers. If it fails, the calls are merely shown.
    let is_tagged = unsafe { (api.push_tag)(kind, id) } == api::SUCCESS;
    let result = calls();
    if is_tagged {
        // SAFETY: the call writes one integer.
        unsafe { (api.pop_tag)(kind, &mut id) };
    }
    result
}

/// Exclusive use of the global collector. A process has one recording at a time.
struct CollectorGuard;

impl CollectorGuard {
    fn acquire(limit: usize) -> Result<Self> {
        let mut collector = collector();
        if collector.is_some() {
            return Err(Error::TracerBusy);
        }
        *collector = Some(Collector::new(limit));
        Ok(Self)
    }
}

impl Drop for CollectorGuard {
    fn drop(&mut self) {
        *collector() = None;
    }
}
