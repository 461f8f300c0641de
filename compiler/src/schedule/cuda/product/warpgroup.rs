//! The product that a warpgroup computes from shared memory, asynchronously, with `wgmma`.

use kernym_format::DType;

use crate::dsl::Scalar;
use crate::kir::hopper::{Left, ProductForm, SLAB_ROWS, SWIZZLED_ROW_BYTES};
use crate::kir::{Builder, Type, Val, Variable};
use crate::schedule::cuda::warp::{Arithmetic, FRAGMENT, Factor};

/// A wider slab that has totals is multiplied in two halves, which share their partial sums' registers.
const MAX_WHOLE_COLUMNS: usize = 128;

/// Each sum is a variable of its own, since the instruction names their registers one by one.
pub(super) struct GroupAccumulators<'b> {
    builder: &'b Builder,
    sums: Vec<Variable<'b>>,
    /// The tensor cores for 8-bit floats keep only about 14 bits of a sum. So each of their products
    /// starts from zero, and is then added to these. Other products have none.
    totals: Vec<Variable<'b>>,
    columns: usize,
    /// How many parts of the columns are multiplied one after another.
    parts: usize,
}

impl<'b> GroupAccumulators<'b> {
    /// For `rows` in each of the four warps.
    pub fn zero(builder: &'b Builder, [rows, columns]: [usize; 2], arithmetic: Arithmetic) -> Self {
        let (count, dtype) = (rows * columns / builder.device.warp_size, arithmetic.sum_type());
        let zero = builder.constant(Scalar::number(0.0, dtype), Type::data(dtype, 1));
        let zeros = |count| (0..count).map(|_| builder.variable(zero)).collect();
        let has_totals = arithmetic.has_totals();
        let parts =
            if has_totals && rows == FRAGMENT && columns > MAX_WHOLE_COLUMNS { 2 } else { 1 };
        let (sums, totals) = (zeros(count / parts), zeros(if has_totals { count } else { 0 }));
        Self { builder, sums, totals, columns, parts }
    }

    /// How many sums a thread has of each slab, in one part.
    fn per_slab(&self) -> usize {
        FRAGMENT * self.columns / self.parts / self.builder.device.warp_size
    }

    /// Starts to add the product of two tiles, from the warp's `row` and `column` on.
    pub fn start(&self, left: Factor<'b>, right: Factor<'b>, row: Val<'b>, column: Val<'b>) {
        let line = |tile: Val<'b>, line: Val<'b>| tile.offset(line * SWIZZLED_ROW_BYTES, DType::U8);
        let first = line(left.start, row / SLAB_ROWS * SLAB_ROWS);
        let form = ProductForm {
            right_type: right.tile.dtype,
            transposed: right.transposed,
            overwrites: !self.totals.is_empty(),
            ..ProductForm::new(left.tile.dtype, left.tile.width)
        };
        for part in 0..self.parts {
            if part > 0 {
                self.add_to_totals(part - 1);
            }
            let slabs = (0..self.sums.len() / self.per_slab())
                .map(|n| Left::Shared(line(first, self.builder.index(n * SLAB_ROWS))));
            let start = line(right.start, column + part * self.columns / self.parts);
            self.start_slabs(slabs.collect(), start, form);
        }
    }

    /// Starts to add the product of each of `slabs` with the tile at `right`.
    pub fn start_slabs(&self, slabs: Vec<Left<Val<'b>>>, right: Val<'b>, form: ProductForm) {
        let slabs = slabs.into_iter().zip(self.sums.chunks(self.per_slab()));
        self.builder.multiply_tiles(slabs, right, form);
    }

    /// Waits until at most so many products are running. It must follow each start.
    pub fn wait(&self, unfinished: usize) {
        match self.totals.is_empty() {
            true => self.builder.wait_products(unfinished, &self.sums),
            false => self.add_to_totals(self.parts - 1),
        }
    }

    fn add_to_totals(&self, part: usize) {
        self.builder.wait_products(0, &self.sums);
        for (total, sum) in self.totals[part * self.sums.len()..].iter().zip(&self.sums) {
            total.set(total.get() + sum.get());
        }
    }

    /// Waits for the sums, and gives them by fragment row and fragment column.
    pub fn finish(&self) -> Vec<Vec<Val<'b>>> {
        self.builder.wait_products(0, &self.sums);
        let sums = if self.totals.is_empty() { &self.sums } else { &self.totals };
        let values: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
        let fragments =
            |slab: &[Val<'b>]| slab.chunks(4).map(|four| self.builder.pack(four)).collect();
        values.chunks(self.per_slab() * self.parts).map(fragments).collect()
    }
}
