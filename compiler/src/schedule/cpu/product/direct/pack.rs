//! Copies what a product cannot read in place into a thread's scratch memory.

use kernym_format::DType;

use super::Direct;
use super::factors::{Right, Spans};
use super::widen::{FEW_ROWS, Groups};
use crate::dsl::{Expr, Index, VarSet};
use crate::kir::Val;
use crate::schedule::cpu::block::Block;
use crate::schedule::cpu::interior::Interior;
use crate::schedule::cpu::tile::{Accumulators, Tile};
use crate::schedule::template::{Emitter, Scope};
use crate::size::Size;

/// A row of so few vectors is unrolled, so that its spans share their tests for padding.
const UNROLLED_VECTORS: usize = 32;

/// One block of the right factor.
#[derive(Clone, Copy)]
pub(super) struct RightBlock<'b, 'a> {
    floats: Block<'b>,
    /// If it is quantised, a tile of few rows reads these instead.
    levels: Option<Groups<'b, 'a>>,
}

impl<'b> RightBlock<'b, '_> {
    /// As [`Block::multiply_some`].
    pub fn multiply(
        self,
        sums: &Accumulators<'b>,
        (rows, stride): (impl Fn(Val<'b>) -> (Vec<Val<'b>>, Val<'b>), Size),
        position: Val<'b>,
    ) {
        match self.levels.filter(|_| sums.tile.rows <= FEW_ROWS) {
            Some(levels) => levels.multiply(sums, (|segment| rows(segment).0, stride.get())),
            None => self.floats.multiply_some(sums, (rows, stride), position),
        }
    }
}

impl Direct {
    /// Packs the tiles `first..end` of a slab, and adds up each row if a correction needs that.
    pub(super) fn pack_left<'b>(
        &self,
        scope: &Scope<'b>,
        spans: &Spans,
        first_tile: Val<'b>,
        [first, end]: [Val<'b>; 2],
        [rows, row_sums]: [Val<'b>; 2],
    ) {
        let (builder, tile, shape) = (rows.builder, self.tile, &self.shape);
        let interior = Interior::of(&spans.factor, VarSet::of(&[shape.batch, shape.row]));
        let rest = builder.index(shape.row.extent) - first_tile * tile.rows;
        // The last tile of an open number of rows may read a few more. Stale memory there could hold
        // subnormal numbers, which are slow.
        let rest = if shape.row.extent.is_open() { rest + tile.rows / 2 } else { rest };
        builder.for_range(first * tile.rows, (end * tile.rows).min(rest), |row| {
            let mut scope = scope.with(shape.row, self.existing_row(first_tile * tile.rows + row));
            let places = [
                rows.offset(row * self.packed_pitch(), DType::U32),
                row_sums.offset(row, DType::I32),
            ];
            let Some(Interior { holds, value }) = &interior else {
                return self.pack_row(&scope, spans, &spans.factor, places);
            };
            let is_interior = scope.value(holds);
            builder.when(is_interior, || self.pack_row(&scope, spans, value, places));
            builder.when(!is_interior, || self.pack_row(&scope, spans, &spans.factor, places));
        });
    }

    fn pack_row<'b>(
        &self,
        scope: &Scope<'b>,
        Spans { outer, strip, .. }: &Spans,
        factor: &Expr,
        [row, row_sum]: [Val<'b>; 2],
    ) {
        let (builder, tile, dtype) = (row.builder, self.tile, self.tile.left_type());
        let extents: Vec<_> = outer.iter().map(|digit| digit.extent).collect();
        let digits: Vec<_> = outer.iter().map(|&digit| Index::from(digit)).collect();
        let start = Index::flatten(&digits, &extents) * strip.axis.extent;
        let vectors = (extents.iter().product::<Size>() * strip.steps()).known();
        let unroll = vectors.filter(|&it| it <= UNROLLED_VECTORS && !outer.is_empty()).unwrap_or(2);
        let alignment = dtype.size() * if outer.is_empty() { strip.lanes } else { 1 };
        let whole_steps = self.shape.depth.extent / tile.group();
        builder.repeat(self.steps() - whole_steps, 0, |step| {
            row.offset(step + whole_steps, DType::U32).write(builder.index(0).to(DType::U32));
        });
        let total = builder.variable(Tile { lanes: strip.lanes, ..tile }.zero(builder));
        // A span's last vector writes zeros over the start of the next span, which overwrites them.
        scope.for_each(outer, unroll, &mut |mut scope| {
            let to = row.offset(scope.index(&start), dtype);
            builder.repeat(strip.steps(), unroll, |step| {
                let value = scope.at_vector(*strip, step, strip.steps()).padded(factor);
                to.offset(step * strip.lanes, dtype).store(value.encode(dtype), alignment, None);
                if self.needs_row_sums() {
                    total.set(total.get() + value.to(DType::I32));
                }
            });
        });
        if self.needs_row_sums() {
            row_sum.write(total.get().fold_lanes(|a, b| a + b));
        }
    }

    /// Block `number` of a panel, for `tiles` to pass over. Unless it is of weights, it is packed
    /// into `scratch`.
    pub(super) fn block_of_right<'b>(
        &self,
        kernel: &'b Emitter<'b>,
        scope: &Scope<'b>,
        [batch, panel, number, tiles]: [Val<'b>; 4],
        scratch: Val<'b>,
    ) -> RightBlock<'b, '_> {
        let (tile, first_step) = (self.tile, number * self.block);
        let (segments, segment) = (self.block / self.segment, self.segment);
        let block =
            Block { start: scratch, dtype: tile.lane_type(), segments, segment, prefetch: None };
        let floats = match &self.right {
            Right::Levels(weights) => {
                let panel = batch * tile.panels(self.shape.column) + panel;
                let first = (panel * self.steps() + first_step) / weights.levels.group;
                let groups = Groups { weights, kernel, first, segments, segment };
                let rows = kernel.builder.index(self.shape.row.extent).min(tile.rows);
                kernel.builder.when(rows.gt(FEW_ROWS), || groups.widen(tile, scratch));
                return RightBlock { floats: block, levels: Some(groups) };
            }
            Right::Weights(weights) => {
                let dtype = if tile.dot.is_some() { block.dtype } else { kernel.dtype(*weights) };
                let step =
                    (batch * tile.panels(self.shape.column) + panel) * self.steps() + first_step;
                let start = kernel.pointer(*weights).offset(step * tile.columns(), dtype);
                Block { start, dtype, ..block }.prefetching(tile, tiles, self.slab)
            }
            Right::Transposed(factor) => {
                let (columns, within) = ((tile, self.shape.column), first_step % factor.span);
                let pack = || factor.pack(scope, columns, [panel, first_step], scratch);
                kernel.builder.when(within.eq(0), pack);
                let start = scratch.offset(within * tile.columns(), block.dtype);
                let block = Block { start, ..block };
                factor.source(scope, columns, panel + 1).map_or(block, |next| {
                    let share = next.offset(first_step * tile.columns(), block.dtype);
                    block.prefetching_from(share, tile, tiles, self.slab)
                })
            }
            Right::Packed(factor) => {
                let factor = self.columns().apply(factor);
                kernel.builder.repeat(self.block, 0, |step| {
                    let to = scratch.offset(step * tile.columns(), DType::U32);
                    let along = (self.shape.depth, first_step + step, self.steps());
                    let pack =
                        || tile.pack_step(scope, &factor, along, (self.columns(), panel), to);
                    if !kernel.may_be_zero(self.shape.depth.extent) {
                        return pack();
                    }
                    // Padding repeats the last step's loads, and an empty depth has no last step.
                    let (builder, is_empty) =
                        (kernel.builder, step.like(self.shape.depth.extent).eq(0));
                    builder.when(!is_empty, pack);
                    builder.when(is_empty, || {
                        (0..tile.vectors).for_each(|vector| {
                            to.offset(vector * tile.lanes, DType::U32).write(tile.zero(builder))
                        });
                    });
                });
                block
            }
        };
        RightBlock { floats, levels: None }
    }
}
