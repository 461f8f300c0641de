//! A decoder's cache, and the steps of a program that was compiled for one.

use kernym::{KeyValueCache, Lent, Session, Sizes};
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

    /// Raises [`SizeError`] if compiling for these shapes might help.
    fn output_shapes(
        &self,
        program: &Program,
        shapes: Vec<Vec<usize>>,
    ) -> PyResult<Vec<Vec<usize>>> {
        Ok(KeyValueCache::output_shapes(program.model.manifest(), &self.sizes(program, &shapes)?))
    }

    fn step(
        &mut self,
        py: Python<'_>,
        program: &Program,
        inputs: Vec<Bound<'_, PyCapsule>>,
        outputs: Vec<Bound<'_, PyCapsule>>,
        stream: Option<usize>,
        tracer: Option<&Bound<'_, Tracer>>,
    ) -> PyResult<()> {
        let manifest = program.model.manifest();
        let (read, shapes) = program.addresses(&self.0.step_inputs(manifest), &inputs)?;
        let (written, output_shapes) = program.addresses(&manifest.callers_ports()[1], &outputs)?;
        let sizes = self.sizes(program, &shapes)?;
        if KeyValueCache::output_shapes(manifest, &sizes) != output_shapes {
            return Err(refuse("the outputs were allocated for other sizes"));
        }
        let tensors = Lent { inputs: &read, outputs: &written, stream };
        program.with_session(py, tracer, |session: &mut Session, is_interrupted| {
            // SAFETY: each tensor's type and shape were checked, outputs are new, and the capsules
            // keep them until this returns.
            unsafe { self.0.step_on(session, &sizes, tensors, is_interrupted) }
        })
    }
}

impl Cache {
    fn sizes(&self, program: &Program, shapes: &[Vec<usize>]) -> PyResult<Sizes> {
        let manifest = program.model.manifest();
        if shapes.len() != self.0.step_inputs(manifest).len() {
            return Err(refuse("there must be one shape for each input"));
        }
        self.0.next_sizes(manifest, shapes).map_err(|error| match error {
            kernym_runtime::Error::Sizes(_) => SizeError::new_err(error.to_string()),
            _ => raise(error),
        })
    }
}
