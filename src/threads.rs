//! Compiling inside another program.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::error::Error;

const INTERVAL: Duration = Duration::from_millis(50);
/// As much as the command's main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Runs `work`, while this thread copies `is_interrupted` to `interrupt` now and then. A panic in
/// the work is passed on.
///
/// The threads are new, since the caller's may have a small stack, and rayon's global ones would be
/// gone in a process that has forked.
pub fn on_new_threads<T: Send>(
    interrupt: &AtomicBool,
    mut is_interrupted: impl FnMut() -> bool,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let pool =
        rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build().map_err(|error| {
            let threads = std::thread::available_parallelism().map_or(1, usize::from);
            kernym_runtime::Error::Threads { threads, error: io::Error::other(error) }
        })?;
    let (working, finished) = mpsc::channel::<()>();
    let mut result = None;
    pool.in_place_scope(|scope| {
        scope.spawn(|_| {
            // Dropping it ends the wait below, after a panic too.
            let _working = working;
            result = Some(work());
        });
        while finished.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            interrupt.store(is_interrupted(), Ordering::Relaxed);
        }
    });
    result.expect("the scope has waited for the work")
}
