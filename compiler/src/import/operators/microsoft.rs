//! The fused operators that ONNX Runtime's optimiser leaves in files, spelled out again.

use kernym_runtime::DType;

use super::attention::{join_heads, split_heads};
use super::gather::rows;
use super::{Importer, activation, product, quantize};
use crate::dsl::{BinaryOp, Expr, Reduction, Scalar};
use crate::error::{Result, refuse};
use crate::graph::ValueId;
use crate::import::node::{Node, sizes};
use crate::ops::activation::swish;
use crate::ops::{Attention, Class, Function, Op, Reduce, ReduceKind, SliceAxis};

pub(super) fn find(op_type: &str) -> Option<Importer> {
    use Importer::{Many, One};
    Some(match op_type {
        "Attention" => One(attention),
        "BiasGelu" | "Gelu" => One(|node| biased(node, Function::Gelu)),
        "DequantizeLinear" => One(quantize::dequantize),
        "EmbedLayerNormalization" => Many(embed),
        "FastGelu" => One(|node| biased(node, Function::GeluTanh)),
        "FusedMatMul" => One(matmul),
        "QuantizeLinear" => One(quantize::quantize),
        "QuickGelu" => One(|node| activation::with_alpha(node, "swish", 1.702, swish)),
        "SkipLayerNormalization" => Many(|node| skip_norm(node, true)),
        "SkipSimplifiedLayerNormalization" => Many(|node| skip_norm(node, false)),
        _ => return None,
    })
}

fn refuse_flags(node: &Node, names: &[&str]) -> Result<()> {
    for name in names {
        if node.attributes.flag(name, false)? {
            refuse!("`{name}` is not supported");
        }
    }
    Ok(())
}

/// `x` plus the input at `position`, if there is one.
fn plus(node: &mut Node, x: ValueId, position: usize) -> Result<ValueId> {
    node.optional(position).map_or(Ok(x), |addend| node.binary(BinaryOp::Add, x, addend))
}

fn biased(node: &mut Node, function: Function) -> Result<ValueId> {
    let x = plus(node, node.input(0)?, 1)?;
    node.apply(function, &[x])
}

fn matmul(node: &mut Node) -> Result<ValueId> {
    refuse_flags(node, &["transBatchA", "transBatchB"])?;
    let factors = [product::factor(node, 0, "transA")?, product::factor(node, 1, "transB")?];
    let result = node.add(Op::MatMul, &factors)?;
    product::scaled(node, result, node.attributes.float_or("alpha", 1.0)?)
}

/// The last axis of `x`, and the node's epsilon.
fn last_axis(node: &Node, x: ValueId) -> Result<(Vec<usize>, Scalar)> {
    let epsilon = Scalar::Float(node.attributes.float_or("epsilon", 1e-12)?);
    Ok((vec![node.rank(x).saturating_sub(1)], epsilon))
}

fn skip_norm(node: &mut Node, centred: bool) -> Result<Vec<ValueId>> {
    if node.outputs.iter().skip(1).take(2).any(|name| !name.is_empty()) {
        refuse!("its outputs for training are not supported");
    }
    let x = plus(node, node.input(0)?, if centred { 4 } else { 3 })?;
    let sum = node.binary(BinaryOp::Add, x, node.input(1)?)?;
    let (axes, epsilon) = last_axis(node, sum)?;
    let mut operands = vec![sum, node.input(2)?];
    operands.extend(node.optional(3).filter(|_| centred));
    let op = if centred { Op::LayerNorm { axes, epsilon } } else { Op::RmsNorm { axes, epsilon } };
    let normal = node.add(op, &operands)?;
    Ok(vec![normal, normal, normal, sum])
}

/// BERT's embeddings. Also gives each sequence's length, and the sum before its norm.
fn embed(node: &mut Node) -> Result<Vec<ValueId>> {
    node.attributes.ignore(&["mask_index_type"]);
    let (ids, table) = (node.input(0)?, node.input(3)?);
    let (&[batch, length], &[_, _]) = (&node.shape(ids)[..], &node.shape(table)[..]) else {
        refuse!("its tokens and its table of positions must be matrices");
    };
    let words = rows(node, node.input(2)?, ids)?;
    let positions = match node.optional(8) {
        Some(ids) => rows(node, table, ids)?,
        None => {
            node.add(Op::Slice(SliceAxis::along(&node.shape(table), 0, 0, length)), &[table])?
        }
    };
    let mut sum = node.binary(BinaryOp::Add, words, positions)?;
    if let Some(ids) = node.optional(1) {
        let segments = rows(node, node.input(4)?, ids)?;
        sum = node.binary(BinaryOp::Add, sum, segments)?;
    }
    let (axes, epsilon) = last_axis(node, sum)?;
    let normal =
        node.add(Op::LayerNorm { axes, epsilon }, &[sum, node.input(5)?, node.input(6)?])?;
    let lengths = match node.optional(7) {
        Some(mask) => {
            let kind = ReduceKind::Plain(Reduction::Sum);
            node.add(Op::Reduce(Reduce { kind, axes: vec![1], keep_axes: false }), &[mask])?
        }
        None => {
            let zero = node.scalar(0.0, DType::I32);
            node.add(Op::Expand(vec![batch]), &[zero])?
        }
    };
    Ok(vec![normal, lengths, sum])
}

/// Self-attention with its three projections packed in one weight.
fn attention(node: &mut Node) -> Result<ValueId> {
    refuse_flags(node, &["unidirectional", "do_rotary", "past_present_share_buffer"])?;
    if node.optional(4).is_some() {
        refuse!("its input `past` is not supported");
    }
    let packed = node.add(Op::MatMul, &[node.input(0)?, node.input(1)?])?;
    let packed = plus(node, packed, 2)?;
    let shape = node.shape(packed);
    let &[batch, length, features] = &shape[..] else { refuse!("its input must have three axes") };
    let widths = match node.attributes.ints("qkv_hidden_sizes")? {
        Some(list @ [_, _, _]) => sizes(list, 0, "a hidden size")?,
        Some(list) => refuse!("{list:?} are not three hidden sizes"),
        None => vec![features / 3; 3],
    };
    let mut projection = |part: usize| {
        let slice = SliceAxis::along(&shape, 2, widths[..part].iter().sum(), widths[part]);
        let slice = node.add(Op::Slice(slice), &[packed])?;
        split_heads(node, slice, "num_heads")
    };
    let (query, keys, values) = (projection(0)?, projection(1)?, projection(2)?);
    let mut operands = vec![query, node.add(Op::Transpose(vec![0, 1, 3, 2]), &[keys])?, values];
    match padding_bias(node, batch, length, node.dtype(query))? {
        Some(bias) => operands.push(plus(node, bias, 5)?),
        None => operands.extend(node.optional(5)),
    }
    let scale = node.attributes.float("scale")?.filter(|&scale| scale != 0.0);
    let scale = Scalar::Float(scale.unwrap_or(1.0 / (node.shape(query)[3] as f64).sqrt()));
    let mixed = node.add(Op::Attention(Attention { scale, zero_masked_rows: false }), &operands)?;
    join_heads(node, mixed)
}

/// What hides padding, which `mask_index` gives as lengths or as a flag for each key or pair.
fn padding_bias(
    node: &mut Node,
    batch: usize,
    length: usize,
    dtype: DType,
) -> Result<Option<ValueId>> {
    let hidden = Expr::constant(node.attributes.float_or("mask_filter_value", -1e4)?, dtype);
    let Some(mask) = node.optional(3) else { return Ok(None) };
    let shape = node.shape(mask);
    if ![batch, length, length].starts_with(&shape) || shape.is_empty() {
        refuse!("a mask of {shape:?} is not supported");
    }
    let rows = if shape.len() == 3 { length } else { 1 };
    let bias = node.define("mask", Class::Indexing, &[mask], |task, x| {
        Ok(task.map_as("mask", dtype, &[batch, 1, rows, length], |i| {
            let padding = match shape.len() {
                1 => x[0].at([&i[0]]).cast(DType::I64).at_most(i[3].clone()),
                2 => x[0].at([&i[0], &i[3]]).at_most(0),
                _ => x[0].at([&i[0], &i[2], &i[3]]).at_most(0),
            };
            padding.select(hidden, 0)
        }))
    });
    bias.map(Some)
}
