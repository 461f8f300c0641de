//! Reads at indices that another tensor holds. A negative index counts from the end.

use crate::dsl::{TaskBuilder, TensorRef};
use crate::error::{Result, refuse};

/// NumPy's `take`: the axes of `indices` replace `axis` of `table`.
pub(crate) fn slices(
    task: &mut TaskBuilder,
    table: &TensorRef,
    indices: &TensorRef,
    axis: usize,
) -> TensorRef {
    let sizes = table.shape();
    let shape = [&sizes[..axis], indices.shape(), &sizes[axis + 1..]].concat();
    task.map_as("gather", table.dtype(), &shape, |i| {
        let (before, rest) = i.split_at(axis);
        let (which, after) = rest.split_at(indices.ty.rank());
        let picked = indices.at(which).as_index(sizes[axis], "Gather's index");
        table.at([before, &[picked], after].concat())
    })
}

/// NumPy's `take_along_axis`, without broadcasting.
pub(crate) fn elements(
    task: &mut TaskBuilder,
    table: &TensorRef,
    indices: &TensorRef,
    axis: usize,
) -> Result<TensorRef> {
    let (sizes, shape) = (table.shape(), indices.shape());
    if sizes.len() != shape.len() || (0..sizes.len()).any(|a| a != axis && shape[a] > sizes[a]) {
        refuse!("the indices {} do not suit {} along axis {axis}", indices.ty, table.ty);
    }
    Ok(task.map_as("gather", table.dtype(), shape, |i| {
        let mut index = i.to_vec();
        index[axis] = indices.at(i).as_index(sizes[axis], "GatherElements' index");
        table.at(index)
    }))
}

/// The last axis of `indices` holds coordinates for the axes of `table` after the first
/// `batch_rank`, which the two share.
pub(crate) fn by_coordinates(
    task: &mut TaskBuilder,
    table: &TensorRef,
    indices: &TensorRef,
    batch_rank: usize,
) -> Result<TensorRef> {
    let sizes = table.shape();
    let suits = |&(&depth, outer): &(&usize, &[usize])| {
        batch_rank + depth <= sizes.len() && outer.starts_with(&sizes[..batch_rank])
    };
    let Some((&depth, outer)) = indices.shape().split_last().filter(suits) else {
        refuse!("the indices {} do not suit {} with {batch_rank} batch axes", indices.ty, table.ty);
    };
    let shape = [outer, &sizes[batch_rank + depth..]].concat();
    Ok(task.map_as("gather", table.dtype(), &shape, |i| {
        let (which, after) = i.split_at(outer.len());
        let coordinate = |position: usize| {
            let value = indices.at([which, &[(position as i64).into()]].concat());
            value.as_index(sizes[batch_rank + position], "GatherND's index")
        };
        let picked: Vec<_> = (0..depth).map(coordinate).collect();
        table.at([&which[..batch_rank], &picked, after].concat())
    }))
}
