//! Runs a product's epilogue, and stores its results.
//!
//! If the columns are not contiguous in the result, as in a convolution that gives a model's output,
//! storing a row would touch a cache line for each column. So the rows of a slab are staged in
//! scratch memory, and then stored a column at a time.

use kernym_format::DType;

use super::Direct;
use crate::kir::{Val, Variable};
use crate::schedule::cpu::scratch::Scratch;
use crate::schedule::cpu::transpose::transposed;
use crate::schedule::structure::space::{COLUMN, ROW};
use crate::schedule::template::{Emitter, Scope};

/// Rows that are not adjacent are stored to this many columns at a time, which L1 can hold in one set.
const SCALAR_COLUMNS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Staging<'b> {
    /// `[row][columns of a tile]`
    values: Val<'b>,
    /// For each row, where its first column goes in the result.
    offsets: Val<'b>,
}

/// The rows that have been staged for one panel.
#[derive(Clone, Copy)]
pub(super) struct Staged<'b> {
    memory: Staging<'b>,
    count: Variable<'b>,
    /// Whether each follows the one before it in the result.
    are_adjacent: Variable<'b>,
}

impl Direct {
    /// Runs the epilogue on the sums of tile `number`, which are `saved`.
    pub(super) fn finish<'b>(
        &self,
        scope: &Scope<'b>,
        [number, panel]: [Val<'b>; 2],
        [saved, row_sums]: [Val<'b>; 2],
        staged: Option<Staged<'b>>,
    ) {
        let (builder, tile, columns) = (number.builder, self.tile, self.columns());
        let result = self.result.map(|expr| columns.apply(expr));
        let sum = |scope: &mut Scope<'b>, row, vector| {
            let sum = tile.read(saved, row, vector);
            let Some((shifts, column_sum)) = &self.correction else { return sum };
            let sum = sum - scope.value(&columns.apply(&(&shifts.left * column_sum)));
            if !shifts.needs_row_sums() {
                return sum;
            }
            let row_sum = row_sums.offset(row, DType::I32).read(DType::I32, 1);
            sum - scope.value(&columns.apply(&shifts.right)) * row_sum
        };
        tile.for_each_row(scope, (self.shape.row, number), |mut scope, row| {
            let exists = self.exists.as_ref().map_or(builder.boolean(true), |it| scope.value(it));
            builder.when(exists, || {
                let staged = staged.map(|it| it.push(self, &mut scope));
                for vector in 0..tile.vectors {
                    let mut scope = tile.vector(&scope, columns, panel, vector);
                    let sum = sum(&mut scope, row, vector);
                    match staged {
                        Some(to) => to
                            .offset(vector * tile.lanes, DType::F32)
                            .write(scope.filled(&result.value, sum)),
                        None => scope.finish(&result, sum),
                    }
                }
            });
        });
    }
}

impl<'b> Staging<'b> {
    /// None unless it pays for this product.
    pub fn new(product: &Direct, scratch: &mut Scratch<'b>) -> Option<Self> {
        let (tile, offset) = (product.tile, product.result.offset());
        let is_strided = offset.stride(COLUMN).is_some_and(|stride| stride != 1);
        let has_many_rows =
            offset.free().has(ROW) && !product.shape.row.extent.is_less_than(tile.lanes);
        (is_strided && has_many_rows && product.result.value.dtype() == DType::F32).then(|| Self {
            values: scratch.lanes(product.slab * tile.size()),
            offsets: scratch.lanes(product.slab * tile.rows * 2),
        })
    }

    pub fn begin(&self) -> Staged<'b> {
        let builder = self.values.builder;
        let [count, are_adjacent] =
            [builder.index(0), builder.boolean(true)].map(|it| builder.variable(it));
        Staged { memory: *self, count, are_adjacent }
    }

    fn offset(self, row: Val<'b>) -> Val<'b> {
        self.offsets.offset(row, DType::I64).read(DType::I64, 1).cast(row.ty().element)
    }
}

impl<'b> Staged<'b> {
    /// Adds the scope's row, and says where its values go.
    fn push(self, product: &Direct, scope: &mut Scope<'b>) -> Val<'b> {
        let (Self { memory, count, are_adjacent }, row) = (self, self.count.get());
        let offset = scope.index(&product.result.offset().without(COLUMN));
        memory.offsets.offset(row, DType::I64).write(offset.to(DType::I64));
        are_adjacent.set(are_adjacent.get() & offset.eq(memory.offset(row.like(0)) + row));
        count.set(row + 1);
        memory.values.offset(row * product.tile.columns(), DType::F32)
    }

    pub fn store(self, product: &Direct, kernel: &Emitter<'b>, panel: Val<'b>) {
        let (builder, tile, memory, count) =
            (kernel.builder, product.tile, self.memory, self.count.get());
        let place = product.result.place.as_load().expect("a place is a load");
        let (dtype, lanes) = (kernel.dtype(place.tensor), tile.lanes);
        let stride = place.index[0].stride(COLUMN).expect("only such a result is staged");
        let first = panel * tile.columns();
        let columns = (first.like(product.shape.column.extent) - first).min(tile.columns());
        let read = |row: Val<'b>, column: Val<'b>, lanes| {
            memory.values.offset(row * tile.columns() + column, DType::F32).read(DType::F32, lanes)
        };
        let address = |offset: Val<'b>, column: Val<'b>| {
            kernel.pointer(place.tensor).offset(offset + (first + column) * stride, dtype)
        };
        let write = |to: Val<'b>, value: Val<'b>| to.store(value.encode(dtype), dtype.size(), None);
        let (zero, by_squares) = (builder.index(0), self.are_adjacent.get() & !count.lt(lanes));
        builder.when(by_squares, || {
            builder.for_range(zero, (columns + (lanes - 1)) / lanes, |vector| {
                builder.for_range(zero, (count + (lanes - 1)) / lanes, |square| {
                    // The last square may overlap the one before it.
                    let (top, left) = ((square * lanes).min(count - lanes), vector * lanes);
                    let rows = (0..lanes).map(|row| read(top + row, left, lanes)).collect();
                    let offset = memory.offset(top);
                    for (n, values) in transposed(rows).into_iter().enumerate() {
                        builder.when((left + n).lt(columns), || {
                            write(address(offset, left + n), values);
                            // The columns are too many streams for the processor to prefetch the next slab.
                            address(offset + count, left + n).prefetch();
                        });
                    }
                });
            });
        });
        builder.when(!by_squares, || {
            builder.for_range(zero, (columns + (SCALAR_COLUMNS - 1)) / SCALAR_COLUMNS, |group| {
                builder.for_range(zero, count, |row| {
                    let offset = memory.offset(row);
                    for n in 0..SCALAR_COLUMNS {
                        let column = (group * SCALAR_COLUMNS + n).min(columns - 1);
                        write(address(offset, column), read(row, column, 1));
                    }
                });
            });
        });
    }
}
