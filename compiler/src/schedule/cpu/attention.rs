//! Attention on the CPU.
//!
//! A head's keys and values are packed once. Then, for one tile of queries at a time, the kernel
//! computes the scores, their softmax and the weighted sum of values, while the scores are in L1.
//! Keys that a mask hides from the whole tile are skipped. With only a few queries, nothing is
//! packed; see `few_queries` and `split_keys`.

use std::fmt;

use kernym_format::DType::F32;

use super::block::Block;
use super::few_queries::{FEW_QUERIES, FewQueries};
use super::scratch::Scratch;
use super::split_keys::{SplitKeys, Sums};
use super::tile::{Accumulators, Tile};
use super::transpose::Transposed;
use crate::dsl::{Expr, TensorId, Var};
use crate::kir::{Builder, Type, Val, math};
use crate::schedule::structure;
use crate::schedule::structure::space::{Assignment, Strip};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::threads::{for_each_group, merge_units};
use crate::schedule::template::softmax::{self, VisibleKeys};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};
use crate::size::Size;

/// With wider heads, the packed keys and values leave the cache, and two blocked products do better.
const MAX_HEAD_SIZE: usize = 256;

/// An open number of keys is padded to a multiple of at most this.
const OPEN_KEY_LANES: usize = 16;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Attention {
    shape: structure::Attention,
    result: Assignment,
    tile: Tile,
    split: Option<SplitKeys>,
}

pub(super) fn build(request: &mut Request) -> Built {
    let (formula, device) = (request.formula()?, request.device);
    let shape = softmax::fusable_attention(formula, |_| MAX_HEAD_SIZE)?;
    let result = request.product_result(formula, &shape.memory_order, &shape.axes, &shape.epilogue);
    // Both products use the same tile. It is chosen for two vectors of columns, which suits heads of 32 and up.
    let cost = |tile: &Tile| {
        tile.cost(shape.row.extent.example().max(1), 2 * device.lanes, device.costs.cpu())
    };
    let tile = Tile::all(&device, None).min_by(|a, b| cost(a).total_cmp(&cost(b)));
    let tile = tile.expect("a tile of one vector fits");
    let split = FewQueries::new(&shape, tile.lanes)
        .and_then(|_| SplitKeys::new(&shape, device.cores, tile.lanes));
    Ok(Box::new(Attention { shape, result, tile, split }))
}

impl Attention {
    fn strip(&self, axis: Var) -> Strip {
        Strip::new(axis, self.tile.lanes)
    }

    /// An exponential is a long dependency chain, so several registers of scores go through it together.
    fn keys(&self) -> Strip {
        let fills = |&lanes: &usize| match self.shape.key.extent.known() {
            Some(keys) => keys.next_multiple_of(lanes) * 8 <= keys * 9,
            None => lanes <= OPEN_KEY_LANES,
        };
        let wide = [4, 2].map(|registers| registers * self.tile.lanes).into_iter().find(fills);
        Strip::new(self.shape.key, wide.unwrap_or(self.tile.lanes))
    }

    fn panels(&self, axis: Var) -> Size {
        self.tile.panels(axis)
    }

    /// Packs `factor` as `[panel of across][along][columns of a tile]`, with zeros after the end of
    /// `along` up to `length`.
    fn pack<'b>(
        &self,
        scope: &Scope<'b>,
        factor: &Expr,
        (along, length): (Var, Size),
        across: Var,
        packed: Val<'b>,
    ) {
        let (builder, strip, width) = (packed.builder, self.strip(across), self.tile.columns());
        let factor = strip.apply(factor);
        builder.repeat(self.panels(across), 0, |panel| {
            let to = |step: Val<'b>| packed.offset((panel * length + step) * width, F32);
            builder.repeat(along.extent, 0, |step| {
                self.tile.pack_step(
                    scope,
                    &factor,
                    (along, step, along.extent),
                    (strip, panel),
                    to(step),
                );
            });
            builder.repeat((length - along.extent) * self.tile.vectors, 0, |vector| {
                let padding = to(builder.index(along.extent)).offset(vector * self.tile.lanes, F32);
                padding.write(self.tile.zero(builder));
            });
        });
    }

    fn pack_keys<'b>(&self, scope: &Scope<'b>, packed: Val<'b>) {
        let structure::Attention { ref keys, key, depth, .. } = self.shape;
        let (builder, columns, steps) = (packed.builder, (self.tile, key), depth.extent.get());
        let Some(keys) = Transposed::new(keys, columns, (depth, &[depth.extent]), steps) else {
            return self.pack(scope, keys, (depth, depth.extent), key, packed);
        };
        builder.repeat(self.panels(key), 0, |panel| {
            let to = packed.offset(panel * (steps * self.tile.columns()), F32);
            keys.pack(scope, columns, [panel, builder.index(0)], to);
        });
    }

    /// Whether the keys that a tile takes are known only when the kernel runs.
    fn has_key_range(&self) -> bool {
        self.shape.mask.is_some() || self.shape.key.extent.is_open()
    }

    /// The keys, padded to whole vectors of [`keys`](Self::keys) if a range of those is taken.
    fn packed_keys(&self) -> Size {
        let multiple = if self.has_key_range() { self.keys().lanes } else { 1 };
        self.shape.key.extent.next_multiple_of(multiple)
    }

    /// The range of vectors of keys that some row of a tile sees.
    fn visible_vectors<'b>(
        &self,
        at_row: &dyn Fn(Val<'b>) -> Scope<'b>,
        builder: &'b Builder,
    ) -> [Val<'b>; 2] {
        let strip = self.keys();
        if self.shape.mask.is_none() {
            return [Size::ZERO, strip.steps()].map(|step| builder.index(step));
        }
        let rows = (0..self.tile.rows)
            .map(|row| VisibleKeys::of_row(&self.shape, &mut at_row(builder.index(row))));
        rows.reduce(VisibleKeys::merged)
            .expect("a tile has a row")
            .tiles(strip.lanes, strip.steps())
    }

    /// Adds to `sums` a tile of rows, `pitch` apart, times `steps` of a panel.
    fn multiply<'b>(
        &self,
        sums: &Accumulators<'b>,
        (rows, pitch): (Val<'b>, Size),
        panel: Val<'b>,
        steps: usize,
    ) {
        let starts = |_| (0..self.tile.rows).map(|row| rows.offset(pitch * row, F32)).collect();
        Block::new(panel, F32, steps).multiply(sums, (starts, F32.size()), rows.builder.index(0));
    }

    /// The tile's weights times one panel of values, over the vectors of keys in `range`.
    fn weighted_sum<'b>(
        &self,
        (weights, pitch): (Val<'b>, Size),
        values: Val<'b>,
        [first, end]: [Val<'b>; 2],
    ) -> Accumulators<'b> {
        let (sums, lanes) = (Accumulators::zero(weights.builder, self.tile), self.keys().lanes);
        if !self.has_key_range() {
            self.multiply(&sums, (weights, pitch), values, self.shape.key.extent.get());
            return sums;
        }
        weights.builder.for_range(first, end, |step| {
            let values = values.offset(step * (lanes * self.tile.columns()), F32);
            self.multiply(&sums, (weights.offset(step * lanes, F32), pitch), values, lanes);
        });
        sums
    }

    /// Turns the vectors `first..end` of a row of products into the exponentials of their scores, and
    /// gives the greatest score and the sum of those exponentials.
    fn exponentiate<'b>(
        &self,
        mut scope: Scope<'b>,
        row: Val<'b>,
        [first, end]: [Val<'b>; 2],
    ) -> [Val<'b>; 2] {
        let (builder, strip) = (row.builder, self.keys());
        let (visible, lanes) = (VisibleKeys::of_row(&self.shape, &mut scope), strip.lanes);
        let (ty, alignment) = (Type::data(F32, lanes), self.tile.lanes * F32.size());
        let read = |step: Val<'b>| row.offset(step * lanes, F32).load(ty, alignment, None, false);
        let write =
            |step: Val<'b>, value| row.offset(step * lanes, F32).store(value, alignment, None);
        let lowest = builder.float(f64::NEG_INFINITY, lanes);
        let (max, sum) = (builder.variable(lowest), builder.variable(builder.float(0.0, lanes)));
        builder.for_range(first, end, |step| {
            let evaluate = |scope: Scope<'b>, score: &Expr| {
                let score = scope.or_else(scope.filled(&strip.apply(score), read(step)), lowest);
                write(step, score);
                max.set(math::greater(score, max.get()));
            };
            let masked =
                || evaluate(scope.at_vector(strip, step, strip.steps()), &self.shape.score);
            if !self.has_key_range() {
                return masked();
            }
            let is_visible = visible.covers(step, lanes);
            builder.when(is_visible, || {
                evaluate(scope.at_whole_vector(strip, step), self.shape.visible_score())
            });
            builder.when(!is_visible, masked);
        });
        let max = max.get().fold_lanes(math::greater);
        let shift = softmax::shift(max);
        builder.for_range(first, end, |step| {
            let exponential = math::exp_of_negative(read(step) - shift);
            write(step, exponential);
            sum.set(sum.get() + exponential);
        });
        [max, sum.get().fold_lanes(|a, b| a + b)]
    }
}

impl Template for Attention {
    fn reads(&self) -> Vec<TensorId> {
        let shape = &self.shape;
        tensors_of([&shape.queries, &shape.keys, &shape.values, &shape.score, &self.result.value])
    }

    fn workspace_bytes(&self) -> Size {
        self.split.map_or(Size::ZERO, |split| split.workspace_bytes())
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, tile, shape) = (kernel.builder, self.tile, &self.shape);
        let (depths, columns) = (self.strip(shape.depth), self.strip(shape.column));
        let query_pitch = depths.steps() * tile.lanes;
        let score_pitch =
            (self.panels(shape.key) * tile.columns()).next_multiple_of(self.keys().lanes);
        let output_pitch = self.panels(shape.column) * tile.columns();
        let mut scratch = Scratch::new(builder);
        let [queries, scores, outputs, maxima, totals] =
            [query_pitch, score_pitch, output_pitch, Size::ONE, Size::ONE]
                .map(|pitch| scratch.lanes(pitch * tile.rows));
        let keys = scratch.lanes(self.panels(shape.key) * shape.depth.extent * tile.columns());
        let values = scratch.lanes(self.panels(shape.column) * self.packed_keys() * tile.columns());
        let (query, result) =
            (depths.apply(&shape.queries), self.result.map(|expr| columns.apply(expr)));

        let tiles = shape.row.extent.div_ceil(tile.rows);
        let few = FewQueries::new(shape, tile.lanes);
        let is_few = match few {
            Some(_) => builder.index(shape.row.extent).lt(FEW_QUERIES + 1),
            None => builder.boolean(false),
        };
        // A condition that is known must stay so, or the other way would be written too.
        let is_many = is_few.known().map_or_else(|| !is_few, |it| builder.boolean(it.int() == 0));
        let parts = self.split.map_or(Size::ONE, |split| split.parts);
        let (is_split, sums) =
            (builder.index(parts).gt(1), Sums { outputs: (outputs, output_pitch), maxima, totals });
        let rows_of = |number: Val<'b>| {
            let rest = (builder.index(shape.row.extent) - number * tile.rows).min(tile.rows);
            is_few.select(rest, tile.rows)
        };
        let finish = |scope: &Scope<'b>, number, panel: Val<'b>| {
            let (place, outputs) =
                ((shape.row, number), outputs.offset(panel * tile.columns(), F32));
            tile.finish(scope, &result, place, (columns, panel), |_, row, vector| {
                let sum = outputs.offset(row * output_pitch + vector * tile.lanes, F32);
                let total = totals.offset(row, F32).read(F32, 1);
                softmax::normalise(shape, sum.read(F32, tile.lanes), total)
            });
        };
        for_each_group(builder, tiles * parts, |batch, first, end| {
            let scope = kernel.scope().with(shape.batch, batch);
            let pack = || {
                self.pack_keys(&scope, keys);
                let along = (shape.key, self.packed_keys());
                self.pack(&scope, &shape.values, along, shape.column, values);
            };
            builder.when(is_many, || scratch.once(batch, pack));
            builder.for_range(first, end, |unit| {
                let (number, part) = (unit / parts, unit % parts);
                // The last tile is filled up with the last row again.
                let at_row = |row| {
                    scope.with(shape.row, (number * tile.rows + row).min(shape.row.extent - 1))
                };
                let rows = rows_of(number);
                builder.for_range(builder.index(0), rows, |row| {
                    builder.repeat(depths.steps(), 2, |step| {
                        let value =
                            at_row(row).at_vector(depths, step, depths.steps()).padded(&query);
                        queries.offset(row * query_pitch + step * tile.lanes, F32).write(value);
                    });
                });
                let range = self.visible_vectors(&at_row, builder);
                let range = self.split.map_or(range, |split| split.share(range, part));
                let [first_key, end_key] = range.map(|step| step * self.keys().lanes);
                let work = (rows, [first_key, end_key.min(shape.key.extent)]);
                if let Some(few) = &few {
                    let (from, to) = ((queries, query_pitch), (scores, score_pitch));
                    builder.when(is_few, || few.scores(&scope, work, from, to));
                }
                builder.when(is_many, || {
                    let end = ((end_key + (tile.columns() - 1)) / tile.columns())
                        .min(self.panels(shape.key));
                    builder.for_range(first_key / tile.columns(), end, |panel| {
                        let (sums, depth) =
                            (Accumulators::zero(builder, tile), shape.depth.extent.get());
                        let keys = keys.offset(panel * (depth * tile.columns()), F32);
                        self.multiply(&sums, (queries, query_pitch), keys, depth);
                        sums.store(scores.offset(panel * tile.columns(), F32), score_pitch);
                    });
                });
                builder.for_range(builder.index(0), rows, |row| {
                    let own = scores.offset(row * score_pitch, F32);
                    let [max, total] = self.exponentiate(at_row(row), own, range);
                    maxima.offset(row, F32).write(max);
                    totals.offset(row, F32).write(total);
                });
                if let Some(few) = &few {
                    let (from, to) = ((scores, score_pitch), (outputs, output_pitch));
                    builder.when(is_few, || few.weighted_sums(&scope, work, from, to));
                }
                builder.repeat(self.panels(shape.column), 0, |panel| {
                    let values = values.offset(panel * (self.packed_keys() * tile.columns()), F32);
                    let outputs = outputs.offset(panel * tile.columns(), F32);
                    builder.when(is_many, || {
                        self.weighted_sum((scores, score_pitch), values, range)
                            .store(outputs, output_pitch);
                    });
                    builder.when(!is_split, || finish(&scope, number, panel));
                });
                if let Some(split) = self.split {
                    let place = [batch, number * tile.rows, part];
                    builder.when(is_split, || split.keep(kernel, place, rows, sums));
                }
            });
        });
        if let Some(split) = self.split {
            let all = is_split.select(builder.index(shape.batch.extent * tiles), 0);
            merge_units(builder, all, |item| {
                let (batch, number) = (item / tiles, item % tiles);
                split.merge(kernel, [batch, number * tile.rows], rows_of(number), sums);
                let scope = kernel.scope().with(shape.batch, batch);
                builder.repeat(self.panels(shape.column), 0, |panel| finish(&scope, number, panel));
            });
        }
        scratch.launch(shape.batch.extent * tiles * parts)
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.shape, self.tile)?;
        self.split.map_or(Ok(()), |_| f.write_str(", long keys split among threads"))
    }
}
