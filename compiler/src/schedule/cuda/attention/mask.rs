//! Turns a warpgroup's products into scores, and hides the keys that its rows do not see.

use kernym_format::DType;

use super::block::{Block, QUAD, across_warp};
use crate::dsl::Expr;
use crate::kir::{Builtin, Collective, Val, Variable};
use crate::schedule::cuda::warp::FRAGMENT_COLUMNS;
use crate::schedule::structure::space::Strip;
use crate::schedule::template::softmax::VisibleKeys;

/// If the score of a visible key is just a multiple of the product, that factor is left for the
/// exponential, where it is free.
pub(super) struct Masking<'a, 'b> {
    block: &'a Block<'a, 'b>,
    /// Element `4f + 2h + c` is column `c` of the thread's pair, in its row `h` of fragment `f`.
    scores: Vec<Variable<'b>>,
    /// Its `to_all` holds for all of the warp's rows.
    visible: VisibleKeys<'b>,
}

impl<'a, 'b> Masking<'a, 'b> {
    pub fn new(block: &'a Block<'a, 'b>, scores: Vec<Variable<'b>>) -> Self {
        let [upper, lower] = block.visible_to_rows();
        let mut visible = upper.merged(lower);
        if block.shape.is_masked_by_row() {
            visible.to_all = across_warp(visible.to_all, [Collective::Max, Collective::Min]);
        }
        Self { block, scores, visible }
    }

    /// The mask costs nothing in a tile that it does not cut through.
    pub fn apply(&self, tile: Val<'b>) {
        let &Block { builder, shape, tiling, .. } = self.block;
        let keys = tiling.keys_per_warp;
        let is_cut = match shape.mask.is_none() && shape.key.extent.is_multiple_of(keys) {
            true => builder.boolean(false),
            false => !self.visible.covers(tile, keys),
        };
        let score_visible = |is_whole| {
            if shape.scale().is_none() {
                self.score(shape.visible_score(), tile, is_whole, |score| score);
            }
        };
        builder.when(!is_cut, || score_visible(true));
        builder.when(is_cut, || {
            let bounds = self.block.visible_to_rows().map(|row| row.to_all);
            // Under a finite mask, a row that sees no key attends to all of them.
            let [upper, lower] = bounds.map(|[first, end]| !first.lt(end));
            let is_blind = match shape.mask.as_ref().is_some_and(|mask| mask.is_finite) {
                true => (upper | lower).vote_any(),
                false => builder.boolean(false),
            };
            builder.when(is_blind, || self.score(&shape.score, tile, false, |it| self.unscale(it)));
            builder.when(!is_blind, || {
                score_visible(false);
                self.hide(bounds, tile);
            });
        });
    }

    /// Undoes the factor that the exponential will apply. The lowest finite score must stay finite.
    fn unscale(&self, score: Val<'b>) -> Val<'b> {
        let Some(scale) = self.block.shape.scale() else { return score };
        let lowest = f64::from(f32::MIN);
        score.lt(lowest).select(score, (score * scale.recip()).max(lowest))
    }

    /// Replaces each product by its `score`. Unless the tile `is_whole`, any keys that are past the
    /// last are hidden.
    fn score(
        &self,
        score: &Expr,
        tile: Val<'b>,
        is_whole: bool,
        adjust: impl Fn(Val<'b>) -> Val<'b>,
    ) {
        let &Block { builder, shape, tiling, ref rows, .. } = self.block;
        let strip = Strip::new(shape.key, 2);
        let score = strip.apply(score);
        let first = tile * (tiling.keys_per_warp / 2) + builder.builtin(Builtin::Thread) % QUAD;
        for (half, row) in rows.iter().enumerate() {
            for (number, fragment) in self.scores.chunks(4).enumerate() {
                let (pair, step) =
                    ([0, 1].map(|it| fragment[2 * half + it]), first + number * QUAD);
                let scope = match is_whole {
                    true => row.scope.at_whole_vector(strip, step),
                    false => row.scope.at_vector(strip, step, tiling.padded_keys(shape) / 2),
                };
                let value = adjust(scope.filled(&score, builder.pack(&pair.map(Variable::get))));
                let value = scope.or_else(value, value.like(f64::NEG_INFINITY));
                pair.iter().enumerate().for_each(|(lane, to)| to.set(value.lane(lane)));
            }
        }
    }

    /// Comparisons with each row's `bounds` are much shorter than the mask's own formula.
    fn hide(&self, bounds: [[Val<'b>; 2]; 2], tile: Val<'b>) {
        let &Block { builder, shape, tiling, .. } = self.block;
        let own = tile * tiling.keys_per_warp + builder.builtin(Builtin::Thread) % QUAD * 2;
        let bounds = bounds.map(|row| row.map(|key| key.to(DType::I32) - own.to(DType::I32)));
        let has_window = shape.mask.as_ref().is_some_and(|mask| mask.is_window);
        for (n, score) in self.scores.iter().enumerate() {
            let (key, [first, end]) = (n / 4 * FRAGMENT_COLUMNS + n % 2, bounds[n % 4 / 2]);
            let is_seen = if has_window { end.gt(key) & !first.gt(key) } else { end.gt(key) };
            score.set(is_seen.select(score.get(), f64::NEG_INFINITY));
        }
    }
}
