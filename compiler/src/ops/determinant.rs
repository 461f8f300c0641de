//! Determinants, by Gaussian elimination with partial pivoting.

use kernym_format::DType;

use crate::dsl::{Expr, Index, Order, Reduction, TaskBuilder, TensorRef};

/// `x` is `[.., n, n]`, where `n` is at least 1.
pub(crate) fn determinant(task: &mut TaskBuilder, x: &TensorRef) -> TensorRef {
    let (batch, n) = (&x.shape()[..x.ty.rank() - 2], x.shape()[x.ty.rank() - 1]);
    let at = |tensor: &TensorRef, entry: &[Index], own: &[&Index]| {
        tensor.at(entry.iter().chain(own.iter().copied()))
    };
    let is_after = |a: &Index, b: &Index| Expr::from(b.clone()).less_than(a.clone());
    let steps = task.scan(
        "steps",
        &[batch, &[n; 3]].concat(),
        batch.len(),
        Order::Ascending,
        |i| x.at(i),
        |task, t, old| {
            let size = |entry: &[Index], row: &Index| {
                is_after(t, row).select(-1.0, at(old, entry, &[row, t]).abs())
            };
            let largest =
                task.reduce("largest", batch, Reduction::Max, &[n], |i, k| size(i, &k[0]));
            let pivot = task.reduce("pivot", batch, Reduction::Min, &[n], |i, k| {
                size(i, &k[0])
                    .equals(largest.at(i))
                    .select(k[0].clone(), Expr::from(n - 1).cast(DType::I64))
            });
            task.map("next", old.shape(), |i| {
                let (entry, [row, column]) = i.split_last_chunk().expect("it is a matrix");
                let chosen = pivot.at(entry).into_checked_index(n, "a pivot");
                // The row that is swapped down changes its sign, so the determinant does not.
                let is_swapped = pivot.at(entry).equals(row.clone());
                let own = |column| {
                    is_swapped.select(-at(old, entry, &[t, column]), at(old, entry, &[row, column]))
                };
                let [head, top] = [t, column].map(|column| at(old, entry, &[&chosen, column]));
                let reduced = own(column) - head.equals(0.0).select(0.0, own(t) / &head) * &top;
                is_after(row, t).select(reduced, is_after(t, row).select(old.at(i), top))
            })
        },
    );
    let last = Index::from(n - 1);
    let product = task.reduce("det", batch, Reduction::Product, &[n], |i, k| {
        at(&steps, i, &[&last, &k[0], &k[0]])
    });
    task.stored_as(product, x.dtype())
}
