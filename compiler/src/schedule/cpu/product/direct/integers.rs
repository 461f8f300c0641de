//! Exact products of quantised factors.
//!
//! Any such factor fits 16 bits. The instruction for bytes is twice as fast, but takes them
//! unsigned on the left and signed on the right. So each factor is shifted into its range, and
//! what that added is taken off afterwards:
//!
//! ```text
//! Σ left · right = Σ (left + p)(right + q) - q Σ (left + p) - p Σ right
//! ```

use kernym_format::DType;

use crate::dsl::{BinaryOp, Expr, Guard, Kind, Var};
use crate::schedule::structure::{self, integer_range, unguarded};

/// The `p` and `q` above. Neither depends on the depth.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Shifts {
    pub left: Expr,
    pub right: Expr,
}

impl Shifts {
    pub fn of(shape: &structure::Product) -> Option<Self> {
        let shift = |factor| shift_to_unsigned(factor, shape.depth, &[]);
        Some(Self { left: shift(&shape.left)?, right: shift(&shape.right)? - 128 })
    }

    /// Whether the correction needs the sum of each row of the left factor.
    pub fn needs_row_sums(&self) -> bool {
        self.right.folded().is_none_or(|shift| shift.int() != 0)
    }

    /// If the shifted `left` factor is just bytes in memory, their load and the byte in its padding.
    pub fn stored_left(&self, left: &Expr) -> Option<(Expr, i64)> {
        let shift = self.left.folded().filter(|_| !self.needs_row_sums())?.int();
        let (centred, condition) = match left.kind() {
            Kind::Select(condition, inside, _) => (inside, Some(condition)),
            _ => (left, None),
        };
        let levels = centred.as_binary(BinaryOp::Sub).map_or(centred, |(levels, _)| levels);
        let Kind::Cast(_, bytes) = levels.kind() else { return None };
        let guards = &bytes.as_load().filter(|_| bytes.dtype() == DType::U8)?.guards;
        let has_same_padding = condition.is_none_or(|it| *it == Expr::inside(guards.clone()));
        has_same_padding.then(|| (bytes.clone(), if condition.is_some() { shift } else { 0 }))
    }
}

/// What to add to `factor` to put it in `0..256`, wherever `guards` hold. That is also in `0..256`,
/// since padding stands for zero.
fn shift_to_unsigned(factor: &Expr, depth: Var, guards: &[Guard]) -> Option<Expr> {
    match factor.kind() {
        Kind::Select(condition, inside, padding) if integer_range(padding) == Some((0, 0)) => {
            let Kind::InBounds(more) = condition.kind() else { return None };
            shift_to_unsigned(inside, depth, &[guards, more].concat())
        }
        Kind::Binary(BinaryOp::Sub, levels, zero) => {
            let (shift, zero) = (byte_shift(levels)?, unguarded(zero, guards));
            let (low, high) = integer_range(&zero)?;
            let suits = low + shift >= 0 && high + shift < 256 && !zero.free().has(depth.id);
            suits.then(|| zero + shift)
        }
        _ => Some(Expr::constant(byte_shift(factor)? as f64, DType::I32)),
    }
}

fn byte_shift(levels: &Expr) -> Option<i64> {
    let (low, high) = integer_range(levels)?;
    [0, 128].into_iter().find(|shift| low + shift >= 0 && high + shift < 256)
}
