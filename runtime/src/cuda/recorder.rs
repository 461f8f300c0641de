//! A recording of the whole GPU context, for a trace of several sessions.

use std::time::Duration;

use super::cupti::Subscription;
use super::device::Device;
use super::fence::fence_for_tool;
use crate::error::Result;
use crate::record::Recording;

pub(crate) struct ContextRecorder {
    subscription: Subscription,
    device: Device,
}

impl ContextRecorder {
    /// Starts to record every GPU, keeping at most `limit` records. `gpu` is the first to be used.
    pub(crate) fn start(gpu: usize, limit: usize) -> Result<Self> {
        let device = Device::open(gpu)?;
        let _context = device.bind()?;
        Ok(Self { subscription: Subscription::start(device.driver_version, limit)?, device })
    }

    pub(crate) fn now(&self) -> Result<Duration> {
        self.subscription.now()
    }

    pub(crate) fn stop(self) -> Result<Recording> {
        let _context = self.device.bind()?;
        fence_for_tool()?;
        self.subscription.stop()
    }
}
