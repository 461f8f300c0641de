//! Kernel names and times from CUPTI's activity records.

mod api;
mod locate;
mod records;

use std::ffi::c_void;
use std::{env, mem, ptr};

use api::{Api, CONCURRENT_KERNEL, MAX_LIMIT_REACHED, MULTIPLE_SUBSCRIBERS};

use crate::trace::Recording;
use crate::{Error, Result};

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

/// Being CUPTI's one client, with kernel records on.
pub(super) struct Subscription {
    api: &'static Api,
    /// Null once the subscription has ended.
    subscriber: *mut c_void,
    _turn: Turn,
}

// SAFETY: a subscriber belongs to the process, not to a thread.
unsafe impl Send for Subscription {}

impl Subscription {
    pub(super) fn start(driver_version: i32) -> Result<Self> {
        // Under nsys, subscribing can succeed and take its records, so CUPTI is not even loaded.
        let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
        if let Some(&(_, tool)) = TOOL_VARIABLES.iter().find(|(name, _)| is_set(name)) {
            return Err(Error::OtherProfiler { tool });
        }
        let turn = Turn::take()?;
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
        let subscription = Self { api, subscriber, _turn: turn };

        // SAFETY: the callbacks keep CUPTI's contract for buffers, and are valid for ever.
        let status = unsafe { (api.register_callbacks)(records::on_request, records::on_complete) };
        api.check("cuptiActivityRegisterCallbacks", status)?;
        // SAFETY: the call takes no pointers.
        api.check("cuptiActivityEnable", unsafe { (api.enable)(CONCURRENT_KERNEL) })?;
        Ok(subscription)
    }

    /// Gives the records of every kernel that has finished.
    pub(super) fn stop(mut self) -> Result<Recording> {
        let dropped = self.end()?;
        let mut recording = records::recording().as_mut().map(mem::take).unwrap_or_default();
        recording.dropped += dropped;
        Ok(recording)
    }

    /// Gives the number of records that CUPTI dropped. Every step is taken even if one fails, so
    /// that nothing is left over for the next trace.
    fn end(&mut self) -> Result<u64> {
        let (api, subscriber) = (self.api, mem::take(&mut self.subscriber));
        let mut dropped = 0;
        if !subscriber.is_null() {
            // SAFETY: we are subscribed until the last call, and hold no lock that a callback takes.
            let steps = unsafe {
                [
                    ("cuptiActivityDisable", (api.disable)(CONCURRENT_KERNEL)),
                    ("cuptiActivityFlushAll", (api.flush_all)(FORCED_FLUSH)),
                    (
                        "cuptiActivityGetNumDroppedRecords",
                        (api.dropped_records)(ptr::null_mut(), 0, &mut dropped),
                    ),
                    ("cuptiUnsubscribe", (api.unsubscribe)(subscriber)),
                ]
            };
            steps.into_iter().try_for_each(|(call, status)| api.check(call, status))?;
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

/// The right to the process's one recording.
struct Turn;

impl Turn {
    fn take() -> Result<Self> {
        let mut recording = records::recording();
        if recording.is_some() {
            return Err(Error::TracerBusy);
        }
        *recording = Some(Recording::default());
        Ok(Self)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *records::recording() = None;
    }
}
