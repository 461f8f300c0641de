//! The GPU's primary context, which is the current one only while we call the driver.
//!
//! A thread's current context decides which GPU the rest of its program uses, so whatever we find
//! there, another GPU's context or none, is put back.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cudarc::driver::result;
use cudarc::driver::sys::{CUcontext, CUdevice};

use super::device::During;
use crate::Result;

/// Our hold on the context, which is shared with any other CUDA library in the process.
pub(super) struct Context {
    device: CUdevice,
    handle: CUcontext,
}

// SAFETY: a context may be used by any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

fn shared() -> MutexGuard<'static, Weak<Context>> {
    static SHARED: Mutex<Weak<Context>> = Mutex::new(Weak::new());
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Context {
    /// The context of GPU 0. The driver must have been started.
    pub(super) fn retain() -> Result<Arc<Self>> {
        let mut shared = shared();
        if let Some(context) = shared.upgrade() {
            return Ok(context);
        }
        let device = result::device::get(0).during("find the GPU")?;
        // SAFETY: the driver gave us this device.
        let handle = unsafe { result::primary_ctx::retain(device) }.during("open the GPU")?;
        let context = Arc::new(Self { device, handle });
        *shared = Arc::downgrade(&context);
        Ok(context)
    }

    /// The context, if anything of ours holds it. If not, the driver may not even be installed.
    pub(super) fn in_use() -> Option<Arc<Self>> {
        shared().upgrade()
    }

    /// Makes this the calling thread's context until the result is dropped.
    pub(super) fn bind(&self) -> Result<Bound> {
        let current = result::ctx::get_current().during("select the GPU")?;
        if current == Some(self.handle) {
            return Ok(Bound { replaced: None });
        }
        // SAFETY: we hold the context.
        unsafe { result::ctx::set_current(self.handle) }.during("select the GPU")?;
        Ok(Bound { replaced: Some(current.unwrap_or(ptr::null_mut())) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this ends the one hold that `retain` took. It fails only as the driver shuts down.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

/// Gives the thread back the context that it had. It cannot be sent to another thread.
#[must_use]
pub(crate) struct Bound {
    /// Null if the thread had no context.
    replaced: Option<CUcontext>,
}

impl Drop for Bound {
    fn drop(&mut self) {
        if let Some(context) = self.replaced {
            // SAFETY: it was this thread's context, or is null, which leaves the thread with none.
            // The call fails only if its owner has destroyed it meanwhile.
            let _ = unsafe { result::ctx::set_current(context) };
        }
    }
}
