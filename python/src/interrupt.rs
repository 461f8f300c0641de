//! Ctrl-C during work that has released the GIL.
//!
//! When a signal arrives, Python only sets a flag. The handler runs when the main thread next checks
//! that flag, so long work has to check it now and then.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::{guard, raise};

/// Checking takes the GIL, which a busy thread gives up only after 5 ms.
const INTERVAL: Duration = Duration::from_millis(100);

/// Runs Python's signal handlers now and then, and keeps the exception that one raises.
#[derive(Default)]
pub struct Signals {
    last_check: Option<Instant>,
    /// Handlers run only on the main thread, so other threads stop checking.
    is_other_thread: bool,
    raised: Option<PyErr>,
}

impl Signals {
    /// Whether a handler has raised. For work shorter than [`INTERVAL`], this only reads the clock.
    pub fn is_interrupted(&mut self) -> bool {
        if self.raised.is_none() && !self.is_other_thread {
            let now = Instant::now();
            if now - *self.last_check.get_or_insert(now) >= INTERVAL {
                self.raised = Python::attach(|py| self.check(py)).err();
                self.last_check = Some(Instant::now());
            }
        }
        self.raised.is_some()
    }

    fn check(&mut self, py: Python<'_>) -> PyResult<()> {
        py.check_signals()?;
        let threading = py.import("threading")?;
        let main = threading.call_method0("main_thread")?.getattr("ident")?;
        self.is_other_thread = main.ne(threading.call_method0("get_ident")?)?;
        Ok(())
    }

    /// The handler's exception if there was one, and else the work's own result.
    pub fn finish<T>(self, result: Result<T, impl Into<kernym::Error>>) -> PyResult<T> {
        self.raised.map_or_else(|| result.map_err(raise), Err)
    }
}

/// Runs `work` without the GIL, and sets `interrupt` if a signal's handler raises meanwhile.
pub fn on_new_threads<T: Send>(
    py: Python<'_>,
    interrupt: &AtomicBool,
    work: impl FnOnce() -> Result<T, kernym::Error> + Send,
) -> PyResult<T> {
    let mut signals = Signals::default();
    let run = || kernym::client::on_new_threads(interrupt, || signals.is_interrupted(), work);
    let result = guard(|| Ok(py.detach(run)))?;
    signals.finish(result)
}
