//! The tables of ONNX Runtime's plugin interface, as of version 1.24. `ort-sys` has only the rest
//! of its C interface. Fields are in the order of `onnxruntime_ep_c_api.h`.

use std::ffi::{c_char, c_void};

use ort_sys::{
    OrtAllocator, OrtEpDevice, OrtGraph, OrtHardwareDevice, OrtHardwareDeviceType,
    OrtKernelContext, OrtKeyValuePairs, OrtLogger, OrtMemoryInfo, OrtNode, OrtRunOptions,
    OrtSessionOptions, OrtStatusPtr as Status, OrtValue,
};

pub const VERSION: u32 = ort_sys::ORT_API_VERSION;

/// Functions that we do not call, or optional ones that we leave null.
pub type Unused<const N: usize> = [usize; N];

pub enum GraphSupport {}
pub enum MemoryDevice {}

/// `OrtEpFactory`.
#[repr(C)]
pub struct FactoryTable {
    pub version: u32,
    pub name: extern "C" fn(*const Self) -> *const c_char,
    pub vendor: extern "C" fn(*const Self) -> *const c_char,
    pub supported_devices: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        usize,
        *mut *mut OrtEpDevice,
        usize,
        *mut usize,
    ) -> Status,
    pub create_provider: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        *const *const OrtKeyValuePairs,
        usize,
        *const OrtSessionOptions,
        *const OrtLogger,
        *mut *mut ProviderTable,
    ) -> Status,
    pub release_provider: unsafe extern "C" fn(*mut Self, *mut ProviderTable),
    pub vendor_id: extern "C" fn(*const Self) -> u32,
    pub version_text: extern "C" fn(*const Self) -> *const c_char,
    pub validate_compatibility: Unused<1>,
    pub create_allocator: unsafe extern "C" fn(
        *mut Self,
        *const OrtMemoryInfo,
        *const OrtKeyValuePairs,
        *mut *mut OrtAllocator,
    ) -> Status,
    pub release_allocator: unsafe extern "C" fn(*mut Self, *mut OrtAllocator),
    pub create_transfer: unsafe extern "C" fn(*mut Self, *mut *mut TransferTable) -> Status,
    pub is_stream_aware: extern "C" fn(*const Self) -> bool,
    pub create_stream: unsafe extern "C" fn(
        *mut Self,
        *const MemoryDevice,
        *const OrtKeyValuePairs,
        *mut *mut c_void,
    ) -> Status,
    pub rest: Unused<4>,
}

/// `OrtEp`.
#[repr(C)]
pub struct ProviderTable {
    pub version: u32,
    pub name: extern "C" fn(*const Self) -> *const c_char,
    pub capability: unsafe extern "C" fn(*mut Self, *const OrtGraph, *mut GraphSupport) -> Status,
    pub compile: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtGraph,
        *const *const OrtNode,
        usize,
        *mut *mut ComputeTable,
        *mut *mut OrtNode,
    ) -> Status,
    pub release_computes: unsafe extern "C" fn(*mut Self, *mut *mut ComputeTable, usize),
    pub layouts_and_dynamic_options: Unused<3>,
    pub on_run_start: unsafe extern "C" fn(*mut Self, *const OrtRunOptions) -> Status,
    pub on_run_end: extern "C" fn(*mut Self, *const OrtRunOptions, bool) -> Status,
    pub rest: Unused<5>,
}

/// `OrtNodeComputeInfo`.
#[repr(C)]
pub struct ComputeTable {
    pub version: u32,
    pub create_state: unsafe extern "C" fn(*mut Self, *mut c_void, *mut *mut c_void) -> Status,
    pub compute: unsafe extern "C" fn(*mut Self, *mut c_void, *mut OrtKernelContext) -> Status,
    pub release_state: extern "C" fn(*mut Self, *mut c_void),
}

/// `OrtDataTransferImpl`.
#[repr(C)]
pub struct TransferTable {
    pub version: u32,
    pub release: unsafe extern "C" fn(*mut Self),
    pub can_copy:
        unsafe extern "C" fn(*const Self, *const MemoryDevice, *const MemoryDevice) -> bool,
    pub copy: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtValue,
        *const *mut OrtValue,
        *const *mut c_void,
        usize,
    ) -> Status,
}

/// `OrtNodeFusionOptions`.
#[repr(C)]
pub struct FusionOptions {
    pub version: u32,
    pub drop_constant_initializers: bool,
}

/// The start of `OrtEpApi`. The types of devices and of memory are read as numbers, since a later
/// version may add some.
#[repr(C)]
pub struct PluginApi {
    pub create_device: unsafe extern "C" fn(
        *mut FactoryTable,
        *const OrtHardwareDevice,
        *const OrtKeyValuePairs,
        *const OrtKeyValuePairs,
        *mut *mut OrtEpDevice,
    ) -> Status,
    release_device: Unused<1>,
    pub fuse_nodes: unsafe extern "C" fn(
        *mut GraphSupport,
        *const *const OrtNode,
        usize,
        *const FusionOptions,
    ) -> Status,
    add_single_node_and_node_name: Unused<2>,
    pub add_allocator_info: unsafe extern "C" fn(*mut OrtEpDevice, *const OrtMemoryInfo) -> Status,
    pub device_of_info: unsafe extern "C" fn(*const OrtMemoryInfo) -> *const MemoryDevice,
    pub device_of_value: unsafe extern "C" fn(*const OrtValue) -> *const MemoryDevice,
    are_equal: Unused<1>,
    pub device_type: unsafe extern "C" fn(*const MemoryDevice) -> i32,
    pub memory_type: unsafe extern "C" fn(*const MemoryDevice) -> i32,
    pub vendor_id: unsafe extern "C" fn(*const MemoryDevice) -> u32,
    pub device_id: unsafe extern "C" fn(*const MemoryDevice) -> u32,
    streams: Unused<3>,
    pub create_hardware: unsafe extern "C" fn(
        OrtHardwareDeviceType,
        u32,
        u32,
        *const c_char,
        *const OrtKeyValuePairs,
        *mut *mut OrtHardwareDevice,
    ) -> Status,
    pub release_hardware: unsafe extern "C" fn(*mut OrtHardwareDevice),
}
