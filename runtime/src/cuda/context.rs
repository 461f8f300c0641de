//! A GPU's primary context, which is the current one only while we call the driver.
//!
//! A thread's current context decides which GPU the rest of its program uses. So we always restore
//! the previous one, whether that is another GPU's context or none.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cudarc::driver::result;
use cudarc::driver::sys::{CUcontext, CUdevice};

use super::driver::During;
use crate::backend::ContextGuard;
use crate::error::Result;

/// Our reference to the primary context, which other CUDA libraries in the process share.
pub(super) struct Context {
    device: CUdevice,
    handle: CUcontext,
}

// SAFETY: a context may be used by any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// By the GPU's number.
fn shared() -> MutexGuard<'static, BTreeMap<usize, Weak<Context>>> {
    static SHARED: Mutex<BTreeMap<usize, Weak<Context>>> = Mutex::new(BTreeMap::new());
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Context {
    /// The context of a GPU. The driver must have been started.
    pub(super) fn retain(number: usize) -> Result<Arc<Self>> {
        let mut shared = shared();
        if let Some(context) = shared.get(&number).and_then(Weak::upgrade) {
            return Ok(context);
        }
        let device = result::device::get(number as i32).during("find the GPU")?;
        // SAFETY: the driver gave us this device.
        let handle = unsafe { result::primary_ctx::retain(device) }.during("open the GPU")?;
        let context = Arc::new(Self { device, handle });
        shared.insert(number, Arc::downgrade(&context));
        Ok(context)
    }

    /// The contexts that we have retained. If there are none, the driver may not even be installed.
    pub(super) fn in_use() -> Vec<Arc<Self>> {
        shared().values().filter_map(Weak::upgrade).collect()
    }

    /// Makes this the calling thread's context until the result is dropped.
    pub(super) fn bind(&self) -> Result<ContextGuard> {
        let current = result::ctx::get_current().during("select the GPU")?;
        if current == Some(self.handle) {
            return Ok(ContextGuard::default());
        }
        // SAFETY: we hold the context.
        unsafe { result::ctx::set_current(self.handle) }.during("select the GPU")?;
        let previous = current.unwrap_or(ptr::null_mut());
        // SAFETY: `previous` was this thread's context, or is null because it had none.
        Ok(unsafe { ContextGuard::new(restore, previous.cast()) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this releases the one reference that `retain` took. It fails only while the
        // driver shuts down.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

/// # Safety
///
/// `context` must have been this thread's context, or be null, which leaves the thread with none.
unsafe fn restore(context: *mut c_void) {
    // SAFETY: the caller's promise. The call fails only if the context's owner has destroyed it.
    let _ = unsafe { result::ctx::set_current(context.cast()) };
}
