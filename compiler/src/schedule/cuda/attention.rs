//! Attention on the GPU, in one kernel.
//!
//! Each warp takes 16 queries. Keys and values pass through shared memory a tile at a time, and a
//! running maximum and sum keep the softmax exact, so the scores never leave their registers.

use std::fmt;

use kernym_runtime::DType;
use kernym_runtime::manifest::Launch;

use super::stage::{Source, TileShape};
use super::warp::{FRAGMENT, FRAGMENT_COLUMNS, Factor, Sums};
use super::{MAX_SHARED_BYTES, across_lanes, launch};
use crate::dsl::TensorId;
use crate::kir::{Builtin, Val, Variable, WARP, math};
use crate::schedule::emit::{Emitter, Scope};
use crate::schedule::space::{Assignment, Strip};
use crate::schedule::structure;
use crate::schedule::task::Tensors;
use crate::schedule::template::{Emit, tensors_of};
use crate::target::Arch;

/// One tile of keys is used while the next arrives.
const STAGES: usize = 2;
/// The threads that hold one row of a fragment.
const QUAD: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(in crate::schedule) struct Attention {
    shape: structure::Attention,
    result: Assignment,
    dtype: DType,
    warps: usize,
    keys_per_tile: usize,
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
        tensors: &Tensors,
    ) -> Self {
        let dtype = tensors.operand_type(&[&shape.queries, &shape.keys, &shape.values]);
        let keys_per_tile = shape
            .key
            .extent
            .next_multiple_of(FRAGMENT)
            .min(if dtype == DType::F32 { 32 } else { 64 });
        let mut attention = Self { shape, result, dtype, warps: 4, keys_per_tile };
        if attention.blocks() < arch.multiprocessors() / 2
            || attention.shared_bytes() > MAX_SHARED_BYTES
        {
            attention.warps = 2;
        }
        attention
    }

    fn row_tiles(&self) -> usize {
        self.shape.row.extent.div_ceil(self.warps * FRAGMENT)
    }

    fn blocks(&self) -> usize {
        self.shape.batch.extent * self.row_tiles()
    }

    /// Of the queries, the keys and the values.
    fn tiles(&self) -> [TileShape; 3] {
        let [depth, columns] = [self.shape.depth, self.shape.column]
            .map(|axis| axis.extent.next_multiple_of(FRAGMENT));
        [(self.warps * FRAGMENT, depth), (self.keys_per_tile, depth), (self.keys_per_tile, columns)]
            .map(|(rows, width)| TileShape { rows, width, dtype: self.dtype })
    }

    fn shared_bytes(&self) -> usize {
        let [queries, keys, values] = self.tiles().map(TileShape::bytes);
        queries + STAGES * (keys + values)
    }

    /// Takes in a tile of one row's scores, two to a fragment. Gives their exponentials, and the
    /// factor by which all that was summed before must shrink.
    fn update<'b>(row: &Running<'b>, scores: &[Val<'b>]) -> (Vec<Val<'b>>, Val<'b>) {
        // A NaN may be passed over here: it reaches the sum through its own exponential.
        let greater = |a: Val<'b>, b: Val<'b>| a.gt(b).select(a, b);
        let old = row.max.get();
        let own = scores.iter().fold(old.splat(2), |max, &score| greater(score, max));
        let new = across_lanes(own.fold_lanes(greater), QUAD, greater);
        row.max.set(new);
        // While every key so far is masked out, nothing is to be subtracted.
        let shift = new.eq(f64::NEG_INFINITY).select(new.like(0.0), new);
        let weights: Vec<_> = scores.iter().map(|&score| math::exp(score - shift)).collect();
        let shrink = math::exp(old - shift);
        let sum = weights[1..].iter().fold(weights[0], |sum, &weight| sum + weight);
        row.total.set(row.total.get().mul_add(shrink, sum.fold_lanes(|a, b| a + b)));
        (weights, shrink)
    }

    fn key_tile<'b>(
        &self,
        rows: &[Running<'b>; 2],
        mixed: &Sums<'b>,
        tile: Val<'b>,
        factors: [Factor<'b>; 3],
        arrive: impl FnOnce(),
    ) {
        let (builder, [queries, keys, values]) = (tile.builder, factors);
        let strip = Strip::new(self.shape.key, 2);
        let (score, pairs) = (strip.apply(&self.shape.score), self.keys_per_tile / 2);
        // The mask is asked for first, so that it arrives with the keys.
        let places = rows.each_ref().map(|row| {
            let enter = |first: usize| {
                let step = tile * pairs + mixed.place().1 + first;
                let mut scope =
                    row.scope.at_vector(strip, step, strip.steps().next_multiple_of(pairs));
                scope.preload(&score);
                scope
            };
            (0..pairs).step_by(QUAD).map(enter).collect::<Vec<_>>()
        });
        arrive();
        let products = Sums::zero(builder, FRAGMENT, self.keys_per_tile);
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
}

impl Emit for Attention {
    fn reads(&self) -> Vec<TensorId> {
        let shape = &self.shape;
        tensors_of([&shape.queries, &shape.keys, &shape.values, &shape.score, &self.result.value])
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, shape, threads) = (kernel.builder, &self.shape, self.warps * WARP);
        let [block, thread, shared] =
            [Builtin::Block, Builtin::Thread, Builtin::Scratch].map(|name| builder.builtin(name));
        let [query_tile, key_tile, value_tile] = self.tiles();
        let (down, zero) = (block % self.row_tiles(), builder.index(0));
        let scope = kernel.scope().with(shape.batch, block / self.row_tiles());
        let key_tiles = shape.key.extent.div_ceil(self.keys_per_tile);
        let stage = |tile: Val<'b>| {
            let keys = shared.offset(
                tile % STAGES * (key_tile.bytes() + value_tile.bytes()) + query_tile.bytes(),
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
        builder.repeat(STAGES, 0, fetch);

        let mixed = Sums::zero(builder, FRAGMENT, value_tile.width);
        let (group, pair) = mixed.place();
        let rows = [0, 8].map(|half: usize| {
            let row = down * query_tile.rows + thread / WARP * FRAGMENT + group + half;
            let scope = scope.with_clamped(shape.row, row, self.row_tiles() * query_tile.rows);
            let [max, total] =
                [f64::NEG_INFINITY, 0.0].map(|start| builder.variable(builder.float(start, 1)));
            Running { scope, max, total }
        });
        let queries = Factor { start: shared, tile: query_tile, transposed: false }
            .moved(thread / WARP * FRAGMENT, zero);
        builder.repeat(key_tiles, 0, |tile| {
            let [keys, values] = stage(tile);
            let keys = Factor { start: keys, tile: key_tile, transposed: false };
            let values = Factor { start: values, tile: value_tile, transposed: true };
            self.key_tile(&rows, &mixed, tile, [queries, keys, values], || {
                builder.wait_copies(STAGES - 1);
                builder.barrier();
            });
            if key_tiles > STAGES {
                builder.barrier();
                fetch(tile + STAGES);
            } else {
                builder.commit_copies();
            }
        });

        let strip = Strip::new(shape.column, 2);
        let result = self.result.map(|expr| strip.apply(expr));
        for (half, row) in rows.iter().enumerate() {
            let total = across_lanes(row.total.get(), QUAD, |a, b| a + b);
            for (_, column, sum) in
                mixed.each().filter(|(_, column, _)| *column < shape.column.extent)
            {
                let mut scope =
                    row.scope.at_vector(strip, pair + column / 2, (column + FRAGMENT_COLUMNS) / 2);
                scope.finish(
                    &result,
                    shape.normalise(sum.get().pick([2 * half, 2 * half + 1]), total),
                );
            }
        }
        launch(self.blocks(), threads, self.shared_bytes())
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {} tiles of {} x {}",
            self.shape,
            self.dtype,
            self.warps * FRAGMENT,
            self.keys_per_tile
        )
    }
}
