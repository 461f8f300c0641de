//! The thread that fetches times from a GPU, so that the threads that run models need not.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{process, thread};

use super::registry;

/// A GPU's log holds the times of at least 100 ms.
const PERIOD: Duration = Duration::from_millis(20);

/// Times that arrive after their runs were submitted.
pub(crate) trait Polled: Send + Sync {
    /// Publishes the runs that have finished.
    fn poll(&self);
}

struct Poller {
    sources: Vec<Weak<dyn Polled>>,
    has_thread: bool,
}

static POLLER: Mutex<Poller> = Mutex::new(Poller { sources: Vec::new(), has_thread: false });
/// The process that has sources. A forked child has neither their GPU nor the thread.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn poller() -> Option<MutexGuard<'static, Poller>> {
    let is_owner = OWNER.load(Ordering::Relaxed) == process::id();
    is_owner.then(|| POLLER.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Polls `source` whenever a monitor is on, for as long as it exists.
pub(crate) fn poll_regularly(source: Weak<dyn Polled>) {
    /// The thread must not be inside the driver while that shuts down.
    extern "C" fn stop() {
        poller().iter_mut().for_each(|poller| poller.sources.clear());
    }
    if OWNER.swap(process::id(), Ordering::Relaxed) == 0 {
        // SAFETY: `stop` is valid until the process ends, and does not unwind.
        unsafe { libc::atexit(stop) };
    }
    poller().iter_mut().for_each(|poller| poller.sources.push(source.clone()));
    start_thread();
}

/// Starts the thread, if there is something for it to do. It ends with the last monitor.
pub(super) fn start_thread() {
    let Some(mut poller) = poller() else { return };
    if poller.has_thread || poller.sources.is_empty() || !registry::is_on() {
        return;
    }
    let run = || {
        loop {
            thread::sleep(PERIOD);
            let Some(mut poller) = self::poller() else { return };
            poller.poll();
            poller.has_thread = registry::is_on() && !poller.sources.is_empty();
            if !poller.has_thread {
                return;
            }
        }
    };
    // With no thread, each reading still has the latest runs.
    poller.has_thread = thread::Builder::new().name("kernym-monitor".into()).spawn(run).is_ok();
}

pub(super) fn poll_now() {
    poller().iter_mut().for_each(|poller| poller.poll());
}

impl Poller {
    fn poll(&mut self) {
        self.sources.retain(|source| source.upgrade().inspect(|source| source.poll()).is_some());
    }
}
