//! Packs a right factor that is contiguous along the depth, as attention's keys and PyTorch's own
//! weights are.
//!
//! A panel's vectors run along the columns. Gathering each would take a load for every element, so
//! whole vectors are loaded along the depth, and squares of them are transposed in registers.

use kernym_format::DType;

use super::tile::Tile;
use crate::dsl::{Expr, Index, Var};
use crate::kir::Val;
use crate::schedule::structure::space::{
    DEPTH, DIGIT_IDS, LANE, SEGMENT, Strip, fixed_stride, flatten, in_memory_order, main_offset,
};
use crate::schedule::template::Scope;
use crate::size::Size;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Transposed {
    /// A position along the depth, in the factor's own memory order.
    position: Var,
    /// One vector of the factor, which starts at that position.
    pub vector: Expr,
    /// The step of the product that uses the element at that position.
    step: Index,
    /// How many steps are packed at once. If the two orders differ, as a convolution's do, that is
    /// all of them, and otherwise it is a block.
    pub span: usize,
}

impl Transposed {
    /// None if whole vectors of `factor` run along the columns already, or not along the depth.
    /// The depth is made of `extents`, and the product takes a `block` of it at a time.
    pub fn new(
        factor: &Expr,
        (tile, column): (Tile, Var),
        (axis, extents): (Var, &[Size]),
        block: usize,
    ) -> Option<Self> {
        let depth = axis.extent.known().filter(|&depth| depth >= tile.lanes)?;
        if tile.dot.is_some() || Strip::new(column, tile.lanes).is_contiguous(factor) {
            return None;
        }
        let digits = Var::sequence(DIGIT_IDS.start.into(), extents);
        let whole = Index::flatten(&Vec::from_iter(digits.iter().map(|&it| it.into())), extents);
        let by_digits = factor.substitute(&[(axis, whole)]);
        let ordered = in_memory_order(&digits, main_offset(&by_digits, &digits));
        let (position, bindings) = flatten(&ordered, DEPTH);
        let start = Index::from(Var::new(DEPTH, depth - tile.lanes + 1));
        let vector = by_digits.substitute(&bindings);
        let vector = vector.substitute(&[(position, start + Var::new(LANE, tile.lanes))]);
        let is_contiguous = |offset| matches!(fixed_stride(offset, LANE), Some(0 | 1));
        if !vector.loads().all(|load| is_contiguous(&load.index[0])) {
            return None;
        }
        let value = |digit: &Var| {
            let binding = bindings.iter().find(|(bound, _)| bound == digit);
            binding.map_or(0.into(), |(_, value)| value.clone())
        };
        let step = Index::flatten(&Vec::from_iter(digits.iter().map(value)), extents);
        let is_in_order = step == Index::from(position) && block >= tile.lanes;
        Some(Self { position, vector, step, span: if is_in_order { block } else { depth } })
    }

    /// Packs the span of `panel` that starts at `first_step`. Columns past the end repeat the last.
    pub fn pack<'b>(
        &self,
        scope: &Scope<'b>,
        (tile, column): (Tile, Var),
        [panel, first_step]: [Val<'b>; 2],
        to: Val<'b>,
    ) {
        let (builder, lanes) = (to.builder, tile.lanes);
        builder.repeat(tile.vectors, 0, |vector| {
            let first_column = panel * tile.columns() + vector * lanes;
            builder.repeat(self.span.div_ceil(lanes), 0, |square| {
                // The last square may overlap the one before it.
                let start = first_step + (square * lanes).min(self.span - lanes);
                let row = |lane: usize| {
                    self.at(scope, (column, first_column + lane), start, lanes).value(&self.vector)
                };
                let rows = (0..lanes).map(|lane| row(lane).splat(lanes)).collect();
                for (lane, packed) in transposed(rows).into_iter().enumerate() {
                    let step = scope.with(self.position, start + lane).index(&self.step);
                    let place = (step - first_step) * tile.columns() + vector * lanes;
                    to.offset(place, DType::F32).write(packed);
                }
            });
        });
    }

    /// Where the factor's elements for `panel` start. They usually fill the memory up to the next.
    pub fn source<'b>(
        &self,
        scope: &Scope<'b>,
        (tile, column): (Tile, Var),
        panel: Val<'b>,
    ) -> Option<Val<'b>> {
        let load = self.vector.loads().find(|load| load.index[0].free().has(LANE))?;
        let first = (column, panel * tile.columns());
        Some(self.at(scope, first, panel.builder.index(0), tile.lanes).address(load).0)
    }

    fn at<'b>(
        &self,
        scope: &Scope<'b>,
        (column, number): (Var, Val<'b>),
        start: Val<'b>,
        lanes: usize,
    ) -> Scope<'b> {
        let one_vector = Strip::new(Var::new(SEGMENT, lanes), lanes);
        let scope = scope.with(column, number.min(column.extent - 1)).with(self.position, start);
        scope.at_whole_vector(one_vector, start.builder.index(0))
    }
}

/// Transposes a square, by exchanging the off-diagonal blocks of ever smaller squares within it.
pub(super) fn transposed(mut rows: Vec<Val<'_>>) -> Vec<Val<'_>> {
    let (builder, lanes) = (rows[0].builder, rows.len());
    for width in (0..lanes.ilog2()).rev().map(|bit| 1 << bit) {
        let is_left = (0..lanes).map(|lane| builder.boolean(lane & width == 0));
        let is_left = builder.pack(&is_left.collect::<Vec<_>>());
        for upper in (0..lanes).filter(|row| row & width == 0) {
            let (a, b) = (rows[upper], rows[upper + width]);
            rows[upper] = is_left.select(a, b.shuffle((0..lanes).map(|lane| lane & !width)));
            rows[upper + width] = is_left.select(a.shuffle((0..lanes).map(|lane| lane | width)), b);
        }
    }
    rows
}
