//! Attention with `wgmma`. Each warpgroup takes 64 queries, and a block's warpgroups share each tile
//! of keys and values.
//!
//! The first product reads both factors from shared memory. The second takes the weights straight
//! from registers. Both are asynchronous, so the softmax of one tile can overlap the second product
//! of the tile before it.

use kernym_format::DType;

use super::block::{Block, QUAD};
use crate::dsl::Expr;
use crate::kir::hopper::{Hopper, INSTRUCTION_DEPTH, Left, ProductForm, SLAB_ROWS, WARPGROUP};
use crate::kir::{Builtin, Directives, Val, Variable};
use crate::schedule::cuda::stage::TileShape;
use crate::schedule::cuda::warp::FRAGMENT_COLUMNS;
use crate::schedule::structure::space::Strip;
use crate::schedule::template::softmax::VisibleKeys;

/// A warpgroup's registers. In both lists, element `4f + 2h + c` is column `c` of the thread's pair, in
/// its row `h` of fragment `f`.
pub(super) struct Group<'a, 'b> {
    block: &'a Block<'a, 'b>,
    visible: VisibleKeys<'b>,
    queries: Val<'b>,
    scores: Vec<Variable<'b>>,
    outputs: Vec<Variable<'b>>,
}

/// The softmax of one tile.
pub(super) struct Weights<'b> {
    /// Pairs of them, for each of the thread's two rows.
    rows: [Vec<Val<'b>>; 2],
    rescales: [Val<'b>; 2],
}

pub(super) fn emit<'b>(block: &Block<'_, 'b>, overlaps: bool, resident: usize) {
    let &Block { builder, shape, tiling, .. } = block;
    builder.directives.set(Directives {
        no_unroll: true,
        resident: Some(resident),
        ..Default::default()
    });
    let [query_tile, key_tile, _] = tiling.tiles(shape);
    // Each warpgroup's queries are a tile of their own, since `wgmma` takes panels of 64 rows.
    let (groups, slab) = (query_tile.rows / SLAB_ROWS, TileShape { rows: SLAB_ROWS, ..query_tile });
    let slab_at =
        |group: Val<'b>| builder.builtin(Builtin::Scratch).offset(group * slab.bytes(), DType::U8);
    for group in 0..groups {
        block.fetch_queries(slab, block.down * groups + group, slab_at(builder.index(group)));
    }
    let visible = block.visible_keys();
    let group = Group::new(block, visible, slab_at(builder.builtin(Builtin::Thread) / WARPGROUP));
    let tiles = visible.tiles(key_tile.rows, tiling.key_tiles(shape));
    if overlaps {
        group.overlapped(tiles)
    } else {
        group.in_sequence(tiles)
    }
    group.finish();
}

impl Weights<'_> {
    /// Keeps LLVM from sinking the exponentials below the wait that they are meant to overlap.
    fn pinned(mut self) -> Self {
        self.rows.iter_mut().flatten().for_each(|pair| *pair = pair.optimization_barrier());
        self
    }
}

impl<'a, 'b> Group<'a, 'b> {
    pub fn new(block: &'a Block<'a, 'b>, visible: VisibleKeys<'b>, queries: Val<'b>) -> Self {
        let (builder, [_, keys, values]) = (block.builder, block.tiling.tiles(block.shape));
        let zeros = |columns: usize| {
            (0..SLAB_ROWS * columns / WARPGROUP)
                .map(|_| builder.variable(builder.float(0.0, 1)))
                .collect()
        };
        Self { block, visible, queries, scores: zeros(keys.rows), outputs: zeros(values.width) }
    }

    pub fn finish(&self) {
        self.block.finish_all(&Vec::from_iter(self.outputs.iter().map(|sum| sum.get())));
    }

    /// Waits until at most so many later products are `unfinished`.
    pub fn wait_scores(&self, unfinished: usize) {
        self.block.builder.wait_products(unfinished, &self.scores);
    }

    pub fn wait_outputs(&self) {
        self.block.builder.wait_products(0, &self.outputs);
    }

    /// Each product is waited for at once. This takes fewer registers, so that a second block can use
    /// the tensor cores during this one's softmax.
    fn in_sequence(&self, [first, end]: [Val<'b>; 2]) {
        let (block, builder) = (self.block, self.block.builder);
        let fetch = |tile: Val<'b>| {
            let [keys, values] = block.stage(tile);
            block.fetch_keys(tile, keys);
            block.fetch_values(tile, values);
        };
        fetch(first);
        builder.commit_copies();
        builder.for_range(first, end, |tile| {
            self.await_copies();
            self.start_scores(block.stage(tile)[0]);
            builder.when((tile + 1).lt(end), || fetch(tile + 1));
            builder.commit_copies();
            self.wait_scores(0);
            let weights = self.softmax(tile);
            self.rescale(&weights);
            self.start_outputs(block.stage(tile)[1], self.fragments(&weights));
            self.wait_outputs();
        });
    }

    /// The values run one tile behind the keys, so that their product overlaps the softmax.
    fn overlapped(&self, [first, end]: [Val<'b>; 2]) {
        let (block, builder) = (self.block, self.block.builder);
        let fetch_after = |tile: Val<'b>| {
            builder
                .when((tile + 1).lt(end), || block.fetch_keys(tile + 1, block.stage(tile + 1)[0]));
            block.fetch_values(tile, block.stage(tile)[1]);
            builder.commit_copies();
        };
        block.fetch_keys(first, block.stage(first)[0]);
        builder.commit_copies();
        fetch_after(first);
        builder.wait_copies(1);
        builder.hopper(Hopper::FenceProxyAsync);
        builder.barrier();
        self.start_scores(block.stage(first)[0]);
        self.wait_scores(0);
        let fragments = self.fragments(&self.softmax(first));
        let previous: Vec<_> =
            fragments.into_iter().map(|fragment| builder.variable(fragment)).collect();
        let previous_fragments = || previous.iter().map(|fragment| fragment.get()).collect();

        builder.for_range(first + 1, end, |tile| {
            self.await_copies();
            self.start_scores(block.stage(tile)[0]);
            self.start_outputs(block.stage(tile - 1)[1], previous_fragments());
            fetch_after(tile);
            self.wait_scores(1);
            let weights = self.softmax(tile).pinned();
            self.wait_outputs();
            self.rescale(&weights);
            previous
                .iter()
                .zip(self.fragments(&weights))
                .for_each(|(to, fragment)| to.set(fragment));
        });
        self.await_copies();
        self.start_outputs(block.stage(end - 1)[1], previous_fragments());
        self.wait_outputs();
    }

    /// After this, every warp can read all that was fetched, and none still reads what came before it.
    fn await_copies(&self) {
        let builder = self.block.builder;
        builder.wait_copies(0);
        builder.hopper(Hopper::FenceProxyAsync);
        builder.barrier();
    }

    /// `tile` is the address of the keys.
    pub fn start_scores(&self, tile: Val<'b>) {
        let &Block { shape, tiling, .. } = self.block;
        let depth = shape.depth.extent.get().next_multiple_of(INSTRUCTION_DEPTH);
        let form =
            ProductForm { overwrites: true, ..ProductForm::new(tiling.arithmetic.dtype(), depth) };
        let slab = (Left::Shared(self.queries), &self.scores[..]);
        self.block.builder.multiply_tiles([slab], tile, form);
    }

    /// `tile` is the address of the values.
    pub fn start_outputs(&self, tile: Val<'b>, weights: Vec<Val<'b>>) {
        let [.., values] = self.block.tiling.tiles(self.block.shape);
        let form = ProductForm { transposed: true, ..ProductForm::new(values.dtype, values.rows) };
        let slab = (Left::Registers(weights), &self.outputs[..]);
        self.block.builder.multiply_tiles([slab], tile, form);
    }

    /// The thread's pairs of scores in one of its rows.
    fn pairs(&self, half: usize) -> impl Iterator<Item = [Variable<'b>; 2]> {
        self.scores.chunks(4).map(move |fragment| [fragment[2 * half], fragment[2 * half + 1]])
    }

    /// The mask is computed only for a tile that it cuts through. If the score of a visible key is just
    /// a multiple of the product, that factor is left for the exponential, where it is free.
    pub fn softmax(&self, tile: Val<'b>) -> Weights<'b> {
        let &Block { builder, shape, tiling, ref rows, .. } = self.block;
        let (scale, keys) = (shape.scale(), tiling.keys_per_warp);
        let is_whole = match shape.mask.is_none() && shape.key.extent.is_multiple_of(keys) {
            true => builder.boolean(true),
            false => self.visible.covers(tile, keys),
        };
        if scale.is_none() {
            builder.when(is_whole, || self.apply(shape.visible_score(), tile, true));
        }
        let score = scale.map_or(shape.score.clone(), |scale| &shape.score * scale.recip());
        builder.when(!is_whole, || self.apply(&score, tile, false));

        let [(upper, upper_rescale), (lower, lower_rescale)] = [0, 1].map(|half| {
            let pairs = self.pairs(half).map(|pair| builder.pack(&pair.map(Variable::get)));
            rows[half].update(&pairs.collect::<Vec<_>>(), scale.unwrap_or(1.0))
        });
        Weights { rows: [upper, lower], rescales: [upper_rescale, lower_rescale] }
    }

    /// Replaces each product by its `score`. Unless the tile `is_whole`, any keys that are past the
    /// last are hidden.
    fn apply(&self, score: &Expr, tile: Val<'b>, is_whole: bool) {
        let &Block { builder, shape, tiling, ref rows, .. } = self.block;
        let strip = Strip::new(shape.key, 2);
        let score = strip.apply(score);
        let first = tile * (tiling.keys_per_warp / 2) + builder.builtin(Builtin::Thread) % QUAD;
        for (half, row) in rows.iter().enumerate() {
            for (number, pair) in self.pairs(half).enumerate() {
                let step = first + number * QUAD;
                let scope = match is_whole {
                    true => row.scope.at_whole_vector(strip, step),
                    false => row.scope.at_vector(strip, step, tiling.padded_keys(shape) / 2),
                };
                let value = scope.filled(&score, builder.pack(&pair.map(Variable::get)));
                let value = scope.or_else(value, value.like(f64::NEG_INFINITY));
                pair.iter().enumerate().for_each(|(lane, to)| to.set(value.lane(lane)));
            }
        }
    }

    pub fn rescale(&self, weights: &Weights<'b>) {
        for (n, sum) in self.outputs.iter().enumerate() {
            sum.set(sum.get() * weights.rescales[n % 4 / 2]);
        }
    }

    /// Two fragments of sums are laid out exactly as one of a left factor.
    pub fn fragments(&self, Weights { rows: [upper, lower], .. }: &Weights<'b>) -> Vec<Val<'b>> {
        let (builder, dtype) = (self.block.builder, self.block.tiling.arithmetic.dtype());
        let pairs: Vec<_> = upper.iter().zip(lower).flat_map(|(a, b)| [a, b]).collect();
        let fragment = |pairs: &[&Val<'b>]| {
            let lanes: Vec<_> =
                pairs.iter().flat_map(|pair| [pair.lane(0), pair.lane(1)]).collect();
            builder.pack(&lanes).encode(dtype)
        };
        pairs.chunks(2 * INSTRUCTION_DEPTH / FRAGMENT_COLUMNS).map(fragment).collect()
    }
}
