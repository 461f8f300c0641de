//! The text that the driver prints when a kernel's fault fails a device-side assertion.

use kernym_format::manifest::Manifest;
use kernym_format::manifest::instrumentation::MESSAGE_BYTES;

use super::device::Device;
use super::stream::{Memory, Stream};
use crate::error::Result;

pub(super) struct Messages {
    memory: Memory,
    /// For each body of each kernel, where its strings start. One with no faults has none.
    offsets: Vec<Vec<Option<u64>>>,
}

impl Messages {
    /// The context must be bound.
    pub(super) fn upload(device: &Device, manifest: &Manifest) -> Result<Self> {
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        for (step, kernel) in manifest.kernels.iter().enumerate() {
            let bodies = match &manifest.open {
                Some(open) => open.kernels[step].bodies.iter().map(|it| &it.faults).collect(),
                None => vec![&kernel.faults],
            };
            let add = |faults: &Vec<String>| {
                let offset = (!faults.is_empty()).then_some(bytes.len() as u64)?;
                let faults = faults.iter().map(String::as_str);
                for text in ["kernym", kernel.symbol.as_str()].into_iter().chain(faults) {
                    let end = bytes.len() + MESSAGE_BYTES;
                    bytes.extend(text.bytes().take(MESSAGE_BYTES - 1));
                    bytes.resize(end, 0);
                }
                Some(offset)
            };
            offsets.push(bodies.into_iter().map(add).collect());
        }
        let memory = Memory::new(device, bytes.len() as u64)?;
        Stream::new(device)?.upload(&memory, 0, &bytes)?;
        Ok(Self { memory, offsets })
    }

    /// The argument that makes a body assert.
    pub(super) fn argument(&self, step: usize, body: usize) -> u64 {
        self.offsets[step][body].map_or(0, |offset| self.memory.address(offset, 0))
    }
}
