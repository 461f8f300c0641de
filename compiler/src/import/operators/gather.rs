//! Operators that read at indices held in a tensor.

use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, axis, extent, size};
use crate::ops::{Class, gather};

pub(super) fn gather(node: &mut Node) -> Result<ValueId> {
    let table = node.input(0)?;
    slices(node, table, node.input(1)?, node.axis_of(table, 0)?)
}

/// Looks `indices` up along the first axis of `table`.
pub(super) fn rows(node: &mut Node, table: ValueId, indices: ValueId) -> Result<ValueId> {
    slices(node, table, indices, axis(0, node.rank(table))?)
}

pub(super) fn slices(
    node: &mut Node,
    table: ValueId,
    indices: ValueId,
    axis: usize,
) -> Result<ValueId> {
    node.define("gather", Class::Indexing, &[table, indices], |task, x| {
        Ok(gather::slices(task, &x[0], &x[1], axis))
    })
}

pub(super) fn elements(node: &mut Node) -> Result<ValueId> {
    let inputs = [node.input(0)?, node.input(1)?];
    let axis = node.axis_of(inputs[0], 0)?;
    node.define("gather", Class::Indexing, &inputs, |task, x| {
        gather::elements(task, &x[0], &x[1], axis)
    })
}

pub(super) fn nd(node: &mut Node) -> Result<ValueId> {
    let inputs = [node.input(0)?, node.input(1)?];
    let batch_rank = size(node.attributes.int_or("batch_dims", 0)?, 0, "`batch_dims`")?;
    node.define("gather", Class::Indexing, &inputs, |task, x| {
        gather::by_coordinates(task, &x[0], &x[1], batch_rank)
    })
}

pub(super) fn one_hot(node: &mut Node) -> Result<ValueId> {
    let inputs = [node.input(0)?, node.input(2)?];
    let depth = extent(required(node.size(1)?, "depth")?, 0, "`depth`")?;
    let axis = axis(node.attributes.int_or("axis", -1)?, node.rank(inputs[0]) + 1)?;
    node.define("one_hot", Class::Indexing, &inputs, |task, x| {
        gather::one_hot(task, &x[0], &x[1], axis, depth)
    })
}

pub(super) fn reverse_sequence(node: &mut Node) -> Result<ValueId> {
    let inputs = [node.input(0)?, node.input(1)?];
    let batch = axis(node.attributes.int_or("batch_axis", 1)?, node.rank(inputs[0]))?;
    let time = axis(node.attributes.int_or("time_axis", 0)?, node.rank(inputs[0]))?;
    if batch == time {
        refuse!("`batch_axis` and `time_axis` are the same");
    }
    node.define("reverse", Class::Indexing, &inputs, |task, x| {
        gather::reverse_prefixes(task, &x[0], &x[1], [batch, time])
    })
}
