//! The files that a model is read from.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use kernym::cli::embed::ReadFiles;
use pyo3::prelude::*;

use crate::interrupt::on_new_threads;
use crate::raise;

/// A model's file and its external data, or an artifact's files, as they were when this was made.
#[pyclass(frozen, module = "kernym._native")]
pub struct Files(ReadFiles);

#[pymethods]
impl Files {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        on_new_threads(py, &AtomicBool::default(), || Ok(Self(ReadFiles::of_model(&path))))
    }

    fn check_unchanged(&self) -> PyResult<()> {
        self.0.check_unchanged().map_err(raise)
    }

    fn protect_from_trace(&self, path: PathBuf) -> PyResult<()> {
        self.0.protect_from(&kernym::Trace::file_for(&path)).map_err(raise)
    }
}
