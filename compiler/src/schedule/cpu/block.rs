//! The innermost loop of a product: a tile's pass over one block of the right factor.

use kernym_format::DType;

use super::scratch::CACHE_LINE;
use super::tile::{Accumulators, Tile};
use crate::kir::Val;
use crate::size::Size;

const MAX_UNROLL: usize = 4;
/// If the number of tiles is open, this many are enough to prefetch a whole block.
const FEWEST_PREFETCHING_TILES: usize = 2;

/// `[step][columns of a tile]`, in segments of equal length.
#[derive(Clone, Copy)]
pub(super) struct Block<'b> {
    pub start: Val<'b>,
    /// The type that a lane is stored as.
    pub dtype: DType,
    pub segments: usize,
    pub segment: usize,
    pub prefetch: Option<Prefetch<'b>>,
}

/// While the tiles of a slab pass over one block of weights, each prefetches a part of the next
/// block. That spreads the memory traffic evenly over the arithmetic.
#[derive(Clone, Copy)]
pub(super) struct Prefetch<'b> {
    next: Val<'b>,
    /// How many cache lines a tile prefetches in each round of its loop, and how many bytes it then advances.
    lines: usize,
    spacing: Val<'b>,
}

impl<'b> Block<'b> {
    /// A block of one segment.
    pub fn new(start: Val<'b>, dtype: DType, steps: usize) -> Self {
        Self { start, dtype, segments: 1, segment: steps, prefetch: None }
    }

    /// Adds prefetching, for weights that this many `tiles` pass over. There are never more than `most`.
    pub fn prefetching(self, tile: Tile, tiles: Val<'b>, most: Size) -> Self {
        let next = self.start.offset(self.segments * self.segment * tile.columns(), self.dtype);
        self.prefetching_from(next, tile, tiles, most)
    }

    /// The same, if the `next` block does not follow this one in memory.
    pub fn prefetching_from(self, next: Val<'b>, tile: Tile, tiles: Val<'b>, most: Size) -> Self {
        let (round_bytes, most) =
            (self.round(tile).1, most.known().unwrap_or(FEWEST_PREFETCHING_TILES));
        let (lines, tiles) = (round_bytes.div_ceil(CACHE_LINE * most), tiles.max(1));
        let spacing = ((tiles + (round_bytes - 1)) / tiles).min(lines * CACHE_LINE);
        Self { prefetch: Some(Prefetch { next, lines, spacing }), ..self }
    }

    /// How many steps are unrolled in one round of the loop, and how many bytes of the block they read.
    fn round(self, tile: Tile) -> (usize, usize) {
        // LLVM would reorder an unrolled sum of integers, and run out of registers.
        let most = if tile.sum_type() == DType::F32 { MAX_UNROLL } else { 1 };
        let steps = largest_divisor(self.segment, most);
        (steps, steps * tile.columns() * self.dtype.size())
    }

    /// Adds the block's products to the `sums` of the tile at `position` in its slab. `rows` gives
    /// where a segment starts in each row of the left factor, whose steps are `stride` bytes apart.
    pub fn multiply(
        self,
        sums: &Accumulators<'b>,
        (rows, stride): (impl Fn(Val<'b>) -> Vec<Val<'b>>, usize),
        position: Val<'b>,
    ) {
        let rows = |segment| (rows(segment), position.builder.boolean(true));
        self.multiply_some(sums, (rows, stride.into()), position);
    }

    /// The same, and `rows` also says whether the segment is needed.
    pub fn multiply_some(
        self,
        sums: &Accumulators<'b>,
        (rows, stride): (impl Fn(Val<'b>) -> (Vec<Val<'b>>, Val<'b>), Size),
        position: Val<'b>,
    ) {
        let (builder, tile) = (position.builder, sums.tile);
        let (unroll, round_bytes) = self.round(tile);
        let (rounds, stored) = (self.segment / unroll, builder.storage_type(self.dtype));
        let nothing = Prefetch { next: self.start, lines: 0, spacing: builder.index(0) };
        let Prefetch { next, lines, spacing } = self.prefetch.unwrap_or(nothing);
        let share = next.offset(position * spacing * (self.segments * rounds), DType::U8);

        // A tile of few rows has too few accumulators to hide the latency of a multiply-add, so the
        // steps of a round go to separate sets.
        let sets = (builder.device.costs.cpu().fma_latency as usize / (tile.rows * tile.vectors))
            .clamp(1, unroll);
        let others: Vec<_> = (1..sets).map(|_| Accumulators::zero(builder, tile)).collect();

        builder.repeat(self.segments, 0, |segment| {
            let (rows, is_needed) = rows(segment);
            let round = |round: Val<'b>| {
                let in_block = segment * rounds + round;
                for line in 0..lines {
                    share.offset(in_block * spacing + line * CACHE_LINE, DType::U8).prefetch();
                }
                let weights = self.start.offset(in_block * round_bytes, DType::U8);
                for step in 0..unroll {
                    let left = |row: usize| {
                        tile.read_left(
                            rows[row].offset((round * unroll + step) * stride, DType::U8),
                        )
                    };
                    let right = |vector| {
                        let place = step * tile.columns() + vector * tile.lanes;
                        weights.offset(place, stored).read(stored, tile.lanes).decode(self.dtype)
                    };
                    others.get(step % sets).unwrap_or(sums).add_products(left, right);
                }
            };
            builder.when(is_needed, || builder.repeat(rounds, 0, round));
        });
        others.iter().for_each(|other| sums.add(other));
    }
}

pub(super) fn largest_divisor(number: usize, at_most: usize) -> usize {
    (1..=at_most.clamp(1, number)).rfind(|divisor| number.is_multiple_of(*divisor)).unwrap_or(1)
}
