//! The buffers that CUPTI fills with activity records, and what we read from them.
//!
//! CUPTI calls back on any thread and passes no context of ours, so the recording is a global.

use std::alloc::{self, Layout};
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::api::{Api, CONCURRENT_KERNEL, MAX_LIMIT_REACHED, SUCCESS};
use crate::trace::{Launched, Recording};

/// Records need 8-byte alignment, which a `Vec<u8>` does not promise.
const BUFFER: Layout = Layout::new::<[u64; 1 << 17]>();

/// The start of a kernel record, which is the same in every version of CUPTI 12 and 13.
#[repr(C)]
struct KernelRecord {
    kind: u32,
    _launch: [u32; 3],
    start_ns: u64,
    end_ns: u64,
    _geometry: [u64; 9],
    name: *const c_char,
}

const _: () = assert!(std::mem::offset_of!(KernelRecord, name) == 104);

/// The recording in progress. Buffers that arrive when there is none are discarded.
pub(super) fn recording() -> MutexGuard<'static, Option<Recording>> {
    static RECORDING: Mutex<Option<Recording>> = Mutex::new(None);
    RECORDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives CUPTI a buffer: a new one each time, as it fills one for each thread.
pub(super) unsafe extern "C" fn on_request(
    buffer: *mut *mut u8,
    size: *mut usize,
    most: *mut usize,
) {
    // SAFETY: CUPTI passes three places to write. Given null, it counts records as dropped.
    unsafe {
        *buffer = alloc::alloc(BUFFER);
        *size = if (*buffer).is_null() { 0 } else { BUFFER.size() };
        *most = 0;
    }
}

/// Takes back a buffer whose first `filled` bytes are records.
pub(super) unsafe extern "C" fn on_complete(
    _context: *mut c_void,
    _stream: u32,
    buffer: *mut u8,
    _size: usize,
    filled: usize,
) {
    if buffer.is_null() {
        return;
    }
    // SAFETY: the buffer came from `on_request`, and CUPTI has finished with it.
    unsafe {
        if let Some(api) = Api::loaded() {
            let Recording { launches, dropped } = read_buffer(api, buffer, filled);
            if let Some(recording) = &mut *recording() {
                recording.launches.extend(launches);
                recording.dropped += dropped;
            }
        }
        alloc::dealloc(buffer, BUFFER);
    }
}

/// # Safety
///
/// The first `filled` bytes of `buffer` must be records that CUPTI has completed.
unsafe fn read_buffer(api: &Api, buffer: *mut u8, filled: usize) -> Recording {
    let mut found = Recording::default();
    let mut record = ptr::null_mut();
    if filled == 0 {
        return found;
    }
    loop {
        // SAFETY: the caller's promise. Only CUPTI knows the size of its records.
        match unsafe { (api.next_record)(buffer, filled, &mut record) } {
            SUCCESS => {}
            MAX_LIMIT_REACHED => return found,
            // The rest cannot be read, so at least one record is lost.
            _ => return Recording { dropped: found.dropped + 1, ..found },
        }
        // SAFETY: records are aligned, and each starts with its kind, which says what follows.
        // The name may not outlive this callback, so it is copied now.
        unsafe {
            if *record.cast::<u32>() == CONCURRENT_KERNEL {
                match read_kernel(&*record.cast()) {
                    Some(launch) => found.launches.push(launch),
                    None => found.dropped += 1,
                }
            }
        }
    }
}

/// The launch in `record`, unless CUPTI failed to name or to time it.
///
/// # Safety
///
/// The record's name must be null or a C string.
unsafe fn read_kernel(record: &KernelRecord) -> Option<Launched> {
    if record.name.is_null() || record.start_ns == 0 {
        return None;
    }
    Some(Launched {
        // SAFETY: the caller's promise.
        name: unsafe { CStr::from_ptr(record.name) }.to_string_lossy().into_owned(),
        start: Duration::from_nanos(record.start_ns),
        duration: Duration::from_nanos(record.end_ns.checked_sub(record.start_ns)?),
    })
}
