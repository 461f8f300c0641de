//! GroupQueryAttention and RotaryEmbedding, which ONNX Runtime's language model builders emit.

use kernym_format::DType;

use super::window_cache::WindowCache;
use super::{refuse_flags, refuse_inputs, try_map};
use crate::dsl::{Expr, Scalar};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, extent, size};
use crate::import::operators::attention::{
    Masking, Rotation, Scoring, head_count, merge_heads, split_heads,
};
use crate::import::operators::layout::split_along;
use crate::ops::position::{Band, Lengths};
use crate::ops::{Class, Op, SliceAxis, broadcast};
use crate::size::Size;

pub(super) fn grouped_query(node: &mut Node) -> Result<Vec<ValueId>> {
    refuse_inputs(node, 11, &["head_sink", "k_scale", "v_scale"])?;
    refuse_inputs(node, 16, &["query_seqlens"])?;
    refuse_flags(node, &["qk_output", "kv_cache_bit_width"])?;
    if node.attributes.int_or("smooth_softmax", 0)? == 1 {
        refuse!("`smooth_softmax` is not supported");
    }
    for name in ["k_quant_type", "v_quant_type"] {
        node.attributes.choice(name, &[("NONE", ())])?;
    }
    let [query, keys, values] = projections(node)?;
    let &[batch, _, new_tokens, _] = &node.shape(query)[..] else {
        unreachable!("split into heads")
    };
    let total = required(node.known_size(6)?, "total_sequence_length")?;
    let window = node.attributes.int("local_window_size")?.filter(|&size| size > 0);
    let window_cache = WindowCache::of(node, window)?;
    let whole_past = node.optional(3).filter(|_| window_cache.is_none());
    let capacity =
        whole_past.and_then(|past| node.shape(past).get(2).copied()).unwrap_or(Size::ZERO);
    let capacity = capacity.max(extent(total, new_tokens, "`total_sequence_length`")?);
    let last = node.reshape(node.input(5)?, &[batch])?;
    // A prompt that is padded at its end still starts at position zero.
    let ends = node.map("length", [last], |[last]| {
        let end = (last.cast(DType::I64) + 1).max(new_tokens);
        end.into_checked_index(capacity + 1, "the length of a sequence").into()
    })?;

    let mut rotated = [normalize(node, query, 14, "q")?, normalize(node, keys, 15, "k")?];
    let interleaved = node.attributes.flag("rotary_interleaved", false)?;
    if node.attributes.flag("do_rotary", false)? {
        let tables = [node.input(7)?, node.input(8)?];
        let positions = match node.optional(9) {
            // With no past tokens, all positions count up from the first one given.
            Some(given) if total == new_tokens => {
                let first = first_element(node, given)?;
                count_from(node, first, Size::ZERO, new_tokens)?
            }
            Some(given) if new_tokens.is_less_than(total) => given,
            Some(given) => given_unless_first(node, given, total, new_tokens)?,
            None => count_from(node, ends, -new_tokens, new_tokens)?,
        };
        let rotation =
            Rotation { tables, positions: Some(positions), pairs: pairs(node, 7)?, interleaved };
        rotated = try_map(rotated, |x| rotation.apply(node, x, 1))?;
    }
    let [query, keys] = rotated;
    let [keys, values] = try_map([(keys, 3), (values, 4)], |(new, past)| {
        let past = match &window_cache {
            Some(cache) => {
                Some(cache.spread(node, [node.input(past)?, ends], new_tokens, capacity)?)
            }
            None => node.optional(past),
        };
        let operands: Vec<_> = [new, ends].into_iter().chain(past).collect();
        node.add(Op::Append(capacity), &operands)
    })?;

    let ahead = node.attributes.flag("causal", true)?.then_some(0);
    let band = Band { behind: window.map(|size| size - 1), ahead };
    let lengths = Some((last, Lengths::LastPositions));
    let masking = Masking { band, past: Size::ZERO, mask: node.optional(10), lengths };
    let scoring = Scoring {
        bias: masking.bias(node, query, keys)?,
        scale: node.attributes.float("scale")?.filter(|&scale| scale != 0.0),
        cap: node.attributes.float_or("softcap", 0.0)?,
        output_stage: None,
    };
    let (output, _) = scoring.attend(node, [query, keys, values])?;
    let output = merge_heads(node, output)?;
    let [keys, values] = match window_cache {
        Some(cache) => try_map([keys, values], |whole| cache.latest(node, whole, last))?,
        None => [keys, values],
    };
    Ok(vec![output, keys, values])
}

/// The queries, keys and values, split into heads. The first input may hold all three.
fn projections(node: &mut Node) -> Result<[ValueId; 3]> {
    let counts = ["num_heads", "kv_num_heads", "kv_num_heads"];
    let first = node.input(0)?;
    let &[_, _, features] = &node.shape(first)[..] else {
        refuse!("its queries must have three axes");
    };
    let parts = if node.optional(1).is_some() {
        vec![first, node.input(1)?, node.input(2)?]
    } else {
        let heads = counts.iter().map(|name| head_count(node, name)).collect::<Result<Vec<_>>>()?;
        let width = features / heads.iter().sum::<usize>();
        split_along(node, first, 2, heads.iter().map(|heads| width * *heads).collect())?
    };
    try_map([0, 1, 2], |part| split_heads(node, parts[part], counts[part]))
}

/// Normalises each head, if there are weights for that at `position`.
fn normalize(node: &mut Node, x: ValueId, position: usize, which: &str) -> Result<ValueId> {
    let shared = node.attributes.float_or("qk_norm_epsilon", 1e-6)?;
    let epsilon = node.attributes.float(&format!("{which}_norm_epsilon"))?.unwrap_or(shared);
    let Some(weights) = node.optional(position) else { return Ok(x) };
    node.add(Op::RmsNorm { axes: vec![3], epsilon: Scalar::Float(epsilon) }, &[x, weights])
}

/// The number of angles for each position in a rotary table, which is the input at `position`.
fn pairs(node: &Node, position: usize) -> Result<usize> {
    match node.shape(node.input(position)?)[..] {
        [_, pairs] if pairs.at_least(1)? => Ok(pairs.fixed_count()?),
        ref other => refuse!("{other:?} is not a table of angles by position"),
    }
}

fn first_element(node: &mut Node, positions: ValueId) -> Result<ValueId> {
    let count: Size = node.shape(positions).iter().product();
    if !count.at_least(1)? {
        refuse!("`position_ids` is empty");
    }
    let flat = node.reshape(positions, &[count])?;
    node.add(Op::Slice(SliceAxis::along(&[count], 0, 0, 1)), &[flat])
}

/// The `given` positions, or a count from the first of them at the sizes that have no past tokens.
fn given_unless_first(
    node: &mut Node,
    given: ValueId,
    total: Size,
    new_tokens: Size,
) -> Result<ValueId> {
    node.define("positions", Class::View, &[given], |task, x| {
        let &[batch, _] = x[0].shape() else { refuse!("{} are not rows of positions", x[0].ty) };
        let shape = broadcast(&[x[0].shape(), &[batch, new_tokens]])?;
        Ok(task.map("positions", &shape, |i| {
            let counted = x[0].at([0, 0]).cast(DType::I64) + i[1].clone();
            Expr::from(total - new_tokens)
                .equals(0)
                .select(counted, x[0].broadcast_at(i).cast(DType::I64))
        }))
    })
}

/// For each of `starts`, a row of `count` consecutive positions that begins at it plus `offset`.
fn count_from(node: &mut Node, starts: ValueId, offset: Size, count: Size) -> Result<ValueId> {
    node.define("range", Class::Indexing, &[starts], |task, x| {
        Ok(task.map("range", &[x[0].shape()[0], count], |i| {
            x[0].at([&i[0]]).cast(DType::I64) + Expr::from(&i[1] + offset)
        }))
    })
}

pub(super) fn rotary(node: &mut Node) -> Result<ValueId> {
    refuse_flags(node, &["is_packed_batching"])?;
    // ONNX Runtime also ignores this attribute.
    node.attributes.ignore(&["scale"]);
    let (x, listed) = (node.input(0)?, pairs(node, 2)?);
    let count = size(node.attributes.int_or("num_heads", 0)?, 0, "`num_heads`")?;
    let (heads, axis, length) = match node.shape(x)[..] {
        [_, _, length, _] => (x, 1, length),
        [batch, length, features] => {
            let width =
                if count == 0 { Size::of(2 * listed) } else { (features / count).nonzero() };
            (node.reshape(x, &[batch, length, features / width, width])?, 2, length)
        }
        ref other => refuse!("cannot split {other:?} into heads"),
    };
    let mut positions = node.input(1)?;
    if node.rank(positions) < 2 {
        let start = node.reshape(positions, &[Size::ONE])?;
        positions = count_from(node, start, Size::ZERO, length)?;
    }
    let rotation = Rotation {
        tables: [node.input(2)?, node.input(3)?],
        positions: Some(positions),
        pairs: match node.attributes.int_or("rotary_embedding_dim", 0)? {
            0 => node.shape(heads)[3].fixed_count()? / 2,
            given => size(given, 2, "`rotary_embedding_dim`")? / 2,
        },
        interleaved: node.attributes.flag("interleaved", false)?,
    };
    let rotated = rotation.apply(node, heads, axis)?;
    node.reshape(rotated, &node.shape(x))
}
