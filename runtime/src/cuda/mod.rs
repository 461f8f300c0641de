//! The CUDA target. It needs the driver alone, which is loaded when it is first used.

mod allocator;
mod assembler;
mod backend;
mod buffer;
mod cache;
mod capture;
mod code;
mod context;
mod cubin;
pub(crate) mod cupti;
mod device;
mod driver;
mod fence;
mod function;
mod graph;
mod graphs;
mod messages;
mod once;
mod parallel;
pub(crate) mod probe;
mod recorder;
mod session_recorder;
mod stream;
mod tensor_map;
mod timer;
mod timestamps;
mod timing;
mod weights;

/// The primitives that `once` uses. Its tests replace them with loom's.
mod sync {
    pub(super) use std::sync::Mutex;
    pub(super) use std::sync::atomic::AtomicPtr;
}

pub use allocator::GpuAllocator;
pub(crate) use capture::Capture;
pub(crate) use code::CudaCode;
pub use device::Gpu;
pub(crate) use fence::fence_for_tool;
pub(crate) use recorder::ContextRecorder;
