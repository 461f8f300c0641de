//! What a block of attention does whichever instructions multiply: it finds its queries and the keys
//! that they see, keeps their online softmax, and stores their results.

use kernym_format::DType;

use super::tiling::{AttentionTiling, Engine};
use crate::dsl::{Expr, Var};
use crate::kir::{Builder, Builtin, Collective, Element, Val, Variable, math};
use crate::schedule::cuda::quad;
use crate::schedule::cuda::stage::{Source, TileShape};
use crate::schedule::cuda::warp::FRAGMENT;
use crate::schedule::structure::Attention;
use crate::schedule::structure::space::{Assignment, Strip};
use crate::schedule::template::launch::blocks::across_lanes;
use crate::schedule::template::softmax::{self, VisibleKeys};
use crate::schedule::template::{Emitter, Scope};
use crate::size::Size;

/// The threads that hold one row of a fragment.
pub(super) const QUAD: usize = 4;
/// This many blocks that read the same keys at once keep attention within the memory's bandwidth.
const MIN_SHARING_BLOCKS: usize = 4;

pub(super) struct Block<'a, 'b> {
    pub builder: &'b Builder,
    pub shape: &'a Attention,
    pub tiling: &'a AttentionTiling,
    /// Which tile of queries it has.
    pub down: Val<'b>,
    /// The two rows that this thread has in each fragment.
    pub rows: [OnlineSoftmax<'b>; 2],
    kernel: &'b Emitter<'b>,
    result: &'a Assignment,
    /// It has the batch.
    pub scope: Scope<'b>,
}

/// The softmax so far for one row.
pub(super) struct OnlineSoftmax<'b> {
    pub scope: Scope<'b>,
    pub max: Variable<'b>,
    /// This thread's part of the sum.
    pub total: Variable<'b>,
}

impl<'a, 'b> Block<'a, 'b> {
    /// For a launch with a block for each tile of queries. It waits for the inputs.
    pub fn of_launch(
        kernel: &'b Emitter<'b>,
        shape: &'a Attention,
        result: &'a Assignment,
        tiling: &'a AttentionTiling,
    ) -> Self {
        let (batch, down) =
            locate(kernel.builder.builtin(Builtin::Block) / tiling.split, shape, tiling);
        let scope = kernel.scope().with(shape.batch, batch);
        if tiling.split > 1 {
            prefetch(kernel, &scope, shape, tiling);
        }
        kernel.await_inputs();
        Self::new(kernel, shape, result, tiling, (batch, down))
    }

    pub fn new(
        kernel: &'b Emitter<'b>,
        shape: &'a Attention,
        result: &'a Assignment,
        tiling: &'a AttentionTiling,
        (batch, down): (Val<'b>, Val<'b>),
    ) -> Self {
        let (builder, warp_size) = (kernel.builder, tiling.warp_size);
        let (thread, scope) =
            (builder.builtin(Builtin::Thread), kernel.scope().with(shape.batch, batch));
        let (first_row, lane) = (down * tiling.rows(), thread % warp_size);
        let rows = [0, 8].map(|half: usize| {
            let row =
                first_row + thread / warp_size % tiling.row_warps * FRAGMENT + lane / QUAD + half;
            let scope = scope.with_clamped(shape.row, row, tiling.row_tiles(shape) * tiling.rows());
            let [max, total] =
                [f64::NEG_INFINITY, 0.0].map(|start| builder.variable(builder.float(start, 1)));
            OnlineSoftmax { scope, max, total }
        });
        Self { builder, shape, tiling, down, rows, kernel, result, scope }
    }

    /// The first tile of keys that its queries need, and the one after the last. Every warp looks at
    /// all the rows, so that the warps agree without a barrier.
    pub fn visible_tiles(&self) -> [Val<'b>; 2] {
        let &Self { builder, shape, tiling, down, ref scope, .. } = self;
        let warp_size = tiling.warp_size;
        let (first_row, lane) =
            (down * tiling.rows(), builder.builtin(Builtin::Thread) % warp_size);
        let last_row = (first_row + (tiling.rows() - 1)).min(shape.row.extent - 1);
        let of_row = |offset: usize| {
            let row = (first_row + lane + offset).min(last_row);
            VisibleKeys::of_row(shape, &mut scope.with(shape.row, row))
        };
        let mut visible = of_row(0);
        if shape.is_masked_by_row() {
            visible = (warp_size..tiling.rows())
                .step_by(warp_size)
                .map(of_row)
                .fold(visible, VisibleKeys::merged);
            visible.to_any = across_warp(visible.to_any, [Collective::Min, Collective::Max]);
        }
        visible.tiles(tiling.keys(), tiling.key_tiles(shape))
    }

    /// The keys that each of the thread's two rows sees.
    pub fn visible_to_rows(&self) -> [VisibleKeys<'b>; 2] {
        self.rows.each_ref().map(|row| VisibleKeys::of_row(self.shape, &mut row.scope.clone()))
    }

    /// Starts to copy tile `number` of the queries to shared memory.
    pub fn fetch_queries(&self, tile: TileShape, number: Val<'b>, to: Val<'b>) {
        let (shape, tiling) = (self.shape, self.tiling);
        let source = Source::new(&shape.queries, shape.row, shape.depth);
        self.fetch(source.padded_to(tiling.row_tiles(shape) * tiling.rows()), tile, number, to);
    }

    pub fn fetch_keys(&self, number: Val<'b>, to: Val<'b>) {
        self.fetch_along_keys(
            &self.shape.keys,
            self.shape.depth,
            self.tiling.tiles(self.shape)[1],
            number,
            to,
        );
    }

    pub fn fetch_values(&self, number: Val<'b>, to: Val<'b>) {
        self.fetch_along_keys(
            &self.shape.values,
            self.shape.column,
            self.tiling.tiles(self.shape)[2],
            number,
            to,
        );
    }

    fn fetch_along_keys(
        &self,
        expr: &Expr,
        inner: Var,
        tile: TileShape,
        number: Val<'b>,
        to: Val<'b>,
    ) {
        let source = Source::new(expr, self.shape.key, inner).read_once(self.tiling.streams_keys());
        self.fetch(source.padded_to(self.tiling.padded_keys(self.shape)), tile, number, to);
    }

    fn fetch(&self, source: Source, tile: TileShape, number: Val<'b>, to: Val<'b>) {
        let position = [number, self.builder.index(0)];
        source.stage(self.kernel, &self.scope, tile, position, to, self.tiling.threads());
    }

    /// Where the keys and the values of `step` are in shared memory. The queries come before them.
    pub fn stage(&self, step: Val<'b>) -> [Val<'b>; 2] {
        let [queries, keys, values] = self.tiling.tiles(self.shape).map(TileShape::bytes);
        let offset = step % self.tiling.stages(self.shape) * (keys + values) + queries;
        let start = self.builder.builtin(Builtin::Scratch).offset(offset, DType::U8);
        [start, start.offset(keys, DType::U8)]
    }

    /// The sum of each row's weights.
    pub fn totals(&self) -> [Val<'b>; 2] {
        self.rows.each_ref().map(|row| across_lanes(row.total.get(), QUAD, |a, b| a + b))
    }

    /// Stores the fragment of weighted sums whose columns start at `first`, and end before `limit`.
    pub fn finish(&self, first: Val<'b>, limit: usize, sum: Val<'b>, totals: [Val<'b>; 2]) {
        let strip = Strip::new(self.shape.column, 2);
        let result = self.result.map(|expr| strip.apply(expr));
        let step = first / 2 + self.builder.builtin(Builtin::Thread) % QUAD;
        for (half, (row, total)) in self.rows.iter().zip(totals).enumerate() {
            let value =
                softmax::normalise(self.shape, sum.shuffle([2 * half, 2 * half + 1]), total);
            row.scope.at_vector(strip, step, Size::of(limit / 2)).finish(&result, value);
        }
    }

    /// Stores all the fragments of a warp's weighted sums. Each thread takes its pairs from two at once.
    pub fn finish_all(&self, sums: &[Val<'b>]) {
        let (strip, totals) = (Strip::new(self.shape.column, 4), self.totals());
        let result = self.result.map(|expr| strip.apply(expr));
        let count = self.shape.column.extent.get().div_ceil(QUAD * strip.lanes);
        for (number, two) in sums.chunks(8).take(count).enumerate() {
            let step = quad::position(self.builder, strip.lanes) + number * QUAD;
            for (half, (row, total)) in self.rows.iter().zip(totals).enumerate() {
                let pairs = [0, 4].map(|first| [two[first + 2 * half], two[first + 2 * half + 1]]);
                let value = softmax::normalise(self.shape, quad::regroup(&pairs), total);
                row.scope
                    .at_vector(strip, step, Size::of((number + 1) * QUAD))
                    .finish(&result, value);
            }
        }
    }
}

/// Merges the first keys of the warp's ranges, and their ends.
pub(super) fn across_warp(range: [Val; 2], merge: [Collective; 2]) -> [Val; 2] {
    [0, 1].map(|end| range[end].to(DType::I32).across_warp(merge[end]).cast(Element::Index))
}

/// Has L2 fetch a block's first keys and values while earlier kernels still run. Keys that are split
/// among blocks are usually a cache, which nothing has touched since the previous run.
fn prefetch<'b>(
    kernel: &Emitter<'b>,
    scope: &Scope<'b>,
    shape: &Attention,
    tiling: &AttentionTiling,
) {
    let (builder, [_, keys, values]) = (kernel.builder, tiling.tiles(shape));
    let part = builder.builtin(Builtin::Block) % tiling.split;
    builder.repeat(tiling.stages(shape), 0, |step| {
        let position = [step * tiling.split + part, builder.index(0)];
        for (expr, inner, tile) in
            [(&shape.keys, shape.depth, keys), (&shape.values, shape.column, values)]
        {
            Source::new(expr, shape.key, inner).prefetch(
                kernel,
                scope,
                tile,
                position,
                tiling.threads(),
            );
        }
    });
}

/// The batch and the tile of queries of the block with this `number`.
///
/// Under a causal mask, later queries see more keys. They start first, so that short blocks fill the
/// end of the launch. That order runs over as many heads at a time as keep their keys and values in L2.
/// Persistent blocks move through the keys together, so it is enough that a few of them share each head.
pub(super) fn locate<'b>(
    number: Val<'b>,
    shape: &Attention,
    tiling: &AttentionTiling,
) -> (Val<'b>, Val<'b>) {
    let tiles = tiling.row_tiles(shape);
    if !shape.is_masked_by_row() {
        return (number / tiles, number % tiles);
    }
    let head_bytes = (shape.key.extent * (shape.depth.extent + shape.column.extent)).example()
        * tiling.arithmetic.dtype().size();
    let (device, is_persistent) =
        (&number.builder.device, matches!(tiling.engine, Engine::Persistent { .. }));
    let most = if is_persistent {
        device.cores / MIN_SHARING_BLOCKS
    } else {
        device.l2_bytes / 3 / head_bytes.max(1)
    };
    let most = most.clamp(1, shape.batch.extent.example().max(1));
    let heads = (1..=most).rfind(|&heads| shape.batch.extent.is_multiple_of(heads)).unwrap_or(1);
    let (section, rank) = (number / (tiles * heads), number / heads % tiles);
    let mut down = number.like(tiles - 1) - rank;
    if is_persistent {
        // Every other section counts up, so that lengths never jump. The last counts down.
        down = ((number.like(shape.batch.extent / heads) - section) % 2).eq(0).select(rank, down);
    }
    (section * heads + number % heads, by_position(down, tiles, shape.grouped_heads))
}

/// The tile of queries at `rank`, if the `tiles` of so many `heads` are sorted by their position
/// within a head. Where heads do not have whole tiles, the first ones are taken to have one more.
fn by_position(rank: Val, tiles: Size, heads: usize) -> Val {
    let (head, [each, spare]) = (rank % heads, [tiles / heads, tiles % heads]);
    head * each + head.min(spare) + rank / heads
}

impl<'b> OnlineSoftmax<'b> {
    /// Takes in a tile of the row's scores, which come in pairs. Gives their weights, and the factor
    /// that rescales everything that was summed before.
    pub fn update(&self, scores: &[Val<'b>]) -> (Vec<Val<'b>>, Val<'b>) {
        let old = self.max.get();
        let own = scores.iter().fold(old.splat(2), |max, &score| math::greater(score, max));
        let new = across_lanes(own.fold_lanes(math::greater), QUAD, math::greater);
        self.max.set(new);
        let shift = softmax::shift(new);
        let weights: Vec<_> = scores.iter().map(|&score| math::exp(score - shift)).collect();
        let rescale = math::exp(old - shift);
        let sum = weights[1..].iter().fold(weights[0], |sum, &weight| sum + weight);
        self.total.set(self.total.get().mul_add(rescale, sum.fold_lanes(|a, b| a + b)));
        (weights, rescale)
    }
}
