//! Matrix products and convolutions.

use super::window::{Geometry, spatial};
use crate::dsl::BinaryOp;
use crate::error::{Result, refuse};
use crate::graph::ValueId;
use crate::import::node::{Node, size};
use crate::ops::Op;

pub(super) fn matmul(node: &mut Node) -> Result<ValueId> {
    node.add(Op::MatMul, &node.operands()?)
}

pub(super) fn gemm(node: &mut Node) -> Result<ValueId> {
    let (alpha, beta) =
        (node.attributes.float_or("alpha", 1.0)?, node.attributes.float_or("beta", 1.0)?);
    let (a, b) = (matrix(node, 0, "transA")?, matrix(node, 1, "transB")?);
    let product = node.add(Op::MatMul, &[a, b])?;
    let product = scaled(node, product, alpha)?;
    // As in BLAS, a beta of zero means that the addend is not read, even if it holds NaN.
    let Some(addend) = node.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    let addend = scaled(node, addend, beta)?;
    node.binary(BinaryOp::Add, product, addend)
}

fn matrix(node: &mut Node, position: usize, transposed: &str) -> Result<ValueId> {
    let x = node.input(position)?;
    if node.rank(x) != 2 {
        refuse!("input {position} must be a matrix, not {:?}", node.shape(x));
    }
    if node.attributes.flag(transposed, false)? {
        return node.add(Op::Transpose(vec![1, 0]), &[x]);
    }
    Ok(x)
}

fn scaled(node: &mut Node, x: ValueId, factor: f64) -> Result<ValueId> {
    if factor == 1.0 {
        return Ok(x);
    }
    if !node.dtype(x).is_float() && factor.fract() != 0.0 {
        refuse!("cannot scale integers by {factor}");
    }
    let factor = node.scalar(factor, node.dtype(x));
    node.binary(BinaryOp::Mul, x, factor)
}

pub(super) fn conv(node: &mut Node) -> Result<ValueId> {
    convolve(node, &node.operands()?, node.input(1)?)
}

/// Applies the node's convolution to `operands`, of which `weights` is the second.
pub(super) fn convolve(node: &mut Node, operands: &[ValueId], weights: ValueId) -> Result<ValueId> {
    let (shape, filters) = (node.shape(operands[0]), node.shape(weights));
    let space = spatial(&shape)?;
    let mut geometry = Geometry::read(&node.attributes, space.len(), Some(spatial(&filters)?))?;
    let groups = size(node.attributes.int_or("group", 1)?, 1, "`group`")?;
    node.add(Op::Conv { window: geometry.slide(space, false)?, groups }, operands)
}
