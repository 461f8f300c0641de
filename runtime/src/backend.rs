//! The interface that each target implements.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kernym_format::manifest::Launch;

use crate::buffer::Buffer;
use crate::error::Result;
use crate::order::StreamSchedule;
use crate::plan::Place;
use crate::record::{Recording, Scope};

/// An artifact's code and weights, loaded once for any number of threads.
pub(crate) trait Code: Send + Sync {
    /// Where a weight file starts in the target's memory. Files are numbered as in [`Place`].
    fn weights_address(&self, file: usize) -> u64;

    /// Zeroed memory on the same target, which may outlive the code.
    fn allocate(&self, bytes: u64) -> Result<Box<dyn Buffer>>;

    /// Starts the threads or streams of one session. It has no memory and no launches yet.
    fn backend(self: Arc<Self>, order: &StreamSchedule) -> Result<Box<dyn Backend>>;
}

/// One session's memory, and its threads or streams. Unless it is recording or monitored, running
/// kernels does not allocate.
pub(crate) trait Backend: Any + Send {
    /// Makes the GPU's context current until the result is dropped. Each method that needs the
    /// context also binds it, so calling this only saves a run from switching back and forth.
    fn bind(&self) -> Result<ContextGuard> {
        Ok(ContextGuard::default())
    }

    /// Replaces the arena with one of `bytes`, once no kernel uses the old one. The contents are
    /// lost, even if this fails.
    fn allocate_arena(&mut self, bytes: u64) -> Result<()>;

    /// Where `place` is, in the target's memory.
    fn address(&self, place: Place) -> u64;

    /// Copies `bytes` into the arena, and waits for that.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Fills `bytes` from the target's memory, after the work that was submitted, and waits for that.
    fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()>;

    /// Starts a copy, after the work that was submitted. Either side may be host memory.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid until it has finished, and must not overlap.
    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()>;

    /// Says how to launch the `step`th kernel from now on. `body` is a position among its bodies.
    /// A kernel must have been set and committed before it is submitted.
    fn set_launch(&mut self, step: usize, body: usize, launch: Launch, arguments: &[u64]);

    /// Prepares what the launches of `kernels` need: scratch memory, or the graph. They are the ones
    /// that [`submit_all`](Self::submit_all) starts from now on.
    fn commit_launches(&mut self, kernels: Range<usize>) -> Result<()>;

    /// Whether submitted kernels run without the host, and the launches may meanwhile change.
    fn can_commit_ahead(&self) -> bool {
        false
    }

    /// Does now what it can of submitting the committed launches, so that their run starts sooner.
    fn prepare_to_submit(&mut self) -> Result<()> {
        Ok(())
    }

    /// Comes before a run's first kernel.
    fn begin_run(&mut self) {}

    /// Comes after the last kernel of a run that was not cut short.
    fn end_run(&mut self) {}

    /// Sends all work to the caller's `stream`, if there is one, until
    /// [`leave_stream`](Self::leave_stream). The work is ordered after everything that was
    /// submitted before, on any stream.
    ///
    /// # Safety
    ///
    /// The stream must be alive until then.
    unsafe fn enter_stream(&mut self, _stream: Option<usize>) -> Result<()> {
        Ok(())
    }

    /// Must follow every `enter_stream`, and takes the place of a `wait`.
    fn leave_stream(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for the work that was left on a caller's stream.
    fn wait_for_external_stream(&mut self) -> Result<()> {
        Ok(())
    }

    /// From now on, records all work into the graph that the caller's stream is being captured
    /// into, and frees nothing that the graph may use.
    fn serve_capture(&mut self) {}

    /// Whether a fault fails a device-side assertion, so that nobody need look for one.
    fn asserts(&self) -> bool {
        false
    }

    /// Starts the kernel at index `step` of the manifest. Steps must come in order, and a `wait`
    /// must follow them.
    fn submit(&mut self, step: usize) -> Result<()>;

    /// Starts the committed kernels, in the fastest way. A `wait` must follow, even if this fails. A target
    /// that runs them one by one calls `is_interrupted` in between.
    fn submit_all(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()>;

    /// Waits for all that was submitted.
    fn wait(&mut self) -> Result<()>;

    /// The same in the middle of a run, which goes on afterwards.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Turns an attached profiler on or off, once the kernels in flight have finished.
    fn set_profiling(&mut self, on: bool) -> Result<()>;

    /// Starts to record what runs, keeping at most `limit` records.
    fn start_recording(&mut self, scope: Scope, limit: usize) -> Result<()>;

    /// The time on the clock of the recording.
    fn now(&self) -> Result<Duration>;

    /// Ends a recording and hands it over. It is empty if none was started.
    fn stop_recording(&mut self) -> Result<Recording>;

    /// Removes any hooks that the last recording left in the process.
    ///
    /// # Safety
    ///
    /// No other thread may be using CUDA.
    unsafe fn detach_recorder(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Restores the thread's previous device context when it is dropped. The default restores nothing.
///
/// It holds a raw pointer, so it cannot be sent to another thread.
#[derive(Default)]
#[must_use]
pub(crate) struct ContextGuard(Option<(Restore, *mut c_void)>);

type Restore = unsafe fn(*mut c_void);

impl ContextGuard {
    /// # Safety
    ///
    /// It must be sound to call `restore(previous)` once, on this thread.
    pub(crate) unsafe fn new(restore: Restore, previous: *mut c_void) -> Self {
        Self(Some((restore, previous)))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if let Some((restore, previous)) = self.0 {
            // SAFETY: the promise that was made to `new`.
            unsafe { restore(previous) }
        }
    }
}
