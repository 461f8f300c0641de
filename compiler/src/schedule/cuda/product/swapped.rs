//! The transposed product, in which the right factor is the tensor cores' first operand.
//!
//! A fragment then has 16 columns and only 8 rows, so few rows waste little. And since the first
//! operand comes from registers, even for `wgmma`, quantised weights can be widened on their way.

use kernym_format::DType;

use super::packing::{Packing, Span};
use super::tiling::{Position, Tiling};
use super::warpgroup::GroupAccumulators;
use crate::kir::hopper::{Left, ProductForm};
use crate::kir::{Builtin, Val, Variable};
use crate::schedule::cuda::warp::{FRAGMENT, FRAGMENT_COLUMNS, Factor};

/// The rows of a fragment of the transposed product.
pub(super) const FRAGMENT_ROWS: usize = FRAGMENT_COLUMNS;
/// One `ldmatrix` reads this much of the depth of those rows.
pub(super) const STEP: usize = 2 * FRAGMENT;
/// With no more fragments than this, alternate steps go to separate sums, to hide `mma`'s latency.
const FEW_FRAGMENTS: usize = 2;
/// The bits of an `f32` that `tf32` has too.
const TF32_BITS: usize = 0xffff_e000;

pub(super) struct SwappedAccumulators<'a, 'b> {
    tiling: &'a Tiling,
    at: Position<'b>,
    /// By panel of 16 columns, then by fragment of rows. Each has one sum or two.
    sums: Vec<Vec<Vec<Variable<'b>>>>,
}

impl<'a, 'b> SwappedAccumulators<'a, 'b> {
    pub fn zero(tiling: &'a Tiling, at: Position<'b>) -> Self {
        let (builder, [rows, columns, _]) = (at.row.builder, tiling.warp_share());
        let (panels, fragments) = (columns / FRAGMENT, rows.div_ceil(FRAGMENT_ROWS));
        let has_few = panels * fragments <= FEW_FRAGMENTS && tiling.packing.is_none();
        let sets = |_| {
            (0..=usize::from(has_few)).map(|_| builder.variable(builder.float(0.0, 4))).collect()
        };
        Self { tiling, at, sums: (0..panels).map(|_| (0..fragments).map(sets).collect()).collect() }
    }

    /// The fragments as they are now, by panel and then by rows.
    pub fn values(&self) -> Vec<Vec<Val<'b>>> {
        let total = |sets: &Vec<Variable<'b>>| {
            sets[1..].iter().fold(sets[0].get(), |sum, it| sum + it.get())
        };
        self.sums.iter().map(|panel| panel.iter().map(total).collect()).collect()
    }

    /// Adds the warp's share of the product of a stage's two tiles.
    pub fn add_product(&self, left: Factor<'b>, right: Factor<'b>) {
        let (at, [.., depth]) = (self.at, self.tiling.warp_share());
        let origin = at.layer * depth;
        let Some(packing) = self.tiling.packing else {
            let right = right.moved(at.column + self.lane() % 16, origin + self.lane() / 16 * 8);
            return (0..depth).step_by(STEP).for_each(|step| {
                self.add_halves(&self.rows(left, origin, step), right, step);
            });
        };
        for first in (0..depth).step_by(packing.span()) {
            let spans = spans(packing, self.tiling, at, right.start, origin + first);
            for step in (0..packing.span()).step_by(STEP) {
                self.add_levels(&self.rows(left, origin, first + step), &spans, packing, step);
            }
        }
    }

    fn lane(&self) -> Val<'b> {
        self.at.row.builder.builtin(Builtin::Thread) % self.tiling.warp_size
    }

    /// For each fragment of rows, this thread's two steps out of every eight, for one [`STEP`] of the
    /// depth. A tile of fewer than eight rows repeats them.
    fn rows(&self, left: Factor<'b>, origin: Val<'b>, step: usize) -> Vec<Val<'b>> {
        let (lane, dtype) = (self.lane(), left.tile.dtype);
        let rows = left.tile.rows.min(FRAGMENT_ROWS);
        let fragment = |number: usize| {
            if dtype != DType::F32 {
                let own = left.moved(self.at.row + lane % rows, origin + lane / 8 * 8);
                return own.fragments(number * FRAGMENT_ROWS, step);
            }
            let own = left.moved(self.at.row + lane / 4 % rows, origin + lane % 4 * 2);
            let pairs = (0..STEP)
                .step_by(8)
                .map(|k| own.at(number * FRAGMENT_ROWS, step + k).read(dtype, 2));
            lane.builder.pack(&Vec::from_iter(pairs.flat_map(|pair| [pair.lane(0), pair.lane(1)])))
        };
        (0..self.sums[0].len()).map(fragment).collect()
    }

    fn add_halves(&self, rows: &[Val<'b>], right: Factor<'b>, step: usize) {
        for half in 0..2 {
            for (number, panel) in self.sums.iter().enumerate() {
                let weights = right.fragments(number * FRAGMENT, step + half * FRAGMENT);
                for (sets, rows) in panel.iter().zip(rows) {
                    let sum = sets[half % sets.len()];
                    sum.set(
                        weights.matrix_mul_add(rows.shuffle(4 * half..4 * half + 4), sum.get()),
                    );
                }
            }
        }
    }

    /// The levels are multiplied exactly, and their scales are applied to the sums in `f32`.
    fn add_levels(&self, rows: &[Val<'b>], spans: &[Span<'b>], packing: Packing, step: usize) {
        let (builder, dtype) = (self.at.row.builder, rows[0].dtype());
        for (panel, span) in self.sums.iter().zip(spans) {
            for halves in [0, 1].chunks(packing.group / FRAGMENT) {
                let mut partials = vec![builder.float(0.0, 4); rows.len()];
                for &half in halves {
                    let mut levels = span.centred(step + half * FRAGMENT);
                    if dtype != DType::F16 {
                        levels = levels.to(DType::F32).encode(dtype);
                    }
                    for (partial, rows) in partials.iter_mut().zip(rows) {
                        *partial = multiply(levels, rows.shuffle(4 * half..4 * half + 4), *partial);
                    }
                }
                let scales = span.scales(step + halves[0] * FRAGMENT).to(DType::F32);
                for (sets, partial) in panel.iter().zip(partials) {
                    sets[0].set(partial.mul_add(scales.shuffle([0, 0, 1, 1]), sets[0].get()));
                }
            }
        }
    }
}

/// Adds the product of 16 steps to `sum`. Levels are exact in `tf32`, and rows of `f32` are
/// multiplied as two terms of that type, which keep 21 of their bits.
fn multiply<'b>(levels: Val<'b>, rows: Val<'b>, mut sum: Val<'b>) -> Val<'b> {
    if rows.dtype() != DType::F32 {
        return levels.matrix_mul_add(rows, sum);
    }
    let high = (rows.bitcast(DType::U32) & TF32_BITS).bitcast(DType::F32);
    // An infinity less itself would be NaN.
    let low = rows.eq(high).select(rows.like(0.0), rows - high);
    for (term, half) in [(low, 0), (low, 1), (high, 0), (high, 1)] {
        let own = levels.shuffle([0, 2, 1, 3].map(|lane| 4 * half + lane));
        sum = own.matrix_mul_add(term.shuffle([2 * half, 2 * half + 1]), sum);
    }
    sum
}

/// The span at `depth` of each of the warp's panels, in the tile at `start`.
fn spans<'b>(
    packing: Packing,
    tiling: &Tiling,
    at: Position<'b>,
    start: Val<'b>,
    depth: Val<'b>,
) -> Vec<Span<'b>> {
    let panels = 0..tiling.warp_share()[1] / FRAGMENT;
    panels
        .map(|panel| {
            packing.read([tiling.columns, tiling.depth], start, at.column / FRAGMENT + panel, depth)
        })
        .collect()
}

/// Widens a stage of quantised weights, and starts the warpgroup's product of those with `left`.
pub(super) fn start_widened<'b>(
    sums: &GroupAccumulators<'b>,
    (packing, tiling, at): (Packing, &Tiling, Position<'b>),
    [left, right]: [Factor<'b>; 2],
) {
    let (dtype, depth) = (left.tile.dtype, tiling.depth);
    let widen = |span: &Span<'b>| {
        Left::Registers(
            (0..depth).step_by(FRAGMENT).map(|step| span.widened(step, dtype)).collect(),
        )
    };
    let spans = spans(packing, tiling, at, right.start, at.row.builder.index(0));
    let form = ProductForm::new(dtype, depth);
    sums.start_slabs(spans.iter().map(widen).collect(), left.start, form);
}
