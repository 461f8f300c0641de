//! The product that a warpgroup computes from shared memory, asynchronously, with `wgmma`.

use kernym_format::DType;

use crate::dsl::Scalar;
use crate::kir::hopper::{Left, ProductForm, SLAB_ROWS, SWIZZLED_ROW_BYTES};
use crate::kir::{Builder, Type, Val, Variable};
use crate::schedule::cuda::warp::{FRAGMENT, Factor};

/// Each sum is a variable of its own, since the instruction names their registers one by one.
pub(super) struct GroupAccumulators<'b> {
    builder: &'b Builder,
    sums: Vec<Variable<'b>>,
    per_slab: usize,
}

impl<'b> GroupAccumulators<'b> {
    /// For `rows` in each of the four warps.
    pub fn zero(builder: &'b Builder, [rows, columns]: [usize; 2], dtype: DType) -> Self {
        let warp_size = builder.device.warp_size;
        let zero = builder.constant(Scalar::number(0.0, dtype), Type::data(dtype, 1));
        let sums = (0..rows * columns / warp_size).map(|_| builder.variable(zero));
        Self { builder, sums: sums.collect(), per_slab: FRAGMENT * columns / warp_size }
    }

    /// Starts to add the product of two tiles, from the warp's `row` and `column` on.
    pub fn start(&self, left: Factor<'b>, right: Factor<'b>, row: Val<'b>, column: Val<'b>) {
        let line = |tile: Val<'b>, line: Val<'b>| tile.offset(line * SWIZZLED_ROW_BYTES, DType::U8);
        let first = line(left.start, row / SLAB_ROWS * SLAB_ROWS);
        let slabs = (0..self.sums.len() / self.per_slab)
            .map(|n| Left::Shared(line(first, self.builder.index(n * SLAB_ROWS))));
        let start = line(right.start, column);
        let (dtype, transposed) = (left.tile.dtype, right.transposed);
        let form = ProductForm { dtype, depth: left.tile.width, transposed, overwrites: false };
        self.start_slabs(slabs.collect(), start, form);
    }

    /// Starts to add the product of each of `slabs` with the tile at `right`.
    pub fn start_slabs(&self, slabs: Vec<Left<Val<'b>>>, right: Val<'b>, form: ProductForm) {
        self.builder.multiply_tiles(
            slabs.into_iter().zip(self.sums.chunks(self.per_slab)),
            right,
            form,
        );
    }

    pub fn wait(&self, unfinished: usize) {
        self.builder.wait_products(unfinished, &self.sums);
    }

    /// Waits for the sums, and gives them by fragment row and fragment column.
    pub fn finish(&self) -> Vec<Vec<Val<'b>>> {
        self.wait(0);
        let values: Vec<_> = self.sums.iter().map(|sum| sum.get()).collect();
        let fragments =
            |slab: &[Val<'b>]| slab.chunks(4).map(|four| self.builder.pack(four)).collect();
        values.chunks(self.per_slab).map(fragments).collect()
    }
}
