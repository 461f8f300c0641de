//! Finds the range of keys that a mask leaves visible to each query, such as a causal mask, a sliding
//! window or a sequence's length.
//!
//! The mask may be spelled in any way. Each comparison in the score that is linear in the key is
//! assumed to be true and then false, and constants are propagated. If the score then becomes minus
//! infinity, or the lowest number of a type, that comparison bounds the visible keys.

use std::collections::HashMap;

use kernym_format::DType;

use crate::dsl::{BinaryOp, Expr, Index, Kind, Scalar, Var};
use crate::size::Size;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mask {
    /// The first visible key, and the one after the last. Both are `i64` expressions of the batch and
    /// the row, from zero to the number of keys.
    pub bounds: [Expr; 2],
    /// Whether the first may be above zero, as in a sliding window.
    pub is_window: bool,
    /// The score of a visible key.
    pub visible_score: Expr,
    /// Whether a hidden key's score may be finite. A row with no visible key then attends to all of them.
    pub is_finite: bool,
}

/// Which scores hide a key.
#[derive(Clone, Copy, PartialEq)]
enum Hiding {
    MinusInfinity,
    /// Also a type's lowest number, which exporters write where they mean minus infinity.
    Lowest,
}

impl Hiding {
    fn hides(self, score: f64) -> bool {
        let is_lowest = score == half::f16::MIN.to_f64() || score <= -1e30;
        score == f64::NEG_INFINITY || (self == Self::Lowest && is_lowest)
    }
}

impl Mask {
    pub(super) fn find(score: &Expr, key: Var) -> Option<Self> {
        // Another mask, read from memory, could make the visible keys as low as the hidden ones.
        let stands_out = |mask: &Self| {
            let visible = &mask.visible_score;
            visible.loads().next().is_none()
                && !propagate(visible, HashMap::new(), Hiding::Lowest).contains_key(visible)
        };
        let [infinite, finite] =
            [Hiding::MinusInfinity, Hiding::Lowest].map(|it| Self::with(score, key, it));
        let hides_more = |mask: &Self| infinite.as_ref().is_none_or(|it| it.bounds != mask.bounds);
        finite.filter(|mask| stands_out(mask) && hides_more(mask)).or(infinite)
    }

    fn with(score: &Expr, key: Var, hiding: Hiding) -> Option<Self> {
        let [zero, keys] = [Size::ZERO, key.extent].map(|end| Expr::from(Index::from(end)));
        let (mut first, mut end, mut visible) = (zero.clone(), keys.clone(), HashMap::new());
        for comparison in score.parts() {
            let Some((threshold, below)) = threshold(comparison, key) else { continue };
            let hides = |value: bool| {
                let assumed = HashMap::from([(comparison, Scalar::Int(value.into()))]);
                propagate(score, assumed, hiding)
                    .get(score)
                    .is_some_and(|it| hiding.hides(it.float()))
            };
            if hides(below) {
                first = first.max(threshold);
                visible.insert(comparison, Scalar::Int((!below).into()));
            } else if hides(!below) {
                end = end.min(threshold);
                visible.insert(comparison, Scalar::Int(below.into()));
            }
        }
        if visible.is_empty() {
            return None;
        }
        let known = propagate(score, visible, Hiding::MinusInfinity).into_iter();
        let mut constants =
            known.map(|(part, value)| (part.clone(), Expr::scalar(value, part.dtype()))).collect();
        Some(Self {
            is_window: first != zero,
            bounds: [first.min(keys), end.max(zero)],
            visible_score: score.replace(&mut constants),
            is_finite: hiding == Hiding::Lowest,
        })
    }
}

/// If `comparison` changes its value at just one key, gives that key and the value for the keys before it.
fn threshold(comparison: &Expr, key: Var) -> Option<(Expr, bool)> {
    let Kind::Binary(op @ (BinaryOp::Lt | BinaryOp::Le), a, b) = comparison.kind() else {
        return None;
    };
    let depends_on_score =
        || comparison.parts().iter().any(|part| matches!(part.kind(), Kind::Hole(_)));
    if a.dtype() != DType::I64 || depends_on_score() {
        return None;
    }
    let at_zero = (a - b).substitute(&[(key, 0.into())]);
    let is_strict = *op == BinaryOp::Lt;
    match slope(a, key)? - slope(b, key)? {
        1 => Some((-at_zero + i64::from(!is_strict), true)),
        -1 => Some((at_zero + i64::from(is_strict), false)),
        _ => None,
    }
}

/// How much an `i64` grows from one value of `key` to the next, if that is constant.
pub(crate) fn slope(expr: &Expr, key: Var) -> Option<i64> {
    match expr.kind() {
        _ if !expr.free().has(key.id) => Some(0),
        Kind::Index(index) => index.stride(key.id)?.as_int(),
        Kind::Binary(BinaryOp::Add, a, b) => Some(slope(a, key)? + slope(b, key)?),
        Kind::Binary(BinaryOp::Sub, a, b) => Some(slope(a, key)? - slope(b, key)?),
        Kind::Cast(DType::I64, inner) if inner.dtype() == DType::I64 => slope(inner, key),
        _ => None,
    }
}

/// Adds to `known` the value of every part of `expr` that follows from it. A sum with a term that
/// hides a key counts as that term, although the other may be NaN, or large enough to cancel it.
fn propagate<'a>(
    expr: &'a Expr,
    mut known: HashMap<&'a Expr, Scalar>,
    hiding: Hiding,
) -> HashMap<&'a Expr, Scalar> {
    for part in expr.parts() {
        let get = |operand: &Expr| known.get(operand).copied();
        let is_hidden = |value: &Scalar| part.dtype().is_float() && hiding.hides(value.float());
        let is_bool = |wanted: i64| {
            move |value: &Scalar| part.dtype() == DType::Bool && value.int() == wanted
        };
        let value = match part.kind() {
            _ if known.contains_key(part) => continue,
            Kind::Const(value) => Some(*value),
            Kind::Unary(op, a) => get(a).map(|value| value.unary(*op, a.dtype())),
            Kind::Cast(to, a) => get(a).map(|value| value.cast(a.dtype(), *to)),
            Kind::Select(test, a, b) => match get(test) {
                Some(test) => get(if test.int() != 0 { a } else { b }),
                None => get(a).filter(|&value| Some(value) == get(b)),
            },
            Kind::Binary(op, a, b) => match (op, get(a), get(b)) {
                (_, Some(x), Some(y)) => Some(x.binary(*op, y, a.dtype())),
                (BinaryOp::Add, x, y) => x.or(y).filter(is_hidden),
                (BinaryOp::Sub, x, None) => x.filter(is_hidden),
                (BinaryOp::And, x, y) => x.or(y).filter(is_bool(0)),
                (BinaryOp::Or, x, y) => x.or(y).filter(is_bool(1)),
                _ => None,
            },
            _ => None,
        };
        known.extend(value.map(|value| (part, value)));
    }
    known
}

/// If `score` is its placeholder times a positive constant of moderate size, gives that constant.
pub(super) fn scale(score: &Expr) -> Option<f64> {
    let constant = |expr: &Expr| expr.as_const().map(Scalar::float);
    let factor = match score.kind() {
        Kind::Hole(_) => 1.0,
        Kind::Binary(BinaryOp::Mul, a, b) => {
            [(a, b), (b, a)].into_iter().find_map(|(a, b)| Some(scale(a)? * constant(b)?))?
        }
        Kind::Binary(BinaryOp::Div, a, b) => scale(a)? / constant(b)?,
        Kind::Binary(BinaryOp::Add, a, b) if constant(b) == Some(0.0) => scale(a)?,
        Kind::Binary(BinaryOp::Add, a, b) if constant(a) == Some(0.0) => scale(b)?,
        _ => return None,
    };
    // Outside this range, dividing by it or leaving it until later could change what overflows.
    (1e-3..=1.0).contains(&factor).then_some(factor)
}
