//! GroupQueryAttention's `sliding_window_cache`, whose past and present hold only the latest positions.

use kernym_format::DType;

use crate::dsl::{Expr, Index, TensorRef};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::node::Node;
use crate::ops::Class;
use crate::size::Size;

/// It holds positions in order from its first row. When it is full, it drops `stride` at a time.
pub(super) struct WindowCache {
    rows: Size,
    stride: Size,
}

impl WindowCache {
    /// There is none if the node's cache is kept in place. The caller cannot see the layout then, so
    /// it keeps every position as other layers' caches do, and can be truncated to any length.
    pub fn of(node: &mut Node, window: Option<i64>) -> Result<Option<Self>> {
        if !node.attributes.flag("sliding_window_cache", false)? {
            return Ok(None);
        }
        let Some(window) = window else {
            refuse!("`sliding_window_cache` needs a `local_window_size`");
        };
        let pasts = [node.input(3)?, node.input(4)?];
        let shapes = pasts.map(|it| node.shape(it));
        let rows = match shapes.each_ref().map(Vec::as_slice) {
            [&[_, _, keys, _], &[_, _, values, _]] if keys.equals(values)? => keys,
            _ => refuse!("{shapes:?} are not the shapes of past keys and values"),
        };
        if rows.is_open() && pasts.iter().all(|&it| is_kept_in_place(node, it)) {
            node.builder.assumed_cached.extend(pasts);
            return Ok(None);
        }
        if !rows.at_least(window)? {
            refuse!("a cache of {rows} positions cannot hold its window of {window}");
        }
        Ok(Some(Self { rows, stride: rows - window + 1 }))
    }

    /// The rows of `past` at their own positions among `total`. `ends` counts the `added` tokens too.
    pub fn spread(
        &self,
        node: &mut Node,
        [past, ends]: [ValueId; 2],
        added: Size,
        total: Size,
    ) -> Result<ValueId> {
        node.define("window", Class::Indexing, &[past, ends], |task, x| {
            Ok(task.map_as("window", x[0].dtype(), &with_rows(&x[0], total), |i| {
                let first = self.first(x[1].at([&i[0]]) - Expr::from(added));
                row_or_zero(&x[0], i, Expr::from(i[2].clone()) - first)
            }))
        })
    }

    /// The present, from the `whole` sequences that end at their `last` positions.
    pub fn latest(&self, node: &mut Node, whole: ValueId, last: ValueId) -> Result<ValueId> {
        node.define("window", Class::Indexing, &[whole, last], |task, x| {
            Ok(task.map_as("window", x[0].dtype(), &with_rows(&x[0], self.rows), |i| {
                let first = self.first(x[1].at([&i[0]]).cast(DType::I64) + 1);
                row_or_zero(&x[0], i, Expr::from(i[2].clone()) + first)
            }))
        })
    }

    /// The position in the first row, when the sequence has this `length`.
    fn first(&self, length: Expr) -> Expr {
        let (excess, stride) = ((length - Expr::from(self.rows)).max(0), Expr::from(self.stride));
        (excess + &stride - 1) / &stride * stride
    }
}

fn is_kept_in_place(node: &Node, past: ValueId) -> bool {
    let name = node.graph().inputs.iter().find(|it| *it.1 == past).map(|it| it.0);
    node.builder.cache.zip(name).is_some_and(|(cache, name)| cache.may_hold(name))
}

fn with_rows(cache: &TensorRef, rows: Size) -> Vec<Size> {
    let mut shape = cache.shape().to_vec();
    shape[2] = rows;
    shape
}

/// The element of `cache` that is at `i`, but in another `row`, which it may not have.
fn row_or_zero(cache: &TensorRef, i: &[Index], row: Expr) -> Expr {
    let rows = cache.shape()[2];
    let nearest = row.max(0).min(rows - 1);
    let index = nearest.clone().into_checked_index(rows, "a position in the cache");
    nearest.equals(row).select(cache.at([&i[0], &i[1], &index, &i[3]]), 0)
}
