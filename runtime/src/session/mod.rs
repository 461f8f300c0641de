//! Running a model, with the same interface on every target.

mod ahead;
mod arena;
mod binding;
mod capture;
mod guests;
mod heap;
mod inputs;
mod launches;
mod model;
mod steps;

use std::fmt;
use std::sync::Arc;

use arena::Arena;
pub use binding::{Address, Allocate, Lent};
use capture::Captured;
use indexmap::IndexMap;
use inputs::Input;
use kernym_format::Tensor;
use kernym_format::manifest::{Machine, Manifest, Port, Sizes};
use launches::Launches;
pub use model::LoadedModel;
pub(crate) use model::ModelState;
use steps::StepMemory;

use crate::artifact::Artifact;
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::options::SessionOptions;
use crate::plan::{FAULT_BYTES, FAULTS_OFFSET, Place};
use crate::tools::Direction;

/// A model that is ready to run.
///
/// It runs at the shapes that its inputs have. With fixed sizes, all the memory that it needs is
/// allocated at once. With open dimensions, its memory grows with the sizes that it runs at.
///
/// Inputs keep their values from one run to the next. One whose values were compiled in starts
/// with them.
pub struct Session {
    /// Declared before `backend`, so that tools are told of the arena's release before it is freed.
    pub(crate) arena: Arena,
    pub(crate) backend: Box<dyn Backend>,
    /// Declared after `backend`, which waits for its kernels when it is dropped.
    steps: StepMemory,
    pub(crate) model: LoadedModel,
    inputs: Vec<Input>,
    /// The sizes for the shapes of `inputs`, once those are known to be valid.
    pub(crate) sizes: Option<Arc<Sizes>>,
    /// Whether `arena` and `launches` are for `sizes`.
    is_laid_out: bool,
    launches: Launches,
    /// The sizes of a decoder's previous step, if the next run is the one that follows it.
    pub(crate) previous_step: Option<Arc<Sizes>>,
    /// A copy of the fault words, kept here so that a run allocates nothing.
    faults: Vec<u8>,
    /// Whether a run must look for faults.
    can_fault: bool,
    /// Whether an earlier launch may have left a fault word set.
    stale_faults: bool,
    has_outputs: bool,
    /// For each input and then each output, whether it is the first port to use its buffer.
    owns_buffer: Vec<bool>,
    /// For each buffer, whether kernels use the caller's memory for it, so that it needs no room.
    is_external: Vec<bool>,
    /// Whether kernels may still point at a caller's memory.
    has_external_bindings: bool,
    /// Whether it belongs to a CUDA graph of the caller's.
    is_captured: bool,
    captured: Option<Captured>,
}

impl LoadedModel {
    /// Makes a session, which has the inputs, outputs and working memory for one thread's runs.
    pub fn session(&self) -> Result<Session> {
        let mut session = self.session_for_lending()?;
        if self.manifest().open.is_none() {
            session.prepare()?;
        }
        Ok(session)
    }

    /// A session for [`run_on`](Session::run_on). It allocates when it runs, and then only for the
    /// inputs and outputs that it has to copy.
    pub fn session_for_lending(&self) -> Result<Session> {
        Session::unallocated(self.clone())
    }
}

impl Session {
    /// Loads `artifact` for this session alone. A [`LoadedModel`] can be shared with others.
    pub fn new(artifact: &Artifact, options: &SessionOptions) -> Result<Self> {
        LoadedModel::load(artifact, options)?.session()
    }

    fn unallocated(model: LoadedModel) -> Result<Self> {
        let manifest = model.manifest();
        let open_kernels = manifest.open.iter().flat_map(|open| &open.kernels);
        let mut other_bodies = open_kernels.flat_map(|kernel| &kernel.bodies);
        let mut is_used = vec![false; manifest.buffers.len()];
        let is_first = |port: &Port| !std::mem::replace(&mut is_used[port.buffer], true);
        let mut session = Self {
            arena: Arena::default(),
            backend: Arc::clone(&model.0.code).backend(&model.0.planner.order)?,
            steps: StepMemory::default(),
            model: model.clone(),
            inputs: vec![Input::default(); manifest.inputs.len()],
            sizes: None,
            is_laid_out: false,
            launches: Launches::new(manifest),
            previous_step: None,
            faults: vec![0; manifest.kernels.len() * FAULT_BYTES],
            can_fault: manifest.kernels.iter().any(|kernel| !kernel.faults.is_empty())
                || other_bodies.any(|body| !body.faults.is_empty()),
            stale_faults: false,
            has_outputs: false,
            owns_buffer: manifest.inputs.iter().chain(&manifest.outputs).map(is_first).collect(),
            is_external: vec![false; manifest.buffers.len()],
            has_external_bindings: false,
            is_captured: false,
            captured: None,
        };
        session.can_fault &= !session.backend.asserts();
        if manifest.open.is_none() {
            session
                .set_input_shapes(&Vec::from_iter(manifest.inputs.iter().map(|it| &it.shape)))?;
        }
        for port in &manifest.inputs {
            if let Some(fixed) = port.fixed() {
                session.set_input(&port.name, &fixed)?;
            }
        }
        Ok(session)
    }

    /// The manifest of the artifact that was loaded.
    pub fn manifest(&self) -> &Manifest {
        self.model.manifest()
    }

    /// Runs the model once. The first fault that a kernel raised is an error.
    ///
    /// It allocates only if the shapes of the inputs have changed since the last run, or if the
    /// model has [steps](Manifest::steps).
    pub fn run(&mut self) -> Result<()> {
        self.has_outputs = false;
        self.prepare_own_inputs()?;
        self.clear_faults()?;
        self.launch_and_wait(&mut || false)?;
        let sizes = self.sizes()?;
        self.check_faults(&sizes)?;
        self.has_outputs = true;
        Ok(())
    }

    /// Launches the kernels and waits for them. After a first run at the same shapes it does
    /// nothing else, so this is what to time.
    ///
    /// Faults go unnoticed, so outputs can be read only after a [`run`](Self::run).
    pub fn launch(&mut self) -> Result<()> {
        self.prepare_own_inputs()?;
        if self.has_steps() {
            // Its sizes and its memory may change, and it looks for faults before it reads a size.
            self.has_outputs = false;
            self.clear_faults()?;
        }
        self.launch_and_wait(&mut || false)
    }

    fn prepare_own_inputs(&mut self) -> Result<()> {
        if self.missing_inputs().next().is_some() {
            return Err(Error::MissingInputs { names: names(self.missing_inputs()) });
        }
        self.unbind_ports()?;
        self.prepare()
    }

    fn prepare(&mut self) -> Result<()> {
        let sizes = self.lay_out()?;
        self.commit(&sizes)
    }

    /// A run that has steps commits each stretch of kernels when it gets there.
    fn commit(&mut self, sizes: &Sizes) -> Result<()> {
        if self.has_steps() {
            return Ok(());
        }
        self.launches.commit(&mut *self.backend, self.model.manifest(), sizes)
    }

    pub(crate) fn has_steps(&self) -> bool {
        !self.manifest().steps().is_empty()
    }

    fn launch_and_wait(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let _context = self.backend.bind()?;
        let submitted = self.submit(is_interrupted);
        submitted.and(self.backend.wait())
    }

    fn submit(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        if self.has_steps() {
            return self.submit_steps(is_interrupted);
        }
        self.stale_faults = self.can_fault;
        self.backend.begin_run();
        match &self.model.0.hooks {
            Some(hooks) => hooks.launch(&mut *self.backend, 0, is_interrupted),
            None => self.backend.submit_all(is_interrupted),
        }
        .inspect(|()| self.backend.end_run())
    }

    /// Turns a CUDA profiler on or off. The profiler must have been told to wait for this, as with
    /// `nsys -c cudaProfilerApi`.
    #[doc(hidden)]
    pub fn set_profiling(&mut self, on: bool) -> Result<()> {
        self.backend.set_profiling(on)
    }

    /// A copy of the output called `name`.
    pub fn output(&self, name: &str) -> Result<Tensor> {
        let outputs = &self.model.manifest().outputs;
        match outputs.iter().position(|port| port.name == name) {
            Some(index) => self.read(index),
            None => Err(Error::UnknownOutput { name: name.to_owned(), known: names(outputs) }),
        }
    }

    /// A copy of every output, in the model's order.
    pub fn outputs(&self) -> Result<IndexMap<String, Tensor>> {
        let ports = self.model.manifest().outputs.iter().enumerate();
        ports.map(|(index, port)| Ok((port.name.clone(), self.read(index)?))).collect()
    }

    fn read(&self, output: usize) -> Result<Tensor> {
        let sizes = self.sizes.as_ref().filter(|_| self.has_outputs).ok_or(Error::NoOutputs)?;
        let (port, shape) = (&self.model.manifest().outputs[output], &sizes.outputs[output]);
        let mut bytes = vec![0; bytes_of(port, shape)];
        let (place, host) =
            (Place::Address(self.launches.address(port.buffer)), &raw const bytes[..]);
        let mut read = || self.backend.read(place, &mut bytes);
        match &self.model.0.hooks {
            Some(hooks) => {
                hooks.copy(Direction::Out, (&port.name, self.backend.address(place)), host, read)
            }
            None => read(),
        }?;
        Ok(Tensor::from_bytes(port.dtype, shape, bytes).expect("sized by its shape"))
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        matches!(self.manifest().machine, Machine::Cuda { .. })
    }

    fn clear_faults(&mut self) -> Result<()> {
        if self.stale_faults {
            self.faults.fill(0);
            self.backend.write(FAULTS_OFFSET, &self.faults)?;
        }
        Ok(())
    }

    fn check_faults(&mut self, sizes: &Sizes) -> Result<()> {
        if !self.stale_faults {
            return Ok(());
        }
        self.backend.read(Place::Arena(FAULTS_OFFSET), &mut self.faults)?;
        let manifest = self.model.manifest();
        for (step, &word) in self.faults.as_chunks().0.iter().enumerate() {
            if let Some(index) = u32::from_le_bytes(word).checked_sub(1) {
                let listed = manifest.faults(step, sizes).get(index as usize).cloned();
                let fault = listed.unwrap_or_else(|| format!("unlisted fault {}", index + 1));
                return Err(Error::Fault {
                    symbol: manifest.kernels[step].symbol.to_string(),
                    fault,
                });
            }
        }
        self.stale_faults = false;
        Ok(())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("model", &self.model).finish_non_exhaustive()
    }
}

fn names<'p>(ports: impl IntoIterator<Item = &'p Port>) -> Vec<String> {
    ports.into_iter().map(|port| port.name.clone()).collect()
}

/// The size of a port's tensor, for a shape from [`Sizes`].
fn bytes_of(port: &Port, shape: &[usize]) -> usize {
    port.dtype.bytes_for(shape).expect("the sizes were checked")
}
