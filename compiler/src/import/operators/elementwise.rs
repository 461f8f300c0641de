//! Casts and arithmetic that take more than a line of the table.

use kernym_runtime::DType;

use crate::dsl::BinaryOp;
use crate::error::{Result, refuse};
use crate::graph::ValueId;
use crate::import::attributes::required;
use crate::import::node::Node;
use crate::ops::{Function, Op};

pub(super) fn cast(node: &mut Node) -> Result<ValueId> {
    convert(node, required(node.attributes.dtype("to")?, "to")?)
}

pub(super) fn cast_like(node: &mut Node) -> Result<ValueId> {
    convert(node, node.dtype(node.input(1)?))
}

fn convert(node: &mut Node, dtype: DType) -> Result<ValueId> {
    // These apply only to 8-bit floats.
    node.attributes.ignore(&["saturate", "round_mode"]);
    let x = node.input(0)?;
    if node.dtype(x) == dtype { Ok(node.unchanged(x)) } else { node.cast(x, dtype) }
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
    // An integer base must not truncate a fractional exponent.
    let fractional = !dtype.is_float() && node.dtype(exponent).is_float();
    let common = if fractional { DType::F64 } else { dtype };
    let (base, exponent) = (node.cast(base, common)?, node.cast(exponent, common)?);
    let power = node.binary(BinaryOp::Pow, base, exponent)?;
    node.cast(power, dtype)
}

pub(super) fn gelu(node: &mut Node) -> Result<ValueId> {
    let choices = [("none", Function::Gelu), ("tanh", Function::GeluTanh)];
    node.apply(node.attributes.choice("approximate", &choices)?, &[node.input(0)?])
}
