//! Tensors that lie in one buffer and have the batch as their first axis, and how to reorder that.

use kernym_format::DType;

use crate::buffer::{Buffer, RowCopy};
use crate::error::Result;

/// Where each tensor starts. It suits the widest load of any kernel.
const ALIGNMENT: usize = 256;

#[derive(Clone, PartialEq)]
pub(super) struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The axis of positions, if only the first positions along it are in use.
    pub axis: Option<usize>,
}

pub(super) struct Block {
    pub layouts: Vec<Layout>,
    offsets: Vec<usize>,
    buffer: Box<dyn Buffer>,
}

impl Layout {
    fn sequence_bytes(&self) -> usize {
        self.shape[1..].iter().product::<usize>() * self.dtype.size()
    }

    /// Copies the first `length` positions of a sequence. Each head has its positions side by side.
    fn sequence_copy(&self, to: u64, from: u64, length: usize) -> RowCopy {
        let whole = self.sequence_bytes();
        let Some(axis) = self.axis else {
            return RowCopy { to, from, rows: 1, pitch: whole, bytes: whole };
        };
        let rows: usize = self.shape[1..axis].iter().product();
        let pitch = whole / rows.max(1);
        RowCopy { to, from, rows, pitch, bytes: pitch / self.shape[axis] * length }
    }
}

impl Block {
    /// Tensors of zeros, which all have one batch size.
    pub fn new(
        layouts: Vec<Layout>,
        allocate: impl FnOnce(u64) -> Result<Box<dyn Buffer>>,
    ) -> Result<Self> {
        let mut end = 0;
        let place = |layout: &Layout| {
            // A spare sequence lets others change places.
            let slots = layout.shape[0] + usize::from(layout.shape[0] > 1);
            let bytes = (slots * layout.sequence_bytes()).next_multiple_of(ALIGNMENT);
            end += bytes;
            end - bytes
        };
        let offsets = layouts.iter().map(place).collect();
        Ok(Self { layouts, offsets, buffer: allocate(end as u64)? })
    }

    pub fn batch(&self) -> usize {
        self.layouts[0].shape[0]
    }

    pub fn address(&self, tensor: usize) -> u64 {
        self.buffer.address() + self.offsets[tensor] as u64
    }

    /// Fills the first tensor.
    ///
    /// # Safety
    ///
    /// `from` must hold such a tensor, in host memory or in the buffer's.
    pub unsafe fn fill(&mut self, from: u64) -> Result<()> {
        let bytes = self.batch() * self.layouts[0].sequence_bytes();
        let copy = RowCopy { to: self.address(0), from, rows: 1, pitch: bytes, bytes };
        // SAFETY: the caller's promise, and no step is running, since steps borrow the block.
        unsafe { self.buffer.copy(&[copy]) }
    }

    /// A new block with the sequences that `sources` names, each of which must exist.
    pub fn gathered(&self, sources: &[usize], length: usize) -> Result<Self> {
        let mut layouts = self.layouts.clone();
        layouts.iter_mut().for_each(|layout| layout.shape[0] = sources.len());
        let mut new = Self::new(layouts, |bytes| self.buffer.sibling(bytes))?;
        let copies = new.copies(self, &Vec::from_iter(sources.iter().copied().enumerate()), length);
        // SAFETY: each copy is between sequences of the two blocks, which no step is using.
        unsafe { new.buffer.copy(&copies) }?;
        Ok(new)
    }

    /// As [`gathered`](Self::gathered) for the same batch size, but only what changes is copied.
    pub fn permute(&mut self, sources: &[usize], length: usize) -> Result<()> {
        let copies = self.copies(self, &moves(sources), length);
        // SAFETY: each copy is between two different slots of a tensor, which no step is using.
        unsafe { self.buffer.copy(&copies) }
    }

    /// Each of `moves` is a slot of this block, and the slot of `source` that it gets.
    fn copies(&self, source: &Self, moves: &[(usize, usize)], length: usize) -> Vec<RowCopy> {
        let mut copies = Vec::new();
        for (tensor, layout) in self.layouts.iter().enumerate() {
            let slot = |block: &Self, number: usize| {
                assert!(
                    number < block.batch() + usize::from(block.batch() > 1),
                    "it has that slot"
                );
                block.address(tensor) + (number * layout.sequence_bytes()) as u64
            };
            let copy =
                |&(to, from)| layout.sequence_copy(slot(self, to), slot(source, from), length);
            copies.extend(moves.iter().map(copy));
        }
        copies
    }
}

/// Pairs `(to, from)` that, done in order, give each slot what its source had. A cycle goes through
/// the spare slot after the last.
fn moves(sources: &[usize]) -> Vec<(usize, usize)> {
    let mut pending = Vec::from_iter(sources.iter().copied().enumerate().filter(|it| it.0 != it.1));
    let (spare, mut ordered) = (sources.len(), Vec::new());
    while let Some(&(first, _)) = pending.first() {
        match pending.iter().position(|&(to, _)| pending.iter().all(|it| it.1 != to)) {
            Some(free) => ordered.push(pending.swap_remove(free)),
            None => {
                ordered.push((spare, first));
                pending.iter_mut().filter(|it| it.1 == first).for_each(|it| it.1 = spare);
            }
        }
    }
    ordered
}

#[cfg(test)]
mod tests {
    use super::moves;

    #[test]
    fn moves_give_every_choice_of_five_sources() {
        for number in 0..5_usize.pow(5) {
            let sources = [0, 1, 2, 3, 4].map(|digit| number / 5_usize.pow(digit) % 5);
            let mut slots = [0, 1, 2, 3, 4, usize::MAX];
            moves(&sources).into_iter().for_each(|(to, from)| slots[to] = slots[from]);
            assert_eq!(slots[..5], sources);
        }
    }
}
