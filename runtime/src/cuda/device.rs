//! Finding the driver and the GPU, and owning the driver's handles.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};
use kernym_format::Arch;

use super::capture::RelaxedCapture;
use super::context::Context;
use super::driver::{During, describe, output};
use crate::backend::ContextGuard;
use crate::error::{Error, Result};

/// CUDA 12.0. An older driver lacks functions that we call, and cudarc would panic at the first.
const OLDEST_DRIVER: i32 = 12_000;

/// A GPU that CUDA artifacts run on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// The product's name.
    pub name: String,
    /// The architecture to compile for, such as `sm_80` or `sm_90a`.
    pub arch: String,
    /// How many streaming multiprocessors it has.
    pub multiprocessors: u32,
    /// The threads of a warp.
    pub warp_size: u32,
    /// The shared memory of one multiprocessor, in bytes.
    pub shared_bytes: u32,
    /// The 32-bit registers of one multiprocessor.
    pub registers: u32,
    /// The size of its L2 cache, in bytes.
    pub l2_bytes: u32,
}

impl Gpu {
    /// The first GPU that `CUDA_VISIBLE_DEVICES` leaves visible. With no driver or no GPU this fails
    /// with [`Error::NoDriver`].
    pub fn detect() -> Result<Self> {
        Self::numbered(0)
    }

    /// Any of the visible GPUs, which are numbered from 0.
    pub fn numbered(number: usize) -> Result<Self> {
        start_driver()?;
        let count = result::device::get_count().during("count the GPUs")? as usize;
        if number >= count {
            return Err(Error::NoSuchGpu { number, count });
        }
        let device = result::device::get(number as i32).during("find the GPU")?;
        let attribute = |attribute| attribute_of(device, attribute);
        let arch = Arch::of_compute_capability(
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        Ok(Self {
            name: result::device::get_name(device).during("name the GPU")?,
            arch: arch.to_string(),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            warp_size: attribute(Attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
            )?,
            registers: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR)?,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        })
    }
}

fn attribute_of(device: CUdevice, attribute: Attribute) -> Result<u32> {
    // SAFETY: the driver gave us this device.
    let value = unsafe { result::device::get_attribute(device, attribute) };
    Ok(value.during("describe the GPU")? as u32)
}

/// Initialises the driver, and gives the CUDA version that it supports, such as 13000.
fn start_driver() -> Result<i32> {
    let unusable = |reason: String| Error::NoDriver { reason };
    // SAFETY: this loads the system's driver, whose initialisers have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(unusable("libcuda.so.1 was not found; it comes with NVIDIA's driver".into()));
    }
    result::init().map_err(|error| unusable(describe(error)))?;
    // SAFETY: the call writes one integer.
    let version = unsafe { output(|version| sys::cuDriverGetVersion(version)) };
    match version.map_err(|error| unusable(describe(error)))? {
        version @ OLDEST_DRIVER.. => Ok(version),
        old => Err(unusable(format!("it supports CUDA {}, but 12 is needed", old / 1000))),
    }
}

/// A GPU, with its context retained.
#[derive(Clone)]
pub(super) struct Device {
    context: Arc<Context>,
    pub(super) number: usize,
    pub(super) gpu: Gpu,
    pub(super) driver_version: i32,
}

impl Device {
    pub(super) fn open(number: usize) -> Result<Self> {
        let (driver_version, gpu) = (start_driver()?, Gpu::numbered(number)?);
        Ok(Self { context: Context::retain(number)?, number, gpu, driver_version })
    }

    /// Opens the GPU, if it can run code for `arch`.
    pub(super) fn open_for(number: usize, arch: &str) -> Result<Self> {
        let gpu = Gpu::numbered(number)?;
        let pair = Arch::parse(arch).zip(Arch::parse(&gpu.arch));
        if !pair.is_some_and(|(code, device)| code.runs_on(device)) {
            return Err(Error::WrongGpu { name: gpu.name, found: gpu.arch, needed: arch.into() });
        }
        Self::open(number)
    }

    /// Whether the driver supports CUDA 12.3. That added programmatic edges, which let a graph's
    /// kernel start before the previous one has ended, and a way to ask for a function's name.
    pub(super) fn has_cuda_12_3(&self) -> bool {
        self.driver_version >= 12_030
    }

    /// Makes the GPU's context current on this thread until the result is dropped. Nearly every
    /// driver call requires that.
    pub(super) fn bind(&self) -> Result<ContextGuard> {
        self.context.bind()
    }

    /// Makes a driver object that is destroyed when it is dropped. The context must be bound.
    ///
    /// # Safety
    ///
    /// If `create` succeeds, it must have written a handle that `destroy` takes.
    pub(super) unsafe fn own<T: Copy>(
        &self,
        create: impl FnOnce(*mut T) -> CUresult,
        destroy: unsafe fn(T) -> CUresult,
    ) -> Result<Owned<T>, DriverError> {
        // SAFETY: the caller's promise.
        let handle = unsafe { output(create) }?;
        Ok(Owned { handle, destroy, context: Arc::clone(&self.context) })
    }
}

/// A handle to a driver object, which keeps its context alive.
pub(super) struct Owned<T: Copy> {
    handle: T,
    destroy: unsafe fn(T) -> CUresult,
    context: Arc<Context>,
}

// SAFETY: driver objects belong to a context, not to a thread.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: sharing gives out only copies of the handle, and the driver is thread-safe.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Owned<T> {
    pub(super) fn get(&self) -> T {
        self.handle
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // Either call fails only if the context is lost, and the object with it.
        if let Ok(_context) = self.context.bind() {
            let _relaxed = RelaxedCapture::enter();
            // SAFETY: `own` paired the handle with this function, and it is not used again.
            let _ = unsafe { (self.destroy)(self.handle) };
        }
    }
}
