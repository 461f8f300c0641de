//! Time by layer.

use std::ffi::{CString, c_char};
use std::ptr;
use std::time::Duration;

use kernym_runtime::Monitor;
use kernym_runtime::monitor::{LayerTimes, set_phase};

use crate::pointer::{borrow, create, free, text};
use crate::status::{c_string, guard, kernym_status};

/// Times every model that runs in this library, on any thread, until it is freed.
pub struct kernym_monitor(Monitor);

/// The times of one layer in one phase. Percentiles are within 1.6%.
#[repr(C)]
pub struct kernym_layer_time {
    /// The module's path.
    pub layer: *const c_char,
    /// The label from `kernym_set_phase`, or null.
    pub phase: *const c_char,
    pub runs: u64,
    pub total_us: f64,
    pub median_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

/// One reading of a monitor: phase by phase, with the slowest median first.
#[repr(C)]
pub struct kernym_times {
    pub layers: *const kernym_layer_time,
    pub layer_count: usize,
}

/// A reading, and the memory that it points at. C sees only the first field.
#[repr(C)]
struct Reading {
    times: kernym_times,
    _rows: Vec<kernym_layer_time>,
    _strings: Vec<CString>,
}

impl Reading {
    fn new(layers: &[LayerTimes]) -> Self {
        let mut strings = Vec::new();
        let mut keep = |text: &str| {
            strings.push(c_string(text));
            strings[strings.len() - 1].as_ptr()
        };
        let microseconds = |time: Duration| time.as_secs_f64() * 1e6;
        let rows = Vec::from_iter(layers.iter().map(|row| kernym_layer_time {
            layer: keep(&row.layer),
            phase: row.phase.as_deref().map_or(ptr::null(), &mut keep),
            runs: row.times.count(),
            total_us: microseconds(row.times.total()),
            median_us: microseconds(row.times.percentile(50.0)),
            p99_us: microseconds(row.times.percentile(99.0)),
            max_us: microseconds(row.times.max()),
        }));
        let times = kernym_times { layers: rows.as_ptr(), layer_count: rows.len() };
        Self { times, _rows: rows, _strings: strings }
    }
}

/// Starts to time the runs that begin from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_monitor_start(monitor: *mut *mut kernym_monitor) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe { create(monitor, "monitor", || Ok(kernym_monitor(Monitor::start()))) })
}

/// Gives the times of the runs that have ended. With `reset`, the monitor then starts again from
/// nothing, so that each run is in exactly one reading.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_monitor_read(
    monitor: *mut kernym_monitor,
    reset: bool,
    times: *mut *mut kernym_times,
) -> kernym_status {
    // SAFETY: the contract, and a `Reading` starts with a `kernym_times`.
    guard(|| unsafe {
        create(times.cast(), "times", || {
            let monitor = &borrow(monitor, "monitor")?.0;
            Ok(Reading::new(&if reset { monitor.take() } else { monitor.read() }))
        })
    })
}

/// Frees a reading, or does nothing if it is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_times_free(times: *mut kernym_times) {
    // SAFETY: by the contract, it is the start of a `Reading`.
    unsafe { free(times.cast::<Reading>()) }
}

/// Stops and frees a monitor, or does nothing if it is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_monitor_free(monitor: *mut kernym_monitor) {
    // SAFETY: the contract.
    unsafe { free(monitor) }
}

/// Labels the runs that this thread starts from now on, such as "prompt" or "decode", so that
/// monitors keep them apart. Null removes the label.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_set_phase(phase: *const c_char) -> kernym_status {
    guard(|| {
        // SAFETY: the contract.
        let phase = unsafe { text(phase, "phase") }.ok();
        set_phase(phase.map(|it| it.to_string_lossy()).as_deref());
        Ok(())
    })
}
