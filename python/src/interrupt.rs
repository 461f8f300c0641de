//! Ctrl-C during work that has released the GIL.
//!
//! Python only notes a signal when it arrives. Its handler runs once the main thread asks for that.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use kernym::cli::Failure;
use pyo3::prelude::*;

use crate::raise;

/// Asking takes the GIL, which a busy thread gives up only after 5 ms.
const INTERVAL: Duration = Duration::from_millis(100);
/// As much as the command's main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Runs Python's signal handlers now and then, and keeps the exception that one raises.
#[derive(Default)]
pub struct Signals {
    last_asked: Option<Instant>,
    /// Handlers never run on another thread than the main one.
    is_other_thread: bool,
    raised: Option<PyErr>,
}

impl Signals {
    /// Whether a handler has raised. Short work only ever reads the clock here.
    pub fn is_interrupted(&mut self) -> bool {
        if self.raised.is_none() && !self.is_other_thread {
            let now = Instant::now();
            if now - *self.last_asked.get_or_insert(now) >= INTERVAL {
                self.raised = Python::attach(|py| self.ask(py)).err();
                self.last_asked = Some(Instant::now());
            }
        }
        self.raised.is_some()
    }

    fn ask(&mut self, py: Python<'_>) -> PyResult<()> {
        py.check_signals()?;
        let threading = py.import("threading")?;
        let main = threading.call_method0("main_thread")?.getattr("ident")?;
        self.is_other_thread = main.ne(threading.call_method0("get_ident")?)?;
        Ok(())
    }

    /// The handler's exception if there was one, and else the work's own result.
    pub fn finish<T>(self, result: Result<T, impl Into<Failure>>) -> PyResult<T> {
        self.raised.map_or_else(|| result.map_err(raise), Err)
    }
}

/// Does `work` without the GIL, and sets `interrupt` if a signal's handler raises meanwhile.
///
/// The threads are new, since rayon's global ones would be gone in a process that has forked.
pub fn on_new_threads<T: Send>(
    py: Python<'_>,
    interrupt: &AtomicBool,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> PyResult<T> {
    let mut signals = Signals::default();
    let result = py.detach(|| {
        let pool = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build()?;
        let (working, finished) = mpsc::channel::<()>();
        let mut result = None;
        pool.in_place_scope(|scope| {
            scope.spawn(|_| {
                // Dropping it ends the wait below, after a panic too.
                let _working = working;
                result = Some(work());
            });
            while finished.recv_timeout(INTERVAL / 2) == Err(RecvTimeoutError::Timeout) {
                interrupt.store(signals.is_interrupted(), Ordering::Relaxed);
            }
        });
        result.expect("the scope has waited for the work")
    });
    signals.finish(result)
}
