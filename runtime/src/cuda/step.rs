//! A kernel that is set up once and launched many times, alone or in a graph.

use std::ffi::{CString, c_void};
use std::ptr;

use cudarc::driver::sys::{
    self, CUDA_KERNEL_NODE_PARAMS, CUdeviceptr, CUfunction, CUfunction_attribute, CUgraphExec,
    CUmodule,
};

use super::cubin::Cubin;
use super::device::{Device, During, Owned, output};
use super::stream::Stream;
use crate::Result;
use crate::manifest::{Kernel, Launch};

/// A launch with nothing left to look up or set.
pub(super) struct Step {
    symbol: String,
    function: CUfunction,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    /// The driver takes a pointer to each argument.
    parameters: Vec<*mut c_void>,
    _arguments: Vec<CUdeviceptr>,
    _module: Owned<CUmodule>,
}

// SAFETY: the pointers lead to the step's own module and arguments, which move with it.
unsafe impl Send for Step {}

impl Step {
    pub(super) fn load(
        device: &Device,
        kernel: &Kernel,
        body: &Cubin,
        arguments: Vec<CUdeviceptr>,
    ) -> Result<Self> {
        let Launch::Cuda { blocks, threads, shared_bytes } = kernel.launch else {
            unreachable!("validation matches launches to the machine");
        };
        let symbol = kernel.symbol.clone();
        let image = body.stamp(&symbol);
        let name = CString::new(symbol.as_str()).expect("a legal symbol has no NUL");

        // SAFETY: the image is a whole cubin, which the driver copies; the functions are a pair.
        let module = unsafe {
            device.own(|m| sys::cuModuleLoadData(m, image.as_ptr().cast()), sys::cuModuleUnload)
        }
        .during(format_args!("load {symbol}"))?;
        // SAFETY: the module is alive, and the call writes the function.
        let function =
            unsafe { output(|f| sys::cuModuleGetFunction(f, module.get(), name.as_ptr())) }
                .during(format_args!("find {symbol}"))?;
        // Whatever the size: the default limit of 48 KB counts static shared memory too.
        if shared_bytes > 0 {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let bytes = i32::try_from(shared_bytes).unwrap_or(i32::MAX);
            // SAFETY: the function's module is alive.
            unsafe { sys::cuFuncSetAttribute(function, limit, bytes) }
                .during(format_args!("give {symbol} {shared_bytes} bytes of shared memory"))?;
        }

        Ok(Self {
            symbol,
            function,
            blocks,
            threads,
            shared_bytes,
            parameters: arguments.iter().map(|a| ptr::from_ref(a).cast_mut().cast()).collect(),
            _arguments: arguments,
            _module: module,
        })
    }

    /// # Safety
    ///
    /// The memory that the arguments point to must stay allocated until the kernel has finished.
    pub(super) unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let Self { function, blocks, threads, shared_bytes, .. } = *self;
        let (stream, parameters) = (stream.handle(), self.parameters.as_ptr().cast_mut());
        let extra = ptr::null_mut();
        // SAFETY: the caller's promise; the artifact's code is trusted to keep to its manifest.
        unsafe {
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                parameters,
                extra,
            )
        }
        .during(format_args!("launch {}", self.symbol))
    }

    fn as_node(&self) -> CUDA_KERNEL_NODE_PARAMS {
        CUDA_KERNEL_NODE_PARAMS {
            func: self.function,
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: self.parameters.as_ptr().cast_mut(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        }
    }
}

/// Steps that run one after another from a single launch.
pub(super) struct Graph(Owned<CUgraphExec>);

impl Graph {
    /// Adds nodes one by one. Capturing a stream would fail if another thread synchronised.
    pub(super) fn new(device: &Device, steps: &[Step]) -> Result<Self> {
        // SAFETY: the two functions are a pair.
        let graph = unsafe { device.own(|g| sys::cuGraphCreate(g, 0), sys::cuGraphDestroy) }
            .during("create a graph")?;
        let mut previous = None;
        for step in steps {
            let after = previous.as_ref().map_or(ptr::null(), ptr::from_ref);
            let (count, parameters) = (usize::from(previous.is_some()), step.as_node());
            // SAFETY: `after` holds `count` nodes of this graph; the driver copies the parameters.
            let node = unsafe {
                output(|n| sys::cuGraphAddKernelNode_v2(n, graph.get(), after, count, &parameters))
            };
            previous = Some(node.during(format_args!("add {} to a graph", step.symbol))?);
        }
        // SAFETY: the two functions are a pair, and the result does not refer to `graph`.
        let executable = unsafe {
            let instantiate = |exec| sys::cuGraphInstantiateWithFlags(exec, graph.get(), 0);
            device.own(instantiate, sys::cuGraphExecDestroy)
        };
        executable.map(Self).during("instantiate a graph")
    }

    /// # Safety
    ///
    /// The steps must be alive, and it must be safe to launch each of them.
    pub(super) unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuGraphLaunch(self.0.get(), stream.handle()) }.during("launch a graph")
    }
}
