//! Attention on the CPU.
//!
//! A head's keys and values are packed once. Then a tile of queries at a time gets its scores,
//! their softmax and its mixture of values, while the scores are in the L1 cache.

use std::fmt;

use kernym_runtime::DType::F32;
use kernym_runtime::manifest::Launch;

use super::tile::{Sums, Tile};
use super::{Scratch, for_each_group};
use crate::dsl::{Expr, TensorId, Var};
use crate::kir::{Val, math};
use crate::schedule::emit::{Emitter, Scope};
use crate::schedule::space::{Assignment, Strip};
use crate::schedule::structure;
use crate::schedule::template::{Emit, tensors_of};
use crate::target::Isa;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(in crate::schedule) struct Attention {
    shape: structure::Attention,
    result: Assignment,
    tile: Tile,
}

impl Attention {
    pub fn new(result: Assignment, shape: structure::Attention, isa: Isa) -> Self {
        // Both products use one tile, two vectors wide, which suits heads of 32 and up.
        let tile = Tile::choose(shape.row.extent, 2 * isa.lanes(), isa);
        Self { shape, result, tile }
    }

    fn strip(&self, axis: Var) -> Strip {
        Strip::new(axis, self.tile.lanes)
    }

    fn panels(&self, axis: Var) -> usize {
        axis.extent.div_ceil(self.tile.columns())
    }

    /// Packs `factor` as `[panel of across][along][columns of a tile]`.
    fn pack<'b>(
        &self,
        scope: &Scope<'b>,
        factor: &Expr,
        along: Var,
        across: Var,
        scratch: &mut Scratch<'b>,
    ) -> Val<'b> {
        let (strip, width) = (self.strip(across), self.tile.columns());
        let (factor, packed) =
            (strip.apply(factor), scratch.floats(self.panels(across) * along.extent * width));
        packed.builder.repeat(self.panels(across), 0, |panel| {
            packed.builder.repeat(along.extent, 0, |step| {
                let to = packed.offset((panel * along.extent + step) * width, F32);
                self.tile.pack_panel_row(&scope.with(along, step), &factor, strip, panel, to);
            });
        });
        packed
    }

    /// A tile of rows, `pitch` apart, times one panel that was packed along `depth`.
    fn multiply<'b>(
        &self,
        (rows, pitch): (Val<'b>, usize),
        packed: Val<'b>,
        panel: Val<'b>,
        depth: Var,
    ) -> Sums<'b> {
        let sums = Sums::zero(rows.builder, self.tile);
        let panel = packed.offset(panel * (depth.extent * self.tile.columns()), F32);
        rows.builder.repeat(depth.extent, 0, |step| {
            let left = |row: usize| rows.offset(step + row * pitch, F32).read(F32, 1);
            sums.add_products(left, |vector| self.tile.read(panel, step, vector));
        });
        sums
    }

    /// Turns a row of products into the exponentials of its scores, and gives their sum.
    fn exponentiate<'b>(&self, scope: &Scope<'b>, row: Val<'b>) -> Val<'b> {
        let (builder, strip) = (row.builder, self.strip(self.shape.key));
        let (score, lanes) = (strip.apply(&self.shape.score), strip.lanes);
        let place = |step: Val<'b>| row.offset(step * lanes, F32);
        // A NaN may be passed over here: it reaches the sum through its own exponential.
        let greater = |a: Val<'b>, b: Val<'b>| a.gt(b).select(a, b);
        let lowest = builder.float(f64::NEG_INFINITY, lanes);
        let (max, sum) = (builder.variable(lowest), builder.variable(builder.float(0.0, lanes)));
        builder.repeat(strip.steps(), 0, |step| {
            let scope = scope.at_vector(strip, step, strip.steps());
            let score = scope.or_else(scope.filled(&score, place(step).read(F32, lanes)), lowest);
            place(step).write(score);
            max.set(greater(score, max.get()));
        });
        let max = max.get().fold_lanes(greater);
        builder.repeat(strip.steps(), 0, |step| {
            let exponential = math::exp(place(step).read(F32, lanes) - max);
            place(step).write(exponential);
            sum.set(sum.get() + exponential);
        });
        sum.get().fold_lanes(|a, b| a + b)
    }
}

impl Emit for Attention {
    fn reads(&self) -> Vec<TensorId> {
        let shape = &self.shape;
        tensors_of([&shape.queries, &shape.keys, &shape.values, &shape.score, &self.result.value])
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, tile, shape) = (kernel.builder, self.tile, &self.shape);
        let (depths, columns) = (self.strip(shape.depth), self.strip(shape.column));
        let (query_pitch, score_pitch) =
            (depths.steps() * tile.lanes, self.panels(shape.key) * tile.columns());
        let mut scratch = Scratch::new(builder);
        let [queries, scores, mixed, totals] = [query_pitch, score_pitch, tile.columns(), 1]
            .map(|pitch| scratch.floats(tile.rows * pitch));
        let (query, result) =
            (depths.apply(&shape.queries), self.result.map(|expr| columns.apply(expr)));

        let tiles = shape.row.extent.div_ceil(tile.rows);
        for_each_group(builder, tiles, |batch, first, end| {
            let scope = kernel.scope().with(shape.batch, batch);
            let keys = self.pack(&scope, &shape.keys, shape.depth, shape.key, &mut scratch);
            let values = self.pack(&scope, &shape.values, shape.key, shape.column, &mut scratch);
            builder.for_range(first, end, |number| {
                let at_row = |row| tile.row(&scope, shape.row, number, row);
                builder.repeat(tile.rows, 0, |row| {
                    Tile::pack_row(
                        &at_row(row),
                        &query,
                        depths,
                        queries.offset(row * query_pitch, F32),
                    );
                });
                builder.repeat(self.panels(shape.key), 0, |panel| {
                    let sums = self.multiply((queries, query_pitch), keys, panel, shape.depth);
                    sums.store(scores.offset(panel * tile.columns(), F32), score_pitch);
                });
                builder.repeat(tile.rows, 0, |row| {
                    let total =
                        self.exponentiate(&at_row(row), scores.offset(row * score_pitch, F32));
                    totals.offset(row, F32).write(total);
                });
                builder.repeat(self.panels(shape.column), 0, |panel| {
                    self.multiply((scores, score_pitch), values, panel, shape.key)
                        .store(mixed, tile.columns());
                    tile.finish(
                        &scope,
                        &result,
                        (shape.row, number),
                        (columns, panel),
                        |row, vector| {
                            shape.normalise(
                                tile.read(mixed, row, vector),
                                totals.offset(row, F32).read(F32, 1),
                            )
                        },
                    );
                });
            });
        });
        scratch.launch(shape.batch.extent * tiles)
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, tiles of {} x {}", self.shape, self.tile.rows, self.tile.columns())
    }
}
