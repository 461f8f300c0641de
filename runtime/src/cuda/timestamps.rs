//! The log in GPU memory to which a session's kernels write their timestamps.
//!
//! Each run appends one row: every kernel's start, and then the ends. The kernels advance their own
//! cursors, so a graph is timed without being updated, and the host reads many runs at once.

use std::mem::offset_of;
use std::ops::Range;
use std::time::Duration;

use kernym_format::manifest::instrumentation::{Cursor, LOG_BYTES};

use super::capture::RelaxedCapture;
use super::cupti;
use super::device::Device;
use super::stream::{Memory, Stream};
use crate::error::Result;

const STAMP_BYTES: usize = size_of::<u64>();
/// The rest of the log is room for the runs that go on while it is being read.
const READABLE_BYTES: u32 = LOG_BYTES / 4 * 3;

/// What a row holds.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) kernels: usize,
    /// Whether each kernel follows the previous one without the host. Each is then charged until
    /// the next can begin, and only the last logs its end.
    pub(super) is_chain: bool,
}

impl Row {
    /// How many rows can wait to be read.
    pub(super) fn capacity(self) -> u32 {
        READABLE_BYTES / self.bytes()
    }

    fn columns(self) -> usize {
        self.kernels + if self.is_chain { 1 } else { self.kernels }
    }

    fn bytes(self) -> u32 {
        (self.columns() * STAMP_BYTES) as u32
    }

    fn end_column(self, step: usize) -> usize {
        step + if self.is_chain { 1 } else { self.kernels }
    }

    /// Each kernel's span on the GPU's clock, unless the row was being overwritten.
    fn spans(self, stamps: &[u64]) -> Option<Vec<Range<Duration>>> {
        let span = |step: usize| {
            let (start, end) = (stamps[step], stamps[self.end_column(step)]);
            // Outside a chain, a short kernel's block can end before its first block has started.
            (start <= end || !self.is_chain)
                .then(|| Duration::from_nanos(start)..Duration::from_nanos(end.max(start)))
        };
        (0..self.kernels).map(span).collect()
    }
}

pub(super) struct TimestampLog {
    row: Row,
    /// One for each column.
    cursors: Memory,
    log: Memory,
    /// Reading on a stream of its own does not wait for the runs.
    stream: Stream,
    /// The position of the first row that has not been read, and the number of its run.
    position: u32,
    next_run: u64,
    device: Device,
}

impl TimestampLog {
    /// The context must be bound.
    pub(super) fn new(device: &Device, row: Row) -> Result<Self> {
        let (log, stream) = (Memory::new(device, LOG_BYTES.into())?, Stream::new(device)?);
        let mut bytes = vec![0; row.columns() * size_of::<Cursor>()];
        for (column, cursor) in bytes.chunks_mut(size_of::<Cursor>()).enumerate() {
            let mut set =
                |at: usize, value: &[u8]| cursor[at..][..value.len()].copy_from_slice(value);
            set(offset_of!(Cursor, log), &log.address(0, 0).to_le_bytes());
            set(offset_of!(Cursor, position), &((column * STAMP_BYTES) as u32).to_le_bytes());
            set(offset_of!(Cursor, stride), &row.bytes().to_le_bytes());
        }
        let cursors = Memory::new(device, bytes.len() as u64)?;
        cupti::untraced(|| stream.upload(&cursors, 0, &bytes))?;
        Ok(Self { row, cursors, log, stream, position: 0, next_run: 0, device: device.clone() })
    }

    /// The arguments that make a kernel log its start and, where that is needed, its end.
    pub(super) fn arguments(&self, step: usize) -> [u64; 2] {
        let cursor = |column| self.cursors.address((column * size_of::<Cursor>()) as u64, 0);
        let end = self.row.end_column(step);
        [cursor(step), if end >= self.row.kernels { cursor(end) } else { 0 }]
    }

    /// How many runs have been read, or were lost.
    pub(super) fn runs_read(&self) -> u64 {
        self.next_run
    }

    /// Gives `visit` the number and the spans of each run that has finished since the last call.
    /// Runs that have been overwritten are left out.
    pub(super) fn read(&mut self, mut visit: impl FnMut(u64, Vec<Range<Duration>>)) -> Result<()> {
        let (_context, _relaxed) = (self.device.bind()?, RelaxedCapture::enter());
        let (row, finished) = (self.row, cupti::untraced(|| self.finished_bytes())?);
        let readable = (finished / row.bytes()).min(row.capacity()) * row.bytes();
        let first = self.position.wrapping_add(finished - readable);
        let mut bytes = vec![0; readable as usize];
        let offset = first % LOG_BYTES;
        let (before, wrapped) = bytes.split_at_mut(readable.min(LOG_BYTES - offset) as usize);
        cupti::untraced(|| {
            self.stream.download(&self.log, offset.into(), before)?;
            self.stream.download(&self.log, 0, wrapped)
        })?;
        self.position = first.wrapping_add(readable);
        self.next_run += u64::from((finished - readable) / row.bytes());

        let stamps = Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)));
        for stamps in stamps.chunks(row.columns()) {
            row.spans(stamps).into_iter().for_each(|spans| visit(self.next_run, spans));
            self.next_run += 1;
        }
        Ok(())
    }

    /// How far every end's cursor has moved past the rows that were read.
    fn finished_bytes(&self) -> Result<u32> {
        let ends = self.row.kernels..self.row.columns();
        let mut bytes = vec![0; ends.len() * size_of::<Cursor>()];
        let first = (ends.start * size_of::<Cursor>()) as u64;
        self.stream.download(&self.cursors, first, &mut bytes)?;
        let moved = ends.zip(bytes.chunks(size_of::<Cursor>())).map(|(column, cursor)| {
            let position = cursor[offset_of!(Cursor, position)..].first_chunk();
            u32::from_le_bytes(*position.expect("it is inside the cursor"))
                .wrapping_sub(self.position)
                .wrapping_sub((column * STAMP_BYTES) as u32)
        });
        Ok(moved.min().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nanoseconds(row: Row, stamps: &[u64]) -> Option<Vec<u128>> {
        Some(row.spans(stamps)?.iter().map(|span| (span.end - span.start).as_nanos()).collect())
    }

    #[test]
    fn a_kernel_in_a_chain_is_charged_until_the_next_begins() {
        let chain = Row { kernels: 3, is_chain: true };
        assert_eq!(nanoseconds(chain, &[100, 130, 200, 205]), Some(vec![30, 70, 5]));
        // A later run has overwritten the first stamp.
        assert_eq!(nanoseconds(chain, &[900, 130, 200, 205]), None);
    }

    #[test]
    fn any_other_kernel_has_its_own_end() {
        let apart = Row { kernels: 2, is_chain: false };
        assert_eq!(nanoseconds(apart, &[100, 110, 150, 120]), Some(vec![50, 10]));
    }
}
