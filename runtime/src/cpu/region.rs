//! Large blocks of zeroed host memory.

use std::{ptr, slice};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::buffer::{Buffer, RowCopy};
use crate::error::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Anonymous memory, on huge pages where the system has them.
///
/// Kernels stream through it, and on small pages some of that time goes to TLB misses.
pub(crate) struct Region {
    map: MmapRaw,
    /// Where the region starts in `map`, which is larger so that it can start on a huge page.
    start: usize,
    len: usize,
}

impl Region {
    pub(crate) fn new(bytes: u64) -> Result<Self> {
        let out_of_memory = || Error::OutOfMemory { memory: "host", bytes };
        let len = usize::try_from(bytes).map_err(|_| out_of_memory())?;
        let mapped = len.checked_add(2 * HUGE_PAGE).ok_or_else(out_of_memory)?;
        let map: MmapRaw =
            MmapOptions::new().len(mapped).map_anon().map_err(|_| out_of_memory())?.into();
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        if len >= HUGE_PAGE / 4 {
            // Only advice: a system without huge pages refuses it, and all still works.
            let _ = map.advise_range(Advice::HugePage, start, len.next_multiple_of(HUGE_PAGE));
        }
        Ok(Self { map, start, len })
    }

    /// The address of the byte at `offset`, for a kernel to read or write.
    pub(crate) fn pointer(&self, offset: u64) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start + offset as usize)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped and initialised. Kernels never write to the weights, and to
        // an arena only while the backend that owns it is borrowed mutably.
        unsafe { slice::from_raw_parts(self.pointer(0), self.len) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and this borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.pointer(0), self.len) }
    }
}

impl Buffer for Region {
    fn address(&self) -> u64 {
        self.pointer(0).expose_provenance() as u64
    }

    fn sibling(&self, bytes: u64) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(Self::new(bytes)?))
    }

    unsafe fn copy(&mut self, copies: &[RowCopy]) -> Result<()> {
        let pointer = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
        for copy in copies {
            for (to, from) in copy.each_row() {
                // SAFETY: the caller's promise.
                unsafe { ptr::copy_nonoverlapping(pointer(from), pointer(to), copy.bytes) };
            }
        }
        Ok(())
    }
}
