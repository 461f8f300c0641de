//! Matrix products and convolutions.

use super::qdq::Factors;
use super::window::{Padding, convolution, geometry, per_axis, spatial};
use crate::dsl::{BinaryOp, Scalar};
use crate::error::{Result, refuse};
use crate::graph::{self, Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, extent, size};
use crate::ops::{Class, Function, Op, SliceAxis, Window, WindowAxis, contraction};
use crate::size::Size;

pub(super) fn matmul(node: &mut Node) -> Result<ValueId> {
    let [left, right] = [node.shape(node.input(0)?), node.shape(node.input(1)?)];
    let [columns, result_columns] =
        [right.len(), left.len().max(right.len())].map(|rank| rank.saturating_sub(1));
    match Factors::of(node, columns, left.last().copied().unwrap_or_default())? {
        Some(factors) => {
            let levels = factors.levels();
            factors.multiply(node, &Op::MatMul, levels, [columns, result_columns])
        }
        None => node.add(Op::MatMul, &node.operands()?),
    }
}

pub(super) fn einsum(node: &mut Node) -> Result<ValueId> {
    let equation = required(node.attributes.text("equation")?, "equation")?.to_string();
    graph::einsum(node, &equation, &node.operands()?)
}

pub(super) fn gemm(node: &mut Node) -> Result<ValueId> {
    let (alpha, beta) =
        (node.attributes.float_or("alpha", 1.0)?, node.attributes.float_or("beta", 1.0)?);
    let (weights, columns) =
        (node.shape(node.input(1)?), usize::from(!node.attributes.flag("transB", false)?));
    let factors = match weights[..] {
        [_, _] if node.rank(node.input(0)?) == 2 => {
            Factors::of(node, columns, weights[1 - columns])?
        }
        _ => None,
    };
    let [a, b] = factors.as_ref().map_or([node.input(0)?, node.input(1)?], Factors::levels);
    let operands = [swapped(node, a, "transA")?, swapped(node, b, "transB")?];
    let product = match factors {
        Some(factors) => factors.multiply(node, &Op::MatMul, operands, [1, 1])?,
        None => node.add(Op::MatMul, &operands)?,
    };
    let product = scaled(node, product, alpha)?;
    // As in BLAS, a beta of zero means that the addend is not read, even if it holds NaN.
    let Some(addend) = node.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    let addend = scaled(node, addend, beta)?;
    node.binary(BinaryOp::Add, product, addend)
}

/// The input at `position`, with its last two axes swapped if the attribute `transposed` is set.
pub(super) fn factor(node: &mut Node, position: usize, transposed: &str) -> Result<ValueId> {
    swapped(node, node.input(position)?, transposed)
}

fn swapped(node: &mut Node, x: ValueId, transposed: &str) -> Result<ValueId> {
    let rank = node.rank(x);
    if !node.attributes.flag(transposed, false)? || rank < 2 {
        return Ok(x);
    }
    node.add(Op::Transpose((0..rank - 2).chain([rank - 1, rank - 2]).collect()), &[x])
}

pub(super) fn scaled(node: &mut Node, x: ValueId, factor: f64) -> Result<ValueId> {
    if factor == 1.0 {
        return Ok(x);
    }
    if !node.dtype(x).is_float() && factor.fract() != 0.0 {
        refuse!("cannot scale integers by {factor}");
    }
    if node.dtype(x).is_float() && Scalar::number(factor, node.dtype(x)).float() != factor {
        // A half would round the factor, perhaps to zero or to infinity.
        return node.map("mul", [x], |[x]| x * factor);
    }
    let factor = node.scalar(factor, node.dtype(x));
    node.binary(BinaryOp::Mul, x, factor)
}

pub(super) fn conv(node: &mut Node) -> Result<ValueId> {
    let (op, weights) = (convolution(node, node.input(1)?)?, node.shape(node.input(1)?));
    let Some(factors) = Factors::of(node, 0, weights[1..].iter().product())? else {
        return node.add(op, &node.operands()?);
    };
    let levels = factors.levels();
    let product = factors.multiply(node, &op, levels, [0, 1])?;
    let Some(bias) = node.optional(2) else { return Ok(product) };
    let mut per_filter = vec![Size::ONE; weights.len() - 1];
    per_filter[0] = weights[0];
    let bias = node.reshape(bias, &per_filter)?;
    node.binary(BinaryOp::Add, product, bias)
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
        let span = extent(geometry.span(axis), 1, "the window's span")?;
        let full = (length - 1) * stride + span + extra[axis];
        let same = (geometry.padding != Padding::Explicit).then_some(length * stride);
        let (before, outputs) =
            match wanted.and_then(|list| list.get(axis)).map(|&size| Size::from(size)).or(same) {
                Some(outputs) => {
                    let total = (full - extent(outputs, 0, "an output size")?).max(0);
                    ((total + i64::from(geometry.padding != Padding::SameUpper)) / 2, outputs)
                }
                None => {
                    let [before, after] = geometry.pads[axis];
                    (before, full - before - after)
                }
            };
        let (outputs, padding) =
            (extent(outputs, 0, "an output size")?, extent(before, 0, "padding")?);
        window.0.push(WindowAxis { size: geometry.taps[axis], stride, dilation, padding, outputs });
    }
    node.define("conv_transpose", Class::Product, &node.operands()?, |task, x| {
        contraction::conv_transpose(task, &x[0], &x[1], x.get(2), &window, groups)
    })
}

/// A causal depthwise convolution over time. It also gives the last samples, as the state for the
/// next call.
pub(super) fn causal_conv(node: &mut Node) -> Result<Vec<ValueId>> {
    let (x, weights) = (node.input(0)?, node.input(1)?);
    let (&[batch, channels, length], &[_, _, taps]) =
        (&node.shape(x)[..], &node.shape(weights)[..])
    else {
        refuse!("cannot convolve {:?} with {:?} over time", node.shape(x), node.shape(weights));
    };
    if !taps.at_least(1)? {
        refuse!("cannot convolve {:?} with {:?} over time", node.shape(x), node.shape(weights));
    }
    let dilation = size(node.attributes.int_or("dilation", 1)?, 1, "`dilation`")?;
    let history = extent((taps - 1) * dilation, 0, "the length of the state")?;
    let zero = node.scalar(0.0, node.dtype(x));
    let past = node.optional(3).unwrap_or(zero);
    let past = node.add(Op::Expand(vec![batch, channels, history]), &[past])?;
    let all = node.add(Op::Concat(2), &[past, x])?;
    let window = Window(vec![WindowAxis { dilation, ..WindowAxis::dense(taps, length) }]);
    let operands: Vec<_> = [all, weights].into_iter().chain(node.optional(2)).collect();
    let mut result =
        node.add(Op::Conv { window, groups: channels.fixed_count()?.max(1) }, &operands)?;
    if node.attributes.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        result = node.apply(Function::Silu, &[result])?;
    }
    let state = SliceAxis::along(&node.shape(all), 2, length, history);
    Ok(vec![result, node.add(Op::Slice(state), &[all])?])
}

pub(super) fn grouped_matmul(node: &mut Node) -> Result<ValueId> {
    let mut operands = vec![node.input(0)?, factor(node, 1, "transB")?, node.input(2)?];
    operands.extend(node.optional(3));
    node.define("grouped_matmul", Class::Product, &operands, |task, x| {
        contraction::routed_matmul(task, [&x[0], &x[1], &x[2]], x.get(3))
    })
}

pub(super) fn determinant(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    match node.shape(x)[..] {
        [.., rows, columns]
            if node.dtype(x).is_float() && rows.equals(columns)? && rows.at_least(1)? => {}
        _ => refuse!("{} is not square matrices of floats", node.graph()[x].ty),
    }
    node.define("det", Class::Opaque, &[x], |task, x| {
        Ok(crate::ops::determinant::determinant(task, &x[0]))
    })
}
