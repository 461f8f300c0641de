//! A kernel that is set up once and launched many times, by any thread.

use std::ffi::{CStr, CString, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUDA_KERNEL_NODE_PARAMS, CUfunc_st, CUfunction, CUfunction_attribute, CUlaunchAttribute,
    CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig, CUmodule, CUtensorMap,
};
use kernym_format::manifest::{Kernel, Launch, TensorMap};

use super::cubin::{Cubin, Placement};
use super::device::{Device, Owned};
use super::driver::{During, output};
use super::once::OnceHandle;
use super::stream::Stream;
use super::{assembler, cupti, tensor_map};
use crate::error::{Error, Result};
use crate::record::Detail;

/// CUDA keeps this much of a multiprocessor's shared memory for itself in each block.
const RESERVED_SHARED_BYTES: u32 = 1 << 10;

/// A body that is loaded under one kernel's symbol.
pub(super) struct Function {
    symbol: CString,
    threads: u32,
    shared_bytes: u32,
    pub(super) placement: Placement,
    tensor_maps: Vec<TensorMap>,
    /// How many pointers come before its sizes.
    pointers: usize,
    handle: OnceHandle<CUfunc_st>,
    module: ManuallyDrop<Owned<CUmodule>>,
    /// The [`cupti::epoch`] in which it was loaded.
    epoch: u64,
}

/// How one session launches a kernel.
#[derive(Default)]
pub(super) struct Call {
    /// The position of its [`Function`] among the kernel's.
    pub(super) body: usize,
    blocks: u32,
    /// A parameter of 32 bits gets the low half of its value, since that comes first in memory.
    values: Vec<u64>,
    /// They follow the values, from which they are made. There are none until they are encoded.
    tensor_maps: Vec<CUtensorMap>,
    /// The driver takes a pointer to each value and each map.
    pointers: Vec<*mut c_void>,
}

// SAFETY: the pointers lead to the values, which move with them.
unsafe impl Send for Call {}

impl Call {
    /// This allocates only if there are more values than ever before.
    pub(super) fn set(&mut self, body: usize, blocks: u32, values: impl Iterator<Item = u64>) {
        (self.body, self.blocks) = (body, blocks);
        self.values.clear();
        self.values.extend(values);
        self.tensor_maps.clear();
        self.point_at_values();
    }

    /// Replaces the last values, if it has been set.
    pub(super) fn set_last<const N: usize>(&mut self, values: [u64; N]) {
        if let Some(last) = self.values.last_chunk_mut() {
            *last = values;
            self.point_at_values();
        }
    }

    fn point_at_values(&mut self) {
        self.pointers.clear();
        self.pointers
            .extend(self.values.iter().map(|it| ptr::from_ref(it).cast_mut().cast::<c_void>()));
        self.pointers.extend(self.tensor_maps.iter().map(|it| ptr::from_ref(it).cast_mut().cast()));
    }

    /// Makes the tensor maps that `function` takes, unless that was done since the call was set.
    pub(super) fn encode_tensor_maps(&mut self, function: &Function) -> Result<()> {
        if self.tensor_maps.len() == function.tensor_maps.len() {
            return Ok(());
        }
        let (pointers, sizes) = self.values.split_at(function.pointers);
        for map in &function.tensor_maps[self.tensor_maps.len()..] {
            let encoded = tensor_map::encode(map, pointers, sizes);
            self.tensor_maps
                .push(encoded.during(format_args!("describe a tensor of {}", function.symbol()))?);
        }
        self.point_at_values();
        Ok(())
    }

    pub(super) fn copy_from(&mut self, other: &Self) {
        self.set(other.body, other.blocks, other.values.iter().copied());
    }
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        (self.body, self.blocks, &self.values) == (other.body, other.blocks, &other.values)
    }
}

impl Drop for Function {
    /// CUPTI caches a traced kernel's name, and would report it for a later kernel that is loaded
    /// at the same address. So a module that may have been traced is never unloaded.
    fn drop(&mut self) {
        if !cupti::has_recorded_since(self.epoch) {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.module) };
        }
    }
}

impl Function {
    pub(super) fn load(
        device: &Device,
        kernel: &Kernel,
        launch: Launch,
        body: &Cubin,
        tensor_maps: Vec<TensorMap>,
    ) -> Result<Self> {
        // The last pointer is to the fault word.
        let (symbol, pointers) =
            (kernel.symbol.as_str(), kernel.reads.len() + kernel.writes.len() + 1);
        let Launch::Cuda { threads, shared_bytes, .. } = launch else {
            unreachable!("validation matches launches to the machine");
        };
        let available = device.gpu.shared_bytes.saturating_sub(RESERVED_SHARED_BYTES);
        if shared_bytes > available {
            let (symbol, name) = (symbol.to_string(), device.gpu.name.clone());
            return Err(Error::TooLittleSharedMemory {
                symbol,
                name,
                needed: shared_bytes,
                available,
            });
        }
        let image = body.with_symbol(symbol);
        // SAFETY: the image is the assembler's, and patching changes only the name.
        let module =
            unsafe { assembler::load(device, &image) }.during(format_args!("load {symbol}"))?;
        let symbol = CString::new(symbol).expect("a legal symbol has no NUL");
        let (placement, handle) = (body.placement, OnceHandle::new());
        let (module, epoch) = (ManuallyDrop::new(module), cupti::epoch());
        Ok(Self {
            symbol,
            threads,
            shared_bytes,
            placement,
            tensor_maps,
            pointers,
            handle,
            module,
            epoch,
        })
    }

    pub(super) fn symbol(&self) -> &str {
        self.symbol.to_str().expect("a legal symbol is ASCII")
    }

    pub(super) fn handle(&self) -> Result<CUfunction> {
        self.handle.get(|| self.set_up())
    }

    /// Looks up the function and sets its shared memory limit. This is done only once, because both
    /// calls take a lock in the driver, on which launching threads would contend.
    fn set_up(&self) -> Result<CUfunction> {
        let (symbol, shared_bytes) = (self.symbol(), self.shared_bytes);
        let (module, name) = (self.module.get(), self.symbol.as_ptr());
        // SAFETY: the module is alive, and the call writes the function.
        let function = unsafe { output(|f| sys::cuModuleGetFunction(f, module, name)) }
            .during(format_args!("find {symbol}"))?;
        // Set even for small sizes, because the default limit of 48 KB includes static shared
        // memory.
        if shared_bytes > 0 {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let bytes = i32::try_from(shared_bytes).unwrap_or(i32::MAX);
            // SAFETY: the function's module is alive.
            unsafe { sys::cuFuncSetAttribute(function, limit, bytes) }
                .during(format_args!("give {symbol} {shared_bytes} bytes of shared memory"))?;
        }
        Ok(function)
    }

    /// Its name and the details of a launch, as the driver has them. That needs CUDA 12.3.
    pub(super) fn describe(&self, call: &Call) -> Result<(Arc<str>, Detail)> {
        let (function, action) = (self.handle()?, format!("describe {}", self.symbol()));
        let registers = CUfunction_attribute::CU_FUNC_ATTRIBUTE_NUM_REGS;
        // SAFETY: the function's module is alive, and owns the C string that the first call gives.
        let (name, registers) = unsafe {
            let name = output(|name| sys::cuFuncGetName(name, function)).during(&action)?;
            let registers = output(|count| sys::cuFuncGetAttribute(count, registers, function));
            (CStr::from_ptr(name).to_string_lossy(), registers.during(&action)? as u16)
        };
        let (grid, block) = ([call.blocks, 1, 1], [self.threads, 1, 1]);
        Ok((name.into(), Detail::Grid { grid, block, registers, shared_bytes: self.shared_bytes }))
    }

    /// The parameters of a launch, in the form that a graph node takes. They point into
    /// `call`.
    pub(super) fn node(&self, call: &Call) -> Result<CUDA_KERNEL_NODE_PARAMS> {
        Ok(CUDA_KERNEL_NODE_PARAMS {
            func: self.handle()?,
            gridDimX: call.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: call.pointers.as_ptr().cast_mut(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        })
    }

    /// Launches it so that it may start before the stream's previous kernel has ended.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch), and its placement must allow that.
    pub(super) unsafe fn launch_early(&self, call: &Call, stream: &Stream) -> Result<()> {
        let mut attribute = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let node = self.node(call)?;
        let config = CUlaunchConfig {
            gridDimX: node.gridDimX,
            gridDimY: node.gridDimY,
            gridDimZ: node.gridDimZ,
            blockDimX: node.blockDimX,
            blockDimY: node.blockDimY,
            blockDimZ: node.blockDimZ,
            sharedMemBytes: node.sharedMemBytes,
            hStream: stream.handle(),
            attrs: &mut attribute,
            numAttrs: 1,
        };
        // SAFETY: the caller's promise, and the driver copies the attribute.
        unsafe { sys::cuLaunchKernelEx(&config, node.func, node.kernelParams, node.extra) }
            .during(format_args!("launch {}", self.symbol()))
    }

    /// # Safety
    ///
    /// The memory that the arguments point to must stay allocated until the kernel has finished.
    pub(super) unsafe fn launch(&self, call: &Call, stream: &Stream) -> Result<()> {
        let node = self.node(call)?;
        // SAFETY: the caller's promise; the artifact's code is trusted to keep to its manifest.
        unsafe {
            sys::cuLaunchKernel(
                node.func,
                node.gridDimX,
                node.gridDimY,
                node.gridDimZ,
                node.blockDimX,
                node.blockDimY,
                node.blockDimZ,
                node.sharedMemBytes,
                stream.handle(),
                node.kernelParams,
                node.extra,
            )
        }
        .during(format_args!("launch {}", self.symbol()))
    }
}
