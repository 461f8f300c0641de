//! FlexAttention, whose scores and probabilities each pass through a subgraph.
//!
//! It is spelled out around those, and the rewrite for attention fuses what it can.

use kernym_format::DType;

use super::attention::{default_scale, repeat_heads};
use crate::dsl::{BinaryOp, compute_type};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::node::Node;
use crate::ops::Op;

/// Takes the result of the step before, as its subgraph left it. The first takes the node's first input.
pub(in crate::import) type Step = fn(&mut Node, ValueId) -> Result<ValueId>;

/// Each step, with the attribute whose subgraph then modifies its result.
pub(super) const STEPS: [(Step, Option<&str>); 3] =
    [(scores, Some("score_mod")), (probabilities, Some("prob_mod")), (output, None)];

fn scores(node: &mut Node, query: ValueId) -> Result<ValueId> {
    let (keys, values, dtype) = (node.input(1)?, node.input(2)?, node.dtype(query));
    if [query, keys, values].iter().any(|&x| node.rank(x) != 4 || !node.dtype(x).is_float()) {
        refuse!("the queries, keys and values must be floats with four axes");
    }
    let shape = node.shape(query);
    let keys = repeat_heads(node, keys, shape[1])?;
    let keys = node.add(Op::Transpose(vec![0, 1, 3, 2]), &[keys])?;
    let product = node.add(Op::MatMul, &[query, keys])?;
    let scale = node.attributes.float("scale")?.map_or_else(|| default_scale(shape[3]), Ok)?;
    let scale = node.scalar(scale, compute_type(dtype));
    let scaled = node.binary(BinaryOp::Mul, product, scale)?;
    let precision = node.attributes.dtype("softmax_precision")?.unwrap_or(compute_type(dtype));
    if !matches!(compute_type(precision), DType::F32 | DType::F64) {
        refuse!("a softmax cannot be computed in {precision}");
    }
    node.cast(scaled, precision)
}

fn probabilities(node: &mut Node, scores: ValueId) -> Result<ValueId> {
    node.add(Op::Softmax(vec![3]), &[scores])
}

fn output(node: &mut Node, weights: ValueId) -> Result<ValueId> {
    let (mut values, dtype) = (node.input(2)?, node.dtype(weights));
    // A product widens halves as it reads them, where a cast would take a kernel.
    if compute_type(node.dtype(values)) != compute_type(dtype) {
        values = node.cast(values, dtype)?;
    }
    let values = repeat_heads(node, values, node.shape(weights)[1])?;
    let output = node.add(Op::MatMul, &[weights, values])?;
    node.cast(output, node.dtype(node.input(0)?))
}
