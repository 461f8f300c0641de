//! Weights that stay quantised in memory. A lane of a panel holds one word of a column's levels.

use std::fmt;

use kernym_format::DType;

use crate::dsl::{Expr, Index, TensorId, TensorType};
use crate::error::Result;
use crate::kir::Val;
use crate::schedule::cpu::scratch::CACHE_LINE;
use crate::schedule::cpu::tile::Tile;
use crate::schedule::structure::{Product, Quantised};
use crate::schedule::template::{Emitter, Tensors};

/// How far ahead of the levels in use the next are fetched, in bytes.
const PREFETCH_DISTANCE: usize = 4096;
const UNROLLED_LINES: usize = 32;

/// Its groups are numbered through all the panels.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Levels {
    /// `[batch][panel][word][columns]`
    words: TensorId,
    /// `[batch][panel][group][columns]`, as the zero points are.
    pub scales: TensorId,
    pub zeros: Zeros,
    pub bits: usize,
    pub group: usize,
    columns: usize,
    lanes: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Zeros {
    All(i64),
    Stored(TensorId),
}

impl Levels {
    /// Packs them in panels as wide as `tile`.
    pub fn new(
        shape: &Product,
        quantised: &Quantised,
        tile: Tile,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let (&Product { batch, column, depth, .. }, &Quantised { bits, group, .. }) =
            (shape, quantised);
        let in_panel = |element: Expr, i: &[Index]| {
            let wrapped = tile.wrapped_column(column, &i[1], &i[3]);
            element.substitute(&[(batch, i[0].clone()), (column, wrapped)])
        };
        let panels = |count| [batch.extent, tile.panels(column), count, tile.columns().into()];
        let word_bytes = size_of::<u32>();
        let bytes =
            [&panels(depth.extent * bits / (8 * word_bytes))[..], &[word_bytes.into()]].concat();
        let words = tensors.add_weight(TensorType::new(DType::U8, &bytes), |i| {
            in_panel(quantised.byte(&(&i[2] * word_bytes + &i[4])), i)
        })?;

        let scale_type = quantised.scale_type(|tensor| tensors.get(tensor).dtype);
        let mut by_group = |value: &Expr, dtype| {
            tensors.add_weight(TensorType::new(dtype, &panels(depth.extent / group)), |i| {
                in_panel(value.substitute(&[(depth, &i[2] * group)]), i)
            })
        };
        let scales = by_group(&quantised.scale, scale_type)?;
        let zeros = match quantised.zero.folded() {
            Some(zero) => Zeros::All(zero.int()),
            None => Zeros::Stored(by_group(&quantised.zero, quantised.zero.dtype())?),
        };
        Ok(Self { words, scales, zeros, bits, group, columns: tile.columns(), lanes: tile.lanes })
    }

    pub fn reads(&self) -> Vec<TensorId> {
        let zeros = if let Zeros::Stored(zeros) = self.zeros { Some(zeros) } else { None };
        [self.words, self.scales].into_iter().chain(zeros).collect()
    }

    pub fn per_word(&self) -> usize {
        u32::BITS as usize / self.bits
    }

    /// Where the levels of a panel start at `step`, which is counted through all the panels and is
    /// the first of a word.
    pub fn words<'b>(&self, kernel: &'b Emitter<'b>, step: Val<'b>) -> Val<'b> {
        kernel.pointer(self.words).offset(step * self.step_bytes(), DType::U8)
    }

    /// Fetches the levels of `steps` steps some way after `step`, which may be the next panel's, and
    /// the scales and zero points of the first of those.
    pub fn prefetch<'b>(&self, kernel: &'b Emitter<'b>, step: Val<'b>, steps: usize) {
        let later = step + (PREFETCH_DISTANCE / self.step_bytes()).next_multiple_of(self.group);
        for tensor in self.reads() {
            let each = self.columns * kernel.dtype(tensor).size();
            let (start, bytes) = match tensor == self.words {
                true => (self.words(kernel, later), steps * self.step_bytes()),
                false => {
                    (kernel.pointer(tensor).offset(later / self.group * each, DType::U8), each)
                }
            };
            kernel.builder.repeat(bytes.div_ceil(CACHE_LINE), UNROLLED_LINES, |line| {
                start.offset(line * CACHE_LINE, DType::U8).prefetch();
            });
        }
    }

    /// One vector of a group's scales or zero points, in the type that it is computed in.
    pub fn parameter<'b>(
        &self,
        kernel: &'b Emitter<'b>,
        tensor: TensorId,
        [group, vector]: [Val<'b>; 2],
    ) -> Val<'b> {
        let dtype = kernel.dtype(tensor);
        let (stored, place) =
            (kernel.builder.storage_type(dtype), group * self.columns + vector * self.lanes);
        kernel.pointer(tensor).offset(place, stored).read(stored, self.lanes).decode(dtype)
    }

    fn step_bytes(&self) -> usize {
        self.columns * self.bits / 8
    }
}

impl fmt::Display for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "weights of {} bits in groups of {}", self.bits, self.group)
    }
}
