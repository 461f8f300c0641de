//! A loaded model, and running it on the caller's tensors.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, process};

use kernym::{LoadedModel, Session, SizeError, Sizes};
use kernym_runtime::manifest::{Port, Step};
use kernym_runtime::{Address, Lent};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::description::Description;
use crate::dlpack::View;
use crate::error::{self, guard, raise, refuse};
use crate::interrupt::Signals;
use crate::trace::Tracer;

type Capsule<'py> = Bound<'py, PyCapsule>;
/// A port's name, type and shape, and whether its values were compiled in.
type PortFields = (String, String, Vec<usize>, bool);

/// Loaded kernels and weights, which any number of threads may run at once.
#[pyclass(frozen, module = "kernym._native")]
pub struct Program {
    pub model: LoadedModel,
    origin: Origin,
    idle: Mutex<SessionPool>,
}

/// What a program's manifest does not say about how it was made.
pub struct Origin {
    pub is_artifact: bool,
    /// The dimensions whose ranges are the user's own.
    pub given_ranges: Vec<String>,
    pub assumptions: Vec<String>,
}

/// The sessions that no thread is using.
struct SessionPool {
    process: u32,
    sessions: Vec<Session>,
}

#[pymethods]
impl Program {
    #[getter]
    fn inputs(&self) -> Vec<PortFields> {
        self.model.manifest().callers_ports()[0].iter().copied().map(fields).collect()
    }

    #[getter]
    fn outputs(&self) -> Vec<PortFields> {
        self.model.manifest().callers_ports()[1].iter().copied().map(fields).collect()
    }

    /// Raises [`error::SizeError`] if compiling for these shapes might help.
    fn output_shapes(&self, input_shapes: Vec<Vec<usize>>) -> PyResult<Vec<Vec<usize>>> {
        Ok(self.sizes_for(&input_shapes)?.outputs)
    }

    /// With no shapes, the figures are those of the example.
    #[pyo3(signature = (input_shapes=None))]
    fn describe(&self, input_shapes: Option<Vec<Vec<usize>>>) -> PyResult<Description> {
        let manifest = self.model.manifest();
        let sized = input_shapes.map(|shapes| self.sizes_for(&shapes)).transpose()?;
        let sized = sized.map(|sizes| manifest.at(&sizes));
        let mut description = kernym::Description::of_manifest(sized.as_ref().unwrap_or(manifest));
        description.assumptions.clone_from(&self.origin.assumptions);
        Ok(Description(description))
    }

    fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Capsule<'_>>,
        outputs: Vec<Capsule<'_>>,
        stream: Option<usize>,
        tracer: Option<&Bound<'_, Tracer>>,
    ) -> PyResult<()> {
        let manifest = self.model.manifest();
        let (read, input_shapes) = self.addresses(&Vec::from_iter(&manifest.inputs), &inputs)?;
        let (written, output_shapes) =
            self.addresses(&Vec::from_iter(&manifest.outputs), &outputs)?;
        let tensors = Lent { inputs: &read, outputs: &written, stream };
        // SAFETY: each tensor's type and shape were checked, and outputs are new. The capsules keep
        // them until this returns, and after that PyTorch reuses memory only in its stream's order.
        unsafe { self.run_on(py, tensors, [&input_shapes, &output_shapes], tracer) }
    }

    /// Whether the run has to find some size, so that [`Self::run_allocating`] takes the place of `run`.
    #[getter]
    fn has_steps(&self) -> bool {
        !self.model.manifest().steps().is_empty()
    }

    fn is_same_as(&self, other: &Self) -> bool {
        self.model.manifest() == other.model.manifest()
    }

    /// `allocate` takes the outputs' shapes, and gives a capsule for each. The caller must keep their
    /// tensors. Raises [`error::SizeError`] if compiling for these inputs' values might help.
    fn run_allocating(
        &self,
        py: Python<'_>,
        inputs: Vec<Capsule<'_>>,
        allocate: Py<PyAny>,
        stream: Option<usize>,
        tracer: Option<&Bound<'_, Tracer>>,
    ) -> PyResult<()> {
        let manifest = self.model.manifest();
        let (read, input_shapes) = self.addresses(&Vec::from_iter(&manifest.inputs), &inputs)?;
        let outputs = |py: Python<'_>, shapes: &[Vec<usize>]| {
            let capsules: Vec<Capsule<'_>> = allocate.bind(py).call1((shapes,))?.extract()?;
            let (written, allocated) =
                self.addresses(&Vec::from_iter(&manifest.outputs), &capsules)?;
            if allocated == shapes {
                Ok(written)
            } else {
                Err(refuse("the outputs have the wrong shapes"))
            }
        };
        let mut raised = None;
        let result = self.with_session(py, tracer, |session, is_interrupted| {
            session.set_input_shapes(&input_shapes)?;
            let mut allocate = |shapes: &[_]| {
                Python::attach(|py| outputs(py, shapes)).map_err(|it| raised = Some(it)).ok()
            };
            // SAFETY: as in `run`.
            let result =
                unsafe { session.run_allocating(&read, stream, &mut allocate, is_interrupted) };
            if let Err(kernym_runtime::Error::Sizes(error)) = &result
                && self.has_assumed_values()
            {
                raised = Some(error::SizeError::new_err(error.to_string()));
            }
            result
        });
        raised.map_or(result, Err)
    }
}

impl Program {
    pub fn new(model: LoadedModel, origin: Origin) -> Result<Self, kernym::Error> {
        let sessions = vec![model.session_for_lending()?];
        Ok(Self {
            model,
            origin,
            idle: Mutex::new(SessionPool { process: process::id(), sessions }),
        })
    }

    /// Runs on tensors that have these shapes, without the GIL.
    ///
    /// # Safety
    ///
    /// As for [`Session::run_on`].
    pub unsafe fn run_on(
        &self,
        py: Python<'_>,
        tensors: Lent<'_>,
        [input_shapes, output_shapes]: [&[Vec<usize>]; 2],
        tracer: Option<&Bound<'_, Tracer>>,
    ) -> PyResult<()> {
        self.with_session(py, tracer, |session, is_interrupted| {
            let expected = &session.set_input_shapes(input_shapes)?.outputs;
            assert_eq!(expected, output_shapes, "the outputs were allocated for other sizes");
            // SAFETY: the caller's promise.
            unsafe { session.run_on_until(tensors, is_interrupted) }
        })
    }

    /// Gives `work` an idle session and a test for Ctrl-C, without the GIL.
    pub fn with_session(
        &self,
        py: Python<'_>,
        tracer: Option<&Bound<'_, Tracer>>,
        mut work: impl FnMut(&mut Session, &mut dyn FnMut() -> bool) -> kernym_runtime::Result<()>
        + Send,
    ) -> PyResult<()> {
        let (tracer, mut signals) = (tracer.map(Bound::get), Signals::default());
        let mut run = |session: &mut Session| work(session, &mut || signals.is_interrupted());
        // After a panic, the session is dropped instead of being returned to the pool.
        let result = guard(|| {
            Ok(py.detach(|| {
                let idle = self.idle().sessions.pop();
                let mut session = idle.map_or_else(|| self.model.session_for_lending(), Ok)?;
                let result = match tracer {
                    Some(tracer) => tracer.0.record(&mut session, run),
                    None => run(&mut session),
                };
                self.idle().sessions.push(session);
                result
            }))
        })?;
        signals.finish(result)
    }

    pub fn sizes_for(&self, shapes: &[Vec<usize>]) -> PyResult<Sizes> {
        let manifest = self.model.manifest();
        if shapes.len() != manifest.inputs.len() {
            return Err(refuse("there must be one shape for each input"));
        }
        manifest.sizes_for(shapes).map_err(|error| match &error {
            _ if self.origin.is_artifact => raise(kernym_runtime::Error::from(error)),
            SizeError::Range { name, .. } if self.origin.given_ranges.contains(name) => {
                refuse(error)
            }
            _ => error::SizeError::new_err(error.to_string()),
        })
    }

    /// Whether it takes sizes straight from an input, and may have been compiled with that input's
    /// values as its example.
    fn has_assumed_values(&self) -> bool {
        let manifest = self.model.manifest();
        let is_input = |buffer: usize| manifest.inputs.iter().any(|port| port.buffer == buffer);
        let reads_input =
            |step: &Step| matches!(step, Step::Read { buffer, .. } if is_input(*buffer));
        !self.origin.is_artifact && manifest.steps().iter().any(reads_input)
    }

    /// The address and the shape of each tensor.
    pub fn addresses(
        &self,
        ports: &[&Port],
        capsules: &[Capsule<'_>],
    ) -> PyResult<(Vec<Address>, Vec<Vec<usize>>)> {
        if ports.len() != capsules.len() {
            return Err(refuse("there must be one tensor for each port"));
        }
        let read = |(port, capsule): (&Port, _)| {
            let view = View::new(&port.name, capsule)?;
            Ok((view.address_for(port, self.model.gpu())?, view.into_shape()))
        };
        ports.iter().copied().zip(capsules).map(read).collect()
    }

    fn idle(&self) -> MutexGuard<'_, SessionPool> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        idle.forget_if_forked();
        idle
    }
}

impl SessionPool {
    /// After a fork the sessions' threads are gone, so they can be neither used nor joined.
    fn forget_if_forked(&mut self) {
        let process = process::id();
        if mem::replace(&mut self.process, process) != process {
            mem::forget(mem::take(&mut self.sessions));
        }
    }
}

impl Drop for SessionPool {
    fn drop(&mut self) {
        self.forget_if_forked();
    }
}

fn fields(port: &Port) -> PortFields {
    (port.name.clone(), port.dtype.to_string(), port.shape.clone(), port.fixed_bytes.is_some())
}
