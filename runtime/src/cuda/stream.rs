//! Device memory, and the streams and events that order all work on it.

use cudarc::driver::sys::{
    self, CUdeviceptr, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags,
};

use super::device::{Device, Owned};
use super::driver::During;
use crate::error::{Error, Result};

/// A block of device memory.
pub(super) struct Memory {
    base: Owned<CUdeviceptr>,
    bytes: u64,
}

impl Memory {
    /// Allocates `bytes`, uninitialised.
    pub(super) fn new(device: &Device, bytes: u64) -> Result<Self> {
        // The driver refuses to allocate nothing.
        let size = bytes.max(1) as usize;
        // SAFETY: the two functions are a pair.
        match unsafe { device.own(|base| sys::cuMemAlloc_v2(base, size), sys::cuMemFree_v2) } {
            Err(error) if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::OutOfMemory { memory: "GPU", bytes })
            }
            base => Ok(Self { base: base.during("allocate memory")?, bytes }),
        }
    }

    /// The address of the `length` bytes at `offset`.
    pub(super) fn address(&self, offset: u64, length: usize) -> CUdeviceptr {
        assert!(offset + length as u64 <= self.bytes, "the plan keeps buffers inside their block");
        self.base.get() + offset
    }
}

/// A point in a stream, for other streams to wait for.
pub(super) struct Event(Owned<CUevent>);

impl Event {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the two functions are a pair.
        let event = unsafe { device.own(|e| sys::cuEventCreate(e, flags), sys::cuEventDestroy_v2) };
        event.map(Self).during("create an event")
    }

    /// Waits for the work that the event captured, if it was ever recorded.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.0.get()) }.during("finish its work")
    }
}

pub(super) struct Stream {
    own: Owned<CUstream>,
    /// While this is set, work goes to this stream of the caller's instead of our own.
    pub(super) external: Option<usize>,
}

impl Stream {
    /// A stream that does not wait for the default stream, on which others may be working.
    pub(super) fn new(device: &Device) -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the two functions are a pair.
        let stream =
            unsafe { device.own(|s| sys::cuStreamCreate(s, flags), sys::cuStreamDestroy_v2) };
        Ok(Self { own: stream.during("create a stream")?, external: None })
    }

    pub(super) fn handle(&self) -> CUstream {
        self.external.map_or(self.own.get(), std::ptr::with_exposed_provenance_mut)
    }

    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.handle()) }.during("finish its work")
    }

    /// Makes `event` capture all the work that is in this stream now.
    pub(super) fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { sys::cuEventRecord(event.0.get(), self.handle()) }.during("record an event")
    }

    /// Makes later work in this stream wait for the work that `event` has captured so far.
    pub(super) fn wait_for_event(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { sys::cuStreamWaitEvent(self.handle(), event.0.get(), 0) }
            .during("join two streams")
    }

    /// Starts a copy. The driver tells host memory from the GPU's by its address.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid until the copy has finished.
    pub(super) unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemcpyAsync(to, from, bytes, self.handle()) }.during("copy a tensor")
    }

    pub(super) fn upload(&self, memory: &Memory, offset: u64, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (to, from) = (memory.address(offset, bytes.len()), bytes.as_ptr().cast());
        // SAFETY: both ranges are valid, and stay borrowed until the copy has been waited for.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, from, bytes.len(), self.handle()) }
            .during("copy to the GPU")?;
        self.wait()
    }

    pub(super) fn download(&self, memory: &Memory, offset: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range is inside the memory.
        unsafe { self.download_from(memory.address(offset, bytes.len()), bytes) }
    }

    /// # Safety
    ///
    /// The GPU must have that many bytes at `from`.
    pub(super) unsafe fn download_from(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise, and `bytes` stays borrowed until the copy has been waited for.
        unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.handle())
        }
        .during("copy from the GPU")?;
        self.wait()
    }
}
