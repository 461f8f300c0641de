//! A cheaper way to quantise in the epilogue of an integer product.
//!
//! The definition divides by the scale and rounds any float. Here the division becomes a product,
//! which may move a result that is within a rounding error of a tie. The dequantised sum has such an
//! error already. And a byte saturates, so only small numbers need rounding, which one addition does.

use std::collections::HashMap;

use kernym_format::DType;

use crate::dsl::{BinaryOp, Expr, Kind, UnaryOp};

/// Adding this to a float of less than 2^22 leaves an integer.
pub(super) const ROUNDER: f32 = 12_582_912.0;

pub(super) fn simplified(epilogue: &Expr) -> Expr {
    let mut replacements = HashMap::new();
    // Parts come before what uses them, so a later quantisation gets the earlier one's replacement.
    for part in epilogue.parts() {
        if let Some((x, reciprocal, zero)) = quantisation(part) {
            let rounded = x.replace(&mut replacements) * f64::from(reciprocal) + f64::from(ROUNDER);
            let levels = rounded + (zero - f64::from(ROUNDER));
            replacements.insert(part.clone(), levels.cast(part.dtype()).or_line(part.line()));
        }
    }
    epilogue.replace(&mut replacements)
}

/// For a byte that is `round(x / scale) + zero` with literal parameters: `x`, `1 / scale` and `zero`.
fn quantisation(part: &Expr) -> Option<(&Expr, f32, f64)> {
    let Kind::Cast(DType::U8 | DType::I8, levels) = part.kind() else { return None };
    let (rounded, zero) = match levels.as_binary(BinaryOp::Add) {
        Some((rounded, zero)) => (rounded, zero.folded()?.float()),
        None => (levels, 0.0),
    };
    let Kind::Unary(UnaryOp::Round, steps) = rounded.kind() else { return None };
    let steps = match steps.kind() {
        Kind::Cast(DType::F32, inner) => inner,
        _ => steps,
    };
    let (x, scale) = steps.as_binary(BinaryOp::Div)?;
    let reciprocal = (scale.folded()?.float() as f32).recip();
    let suits = x.dtype() == DType::F32
        && levels.dtype() == DType::F32
        && reciprocal.is_normal()
        && zero.fract() == 0.0
        && zero.abs() < 256.0;
    suits.then_some((x, reciprocal, zero))
}
