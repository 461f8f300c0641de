//! The CUDA target. It needs the driver alone, which is loaded when it is first used.

mod arch;
mod cache;
mod cubin;
mod cupti;
mod device;
mod step;
mod stream;

use std::fs::File;
use std::io::Read;

pub(crate) use arch::Arch;
use cupti::Subscription;
use device::Device;
pub use device::Gpu;
use step::{Graph, Step};
use stream::{Memory, Stream};

use crate::backend::Backend;
use crate::manifest::WEIGHTS_FILE;
use crate::plan::{FAULT_BYTES, FAULTS_OFFSET, Place, Plan};
use crate::trace::Recording;
use crate::{Artifact, Error, Result, SessionOptions};

/// How much of the weights is in host memory at a time, on its way to the GPU.
const STAGING_BYTES: usize = 8 << 20;

/// Fields are dropped in order, so each comes before those that it refers to.
pub(crate) struct CudaBackend {
    subscription: Option<Subscription>,
    graph: Option<Graph>,
    steps: Vec<Step>,
    weights: Memory,
    arena: Memory,
    stream: Stream,
    device: Device,
}

impl CudaBackend {
    pub(crate) fn load(
        artifact: &Artifact,
        arch: &str,
        plan: &Plan,
        options: &SessionOptions,
    ) -> Result<Self> {
        let manifest = artifact.manifest();
        let device = Device::open(arch)?;
        let stream = Stream::new(&device)?;
        let weights = upload_weights(&device, &stream, artifact)?;
        let arena = Memory::new(&device, plan.arena_bytes)?;
        stream.upload(&arena, FAULTS_OFFSET, &vec![0; manifest.kernels.len() * FAULT_BYTES])?;
        let address = |place| match place {
            Place::Weights(offset) => weights.address(offset, 0),
            Place::Arena(offset) => arena.address(offset, 0),
        };

        let bodies = cubin::assemble_bodies(&device, artifact, options.cache_dir.as_deref())?;
        let steps = manifest.kernels.iter().enumerate().map(|(step, kernel)| {
            let arguments = plan.arguments(manifest, step).map(address).collect();
            Step::load(&device, kernel, &bodies[&kernel.body], arguments)
        });
        let steps = steps.collect::<Result<Vec<_>>>()?;
        let graph = options.graph.then(|| Graph::new(&device, &steps)).transpose()?;
        Ok(Self { subscription: None, graph, steps, weights, arena, stream, device })
    }

    /// CUPTI instruments graphs. A new one as a trace starts and ends makes sure that every node
    /// is recorded, and that later runs do not pay for it.
    fn renew_graph(&mut self) -> Result<()> {
        if let Some(graph) = &mut self.graph {
            *graph = Graph::new(&self.device, &self.steps)?;
        }
        Ok(())
    }
}

fn upload_weights(device: &Device, stream: &Stream, artifact: &Artifact) -> Result<Memory> {
    let total = artifact.weight_bytes();
    let weights = Memory::new(device, total)?;
    if total > 0 {
        let path = artifact.dir().join(WEIGHTS_FILE);
        let mut file = File::open(&path).map_err(Error::io(&path))?;
        let mut staging = vec![0; STAGING_BYTES];
        for offset in (0..total).step_by(STAGING_BYTES) {
            let piece = &mut staging[..STAGING_BYTES.min((total - offset) as usize)];
            file.read_exact(piece).map_err(Error::io(&path))?;
            stream.upload(&weights, offset, piece)?;
        }
    }
    Ok(weights)
}

impl Backend for CudaBackend {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.device.bind()?;
        self.stream.upload(&self.arena, offset, bytes)
    }

    fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()> {
        self.device.bind()?;
        match place {
            Place::Weights(offset) => self.stream.download(&self.weights, offset, bytes),
            Place::Arena(offset) => self.stream.download(&self.arena, offset, bytes),
        }
    }

    fn launch(&mut self) -> Result<()> {
        self.device.bind()?;
        // SAFETY: we own the steps and their memory, and wait below even if a launch fails.
        let launched = unsafe {
            match &self.graph {
                Some(graph) => graph.launch(&self.stream),
                None => self.steps.iter().try_for_each(|step| step.launch(&self.stream)),
            }
        };
        launched.and(self.stream.wait())
    }

    fn start_recording(&mut self) -> Result<()> {
        self.device.bind()?;
        let subscription = Subscription::start(self.device.driver_version)?;
        self.renew_graph()?;
        self.subscription = Some(subscription);
        Ok(())
    }

    fn stop_recording(&mut self) -> Result<Recording> {
        let Some(subscription) = self.subscription.take() else { return Ok(Recording::default()) };
        // Flushing does not wait for kernels, and others in the process may have launched some.
        self.device.synchronize()?;
        let recording = subscription.stop()?;
        self.renew_graph()?;
        Ok(recording)
    }
}
