//! A recording of the GPU that belongs to no one session.

use std::time::Duration;

use super::cupti::Subscription;
use super::device::Device;
use super::fence_for_tool;
use crate::Result;
use crate::manifest::{Machine, Manifest};
use crate::trace::Recording;

pub(crate) struct ContextRecorder {
    subscription: Subscription,
    device: Device,
}

impl ContextRecorder {
    /// Starts to record the GPU that runs `manifest`, keeping at most `limit` records.
    pub(crate) fn start(manifest: &Manifest, limit: usize) -> Result<Self> {
        let Machine::Cuda { arch } = &manifest.machine else {
            unreachable!("a session on the CPU records itself");
        };
        let device = Device::open(arch)?;
        let _bound = device.bind()?;
        Ok(Self { subscription: Subscription::start(device.driver_version, limit)?, device })
    }

    pub(crate) fn now(&self) -> Result<Duration> {
        self.subscription.now()
    }

    pub(crate) fn stop(self) -> Result<Recording> {
        let _bound = self.device.bind()?;
        fence_for_tool()?;
        self.subscription.stop()
    }
}
