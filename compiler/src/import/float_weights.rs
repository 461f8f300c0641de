//! Quantises the float weights of a model's matrix products, when the user asks for that.
//!
//! Each weight becomes what MatMulNBits would hold, so the graph's nodes and symbols stay the same.

use std::collections::HashMap;
use std::str::FromStr;

use half::bf16;
use kernym_format::{DType, Tensor};

use crate::constant::Constant;
use crate::dsl::TensorType;
use crate::error::{Error, Result, refuse};
use crate::graph::{Graph, ValueId};
use crate::ops::quantize::Blocks;
use crate::ops::{Class, Function, Op};

/// How many weights of a column share a scale.
const GROUP: usize = 32;
/// A narrower weight saves nothing, since it is padded to whole vectors.
const MIN_COLUMNS: usize = 16;

/// The integers that [`Model::quantize`](crate::Model::quantize) rounds weights to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// 4 bits.
    Int4,
    /// 8 bits.
    Int8,
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "int4" => Ok(Self::Int4),
            "int8" => Ok(Self::Int8),
            _ => refuse!("weights cannot be quantised to `{text}`; choose int4 or int8"),
        }
    }
}

/// Also gives the number of products whose weights were quantised, and of those left as floats.
pub(crate) fn quantize_weights(old: &Graph, to: Quantization) -> Result<(Graph, [usize; 2])> {
    let mut graph = old.with_inputs_only()?;
    let (mut values, mut done, mut counts) = (Vec::<ValueId>::new(), HashMap::new(), [0; 2]);
    for value in old.values() {
        let node = &old[value];
        let mut operands: Vec<_> = node.inputs.iter().map(|input| values[input.0]).collect();
        if matches!(node.op, Op::MatMul | Op::Conv { .. })
            && let Some(weight) = old.constant(node.inputs[1]).filter(|it| is_float(it))
        {
            let suits = node.op == Op::MatMul
                && weight.ty().dtype != DType::F64
                && matches!(weight.ty().fixed_shape()[..], [depth, columns]
                    if depth > 0 && depth % GROUP == 0 && columns >= MIN_COLUMNS);
            if suits && !done.contains_key(&operands[1]) {
                let quantised = match to {
                    Quantization::Int4 => quantised::<4>(weight),
                    Quantization::Int8 => quantised::<8>(weight),
                };
                done.insert(operands[1], graph.add_constant(quantised?));
            }
            operands[1] = if suits { done[&operands[1]] } else { operands[1] };
            counts[usize::from(!suits)] += 1;
        }
        values.push(match &node.op {
            Op::Input(position) => graph.inputs[*position],
            Op::Variable(position) => graph.variables[*position],
            Op::Constant(constant) => graph.add_constant(constant.clone()),
            op => graph.add(op.clone(), &operands, node.origins.clone())?,
        });
    }
    graph.set_roots(old, old.roots().map(|it| values[it.0]));
    Ok((graph, counts))
}

/// Whether it is a fixed tensor of floats that are not made from levels already.
fn is_float(weight: &Constant) -> bool {
    let is_levels = |source: &Constant| source.ty().dtype.size() == 1;
    weight.ty().dtype.is_float()
        && !weight.is_open()
        && !weight.flatten(&|_| true).1.iter().any(is_levels)
}

/// `weight` is `[depth, columns]`.
fn quantised<const BITS: usize>(weight: &Constant) -> Result<Constant> {
    let apply = |op: Op, operands: Vec<Constant>| {
        Constant::computed(op.define(&Vec::from_iter(operands.iter().map(Constant::ty)))?, operands)
    };
    let cast = |x: Constant, to: DType| match x.ty().dtype == to {
        true => Ok(x),
        false => apply(Op::Elementwise(Function::Cast(to)), vec![x]),
    };
    let (floats, shape) = (cast(weight.clone(), DType::F32)?, weight.ty().fixed_shape());
    let by_column = |dtype, length: usize| TensorType::new(dtype, &[shape[1], length]);
    let levels = Constant::derived(
        by_column(DType::U8, shape[0] * BITS / 8),
        floats.clone(),
        levels::<BITS>,
    );
    let scales =
        Constant::derived(by_column(DType::Bf16, shape[0] / GROUP), floats, scales::<BITS>);
    let scales = cast(scales, DType::F32)?;
    let blocks = Blocks { bits: BITS, length: GROUP };
    let op = Op::defined("dequantize", Class::Indexing, &[levels.ty(), scales.ty()], |task, x| {
        blocks.dequantize(task, x, shape[0])
    })?;
    let rows = apply(op, vec![levels, scales])?.allowing_int8_activations();
    cast(apply(Op::Transpose(vec![1, 0]), vec![rows])?, weight.ty().dtype)
}

/// Gives `each` the number of a group of rows, those rows, and the scale of each column.
///
/// The weight of greatest magnitude gets the lowest level, which has no positive counterpart. Scales
/// are `bf16`, which has every weight's range. Levels are found with the rounded scale, so its few
/// digits add no error.
fn for_each_group<const BITS: usize>(
    weight: &Tensor,
    mut each: impl FnMut(usize, &[f32], &[bf16]),
) {
    let columns = weight.shape()[1];
    for (group, bytes) in weight.bytes().chunks(GROUP * columns * size_of::<f32>()).enumerate() {
        let rows = Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)));
        let mut extremes = vec![0.0_f32; columns];
        for row in rows.chunks(columns) {
            for (extreme, &x) in extremes.iter_mut().zip(row) {
                // As bits, a NaN is the greatest of all, and so reaches the scale.
                *extreme = if x.abs().to_bits() > extreme.abs().to_bits() { x } else { *extreme };
            }
        }
        let scale = |extreme: &f32| bf16::from_f32(extreme / -((1 << (BITS - 1)) as f32));
        each(group, &rows, &Vec::from_iter(extremes.iter().map(scale)));
    }
}

fn scales<const BITS: usize>(weight: &Tensor, ty: &TensorType) -> Vec<u8> {
    let (mut all, groups) = (vec![[0; 2]; ty.elements().get()], weight.shape()[0] / GROUP);
    for_each_group::<BITS>(weight, |group, _, scales| {
        for (column, scale) in scales.iter().enumerate() {
            all[column * groups + group] = scale.to_le_bytes();
        }
    });
    all.into_flattened()
}

fn levels<const BITS: usize>(weight: &Tensor, ty: &TensorType) -> Vec<u8> {
    let (mut all, pitch) = (vec![0; ty.elements().get()], weight.shape()[0] * BITS / 8);
    let (middle, highest) = ((1 << (BITS - 1)) as f32, ((1 << BITS) - 1) as f32);
    for_each_group::<BITS>(weight, |group, rows, scales| {
        for (column, scale) in scales.iter().map(|it| it.to_f32()).enumerate() {
            let bytes = &mut all[column * pitch + group * GROUP * BITS / 8..];
            for step in 0..GROUP {
                // Where the scale is zero, any level will do.
                let level =
                    (rows[step * scales.len() + column] / scale + middle + 0.5).min(highest);
                bytes[step * BITS / 8] |= (level as u8) << (step * BITS % 8);
            }
        }
    });
    all
}
