//! Finds the positions of a tensor's elements that are not zero, in row-major order.
//!
//! Two scans count them: one within each chunk, and one over the chunks. Each result then finds its
//! own position by a binary search of those counts, so that no step goes through the whole tensor.

use kernym_format::DType;

use crate::dsl::{Expr, Index, Order, TaskBuilder, TensorRef};
use crate::size::Size;

const CHUNK: usize = 256;

/// For each element, how many in its chunk are not zero, up to and with itself. It is
/// `[chunks, CHUNK]`, with at least one chunk.
pub(crate) fn ranks(task: &mut TaskBuilder, x: &TensorRef) -> TensorRef {
    let (elements, none) = (x.ty.elements(), |_: &[Index]| Expr::constant(0.0, DType::I32));
    let flat = task.map("is_set", &[elements], |i| !x.at(i[0].unflatten(x.shape())).equals(0));
    task.scan(
        "ranks",
        &[elements / CHUNK + 1, CHUNK.into()],
        1,
        Order::Ascending,
        none,
        |task, t, earlier| {
            task.map("next", earlier.shape(), |i| {
                earlier.at(i) + flat.at_or([&i[0] * CHUNK + t], 0).cast(DType::I32)
            })
        },
    )
}

/// For each chunk, how many are not zero in it and in all that follow. The first is the total.
pub(crate) fn remaining(task: &mut TaskBuilder, ranks: &TensorRef) -> TensorRef {
    let none = |_: &[Index]| Expr::constant(0.0, DType::I32);
    task.scan("remaining", &ranks.shape()[..1], 0, Order::Descending, none, |task, t, later| {
        task.map("next", &[], |i| {
            later.at(i) + ranks.at([t.clone(), Index::from(CHUNK as i64 - 1)])
        })
    })
}

/// The search for each of the `count` results, as `[steps, count]`. Its last step has their positions.
pub(crate) fn search(
    task: &mut TaskBuilder,
    [ranks, remaining]: [&TensorRef; 2],
    count: Size,
) -> TensorRef {
    let padded = ranks.ty.elements();
    let steps = padded.known().map_or(i32::BITS - 1, |it| it.next_power_of_two().ilog2()) as usize;
    let start = |_: &[Index]| Expr::constant(0.0, DType::I32);
    task.scan("search", &[steps.into(), count], 0, Order::Ascending, start, |task, t, passed| {
        task.map("next", &[count], |j| {
            let stride = Expr::constant(1.0, DType::I32)
                << Expr::from(Index::from(steps as i64 - 1) - t).cast(DType::I32);
            let last = (passed.at(j) + (&stride - 1)).cast(DType::I64).min(padded - 1);
            let last = last.into_checked_index(padded, "a searched position");
            let before = remaining.at([0]) - remaining.at([&last / CHUNK])
                + ranks.at([&last / CHUNK, &last % CHUNK]);
            before
                .cast(DType::I64)
                .at_most(j[0].clone())
                .select(passed.at(j) + stride, passed.at(j))
        })
    })
}

/// What the `search` found, as a coordinate along each axis of `shape`.
pub(crate) fn coordinates(task: &mut TaskBuilder, search: &TensorRef, shape: &[Size]) -> TensorRef {
    let &[steps, count] = search.shape() else { unreachable!("a search has two axes") };
    task.map("nonzero", &[shape.len().into(), count], |i| {
        let position = search.at([Index::from(steps - 1), i[1].clone()]).cast(DType::I64);
        let along = |axis: usize| {
            let stride: Size = shape.iter().skip(axis + 1).product();
            if axis == 0 { &position / stride } else { &position / stride % shape[axis] }
        };
        (1..shape.len()).fold(along(0), |others, axis| {
            Expr::from(i[0].clone()).equals(axis as i64).select(along(axis), others)
        })
    })
}
