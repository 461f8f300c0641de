//! A [`Buffer`] in the GPU's memory.

use std::ptr;

use cudarc::driver::sys::{self, CUmemorytype};

use super::device::Device;
use super::driver::During;
use super::stream::{Memory, Stream};
use crate::buffer::{Buffer, RowCopy};
use crate::error::Result;

/// The driver refuses a two-dimensional copy whose rows are further apart.
const MAX_PITCH: usize = i32::MAX as usize;

pub(super) struct GpuBuffer {
    memory: Memory,
    stream: Stream,
    device: Device,
}

impl GpuBuffer {
    pub(super) fn zeroed(device: &Device, bytes: u64) -> Result<Box<dyn Buffer>> {
        let _context = device.bind()?;
        let (memory, stream) = (Memory::new(device, bytes)?, Stream::new(device)?);
        // SAFETY: the memory has that size, and is kept until the stream has been waited for.
        unsafe { sys::cuMemsetD8Async(memory.address(0, 0), 0, bytes as usize, stream.handle()) }
            .during("clear memory")?;
        stream.wait()?;
        Ok(Box::new(Self { memory, stream, device: device.clone() }))
    }

    /// # Safety
    ///
    /// As for [`Buffer::copy`]. The context must be bound, and the stream must be waited for.
    unsafe fn start(&self, copy: RowCopy) -> Result<()> {
        if copy.rows == 1 || copy.pitch > MAX_PITCH {
            // SAFETY: the caller's promise.
            let start = |(to, from)| unsafe { self.stream.copy(to, from, copy.bytes) };
            return copy.each_row().try_for_each(start);
        }
        let description = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: ptr::null(),
            srcDevice: copy.from,
            srcArray: ptr::null_mut(),
            srcPitch: copy.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: ptr::null_mut(),
            dstDevice: copy.to,
            dstArray: ptr::null_mut(),
            dstPitch: copy.pitch,
            WidthInBytes: copy.bytes,
            Height: copy.rows,
        };
        // SAFETY: the caller's promise, and the driver copies the description.
        unsafe { sys::cuMemcpy2DAsync_v2(&description, self.stream.handle()) }
            .during("copy a tensor")
    }
}

impl Buffer for GpuBuffer {
    fn address(&self) -> u64 {
        self.memory.address(0, 0)
    }

    fn sibling(&self, bytes: u64) -> Result<Box<dyn Buffer>> {
        Self::zeroed(&self.device, bytes)
    }

    unsafe fn copy(&mut self, copies: &[RowCopy]) -> Result<()> {
        let _context = self.device.bind()?;
        let mut copies = copies.iter().filter(|copy| copy.rows * copy.bytes > 0);
        // SAFETY: the caller's promise, and the wait follows even if one fails.
        let started = copies.try_for_each(|&copy| unsafe { self.start(copy) });
        started.and(self.stream.wait())
    }
}
