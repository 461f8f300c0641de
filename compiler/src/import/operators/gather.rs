//! Operators that read at indices held in a tensor.

use crate::error::Result;
use crate::graph::ValueId;
use crate::import::node::{Node, size};
use crate::ops::{Class, gather};

pub(super) fn gather(node: &mut Node) -> Result<ValueId> {
    let inputs = [node.input(0)?, node.input(1)?];
    let axis = node.axis_of(inputs[0], 0)?;
    node.define("gather", Class::Indexing, &inputs, |task, x| {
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
