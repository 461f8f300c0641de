//! The CUDA target. It needs the driver alone, which is loaded when it is first used.

mod arch;
mod assembler;
mod backend;
mod cache;
mod context;
mod cubin;
pub(crate) mod cupti;
mod device;
mod function;
mod graph;
mod once;
pub(crate) mod probe;
mod recorder;
mod stream;

/// What `once` is built from, outside its model check.
mod sync {
    pub(super) use std::sync::Mutex;
    pub(super) use std::sync::atomic::AtomicPtr;
}

use std::sync::Arc;

pub(crate) use arch::Arch;
use backend::CudaBackend;
pub(crate) use context::Bound;
use context::Context;
use cudarc::driver::sys;
pub use device::Gpu;
use device::{Device, During};
use function::Function;
pub(crate) use recorder::ContextRecorder;
use stream::{Memory, Stream};

use crate::backend::{Backend, Code};
use crate::plan::Plan;
use crate::{Artifact, Result, SessionOptions};

/// How much of the weights is in host memory at a time, on its way to the GPU.
const STAGING_BYTES: usize = 8 << 20;

/// A model's kernels and weights on the GPU.
pub(crate) struct CudaCode {
    functions: Vec<Function>,
    weights: Memory,
    use_graphs: bool,
    overlaps_when_traced: bool,
    device: Device,
}

impl CudaCode {
    pub(crate) fn load(artifact: &Artifact, arch: &str, options: &SessionOptions) -> Result<Self> {
        let device = Device::open(arch)?;
        let _bound = device.bind()?;
        let weights = upload_weights(&device, artifact)?;
        let bodies = cubin::assemble_bodies(&device, artifact, options.cache_dir.as_deref())?;
        let kernels = artifact.manifest().kernels.iter();
        let functions = kernels.map(|k| Function::load(&device, k, &bodies[&k.body]));
        let functions = functions.collect::<Result<_>>()?;
        let SessionOptions { graph: use_graphs, overlaps_when_traced, .. } = *options;
        Ok(Self { functions, weights, use_graphs, overlaps_when_traced, device })
    }
}

impl Code for CudaCode {
    fn weights_address(&self) -> u64 {
        self.weights.address(0, 0)
    }

    fn backend(self: Arc<Self>, plan: &Plan) -> Result<Box<dyn Backend>> {
        Ok(Box::new(CudaBackend::new(self, plan)?))
    }
}

fn upload_weights(device: &Device, artifact: &Artifact) -> Result<Memory> {
    let total = artifact.weight_bytes();
    let weights = Memory::new(device, total)?;
    if total > 0 {
        let stream = Stream::new(device)?;
        let mut staging = vec![0; STAGING_BYTES];
        for offset in (0..total).step_by(STAGING_BYTES) {
            let piece = &mut staging[..STAGING_BYTES.min((total - offset) as usize)];
            artifact.read_weights(offset, piece)?;
            stream.upload(&weights, offset, piece)?;
        }
    }
    Ok(weights)
}

/// Waits for all work on the GPU, if we use one, and leaves no mark in a trace.
pub(crate) fn fence_for_tool() -> Result<()> {
    let Some(context) = Context::in_use() else { return Ok(()) };
    let _bound = context.bind()?;
    // SAFETY: the call takes no pointers.
    cupti::unrecorded(|| unsafe { sys::cuCtxSynchronize() }).during("finish its work")
}
