//! Running on the threads of a framework's own pool, so that two pools do not compete for the cores.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use kernym_format::manifest::Launch;

use super::Session;
use crate::cpu::CpuBackend;

/// How long a guest waits for the run to start. The framework may have given the caller no task,
/// and then the run cannot start until the guests have left.
const PATIENCE: Duration = Duration::from_millis(10);

impl Session {
    /// Calls `run` on this thread, while other threads of the caller's share its kernels' work. The
    /// session's options must say that it [`borrows_threads`](crate::SessionOptions::borrows_threads),
    /// and its shapes must be set, or else `run` is just called.
    ///
    /// `parallel_for` gets a count and a task, which never panics. It is to call the task up to that
    /// many times, on this thread and on any others that are free, and wait for those calls.
    pub fn with_threads<T: Send>(
        &mut self,
        parallel_for: impl FnOnce(usize, &(dyn Fn() + Sync)),
        run: impl FnOnce(&mut Self) -> T + Send,
    ) -> T {
        let backend: &dyn Any = &*self.backend;
        let guests = backend.downcast_ref().and_then(CpuBackend::guests);
        let threads = guests.as_ref().map_or(1, |guests| guests.room().min(self.most_units()));
        let Some(mut guests) = guests.filter(|_| threads > 1) else { return run(self) };

        let caller = thread::current().id();
        let (is_started, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
        let state = Mutex::new((Some(|| run(self)), None));
        let task = || {
            if thread::current().id() == caller {
                let (run, result) = &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some(run) = run.take() {
                    is_started.store(true, Relaxed);
                    *result = Some(panic::catch_unwind(AssertUnwindSafe(run)));
                    is_done.store(true, Relaxed);
                }
            } else if guests.wait(PATIENCE, || is_started.load(Relaxed)) {
                guests.work_until(|| is_done.load(Relaxed));
            }
        };
        parallel_for(threads, &task);
        task();
        guests.reset();
        let (_, result) = state.into_inner().unwrap_or_else(PoisonError::into_inner);
        result.expect("this thread ran it").unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// The most threads that any kernel can use at the current sizes.
    fn most_units(&self) -> usize {
        let launches = self.sizes.iter().flat_map(|sizes| &sizes.launches);
        let units = launches.map(|(_, launch)| match launch {
            Launch::Cpu { units, .. } => *units as usize,
            _ => 1,
        });
        units.max().unwrap_or(1)
    }
}
