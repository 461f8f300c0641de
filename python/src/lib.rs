//! `kernym._native`: the compiler, the runtime and the command, for the Python package.
//!
//! Options are the command line's own, so that both say the same. Whatever takes time does so
//! without the GIL.

mod dlpack;
mod files;
mod interrupt;
mod program;
mod trace;

use std::ffi::OsString;
use std::path::PathBuf;

use kernym::cli::{Failure, embed};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(
    kernym,
    Error,
    PyException,
    "A model, an option or an input was refused, or the machine lacks something."
);

/// Raises any of our errors with the message that the command would print.
fn raise(failure: impl Into<Failure>) -> PyErr {
    let (Failure::Check(message) | Failure::Refused(message) | Failure::Undecided(message)) =
        failure.into();
    Error::new_err(message)
}

/// Runs the command, and gives its exit status.
#[pyfunction(name = "main")]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| kernym::cli::main(arguments))
}

#[pyfunction]
fn check_snapshot(path: PathBuf, symbols: Vec<String>, update: bool) -> PyResult<Vec<String>> {
    let symbols: Vec<_> = symbols.iter().map(String::as_str).collect();
    embed::check_snapshot(&path, &symbols, update).map_err(raise)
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
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("ALIGNMENT", kernym_runtime::Address::ALIGNMENT)?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(check_snapshot, module)?)?;
    module.add_function(wrap_pyfunction!(is_symbol, module)?)?;
    module.add_function(wrap_pyfunction!(set_timed_by_other, module)?)?;
    module.add_class::<files::Files>()?;
    module.add_class::<program::Request>()?;
    module.add_class::<program::Description>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<trace::Tracer>()?;
    module.add_class::<trace::Recorded>()
}
