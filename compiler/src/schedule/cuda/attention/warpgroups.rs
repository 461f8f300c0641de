//! Attention with `wgmma`. Each warpgroup takes 64 queries, and a block's warpgroups share each tile
//! of keys and values.
//!
//! The first product reads both factors from shared memory. The second takes the weights straight
//! from registers. The values run one tile behind the keys, so that the two products start together.

use kernym_format::DType;

use super::block::Block;
use super::mask::Masking;
use super::softmax::Softmax;
use super::tiling::AttentionTiling;
use crate::kir::hopper::{Hopper, Left, ProductForm, SLAB_ROWS, WARPGROUP};
use crate::kir::{Builtin, Directives, Val, Variable};
use crate::schedule::cuda::stage::TileShape;

/// A warpgroup's registers.
pub(super) struct Group<'a, 'b> {
    block: &'a Block<'a, 'b>,
    queries: Val<'b>,
    /// Whether the warp has any rows. One that has none skips the softmax.
    is_live: Val<'b>,
    masking: Masking<'a, 'b>,
    softmax: Softmax<'a, 'b>,
    scores: Vec<Variable<'b>>,
    outputs: Vec<Variable<'b>>,
}

/// The other blocks that are `resident` use the tensor cores during this one's softmax.
pub(super) fn emit<'b>(block: &Block<'_, 'b>, resident: usize) {
    let &Block { builder, shape, tiling, .. } = block;
    builder.directives.set(Directives {
        no_unroll: true,
        resident: Some(resident),
        ..Default::default()
    });
    let [query_tile, ..] = tiling.tiles(shape);
    // Each warpgroup's queries are a tile of their own, since `wgmma` takes panels of 64 rows.
    let (groups, slab) = (query_tile.rows / SLAB_ROWS, TileShape { rows: SLAB_ROWS, ..query_tile });
    let slab_at =
        |group: Val<'b>| builder.builtin(Builtin::Scratch).offset(group * slab.bytes(), DType::U8);
    for group in 0..groups {
        block.fetch_queries(slab, block.down * groups + group, slab_at(builder.index(group)));
    }
    let [first, end] = block.visible_tiles();
    let group = Group::new(block, slab_at(builder.builtin(Builtin::Thread) / WARPGROUP));
    let fetch_after = |tile: Val<'b>| {
        builder.when((tile + 1).lt(end), || block.fetch_keys(tile + 1, block.stage(tile + 1)[0]));
        block.fetch_values(tile, block.stage(tile)[1]);
        builder.commit_copies();
    };
    // After this, every warp can read what was fetched, and none still reads what came before it.
    let await_copies = |unfinished| {
        builder.wait_copies(unfinished);
        builder.hopper(Hopper::FenceProxyAsync);
        builder.barrier();
    };
    block.fetch_keys(first, block.stage(first)[0]);
    builder.commit_copies();
    fetch_after(first);
    await_copies(1);
    group.start_scores(block.stage(first)[0]);
    group.wait_scores();
    group.weigh_first(first);
    builder.for_range(first + 1, end, |tile| {
        await_copies(0);
        group.start_scores(block.stage(tile)[0]);
        group.start_outputs(block.stage(tile - 1)[1]);
        fetch_after(tile);
        group.wait_scores();
        group.wait_outputs();
        group.weigh(tile);
    });
    await_copies(0);
    group.start_outputs(block.stage(end - 1)[1]);
    group.wait_outputs();
    group.finish();
}

impl<'a, 'b> Group<'a, 'b> {
    pub fn new(block: &'a Block<'a, 'b>, queries: Val<'b>) -> Self {
        let builder = block.builder;
        let zeros = |columns: usize| -> Vec<_> {
            (0..SLAB_ROWS * columns / WARPGROUP)
                .map(|_| builder.variable(builder.float(0.0, 1)))
                .collect()
        };
        let [scores, outputs] =
            [block.tiling.keys(), AttentionTiling::multiplied(block.shape)[1]].map(zeros);
        let (masking, softmax) =
            (Masking::new(block, scores.clone()), Softmax::new(block, scores.clone()));
        let is_live = block.rows[0].scope.is_live().vote_any();
        Self { block, queries, is_live, masking, softmax, scores, outputs }
    }

    /// `tile` is the address of the keys.
    pub fn start_scores(&self, tile: Val<'b>) {
        let &Block { shape, tiling, .. } = self.block;
        let [depth, _] = AttentionTiling::multiplied(shape);
        let form =
            ProductForm { overwrites: true, ..ProductForm::new(tiling.arithmetic.dtype(), depth) };
        let slab = (Left::Shared(self.queries), &self.scores[..]);
        self.block.builder.multiply_tiles([slab], tile, form);
    }

    /// `tile` is the address of the values.
    pub fn start_outputs(&self, tile: Val<'b>) {
        let [.., values] = self.block.tiling.tiles(self.block.shape);
        let form = ProductForm { transposed: true, ..ProductForm::new(values.dtype, values.rows) };
        let slab = (Left::Registers(self.softmax.fragments()), &self.outputs[..]);
        self.block.builder.multiply_tiles([slab], tile, form);
    }

    pub fn wait_scores(&self) {
        self.block.builder.wait_products(0, &self.scores);
    }

    pub fn wait_outputs(&self) {
        self.block.builder.wait_products(0, &self.outputs);
    }

    /// Turns the products of the first `tile` into weights.
    pub fn weigh_first(&self, tile: Val<'b>) {
        self.block.builder.when(self.is_live, || {
            self.masking.apply(tile);
            self.softmax.start();
        });
    }

    /// The same for a later tile. Both products must have ended.
    pub fn weigh(&self, tile: Val<'b>) {
        self.block.builder.when(self.is_live, || {
            self.masking.apply(tile);
            self.softmax.advance(&self.outputs);
        });
    }

    pub fn finish(&self) {
        self.block.finish_all(&Vec::from_iter(self.outputs.iter().map(|sum| sum.get())));
    }
}
