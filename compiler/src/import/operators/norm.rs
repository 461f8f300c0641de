//! Softmax and the normalisations.

use kernym_runtime::DType;

use crate::dsl::{BinaryOp, Scalar};
use crate::error::{Result, refuse};
use crate::graph::ValueId;
use crate::import::node::Node;
use crate::ops::{Op, Reduce, ReduceKind};

fn epsilon(node: &Node) -> Result<Scalar> {
    // Statistics are always kept in f32 or wider.
    node.attributes.ignore(&["stash_type"]);
    node.attributes.float_or("epsilon", 1e-5).map(Scalar::Float)
}

/// The attribute `axis` and all the axes of `x` after it.
fn trailing_axes(node: &Node, x: ValueId, default: i64) -> Result<Vec<usize>> {
    Ok((node.axis_of(x, default)?..node.rank(x)).collect())
}

/// Before opset 13, Softmax and its kin saw their input as a matrix.
fn softmax_axes(node: &Node, x: ValueId) -> Result<Vec<usize>> {
    if node.opset < 13 { trailing_axes(node, x, 1) } else { Ok(vec![node.axis_of(x, -1)?]) }
}

fn mean(node: &mut Node, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    let reduce = Reduce { kind: ReduceKind::Mean, axes: axes.to_vec(), keep_axes: true };
    node.add(Op::Reduce(reduce), &[x])
}

pub(super) fn softmax(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    node.add(Op::Softmax(softmax_axes(node, x)?), &[x])
}

pub(super) fn layer(node: &mut Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let (axes, epsilon) = (trailing_axes(node, x, -1)?, epsilon(node)?);
    let normal = node.add(Op::LayerNorm { axes: axes.clone(), epsilon }, &node.operands()?)?;
    if !node.has_more_outputs() {
        return Ok(vec![normal]);
    }
    let x = node.cast(x, node.attributes.dtype("stash_type")?.unwrap_or(DType::F32))?;
    let centre = mean(node, x, &axes)?;
    let centred = node.binary(BinaryOp::Sub, x, centre)?;
    let squares = node.binary(BinaryOp::Mul, centred, centred)?;
    let variance = mean(node, squares, &axes)?;
    let inverse = node.map("rsqrt", [variance], |[v]| 1.0 / (v + epsilon.float()).sqrt())?;
    Ok(vec![normal, centre, inverse])
}

pub(super) fn batch(node: &mut Node) -> Result<ValueId> {
    // Statistics that are not per channel are refused for their shape.
    node.attributes.ignore(&["momentum", "spatial"]);
    if node.attributes.flag("training_mode", false)? || node.has_more_outputs() {
        refuse!("training mode is not supported");
    }
    node.add(Op::BatchNorm { epsilon: epsilon(node)? }, &node.operands()?)
}
