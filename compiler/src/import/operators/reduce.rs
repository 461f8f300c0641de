//! Reductions over whole axes.

use crate::dsl::Reduction;
use crate::error::Result;
use crate::graph::ValueId;
use crate::import::node::{Node, axes};
use crate::ops::{Op, Reduce, ReduceKind};

/// The reduction of the first input that the node's attributes and inputs describe.
fn read(node: &mut Node, kind: ReduceKind) -> Result<Reduce> {
    let rank = node.rank(node.input(0)?);
    let empty_means_none = node.attributes.flag("noop_with_empty_axes", false)?;
    let mut axes = axes(&node.list("axes", 1)?.unwrap_or_default(), rank)?;
    if axes.is_empty() && !empty_means_none {
        axes.extend(0..rank);
    }
    axes.sort_unstable();
    Ok(Reduce { kind, axes, keep_axes: node.attributes.flag("keepdims", true)? })
}

pub(super) fn plain(node: &mut Node, op: Reduction) -> Result<ValueId> {
    let reduce = read(node, ReduceKind::Plain(op))?;
    node.add(Op::Reduce(reduce), &[node.input(0)?])
}

pub(super) fn mean(node: &mut Node) -> Result<ValueId> {
    let reduce = read(node, ReduceKind::Mean)?;
    node.add(Op::Reduce(reduce), &[node.input(0)?])
}
