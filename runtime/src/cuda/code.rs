//! Loading a model's kernels and weights onto the GPU.

use std::sync::Arc;

use super::device::Device;
use super::function::Function;
use super::messages::Messages;
use super::parallel::map_in_parallel;
use super::stream::Memory;
use super::weights::upload_weights;
use super::{capture, cubin, cupti};
use crate::artifact::Artifact;
use crate::error::Result;
use crate::monitor::Meter;
use crate::options::SessionOptions;
use crate::weights::Slice;

/// A model's kernels and weights on the GPU.
pub(crate) struct CudaCode {
    /// For each kernel, one for each of its bodies.
    pub(super) functions: Vec<Vec<Function>>,
    pub(super) weights: Vec<Arc<Slice<Memory>>>,
    pub(super) use_graphs: bool,
    is_real_run: bool,
    /// Whether the options ask for device-side assertions.
    pub(super) asserts: bool,
    pub(super) has_steps: bool,
    /// Whether every body can write timestamps and assert. Those of older artifacts cannot.
    pub(super) is_instrumented: bool,
    pub(super) messages: Messages,
    pub(super) meter: Meter,
    pub(super) device: Device,
}

impl CudaCode {
    pub(crate) fn load(artifact: &Artifact, arch: &str, options: &SessionOptions) -> Result<Self> {
        let device = Device::open_for(options.gpu, arch)?;
        let _context = device.bind()?;
        capture::drop_released();
        let weights = upload_weights(&device, artifact)?;
        let bodies = cubin::assemble_bodies(&device, artifact, options.cache_dir.as_deref())?;
        let manifest = artifact.manifest();
        let load_kernel = |&step: &usize| {
            let _context = device.bind()?;
            let load = |(body, launch)| {
                let maps = manifest.tensor_maps.get(&body).cloned().unwrap_or_default();
                let kernel = &manifest.kernels[step];
                let function = Function::load(&device, kernel, launch, &bodies[&body], maps)?;
                // The driver may put off loading until the function is looked up, and a new size
                // should not wait for that.
                if manifest.open.is_some() {
                    function.handle()?;
                }
                Ok(function)
            };
            manifest.bodies(step).into_iter().map(load).collect()
        };
        // This assembles too, for a body that is kept as PTX.
        let functions = map_in_parallel(&Vec::from_iter(0..manifest.kernels.len()), load_kernel)?;
        Ok(Self {
            functions,
            weights,
            use_graphs: options.graph,
            is_real_run: options.real_run,
            asserts: options.asserts,
            has_steps: !manifest.steps().is_empty(),
            is_instrumented: bodies.values().all(|body| body.is_instrumented),
            messages: Messages::upload(&device, manifest)?,
            meter: Meter::new(manifest),
            device,
        })
    }

    /// Whether kernels may start before the previous one has ended. Another profiler would count
    /// their waits as their time.
    pub(super) fn starts_early(&self) -> bool {
        self.device.has_cuda_12_3() && (self.is_real_run || !cupti::is_timed_by_other())
    }
}
