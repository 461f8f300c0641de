//! Products and convolutions on the CPU.
//!
//! ```text
//! for each slab of rows, panel of columns    weights are packed panel by panel
//!   for each block of the depth              which stays in L2 while the next is prefetched
//!     for each tile of the slab              a unit of work
//!       for each segment of the block        a convolution's tap: one pointer for each row
//!         for each step of the segment
//! ```
//!
//! The left factor is read where it lies. A row in a convolution's padding points at zeros, so the
//! inner loop tests nothing. Only a factor with arithmetic or a cast in it is packed first.

use std::fmt;

use kernym_runtime::DType;
use kernym_runtime::manifest::Launch;

use super::tile::{Sums, Tile};
use super::{CACHE_LINE, Scratch, for_each_group};
use crate::dsl::{Expr, Index, Load, TensorId, TensorType, Var};
use crate::error::Result;
use crate::kir::{Type, Val};
use crate::schedule::emit::{Emitter, Scope};
use crate::schedule::space::{Assignment, LANE, SEGMENT, Strip};
use crate::schedule::structure;
use crate::schedule::task::Tensors;
use crate::schedule::template::{Emit, tensors_of};
use crate::target::Isa;

/// Two blocks of weights, and a slab's rows beside them, fit an L2 cache of 1 MB.
const BLOCK_BYTES: usize = 144 << 10;
const SLAB_ROWS: usize = 256;
/// Weights this small stay in L2 whole, so slabs can be short and their rows stay close at hand.
const RESIDENT_BYTES: usize = 384 << 10;
const SHORT_SLAB_ROWS: usize = 64;
const MAX_UNROLL: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(in crate::schedule) struct Product {
    shape: structure::Product,
    result: Assignment,
    left: Left,
    right: Right,
    tile: Tile,
    /// In tiles.
    slab: usize,
    /// In steps of the depth, as is `block`.
    segment: usize,
    block: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Left {
    /// The load of a segment, whose steps are its lanes; and zeros for rows in the padding.
    InPlace {
        load: Load,
        stride: i64,
        zeros: Option<TensorId>,
    },
    Packed(Expr),
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Right {
    /// `[batch][panel][depth][columns of a tile]`
    Weights(TensorId),
    Packed(Expr),
}

fn largest_divisor(number: usize, at_most: usize) -> usize {
    (1..=at_most.clamp(1, number)).rfind(|divisor| number.is_multiple_of(*divisor)).unwrap_or(1)
}

impl Product {
    pub fn new(
        result: Assignment,
        shape: structure::Product,
        isa: Isa,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let structure::Product { row, column, depth, run, .. } = shape;
        let operand = tensors.operand_type(&[&shape.left, &shape.right]);
        let tile = Tile::choose(row.extent, column.extent, isa);

        let longest = BLOCK_BYTES / (tile.columns() * size_of::<f32>());
        let segment = Some(largest_divisor(run, longest))
            .filter(|&length| length >= longest / 8)
            .unwrap_or(run);
        let block = segment * largest_divisor(depth.extent / segment, longest / segment);
        let is_resident = depth.extent * column.extent * operand.size() <= RESIDENT_BYTES;
        let slabs = row.extent.div_ceil(if is_resident { SHORT_SLAB_ROWS } else { SLAB_ROWS });
        let slab = row.extent.div_ceil(tile.rows).div_ceil(slabs);

        let left = Left::new(&shape, segment, operand, tensors)?;
        let right = Right::new(&shape, tile, operand, tensors)?;
        Ok(Self { shape, result, left, right, tile, slab, segment, block })
    }

    fn tiles(&self) -> usize {
        self.shape.row.extent.div_ceil(self.tile.rows)
    }

    fn panels(&self) -> usize {
        self.shape.column.extent.div_ceil(self.tile.columns())
    }

    fn columns(&self) -> Strip {
        Strip::new(self.shape.column, self.tile.lanes)
    }

    /// The distance between packed rows: an odd number of cache lines, so they share no set.
    fn packed_pitch(&self) -> usize {
        let line = CACHE_LINE / size_of::<f32>();
        (self.shape.depth.extent.div_ceil(line) | 1) * line
    }
}

impl Left {
    fn new(
        shape: &structure::Product,
        segment: usize,
        operand: DType,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let number = Index::from(Var::new(SEGMENT, shape.depth.extent / segment));
        let segmented = shape
            .left
            .substitute(&[(shape.depth, number * segment as i64 + Var::new(LANE, segment))]);
        let in_place = segmented.as_load().filter(|load| {
            let padding_cuts_segments =
                load.guards.iter().any(|guard| guard.index.free().has(LANE));
            tensors.get(load.tensor).dtype == DType::F32
                && operand == DType::F32
                && !padding_cuts_segments
        });
        let Some((load, stride @ 0..)) =
            in_place.and_then(|load| Some((load, load.index[0].stride(LANE)?)))
        else {
            return Ok(Self::Packed(shape.left.cast(operand)));
        };
        let span = TensorType::new(DType::F32, &[(segment - 1) * stride as usize + 1]);
        let zeros = (!load.guards.is_empty())
            .then(|| tensors.add_weight(span, |_| Expr::constant(0.0, DType::F32)));
        Ok(Self::InPlace { load: load.clone(), stride, zeros: zeros.transpose()? })
    }
}

impl Right {
    fn new(
        shape: &structure::Product,
        tile: Tile,
        operand: DType,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let structure::Product { batch, column, depth, .. } = *shape;
        if !tensors.is_constant(&shape.right) {
            return Ok(Self::Packed(shape.right.cast(operand)));
        }
        let packed =
            [batch.extent, column.extent.div_ceil(tile.columns()), depth.extent, tile.columns()];
        let weights = tensors.add_weight(TensorType::new(operand, &packed), |i| {
            // The last panel is filled up with the first columns again; nothing keeps their sums.
            let wrapped = (&i[1] * tile.columns() as i64 + &i[3]) % column.extent as i64;
            shape.right.substitute(&[
                (batch, i[0].clone()),
                (column, wrapped),
                (depth, i[2].clone()),
            ])
        });
        weights.map(Self::Weights)
    }
}

/// One block of one panel of the right factor.
#[derive(Clone, Copy)]
struct Block<'b> {
    number: Val<'b>,
    start: Val<'b>,
    dtype: DType,
}

impl Emit for Product {
    fn reads(&self) -> Vec<TensorId> {
        let left = match &self.left {
            Left::InPlace { zeros, .. } => {
                [tensors_of([&self.shape.left]), Vec::from_iter(*zeros)].concat()
            }
            Left::Packed(factor) => tensors_of([factor]),
        };
        let right = match &self.right {
            Right::Weights(weights) => vec![*weights],
            Right::Packed(factor) => tensors_of([factor]),
        };
        [left, right, tensors_of([&self.result.value])].concat()
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, tile, shape) = (kernel.builder, self.tile, &self.shape);
        let (slabs, panels, blocks) =
            (self.tiles().div_ceil(self.slab), self.panels(), shape.depth.extent / self.block);
        let tile_size = tile.rows * tile.columns();
        let mut scratch = Scratch::new(builder);
        let partial_sums =
            scratch.floats(if blocks > 1 { self.slab * tile_size } else { tile_size });
        let packs = [matches!(self.left, Left::Packed(_)), matches!(self.right, Right::Packed(_))]
            .map(usize::from);
        let packed_rows = scratch.floats(packs[0] * self.slab * tile.rows * self.packed_pitch());
        let packed_block = scratch.floats(packs[1] * self.block * tile.columns());
        let packed_slab = builder.variable(builder.index(usize::MAX));
        let result = self.result.map(|expr| self.columns().apply(expr));

        for_each_group(builder, self.slab, |group, first, end| {
            let (batch, panel) = (group / (slabs * panels), group % panels);
            let first_tile = group / panels % slabs * self.slab;
            let tiles = (builder.index(self.tiles()) - first_tile).min(self.slab);
            let end = end.min(tiles);
            let scope = kernel.scope().with(shape.batch, batch);
            builder.when(!packed_slab.get().eq(group / panels), || {
                packed_slab.set(group / panels);
                let range = if panels == 1 { [first, end] } else { [builder.index(0), tiles] };
                self.pack_left(&scope, first_tile, range, packed_rows);
            });
            builder.repeat(blocks, 0, |number| {
                let block = self.block_of_right(
                    kernel,
                    &scope,
                    batch * panels + panel,
                    number,
                    packed_block,
                );
                builder.for_range(first, end, |position| {
                    let sums = Sums::zero(builder, tile);
                    let saved = partial_sums
                        .offset(position * if blocks > 1 { tile_size } else { 0 }, DType::F32);
                    builder.when(number.gt(0), || sums.load(saved));
                    let rows = packed_rows
                        .offset(position * (tile.rows * self.packed_pitch()), DType::F32);
                    let row_starts = |segment| {
                        self.row_starts(kernel, &scope, first_tile + position, segment, rows)
                    };
                    self.multiply(&sums, block, row_starts, position - first, end - first);
                    sums.store(saved, tile.columns());
                    builder.when(number.eq(blocks - 1), || {
                        let (rows, columns) =
                            ((shape.row, first_tile + position), (self.columns(), panel));
                        tile.finish(&scope, &result, rows, columns, |row, vector| {
                            tile.read(saved, row, vector)
                        });
                    });
                });
            });
        });
        scratch.launch(shape.batch.extent * slabs * panels * self.slab)
    }
}

impl Product {
    fn pack_left<'b>(
        &self,
        scope: &Scope<'b>,
        first_tile: Val<'b>,
        [first, end]: [Val<'b>; 2],
        to: Val<'b>,
    ) {
        let Left::Packed(factor) = &self.left else { return };
        let strip = Strip::new(self.shape.depth, self.tile.lanes);
        to.builder.for_range(first * self.tile.rows, end * self.tile.rows, |row| {
            let scope = self.tile.row(scope, self.shape.row, first_tile, row);
            Tile::pack_row(
                &scope,
                &strip.apply(factor),
                strip,
                to.offset(row * self.packed_pitch(), DType::F32),
            );
        });
    }

    /// `panel` counts on across batches.
    fn block_of_right<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        panel: Val<'b>,
        number: Val<'b>,
        scratch: Val<'b>,
    ) -> Block<'b> {
        let (depth, width) = (self.shape.depth, self.tile.columns());
        match &self.right {
            Right::Weights(weights) => {
                let (dtype, step) =
                    (kernel.dtype(*weights), panel * depth.extent + number * self.block);
                Block { number, start: kernel.pointer(*weights).offset(step * width, dtype), dtype }
            }
            Right::Packed(factor) => {
                let factor = self.columns().apply(factor);
                kernel.builder.repeat(self.block, 0, |step| {
                    let (scope, to) = (
                        scope.with(depth, number * self.block + step),
                        scratch.offset(step * width, DType::F32),
                    );
                    self.tile.pack_panel_row(
                        &scope,
                        &factor,
                        self.columns(),
                        panel % self.panels(),
                        to,
                    );
                });
                Block { number, start: scratch, dtype: DType::F32 }
            }
        }
    }

    /// Where `segment` starts in each row of tile `number`.
    fn row_starts<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        number: Val<'b>,
        segment: Val<'b>,
        packed: Val<'b>,
    ) -> Vec<Val<'b>> {
        let start = |row: usize| match &self.left {
            Left::Packed(_) => {
                packed.offset(segment * self.segment + row * self.packed_pitch(), DType::F32)
            }
            Left::InPlace { load, zeros, .. } => {
                let scope = self.tile.row(scope, self.shape.row, number, kernel.builder.index(row));
                let segments = Var::new(SEGMENT, self.shape.depth.extent / self.segment);
                let (pointer, inside) = scope.with(segments, segment).address(load);
                zeros.map_or(pointer, |zeros| inside.select(pointer, kernel.pointer(zeros)))
            }
        };
        (0..self.tile.rows).map(start).collect()
    }

    /// Adds one block's products to the sums of the tile that is `turn` of `turns` on this block.
    fn multiply<'b>(
        &self,
        sums: &Sums<'b>,
        block: Block<'b>,
        row_starts: impl Fn(Val<'b>) -> Vec<Val<'b>>,
        turn: Val<'b>,
        turns: Val<'b>,
    ) {
        let (builder, tile) = (turn.builder, self.tile);
        let (segments, unroll) =
            (self.block / self.segment, largest_divisor(self.segment, MAX_UNROLL));
        let stride = if let Left::InPlace { stride, .. } = self.left { stride as usize } else { 1 };
        let stored = Type::data(builder.dialect.storage_type(block.dtype), tile.lanes);

        // Weights come from memory once. The tiles take turns to fetch the next block, evenly.
        let round_bytes = unroll * tile.columns() * block.dtype.size();
        let prefetches = match self.right {
            Right::Weights(_) => round_bytes.div_ceil(CACHE_LINE * self.slab),
            Right::Packed(_) => 0,
        };
        let spacing =
            ((builder.index(round_bytes) + turns - 1) / turns).min(prefetches * CACHE_LINE);
        let next = block.start.offset(self.block * tile.columns(), block.dtype);
        let share = next.offset(turn * spacing * (self.block / unroll), DType::U8);

        builder.repeat(segments, 0, |segment| {
            let rows = row_starts(block.number * segments + segment);
            builder.repeat(self.segment / unroll, 0, |round| {
                let in_block = segment * (self.segment / unroll) + round;
                (0..prefetches).for_each(|line| {
                    share.offset(in_block * spacing + line * CACHE_LINE, DType::U8).prefetch()
                });
                let weights = block.start.offset(in_block * (unroll * tile.columns()), block.dtype);
                for step in 0..unroll {
                    let left = |row: usize| {
                        rows[row]
                            .offset((round * unroll + step) * stride, DType::F32)
                            .read(DType::F32, 1)
                    };
                    let right = |vector| {
                        let place = weights
                            .offset(step * tile.columns() + vector * tile.lanes, block.dtype);
                        place.read(stored.dtype(), tile.lanes).decode(block.dtype)
                    };
                    sums.add_products(left, right);
                }
            });
        });
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rows, columns) = (self.tile.rows, self.tile.columns());
        write!(f, "{}, tiles of {rows} x {columns}, blocks of {}", self.shape, self.block)
    }
}
