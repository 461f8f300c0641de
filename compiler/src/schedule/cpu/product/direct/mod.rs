//! Products and convolutions on the CPU, computed directly with register tiles.
//!
//! ```text
//! for each slab of rows, panel of columns    weights are packed panel by panel
//!   for each block of the depth              which stays in cache while the next is prefetched
//!     for each tile of the slab              a unit of work
//!       for each segment of the block        a convolution's tap: one pointer for each row
//!         for each step of the segment       one number, or a lane's worth of narrow ones
//! ```
//!
//! The left factor is read in place. A row in a convolution's padding points at zeros, so the
//! inner loop has no tests. It is packed first if it has arithmetic or a cast in it, or if its
//! segments would be very short, as those of an image with three channels are. A transposed
//! convolution skips the segments whose taps do not reach a tile's phase.

mod factors;
mod finish;
mod integers;
mod pack;
mod planes;
mod widen;

use std::fmt;

use kernym_format::DType;

use crate::dsl::{Expr, Index, Reduction, TensorId, TensorType, Var};
use crate::error::Result;
use crate::kir::{Dot, Val};
use crate::schedule::cpu::block::largest_divisor;
use crate::schedule::cpu::scratch::{Scratch, odd_lines};
use crate::schedule::cpu::tile::{Accumulators, Tile};
use crate::schedule::structure;
use crate::schedule::structure::space::{Assignment, BATCH, SEGMENT, Strip};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::threads::for_each_group;
use crate::schedule::template::{Emitter, Request, Scope, Template, Tensors, tensors_of};
use crate::size::Size;
use factors::{Left, Right, Spans};
use finish::Staging;
use integers::Shifts;
use pack::RightBlock;
use planes::Planes;
use widen::Widened;

/// With fewer consecutive steps than this, computing each row's address costs more than packing.
const MIN_INNER_DEPTH: usize = 8;

/// The parameters that the cost model or tuning chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Blocking {
    pub tile: Tile,
    /// In tiles.
    pub slab: Size,
    /// The most steps in a block, unless the depth has no such divisor.
    pub longest: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Direct {
    shape: structure::Product,
    result: Assignment,
    /// If the rows were rounded up, the condition for one to exist.
    exists: Option<Expr>,
    left: Left,
    right: Right,
    /// For bytes: their shifts, and the sum of the right factor's column before its shift.
    correction: Option<(Shifts, Expr)>,
    tile: Tile,
    /// In tiles.
    slab: Size,
    /// In steps, as are the two below.
    longest: usize,
    segment: usize,
    block: usize,
}

/// The fastest instruction for this product, if that is not a multiply-add of `f32`. Factors that
/// are floats are rounded to `operand`.
pub(super) fn dot(shape: &structure::Product, operand: DType, request: &Request) -> Option<Dot> {
    let has = |dot: Dot| request.device.has(dot.feature());
    if !shape.is_integer() {
        return (operand == DType::Bf16 && has(Dot::Bf16Pairs)).then_some(Dot::Bf16Pairs);
    }
    let takes_bytes = has(Dot::ByteQuads)
        && shape.has_weights(|expr| request.tensors.is_constant(expr))
        && Shifts::of(shape).is_some();
    Some(if takes_bytes { Dot::ByteQuads } else { Dot::ShortPairs })
}

impl Direct {
    pub(super) fn new(
        (result, exists): (Assignment, Option<Expr>),
        shape: structure::Product,
        (operand, quantised): (DType, Option<&structure::Quantised>),
        Blocking { tile, slab, longest }: Blocking,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let [left_type, right_type, _] = tile.dot.map_or([operand; 3], Dot::types);
        // An open depth is packed, with zeros up to a whole number of blocks.
        let fixed_depth = shape.depth.extent.known();
        let steps = fixed_depth.map_or(longest, |depth| depth.div_ceil(tile.group()));
        let inner_depth = |shape: &structure::Product| shape.inner_depth.example().max(1);
        let cut = |steps: usize| match quantised {
            Some(it) => it.group * largest_divisor(steps / it.group, longest / it.group),
            None => {
                Some(largest_divisor(steps, longest)).filter(|&n| n >= longest / 8).unwrap_or(steps)
            }
        };
        let (segment, for_packing) =
            (cut(inner_depth(&shape).div_ceil(tile.group())), shape.in_memory_order());
        let is_fragmented = inner_depth(&shape) < MIN_INNER_DEPTH
            && inner_depth(&for_packing) >= 2 * inner_depth(&shape);
        let shifts = |shape: &structure::Product| {
            Shifts::of(shape).filter(|_| tile.dot == Some(Dot::ByteQuads))
        };
        let stored = match shape.is_integer() {
            true => shifts(&shape).and_then(|shifts| shifts.stored_left(&shape.left)),
            false => (left_type == tile.left_type()).then(|| (shape.left.clone(), 0)),
        };
        let stored = stored.filter(|_| !is_fragmented && fixed_depth.is_some());
        let planes =
            Planes::new(&shape, tile, segment).filter(|_| stored.is_some() && quantised.is_none());
        let in_place = match (planes, stored) {
            (Some(planes), _) => Some(Left::Planes(planes)),
            (None, Some(factor)) => Left::in_place(&shape, factor, tile, segment, tensors)?,
            (None, None) => None,
        };
        let (shape, segment) =
            if in_place.is_some() { (shape, segment) } else { (for_packing, cut(steps)) };

        let shifts = shifts(&shape);
        let [left, right] = match &shifts {
            Some(shifts) => [&shape.left + &shifts.left, &shape.right + &shifts.right],
            None => [shape.left.clone(), shape.right.clone()],
        };
        // Packing for a dot product already rounds.
        let left = if tile.dot.is_some() { left } else { left.cast(left_type) };
        let packed = || Left::Packed(Spans::new(&shape, &left, tile.lanes));
        let left = in_place.unwrap_or_else(packed);
        let block = segment * largest_divisor(steps / segment, longest / segment);

        let right = match quantised {
            Some(quantised) => Right::Levels(Widened::new(&shape, quantised, tile, tensors)?),
            None => Right::new(&shape, &right, (tile, right_type), block, tensors)?,
        };
        let correction =
            shifts.map(|shifts| column_sums(&shape, tensors).map(|sums| (shifts, sums)));
        let correction = correction.transpose()?;
        Ok(Self {
            shape,
            result,
            exists,
            left,
            right,
            correction,
            tile,
            slab,
            longest,
            segment,
            block,
        })
    }

    fn steps(&self) -> Size {
        let steps = self.shape.depth.extent.div_ceil(self.tile.group());
        steps.div_ceil(self.block).max(1) * self.block
    }

    /// The last tile of an open number of rows is filled up with the last row again.
    fn existing_row<'b>(&self, row: Val<'b>) -> Val<'b> {
        let rows = self.shape.row.extent;
        if rows.is_open() { row.min(rows - 1) } else { row }
    }

    /// Whether it skips the segments that are padding for a whole tile. Ordinary padding is still
    /// multiplied, so that an infinite weight gives NaN there.
    fn has_phases(&self) -> bool {
        let mut guards = self.shape.left.loads().flat_map(|load| &load.guards);
        self.exists.is_some() || guards.any(|guard| guard.index.free().has(BATCH))
    }

    fn needs_row_sums(&self) -> bool {
        self.correction.as_ref().is_some_and(|(shifts, _)| shifts.needs_row_sums())
    }

    fn columns(&self) -> Strip {
        Strip::new(self.shape.column, self.tile.lanes)
    }

    /// The distance between packed rows, in lanes.
    fn packed_pitch(&self) -> Size {
        let spill = match &self.left {
            Left::Packed(spans) if !spans.outer.is_empty() => spans.strip.lanes,
            _ => 0,
        };
        odd_lines(self.steps() + spill)
    }
}

fn column_sums(shape: &structure::Product, tensors: &mut Tensors) -> Result<Expr> {
    let axes = [shape.batch, shape.column];
    let ty = TensorType::new(DType::I32, &axes.map(|axis| axis.extent));
    let offset = Index::flatten(&axes.map(Index::from), &ty.shape);
    let sums = tensors.add_weight(ty, |i| {
        let term = shape.right.substitute(&[(axes[0], i[0].clone()), (axes[1], i[1].clone())]);
        Expr::reduce(Reduction::Sum, vec![shape.depth], term)
    })?;
    Ok(Expr::load(sums, DType::I32, vec![offset], Vec::new()))
}

impl Template for Direct {
    fn reads(&self) -> Vec<TensorId> {
        let correction = self.correction.iter().flat_map(|(s, sums)| [&s.left, &s.right, sums]);
        let after = tensors_of(correction.chain([&self.result.value]));
        [self.left.reads(), self.right.reads(), after].concat()
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, tile, shape) = (kernel.builder, self.tile, &self.shape);
        let (all_tiles, panels) = (shape.row.extent.div_ceil(tile.rows), tile.panels(shape.column));
        let (slabs, blocks) = (all_tiles.div_ceil(self.slab), self.steps() / self.block);
        let saved_size = if blocks != 1 { tile.size() } else { 0 };
        // The size of the packed left factor, and the distance between its tiles.
        let (packed_lanes, tile_pitch) = match self.left {
            Left::InPlace { .. } => (Size::ZERO, Size::ZERO),
            Left::Packed(_) => {
                (self.packed_pitch() * tile.rows * self.slab, self.packed_pitch() * tile.rows)
            }
            Left::Planes(_) => (self.steps() * self.plane_pitch(), tile.rows.into()),
        };
        let packed_steps = match &self.right {
            Right::Weights(_) => 0,
            Right::Packed(_) | Right::Levels(_) => self.block,
            Right::Transposed(factor) => factor.span,
        };
        let mut scratch = Scratch::new(builder);
        let partial_sums = scratch.lanes((self.slab * saved_size).max(tile.size()));
        let packed_rows = scratch.lanes(packed_lanes);
        let row_sums = scratch.lanes(self.slab * tile.rows);
        let packed_block = scratch.lanes(packed_steps * tile.columns());
        let staging = Staging::new(self, &mut scratch);
        let result = self.result.map(|expr| self.columns().apply(expr));

        for_each_group(builder, self.slab, |group, first, end| {
            // The phases of a staged result share its cache lines, so one thread takes them in turn.
            let (part, panel, batches) = (group / panels, group % panels, shape.batch.extent);
            let (batch, slab) = match staging {
                Some(_) => (part % batches, part / batches),
                None => (part / slabs, part % slabs),
            };
            let first_tile = slab * self.slab;
            let tiles = (builder.index(all_tiles) - first_tile).min(self.slab);
            let end = end.min(tiles);
            let scope = kernel.scope().with(shape.batch, batch);
            if !matches!(self.left, Left::InPlace { .. }) {
                let pack = |range| match &self.left {
                    Left::Packed(spans) => {
                        self.pack_left(&scope, spans, first_tile, range, [packed_rows, row_sums])
                    }
                    Left::Planes(planes) => {
                        self.pack_planes(&scope, planes, first_tile, range, packed_rows)
                    }
                    Left::InPlace { .. } => {}
                };
                match panels.known() {
                    Some(1) => pack([first, end]),
                    _ => scratch.once(part, || pack([builder.index(0), tiles])),
                }
            }
            let staged = staging.as_ref().map(Staging::begin);
            builder.repeat(blocks, 0, |number| {
                let block = self.block_of_right(
                    kernel,
                    &scope,
                    [batch, panel, number, end - first],
                    packed_block,
                );
                builder.for_range(first, end, |position| {
                    let saved = partial_sums.offset(position * saved_size, DType::U32);
                    let first_row = (first_tile + position) * tile.rows;
                    let packed = packed_rows.offset(position * tile_pitch, DType::U32);
                    tile.fitted(shape.row.extent, first_tile + position, |tile| {
                        let scopes = (0..tile.rows)
                            .map(|row| scope.with(shape.row, self.existing_row(first_row + row)));
                        let rows = TileRows {
                            scopes: scopes.collect(),
                            packed,
                            first_segment: number * (self.block / self.segment),
                        };
                        builder.when(number.eq(blocks - 1), || {
                            for row in &rows.scopes {
                                tile.prefetch_epilogue(row, &result, (self.columns(), panel));
                            }
                        });
                        let sums = Accumulators::zero(builder, tile);
                        self.multiply(kernel, &sums, rows, block, position - first);
                        builder.when(number.gt(0), || sums.add_stored(saved));
                        sums.store(saved, tile.columns());
                    });
                    builder.when(number.eq(blocks - 1), || {
                        let row_sums = row_sums.offset(position * tile.rows, DType::I32);
                        self.finish(
                            &scope,
                            [first_tile + position, panel],
                            [saved, row_sums],
                            staged,
                        );
                    });
                });
            });
            staged.into_iter().for_each(|staged| staged.store(self, kernel, panel));
        });
        scratch.launch(shape.batch.extent * slabs * panels * self.slab)
    }
}

/// The part of a tile's rows that one block multiplies.
struct TileRows<'b> {
    scopes: Vec<Scope<'b>>,
    packed: Val<'b>,
    first_segment: Val<'b>,
}

impl Direct {
    fn multiply<'b>(
        &self,
        kernel: &Emitter<'b>,
        sums: &Accumulators<'b>,
        mut rows: TileRows<'b>,
        block: RightBlock<'b, '_>,
        position: Val<'b>,
    ) {
        let (builder, segments) = (kernel.builder, Var::new(SEGMENT, self.steps() / self.segment));
        if let Left::Planes(planes) = &self.left {
            let starts = |segment| {
                let number = rows.first_segment + segment;
                let first =
                    rows.packed.offset(number * self.segment * self.plane_pitch(), DType::F32);
                let inside =
                    rows.scopes.iter().map(|it| it.with(segments, number).value(&planes.is_inside));
                let is_needed =
                    inside.fold(builder.boolean(!self.has_phases()), |any, row| any | row);
                ((0..sums.tile.rows).map(|row| first.offset(row, DType::F32)).collect(), is_needed)
            };
            return block.multiply(sums, (starts, self.plane_pitch() * size_of::<f32>()), position);
        }
        let Left::InPlace { load, stride, zeros } = &self.left else {
            let starts = |segment| {
                let step = (rows.first_segment + segment) * self.segment;
                let start = |row| rows.packed.offset(step + self.packed_pitch() * row, DType::U32);
                ((0..sums.tile.rows).map(start).collect(), kernel.builder.boolean(true))
            };
            return block.multiply(sums, (starts, size_of::<u32>().into()), position);
        };
        let mut is_interior = builder.boolean(false);
        let interior = self.left.interior(&self.shape, self.segment).inspect(|interior| {
            let each = rows.scopes.iter_mut().map(|scope| scope.value(&interior.holds));
            is_interior = each.fold(builder.boolean(true), |all, row| all & row);
        });
        let multiply = |load: &Expr| {
            let load = load.as_load().expect("only a load is read in place");
            let starts = |segment| {
                let mut is_needed = builder.boolean(false);
                let start = |scope: &Scope<'b>| {
                    let (pointer, inside) =
                        scope.with(segments, rows.first_segment + segment).address(load);
                    is_needed = is_needed | inside;
                    zeros.map_or(pointer, |zeros| inside.select(pointer, kernel.pointer(zeros)))
                };
                let starts = rows.scopes.iter().map(start).collect();
                (starts, if self.has_phases() { is_needed } else { builder.boolean(true) })
            };
            block.multiply(sums, (starts, Size::of(*stride)), position);
        };
        let Some(interior) = interior else { return multiply(load) };
        builder.when(is_interior, || multiply(&interior.value));
        builder.when(!is_interior, || multiply(load));
    }
}

impl fmt::Display for Blocking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (slab, block) =
            (self.slab.example() * self.tile.rows, self.longest * self.tile.group());
        write!(f, "{}, slabs of {slab}, blocks of up to {block}", self.tile)
    }
}

impl fmt::Display for Direct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile, slab, longest, .. } = *self;
        write!(f, "{}, {}", self.shape, Blocking { tile, slab, longest })?;
        if let Right::Levels(it) = &self.right { write!(f, ", {}", it.levels) } else { Ok(()) }
    }
}
