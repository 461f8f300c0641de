//! What a model and its sessions need of a target.

use std::sync::Arc;
use std::time::Duration;

use crate::Result;
use crate::cuda::Bound;
use crate::plan::{Place, Plan};
use crate::trace::Recording;

/// An artifact's code and weights, loaded once for any number of threads.
pub(crate) trait Code: Send + Sync {
    /// Where the weights start, in the target's memory.
    fn weights_address(&self) -> u64;

    /// Makes all that one thread needs to run this code by itself.
    fn backend(self: Arc<Self>, plan: &Plan) -> Result<Box<dyn Backend>>;
}

/// One session's memory, and its threads or streams. Unless it is recording, running kernels does
/// not allocate.
pub(crate) trait Backend: Send {
    /// Makes the GPU's context the thread's until the result is dropped. Each method that needs
    /// that does so itself, so this only saves a run from switching back and forth.
    fn bind(&self) -> Result<Option<Bound>> {
        Ok(None)
    }

    /// Where `place` is, in the target's memory.
    fn address(&self, place: Place) -> u64;

    /// Copies `bytes` into the arena, and waits for that.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Fills `bytes` from the arena or the weights, and waits for that.
    fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()>;

    /// Starts a copy, after the work that was submitted. Either side may be host memory.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid until it has finished, and must not overlap.
    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()>;

    /// Gives the `step`th kernel other arguments, for the launches that are yet to be submitted.
    fn point(&mut self, step: usize, addresses: Vec<u64>) -> Result<()>;

    /// Sends all work to the caller's `stream`, if there is one, until [`leave`](Self::leave).
    /// It follows whatever was submitted before, on any stream.
    ///
    /// # Safety
    ///
    /// The stream must be alive until then.
    unsafe fn enter(&mut self, _stream: Option<usize>) -> Result<()> {
        Ok(())
    }

    /// Follows every `enter`, and stands in for the `wait`.
    fn leave(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for the work that was left on a caller's stream.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }

    /// Starts the `step`th kernel. Steps must come in order, and be followed by a `wait`.
    fn submit(&mut self, step: usize) -> Result<()>;

    /// Starts every kernel, in the fastest way. A `wait` must follow, even if this fails.
    /// A target that runs them one by one asks `is_interrupted` in between.
    fn submit_all(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()>;

    /// Waits for all that was submitted.
    fn wait(&mut self) -> Result<()>;

    /// Turns an attached profiler on or off, once the kernels in flight have finished.
    fn set_profiling(&mut self, on: bool) -> Result<()>;

    /// Starts to record what runs, keeping at most `limit` records.
    fn start_recording(&mut self, limit: usize) -> Result<()>;

    /// The time on the clock of the recording.
    fn now(&self) -> Result<Duration>;

    /// Ends a recording and hands it over. It is empty if none was started.
    fn stop_recording(&mut self) -> Result<Recording>;

    /// Undoes what a recording that has just ended left behind in the process, if anything.
    ///
    /// # Safety
    ///
    /// No other thread may be using CUDA.
    unsafe fn detach_recorder(&mut self) -> Result<()> {
        Ok(())
    }
}
