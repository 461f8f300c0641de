//! Probes for the CUDA driver and CUPTI, for `kernym doctor`.

use std::path::PathBuf;

use cudarc::driver::sys;

use super::cupti::{self, Subscription};
use super::device::{Device, Gpu};
use super::driver::output;
use crate::error::Result;

/// The CUDA version that the driver supports, such as 13000, if one is installed.
pub fn driver_version() -> Option<i32> {
    // SAFETY: the driver's initialisers have no preconditions, and the call writes one integer.
    unsafe { sys::is_culib_present().then(|| output(|v| sys::cuDriverGetVersion(v)).ok())? }
}

/// The path of the CUPTI that a trace would load. If there is a GPU, this also checks that CUPTI
/// works, by making an empty recording.
pub fn cupti_library() -> Result<PathBuf> {
    if Gpu::detect().is_ok() {
        let device = Device::open(0)?;
        let _context = device.bind()?;
        Subscription::start(device.driver_version, 0)?.stop()?;
    }
    cupti::library(driver_version().unwrap_or(i32::MAX))
}
