//! Running a model.

use std::sync::Mutex;

use kernym_runtime::{Lent, LoadedModel, Session};

use crate::call::kernym_call;
use crate::model::kernym_model;
use crate::pointer::{borrow, create, free};
use crate::status::{guard, kernym_status, lock};

/// The working memory and the threads of one run at a time. Threads that share a session take
/// turns, so give each its own to run at once.
pub struct kernym_session {
    model: LoadedModel,
    session: Mutex<Session>,
}

/// Makes a session. Its memory is allocated by its first run, and grows with the sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_session_create(
    model: *const kernym_model,
    session: *mut *mut kernym_session,
) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe {
        create(session, "session", || {
            let model = borrow(model, "model")?.loaded.clone();
            Ok(kernym_session { session: Mutex::new(model.session_for_lending()?), model })
        })
    })
}

/// Sets the `dtype`, `rank`, `shape` and `bytes` of each of the call's outputs, so that you can
/// allocate them. Of the inputs it reads only the types and the shapes, so it fails if the
/// outputs' shapes depend on data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_session_size_outputs(
    session: *mut kernym_session,
    call: *const kernym_call,
) -> kernym_status {
    guard(|| {
        // SAFETY: the contract.
        let (own, call) = unsafe { (borrow(session, "session")?, borrow(call, "call")?) };
        // SAFETY: the contract.
        let mut checked = unsafe { call.check(&own.model, &mut *lock(&own.session, "session")?) }?;
        checked.size_outputs()
    })
}

/// Runs the model on the call's tensors, in place if they are in the target's memory.
///
/// On a stream it may return before the run has finished. Until then the tensors must stay
/// allocated, and nothing else may write to them or read an output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_session_run(
    session: *mut kernym_session,
    call: *const kernym_call,
) -> kernym_status {
    guard(|| {
        // SAFETY: the contract.
        let (own, call) = unsafe { (borrow(session, "session")?, borrow(call, "call")?) };
        let mut session = lock(&own.session, "session")?;
        // SAFETY: the contract.
        let mut checked = unsafe { call.check(&own.model, &mut session) }?;
        let inputs = &checked.input_addresses()?;
        let stream = (!call.stream.is_null()).then(|| call.stream.expose_provenance());
        if let Some(mut cache) = checked.cache.take() {
            let tensors = Lent { inputs, outputs: &checked.output_addresses()?, stream };
            // SAFETY: each tensor has its port's type and room for its shape, and nothing that is
            // written overlaps another. The caller promises the memory's lifetime, and the stream.
            let step =
                unsafe { cache.step_on(&mut session, &checked.sizes, tensors, &mut || false) };
            return Ok(step?);
        }
        let mut refusal = None;
        let mut allocate = |shapes: &[_]| {
            checked.set_output_shapes(shapes);
            checked.output_addresses().map_err(|it| refusal = Some(it)).ok()
        };
        // SAFETY: as above.
        let run = unsafe { session.run_allocating(inputs, stream, &mut allocate, &mut || false) };
        refusal.map_or(run.map_err(Into::into), Err)
    })
}

/// Frees a session, or does nothing if it is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_session_free(session: *mut kernym_session) {
    // SAFETY: the contract.
    unsafe { free(session) }
}
