//! Lets ONNX Runtime keep tensors on a GPU, even if it was built without CUDA.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;

use kernym_runtime::GpuAllocator;
use ort_sys::{OrtAllocator, OrtMemoryInfo, OrtStatusPtr, OrtValue};

use crate::abi::{MemoryDevice, TransferTable, VERSION};
use crate::api::{Result, array, failure, guard, release};
use crate::program::lock;
use crate::tensor::{Memory, View};

/// A GPU's allocator. It is opened at its first use, and is never closed, because a tensor may
/// outlive its session and the provider's registration.
pub fn allocator(gpu: usize) -> Result<&'static GpuAllocator> {
    static OPENED: Mutex<BTreeMap<usize, &'static GpuAllocator>> = Mutex::new(BTreeMap::new());
    let mut opened = lock(&OPENED);
    if let Some(allocator) = opened.get(&gpu) {
        return Ok(allocator);
    }
    Ok(opened.entry(gpu).or_insert(Box::leak(Box::new(GpuAllocator::new(gpu)?))))
}

/// ONNX Runtime sees only the table.
#[repr(C)]
pub struct Allocator {
    table: OrtAllocator,
    info: *const OrtMemoryInfo,
    gpu: usize,
}

impl Allocator {
    /// `info` must outlive it.
    pub fn new(info: *const OrtMemoryInfo, gpu: usize) -> Self {
        let table = OrtAllocator {
            version: VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(memory_info),
            Reserve: None,
            GetStats: None,
            AllocOnStream: None,
        };
        Self { table, info, gpu }
    }
}

/// Gives null if there is no memory.
unsafe extern "system" fn allocate(own: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: the interface, and the table is the start of an `Allocator`.
    let gpu = unsafe { (*own.cast::<Allocator>()).gpu };
    let address = kernym::catch_panic(|| allocator(gpu).ok()?.allocate(bytes as u64).ok());
    ptr::with_exposed_provenance_mut(address.ok().flatten().unwrap_or(0) as usize)
}

unsafe extern "system" fn free(own: *mut OrtAllocator, block: *mut c_void) {
    // SAFETY: as in `allocate`.
    let gpu = unsafe { (*own.cast::<Allocator>()).gpu };
    let _ = kernym::catch_panic(|| allocator(gpu).map(|it| it.free(block.addr() as u64)));
}

unsafe extern "system" fn memory_info(own: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: as in `allocate`.
    unsafe { (*own.cast::<Allocator>()).info }
}

/// The contents of a tensor, wherever it is, if they are plain data.
///
/// # Safety
///
/// The tensor must stay alive and unchanged while they are used.
pub unsafe fn contents<'a>(view: &View) -> Result<Option<Cow<'a, [u8]>>> {
    let Memory::Gpu(gpu) = view.memory else {
        // SAFETY: the caller's promise.
        return Ok(unsafe { view.host_bytes() }.map(Cow::Borrowed));
    };
    let mut bytes = vec![0; view.bytes];
    if !bytes.is_empty() {
        let to = bytes.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the caller's promise, and the copy has finished when this returns.
        unsafe { allocator(gpu)?.copy(to, view.start, view.bytes) }?;
    }
    Ok(Some(bytes.into()))
}

pub fn transfer() -> TransferTable {
    TransferTable { version: VERSION, release: release_transfer, can_copy, copy }
}

unsafe extern "C" fn release_transfer(own: *mut TransferTable) {
    // SAFETY: the interface, and the factory boxed it.
    unsafe { release(own) }
}

/// The GPU that does a copy, if it is one of ours to do.
fn copier(from: Memory, to: Memory) -> Option<usize> {
    match (from, to) {
        (Memory::Gpu(gpu), Memory::Host | Memory::Gpu(_)) | (Memory::Host, Memory::Gpu(gpu)) => {
            Some(gpu)
        }
        _ => None,
    }
}

unsafe extern "C" fn can_copy(
    _own: *const TransferTable,
    from: *const MemoryDevice,
    to: *const MemoryDevice,
) -> bool {
    // SAFETY: the interface.
    unsafe { copier(Memory::of(from), Memory::of(to)).is_some() }
}

unsafe extern "C" fn copy(
    _own: *mut TransferTable,
    sources: *const *const OrtValue,
    destinations: *const *mut OrtValue,
    streams: *const *mut c_void,
    count: usize,
) -> OrtStatusPtr {
    // SAFETY: the interface. Two tensors of one size either are the same or do not overlap.
    guard(|| unsafe {
        let has_streams =
            !streams.is_null() && array(streams, count).iter().any(|it| !it.is_null());
        for (&from, &to) in array(sources, count).iter().zip(array(destinations, count)) {
            let (from, to) = (View::of(from)?, View::of(to)?);
            let gpu = copier(from.memory, to.memory).filter(|_| from.bytes == to.bytes);
            let allocator = allocator(gpu.ok_or_else(|| failure("cannot copy these tensors"))?)?;
            // Our own work has always finished, but that of another library may not have.
            if has_streams { allocator.wait_for_all() } else { allocator.wait_for(0) }?;
            if from.bytes > 0 && from.start != to.start {
                allocator.copy(to.start, from.start, from.bytes)?;
            }
        }
        Ok(())
    })
}
