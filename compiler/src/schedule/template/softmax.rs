//! What the attention templates of all targets share.

use super::scope::Scope;
use crate::kir::{Element, Val, math};
use crate::ops::ZeroedRows;
use crate::schedule::structure::{Attention, Declined, Formula, decline};
use crate::size::Size;

/// The attention in `formula`, if its heads are no wider than `limit`.
pub(crate) fn fusable_attention(
    formula: &Formula,
    limit: impl FnOnce(&Attention) -> usize,
) -> Result<Attention, Declined> {
    let attention = Attention::find(formula)?;
    let [Some(depth), Some(columns)] =
        [attention.depth, attention.column].map(|axis| axis.extent.known())
    else {
        decline!("attention is not fused: the size of its heads is open")
    };
    let (size, limit) = (depth.max(columns), limit(&attention));
    if size > limit {
        decline!("attention is not fused: heads of {size} are wider than {limit}");
    }
    Ok(attention)
}

/// The keys that some rows see, as ranges from the first to the one after the last.
#[derive(Clone, Copy)]
pub(crate) struct VisibleKeys<'b> {
    /// No row sees a key outside this range.
    pub to_any: [Val<'b>; 2],
    /// Every row sees every key in this range.
    pub to_all: [Val<'b>; 2],
}

impl<'b> VisibleKeys<'b> {
    /// For the row of `scope`.
    pub fn of_row(attention: &Attention, scope: &mut Scope<'b>) -> Self {
        let range = match &attention.mask {
            Some(mask) => {
                mask.bounds.each_ref().map(|bound| scope.value(bound).cast(Element::Index))
            }
            None => {
                [Size::ZERO, attention.key.extent].map(|key| scope.is_live().builder.index(key))
            }
        };
        if attention.mask.as_ref().is_none_or(|mask| !mask.is_finite) {
            return Self { to_any: range, to_all: range };
        }
        let ([first, end], sees_some) = (range, range[0].lt(range[1]));
        let to_any = [sees_some.select(first, 0), sees_some.select(end, attention.key.extent)];
        Self { to_any, to_all: range }
    }

    /// For the rows of both.
    pub fn merged(self, other: Self) -> Self {
        Self {
            to_any: [self.to_any[0].min(other.to_any[0]), self.to_any[1].max(other.to_any[1])],
            to_all: [self.to_all[0].max(other.to_all[0]), self.to_all[1].min(other.to_all[1])],
        }
    }

    /// The range of the tiles of `size` keys that some row needs, out of `count`. If there are
    /// keys it is never empty, so that a row which sees nothing gets its result in the usual way.
    pub fn tiles(self, size: usize, count: Size) -> [Val<'b>; 2] {
        let first = (self.to_any[0] / size).min(count.max(1) - 1);
        [first, ((self.to_any[1] + (size - 1)) / size).max(first + count.min(1))]
    }

    /// Whether every row sees all the keys of this tile.
    pub fn covers(self, tile: Val<'b>, size: usize) -> Val<'b> {
        !((tile * size).lt(self.to_all[0]) | self.to_all[1].lt((tile + 1) * size))
    }
}

/// What to subtract from scores whose maximum is `max`. It is zero if every key is masked out, since
/// subtracting minus infinity from itself would give NaN.
pub(crate) fn shift(max: Val) -> Val {
    max.eq(f64::NEG_INFINITY).select(max.like(0.0), max)
}

/// Divides a row's weighted sum by the `total` of its weights, which is zero if every key is masked out.
pub(crate) fn normalise<'b>(attention: &Attention, sum: Val<'b>, total: Val<'b>) -> Val<'b> {
    let normalised = sum * math::reciprocal(total);
    // With no keys at all, the weighted sum has no terms.
    let normalised = match attention.key.extent.is_at_least(1) {
        true => normalised,
        false => sum.builder.index(attention.key.extent).gt(0).select(normalised, 0.0),
    };
    match attention.zeroed {
        None => normalised,
        Some(ZeroedRows::Masked) => (!total.eq(0.0)).select(normalised, 0.0),
        Some(ZeroedRows::Nan) => total.gt(0.0).select(normalised, 0.0),
    }
}
