//! Casts and elementwise operators that are too long to define in the table of operators.

use kernym_format::DType;

use crate::constant::Constant;
use crate::dsl::{BinaryOp, Expr, compute_type};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::Node;
use crate::ops::narrow::{Narrowing, Rounding};
use crate::ops::{Function, Op, math};

pub(super) fn cast(node: &mut Node) -> Result<ValueId> {
    convert(node, required(node.attributes.dtype("to")?, "to")?)
}

pub(super) fn cast_like(node: &mut Node) -> Result<ValueId> {
    convert(node, node.dtype(node.input(1)?))
}

fn convert(node: &mut Node, dtype: DType) -> Result<ValueId> {
    let modes = [("up", Rounding::Up), ("down", Rounding::Down), ("nearest", Rounding::Nearest)];
    let rounding = node.attributes.choice("round_mode", &modes)?;
    let (x, saturate) = (node.input(0)?, node.attributes.flag("saturate", true)?);
    // A cast of `f8e5m2` to itself still saturates its infinities.
    if node.dtype(x) == dtype && !(dtype == DType::F8E5M2 && saturate) {
        Ok(node.unchanged(x))
    } else if dtype.is_narrow() {
        node.apply(Function::Narrow(Narrowing { to: dtype, saturate, rounding }), &[x])
    } else {
        node.cast(x, dtype)
    }
}

pub(super) fn bitcast(node: &mut Node) -> Result<ValueId> {
    let (x, to) = (node.input(0)?, required(node.attributes.dtype("to")?, "to")?);
    match node.dtype(x) {
        from if from == to => Ok(node.unchanged(x)),
        from => node.apply(Function::Bitcast { from, to }, &[x]),
    }
}

pub(super) fn dropout(node: &mut Node) -> Result<Vec<ValueId>> {
    node.attributes.ignore(&["ratio", "seed"]);
    let x = node.input(0)?;
    let training = node.known_scalar(2)?.is_some_and(|mode| mode.int() != 0);
    if training && node.known_scalar(1)?.is_none_or(|ratio| ratio.float() != 0.0) {
        refuse!("training mode is not supported");
    }
    let mut results = vec![node.unchanged(x)];
    if node.has_more_outputs() {
        let kept = node.scalar(1.0, if node.opset < 10 { node.dtype(x) } else { DType::Bool });
        results.push(node.add(Op::Expand(node.shape(x)), &[kept])?);
    }
    Ok(results)
}

/// Combines any number of inputs, from the left.
pub(super) fn fold(node: &mut Node, op: BinaryOp) -> Result<ValueId> {
    let operands = node.operands()?;
    if let [only] = operands[..] {
        return Ok(node.unchanged(only));
    }
    operands[1..].iter().try_fold(operands[0], |all, &next| node.binary(op, all, next))
}

pub(super) fn pow(node: &mut Node) -> Result<ValueId> {
    let (base, exponent) = (node.input(0)?, node.input(1)?);
    let dtype = node.dtype(base);
    if !dtype.is_float() && node.dtype(exponent).is_float() {
        return node.map("pow", [base, exponent], |[x, y]| math::truncated_pow(x, y));
    }
    let own = node.dtype(exponent);
    let number = node.builder.graph.constant(exponent).and_then(Constant::scalar);
    if own == dtype || number.is_some_and(|n| n.cast(own, dtype).cast(dtype, own) == n) {
        let exponent = node.cast(exponent, dtype)?;
        return node.binary(BinaryOp::Pow, base, exponent);
    }
    // In the base's type, the exponent would be rounded or would wrap around.
    let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
    node.map("pow", [base, exponent], |[x, y]| x.cast(wide).pow(y.cast(wide)).cast(x.dtype()))
}

pub(super) fn mean(node: &mut Node) -> Result<ValueId> {
    // The sum is taken in `f32`, because it can overflow a half even when the mean does not.
    let (operands, dtype) = (node.operands()?, node.dtype(node.input(0)?));
    let mut sum = node.cast(operands[0], compute_type(dtype))?;
    for &next in &operands[1..] {
        let next = node.cast(next, compute_type(node.dtype(next)))?;
        sum = node.binary(BinaryOp::Add, sum, next)?;
    }
    let count = node.scalar(operands.len() as f64, node.dtype(sum));
    let mean = node.binary(BinaryOp::Div, sum, count)?;
    node.cast(mean, dtype)
}

pub(super) fn remainder(node: &mut Node) -> Result<ValueId> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    if node.attributes.flag("fmod", false)? {
        return node.binary(BinaryOp::Rem, a, b);
    }
    node.map("mod", [a, b], |[a, b]| math::floored_remainder(a, b))
}

pub(super) fn shift(node: &mut Node) -> Result<ValueId> {
    let op = match required(node.attributes.text("direction")?, "direction")? {
        "LEFT" => BinaryOp::Shl,
        "RIGHT" => BinaryOp::Shr,
        other => refuse!("the direction `{other}` is not supported"),
    };
    node.binary(op, node.input(0)?, node.input(1)?)
}

pub(super) fn is_infinite(node: &mut Node) -> Result<ValueId> {
    let negative = node.attributes.flag("detect_negative", true)?;
    let positive = node.attributes.flag("detect_positive", true)?;
    node.map("is_inf", [node.input(0)?], |[x]| match (negative, positive) {
        (true, true) => x.abs().equals(f64::INFINITY),
        (true, false) => x.equals(f64::NEG_INFINITY),
        (false, true) => x.equals(f64::INFINITY),
        (false, false) => Expr::constant(0.0, DType::Bool),
    })
}
