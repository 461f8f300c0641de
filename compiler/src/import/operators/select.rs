//! Operators that select some elements, so that the run has to find how many: NonZero, Compress, Unique.

use kernym_format::DType;

use super::reduce::cumsum;
use crate::dsl::{Expr, Index, Order, Reduction};
use crate::error::{Result, refuse};
use crate::graph::{Build, Steer, ValueId};
use crate::import::node::{Node, axis};
use crate::ops::{Class, gather};

pub(super) fn nonzero(node: &mut Node) -> Result<ValueId> {
    node.nonzero("nonzero", node.input(0)?)
}

/// Where a list is not zero.
fn positions(node: &mut Node, word: &str, list: ValueId) -> Result<ValueId> {
    let found = node.nonzero(word, list)?;
    node.reshape(found, &node.shape(found)[1..])
}

fn take(node: &mut Node, table: ValueId, indices: ValueId, axis: usize) -> Result<ValueId> {
    node.define("gather", Class::Indexing, &[table, indices], |task, x| {
        Ok(gather::slices(task, &x[0], &x[1], axis))
    })
}

/// The first input and its `axis`. With no axis, it is flattened.
fn along_axis(node: &mut Node) -> Result<(ValueId, usize)> {
    let x = node.input(0)?;
    match node.attributes.int("axis")? {
        Some(given) => Ok((x, axis(given, node.rank(x))?)),
        None => Ok((node.reshape(x, &[node.shape(x).iter().product()])?, 0)),
    }
}

pub(super) fn compress(node: &mut Node) -> Result<ValueId> {
    let ((x, axis), condition) = (along_axis(node)?, node.input(1)?);
    if node.rank(condition) != 1 {
        refuse!("its condition must be a list, not {}", node.graph()[condition].ty);
    }
    let kept = positions(node, "compress", condition)?;
    take(node, x, kept, axis)
}

pub(super) fn unique(node: &mut Node) -> Result<Vec<ValueId>> {
    let (x, axis) = along_axis(node)?;
    let keys = if node.rank(x) == 1 { x } else { slice_ranks(node, x, axis)? };
    let (order, all) = (argsort(node, "unique_sort", keys)?, node.shape(keys));
    let sorted = take(node, keys, order, 0)?;
    let is_first = node.define("differs", Class::Indexing, &[sorted], |task, x| {
        Ok(task.map("differs", &all, |i| {
            Expr::from(i[0].clone()).equals(0) | !x[0].at(i).equals(x[0].at_or([&i[0] - 1], 0))
        }))
    })?;
    let starts = positions(node, "unique", is_first)?;
    let mut firsts = take(node, order, starts, 0)?;
    let mut counts = node.define("unique_counts", Class::Indexing, &[starts], |task, x| {
        Ok(task.map("counts", x[0].shape(), |i| x[0].at_or([&i[0] + 1], all[0]) - x[0].at(i)))
    })?;
    // Each group's number is the count of the groups that start after the first element.
    let is_next = node.define("differs", Class::Indexing, &[is_first], |task, x| {
        Ok(task.map("is_next", &all, |i| {
            (x[0].at(i) & !Expr::from(i[0].clone()).equals(0)).cast(DType::I64)
        }))
    })?;
    let groups = cumsum(node, is_next, 0)?;
    let places = argsort(node, "unique_unsort", order)?;
    let mut inverse = take(node, groups, places, 0)?;
    if !node.attributes.flag("sorted", true)? {
        let by_position = argsort(node, "unique_reorder", firsts)?;
        (firsts, counts) =
            (take(node, firsts, by_position, 0)?, take(node, counts, by_position, 0)?);
        let numbers = argsort(node, "unique_renumber", by_position)?;
        inverse = take(node, numbers, inverse, 0)?;
    }
    Ok(vec![take(node, x, firsts, axis)?, firsts, inverse, counts])
}

fn argsort(node: &mut Node, word: &str, keys: ValueId) -> Result<ValueId> {
    node.define(word, Class::Ordered, &[keys], |task, x| {
        Ok(task.sort("order", x[0].shape(), 0, Order::Ascending, |i| x[0].at(i)))
    })
}

/// For each slice of `x` along `axis`, how many come before it in lexicographic order.
fn slice_ranks(node: &mut Node, x: ValueId, axis: usize) -> Result<ValueId> {
    let mut across = node.shape(x);
    let (slices, length) = (across.remove(axis), across.iter().product());
    node.define("unique_compare", Class::Opaque, &[x], |task, x| {
        let element = |slice: &Index, position: &Index| {
            let mut index = position.unflatten(&across);
            index.insert(axis, slice.clone());
            x[0].at(index)
        };
        let first_less =
            task.reduce("first_less", &[slices, slices], Reduction::Min, &[length], |i, k| {
                element(&i[0], &k[0])
                    .less_than(element(&i[1], &k[0]))
                    .select(k[0].clone(), Expr::from(length).cast(DType::I64))
            });
        Ok(task.reduce("rank", &[slices], Reduction::Sum, &[slices], |i, k| {
            first_less.at([&k[0], &i[0]]).less_than(first_less.at([&i[0], &k[0]])).cast(DType::I32)
        }))
    })
}
