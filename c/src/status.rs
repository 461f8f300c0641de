//! Turns errors and panics into codes, and keeps each thread's last message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard};

use kernym_runtime::Error;

/// What a call came to. Later versions may add codes.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum kernym_status {
    /// It succeeded.
    KERNYM_OK = 0,
    /// A pointer is null, a count or a type is wrong, or a buffer is too small or overlaps another.
    KERNYM_INVALID_ARGUMENT = 1,
    /// The model cannot run at these shapes, or at a size that the data gives.
    KERNYM_INVALID_SHAPE = 2,
    /// A file could not be read.
    KERNYM_IO_ERROR = 3,
    /// The artifact is damaged.
    KERNYM_DAMAGED = 4,
    /// The artifact needs a later library, another processor, another GPU or a CUDA driver.
    KERNYM_UNSUPPORTED = 5,
    /// There is not enough memory, or no more threads can be started.
    KERNYM_OUT_OF_RESOURCES = 6,
    /// A kernel met a value that it cannot work with, such as an index that is out of range.
    KERNYM_FAULT = 7,
    /// The new positions do not fit in the cache, which is as it was.
    KERNYM_CACHE_FULL = 8,
    /// The CUDA driver reported an error.
    KERNYM_CUDA_ERROR = 9,
    /// Any other failure, such as a profiling tool that cannot be loaded.
    KERNYM_FAILED = 10,
    /// A bug in kernym. The session and the cache that were in use can only be freed.
    KERNYM_INTERNAL_ERROR = 11,
}

use kernym_status::*;

pub(crate) struct Failure(pub kernym_status, pub String);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure(KERNYM_INVALID_ARGUMENT, message.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::UnknownInput { .. }
            | Error::InputValue { .. }
            | Error::Cache(_)
            | Error::Capture(_)
            | Error::NoSuchGpu { .. } => KERNYM_INVALID_ARGUMENT,
            Error::InputShape { .. } | Error::Sizes(_) => KERNYM_INVALID_SHAPE,
            Error::Io { .. } => KERNYM_IO_ERROR,
            Error::Damaged { .. } | Error::Unwritten { .. } => KERNYM_DAMAGED,
            Error::Format { .. }
            | Error::Processor { .. }
            | Error::NoDriver { .. }
            | Error::WrongGpu { .. }
            | Error::TooLittleSharedMemory { .. } => KERNYM_UNSUPPORTED,
            Error::OutOfMemory { .. } | Error::Threads { .. } => KERNYM_OUT_OF_RESOURCES,
            Error::Fault { .. } => KERNYM_FAULT,
            Error::CacheFull { .. } => KERNYM_CACHE_FULL,
            Error::Cuda { .. } => KERNYM_CUDA_ERROR,
            _ => KERNYM_FAILED,
        };
        Self(status, error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed, or "" if none has. The text is valid until another
/// call fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn kernym_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of a function of the interface. No panic gets past it.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> kernym_status {
    let result = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let cause = formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Failure(KERNYM_INTERNAL_ERROR, format!("a bug in kernym; please report it: {cause}")))
    });
    let Err(Failure(status, message)) = result else { return KERNYM_OK };
    // A thread that is exiting has nowhere to keep the message.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// Locks an object, unless a panic has left it in an unknown state.
pub(crate) fn lock<'m, T>(object: &'m Mutex<T>, what: &str) -> Result<MutexGuard<'m, T>> {
    let broken = || format!("the {what} cannot be used after an internal error");
    object.lock().map_err(|_| Failure(KERNYM_INTERNAL_ERROR, broken()))
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).expect("it has no zero byte")
}
