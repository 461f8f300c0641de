//! Copies what a product cannot read where it lies into a thread's scratch memory.

use kernym_runtime::DType;

use super::Product;
use super::factors::Right;
use crate::dsl::Expr;
use crate::kir::Val;
use crate::schedule::cpu::block::Block;
use crate::schedule::emit::{Emitter, Scope};
use crate::schedule::space::Strip;

impl Product {
    /// Packs the tiles `first..end` of a slab, and adds up each row if a correction needs that.
    pub(super) fn pack_left<'b>(
        &self,
        scope: &Scope<'b>,
        factor: &Expr,
        first_tile: Val<'b>,
        [first, end]: [Val<'b>; 2],
        [rows, row_sums]: [Val<'b>; 2],
    ) {
        let (builder, tile) = (rows.builder, self.tile);
        let strip = Strip::new(self.shape.depth, tile.lanes);
        let (factor, dtype) = (strip.apply(factor), tile.left_type());
        let rest = builder.index(self.shape.row.extent) - first_tile * tile.rows;
        builder.for_range(first * tile.rows, (end * tile.rows).min(rest), |row| {
            let scope = scope.with(self.shape.row, first_tile * tile.rows + row);
            let to = rows.offset(row * self.packed_pitch(), DType::U32);
            let total = builder.variable(tile.zero(builder));
            builder.repeat(strip.steps(), 2, |step| {
                let value = scope.at_vector(strip, step, strip.steps()).padded(&factor);
                to.offset(step * strip.lanes, dtype).write(value.encode(dtype));
                if self.correction.is_some() {
                    total.set(total.get() + value.to(DType::I32));
                }
            });
            if self.correction.is_some() {
                row_sums.offset(row, DType::I32).write(total.get().fold_lanes(|a, b| a + b));
            }
        });
    }

    /// Block `number` of a panel, for `tiles` to pass over. Unless it is of weights, it is packed
    /// into `scratch`.
    pub(super) fn block_of_right<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        [batch, panel, number, tiles]: [Val<'b>; 4],
        scratch: Val<'b>,
    ) -> Block<'b> {
        let (tile, first_step) = (self.tile, number * self.block);
        let (segments, segment) = (self.block / self.segment, self.segment);
        let block =
            Block { start: scratch, dtype: tile.lane_type(), segments, segment, prefetch: None };
        match &self.right {
            Right::Weights(weights) => {
                let dtype = if tile.dot.is_some() { block.dtype } else { kernel.dtype(*weights) };
                let step =
                    (batch * tile.panels(self.shape.column) + panel) * self.steps() + first_step;
                let start = kernel.pointer(*weights).offset(step * tile.columns(), dtype);
                Block { start, dtype, ..block }.prefetching(tile, tiles, self.slab)
            }
            Right::Packed(factor) => {
                let factor = self.columns().apply(factor);
                kernel.builder.repeat(self.block, 0, |step| {
                    let to = scratch.offset(step * tile.columns(), DType::U32);
                    let along = (self.shape.depth, first_step + step);
                    tile.pack_step(scope, &factor, along, (self.columns(), panel), to);
                });
                block
            }
        }
    }
}
