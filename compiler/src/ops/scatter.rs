//! Writes turned into reads: each element of the result looks up what lands on it.

use kernym_runtime::DType;

use crate::dsl::{Expr, Index, Reduction, TaskBuilder, TensorRef};
use crate::error::{Result, refuse};

/// The most entries that an inverted table may have.
const MAX_ENTRIES: usize = 1 << 26;
const NO_UPDATE: i64 = -1;

/// For each of `rows`, the updates whose `targets` it is: all of them, or only the last.
/// Gives the width of the table, and its entries.
pub(crate) fn invert(targets: &[usize], rows: usize, keep_all: bool) -> Result<(usize, Vec<i64>)> {
    let mut sorted = if keep_all { targets.to_vec() } else { Vec::new() };
    sorted.sort_unstable();
    let width = sorted.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(1);
    if rows * width > MAX_ENTRIES {
        refuse!("a table of {rows} by {width} updates is past the limit of {MAX_ENTRIES}");
    }
    let mut table = vec![NO_UPDATE; rows * width];
    let mut filled = vec![0; rows];
    for (update, &target) in targets.iter().enumerate() {
        table[target * width + filled[target]] = update as i64;
        filled[target] += usize::from(keep_all);
    }
    Ok((width, table))
}

/// Replaces rows of the matrix `x` with rows of `updates`, or combines them, as `table` says.
pub(crate) fn by_table(
    task: &mut TaskBuilder,
    [x, updates, table]: [&TensorRef; 3],
    combine: Option<Reduction>,
) -> TensorRef {
    let landing = |i: &[Index], entry: &Index, otherwise: Expr| {
        let update = table.at([&i[0], entry]);
        let row = update.max(0).as_index(updates.shape()[0].max(1), "a scatter's update");
        update.equals(NO_UPDATE).select(otherwise, updates.at_or([&row, &i[1]], 0))
    };
    let Some(op) = combine else {
        return task.map_as("scatter", x.dtype(), x.shape(), |i| landing(i, &0.into(), x.at(i)));
    };
    let identity = Expr::scalar(op.identity(x.dtype()), x.dtype());
    let landed = task
        .reduce("landed", x.shape(), op, &table.shape()[1..], |i, k| landing(i, &k[0], identity));
    task.map_as("scatter", x.dtype(), x.shape(), |i| x.at(i).binary(op.combiner(), landed.at(i)))
}

/// Writes `update` into `cache` along `axis`, from each sequence's entry of `starts` or from 0.
pub(crate) fn update_cache(
    task: &mut TaskBuilder,
    [cache, update]: [&TensorRef; 2],
    starts: Option<&TensorRef>,
    axis: usize,
    circular: bool,
) -> Result<TensorRef> {
    let (shape, own) = (cache.shape(), update.shape());
    let fits = |a: usize| if a == axis { own[a] <= shape[a] } else { own[a] == shape[a] };
    if own.len() != shape.len() || !(0..shape.len()).all(fits) {
        refuse!("the update {} does not suit {} along axis {axis}", update.ty, cache.ty);
    }
    let (capacity, length) = (shape[axis].max(1) as i64, own[axis]);
    Ok(task.map_as("scatter", cache.dtype(), shape, |i| {
        let start = starts.map_or(Expr::constant(0.0, DType::I64), |starts| starts.at([&i[0]]));
        let mut index = i.to_vec();
        index[axis] = if circular {
            let start = (start % capacity).as_index(capacity as usize, "TensorScatter's index");
            (&i[axis] - start) % capacity
        } else {
            &i[axis] - start.into_checked_index(shape[axis] - length + 1, "TensorScatter's index")
        };
        update.at_or(index, cache.at(i))
    }))
}
