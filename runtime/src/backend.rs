//! What a session needs of a target.

use crate::Result;
use crate::plan::Place;
use crate::trace::Recording;

/// An artifact's code and memory, loaded on one target. Every method waits for its work.
pub(crate) trait Backend: Send {
    /// Copies `bytes` into the arena.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Fills `bytes` from the arena or the weights.
    fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()>;

    /// Launches every kernel once. Unless it is recording, this does not allocate.
    fn launch(&mut self) -> Result<()>;

    /// Starts to record the kernels that run.
    fn start_recording(&mut self) -> Result<()>;

    /// Ends a recording and hands it over. It is empty if none was started.
    fn stop_recording(&mut self) -> Result<Recording>;
}
