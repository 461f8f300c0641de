//! GPU memory for the tensors of a framework that has no CUDA code of its own.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;

use super::device::Device;
use super::driver::During;
use super::stream::{Memory, Stream};
use crate::error::{Error, Result};

const SMALLEST_BLOCK: u64 = 512;

/// Allocates and copies. It keeps freed blocks for reuse, since the driver's free waits for the GPU.
pub struct GpuAllocator {
    blocks: Mutex<Blocks>,
    stream: Mutex<Stream>,
    device: Device,
}

#[derive(Default)]
struct Blocks {
    /// By address, each with its size.
    used: HashMap<u64, (u64, Memory)>,
    /// By size.
    free: HashMap<u64, Vec<Memory>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl GpuAllocator {
    /// Opens the GPU with that number.
    pub fn new(gpu: usize) -> Result<Self> {
        let device = Device::open(gpu)?;
        let _context = device.bind()?;
        Ok(Self { blocks: Mutex::default(), stream: Mutex::new(Stream::new(&device)?), device })
    }

    /// The address of `bytes` of uninitialised memory.
    pub fn allocate(&self, bytes: u64) -> Result<u64> {
        // Four sizes for each power of two waste at most a fifth.
        let step = (1 << bytes.max(SMALLEST_BLOCK).ilog2()) / 4;
        let size = bytes.max(SMALLEST_BLOCK).checked_next_multiple_of(step);
        let size = size.ok_or(Error::OutOfMemory { memory: "GPU", bytes })?;
        let mut blocks = lock(&self.blocks);
        let memory = match blocks.free.get_mut(&size).and_then(Vec::pop) {
            Some(memory) => memory,
            None => {
                let _context = self.device.bind()?;
                Memory::new(&self.device, size).or_else(|_| {
                    blocks.free.clear();
                    Memory::new(&self.device, size)
                })?
            }
        };
        let address = memory.address(0, 0);
        blocks.used.insert(address, (size, memory));
        Ok(address)
    }

    /// Takes back a block, whose work must have finished. Any other address is ignored.
    pub fn free(&self, address: u64) {
        let mut blocks = lock(&self.blocks);
        if let Some((size, memory)) = blocks.used.remove(&address) {
            blocks.free.entry(size).or_default().push(memory);
        }
    }

    /// Copies between the host's memory and any GPU's, in either direction, and waits for that.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid, and must not overlap.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        let (_context, stream) = (self.device.bind()?, lock(&self.stream));
        // SAFETY: the caller's promise, and the wait follows even if this fails.
        unsafe { stream.copy(to, from, bytes) }.and(stream.wait())
    }

    /// Waits for the work on `stream`, where 0 is the default stream.
    ///
    /// # Safety
    ///
    /// It must be a stream of this GPU's primary context.
    pub unsafe fn wait_for(&self, stream: usize) -> Result<()> {
        let _context = self.device.bind()?;
        // SAFETY: the caller's promise.
        unsafe { sys::cuStreamSynchronize(ptr::with_exposed_provenance_mut(stream)) }
            .during("finish its work")
    }

    /// Waits for the work on all of the GPU's streams.
    pub fn wait_for_all(&self) -> Result<()> {
        let _context = self.device.bind()?;
        // SAFETY: the context is bound.
        unsafe { sys::cuCtxSynchronize() }.during("finish its work")
    }
}
