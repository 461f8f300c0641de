//! Running totals and sorts.

use crate::aten::call::Call;
use crate::dsl::{Expr, Order, Reduction};
use crate::error::Result;
use crate::graph::{Build, ValueId};
use crate::ops::cumulative::Cumulative;
use crate::ops::{Class, Op, SliceAxis, gather};

fn scan(
    call: &mut Call,
    word: &str,
    x: ValueId,
    combine: fn(Expr, Expr) -> Expr,
    identity: f64,
) -> Result<ValueId> {
    let axis = call.axis("dim", x)?;
    let running = Cumulative { combine, identity, axis, exclusive: false, order: Order::Ascending };
    call.define(word, Class::Ordered, &[x], |task, x| Ok(running.build(task, &x[0])))
}

pub(super) fn running(
    call: &mut Call,
    word: &str,
    combine: fn(Expr, Expr) -> Expr,
    identity: f64,
) -> Result<ValueId> {
    let x = call.vector(0)?;
    let x = call.convert(x, call.result_dtype())?;
    scan(call, word, x, combine, identity)
}

/// The extreme so far, and the last position that had it.
pub(super) fn running_extreme(call: &mut Call, op: Reduction) -> Result<Vec<ValueId>> {
    let x = call.vector(0)?;
    let (axis, lowest) = (call.axis("dim", x)?, Reduction::Max.identity(call.dtype(x)).float());
    let best = match op {
        Reduction::Max => scan(call, "cummax", x, |a, b| a.max(b), lowest)?,
        _ => scan(call, "cummin", x, |a, b| a.min(b), f64::INFINITY)?,
    };
    let records = call.define("where", Class::Elementwise, &[x, best], |task, x| {
        Ok(task.map("records", x[0].shape(), |i| {
            (x[0].at(i).equals(x[1].at(i)) | x[0].at(i).is_nan()).select(i[axis].clone(), 0)
        }))
    })?;
    Ok(vec![best, scan(call, "cummax", records, |a, b| a.max(b), 0.0)?])
}

/// A sort, cut to the result's length. It is stable, and NaN counts as the largest number.
pub(super) fn sort(call: &mut Call, is_descending: bool) -> Result<Vec<ValueId>> {
    let x = call.vector(0)?;
    let (shape, axis) = (call.shape(x), call.axis("dim", x)?);
    let order = if is_descending { Order::Descending } else { Order::Ascending };
    let count = call.result().shape.get(axis).copied().unwrap_or(shape[axis]);
    let ranking = call.define("top_k", Class::Ordered, &[x], |task, x| {
        Ok(task.top_k("ranking", &shape, axis, count, order, |i| x[0].at(i)))
    })?;
    let indices = call.add(Op::Slice(SliceAxis::along(&shape, axis, 0, count)), &[ranking])?;
    let values = call.define("gather", Class::Indexing, &[x, indices], |task, x| {
        gather::elements(task, &x[0], &x[1], axis)
    })?;
    Ok(vec![values, indices])
}
