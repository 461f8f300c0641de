//! Quantisation, and products of quantised tensors.

use kernym_format::DType;

use super::window::convolution;
use crate::dsl::{BinaryOp, Reduction};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::node::{Dequantised, Node, axis, size};
use crate::ops::quantize::{self, Granularity};
use crate::ops::{Class, Op, Reduce, ReduceKind};
use crate::size::Size;

/// One scale and one zero point for the whole tensor.
pub(super) const PER_TENSOR: Granularity = Granularity::Along(0);

fn spread(node: &Node) -> Result<Granularity> {
    let along = axis(node.attributes.int_or("axis", 1)?, node.rank(node.input(0)?));
    match size(node.attributes.int_or("block_size", 0)?, 0, "`block_size`")? {
        // A per-tensor scale has no axis, so the default axis may be out of range.
        0 if node.shape(node.input(1)?).iter().all(|&size| size == 1) => Ok(PER_TENSOR),

        0 => Ok(Granularity::Along(along?)),
        length => Ok(Granularity::Blocks { axis: along?, length }),
    }
}

pub(super) fn quantize(node: &mut Node) -> Result<ValueId> {
    let saturate = node.attributes.flag("saturate", true)?;
    let declared = node.attributes.dtype("output_dtype")?;
    let to = node.optional(2).map(|zero| node.dtype(zero)).or(declared).unwrap_or(DType::U8);
    let (spread, mut operands) = (spread(node)?, node.operands()?);
    if let Some(precision) = node.attributes.dtype("precision")? {
        operands[1] = node.cast(operands[1], precision)?;
    }
    if !to.is_float() {
        return to_integers(node, &operands, spread, to);
    }
    node.define("quantize", Class::Elementwise, &operands, |task, x| {
        quantize::to_minifloats(task, x, spread, to, saturate)
    })
}

pub(super) fn to_integers(
    node: &mut Node,
    operands: &[ValueId],
    spread: Granularity,
    to: DType,
) -> Result<ValueId> {
    node.define("quantize", Class::Elementwise, operands, |task, x| {
        quantize::quantize(task, x, spread, to)
    })
}

pub(super) fn dequantize(node: &mut Node) -> Result<ValueId> {
    let to = node.attributes.dtype("output_dtype")?.unwrap_or(node.dtype(node.input(1)?));
    if to.is_narrow() {
        refuse!("it cannot give {to}; set `output_dtype` to a wider float");
    }
    // Integers of 4 or 2 bits then take the route of bytes, on which a product finds their range.
    for position in 0..node.inputs.len() {
        if let Some(x) = node.optional(position).filter(|&x| !node.dtype(x).is_float()) {
            node.inputs[position] = Some(node.cast(x, node.dtype(x).widened())?);
        }
    }
    let (spread, levels, scale) = (spread(node)?, node.input(0)?, node.input(1)?);
    let result = to_floats(node, &node.operands()?, spread, to)?;
    let is_single = |it: ValueId| node.graph()[it].ty.elements() == 1;
    let parameters = || [scale].into_iter().chain(node.optional(2));
    let axis = match spread {
        _ if parameters().all(is_single) => None,
        Granularity::Along(axis) if parameters().all(|it| node.rank(it) == 1) => Some(axis),
        _ => return Ok(result),
    };
    let given = Dequantised { levels, scale, zero: node.optional(2), axis };
    node.builder.dequantised.insert(result, given);
    Ok(result)
}

pub(super) fn to_floats(
    node: &mut Node,
    operands: &[ValueId],
    spread: Granularity,
    to: DType,
) -> Result<ValueId> {
    node.define("dequantize", Class::Elementwise, operands, |task, x| {
        quantize::dequantize(task, x, spread, to)
    })
}

pub(super) fn dynamic(node: &mut Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let mut extreme = |op| {
        let axes = (0..node.rank(x)).collect();
        node.add(Op::Reduce(Reduce { kind: ReduceKind::Plain(op), axes, keep_axes: false }), &[x])
    };
    let (low, high) = (extreme(Reduction::Min)?, extreme(Reduction::Max)?);
    let scale = node.map("scale", [low, high], |[low, high]| quantize::range_scale(low, high))?;
    let zero =
        node.map("zero_point", [low, scale], |[low, s]| quantize::range_zero_point(low, s))?;
    Ok(vec![to_integers(node, &[x, scale, zero], PER_TENSOR, DType::U8)?, scale, zero])
}

/// One operand of an integer product: its quantised values and its zero point.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    pub values: ValueId,
    pub zero: Option<ValueId>,
}

/// The factors whose values and zero points are the inputs at these positions.
pub(super) fn factors(node: &Node, values: [usize; 2], zeros: [usize; 2]) -> Result<[Factor; 2]> {
    let factor = |side: usize| {
        node.input(values[side]).map(|values| Factor { values, zero: node.optional(zeros[side]) })
    };
    Ok([factor(0)?, factor(1)?])
}

/// Whether `value` is known to hold nothing but zeros, at every size.
pub(super) fn is_all_zeros(node: &Node, value: ValueId) -> Result<bool> {
    let Some(constant) = node.graph().constant(value).filter(|it| !it.is_open()) else {
        return Ok(false);
    };
    Ok(constant.scalars()?.iter().all(|number| number.float() == 0.0))
}

/// Subtracts each factor's zero points, which lie along its axis in `axes`, and applies `op` in
/// `i32`. The factors stay 8 bits wide in memory.
pub(super) fn integer_product(
    node: &mut Node,
    op: &Op,
    mut factors: [Factor; 2],
    axes: [usize; 2],
) -> Result<ValueId> {
    // Symmetric weights usually come with a zero point for each channel, which would cost a correction.
    let channels = node.shape(factors[1].values).get(axes[1]).copied();
    if let Some(zeros) = factors[1].zero
        && node.shape(zeros) == channels.as_slice()
        && is_all_zeros(node, zeros)?
    {
        factors[1].zero = None;
    }
    let mut operands = vec![factors[0].values, factors[1].values];
    operands.extend(factors.iter().filter_map(|factor| factor.zero));
    node.define(&format!("{}_integer", op.word()), Class::Product, &operands, |task, x| {
        let mut given = x[2..].iter();
        let centre = |side: usize| {
            let zero = factors[side].zero.and_then(|_| given.next());
            quantize::centre(task, &x[side], zero, Granularity::Along(axes[side]))
        };
        let centred = (0..2).map(centre).collect::<Result<Vec<_>>>()?;
        op.build(task, &centred)
    })
}

/// An integer matrix product. The zero points may be per row and per column.
pub(super) fn matmul(node: &mut Node, factors: [Factor; 2]) -> Result<ValueId> {
    let [left, right] = factors.map(|factor| node.rank(factor.values));
    integer_product(node, &Op::MatMul, factors, [left.saturating_sub(2), right.saturating_sub(1)])
}

/// An integer convolution. The weights' zero points may be per filter.
fn conv(node: &mut Node, factors: [Factor; 2]) -> Result<ValueId> {
    integer_product(node, &convolution(node, factors[1].values)?, factors, [1, 0])
}

pub(super) fn matmul_integer(node: &mut Node) -> Result<ValueId> {
    matmul(node, factors(node, [0, 1], [2, 3])?)
}

pub(super) fn conv_integer(node: &mut Node) -> Result<ValueId> {
    conv(node, factors(node, [0, 1], [2, 3])?)
}

pub(super) fn linear_matmul(node: &mut Node) -> Result<ValueId> {
    let product = matmul(node, factors(node, [0, 3], [2, 5])?)?;
    let Some(row) = node.rank(product).checked_sub(2) else { refuse!("it needs matrices") };
    requantize(node, product, [row, row + 1])
}

pub(super) fn linear_conv(node: &mut Node) -> Result<ValueId> {
    let mut product = conv(node, factors(node, [0, 3], [2, 5])?)?;
    if let Some(bias) = node.optional(8) {
        let mut per_filter = vec![Size::ONE; node.rank(product) - 1];
        per_filter[0] = node.shape(product)[1];
        let bias = node.reshape(bias, &per_filter)?;
        product = node.binary(BinaryOp::Add, product, bias)?;
    }
    requantize(node, product, [0, 1])
}

/// Dequantises an integer `product`, given its factors' scales, which lie along `axes`.
pub(super) fn rescale(
    node: &mut Node,
    product: ValueId,
    [left, right]: [ValueId; 2],
    axes: [usize; 2],
) -> Result<ValueId> {
    let [first, second] = axes.map(Granularity::Along);
    node.define("dequantize", Class::Elementwise, &[product, left, right], |task, x| {
        quantize::rescale(task, &x[0], [(&x[1], first), (&x[2], second)])
    })
}

/// Quantises the integer `product` again, with the output's scale and zero point.
fn requantize(node: &mut Node, product: ValueId, axes: [usize; 2]) -> Result<ValueId> {
    let dequantized = rescale(node, product, [node.input(1)?, node.input(4)?], axes)?;
    let (scale, zero) = (node.cast(node.input(6)?, DType::F32)?, node.input(7)?);
    to_integers(node, &[dequantized, scale, zero], Granularity::Along(axes[0]), node.dtype(zero))
}
