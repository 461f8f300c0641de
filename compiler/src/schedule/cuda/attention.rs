//! Attention on the GPU, in one kernel.
//!
//! Each warp takes 16 queries. Keys and values pass through shared memory a tile at a time, and a
//! running maximum and sum keep the softmax exact, so the scores never leave their registers. Where
//! there are few queries, several warps share out the keys too.

use std::fmt;

use kernym_runtime::DType;
use kernym_runtime::manifest::Launch;

use super::attention_tiling::AttentionTiling;
use super::stage::Source;
use super::warp::{Arithmetic, FRAGMENT, FRAGMENT_COLUMNS, Factor, Sums};
use super::{across_lanes, launch};
use crate::dsl::TensorId;
use crate::kir::{Builtin, Directives, Val, Variable, WARP, math};
use crate::schedule::emit::{Emitter, Scope};
use crate::schedule::space::{Assignment, Strip};
use crate::schedule::structure;
use crate::schedule::task::Tensors;
use crate::schedule::template::{Emit, tensors_of};
use crate::target::Arch;

/// The threads that hold one row of a fragment.
const QUAD: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(in crate::schedule) struct Attention {
    shape: structure::Attention,
    result: Assignment,
    tiling: AttentionTiling,
}

/// The softmax so far of one of a thread's two rows.
struct Running<'b> {
    scope: Scope<'b>,
    max: Variable<'b>,
    /// This thread's part of the sum.
    total: Variable<'b>,
}

impl Attention {
    pub fn new(
        result: Assignment,
        shape: structure::Attention,
        arch: Arch,
        tensors: &mut Tensors,
    ) -> Self {
        let arithmetic =
            Arithmetic::new(&[&shape.queries, &shape.keys, &shape.values], shape.row, tensors);
        let candidates = AttentionTiling::candidates(&shape, arithmetic, arch);
        Self { tiling: tensors.choose(&(&shape, arithmetic), candidates), shape, result }
    }

    /// Takes in a tile of one row's scores, two to a fragment. Gives their exponentials, and the
    /// factor by which all that was summed before must shrink.
    fn update<'b>(row: &Running<'b>, scores: &[Val<'b>]) -> (Vec<Val<'b>>, Val<'b>) {
        let old = row.max.get();
        let own = scores.iter().fold(old.splat(2), |max, &score| greater(score, max));
        let new = across_lanes(own.fold_lanes(greater), QUAD, greater);
        row.max.set(new);
        let shift = shift_for(new);
        let weights: Vec<_> = scores.iter().map(|&score| math::exp(score - shift)).collect();
        let shrink = math::exp(old - shift);
        let sum = weights[1..].iter().fold(weights[0], |sum, &weight| sum + weight);
        row.total.set(row.total.get().mul_add(shrink, sum.fold_lanes(|a, b| a + b)));
        (weights, shrink)
    }

    /// Takes in the warp's share of a tile of keys; `share` counts those of all tiles.
    fn key_tile<'b>(
        &self,
        rows: &[Running<'b>; 2],
        mixed: &Sums<'b>,
        share: Val<'b>,
        factors: [Factor<'b>; 3],
        arrive: impl FnOnce(),
    ) {
        let (builder, [queries, keys, values]) = (share.builder, factors);
        let AttentionTiling { key_warps, keys_per_warp, .. } = self.tiling;
        let strip = Strip::new(self.shape.key, 2);
        let (score, pairs) = (strip.apply(&self.shape.score), keys_per_warp / 2);
        // The mask is asked for first, so that it arrives with the keys.
        let places = rows.each_ref().map(|row| {
            let enter = |first: usize| {
                let step = share * pairs + mixed.place().1 + first;
                let mut scope = row.scope.at_vector(
                    strip,
                    step,
                    strip.steps().next_multiple_of(key_warps * pairs),
                );
                scope.preload(&score);
                scope
            };
            (0..pairs).step_by(QUAD).map(enter).collect::<Vec<_>>()
        });
        arrive();
        let products = Sums::zero(builder, FRAGMENT, keys_per_warp, self.tiling.arithmetic);
        products.add_product(queries, keys, queries.tile.width);

        let [(upper, upper_shrink), (lower, lower_shrink)] = [0, 1].map(|half| {
            let scored = |(scope, (.., product)): (&Scope<'b>, (usize, usize, Variable<'b>))| {
                let score = scope.filled(&score, product.get().pick([2 * half, 2 * half + 1]));
                scope.or_else(score, score.like(f64::NEG_INFINITY))
            };
            Self::update(
                &rows[half],
                &places[half].iter().zip(products.each()).map(scored).collect::<Vec<_>>(),
            )
        });
        let fragment = |upper: Val<'b>, lower: Val<'b>| {
            builder.pack(&[upper.lane(0), upper.lane(1), lower.lane(0), lower.lane(1)])
        };
        let shrink = fragment(upper_shrink, lower_shrink);
        mixed.each().for_each(|(.., sum)| sum.set(sum.get() * shrink));
        mixed.add_weighted(
            &upper.into_iter().zip(lower).map(|(a, b)| fragment(a, b)).collect::<Vec<_>>(),
            values,
        );
    }

    /// Adds up what the warps that shared the keys found. Each finishes some of the columns.
    fn merge<'b>(&self, rows: &[Running<'b>; 2], mixed: &Sums<'b>, totals: [Val<'b>; 2]) {
        let (builder, tiling) = (totals[0].builder, &self.tiling);
        let (thread, per_part) = (builder.builtin(Builtin::Thread), tiling.row_warps * WARP);
        let slot = |number: Val<'b>, thread: Val<'b>| {
            let offset = (number * tiling.threads() + thread) * 4;
            builder.builtin(Builtin::Scratch).offset(offset, DType::F32)
        };
        let fragments = mixed.values().concat();
        let summary = builder.pack(&[rows[0].max.get(), rows[1].max.get(), totals[0], totals[1]]);
        builder.barrier();
        for (number, &value) in fragments.iter().chain([&summary]).enumerate() {
            slot(builder.index(number), thread).write(value);
        }
        builder.barrier();

        let parts = |number| -> Vec<_> {
            let read = |part| slot(number, thread % per_part + part * per_part).read(DType::F32, 4);
            (0..tiling.key_warps).map(read).collect()
        };
        let summaries = parts(builder.index(fragments.len()));
        let maxima = || summaries.iter().map(|summary| summary.pick([0, 1]));
        let shift = shift_for(maxima().reduce(greater).expect("there are parts"));
        let shrinks: Vec<_> = maxima().map(|max| math::exp(max - shift)).collect();
        let weighted_sum = |parts: &[Val<'b>], lanes: &[usize], row_of_lane: &[usize]| {
            let terms = parts.iter().zip(&shrinks);
            terms.fold(builder.float(0.0, lanes.len()), |sum, (part, shrink)| {
                part.pick(lanes.to_vec()).mul_add(shrink.pick(row_of_lane.to_vec()), sum)
            })
        };
        let totals = weighted_sum(&summaries, &[2, 3], &[0, 1]);
        for round in 0..fragments.len().div_ceil(tiling.key_warps) {
            let number = thread / per_part + round * tiling.key_warps;
            let sum =
                weighted_sum(&parts(number.min(fragments.len() - 1)), &[0, 1, 2, 3], &[0, 0, 1, 1]);
            let limit = (round + 1) * tiling.key_warps * FRAGMENT_COLUMNS;
            self.finish(
                rows,
                number * FRAGMENT_COLUMNS,
                limit,
                sum,
                [0, 1].map(|n| totals.lane(n)),
            );
        }
    }

    /// Stores the fragment whose columns start at `first`, and end before `limit`.
    fn finish<'b>(
        &self,
        rows: &[Running<'b>; 2],
        first: Val<'b>,
        limit: usize,
        sum: Val<'b>,
        totals: [Val<'b>; 2],
    ) {
        let strip = Strip::new(self.shape.column, 2);
        let result = self.result.map(|expr| strip.apply(expr));
        let step = first / 2 + first.builder.builtin(Builtin::Thread) % QUAD;
        for (half, (row, total)) in rows.iter().zip(totals).enumerate() {
            let value = self.shape.normalise(sum.pick([2 * half, 2 * half + 1]), total);
            row.scope.at_vector(strip, step, limit / 2).finish(&result, value);
        }
    }
}

/// A NaN may be passed over here: it reaches the sum through its own exponential.
fn greater<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    a.gt(b).select(a, b)
}

/// What to subtract from scores. While every key so far is masked out, that is nothing.
fn shift_for(max: Val) -> Val {
    max.eq(f64::NEG_INFINITY).select(max.like(0.0), max)
}

impl Emit for Attention {
    fn reads(&self) -> Vec<TensorId> {
        let shape = &self.shape;
        tensors_of([&shape.queries, &shape.keys, &shape.values, &shape.score, &self.result.value])
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, Self { shape, tiling, .. }) = (kernel.builder, self);
        let (threads, stages, row_tiles) =
            (tiling.threads(), tiling.stages(shape), tiling.row_tiles(shape));
        builder.directives.set(Directives { keeps_loops: true, ..Directives::default() });
        let [block, thread, shared] =
            [Builtin::Block, Builtin::Thread, Builtin::Scratch].map(|name| builder.builtin(name));
        let [query_tile, key_tile, value_tile] = tiling.tiles(shape);
        let (down, zero) = (block % row_tiles, builder.index(0));
        let scope = kernel.scope().with(shape.batch, block / row_tiles);
        let key_tiles = tiling.key_tiles(shape);
        let first_row = thread / WARP % tiling.row_warps * FRAGMENT;
        let part = thread / (WARP * tiling.row_warps) % tiling.key_warps;
        let stage = |tile: Val<'b>| {
            let keys = shared.offset(
                tile % stages * (key_tile.bytes() + value_tile.bytes()) + query_tile.bytes(),
                DType::U8,
            );
            [keys, keys.offset(key_tile.bytes(), DType::U8)]
        };
        let fetch = |tile| {
            let [keys, values] = stage(tile);
            builder.when(tile.lt(key_tiles), || {
                Source::new(&shape.keys, shape.key, shape.depth).stage(
                    kernel,
                    &scope,
                    key_tile,
                    [tile, zero],
                    keys,
                    threads,
                );
                Source::new(&shape.values, shape.key, shape.column).stage(
                    kernel,
                    &scope,
                    value_tile,
                    [tile, zero],
                    values,
                    threads,
                );
            });
            builder.commit_copies();
        };
        Source::new(&shape.queries, shape.row, shape.depth).stage(
            kernel,
            &scope,
            query_tile,
            [down, zero],
            shared,
            threads,
        );
        builder.repeat(stages, 0, fetch);

        let mixed = Sums::zero(builder, FRAGMENT, value_tile.width, tiling.arithmetic);
        let group = mixed.place().0;
        let rows = [0, 8].map(|half: usize| {
            let row = down * query_tile.rows + first_row + group + half;
            let scope = scope.with_clamped(shape.row, row, row_tiles * query_tile.rows);
            let [max, total] =
                [f64::NEG_INFINITY, 0.0].map(|start| builder.variable(builder.float(start, 1)));
            Running { scope, max, total }
        });
        let queries = Factor::new(shared, query_tile, false).moved(first_row, zero);
        builder.repeat(key_tiles, 0, |tile| {
            let [keys, values] = stage(tile);
            let keys = Factor::new(keys, key_tile, false).moved(part * tiling.keys_per_warp, zero);
            let values =
                Factor::new(values, value_tile, true).moved(zero, part * tiling.keys_per_warp);
            self.key_tile(
                &rows,
                &mixed,
                tile * tiling.key_warps + part,
                [queries, keys, values],
                || {
                    builder.wait_copies(stages - 1);
                    builder.barrier();
                },
            );
            if key_tiles > stages {
                builder.barrier();
                fetch(tile + stages);
            } else {
                builder.commit_copies();
            }
        });

        let totals = rows.each_ref().map(|row| across_lanes(row.total.get(), QUAD, |a, b| a + b));
        if tiling.key_warps > 1 {
            self.merge(&rows, &mixed, totals);
        } else {
            for (_, column, sum) in mixed.each().filter(|it| it.1 < shape.column.extent) {
                let first = builder.index(column);
                self.finish(&rows, first, column + FRAGMENT_COLUMNS, sum.get(), totals);
            }
        }
        launch(tiling.blocks(shape), threads, tiling.shared_bytes(shape))
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.shape, self.tiling)
    }
}
