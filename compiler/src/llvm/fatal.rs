//! Reports LLVM's fatal errors, such as an instruction that it cannot select, as bugs of ours.
//!
//! After one, LLVM can neither go on nor be unwound through, and by default it ends the process. That
//! may be someone else's server, so LLVM gets a thread that can be abandoned.

use std::cell::OnceCell;
use std::ffi::{CStr, c_char};
use std::sync::mpsc::{Sender, channel};
use std::{panic, thread};

use inkwell::support::error_handling::install_fatal_error_handler;

use super::code::failed;
use crate::error::Result;

/// As much as a main thread has, since lowering and LLVM's passes recurse.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    static FATAL_ERRORS: OnceCell<Sender<String>> = const { OnceCell::new() };
}

/// Runs `work`, and gives an error if LLVM has a fatal one in it.
pub(super) fn guarded<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, fatal_errors) = channel();
    let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        FATAL_ERRORS.with(|it| _ = it.set(sender));
        work()
    });
    let thread = thread.map_err(|error| failed(format!("its thread cannot start: {error}")))?;
    // The channel closes when the thread ends.
    match fatal_errors.recv() {
        Ok(reason) => Err(failed(reason)),
        Err(_) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
    }
}

/// Outside [`guarded`], a fatal error is a panic. It reaches the panic hook, and then aborts.
pub(super) fn handle_fatal_errors() {
    extern "C" fn handler(reason: *const c_char) {
        // SAFETY: LLVM passes a C string that lives until the handler returns.
        let reason = unsafe { CStr::from_ptr(reason) }.to_string_lossy();
        let Some(sender) = FATAL_ERRORS.with(|it| it.get().cloned()) else {
            panic!("LLVM failed: {reason}")
        };
        _ = sender.send(reason.into_owned());
        loop {
            thread::park();
        }
    }
    // SAFETY: the handler never returns or unwinds into LLVM, and uses none of its state.
    unsafe { install_fatal_error_handler(handler) }
}

#[cfg(test)]
mod tests {
    use std::process::{self, Command};
    use std::{env, panic, thread};

    use inkwell::targets::TargetData;

    #[test]
    fn a_guarded_fatal_error_is_returned_and_llvm_still_works() {
        let parse = |layout: &'static str| {
            super::guarded(move || Ok(TargetData::create(layout).get_pointer_byte_size(None)))
        };
        crate::llvm::initialise();
        for _ in 0..2 {
            let error = parse("not a data layout").unwrap_err();
            assert!(matches!(error, crate::error::Error::Bug { pass: "LLVM", .. }), "{error}");
            assert_eq!(parse("e-p:32:32").unwrap(), 4);
        }
    }

    #[test]
    fn a_fatal_error_reaches_the_panic_hook() {
        if env::var_os("IN_CHILD").is_some() {
            panic::set_hook(Box::new(|panic| {
                let is_llvms =
                    panic.payload_as_str().is_some_and(|it| it.starts_with("LLVM failed"));
                process::exit(if is_llvms { 70 } else { 2 })
            }));
            super::handle_fatal_errors();
            TargetData::create("not a data layout");
            return;
        }
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]).env("IN_CHILD", "1");
        assert_eq!(child.output().unwrap().status.code(), Some(70));
    }
}
