//! Block-quantised weights: 2, 4 or 8 bits each, with a scale for each block of a row.

use kernym_format::DType;

use super::{add_optional_input, refuse_flags, refuse_inputs};
use crate::constant::Constant;
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, axis, size};
use crate::import::operators::gather::slices;
use crate::import::operators::quantize::to_floats;
use crate::ops::quantize::{Blocks, Granularity};
use crate::ops::{Class, Op};
use crate::size::Size;

/// The `accuracy_level` at which MatMulNBits may round its activations to 8 bits.
const INT8_ACCURACY: i64 = 4;

/// Dequantises `operands` to rows of `length` numbers.
fn dequantize(
    node: &mut Node,
    operands: &[ValueId],
    length: usize,
    block: usize,
) -> Result<ValueId> {
    let blocks = Blocks { bits: bits(node)?, length: block };
    node.define("dequantize", Class::Indexing, operands, |task, x| {
        blocks.dequantize(task, x, length)
    })
}

fn bits(node: &Node) -> Result<usize> {
    match node.attributes.int_or("bits", 4)? {
        bits @ (2 | 4 | 8) => Ok(bits as usize),
        other => refuse!("weights of {other} bits are not supported"),
    }
}

/// MatMulNBits.
pub(super) fn matmul(node: &mut Node) -> Result<ValueId> {
    refuse_inputs(node, 4, &["g_idx"])?;
    refuse_flags(node, &["weight_prepacked"])?;
    let read = |name| size(required(node.attributes.int(name)?, name)?, 1, &format!("`{name}`"));
    let (depth, columns, block) = (read("K")?, read("N")?, read("block_size")?);
    let given = [Some(node.input(1)?), Some(node.input(2)?), node.optional(3)];
    let as_rows =
        |x| node.reshape(x, &[columns.into(), node.shape(x).iter().product::<Size>() / columns]);
    let operands = given.into_iter().flatten().map(as_rows).collect::<Result<Vec<_>>>()?;
    let mut weights = dequantize(node, &operands, depth, block)?;
    if node.attributes.int_or("accuracy_level", 0)? == INT8_ACCURACY
        && let Some(allowing) =
            node.graph().constant(weights).map(Constant::allowing_int8_activations)
    {
        weights = node.builder.graph.add_constant(allowing);
    }
    let weights = node.add(Op::Transpose(vec![1, 0]), &[weights])?;
    let product = node.add(Op::MatMul, &[node.input(0)?, weights])?;
    add_optional_input(node, product, 5)
}

/// GatherBlockQuantized. Only the rows that are picked are dequantised.
pub(super) fn gather(node: &mut Node) -> Result<ValueId> {
    let (table, indices) = (node.input(0)?, node.input(1)?);
    let rank = node.rank(table);
    let along = axis(node.attributes.int_or("gather_axis", 0)?, rank)?;
    let packed = axis(node.attributes.int_or("quantize_axis", 1)?, rank)?;
    let dtype = node.dtype(table);
    if !matches!(dtype, DType::U8 | DType::U4 | DType::I4) || packed + 1 != rank || along == packed
    {
        refuse!(
            "only whole rows of u8, u4 or i4, with blocks along their last axis, are supported"
        );
    }
    let length = node.shape(table)[packed].fixed_count()? * (8 / bits(node)?);
    let block = size(node.attributes.int_or("block_size", 128)?, 1, "`block_size`")?;
    let given = [table, node.input(2)?].into_iter().chain(node.optional(3));
    let pick = |x| {
        if node.rank(x) != rank {
            refuse!("{:?} does not suit a table of {:?}", node.shape(x), node.shape(table));
        }
        slices(node, x, indices, along)
    };
    let operands = given.map(pick).collect::<Result<Vec<_>>>()?;
    if dtype == DType::U8 {
        return dequantize(node, &operands, length, block);
    }
    let spread = Granularity::Blocks { axis: node.rank(operands[0]) - 1, length: block };
    to_floats(node, &operands, spread, node.dtype(operands[1]))
}
