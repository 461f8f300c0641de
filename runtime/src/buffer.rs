//! Memory that kernels use, and that belongs to no session.

use crate::error::Result;

/// A block of the target's memory, which starts as zeros. It is aligned for any kernel.
pub(crate) trait Buffer: Send + Sync {
    /// Where it starts.
    fn address(&self) -> u64;

    /// A new buffer in the same memory.
    fn sibling(&self, bytes: u64) -> Result<Box<dyn Buffer>>;

    /// Does the `copies` in order, and waits for them.
    ///
    /// # Safety
    ///
    /// Each must write into this buffer and read valid memory, which on the GPU may be the host's.
    /// Its two sides must not overlap, and nothing else may be using them.
    unsafe fn copy(&mut self, copies: &[RowCopy]) -> Result<()>;
}

/// A copy of `rows` rows of `bytes` each, which are `pitch` bytes apart on both sides.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowCopy {
    pub to: u64,
    pub from: u64,
    pub rows: usize,
    pub pitch: usize,
    pub bytes: usize,
}

impl RowCopy {
    /// Where each row goes, and where it comes from.
    pub(crate) fn each_row(self) -> impl Iterator<Item = (u64, u64)> {
        let offsets = (0..self.rows).map(move |row| (row * self.pitch) as u64);
        offsets.map(move |offset| (self.to + offset, self.from + offset))
    }
}
