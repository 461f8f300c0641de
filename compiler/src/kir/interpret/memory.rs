//! The memory that an interpreted block sees, with every access checked.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::kir::CHUNK_BYTES;

/// An address is a region's number, then an offset that may stray below the region's start.
const REGION_BITS: u32 = 40;
pub(super) const SCRATCH_ADDRESS: i64 = 1 << (REGION_BITS - 1);

pub(super) fn argument_address(position: usize) -> i64 {
    SCRATCH_ADDRESS + ((position as i64 + 1) << REGION_BITS)
}

pub(super) fn aligned(address: i64, alignment: usize) -> Result<i64, String> {
    if address % alignment as i64 == 0 {
        Ok(address)
    } else {
        Err(format!("an access is not aligned to {alignment}"))
    }
}

/// Who has used a byte of scratch memory since the last barrier.
#[derive(Clone, Copy, Default)]
struct Use {
    /// How many barriers there had been; an older use no longer matters.
    phase: usize,
    writer: Option<usize>,
    reader: Option<usize>,
    many_readers: bool,
    copy_in_flight: bool,
    /// How often writes had been published when it was last written.
    publications: u32,
}

pub(super) struct Memory<'a> {
    arguments: &'a mut [Vec<u8>],
    scratch: Vec<u8>,
    uses: Vec<Use>,
    phase: usize,
    /// How often writes have been published, and how often before the last barrier.
    publications: u32,
    settled_publications: u32,
    /// Whether scratch memory was written, and read by a peer, since the cluster's last barrier.
    written: bool,
    read_by_peer: bool,
    /// The arguments that have been used, until the kernel waits for its inputs.
    used_early: Option<BTreeSet<usize>>,
}

impl<'a> Memory<'a> {
    pub fn new(arguments: &'a mut [Vec<u8>], scratch_bytes: usize) -> Self {
        // All ones is NaN in every float type, so a byte that nothing wrote spoils the result.
        let scratch = vec![0xff; scratch_bytes];
        Self {
            arguments,
            scratch,
            uses: vec![Use::default(); scratch_bytes],
            phase: 0,
            publications: 0,
            settled_publications: 0,
            written: false,
            read_by_peer: false,
            used_early: Some(BTreeSet::new()),
        }
    }

    pub fn barrier(&mut self) {
        self.phase += 1;
        self.settled_publications = self.publications;
    }

    pub fn cluster_barrier(&mut self) {
        (self.written, self.read_by_peer) = (false, false);
        self.barrier();
    }

    pub fn publish(&mut self) {
        self.publications += 1;
    }

    pub fn await_inputs(&mut self, weights: &[usize]) -> Result<(), String> {
        match self.used_early.take().into_iter().flatten().find(|used| !weights.contains(used)) {
            Some(used) => Err(format!("argument {used} is used while the last kernel may run")),
            None => Ok(()),
        }
    }

    pub fn leave(&self) -> Result<(), String> {
        if self.read_by_peer {
            Err("a block leaves while a peer may read it".into())
        } else {
            Ok(())
        }
    }

    pub fn read_from_peer(&mut self, thread: usize, address: i64) -> Result<&[u8], String> {
        if self.written {
            return Err("a peer is read with no cluster barrier since the last write".into());
        }
        self.read_by_peer = true;
        self.read_chunk(thread, address)
    }

    /// Reads a chunk as the tensor cores do, apart from every thread.
    pub fn read_published(&mut self, address: i64) -> Result<&[u8], String> {
        let range = self.locate(address, CHUNK_BYTES)?.1;
        let settled = self.settled_publications;
        if self.uses[range.clone()].iter().any(|byte| byte.publications >= settled) {
            return Err(format!(
                "shared byte {} is multiplied before it is published",
                range.start
            ));
        }
        self.read_chunk(usize::MAX, address)
    }

    pub fn read(&mut self, thread: usize, address: i64, length: usize) -> Result<&[u8], String> {
        Ok(self.access(thread, address, length, false)?)
    }

    pub fn read_chunk(&mut self, thread: usize, address: i64) -> Result<&[u8], String> {
        self.read(thread, aligned(address, CHUNK_BYTES)?, CHUNK_BYTES)
    }

    pub fn write(&mut self, thread: usize, address: i64, bytes: &[u8]) -> Result<(), String> {
        self.access(thread, address, bytes.len(), true)?.copy_from_slice(bytes);
        Ok(())
    }

    /// The copy may land at any moment from now until it is waited for.
    pub fn begin_copy(&mut self, thread: usize, address: i64) -> Result<(), String> {
        self.access(thread, aligned(address, CHUNK_BYTES)?, CHUNK_BYTES, true)?;
        self.mark_in_flight(address, true)
    }

    pub fn end_copy(&mut self, thread: usize, address: i64, bytes: &[u8]) -> Result<(), String> {
        self.mark_in_flight(address, false)?;
        self.write(thread, address, bytes)
    }

    fn mark_in_flight(&mut self, address: i64, in_flight: bool) -> Result<(), String> {
        let (None, range) = self.locate(address, CHUNK_BYTES)? else {
            return Err("an asynchronous copy leads to global memory".into());
        };
        self.uses[range].iter_mut().for_each(|byte| byte.copy_in_flight = in_flight);
        Ok(())
    }

    /// The argument, or none for scratch memory, and the bytes within it.
    fn locate(&self, address: i64, length: usize) -> Result<(Option<usize>, Range<usize>), String> {
        let argument = ((address >> REGION_BITS) as usize).checked_sub(1);
        let start = address % (1 << REGION_BITS) - SCRATCH_ADDRESS;
        let size =
            argument.map_or(self.scratch.len(), |n| self.arguments.get(n).map_or(0, Vec::len));
        if start < 0 || start as usize + length > size {
            let region = argument.map_or("scratch memory".into(), |n| format!("argument {n}"));
            return Err(format!("byte {start} is outside the {size} bytes of {region}"));
        }
        Ok((argument, start as usize..start as usize + length))
    }

    fn access(
        &mut self,
        thread: usize,
        address: i64,
        length: usize,
        writes: bool,
    ) -> Result<&mut [u8], String> {
        let (argument, range) = self.locate(address, length)?;
        if let Some(argument) = argument {
            self.used_early.iter_mut().for_each(|used| used.extend([argument]));
            return Ok(&mut self.arguments[argument][range]);
        }
        if writes && self.read_by_peer {
            return Err(format!("shared byte {} is written while a peer may read", range.start));
        }
        self.written |= writes;
        let other = |who: Option<usize>| who.is_some_and(|who| who != thread);
        for byte in &mut self.uses[range.clone()] {
            if byte.copy_in_flight {
                return Err(format!(
                    "shared byte {} is used while a copy is in flight",
                    range.start
                ));
            }
            if byte.phase != self.phase {
                *byte =
                    Use { phase: self.phase, publications: byte.publications, ..Use::default() };
            }
            if other(byte.writer) || (writes && (byte.many_readers || other(byte.reader))) {
                return Err(format!("threads race on shared byte {}", range.start));
            }
            if writes {
                byte.writer = Some(thread);
                byte.publications = self.publications;
            } else {
                byte.many_readers |= other(byte.reader);
                byte.reader = Some(thread);
            }
        }
        Ok(&mut self.scratch[range])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hand_over_between_threads_needs_a_barrier() {
        let mut memory = Memory::new(&mut [], 16);
        memory.write(0, SCRATCH_ADDRESS, &[7]).unwrap();
        assert!(memory.read(1, SCRATCH_ADDRESS, 1).unwrap_err().contains("race"));
        memory.barrier();
        assert_eq!(memory.read(1, SCRATCH_ADDRESS, 1).unwrap(), [7]);
        assert!(memory.write(0, SCRATCH_ADDRESS, &[8]).unwrap_err().contains("race"));
    }

    #[test]
    fn a_copy_must_be_waited_for() {
        let mut memory = Memory::new(&mut [], 16);
        memory.begin_copy(0, SCRATCH_ADDRESS).unwrap();
        memory.barrier();
        assert!(memory.read(0, SCRATCH_ADDRESS, 1).unwrap_err().contains("in flight"));
        memory.end_copy(0, SCRATCH_ADDRESS, &[3; 16]).unwrap();
        assert_eq!(memory.read(0, SCRATCH_ADDRESS, 1).unwrap(), [3]);
    }

    #[test]
    fn tensor_cores_see_a_write_that_was_published_before_a_barrier() {
        let mut memory = Memory::new(&mut [], 16);
        memory.write(0, SCRATCH_ADDRESS, &[5; 16]).unwrap();
        memory.barrier();
        memory.publish();
        assert!(memory.read_published(SCRATCH_ADDRESS).unwrap_err().contains("published"));
        memory.barrier();
        assert_eq!(memory.read_published(SCRATCH_ADDRESS).unwrap(), [5; 16]);
    }

    #[test]
    fn a_peer_is_read_between_two_cluster_barriers() {
        let mut memory = Memory::new(&mut [], 16);
        memory.write(0, SCRATCH_ADDRESS, &[5; 16]).unwrap();
        memory.barrier();
        assert!(memory.read_from_peer(1, SCRATCH_ADDRESS).unwrap_err().contains("cluster barrier"));
        memory.cluster_barrier();
        assert_eq!(memory.read_from_peer(1, SCRATCH_ADDRESS).unwrap(), [5; 16]);
        assert!(memory.leave().unwrap_err().contains("leaves"));
        memory.cluster_barrier();
        memory.leave().unwrap();
    }

    #[test]
    fn only_weights_are_used_before_the_inputs_are_awaited() {
        let mut arguments = [vec![0; 8], vec![0; 8]];
        for (argument, is_allowed) in [(0, false), (1, true)] {
            let mut memory = Memory::new(&mut arguments, 0);
            memory.read(0, argument_address(argument), 4).unwrap();
            assert_eq!(memory.await_inputs(&[1]).is_ok(), is_allowed);
        }
    }

    #[test]
    fn both_ends_of_an_argument_are_guarded() {
        let mut arguments = [vec![0; 8]];
        let mut memory = Memory::new(&mut arguments, 0);
        for offset in [-1, 5] {
            assert!(
                memory.read(0, argument_address(0) + offset, 4).unwrap_err().contains("outside")
            );
        }
    }
}
