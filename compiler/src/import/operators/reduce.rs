//! Reductions over whole axes, cumulative operators and TopK.

use crate::dsl::{Expr, Order, Reduction};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, axes, axis};
use crate::ops::cumulative::Cumulative;
use crate::ops::statistics::Summary;
use crate::ops::{Class, Op, Reduce, ReduceKind, SliceAxis, gather, math};
use crate::size::Size;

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

pub(super) fn summary(node: &mut Node, summary: Summary) -> Result<ValueId> {
    let Reduce { axes, keep_axes, .. } = read(node, ReduceKind::Plain(Reduction::Sum))?;
    summarise(node, summary, &axes, keep_axes)
}

pub(super) fn position(node: &mut Node, extreme: Reduction) -> Result<ValueId> {
    let last = node.attributes.flag("select_last_index", false)?;
    let (axis, keep) = (node.axis_of(node.input(0)?, 0)?, node.attributes.flag("keepdims", true)?);
    summarise(node, Summary::Position { extreme, last }, &[axis], keep)
}

fn summarise(node: &mut Node, summary: Summary, axes: &[usize], keep: bool) -> Result<ValueId> {
    node.define(summary.word(), Class::Reduction, &[node.input(0)?], |task, x| {
        summary.build(task, &x[0], axes, keep)
    })
}

pub(super) fn cumulative(
    node: &mut Node,
    word: &str,
    combine: fn(Expr, Expr) -> Expr,
    identity: f64,
) -> Result<ValueId> {
    let x = node.input(0)?;
    let running = Cumulative {
        combine,
        identity,
        axis: axis(required(node.known_scalar(1)?, "axis")?.int(), node.rank(x))?,
        exclusive: node.attributes.flag("exclusive", false)?,
        order: descending_if(node.attributes.flag("reverse", false)?),
    };
    node.define(word, Class::Ordered, &[x], |task, x| Ok(running.build(task, &x[0])))
}

/// The running sums of `x` along `axis`, each with its own element.
pub(super) fn cumsum(node: &mut Node, x: ValueId, axis: usize) -> Result<ValueId> {
    let running = Cumulative {
        combine: |a, b| a + b,
        identity: 0.0,
        axis,
        exclusive: false,
        order: Order::Ascending,
    };
    node.define("cumsum", Class::Ordered, &[x], |task, x| Ok(running.build(task, &x[0])))
}

pub(super) fn log_cumulative_sum_exp(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let running = Cumulative {
        combine: math::log_add_exp,
        identity: f64::NEG_INFINITY,
        axis: node.axis_of(x, 0)?,
        exclusive: false,
        order: Order::Ascending,
    };
    node.define("log_cumsum_exp", Class::Ordered, &[x], |task, x| Ok(running.build(task, &x[0])))
}

pub(super) fn top_k(node: &mut Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let (shape, axis) = (node.shape(x), node.axis_of(x, -1)?);
    let count = match node.attributes.int("k")? {
        Some(count) => Size::from(count),
        None => required(node.size(1)?, "k")?,
    };
    if !count.at_least(0)? || !count.at_most(shape[axis])? {
        refuse!("`k` must be between 0 and {}, not {count}", shape[axis]);
    }
    let largest = node.attributes.flag("largest", true)?;
    node.attributes.ignore(&["sorted"]);
    let ranking = node.define("top_k", Class::Ordered, &[x], |task, x| {
        Ok(task.top_k("ranking", &shape, axis, count, descending_if(largest), |i| x[0].at(i)))
    })?;
    // The slice takes every rank. Snapshots of names have its kernel where the indices are an output.
    let indices = node.add(Op::Slice(SliceAxis::along(&shape, axis, 0, count)), &[ranking])?;
    let values = node.define("gather", Class::Indexing, &[x, indices], |task, x| {
        gather::elements(task, &x[0], &x[1], axis)
    })?;
    Ok(vec![values, indices])
}

fn descending_if(condition: bool) -> Order {
    if condition { Order::Descending } else { Order::Ascending }
}
