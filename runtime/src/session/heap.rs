//! Memory for the buffers of a run that has steps, whose sizes are known only as it goes.
//!
//! Blocks are powers of two, and are kept from run to run. Kernels run in order on one stream, so a
//! block can be given to a later kernel without waiting for the earlier one.

use crate::backend::Code;
use crate::buffer::Buffer;
use crate::error::Result;

const MIN_BLOCK: u64 = 4096;

#[derive(Default)]
pub(super) struct Heap {
    blocks: Vec<Block>,
    /// What each buffer stands for now.
    slices: Vec<Option<Slice>>,
}

struct Block {
    memory: Box<dyn Buffer>,
    bytes: u64,
    holders: usize,
}

/// The contents of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Slice {
    pub(super) address: u64,
    pub(super) bytes: u64,
    /// An input or a weight is in no block.
    block: Option<usize>,
}

impl Slice {
    pub(super) fn outside(address: u64, bytes: u64) -> Self {
        Self { address, bytes, block: None }
    }
}

impl Heap {
    /// Frees every block for another run, whose buffers start as `slices`.
    pub(super) fn reset(&mut self, slices: impl Iterator<Item = Option<Slice>>) {
        self.blocks.iter_mut().for_each(|block| block.holders = 0);
        self.slices.clear();
        self.slices.extend(slices);
    }

    pub(super) fn get(&self, buffer: usize) -> Option<Slice> {
        self.slices[buffer]
    }

    pub(super) fn set(&mut self, buffer: usize, slice: Option<Slice>) {
        let old = std::mem::replace(&mut self.slices[buffer], slice);
        slice.and_then(|it| it.block).into_iter().for_each(|it| self.blocks[it].holders += 1);
        old.and_then(|it| it.block).into_iter().for_each(|it| self.blocks[it].holders -= 1);
    }

    /// Gives `buffer` memory that no other stands for.
    pub(super) fn allocate(&mut self, code: &dyn Code, buffer: usize, bytes: u64) -> Result<Slice> {
        self.set(buffer, None);
        let slice = self.free_slice(code, bytes)?;
        self.set(buffer, Some(slice));
        Ok(slice)
    }

    /// Room for `bytes` that starts with `old`: where it is if it fits, or else in another block.
    pub(super) fn grown(&mut self, code: &dyn Code, old: Slice, bytes: u64) -> Result<Slice> {
        match old.block.map(|it| &self.blocks[it]) {
            Some(block) if block.holders == 1 && bytes <= block.bytes => Ok(Slice { bytes, ..old }),
            _ => self.free_slice(code, bytes),
        }
    }

    fn free_slice(&mut self, code: &dyn Code, bytes: u64) -> Result<Slice> {
        let room = bytes.max(MIN_BLOCK).next_power_of_two();
        let free = self.blocks.iter().position(|block| block.holders == 0 && block.bytes == room);
        if free.is_none() {
            self.blocks.push(Block { memory: code.allocate(room)?, bytes: room, holders: 0 });
        }
        let block = free.unwrap_or(self.blocks.len() - 1);
        Ok(Slice { address: self.blocks[block].memory.address(), bytes, block: Some(block) })
    }
}
