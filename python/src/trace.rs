//! Traces, and the reports on them.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use kernym::Trace;
use kernym_report::{Options, Profile, Report, Style};
use kernym_runtime::manifest::Manifest;
use kernym_runtime::trace::SharedTracer;
use pyo3::prelude::*;

use crate::error::{guard, raise, refuse};

/// Records the runs that it is passed to, and those of the provider for ONNX Runtime.
#[pyclass(frozen, module = "kernym._native")]
pub struct Tracer(pub Arc<SharedTracer>);

#[pymethods]
impl Tracer {
    #[new]
    fn new(is_alone: bool) -> Self {
        let start = if is_alone { SharedTracer::start_alone } else { SharedTracer::start };
        let tracer = Arc::new(start());
        kernym_provider::set_tracer(Arc::downgrade(&tracer));
        Self(tracer)
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Recorded> {
        kernym_provider::set_tracer(Weak::new());
        let (trace, manifests) = guard(|| py.detach(|| self.0.stop()).map_err(raise))?;
        Ok(Recorded { trace, manifests })
    }
}

/// A finished trace, and the manifests of the models that ran in it.
#[pyclass(frozen, module = "kernym._native")]
pub struct Recorded {
    trace: Trace,
    manifests: Vec<Manifest>,
}

#[pymethods]
impl Recorded {
    #[getter]
    fn names(&self) -> Vec<&str> {
        self.trace.names().collect()
    }

    #[getter]
    fn dropped(&self) -> u64 {
        self.trace.dropped
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<PathBuf> {
        guard(|| py.detach(|| self.trace.save(&self.manifests, &path)).map_err(raise))
    }

    fn table(
        &self,
        py: Python<'_>,
        depth: Option<usize>,
        layer: Option<String>,
        top: Option<usize>,
    ) -> PyResult<String> {
        let mut options = Options::default();
        (options.depth, options.layer, options.top) = (depth, layer, top);
        guard(|| py.detach(|| self.report(options, |report| report.table(&Style::default()))))
    }

    fn html(&self, py: Python<'_>) -> PyResult<String> {
        guard(|| py.detach(|| self.report(Options::default(), |report| report.html())))
    }
}

impl Recorded {
    fn report(
        &self,
        mut options: Options,
        show: impl FnOnce(&Report) -> String,
    ) -> PyResult<String> {
        let mut json = Vec::new();
        self.trace.write_kineto_of(&self.manifests, &mut json).map_err(refuse)?;
        self.manifests.iter().for_each(|manifest| options.origins.add_manifest(manifest));
        let profile = Profile::from_json(&json).map_err(refuse)?;
        Ok(show(&Report::new(&profile, &options).map_err(refuse)?))
    }
}
