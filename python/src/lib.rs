//! `kernym._native`: the compiler, the runtime and the command, for the Python package.
//!
//! It is a thin client of [`kernym::Request`]. Any call that takes long releases the GIL.
//!
//! The same library is the provider for ONNX Runtime, so that the wheel holds LLVM once.

mod aten;
mod call;
mod decoder;
mod description;
mod dlpack;
mod error;
mod interrupt;
mod monitor;
mod opened;
mod options;
mod program;
mod request;
mod source;
mod trace;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use error::{Error, InternalError, SizeError, guard, raise};
use kernym::client::Snapshot;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Runs the command, and gives its exit status.
#[pyfunction(name = "main")]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| kernym::cli::main(arguments))
}

/// Raises if one of `options` is unknown or has an invalid value.
#[pyfunction]
fn check_options(options: &Bound<'_, PyDict>) -> PyResult<()> {
    options::settings(options, None).map(drop)
}

/// The entries of `dims` that are ranges, each as a pair of its ends.
#[pyfunction]
fn ranges_in(
    py: Python<'_>,
    dims: Option<&Bound<'_, PyAny>>,
) -> PyResult<BTreeMap<String, (usize, usize)>> {
    let ranges = options::settings(&PyDict::new(py), dims)?.dimensions.ranges;
    Ok(ranges.into_iter().map(|(name, range)| (name, range.into_inner())).collect())
}

/// The lines that `kernym names --check` prints. With `update`, it also rewrites the file.
#[pyfunction]
fn check_snapshot(path: PathBuf, symbols: Vec<String>, update: bool) -> PyResult<Vec<String>> {
    let symbols: Vec<_> = symbols.iter().map(String::as_str).collect();
    guard(|| {
        let stored =
            Snapshot::read(&path).map_err(raise)?.unwrap_or_else(|| Snapshot::empty(&path));
        if update {
            stored.write(&symbols).map_err(raise)?;
        }
        Ok(stored.changes(&symbols).iter().map(ToString::to_string).collect())
    })
}

#[pyfunction]
fn is_symbol(name: &str) -> bool {
    kernym::Symbol::parse(name).is_ok()
}

#[pyfunction]
fn set_timed_by_other(is_timing: bool) {
    kernym_runtime::trace::set_timed_by_other(is_timing);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    kernym::client::EXPORT_READER.get_or_init(|| aten::read_export);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("ALIGNMENT", kernym_runtime::Address::ALIGNMENT)?;
    module.add("PROVIDER_NAME", kernym_provider::NAME.to_string_lossy())?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("SizeError", module.py().get_type::<SizeError>())?;
    module.add("InternalError", module.py().get_type::<InternalError>())?;
    module.add_function(wrap_pyfunction!(aten::has_operator, module)?)?;
    module.add_function(wrap_pyfunction!(aten::refusal, module)?)?;
    module.add_function(wrap_pyfunction!(call::any_overlap, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::retype, module)?)?;
    module.add_function(wrap_pyfunction!(check_options, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(check_snapshot, module)?)?;
    module.add_function(wrap_pyfunction!(is_symbol, module)?)?;
    module.add_function(wrap_pyfunction!(ranges_in, module)?)?;
    module.add_function(wrap_pyfunction!(set_timed_by_other, module)?)?;
    module.add_class::<source::Files>()?;
    module.add_class::<source::Source>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<opened::Opened>()?;
    module.add_class::<description::Description>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<decoder::Cache>()?;
    module.add_class::<monitor::Monitor>()?;
    module.add_class::<trace::Tracer>()?;
    module.add_class::<trace::Recorded>()
}
