//! The cost model that picks a product's tiles on the GPU.
//!
//! Large products want large tiles, which read each factor less often. Small ones want enough
//! blocks to occupy every multiprocessor, and warps that share out the depth.

use kernym_runtime::DType;

use super::MAX_SHARED_BYTES;
use super::stage::TileShape;
use crate::kir::WARP;
use crate::schedule::structure::Product;
use crate::target::Arch;

/// Rows and columns of a block, then warps along rows, columns and depth.
const SHAPES: [([usize; 2], [usize; 3]); 11] = [
    ([128, 128], [2, 4, 1]),
    ([128, 64], [4, 2, 1]),
    ([64, 128], [2, 4, 1]),
    ([64, 64], [2, 2, 1]),
    ([64, 64], [2, 2, 2]),
    ([64, 32], [2, 2, 1]),
    ([64, 32], [2, 1, 4]),
    ([32, 32], [2, 2, 1]),
    ([32, 32], [1, 2, 4]),
    ([32, 16], [2, 1, 4]),
    ([16, 16], [1, 1, 4]),
];
const MAX_STAGES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub rows: usize,
    pub columns: usize,
    /// The depth of one stage.
    pub depth: usize,
    /// Along rows, columns and depth.
    pub warps: [usize; 3],
    pub stages: usize,
    pub dtype: DType,
}

impl Tiling {
    pub fn choose(product: &Product, dtype: DType, arch: Arch) -> Self {
        let candidates = SHAPES.into_iter().map(|([rows, columns], warps)| {
            let bytes = if warps[2] == 4 { 256 } else { 128 };
            let mut tiling =
                Self { rows, columns, depth: bytes / dtype.size(), warps, stages: 1, dtype };
            // Several blocks on a multiprocessor hide each other's waits; one needs a deep pipeline.
            let crowded = tiling.blocks(product) > arch.multiprocessors();
            let fitting =
                (MAX_SHARED_BYTES / tiling.stage_bytes()).min(if crowded { 3 } else { MAX_STAGES });
            tiling.stages = fitting.min(tiling.steps(product) + 1);
            tiling
        });
        candidates
            .min_by_key(|tiling| tiling.cycles(product, arch) as u64)
            .expect("there are shapes")
    }

    pub fn threads(&self) -> usize {
        self.warps.iter().product::<usize>() * WARP
    }

    pub fn blocks(&self, product: &Product) -> usize {
        product.batch.extent
            * product.row.extent.div_ceil(self.rows)
            * product.column.extent.div_ceil(self.columns)
    }

    pub fn steps(&self, product: &Product) -> usize {
        product.depth.extent.div_ceil(self.depth)
    }

    pub fn left(&self) -> TileShape {
        TileShape { rows: self.rows, width: self.depth, dtype: self.dtype }
    }

    pub fn right(&self, transposed: bool) -> TileShape {
        let (rows, width) =
            if transposed { (self.depth, self.columns) } else { (self.columns, self.depth) };
        TileShape { rows, width, dtype: self.dtype }
    }

    pub fn stage_bytes(&self) -> usize {
        self.left().bytes() + self.right(false).bytes().max(self.right(true).bytes())
    }

    /// An estimate for the busiest multiprocessor.
    fn cycles(&self, product: &Product, arch: Arch) -> f64 {
        let blocks = self.blocks(product).div_ceil(arch.multiprocessors()) as f64;
        let steps = self.steps(product) as f64;
        let fetch = ((self.rows + self.columns) * self.depth * self.dtype.size()) as f64 / 40.0;
        let multiply_adds = (self.rows * self.columns * self.depth) as f64;
        let multiply = multiply_adds / if self.dtype == DType::F32 { 100.0 } else { 1500.0 };
        blocks * steps * (fetch + multiply) + steps * 80.0 + blocks * 200.0
    }
}
