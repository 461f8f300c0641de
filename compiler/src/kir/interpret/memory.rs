//! The memory that an interpreted block or cluster sees. Every access is checked.

use std::collections::BTreeSet;
use std::ops::Range;

use super::ordering::Ordering;
use crate::kir::CHUNK_BYTES;

/// The high bits of an address number its buffer: scratch memory first, then each argument. A buffer
/// starts in the middle of its range, so an address that is out of bounds still tells its buffer.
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

/// Which threads have accessed a byte of scratch memory since the last barrier.
#[derive(Clone, Copy, Default)]
struct Accesses {
    /// The number of barriers before these accesses. After another barrier they cannot race.
    phase: usize,
    writer: Option<usize>,
    reader: Option<usize>,
    many_readers: bool,
    copy_in_flight: bool,
    /// The number of proxy fences before the last write.
    fences: u32,
    /// The number of cluster barriers before the last access, and whether that was a write by
    /// [`Memory::write_remote`].
    in_cluster: (u32, bool),
}

pub(super) struct Memory<'a> {
    pub ordering: Ordering,
    arguments: &'a mut [Vec<u8>],
    scratch: Vec<u8>,
    accesses: Vec<Accesses>,
    /// The number of barriers so far.
    phase: usize,
    /// The number of proxy fences so far.
    fences: u32,
    /// The number of proxy fences before the last barrier. Only these hold for all threads.
    fences_before_barrier: u32,
    /// The number of cluster barriers so far.
    cluster_phase: u32,
    /// Whether scratch memory has been written since the last cluster barrier.
    written: bool,
    /// Whether one block has read another's shared memory since the last cluster barrier.
    read_remotely: bool,
    /// The arguments that have been accessed, until the kernel waits for the one before it.
    used_early: Option<BTreeSet<usize>>,
}

impl<'a> Memory<'a> {
    pub fn new(arguments: &'a mut [Vec<u8>], scratch_bytes: usize) -> Self {
        // All ones is NaN in every float type, so reading a byte that nothing wrote shows in the result.
        let scratch = vec![0xff; scratch_bytes];
        Self {
            ordering: Ordering::default(),
            arguments,
            scratch,
            accesses: vec![Accesses::default(); scratch_bytes],
            phase: 0,
            fences: 0,
            fences_before_barrier: 0,
            cluster_phase: 0,
            written: false,
            read_remotely: false,
            used_early: Some(BTreeSet::new()),
        }
    }

    /// [`Launch::Cpu`](kernym_format::manifest::Launch::Cpu) promises this of scratch memory.
    pub fn zero_first_word(&mut self) {
        self.scratch.iter_mut().take(size_of::<u64>()).for_each(|byte| *byte = 0);
    }

    pub fn barrier(&mut self) {
        self.phase += 1;
        self.fences_before_barrier = self.fences;
    }

    pub fn cluster_barrier(&mut self) {
        (self.written, self.read_remotely) = (false, false);
        self.cluster_phase += 1;
        self.barrier();
    }

    pub fn proxy_fence(&mut self) {
        self.fences += 1;
    }

    pub fn grid_dependency_wait(&mut self, weights: &[usize]) -> Result<(), String> {
        match self.used_early.take().into_iter().flatten().find(|used| !weights.contains(used)) {
            Some(used) => {
                Err(format!("argument {used} was used while the previous kernel may still run"))
            }
            None => Ok(()),
        }
    }

    /// Checks that the blocks may end here.
    pub fn exit(&self) -> Result<(), String> {
        if self.read_remotely {
            Err("a block exits while another may read its shared memory".into())
        } else if self.accesses.iter().any(|byte| byte.in_cluster == (self.cluster_phase, true)) {
            Err("a block exits while another may write its shared memory".into())
        } else {
            Ok(())
        }
    }

    pub fn read_remote(&mut self, thread: usize, address: i64) -> Result<&[u8], String> {
        self.access_remotely()?;
        self.read_chunk(thread, address)
    }

    pub fn write_remote(&mut self, address: i64, bytes: &[u8]) -> Result<(), String> {
        let range = self.locate(aligned(address, bytes.len())?, bytes.len())?.1;
        if self.cluster_phase == 0 {
            return Err(
                "another block's memory is written before that block is known to run".into()
            );
        }
        for byte in &mut self.accesses[range.clone()] {
            if byte.in_cluster.0 == self.cluster_phase {
                return Err(format!("blocks race on shared byte {}", range.start));
            }
            byte.in_cluster = (self.cluster_phase, true);
        }
        self.scratch[range].copy_from_slice(bytes);
        Ok(())
    }

    pub fn access_remotely(&mut self) -> Result<(), String> {
        if self.written {
            return Err(
                "another block's memory is read with no cluster barrier since the last write"
                    .into(),
            );
        }
        self.read_remotely = true;
        Ok(())
    }

    /// Checks that the barriers which the roles will use are ready.
    pub fn begin_roles(&mut self, agents: usize) -> Result<(), String> {
        if self.accesses.iter().any(|byte| byte.phase == self.phase && byte.writer.is_some()) {
            return Err("roles begin with no barrier since shared memory was written".into());
        }
        self.ordering.begin_roles(agents);
        Ok(())
    }

    /// Starts a copy of a tile, which reports to `barrier`. Its bytes appear at once, since
    /// [`Ordering`] finds any read that does not wait for them.
    pub fn copy_tile(&mut self, address: i64, bytes: &[u8], barrier: i64) -> Result<(), String> {
        let range = self.locate(address, bytes.len())?.1;
        self.scratch[range].copy_from_slice(bytes);
        let chunks = (address..address + bytes.len() as i64).step_by(CHUNK_BYTES);
        self.ordering.copy(chunks, barrier, bytes.len())
    }

    /// Reads a chunk as `wgmma` does. This counts as a thread of its own, and sees a write only
    /// after a proxy fence and then a barrier.
    pub fn read_by_async_proxy(&mut self, address: i64) -> Result<&[u8], String> {
        let range = self.locate(address, CHUNK_BYTES)?.1;
        if self.ordering.read(address)? {
            return Ok(&self.scratch[range]);
        }
        if self.accesses[range.clone()].iter().any(|byte| byte.fences >= self.fences_before_barrier)
        {
            return Err(format!(
                "shared byte {} is read with no proxy fence and barrier since it was written",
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

    /// The copy may write its destination at any time until it is waited for.
    pub fn begin_copy(&mut self, thread: usize, address: i64) -> Result<(), String> {
        self.access(thread, aligned(address, CHUNK_BYTES)?, CHUNK_BYTES, true)?;
        self.mark_in_flight(address, true)
    }

    pub fn end_copy(&mut self, thread: usize, address: i64, bytes: &[u8]) -> Result<(), String> {
        self.mark_in_flight(address, false)?;
        self.write(thread, address, bytes)
    }

    fn mark_in_flight(&mut self, address: i64, in_flight: bool) -> Result<(), String> {
        // The verifier has checked that a copy's destination is in shared memory.
        let (_, range) = self.locate(address, CHUNK_BYTES)?;
        self.accesses[range].iter_mut().for_each(|byte| byte.copy_in_flight = in_flight);
        Ok(())
    }

    /// Returns the argument that `address` is in, or none for scratch memory, and the bytes in it.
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
        if self.ordering.read(address - address % CHUNK_BYTES as i64)? && writes {
            return Err("a thread writes to a stage that tile copies fill".into());
        }
        if writes && self.read_remotely {
            return Err(format!(
                "shared byte {} is written while another block may read it",
                range.start
            ));
        }
        self.written |= writes;
        let other = |who: Option<usize>| who.is_some_and(|who| who != thread);
        for byte in &mut self.accesses[range.clone()] {
            if byte.copy_in_flight {
                return Err(format!(
                    "shared byte {} is used while a copy is in flight",
                    range.start
                ));
            }
            if byte.in_cluster == (self.cluster_phase, true) {
                return Err(format!("blocks race on shared byte {}", range.start));
            }
            if byte.phase != self.phase {
                *byte = Accesses { phase: self.phase, fences: byte.fences, ..Accesses::default() };
            }
            byte.in_cluster = (self.cluster_phase, false);
            if other(byte.writer) || (writes && (byte.many_readers || other(byte.reader))) {
                return Err(format!("threads race on shared byte {}", range.start));
            }
            if writes {
                byte.writer = Some(thread);
                byte.fences = self.fences;
            } else {
                byte.many_readers |= other(byte.reader);
                byte.reader = Some(thread);
            }
        }
        Ok(&mut self.scratch[range])
    }
}
