//! Sees `RunOptionsSetTerminate` while a part runs.
//!
//! ONNX Runtime looks at that flag only between nodes, and a part may be the whole model. It has no
//! function that reads the flag. So we find where the flag is by toggling it in options of our own.
//! If that fails, a run still stops after the current part.

use std::cell::Cell;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use ort_sys::OrtRunOptions;

use crate::api::{api, get, ort};

/// The options hold a string, a hash table and a vector, so they are longer than this.
const SEARCHED_BYTES: usize = 64;

thread_local! {
    /// The flag of the run that this thread is in, and that run's provider.
    static CURRENT: Cell<(usize, *const AtomicU8)> = const { Cell::new((0, ptr::null())) };
}

/// Notes that this thread starts a run of `provider`'s.
///
/// # Safety
///
/// `options` must be valid until [`leave_run`], or until the thread next enters a run.
pub unsafe fn enter_run(provider: usize, options: *const OrtRunOptions) {
    static OFFSET: OnceLock<Option<usize>> = OnceLock::new();
    let offset = OFFSET.get_or_init(find_flag).filter(|_| !options.is_null());
    let flag = offset.map_or(ptr::null(), |offset| options.wrapping_byte_add(offset).cast());
    CURRENT.set((provider, flag));
}

pub fn leave_run() {
    CURRENT.set((0, ptr::null()));
}

/// The flag of this thread's run, if it can be seen.
///
/// # Safety
///
/// It must be used only within a run of `provider`'s.
pub unsafe fn flag<'run>(provider: usize) -> impl Fn() -> bool + Copy + Send + 'run {
    let (current, flag) = CURRENT.get();
    // SAFETY: the caller's promise, and the run's options last as long as the run.
    let flag = if current == provider { unsafe { flag.as_ref::<'run>() } } else { None };
    move || flag.is_some_and(|flag| flag.load(Ordering::Relaxed) != 0)
}

/// The offset of the one byte that follows the flag.
fn find_flag() -> Option<usize> {
    // SAFETY: the options are ours alone, are longer than what is read, and are released last.
    unsafe {
        let options = get!(CreateRunOptions()).ok()?;
        let read = || options.cast::<[u8; SEARCHED_BYTES]>().read_volatile();
        let before = read();
        let set = ort!(RunOptionsSetTerminate(options)).map(|()| read());
        let unset = ort!(RunOptionsUnsetTerminate(options)).map(|()| read());
        (api().ReleaseRunOptions)(options);
        let (set, unset) = (set.ok()?, unset.ok()?);
        match Vec::from_iter((0..SEARCHED_BYTES).filter(|&at| before[at] != set[at]))[..] {
            [at] if (before[at], set[at], unset[at]) == (0, 1, 0) => Some(at),
            _ => None,
        }
    }
}
