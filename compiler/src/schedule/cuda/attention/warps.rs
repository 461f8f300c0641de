//! Attention with `mma.sync`, or with plain multiply-adds for `f32`.
//!
//! When there are few queries, the keys are also split among warps, and among the blocks of a cluster.

use kernym_format::DType;

use super::block::{Block, QUAD};
use crate::kir::hopper::Hopper;
use crate::kir::{Builtin, Directives, Val, Variable, math};
use crate::schedule::cuda::warp::{Accumulators, FRAGMENT, FRAGMENT_COLUMNS, Factor};
use crate::schedule::structure::space::Strip;
use crate::schedule::template::Scope;
use crate::schedule::template::softmax;

pub(super) fn emit<'b>(block: &Block<'_, 'b>) {
    let &Block { builder, shape, tiling, .. } = block;
    let cluster = Some(tiling.split).filter(|&size| size > 1);
    builder.directives.set(Directives { cluster, no_unroll: true, ..Default::default() });
    let [number, thread, shared] =
        [Builtin::Block, Builtin::Thread, Builtin::Scratch].map(|name| builder.builtin(name));
    let [query_tile, key_tile, value_tile] = tiling.tiles(shape);
    let (stages, most_steps, zero) = (tiling.stages(shape), tiling.steps(shape), builder.index(0));
    let tile_of =
        |first: Val<'b>, step: Val<'b>| first + step * tiling.split + number % tiling.split;
    let fetch = |[first, steps]: [Val<'b>; 2], step: Val<'b>| {
        builder.when(step.lt(steps), || {
            let [keys, values] = block.stage(step);
            block.fetch_keys(tile_of(first, step), keys);
            block.fetch_values(tile_of(first, step), values);
        });
        builder.commit_copies();
    };
    block.fetch_queries(query_tile, block.down, shared);
    // A mask's bounds may come from memory. The first tiles need not wait for one that only ends the keys.
    let all = [zero, builder.index(most_steps)];
    let has_window = shape.mask.as_ref().is_some_and(|mask| mask.is_window);
    if !has_window {
        builder.repeat(stages, 0, |step| fetch(all, step));
    }
    let visible @ [first, steps] = match shape.mask {
        None => all,
        Some(_) => {
            let [first, end] = block.visible_tiles();
            [first, (end - first + (tiling.split - 1)) / tiling.split]
        }
    };
    if has_window {
        builder.repeat(stages, 0, |step| fetch(visible, step));
    }

    let warp = thread / tiling.warp_size;
    let part = warp / tiling.row_warps % tiling.key_warps;
    let outputs = Accumulators::zero(builder, FRAGMENT, value_tile.width, tiling.arithmetic);
    let queries =
        Factor::new(shared, query_tile, false).moved(warp % tiling.row_warps * FRAGMENT, zero);
    // Two comparisons with a row's bounds are much shorter than the mask's own formula.
    let bounds = shape.mask.as_ref().filter(|mask| !mask.is_finite).map(|_| {
        let rows = block.visible_to_rows().map(|row| row.to_all);
        rows.map(|[first, end]| [if has_window { first } else { zero }, end])
    });
    let take_step = |step: Val<'b>| {
        let [keys, values] = block.stage(step);
        let keys = Factor::new(keys, key_tile, false).moved(part * tiling.keys_per_warp, zero);
        let values = Factor::new(values, value_tile, true).moved(zero, part * tiling.keys_per_warp);
        let share = tile_of(first, step) * tiling.key_warps + part;
        attend(block, &outputs, (share, bounds), [queries, keys, values], || {
            builder.wait_copies(stages - 1);
            builder.barrier();
        });
        if most_steps.known().is_none_or(|steps| steps > stages) {
            builder.barrier();
            fetch(visible, step + stages);
        } else {
            builder.commit_copies();
        }
    };
    match most_steps.known() {
        Some(0 | 1) => builder.repeat(most_steps, 0, take_step),
        _ => builder.for_range(zero, steps, take_step),
    }

    if !shape.key.extent.is_at_least(1) || shape.mask.is_some() {
        // Nothing has waited for a tile that turned out to be hidden, or for the queries if there are no keys.
        builder.wait_copies(0);
    }
    if tiling.key_warps > 1 {
        return merge(block, &outputs);
    }
    let totals = block.totals();
    for (_, column, sum) in outputs.each().filter(|it| it.1 < shape.column.extent.get()) {
        block.finish(builder.index(column), column + FRAGMENT_COLUMNS, sum.get(), totals);
    }
}

/// Processes the warp's share of a tile of keys, once `arrive` has waited for it. Shares are numbered
/// across all tiles. `bounds` has the keys that each of the thread's two rows sees.
fn attend<'b>(
    block: &Block<'_, 'b>,
    outputs: &Accumulators<'b>,
    (share, bounds): (Val<'b>, Option<[[Val<'b>; 2]; 2]>),
    [queries, keys, values]: [Factor<'b>; 3],
    arrive: impl FnOnce(),
) {
    let &Block { builder, shape, tiling, ref rows, .. } = block;
    let (strip, limit) = (Strip::new(shape.key, 2), tiling.padded_keys(shape) / 2);
    let score = strip.apply(if bounds.is_some() { shape.visible_score() } else { &shape.score });
    let pairs = tiling.keys_per_warp / 2;
    // The loads of the mask are issued first, so that they overlap the wait for the keys.
    let places = rows.each_ref().map(|row| {
        let enter = |first: usize| {
            let step = share * pairs + outputs.place().1 + first;
            let mut scope = row.scope.at_vector(strip, step, limit);
            scope.preload(&score);
            (scope, step * 2)
        };
        (0..pairs).step_by(QUAD).map(enter).collect::<Vec<_>>()
    });
    arrive();
    let products = Accumulators::zero(builder, FRAGMENT, tiling.keys_per_warp, tiling.arithmetic);
    products.add_product(queries, keys, queries.tile.width);

    let [(upper, upper_rescale), (lower, lower_rescale)] = [0, 1].map(|half| {
        let scored = |((scope, key), (.., product)): (
            &(Scope<'b>, Val<'b>),
            (usize, usize, Variable<'b>),
        )| {
            let score = scope.filled(&score, product.get().shuffle([2 * half, 2 * half + 1]));
            let Some([first, end]) = bounds.map(|rows| rows[half]) else {
                return scope.or_else(score, score.like(f64::NEG_INFINITY));
            };
            builder.pack(&[0, 1].map(|lane| {
                let is_seen = !(*key + lane).lt(first) & (*key + lane).lt(end);
                is_seen.select(score.splat(2).lane(lane), f64::NEG_INFINITY)
            }))
        };
        rows[half].update(&places[half].iter().zip(products.each()).map(scored).collect::<Vec<_>>())
    });
    let fragment = |upper: Val<'b>, lower: Val<'b>| {
        builder.pack(&[upper.lane(0), upper.lane(1), lower.lane(0), lower.lane(1)])
    };
    let rescale = fragment(upper_rescale, lower_rescale);
    outputs.each().for_each(|(.., sum)| sum.set(sum.get() * rescale));
    outputs.add_weighted(
        &upper.into_iter().zip(lower).map(|(a, b)| fragment(a, b)).collect::<Vec<_>>(),
        values,
    );
}

/// The partial result of some of the keys, for a thread's two rows.
struct Partial<'b> {
    /// The two maxima, then the two totals.
    summary: Val<'b>,
    fragments: Vec<Val<'b>>,
}

impl<'b> Partial<'b> {
    fn merged(parts: impl Iterator<Item = Self>) -> Self {
        let parts: Vec<_> = parts.collect();
        let maxima = || parts.iter().map(|part| part.summary.shuffle([0, 1]));
        let max = maxima().reduce(math::greater).expect("there are parts");
        let rescales: Vec<_> = maxima().map(|own| math::exp(own - softmax::shift(max))).collect();
        let weighted_sum = |term: &dyn Fn(&Self) -> Val<'b>, row_of_lane: &[usize]| {
            let zero = max.builder.float(0.0, row_of_lane.len());
            parts.iter().zip(&rescales).fold(zero, |sum, (part, rescale)| {
                term(part).mul_add(rescale.shuffle(row_of_lane.to_vec()), sum)
            })
        };
        let total = weighted_sum(&|part| part.summary.shuffle([2, 3]), &[0, 1]);
        let fragment = |number: usize| weighted_sum(&|part| part.fragments[number], &[0, 0, 1, 1]);
        Self {
            summary: max.builder.pack(&[max.lane(0), max.lane(1), total.lane(0), total.lane(1)]),
            fragments: (0..parts[0].fragments.len()).map(fragment).collect(),
        }
    }
}

/// Adds up what the warps and the blocks that shared the keys found. Each warp of the cluster's
/// first block finishes some of the columns.
fn merge<'b>(block: &Block<'_, 'b>, outputs: &Accumulators<'b>) {
    let (&Block { builder, tiling, ref rows, .. }, totals) = (block, block.totals());
    let (thread, per_part) =
        (builder.builtin(Builtin::Thread), tiling.row_warps * tiling.warp_size);
    let slot = |number: Val<'b>, thread: Val<'b>| {
        let offset = (number * tiling.threads() + thread) * 4;
        builder.builtin(Builtin::Scratch).offset(offset, DType::F32)
    };
    let publish = |partial: &Partial<'b>| {
        builder.barrier();
        for (number, &value) in partial.fragments.iter().chain([&partial.summary]).enumerate() {
            slot(builder.index(number), thread).write(value);
        }
    };
    let summary = builder.pack(&[rows[0].max.get(), rows[1].max.get(), totals[0], totals[1]]);
    let own = Partial { summary, fragments: outputs.values().concat() };
    let count = own.fragments.len();
    let numbers: Vec<_> =
        (0..count).step_by(tiling.key_warps).map(|first| thread / per_part + first).collect();
    let finish = |Partial { summary, fragments }: Partial<'b>| {
        for (round, (&number, sum)) in numbers.iter().zip(fragments).enumerate() {
            let limit = (round + 1) * tiling.key_warps * FRAGMENT_COLUMNS;
            let totals = [2, 3].map(|lane| summary.lane(lane));
            block.finish(number * FRAGMENT_COLUMNS, limit, sum, totals);
        }
    };

    publish(&own);
    builder.barrier();
    let of_block = Partial::merged((0..tiling.key_warps).map(|part| {
        let read = |at| slot(at, thread % per_part + part * per_part).read(DType::F32, 4);
        let summary = read(builder.index(count));
        Partial { summary, fragments: numbers.iter().map(|n| read(n.min(count - 1))).collect() }
    }));
    if tiling.split == 1 {
        return finish(of_block);
    }
    publish(&of_block);
    builder.hopper(Hopper::ClusterBarrier);
    builder.when((builder.builtin(Builtin::Block) % tiling.split).eq(0), || {
        finish(Partial::merged((0..tiling.split).map(|peer| {
            let read = |at| slot(builder.index(at), thread).read_cluster(DType::F32, peer);
            let summary = read(numbers.len());
            Partial { summary, fragments: (0..numbers.len()).map(read).collect() }
        })));
    });
    // No block may exit while the first one still reads its shared memory.
    builder.hopper(Hopper::ClusterBarrier);
}
