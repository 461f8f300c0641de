//! Attention as a persistent, warp-specialised kernel, in the manner of FlashAttention-3.
//!
//! Each multiprocessor has one block, which takes one tile of queries after another. A producer warp
//! copies queries, keys and values with TMA, each through a ring of its own. The consumer warpgroups
//! take turns at the tensor cores, so that one's softmax runs during another's products.

use kernym_format::DType;

use super::Attention;
use super::block::{Block, locate};
use super::warpgroups::Group;
use crate::kir::hopper::{SLAB_ROWS, TILE_DEPTH};
use crate::kir::{Builtin, Directives, Val};
use crate::schedule::cuda::stage::{Source, TileShape};
use crate::schedule::cuda::tma::{Matrix, Ring, SharedMemory, Turns, WARPS_PER_GROUP};
use crate::schedule::structure;
use crate::schedule::template::Emitter;

/// The queries, the keys and the values.
pub(super) fn sources(shape: &structure::Attention) -> [Source; 3] {
    [
        Source::new(&shape.queries, shape.row, shape.depth),
        Source::new(&shape.keys, shape.key, shape.depth),
        Source::new(&shape.values, shape.key, shape.column),
    ]
}

/// Each of the [`sources`] with the rows of one of its copies, if TMA can address them all.
pub(super) fn matrices(shape: &structure::Attention, keys: usize) -> Option<[(Matrix, usize); 3]> {
    let ([queries, key_source, values], of) =
        (sources(shape), |it, rows| Some((Matrix::of(&it, rows)?, rows)));
    Some([of(queries, SLAB_ROWS)?, of(key_source, keys)?, of(values, keys)?])
}

/// What the warps of one block share.
struct Pipeline<'a, 'b> {
    kernel: &'b Emitter<'b>,
    attention: &'a Attention,
    queries: Ring<'b>,
    keys: Ring<'b>,
    values: Ring<'b>,
    turns: Turns<'b>,
}

/// One tile of queries.
struct Round<'a, 'b> {
    number: Val<'b>,
    block: Block<'a, 'b>,
    /// The first tile of keys that it needs, and the one after the last.
    tiles: [Val<'b>; 2],
    /// The position of the first in the rings.
    position: Val<'b>,
}

pub(super) fn emit<'b>(
    kernel: &'b Emitter<'b>,
    attention: &Attention,
    [query_stages, stages]: [usize; 2],
) {
    let (builder, Attention { shape, tiling, .. }) = (kernel.builder, attention);
    builder.directives.set(Directives { no_unroll: true, resident: Some(1), ..Default::default() });
    let (groups, [queries, keys, values]) =
        (tiling.row_warps / WARPS_PER_GROUP, tiling.tiles(shape).map(TileShape::bytes));
    let mut shared = SharedMemory::new(builder, tiling.shared_bytes(shape), 1);
    let pipeline = Pipeline {
        kernel,
        attention,
        queries: shared.ring(query_stages, queries, groups),
        keys: shared.ring(stages, keys, groups),
        values: shared.ring(stages, values, groups),
        turns: shared.turns(groups),
    };
    shared.synchronise();
    kernel.await_inputs();
    builder.role(tiling.row_warps..tiling.row_warps + 1, |_| pipeline.produce());
    builder.role(0..tiling.row_warps, |warp| {
        pipeline.for_each_round(|round| pipeline.consume(round, warp / WARPS_PER_GROUP))
    });
}

impl<'a, 'b> Pipeline<'a, 'b> {
    /// Tiles of queries are dealt to the blocks forwards and then backwards. Under a causal mask they
    /// come longest first, so that evens out the blocks' work.
    fn for_each_round(&self, body: impl FnOnce(&Round<'a, 'b>)) {
        let (builder, Attention { shape, result, tiling }) = (self.kernel.builder, self.attention);
        let (own, cores) = (builder.builtin(Builtin::Block), builder.device.cores);
        let (all, position) =
            (builder.index(tiling.blocks(shape)), builder.variable(builder.index(0)));
        let dealt = |round: Val<'b>| {
            round * cores + (round % 2).eq(0).select(own, own.like(cores - 1) - own)
        };
        let whole = all / cores;
        builder.for_range(
            builder.index(0),
            dealt(whole).lt(all).select(whole + 1, whole),
            |number| {
                let block = Block::new(
                    self.kernel,
                    shape,
                    result,
                    tiling,
                    locate(dealt(number), shape, tiling),
                );
                let tiles @ [first, end] = block.visible_tiles();
                body(&Round { number, block, tiles, position: position.get() });
                position.set(position.get() + (end - first));
            },
        );
    }

    fn produce(&self) {
        let (builder, Attention { shape, tiling, .. }) = (self.kernel.builder, self.attention);
        let matrices = matrices(shape, tiling.keys()).expect("the tiling was offered");
        let [queries, keys, values] = matrices.map(|(it, rows)| it.copier(self.kernel, rows));
        let ([_, key_panels, value_panels], zero) =
            (tiling.tiles(shape).map(|tile| tile.width / TILE_DEPTH), builder.index(0));
        self.for_each_round(
            |&Round { number, ref block, tiles: [first, end], position, .. }| {
                let groups = tiling.row_warps / WARPS_PER_GROUP;
                self.queries.fill(number, |to| {
                    for group in 0..groups {
                        let to = to.moved(builder.index(group * self.slab_bytes()));
                        queries.copy(
                            &block.scope,
                            [block.down * groups + group, zero],
                            key_panels,
                            to,
                        );
                    }
                });
                builder.for_range(first, end, |tile| {
                    let position = position + (tile - first);
                    self.keys
                        .fill(position, |to| keys.copy(&block.scope, [tile, zero], key_panels, to));
                    self.values.fill(position, |to| {
                        values.copy(&block.scope, [tile, zero], value_panels, to)
                    });
                });
            },
        );
    }

    /// The size of one warpgroup's queries.
    fn slab_bytes(&self) -> usize {
        let Attention { shape, tiling, .. } = self.attention;
        TileShape { rows: SLAB_ROWS, ..tiling.tiles(shape)[0] }.bytes()
    }

    /// The values run one tile behind the keys, so that a turn has one product of each kind.
    fn consume(&self, round: &Round<'a, 'b>, group: Val<'b>) {
        let (builder, &Round { number, ref block, tiles: [first, end], position }) =
            (self.kernel.builder, round);
        let queries = self.queries.wait(number).offset(group * self.slab_bytes(), DType::U8);
        let sums = Group::new(block, queries);
        let end_turn = |position| {
            self.turns.pass(group);
            sums.wait_scores();
            self.keys.release(position);
        };
        let end_outputs = |position| {
            sums.wait_outputs();
            self.values.release(position);
        };
        self.turns.take(group, position);
        sums.start_scores(self.keys.wait(position));
        end_turn(position);
        sums.weigh_first(first);
        builder.for_range(first + 1, end, |tile| {
            let position = position + (tile - first);
            self.turns.take(group, position);
            sums.start_scores(self.keys.wait(position));
            sums.start_outputs(self.values.wait(position - 1));
            end_turn(position);
            end_outputs(position - 1);
            sums.weigh(tile);
        });
        self.queries.release(number);
        let last = position + (end - first) - 1;
        sums.start_outputs(self.values.wait(last));
        end_outputs(last);
        sums.finish();
    }
}
