//! The synchronisation that profiling tools need.

use cudarc::driver::sys;

use super::context::Context;
use super::cupti;
use super::driver::During;
use crate::error::Result;

/// Waits for all work on the GPUs that we use, and leaves no mark in a trace.
pub(crate) fn fence_for_tool() -> Result<()> {
    Context::in_use().iter().try_for_each(|context| {
        let _context = context.bind()?;
        // SAFETY: the call takes no pointers.
        cupti::untraced(|| unsafe { sys::cuCtxSynchronize() }).during("finish its work")
    })
}
