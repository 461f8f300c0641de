//! The online softmax of a warpgroup's scores, with a maximum that lags.
//!
//! A row's weights are relative to the greatest score of some earlier tile, which is replaced only when
//! a weight would no longer fit in a half. So the softmax can *speculate*: it takes a tile's exponentials
//! without looking for their maximum, and does the tile again if their sum is too large.
//!
//! Both paths give the same bits, so a row's result never depends on the other rows of its warp.
//!
//! A row's largest weight is not exactly one, so it is rounded like the others. The totals therefore add
//! the rounded weights, and the error of a weight that dominates its row cancels in the division.

use std::f64::consts::LOG2_E;

use kernym_format::DType;

use super::block::{Block, QUAD};
use crate::kir::{Val, Variable, math};
use crate::schedule::template::launch::blocks::across_lanes;
use crate::schedule::template::softmax;

/// What a thread has of one fragment of a left factor.
const FRAGMENT_WEIGHTS: usize = 8;
/// The binary logarithm of the largest weight over the maximum's own. An `f16` reaches almost 16.
const HEADROOM: f64 = 14.5;
/// Weights whose sum is less than this are all within the headroom.
const SAFE_SUM: f64 = 16384.0;
/// After a tile with a weight whose logarithm is above this, speculation would probably fail.
const STEADY: f64 = 8.0;
/// A multiply-add subtracts a maximum that was rounded after scaling. Up to this size, that moves
/// the weights by far less than rounding them to halves does.
const MAX_FOLDED: f64 = 1024.0;

/// A thread's two rows. Score `4f + 2h + c` is column `c` of its pair in row `h` of fragment `f`.
pub(super) struct Softmax<'a, 'b> {
    block: &'a Block<'a, 'b>,
    scores: Vec<Variable<'b>>,
    fragments: Vec<Variable<'b>>,
    /// From a score to the binary logarithm of its weight.
    factor: f64,
    /// The binary logarithm of the maximum's own weight. Values of `bf16` may be so large that a weight
    /// above one would overflow their sum, and weights of `bf16` have the range to start lower.
    base: f64,
    /// Whether all the warp's rows can take the next tile without [`Self::follow`].
    is_steady: Variable<'b>,
}

impl<'a, 'b> Softmax<'a, 'b> {
    pub fn new(block: &'a Block<'a, 'b>, scores: Vec<Variable<'b>>) -> Self {
        let (builder, factor) = (block.builder, block.shape.scale().unwrap_or(1.0) * LOG2_E);
        let is_steady = builder.variable(builder.boolean(false));
        let dtype = block.tiling.arithmetic.dtype();
        let base = if dtype == DType::Bf16 { -HEADROOM.ceil() } else { 0.0 };
        let zeros = builder.float(0.0, FRAGMENT_WEIGHTS).encode(dtype);
        let fragments = scores.chunks(FRAGMENT_WEIGHTS).map(|_| builder.variable(zeros)).collect();
        Self { block, scores, fragments, factor, base, is_steady }
    }

    /// Weighs the first tile.
    pub fn start(&self) {
        self.follow();
        self.add_to_totals(self.weigh());
    }

    /// Weighs a later tile, and rescales the `outputs` if a maximum rises.
    pub fn advance(&self, outputs: &[Variable<'b>]) {
        let builder = self.block.builder;
        let (sums, has_failed) =
            (builder.variable(builder.float(0.0, 2)), builder.variable(builder.boolean(true)));
        builder.when(self.is_steady.get(), || {
            sums.set(self.weigh());
            let is_safe = sums.get().fold_lanes(|a, b| a + b).lt(SAFE_SUM * self.base.exp2());
            has_failed.set((!is_safe).vote_any());
        });
        builder.when(has_failed.get(), || {
            let factors = self.follow();
            for (n, sum) in outputs.iter().enumerate() {
                sum.set(sum.get() * factors[n % 4 / 2]);
            }
            sums.set(self.weigh());
        });
        self.add_to_totals(sums.get());
    }

    /// The last tile's weights, as the left factor of a product.
    pub fn fragments(&self) -> Vec<Val<'b>> {
        self.fragments.iter().map(|fragment| fragment.get()).collect()
    }

    fn pairs(&self, half: usize) -> impl Iterator<Item = Val<'b>> {
        let pair = move |four: &[Variable<'b>]| [four[2 * half].get(), four[2 * half + 1].get()];
        self.scores.chunks(4).map(move |four| self.block.builder.pack(&pair(four)))
    }

    /// What to add to a row's scaled scores, and whether that is too large to be added so.
    fn offset(&self, half: usize) -> (Val<'b>, Val<'b>) {
        let offset = self.block.rows[half].max.get() * -self.factor;
        (offset, offset.abs().gt(MAX_FOLDED))
    }

    /// Raises the maximum of each row that needs it, and subtracts a large one from the scores at once.
    /// Gives the factors for all that the two rows summed before.
    fn follow(&self) -> [Val<'b>; 2] {
        let &Block { builder, ref rows, .. } = self.block;
        let mut is_climbing = builder.boolean(false);
        let factors = [0, 1].map(|half| {
            let own = self.pairs(half).reduce(math::greater).expect("a tile has keys");
            let top = across_lanes(own.fold_lanes(math::greater), QUAD, math::greater);
            let (row, old) = (&rows[half], rows[half].max.get());
            let rise = (top - old) * self.factor;
            let is_raised = rise.gt(HEADROOM);
            let factor = is_raised.select(math::fast_exp2(rise * -1.0), 1.0);
            row.max.set(is_raised.select(top, old));
            row.total.set(row.total.get() * factor);
            is_climbing = is_climbing | (rise.gt(STEADY) & !old.eq(f64::NEG_INFINITY));
            factor
        });
        // A row that has seen no key yet counts as large.
        let are_large = [0, 1].map(|half| self.offset(half).1);
        let is_any_large = (are_large[0] | are_large[1]).vote_any();
        self.is_steady.set(!(is_any_large | is_climbing.vote_any()));
        builder.when(is_any_large, || {
            let shifts = [0, 1]
                .map(|half| are_large[half].select(softmax::shift(rows[half].max.get()), 0.0));
            for (n, score) in self.scores.iter().enumerate() {
                score.set(score.get() - shifts[n % 4 / 2]);
            }
        });
        factors
    }

    /// Puts the weights in their fragments, and gives the thread's sum of those for each row.
    fn weigh(&self) -> Val<'b> {
        let Block { builder, tiling, .. } = self.block;
        let rows: [Vec<_>; 2] = [0, 1].map(|half| {
            let (offset, is_large) = self.offset(half);
            let offset = (!is_large).select(offset, 0.0);
            let offset = if self.base == 0.0 { offset } else { offset + self.base }.splat(2);
            let weight = |pair: Val<'b>| math::fast_exp2(pair.mul_add(self.factor, offset));
            self.pairs(half).map(weight).collect()
        });
        // Two fragments of sums are laid out exactly as one of a left factor.
        let pairs = rows[0].iter().zip(&rows[1]).flat_map(|(upper, lower)| [upper, lower]);
        let weights = Vec::from_iter(pairs.flat_map(|pair| [pair.lane(0), pair.lane(1)]));
        let (dtype, mut rounded) = (tiling.arithmetic.dtype(), Vec::new());
        for (fragment, weights) in self.fragments.iter().zip(weights.chunks(FRAGMENT_WEIGHTS)) {
            // Without the barrier, LLVM rounds each weight by itself, and packing them costs more.
            let words = builder.pack(weights).encode(dtype).bitcast(DType::F32);
            let words = words.optimization_barrier();
            fragment.set(words.bitcast(dtype));
            rounded.extend((0..words.lanes()).map(|n| widen_pair(words.lane(n), dtype)));
        }
        let add = |a, b| a + b;
        builder.pack(&[0, 1].map(|half| {
            let pairs = rounded[half..].iter().step_by(2).copied();
            pairs.reduce(add).expect("a tile has keys").fold_lanes(add)
        }))
    }

    fn add_to_totals(&self, sums: Val<'b>) {
        for (half, row) in self.block.rows.iter().enumerate() {
            row.total.set(row.total.get() + sums.lane(half));
        }
    }
}

/// The two halves in a `word`. ptxas takes two instructions to convert a packed `bf16`, where one will do.
fn widen_pair(word: Val, dtype: DType) -> Val {
    if dtype != DType::Bf16 {
        return word.bitcast(dtype).decode(dtype);
    }
    let bits = word.bitcast(DType::U32);
    word.builder.pack(&[bits << 16, bits & 0xffff_0000]).bitcast(DType::F32)
}
