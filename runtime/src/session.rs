//! A loaded model, with the same interface on every target.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use indexmap::IndexMap;

use crate::backend::Backend;
use crate::cpu::CpuBackend;
use crate::cuda::CudaBackend;
use crate::manifest::{Machine, Manifest, Port};
use crate::plan::{FAULT_BYTES, FAULTS_OFFSET, Place, Plan};
use crate::{Artifact, Conversion, Error, Result, Tensor};

/// How to run an artifact. Each target ignores the options of the other.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionOptions {
    /// CPU: how many threads compute, the caller included. The default is one for each core.
    pub threads: Option<NonZeroUsize>,
    /// CUDA: whether a run is replayed as a graph, the default, or launched kernel by kernel.
    pub graph: bool,
    /// CUDA: a folder in which to keep assembled kernels. By default none are kept.
    pub cache_dir: Option<PathBuf>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self { threads: None, graph: true, cache_dir: None }
    }
}

/// An artifact that is ready to run: its code is loaded and all its memory is allocated.
///
/// Inputs keep their values from one run to the next.
pub struct Session {
    manifest: Manifest,
    plan: Plan,
    pub(crate) backend: Box<dyn Backend>,
    /// Whether each input has been set.
    given: Vec<bool>,
    /// A copy of the fault words, kept here so that a run allocates nothing.
    faults: Vec<u8>,
    can_fault: bool,
    /// Whether a fault word may be set by a launch that is over.
    stale_faults: bool,
    has_outputs: bool,
}

impl Session {
    /// Loads `artifact` on the target that it was compiled for.
    pub fn new(artifact: &Artifact, options: &SessionOptions) -> Result<Self> {
        let manifest = artifact.manifest();
        let plan = Plan::new(manifest);
        let backend: Box<dyn Backend> = match &manifest.machine {
            Machine::Cpu { .. } => Box::new(CpuBackend::load(artifact, &plan, options)?),
            Machine::Cuda { arch } => Box::new(CudaBackend::load(artifact, arch, &plan, options)?),
        };
        Ok(Self {
            given: vec![false; manifest.inputs.len()],
            faults: vec![0; manifest.kernels.len() * FAULT_BYTES],
            can_fault: manifest.kernels.iter().any(|kernel| !kernel.faults.is_empty()),
            stale_faults: false,
            has_outputs: false,
            manifest: manifest.clone(),
            plan,
            backend,
        })
    }

    /// The manifest of the artifact that was loaded.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Copies `tensor` to the input called `name`, and says whether [`Port::accept`] converted it.
    pub fn set_input(&mut self, name: &str, tensor: &Tensor) -> Result<Option<Conversion>> {
        let inputs = &self.manifest.inputs;
        let Some(index) = inputs.iter().position(|port| port.name == name) else {
            return Err(Error::UnknownInput { name: name.to_owned(), known: names(inputs) });
        };
        let (tensor, conversion) = inputs[index].accept(tensor)?;
        let Place::Arena(offset) = self.plan.places[inputs[index].buffer] else {
            unreachable!("validation keeps inputs out of the weights");
        };
        self.has_outputs = false;
        self.backend.write(offset, tensor.bytes())?;
        self.given[index] = true;
        Ok(conversion)
    }

    /// Sets every input that has no value yet to [`Port::seeded`], and gives their names.
    pub fn seed_missing_inputs(&mut self, seed: u64) -> Result<Vec<String>> {
        let missing: Vec<Port> = self.missing_inputs().cloned().collect();
        for port in &missing {
            self.set_input(&port.name, &port.seeded(seed))?;
        }
        Ok(names(&missing))
    }

    /// Runs the model once, without allocating. The first fault that a kernel raised is an error.
    pub fn run(&mut self) -> Result<()> {
        if self.stale_faults {
            self.faults.fill(0);
            self.backend.write(FAULTS_OFFSET, &self.faults)?;
        }
        self.launch()?;
        if self.can_fault {
            self.check_faults()?;
        }
        self.stale_faults = false;
        self.has_outputs = true;
        Ok(())
    }

    /// Launches the kernels and waits for them, and does nothing else: this is what to time.
    ///
    /// Faults go unnoticed, so outputs can be read only after a [`run`](Self::run).
    pub fn launch(&mut self) -> Result<()> {
        if self.given.contains(&false) {
            return Err(Error::MissingInputs { names: names(self.missing_inputs()) });
        }
        self.stale_faults = self.can_fault;
        self.backend.launch()
    }

    /// A copy of the output called `name`.
    pub fn output(&self, name: &str) -> Result<Tensor> {
        let outputs = &self.manifest.outputs;
        match outputs.iter().find(|port| port.name == name) {
            Some(port) => self.read(port),
            None => Err(Error::UnknownOutput { name: name.to_owned(), known: names(outputs) }),
        }
    }

    /// A copy of every output, in the model's order.
    pub fn outputs(&self) -> Result<IndexMap<String, Tensor>> {
        self.manifest.outputs.iter().map(|port| Ok((port.name.clone(), self.read(port)?))).collect()
    }

    fn read(&self, port: &Port) -> Result<Tensor> {
        if !self.has_outputs {
            return Err(Error::NoOutputs);
        }
        let mut bytes = vec![0; port.dtype.bytes_for(&port.shape).expect("ports were validated")];
        self.backend.read(self.plan.places[port.buffer], &mut bytes)?;
        Ok(Tensor::from_bytes(port.dtype, &port.shape, bytes).expect("sized by its shape"))
    }

    fn missing_inputs(&self) -> impl Iterator<Item = &Port> {
        let inputs = self.manifest.inputs.iter().zip(&self.given);
        inputs.filter(|(_, given)| !**given).map(|(port, _)| port)
    }

    fn check_faults(&mut self) -> Result<()> {
        self.backend.read(Place::Arena(FAULTS_OFFSET), &mut self.faults)?;
        for (kernel, &word) in self.manifest.kernels.iter().zip(self.faults.as_chunks().0) {
            if let Some(index) = u32::from_le_bytes(word).checked_sub(1) {
                let listed = kernel.faults.get(index as usize).cloned();
                let fault = listed.unwrap_or_else(|| format!("unlisted fault {}", index + 1));
                return Err(Error::Fault { symbol: kernel.symbol.clone(), fault });
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("machine", &self.manifest.machine)
            .field("kernels", &self.manifest.kernels.len())
            .field("arena_bytes", &self.plan.arena_bytes)
            .finish_non_exhaustive()
    }
}

fn names<'p>(ports: impl IntoIterator<Item = &'p Port>) -> Vec<String> {
    ports.into_iter().map(|port| port.name.clone()).collect()
}
