//! A caller's stream that is being captured into a CUDA graph.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys::{
    self, CUgraph, CUstreamCaptureMode, CUstreamCaptureStatus, CUuserObject_flags,
    CUuserObjectRetain_flags,
};

use super::driver::{During, output};
use crate::error::Result;

type Kept = Box<dyn Send>;

/// What graphs kept until they were destroyed. Dropping it calls the driver, which the driver's own
/// callback may not do.
static RELEASED: Mutex<Vec<Kept>> = Mutex::new(Vec::new());
static HAS_RELEASED: AtomicBool = AtomicBool::new(false);

/// A capture in progress. While this exists, the thread may allocate and wait for other streams.
pub(crate) struct Capture {
    /// No other capture of the process has it.
    pub(crate) id: u64,
    graph: CUgraph,
    _relaxed: RelaxedCapture,
}

impl Capture {
    /// The capture that `stream` is part of, if there is one. The context must be bound.
    ///
    /// # Safety
    ///
    /// The stream must be alive, and its capture must not end while the result is.
    pub(crate) unsafe fn of(stream: usize) -> Result<Option<Self>> {
        drop_released();
        // The default stream cannot be captured.
        if stream == 0 {
            return Ok(None);
        }
        let (stream, mut id, mut graph) =
            (ptr::with_exposed_provenance_mut(stream), 0, ptr::null_mut());
        let (nodes, count) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the caller's promise. The call writes each result that is not null.
        let status = unsafe {
            output(|it| {
                sys::cuStreamGetCaptureInfo_v2(stream, it, &mut id, &mut graph, nodes, count)
            })
        };
        let is_active = status.during("ask whether a stream is being captured")?
            == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(is_active.then(|| Self { id, graph, _relaxed: RelaxedCapture::enter() }))
    }

    /// Keeps `value` for as long as the graph, or an executable of it, exists.
    pub(crate) fn keep(&self, value: impl Send + 'static) -> Result<()> {
        let kept: *mut Kept = Box::into_raw(Box::new(Box::new(value)));
        let unsynchronised = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the driver calls `release` once, with this pointer. The graph is alive while it is
        // being captured, and takes over the object's only reference.
        unsafe {
            let create =
                |it| sys::cuUserObjectCreate(it, kept.cast(), Some(release), 1, unsynchronised);
            output(create)
                .and_then(|it| sys::cuGraphRetainUserObject(self.graph, it, 1, moved).result())
        }
        .during("attach memory to a captured graph")
    }
}

/// # Safety
///
/// `kept` must be a pointer that [`Capture::keep`] made, and is not used again.
unsafe extern "C" fn release(kept: *mut c_void) {
    // SAFETY: the caller's promise.
    let kept = unsafe { Box::from_raw(kept.cast::<Kept>()) };
    RELEASED.lock().unwrap_or_else(PoisonError::into_inner).push(*kept);
    HAS_RELEASED.store(true, Ordering::Release);
}

/// Frees what destroyed graphs had kept.
pub(super) fn drop_released() {
    if HAS_RELEASED.load(Ordering::Relaxed) && HAS_RELEASED.swap(false, Ordering::Acquire) {
        let released = mem::take(&mut *RELEASED.lock().unwrap_or_else(PoisonError::into_inner));
        drop(released);
    }
}

/// By default, allocating, freeing or waiting on any thread spoils a capture on any other. While
/// this exists, the calling thread is exempt. It is for work that no capture depends on.
pub(super) struct RelaxedCapture(CUstreamCaptureMode, PhantomData<*const ()>);

impl RelaxedCapture {
    pub(super) fn enter() -> Self {
        let mut guard = Self(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, PhantomData);
        guard.exchange();
        guard
    }

    fn exchange(&mut self) {
        // SAFETY: the call swaps one value with the thread's. It fails only once the driver is gone.
        let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.exchange();
    }
}
