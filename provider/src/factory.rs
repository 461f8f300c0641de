//! The library's entry points, and the devices that it offers: the CPU, and then each GPU.

use std::ffi::{c_char, c_void};
use std::ptr;

use kernym_runtime::Gpu;
use ort_sys::{
    OrtAllocator, OrtAllocatorType, OrtApiBase, OrtDeviceMemoryType, OrtEpDevice,
    OrtHardwareDevice, OrtHardwareDeviceType, OrtKeyValuePairs, OrtLogger, OrtMemoryInfo,
    OrtMemoryInfoDeviceType, OrtSessionOptions, OrtStatusPtr,
};

use crate::abi::{FactoryTable, MemoryDevice, ProviderTable, TransferTable, VERSION};
use crate::api::{
    self, Log, NAME, Result, api, array, c_string, check, failure, get, guard, invalid, plugin_api,
    release, result_of,
};
use crate::gpu::{self, Allocator};
use crate::options::Options;
use crate::provider::Provider;
use crate::tensor::{Memory, NVIDIA};

/// ONNX Runtime sees only the table.
#[repr(C)]
struct Factory {
    table: FactoryTable,
    /// By their numbers in CUDA.
    gpus: Vec<GpuDevice>,
}

/// We describe the GPUs ourselves. ONNX Runtime's own list may lack them in a container, and it
/// ignores `CUDA_VISIBLE_DEVICES`.
struct GpuDevice {
    hardware: *mut OrtHardwareDevice,
    memory: *mut OrtMemoryInfo,
}

impl GpuDevice {
    fn new(number: usize, gpu: &Gpu) -> Result<Self> {
        let mut device = Self { hardware: ptr::null_mut(), memory: ptr::null_mut() };
        let (id, mut metadata) = (number as u32, ptr::null_mut());
        // SAFETY: every string and pair is copied, and the pairs are released after their last use.
        unsafe {
            device.memory = get!(CreateMemoryInfo_V2(
                c"Kernym".as_ptr(),
                OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_GPU,
                NVIDIA,
                id as i32,
                OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT,
                0,
                OrtAllocatorType::OrtDeviceAllocator
            ))?;
            (api().CreateKeyValuePairs)(&mut metadata);
            (api().AddKeyValuePair)(metadata, c"name".as_ptr(), c_string(&gpu.name).as_ptr());
            let (kind, vendor) = (OrtHardwareDeviceType::OrtHardwareDeviceType_GPU, c"NVIDIA");
            let hardware = result_of(|out| {
                (plugin_api().create_hardware)(kind, NVIDIA, id, vendor.as_ptr(), metadata, out)
            });
            (api().ReleaseKeyValuePairs)(metadata);
            device.hardware = hardware?;
        }
        Ok(device)
    }
}

impl Drop for GpuDevice {
    fn drop(&mut self) {
        // SAFETY: each is ours or null, and ONNX Runtime releases a factory after its devices.
        unsafe {
            (plugin_api().release_hardware)(self.hardware);
            (api().ReleaseMemoryInfo)(self.memory);
        }
    }
}

/// # Safety
///
/// Only ONNX Runtime may call this.
#[unsafe(export_name = "CreateEpFactories")]
unsafe extern "C" fn create_factories(
    _registered_name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut FactoryTable,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the interface.
    if let Err(status) = unsafe { api::connect(&*base) } {
        return status;
    }
    guard(|| {
        if room == 0 {
            return Err(failure("there is no room for a factory"));
        }
        let table = FactoryTable {
            version: VERSION,
            name,
            vendor,
            supported_devices,
            create_provider,
            release_provider,
            vendor_id,
            version_text,
            validate_compatibility: [0; _],
            create_allocator,
            release_allocator,
            create_transfer,
            is_stream_aware,
            create_stream,
            rest: [0; _],
        };
        let gpus =
            (0..).map_while(|number| Some(GpuDevice::new(number, &Gpu::numbered(number).ok()?)));
        let factory = Box::new(Factory { table, gpus: gpus.collect::<Result<_>>()? });
        // SAFETY: the interface, and there is room.
        unsafe {
            factories.write(Box::into_raw(factory).cast());
            count.write(1);
        }
        Ok(())
    })
}

/// # Safety
///
/// Only ONNX Runtime may call this.
#[unsafe(export_name = "ReleaseEpFactory")]
unsafe extern "C" fn release_factory(table: *mut FactoryTable) -> OrtStatusPtr {
    // SAFETY: the interface, and `create_factories` boxed it.
    unsafe { release(table.cast::<Factory>()) };
    OrtStatusPtr::default()
}

/// # Safety
///
/// `table` must be the start of a live `Factory`.
unsafe fn gpus<'a>(table: *mut FactoryTable) -> &'a [GpuDevice] {
    // SAFETY: the caller's promise.
    unsafe { &(*table.cast::<Factory>()).gpus }
}

extern "C" fn name(_table: *const FactoryTable) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn vendor(_table: *const FactoryTable) -> *const c_char {
    c"kernym".as_ptr()
}

extern "C" fn vendor_id(_table: *const FactoryTable) -> u32 {
    0
}

extern "C" fn version_text(_table: *const FactoryTable) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

unsafe extern "C" fn supported_devices(
    table: *mut FactoryTable,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    devices: *mut *mut OrtEpDevice,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the interface. No more than `room` devices are written, and ONNX Runtime owns them.
    guard(|| unsafe {
        let is_cpu = |device: &&*const OrtHardwareDevice| {
            (api().HardwareDevice_Type)(**device)
                == OrtHardwareDeviceType::OrtHardwareDeviceType_CPU
        };
        let cpu = array(hardware, hardware_count).iter().find(is_cpu).map(|&it| (it, None));
        let gpus = gpus(table).iter().map(|gpu| (gpu.hardware.cast_const(), Some(gpu.memory)));
        count.write(0);
        for (index, (hardware, memory)) in cpu.into_iter().chain(gpus).take(room).enumerate() {
            let create = plugin_api().create_device;
            let device = result_of(|out| create(table, hardware, ptr::null(), ptr::null(), out))?;
            devices.add(index).write(device);
            count.write(index + 1);
            if let Some(memory) = memory {
                check((plugin_api().add_allocator_info)(device, memory))?;
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn create_provider(
    table: *mut FactoryTable,
    hardware: *const *const OrtHardwareDevice,
    _metadata: *const *const OrtKeyValuePairs,
    count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut *mut ProviderTable,
) -> OrtStatusPtr {
    // SAFETY: the interface, by which the session's logger outlives its providers.
    guard(|| unsafe {
        let &[chosen] = array(hardware, count) else {
            return Err(invalid(format!("a session runs on one device, but {count} were chosen")));
        };
        let gpu = gpus(table).iter().position(|gpu| ptr::eq(gpu.hardware, chosen));
        let made = Provider::new(Options::read(options, gpu)?, Log::new(logger));
        provider.write(Box::into_raw(Box::new(made)).cast());
        Ok(())
    })
}

unsafe extern "C" fn release_provider(_table: *mut FactoryTable, provider: *mut ProviderTable) {
    // SAFETY: the interface, and `create_provider` boxed it.
    unsafe { release(provider.cast::<Provider>()) }
}

/// Null stands for ONNX Runtime's own allocator of host memory.
unsafe extern "C" fn create_allocator(
    table: *mut FactoryTable,
    info: *const OrtMemoryInfo,
    _options: *const OrtKeyValuePairs,
    allocator: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    // SAFETY: the interface, by which a factory outlives its allocators.
    guard(|| unsafe {
        allocator.write(ptr::null_mut());
        if !info.is_null()
            && let Memory::Gpu(number) = Memory::of((plugin_api().device_of_info)(info))
            && let Some(gpu) = gpus(table).get(number)
        {
            allocator.write(Box::into_raw(Box::new(Allocator::new(gpu.memory, number))).cast());
        }
        Ok(())
    })
}

unsafe extern "C" fn release_allocator(_table: *mut FactoryTable, allocator: *mut OrtAllocator) {
    // SAFETY: the interface, and `create_allocator` boxed it.
    unsafe { release(allocator.cast::<Allocator>()) }
}

unsafe extern "C" fn create_transfer(
    table: *mut FactoryTable,
    transfer: *mut *mut TransferTable,
) -> OrtStatusPtr {
    // SAFETY: the interface.
    unsafe {
        let made = (!gpus(table).is_empty()).then(|| Box::new(gpu::transfer()));
        transfer.write(made.map_or(ptr::null_mut(), Box::into_raw));
    }
    OrtStatusPtr::default()
}

/// A part has finished when its node returns, so there are no streams to order.
extern "C" fn is_stream_aware(_table: *const FactoryTable) -> bool {
    false
}

unsafe extern "C" fn create_stream(
    _table: *mut FactoryTable,
    _device: *const MemoryDevice,
    _options: *const OrtKeyValuePairs,
    stream: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: the interface.
    unsafe { stream.write(ptr::null_mut()) };
    OrtStatusPtr::default()
}
