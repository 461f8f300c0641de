//! Set-up once per kernel handle, in every interleaving that loom can make.

#[path = "../cuda/once.rs"]
#[allow(clippy::duplicate_mod, reason = "this copy is built on loom's primitives")]
mod checked;

mod sync {
    pub(super) use loom::sync::Mutex;
    pub(super) use loom::sync::atomic::AtomicPtr;
}

use checked::OnceHandle;
use loom::cell::Cell;
use loom::sync::Arc;

/// Loom fails the test if a cell is used by two threads with nothing to order them.
struct Kernel {
    handle: OnceHandle<u8>,
    attempts: Cell<usize>,
    has_attribute: Cell<bool>,
}

// SAFETY: that `handle` orders every use of the cells is what loom checks.
unsafe impl Sync for Kernel {}
// SAFETY: as above.
unsafe impl Send for Kernel {}

/// Launches from three threads at once, of which the first `failures` set-ups fail.
fn race(failures: usize) {
    loom::model(move || {
        let (attempts, has_attribute) = (Cell::new(0), Cell::new(false));
        let kernel = Arc::new(Kernel { handle: OnceHandle::new(), attempts, has_attribute });
        let launch = move |kernel: Arc<Kernel>| {
            let handle = kernel.handle.get(|| {
                kernel.attempts.set(kernel.attempts.get() + 1);
                kernel.has_attribute.set(kernel.attempts.get() > failures);
                kernel.has_attribute.get().then(std::ptr::dangling_mut).ok_or(())
            });
            handle.inspect(|_| assert!(kernel.has_attribute.get())).is_ok()
        };
        let others =
            [kernel.clone(), kernel.clone()].map(|k| loom::thread::spawn(move || launch(k)));
        let mine = launch(kernel.clone());
        let launched = others.map(|thread| thread.join().unwrap()).into_iter().chain([mine]);
        assert_eq!(launched.filter(|launched| !launched).count(), failures);
        assert!(launch(kernel.clone()));
        assert_eq!(kernel.attempts.get(), failures + 1);
    });
}

#[test]
fn one_thread_sets_up_and_none_launches_before_it_has_finished() {
    race(0);
}

#[test]
fn a_failure_is_one_callers_error_and_the_next_tries_again() {
    (1..=3).for_each(race);
}
