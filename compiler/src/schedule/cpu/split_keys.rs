//! Shares a long cache among threads, when there are too few heads to occupy them.
//!
//! Each unit of work attends to one part of the keys, and leaves its sums in the workspace. A last
//! call merges the parts. Their number depends only on sizes, so the result does not depend on the
//! number of threads.

use kernym_format::DType::F32;

use super::few_queries::{FEW_QUERIES, Rows};
use super::scratch::CACHE_LINE;
use crate::kir::{Val, math};
use crate::schedule::structure::Attention;
use crate::schedule::template::launch::WORKSPACE;
use crate::schedule::template::{Emitter, softmax};
use crate::size::Size;

/// Fewer keys take about as long to attend to as to pass to another thread.
const MIN_KEYS: usize = 256;
/// A row in the workspace starts with its maximum and its total, in a cache line of their own.
const HEADER: usize = CACHE_LINE / size_of::<f32>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SplitKeys {
    /// It is one at sizes that gain nothing.
    pub parts: Size,
    /// Of all the heads together, if there is more than one for each.
    most_parts: usize,
    /// The weighted sums of a row, in whole vectors of `lanes`.
    columns: usize,
    lanes: usize,
}

/// A tile's weighted sums, and each row's greatest score and total weight.
#[derive(Clone, Copy)]
pub(super) struct Sums<'b> {
    pub outputs: Rows<'b>,
    pub maxima: Val<'b>,
    pub totals: Val<'b>,
}

impl SplitKeys {
    /// For attention that suits `few_queries`. None if it has one part at every size.
    pub fn new(shape: &Attention, cores: usize, lanes: usize) -> Option<Self> {
        let (keys, most_parts) = (shape.key.extent, 2 * cores);
        let is_few = (Size::of(FEW_QUERIES + 1) - shape.row.extent).max(0).min(1);
        let wanted = Size::of(most_parts) / shape.batch.extent.max(1);
        let parts = (is_few * (keys / MIN_KEYS).min(wanted)).max(1);
        let columns = shape.column.extent.get().next_multiple_of(lanes);
        (!parts.is_at_most(1) && keys != shape.row.extent).then_some(Self {
            parts,
            most_parts,
            columns,
            lanes,
        })
    }

    fn pitch(&self) -> usize {
        HEADER + self.columns.next_multiple_of(HEADER)
    }

    pub fn workspace_bytes(&self) -> Size {
        Size::of(self.most_parts * FEW_QUERIES * self.pitch() * size_of::<f32>())
    }

    /// The `part` of a range.
    pub fn share<'b>(&self, [first, end]: [Val<'b>; 2], part: Val<'b>) -> [Val<'b>; 2] {
        [part, part + 1].map(|part| first + (end - first) * part / self.parts)
    }

    fn row<'b>(&self, kernel: &Emitter<'b>, [batch, row, part]: [Val<'b>; 3]) -> Val<'b> {
        let number = (batch * self.parts + part) * FEW_QUERIES + row;
        kernel.pointer(WORKSPACE).offset(number * self.pitch(), F32)
    }

    /// Keeps the `sums` of one part, for so many `rows` from `first_row` on.
    pub fn keep<'b>(
        &self,
        kernel: &Emitter<'b>,
        [batch, first_row, part]: [Val<'b>; 3],
        rows: Val<'b>,
        Sums { outputs: (outputs, pitch), maxima, totals }: Sums<'b>,
    ) {
        kernel.builder.for_range(kernel.builder.index(0), rows, |row| {
            let to = self.row(kernel, [batch, first_row + row, part]);
            for (place, from) in [maxima, totals].into_iter().enumerate() {
                to.offset(place, F32).write(from.offset(row, F32).read(F32, 1));
            }
            for column in (0..self.columns).step_by(self.lanes) {
                let sum = outputs.offset(row * pitch + column, F32).read(F32, self.lanes);
                to.offset(HEADER + column, F32).write(sum);
            }
        });
    }

    /// Gives the outputs and the totals of `sums` what those rows would have from all the keys.
    pub fn merge<'b>(
        &self,
        kernel: &Emitter<'b>,
        [batch, first_row]: [Val<'b>; 2],
        rows: Val<'b>,
        Sums { outputs: (outputs, pitch), totals, .. }: Sums<'b>,
    ) {
        let builder = kernel.builder;
        builder.for_range(builder.index(0), rows, |row| {
            let of_part = |part| self.row(kernel, [batch, first_row + row, part]);
            let max = builder.variable(builder.float(f64::NEG_INFINITY, 1));
            builder.repeat(self.parts, 0, |part| {
                max.set(math::greater(of_part(part).read(F32, 1), max.get()));
            });
            let zero = |lanes| builder.variable(builder.float(0.0, lanes));
            let columns = (0..self.columns).step_by(self.lanes);
            let (total, sums) = (zero(1), Vec::from_iter(columns.map(|it| (it, zero(self.lanes)))));
            builder.repeat(self.parts, 0, |part| {
                let from = of_part(part);
                let weight = math::exp_of_negative(from.read(F32, 1) - softmax::shift(max.get()));
                total.set(weight.mul_add(from.offset(1, F32).read(F32, 1), total.get()));
                for &(column, sum) in &sums {
                    let own = from.offset(HEADER + column, F32).read(F32, self.lanes);
                    sum.set(weight.mul_add(own, sum.get()));
                }
            });
            totals.offset(row, F32).write(total.get());
            for (column, sum) in sums {
                outputs.offset(row * pitch + column, F32).write(sum.get());
            }
        });
    }
}
