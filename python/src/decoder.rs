//! A decoder's cache, and the steps of a program that was compiled for one.

use kernym::{KeyValueCache, Lent, Session};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::{SizeError, guard, raise, refuse};
use crate::program::Program;
use crate::trace::Tracer;

#[pyclass(module = "kernym._native")]
#[derive(Default)]
pub struct Cache(KeyValueCache);

#[pymethods]
impl Cache {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[getter]
    fn length(&self) -> usize {
        self.0.length()
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    fn reorder(&mut self, sources: Vec<usize>) -> PyResult<()> {
        guard(|| self.0.reorder(&sources).map_err(raise))
    }

    /// The work that makes the tensor must have finished.
    fn hold(
        &mut self,
        program: &Program,
        name: &str,
        tensor: Bound<'_, PyCapsule>,
    ) -> PyResult<()> {
        let [ports, _] = program.model.manifest().callers_ports();
        let port = Vec::from_iter(ports.into_iter().filter(|port| port.name == name));
        let tensors = [tensor];
        let (start, shape) = program.addresses(&port, &tensors)?;
        guard(|| {
            // SAFETY: the tensor's type and place were checked, and the capsule keeps it meanwhile.
            unsafe { self.0.hold_from(&program.model, name, &shape[0], start[0]) }.map_err(raise)
        })
    }

    /// `allocate` takes the shapes of the outputs, and gives new tensors for them.
    ///
    /// Raises [`SizeError`] if compiling for the shapes of these inputs might help.
    fn step(
        &mut self,
        program: &Program,
        inputs: Vec<Bound<'_, PyCapsule>>,
        allocate: &Bound<'_, PyAny>,
        stream: Option<usize>,
        tracer: Option<&Bound<'_, Tracer>>,
    ) -> PyResult<()> {
        let manifest = program.model.manifest();
        let (read, shapes) = program.addresses(&self.0.step_inputs(manifest), &inputs)?;
        let sizes = self.0.next_sizes(manifest, &shapes).map_err(|error| match error {
            kernym_runtime::Error::Sizes(_) => SizeError::new_err(error.to_string()),
            _ => raise(error),
        })?;
        let expected = KeyValueCache::output_shapes(manifest, &sizes);
        let outputs: Vec<Bound<'_, PyCapsule>> = allocate.call1((&expected,))?.extract()?;
        let (written, output_shapes) = program.addresses(&manifest.callers_ports()[1], &outputs)?;
        if output_shapes != expected {
            return Err(refuse("the outputs were allocated for other sizes"));
        }
        let tensors = Lent { inputs: &read, outputs: &written, stream };
        program.with_session(allocate.py(), tracer, |session: &mut Session, is_interrupted| {
            // SAFETY: each tensor's type and shape were checked, outputs are new, and the capsules
            // keep them until this returns.
            unsafe { self.0.step_on(session, &sizes, tensors, is_interrupted) }
        })
    }
}
