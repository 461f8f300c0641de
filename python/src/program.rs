//! A model at fixed shapes: described, loaded and run.

use std::ffi::OsString;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, process};

use kernym::cli::embed;
use kernym::{LoadedModel, Session, Symbol};
use kernym_runtime::manifest::{Machine, Port};
use kernym_runtime::{Address, Lent};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dlpack::View;
use crate::interrupt::{Signals, on_new_threads};
use crate::trace::Tracer;
use crate::{Error, raise};

type Capsule<'py> = Bound<'py, PyCapsule>;
/// A port's name, type and shape, and whether its values were compiled in.
type PortFields = (String, String, Vec<usize>, bool);

/// A model and its options.
#[pyclass(frozen, module = "kernym._native")]
pub struct Request {
    request: embed::Request,
    interrupt: Arc<AtomicBool>,
}

#[pymethods]
impl Request {
    #[new]
    fn new(
        arguments: Vec<OsString>,
        inputs: Vec<(String, Capsule<'_>)>,
        text: Option<String>,
        taken: Vec<String>,
    ) -> PyResult<Self> {
        let copy = |(name, capsule): (String, _)| View::copy(&name, &capsule).map(|t| (name, t));
        let inputs = inputs.into_iter().map(copy).collect::<PyResult<_>>()?;
        let taken = taken.iter().map(|symbol| Symbol::parse(symbol).map_err(raise));
        let (taken, interrupt) = (taken.collect::<PyResult<_>>()?, Arc::default());
        let given = embed::Given { inputs, text, taken, interrupt: Arc::clone(&interrupt) };
        Ok(Self { request: embed::Request::new(arguments, given).map_err(raise)?, interrupt })
    }

    fn describe(&self, py: Python<'_>) -> PyResult<Description> {
        on_new_threads(py, &self.interrupt, || self.request.describe()).map(Description)
    }

    fn load(&self, py: Python<'_>) -> PyResult<Program> {
        on_new_threads(py, &self.interrupt, || {
            let model = self.request.load()?;
            let idle = Idle { process: process::id(), sessions: vec![model.session()?] };
            Ok(Program { model, idle: Mutex::new(idle) })
        })
    }
}

/// The names in a model.
#[pyclass(frozen, module = "kernym._native")]
pub struct Description(embed::Description);

#[pymethods]
impl Description {
    #[getter]
    fn inputs(&self) -> Vec<String> {
        self.0.inputs.clone()
    }

    #[getter]
    fn input_types(&self) -> Vec<String> {
        self.0.input_types.iter().map(ToString::to_string).collect()
    }

    #[getter]
    fn outputs(&self) -> Vec<String> {
        self.0.outputs.clone()
    }

    #[getter]
    fn names(&self) -> Vec<&str> {
        self.0.kernels.iter().map(|kernel| kernel.symbol.as_str()).collect()
    }

    fn explain(&self, what: Option<&str>) -> PyResult<String> {
        self.0.explain(what).map_err(raise)
    }
}

/// Loaded kernels and weights, which any number of threads may run at once.
#[pyclass(frozen, module = "kernym._native")]
pub struct Program {
    model: LoadedModel,
    idle: Mutex<Idle>,
}

/// The sessions that no thread is using.
struct Idle {
    process: u32,
    sessions: Vec<Session>,
}

#[pymethods]
impl Program {
    #[getter]
    fn inputs(&self) -> Vec<PortFields> {
        self.model.manifest().inputs.iter().map(fields).collect()
    }

    #[getter]
    fn outputs(&self) -> Vec<PortFields> {
        self.model.manifest().outputs.iter().map(fields).collect()
    }

    fn describe(&self) -> PyResult<Description> {
        embed::Description::of(self.model.manifest()).map(Description).map_err(raise)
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
        let read = self.addresses(&manifest.inputs, &inputs)?;
        let written = self.addresses(&manifest.outputs, &outputs)?;
        let (lent, tracer) =
            (Lent { inputs: &read, outputs: &written, stream }, tracer.map(Bound::get));
        let mut signals = Signals::default();
        // SAFETY: each tensor was checked against its port, and outputs are new. The capsules keep
        // them until this returns, and after that PyTorch reuses memory only in its stream's order.
        let mut run = |session: &mut Session| unsafe {
            session.run_on_until(lent, &mut || signals.is_interrupted())
        };
        let result = py.detach(|| {
            let idle = self.idle().sessions.pop();
            let mut session = idle.map_or_else(|| self.model.session(), Ok)?;
            let result = match tracer {
                Some(tracer) => tracer.0.record(&mut session, run),
                None => run(&mut session),
            };
            self.idle().sessions.push(session);
            result
        });
        signals.finish(result)
    }
}

impl Program {
    fn addresses(&self, ports: &[Port], capsules: &[Capsule<'_>]) -> PyResult<Vec<Address>> {
        if ports.len() != capsules.len() {
            return Err(Error::new_err("there must be one tensor for each port"));
        }
        let on_gpu = matches!(self.model.manifest().machine, Machine::Cuda { .. });
        let pairs = ports.iter().zip(capsules);
        pairs
            .map(|(port, capsule)| View::new(&port.name, capsule)?.address_for(port, on_gpu))
            .collect()
    }

    fn idle(&self) -> MutexGuard<'_, Idle> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        idle.forget_if_forked();
        idle
    }
}

impl Idle {
    /// After a fork the sessions' threads are gone, so they can be neither used nor joined.
    fn forget_if_forked(&mut self) {
        let process = process::id();
        if mem::replace(&mut self.process, process) != process {
            mem::forget(mem::take(&mut self.sessions));
        }
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        self.forget_if_forked();
    }
}

fn fields(port: &Port) -> PortFields {
    (port.name.clone(), port.dtype.to_string(), port.shape.clone(), port.fixed_bytes.is_some())
}
