//! The `com.microsoft` operators that ONNX Runtime's optimiser writes. Each is decomposed into
//! ordinary operators.

mod attention;
mod blocks;
mod decoder;
mod quantized;
mod window_cache;

use kernym_format::DType;

use super::gather::rows;
use super::{Importer, activation, product, quantize};
use crate::dsl::{BinaryOp, Reduction, Scalar, UnaryOp};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::node::Node;
use crate::ops::activation::{self as formula, swish};
use crate::ops::{Function, Op, Reduce, ReduceKind, SliceAxis};

pub(super) fn find(op_type: &str) -> Option<Importer> {
    use Importer::{Many, One};
    Some(match op_type {
        "Attention" => Many(attention::packed),
        "BiasGelu" | "Gelu" => One(|node| biased(node, Function::Gelu)),
        "DequantizeLinear" => One(quantize::dequantize),
        "EmbedLayerNormalization" => Many(embed),
        "FastGelu" => One(|node| biased(node, Function::GeluTanh)),
        "FusedConv" => One(conv),
        "FusedGemm" => One(gemm),
        "FusedMatMul" => One(matmul),
        "GatherBlockQuantized" => One(blocks::gather),
        "GroupQueryAttention" => Many(decoder::grouped_query),
        "MatMulNBits" => One(blocks::matmul),
        "MultiHeadAttention" => Many(attention::separate),
        "QAttention" => Many(attention::quantized),
        "QuantizeLinear" => One(quantize::quantize),
        "QuickGelu" => One(|node| activation::with_alpha(node, "swish", 1.702, swish)),
        "RotaryEmbedding" => One(decoder::rotary),
        "SkipLayerNormalization" => Many(|node| skip_norm(node, true)),
        "SkipSimplifiedLayerNormalization" => Many(|node| skip_norm(node, false)),
        _ => return quantized::find(op_type).map(One),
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

/// Refuses the inputs that have these `names`, the first of which is at `position`.
fn refuse_inputs(node: &Node, position: usize, names: &[&str]) -> Result<()> {
    match (position..).zip(names).find(|(position, _)| node.optional(*position).is_some()) {
        Some((_, name)) => refuse!("its input `{name}` is not supported"),
        None => Ok(()),
    }
}

/// Imports one value for each of `items`.
fn try_map<T, const N: usize>(
    items: [T; N],
    import: impl FnMut(T) -> Result<ValueId>,
) -> Result<[ValueId; N]> {
    let values = items.into_iter().map(import).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|position| values[position]))
}

/// `x` plus the input at `position`, if there is one.
fn add_optional_input(node: &mut Node, x: ValueId, position: usize) -> Result<ValueId> {
    node.optional(position).map_or(Ok(x), |addend| node.binary(BinaryOp::Add, x, addend))
}

fn biased(node: &mut Node, function: Function) -> Result<ValueId> {
    let x = add_optional_input(node, node.input(0)?, 1)?;
    node.apply(function, &[x])
}

fn matmul(node: &mut Node) -> Result<ValueId> {
    for (position, name) in ["transBatchA", "transBatchB"].into_iter().enumerate() {
        let (x, rank) = (node.input(position)?, node.rank(node.input(position)?));
        if node.attributes.flag(name, false)? && rank > 2 {
            let rows_after_batches = (1..rank - 1).chain([0, rank - 1]).collect();
            node.inputs[position] = Some(node.add(Op::Transpose(rows_after_batches), &[x])?);
        }
    }
    let factors = [product::factor(node, 0, "transA")?, product::factor(node, 1, "transB")?];
    let result = node.add(Op::MatMul, &factors)?;
    product::scaled(node, result, node.attributes.float_or("alpha", 1.0)?)
}

fn conv(node: &mut Node) -> Result<ValueId> {
    let mut operands = vec![node.input(0)?, node.input(1)?];
    operands.extend(node.optional(2));
    let result = node.add(super::window::convolution(node, operands[1])?, &operands)?;
    let result = add_optional_input(node, result, 3)?;
    let parameters = node.attributes.floats("activation_params")?.unwrap_or_default();
    activated(node, result, &parameters.iter().map(|&number| number.into()).collect::<Vec<_>>())
}

fn gemm(node: &mut Node) -> Result<ValueId> {
    let result = product::gemm(node)?;
    let names = ["activation_alpha", "activation_beta", "activation_gamma"];
    let parameters = names.iter().filter_map(|name| node.attributes.float(name).transpose());
    let parameters = parameters.collect::<Result<Vec<_>>>()?;
    activated(node, result, &parameters)
}

/// Applies the operator that the attribute `activation` names.
fn activated(node: &mut Node, x: ValueId, parameters: &[f64]) -> Result<ValueId> {
    match (node.attributes.text("activation")?.unwrap_or(""), parameters) {
        ("", _) => Ok(x),
        ("Relu", _) => node.apply(Function::Relu, &[x]),
        ("Sigmoid", _) => node.apply(Function::Sigmoid, &[x]),
        ("Tanh", _) => node.apply(Function::Unary(UnaryOp::Tanh), &[x]),
        ("HardSwish", _) => node.map("hard_swish", [x], |[x]| formula::hard_swish(x)),
        ("Softplus", _) => node.map("softplus", [x], |[x]| formula::softplus(x)),
        ("Softsign", _) => node.map("softsign", [x], |[x]| formula::softsign(x)),
        ("Clip", &[min, max]) => node.map("clip", [x], |[x]| x.max(min).min(max)),
        ("Elu", &[alpha]) => node.map("elu", [x], |[x]| formula::elu(x, alpha)),
        ("Selu", &[alpha, gamma]) => node.map("selu", [x], |[x]| formula::elu(x, alpha) * gamma),
        ("LeakyRelu", &[slope]) => node.map("leaky_relu", [x], |[x]| formula::leaky_relu(x, slope)),
        ("HardSigmoid", &[slope, offset]) => {
            node.map("hard_sigmoid", [x], |[x]| formula::hard_sigmoid(x, slope, offset))
        }
        (other, _) => refuse!("the activation `{other}` with {parameters:?} is not supported"),
    }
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
    let x = add_optional_input(node, node.input(0)?, if centred { 4 } else { 3 })?;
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
