//! Affine quantisation: a real number is `(level - zero_point) × scale`.

use kernym_format::{DType, Minifloat};

use super::narrow::saturated;
use crate::dsl::{Expr, Index, TaskBuilder, TensorRef};
use crate::error::{Result, refuse};
use crate::size::{Size, same_shape};

/// The granularity of scales and zero points. A single number always covers the whole tensor.
#[derive(Clone, Copy)]
pub(crate) enum Granularity {
    /// A vector has one for each position along this axis; anything else broadcasts.
    Along(usize),
    /// They have the tensor's shape, except that `length` elements along `axis` share one entry.
    Blocks { axis: usize, length: usize },
}

impl Granularity {
    /// Asks what [`read`](Self::read) has to know about open sizes, so that it can compare formulas.
    fn settle<'a>(
        self,
        parameters: impl IntoIterator<Item = &'a TensorRef>,
        x: &TensorRef,
    ) -> Result<()> {
        for own in parameters.into_iter().filter(|it| it.ty.elements() != 1).map(TensorRef::shape) {
            match (self, own) {
                (Self::Along(axis), [only]) => {
                    only.broadcast(x.shape().get(axis).copied().unwrap_or(Size::ONE))?;
                }
                (Self::Along(_), _) => {
                    for (own, &size) in own.iter().rev().zip(x.shape().iter().rev()) {
                        own.broadcast(size)?;
                    }
                }
                (Self::Blocks { axis, length }, _) => {
                    let mut shape = x.shape().to_vec();
                    shape[axis] = shape[axis].div_ceil(length);
                    same_shape(own, &shape)?;
                }
            }
        }
        Ok(())
    }

    /// The entry of `parameter` for the element `index` of `x`.
    fn read(self, parameter: &TensorRef, x: &TensorRef, index: &[Index]) -> Expr {
        let own = parameter.shape();
        match self {
            _ if parameter.ty.elements() == 1 => return parameter.at(own.iter().map(|_| 0)),
            Self::Along(axis) if x.shape().get(axis..=axis) == Some(own) => {
                return parameter.at([&index[axis]]);
            }
            Self::Along(_) if own.len() > 1 => {
                if super::broadcast(&[own, x.shape()]).is_ok_and(|joint| joint == x.shape()) {
                    return parameter.broadcast_at(index);
                }
            }
            Self::Along(_) => {}
            Self::Blocks { axis, length } => {
                let (mut shape, mut index) = (x.shape().to_vec(), index.to_vec());
                shape[axis] = shape[axis].div_ceil(length);
                index[axis] = &index[axis] / length as i64;
                if shape == own {
                    return parameter.at(index);
                }
            }
        }
        Expr::mistake(format!("the scale or zero point {} does not suit {}", parameter.ty, x.ty))
    }
}

/// Takes the tensor, the scale and maybe the zero point. Ties go to even, and results saturate.
pub(crate) fn quantize(
    task: &mut TaskBuilder,
    operands: &[TensorRef],
    spread: Granularity,
    to: DType,
) -> Result<TensorRef> {
    let [x, scale, zero @ ..] = operands else { refuse!("the scale is missing") };
    spread.settle(&operands[1..], x)?;
    // A node of its own rounds the quotient to the scale's type, which decides what is a tie.
    let steps = task.map_as("steps", scale.dtype(), x.shape(), |i| {
        x.at(i).cast(DType::F32) / spread.read(scale, x, i).cast(DType::F32)
    });
    Ok(task.map("quantize", x.shape(), |i| {
        let shift = |level: Expr, zero| level + spread.read(zero, x, i).cast(DType::F32);
        zero.iter().fold(steps.at(i).round(), shift).cast(to)
    }))
}

/// Like [`quantize`], to a narrow float.
pub(crate) fn to_minifloats(
    task: &mut TaskBuilder,
    operands: &[TensorRef],
    spread: Granularity,
    to: DType,
    saturate: bool,
) -> Result<TensorRef> {
    let [x, scale, zero @ ..] = operands else { refuse!("the scale is missing") };
    if Minifloat::of(to).is_none() {
        refuse!("it cannot quantise to {to}");
    }
    spread.settle(&operands[1..], x)?;
    let is_half = matches!(scale.dtype(), DType::F16 | DType::Bf16);
    let precision = if is_half { scale.dtype() } else { DType::F32 };
    Ok(task.map("quantize", x.shape(), |i| {
        let read = |parameter| spread.read(parameter, x, i).cast(DType::F32);
        let steps = (x.at(i).cast(DType::F32) / read(scale)).cast(precision);
        // In ONNX's reference, a zero point of zero keeps the sign of -0 only for 8 bits.
        let level = zero.iter().fold(steps, |level, zero| match to {
            DType::F4E2M1 => level + read(zero),
            _ => level - (0.0 - read(zero)),
        });
        if saturate { saturated(&level, to) } else { level }.cast(to)
    }))
}

/// Takes the tensor, the scale and maybe the zero point.
pub(crate) fn dequantize(
    task: &mut TaskBuilder,
    operands: &[TensorRef],
    spread: Granularity,
    to: DType,
) -> Result<TensorRef> {
    let [x, scale, zero @ ..] = operands else { refuse!("the scale is missing") };
    spread.settle([scale], x)?;
    let steps = if Minifloat::of(x.dtype()).is_some() {
        spread.settle(zero, x)?;
        task.map("centred", x.shape(), |i| {
            let shift = |level: Expr, zero| level - spread.read(zero, x, i).cast(DType::F32);
            zero.iter().fold(x.at(i).cast(DType::F32), shift)
        })
    } else {
        centre(task, x, zero.first(), spread)?
    };
    Ok(task.map("dequantize", x.shape(), |i| {
        (steps.at(i).cast(DType::F32) * spread.read(scale, x, i).cast(DType::F32)).cast(to)
    }))
}

/// `x - zero`, as `i32`.
pub(crate) fn centre(
    task: &mut TaskBuilder,
    x: &TensorRef,
    zero: Option<&TensorRef>,
    spread: Granularity,
) -> Result<TensorRef> {
    if x.dtype().is_float() {
        refuse!("{} is not quantised", x.ty);
    }
    spread.settle(zero, x)?;
    Ok(task.map("centred", x.shape(), |i| {
        let shift = |level: Expr, zero| level - spread.read(zero, x, i).cast(DType::I32);
        zero.into_iter().fold(x.at(i).cast(DType::I32), shift)
    }))
}

/// The scale that spreads `low..=high`, widened to hold zero, over the values of a `u8`.
pub(crate) fn range_scale(low: Expr, high: Expr) -> Expr {
    let width = high.max(0) - low.min(0);
    width.equals(0).select(1, width / 255.0)
}

pub(crate) fn range_zero_point(low: Expr, scale: Expr) -> Expr {
    (-low.min(0) / scale).round().cast(DType::U8)
}

/// The real value of an integer `product`, given the scales of its two factors.
pub(crate) fn rescale(
    task: &mut TaskBuilder,
    product: &TensorRef,
    scales: [(&TensorRef, Granularity); 2],
) -> Result<TensorRef> {
    scales.iter().try_for_each(|&(scale, spread)| spread.settle([scale], product))?;
    Ok(task.map("dequantize", product.shape(), |i| {
        let [a, b] = scales.map(|(scale, spread)| spread.read(scale, product, i).cast(DType::F32));
        product.at(i).cast(DType::F32) * (a * b)
    }))
}

/// Levels of a few bits, packed into bytes from the low bits up, in blocks along the last axis.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    /// A divisor of 8.
    pub bits: usize,
    pub length: usize,
}

impl Blocks {
    /// Gives rows of `length` numbers. Takes the levels, each block's scale, and maybe its zero
    /// point, which is a float or is packed like the levels. The default is the middle level.
    pub fn dequantize(
        self,
        task: &mut TaskBuilder,
        operands: &[TensorRef],
        length: usize,
    ) -> Result<TensorRef> {
        let [levels, scales, zeros @ ..] = operands else { refuse!("the scales are missing") };
        let rows = levels.shape().split_last().map_or(&[][..], |(_, rows)| rows);
        let blocks = length.div_ceil(self.length);
        let holds = |x: &TensorRef, count: usize| {
            let count =
                if x.dtype() == DType::U8 { (count * self.bits).div_ceil(8) } else { count };
            matches!(x.shape().split_last(), Some((&own, leading)) if leading == rows && own.is_at_least(count))
        };
        if levels.dtype() != DType::U8 || !holds(levels, length) {
            refuse!("{} does not hold rows of {length} levels of {} bits", levels.ty, self.bits);
        }
        if !same_shape(scales.shape(), &[rows, &[blocks.into()]].concat())?
            || !zeros.iter().all(|x| holds(x, blocks))
        {
            refuse!(
                "the scales or zero points do not suit {blocks} blocks in each row of {}",
                levels.ty
            );
        }
        Ok(task.map("dequantize", &[rows, &[length.into()]].concat(), |i| {
            let (row, column) = (&i[..rows.len()], &i[rows.len()]);
            let block = column / self.length as i64;
            let middle = Expr::constant(f64::from(1 << (self.bits - 1)), DType::F32);
            let zero = zeros.first().map_or(middle, |zeros| self.read(zeros, row, &block));
            let scale = scales.at([row, &[block]].concat()).cast(DType::F32);
            ((self.read(levels, row, column) - zero) * scale).cast(scales.dtype())
        }))
    }

    fn read(self, x: &TensorRef, row: &[Index], column: &Index) -> Expr {
        if x.dtype() != DType::U8 {
            return x.at(row.iter().chain([column])).cast(DType::F32);
        }
        let per_byte = 8 / self.bits as i64;
        let byte = x.at([row, &[column / per_byte]].concat()).cast(DType::I32);
        let shift = Expr::from(column % per_byte * self.bits as i64).cast(DType::I32);
        ((byte >> shift) & ((1 << self.bits) - 1)).cast(DType::F32)
    }
}
