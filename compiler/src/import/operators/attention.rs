//! ONNX's own Attention and RotaryEmbedding.

use kernym_format::DType;

use super::gather::rows;
use crate::dsl::{BinaryOp, Scalar, compute_type};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, size};
use crate::ops::position::{self, Band, Bias, Lengths};
use crate::ops::{Attention, Class, Op, SliceAxis, ZeroedRows};
use crate::size::Size;

pub(super) fn head_count(node: &Node, name: &str) -> Result<usize> {
    size(required(node.attributes.int(name)?, name)?, 1, "the number of heads")
}

/// Reshapes `[batch, length, heads × width]` to `[batch, length, heads, width]`. `count` names the
/// attribute that holds the number of heads.
pub(super) fn unpack_heads(node: &mut Node, x: ValueId, count: &str) -> Result<ValueId> {
    let heads = head_count(node, count)?;
    match node.shape(x)[..] {
        [batch, length, features] => {
            node.reshape(x, &[batch, length, heads.into(), features / heads])
        }
        ref other => refuse!("cannot split {other:?} into heads"),
    }
}

/// Brings `x` to `[batch, heads, length, width]`, unless it has four axes already.
pub(super) fn split_heads(node: &mut Node, x: ValueId, count: &str) -> Result<ValueId> {
    node.attributes.ignore(&[count]);
    if node.rank(x) == 4 {
        return Ok(x);
    }
    let unpacked = unpack_heads(node, x, count)?;
    node.add(Op::Transpose(vec![0, 2, 1, 3]), &[unpacked])
}

pub(super) fn merge_heads(node: &mut Node, x: ValueId) -> Result<ValueId> {
    let moved = node.add(Op::Transpose(vec![0, 2, 1, 3]), &[x])?;
    let shape = node.shape(moved);
    node.reshape(moved, &[shape[0], shape[1], shape[2] * shape[3]])
}

/// Repeats each head of `x` for the group of query `heads` that shares it.
pub(super) fn repeat_heads(node: &mut Node, x: ValueId, heads: Size) -> Result<ValueId> {
    let shape = node.shape(x);
    // The numbers of heads are fixed by the model. So this test cannot make the graph depend on the
    // sizes of the inputs.
    if shape[1].equals(heads)? || shape[1].equals(0)? {
        return Ok(x);
    }
    let single = node.reshape(x, &[shape[0], shape[1], Size::ONE, shape[2], shape[3]])?;
    let grouped = node.add(Op::Expand(vec![heads / shape[1], Size::ONE, Size::ONE]), &[single])?;
    node.reshape(grouped, &[shape[0], heads, shape[2], shape[3]])
}

pub(super) fn attention(node: &mut Node) -> Result<Vec<ValueId>> {
    // Softmax is always computed in f32 or wider.
    node.attributes.ignore(&["softmax_precision"]);
    let query = split_heads(node, node.input(0)?, "q_num_heads")?;
    let mut with_past = |new, past| {
        let new = split_heads(node, node.input(new)?, "kv_num_heads")?;
        node.optional(past).map_or(Ok(new), |past| node.add(Op::Concat(2), &[past, new]))
    };
    let (all_keys, all_values) = (with_past(1, 4)?, with_past(2, 5)?);
    let window_size = |name| node.attributes.int(name).map(|size| size.filter(|&size| size >= 0));
    let causal = node.attributes.flag("is_causal", false)?.then_some(0);
    let band = Band {
        behind: window_size("left_window_size")?,
        ahead: causal.or(window_size("right_window_size")?),
    };
    let past = node.optional(4).map_or(Size::ZERO, |past| node.shape(past)[2]);
    let lengths = node.optional(6).map(|counts| (counts, Lengths::Counts));
    let masking = Masking { band, past, mask: node.optional(3), lengths };
    let output_stage = usize::try_from(node.attributes.int_or("qk_matmul_output_mode", 0)?).ok();
    let scoring = Scoring {
        bias: masking.bias(node, query, all_keys)?,
        scale: node.attributes.float("scale")?,
        cap: node.attributes.float_or("softcap", 0.0)?,
        output_stage: output_stage
            .filter(|_| node.outputs.get(3).is_some_and(|name| !name.is_empty())),
    };
    let (mut output, scores) = scoring.attend(node, [query, all_keys, all_values])?;
    if node.rank(node.input(0)?) == 3 {
        output = merge_heads(node, output)?;
    }
    Ok([output, all_keys, all_values].into_iter().chain(scores).collect())
}

/// The scale, soft cap and bias that are applied to the scores before the softmax.
#[derive(Default)]
pub(super) struct Scoring {
    /// The default is `1 / sqrt(width)`, where `width` is a head's.
    pub scale: Option<f64>,
    /// The soft cap, or zero for none.
    pub cap: f64,
    pub bias: Option<ValueId>,
    /// Which of the [`score_stages`] is also an output of the node, if any.
    pub output_stage: Option<usize>,
}

impl Scoring {
    /// Each operand is `[batch, heads, length, width]`. Gives attention's output, and the scores if
    /// they are an output too.
    pub fn attend(
        self,
        node: &mut Node,
        [query, keys, values]: [ValueId; 3],
    ) -> Result<(ValueId, Option<ValueId>)> {
        let (Self { scale, cap, bias, output_stage }, shape) = (self, node.shape(query));
        let keys = repeat_heads(node, keys, shape[1])?;
        let keys = node.add(Op::Transpose(vec![0, 1, 3, 2]), &[keys])?;
        let values = repeat_heads(node, values, shape[1])?;
        let scale = scale.map_or_else(|| default_scale(shape[3]), Ok)?;
        let Some(output_stage) = output_stage else {
            let zeroed = bias.map(|_| ZeroedRows::Masked);
            let attention = Attention { scale: Scalar::Float(scale), zeroed };
            let operands: Vec<_> = [query, keys, values].into_iter().chain(bias).collect();
            let mut op = Op::Attention(attention.clone());
            if cap > 0.0 {
                op = op.redefined(&node.graph().types(&operands), |task, x| {
                    attention.build(task, [&x[0], &x[1], &x[2]], Some(cap), x.get(3))
                })?;
            }
            return Ok((node.add(op, &operands)?, None));
        };
        let stages = score_stages(node, [query, keys], scale, cap, bias)?;
        let weights = node.cast(stages[3], node.dtype(values))?;
        let output = node.add(Op::MatMul, &[weights, values])?;
        let output_stage = stages.get(output_stage);
        Ok((output, output_stage.map(|&scores| node.cast(scores, node.dtype(query))).transpose()?))
    }
}

pub(super) fn default_scale(width: Size) -> Result<f64> {
    Ok(1.0 / (width.fixed()? as f64).sqrt())
}

/// The scores after scaling, after capping, after masking and after softmax.
fn score_stages(
    node: &mut Node,
    factors: [ValueId; 2],
    scale: f64,
    cap: f64,
    bias: Option<ValueId>,
) -> Result<[ValueId; 4]> {
    let product = node.add(Op::MatMul, &factors)?;
    let scaled = node.map("scale", [product], |[x]| x * scale)?;
    let capped = if cap > 0.0 {
        node.map("softcap", [scaled], |[x]| (x / cap).tanh() * cap)?
    } else {
        scaled
    };
    let masked = bias.map_or(Ok(capped), |bias| node.binary(BinaryOp::Add, capped, bias))?;
    let weights = node.add(Op::Softmax(vec![3]), &[masked])?;
    let weights = bias.map_or(Ok(weights), |bias| {
        node.map("mask", [weights, bias], |[x, bias]| bias.equals(f64::NEG_INFINITY).select(0, x))
    })?;
    Ok([scaled, capped, masked, weights])
}

/// The masks that hide keys from queries. They are the parts of a [`Bias`].
#[derive(Default)]
pub(super) struct Masking {
    pub band: Band,
    pub past: Size,
    pub mask: Option<ValueId>,
    pub lengths: Option<(ValueId, Lengths)>,
}

impl Masking {
    /// What the masks add to the scores, or `None` if there is no mask.
    pub fn bias(self, node: &mut Node, query: ValueId, keys: ValueId) -> Result<Option<ValueId>> {
        let Self { band, past, mask, lengths } = self;
        let operands: Vec<_> = mask.into_iter().chain(lengths.map(|(value, _)| value)).collect();
        let is_positional = lengths.is_some() || band != Band::default();
        if mask.is_none() && !is_positional {
            return Ok(None);
        }
        // The values of an `f32` mask may be out of range for the queries' type.
        let dtype = match mask.map(|mask| node.dtype(mask)) {
            Some(DType::F32) => compute_type(node.dtype(query)),
            _ => node.dtype(query),
        };
        let sizes = [query, keys].map(|x| node.shape(x)[2]);
        // A stored positional mask would grow with the square of the sequence length. As a view, it
        // is computed inside the attention kernel instead.
        let class = if is_positional { Class::View } else { Class::Indexing };
        let bias = node.define("mask", class, &operands, |task, x| {
            let (mask, lengths) = (mask.and(x.first()), x.last().zip(lengths.map(|it| it.1)));
            Bias { band, past, mask, lengths }.build(task, dtype, sizes)
        });
        bias.map(Some)
    }
}

pub(super) fn rotary(node: &mut Node) -> Result<ValueId> {
    node.attributes.ignore(&["num_heads"]);
    let x = node.input(0)?;
    let packed = node.rank(x) != 4;
    let heads = if packed { unpack_heads(node, x, "num_heads")? } else { x };
    let rotary_width = match node.attributes.int_or("rotary_embedding_dim", 0)? {
        0 => node.shape(heads)[3].fixed_count()?,
        given => size(given, 2, "`rotary_embedding_dim`")?,
    };
    let rotation = Rotation {
        tables: [node.input(1)?, node.input(2)?],
        positions: node.optional(3),
        pairs: rotary_width / 2,
        interleaved: node.attributes.flag("interleaved", false)?,
    };
    let rotated = rotation.apply(node, heads, if packed { 2 } else { 1 })?;
    node.reshape(rotated, &node.shape(x))
}

/// A rotary embedding.
pub(super) struct Rotation {
    /// The cosines and sines: a row for each of the `positions`, or else for each token.
    pub tables: [ValueId; 2],
    pub positions: Option<ValueId>,
    pub pairs: usize,
    pub interleaved: bool,
}

impl Rotation {
    /// `x` has four axes, and `heads` is the position of the axis of heads.
    pub fn apply(&self, node: &mut Node, x: ValueId, heads: usize) -> Result<ValueId> {
        let mut angles = |table| {
            let table = self.positions.map_or(Ok(table), |ids| rows(node, table, ids))?;
            let mut shape = node.shape(table);
            if shape.len() != 3 {
                refuse!("the angles {shape:?} are not one row for each position of each sequence");
            }
            let used = node.add(Op::Slice(SliceAxis::along(&shape, 2, 0, self.pairs)), &[table])?;
            shape[2] = self.pairs.into();
            shape.insert(heads, Size::ONE);
            node.reshape(used, &shape)
        };
        let operands = [x, angles(self.tables[0])?, angles(self.tables[1])?];
        node.define("rotary", Class::Indexing, &operands, |task, x| {
            position::rotate(task, &x[0], [&x[1], &x[2]], self.interleaved)
        })
    }
}
