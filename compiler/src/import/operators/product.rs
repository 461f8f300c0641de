//! Matrix products and convolutions.

use super::window::{Geometry, Padding, per_axis, spatial};
use crate::dsl::BinaryOp;
use crate::error::{Result, refuse};
use crate::graph::ValueId;
use crate::import::node::{Node, size};
use crate::ops::{Class, Op, Window, WindowAxis, contraction};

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

pub(super) fn scaled(node: &mut Node, x: ValueId, factor: f64) -> Result<ValueId> {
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
    node.add(convolution(node, node.input(1)?)?, &node.operands()?)
}

/// The convolution of the first input with `weights` that the attributes describe.
pub(super) fn convolution(node: &Node, weights: ValueId) -> Result<Op> {
    let (mut geometry, groups) = geometry(node, weights)?;
    Ok(Op::Conv { window: geometry.slide(spatial(&node.shape(node.input(0)?))?, false)?, groups })
}

/// The window, and the number of groups.
fn geometry(node: &Node, weights: ValueId) -> Result<(Geometry, usize)> {
    let rank = spatial(&node.shape(node.input(0)?))?.len();
    let geometry = Geometry::read(&node.attributes, rank, Some(spatial(&node.shape(weights))?))?;
    Ok((geometry, size(node.attributes.int_or("group", 1)?, 1, "`group`")?))
}

pub(super) fn conv_transpose(node: &mut Node) -> Result<ValueId> {
    let (geometry, groups) = geometry(node, node.input(1)?)?;
    let shape = node.shape(node.input(0)?);
    let space = spatial(&shape)?;
    let extra = per_axis(&node.attributes, "output_padding", space.len(), 0)?;
    // Some exporters put the batch and channel axes in `output_shape` too.
    let wanted = node.attributes.ints("output_shape")?;
    let wanted = wanted.map(|list| &list[list.len().saturating_sub(space.len())..]);
    let mut window = Window(Vec::new());
    for (axis, &length) in space.iter().enumerate() {
        let (stride, dilation) = (geometry.strides[axis], geometry.dilations[axis]);
        let span = size(geometry.span(axis) as i64, 1, "the window's span")?;
        let full = (length as i64 - 1) * stride as i64 + (span + extra[axis]) as i64;
        let same = (geometry.padding != Padding::Explicit).then_some((length * stride) as i64);
        let (before, outputs) = match wanted.and_then(|list| list.get(axis).copied()).or(same) {
            Some(outputs) => {
                let total = (full - size(outputs, 0, "an output size")? as i64).max(0);
                ((total + i64::from(geometry.padding != Padding::SameUpper)) / 2, outputs)
            }
            None => {
                let [before, after] = geometry.pads[axis].map(|amount| amount as i64);
                (before, full - before - after)
            }
        };
        let (outputs, padding) = (size(outputs, 0, "an output size")?, size(before, 0, "padding")?);
        window.0.push(WindowAxis { size: geometry.taps[axis], stride, dilation, padding, outputs });
    }
    node.define("conv_transpose", Class::Product, &node.operands()?, |task, x| {
        contraction::conv_transpose(task, &x[0], &x[1], x.get(2), &window, groups)
    })
}
