//! `wgmma`, with the layouts that the PTX manual specifies.

use std::rc::Rc;

use kernym_format::DType;

use super::memory::{Memory, aligned};
use super::warp::accumulate;
use crate::dsl::Scalar;
use crate::kir::hopper::{
    INSTRUCTION_DEPTH, Left, ProductForm, SLAB_ROWS, SWIZZLE_ALIGNMENT, SWIZZLED_ROW_BYTES, Slab,
    TileProduct, WARPGROUP,
};
use crate::kir::{CHUNK_BYTES, Local, Value, WARP, matrix_types};

/// For each row of a left factor or column of a right one, its elements along the depth.
type Matrix = Vec<Vec<f64>>;

/// One warpgroup's product of one left factor, which has been started and not waited for.
///
/// The hardware may read shared memory at any time in between, so it is read at both ends.
pub(super) struct PendingWgmma {
    first_thread: usize,
    left: Factor,
    right: Tile,
    overwrites: bool,
    accumulators: Vec<Local>,
}

enum Factor {
    Shared(Tile),
    Registers(Matrix),
}

/// The row and the column of element `n` of a thread, in both accumulators and left factors.
fn position(thread: usize, n: usize) -> (usize, usize) {
    (thread / WARP * 16 + thread % WARP / 4 + n % 4 / 2 * 8, n / 4 * 8 + thread % 4 * 2 + n % 2)
}

impl PendingWgmma {
    /// `values` holds each value's lanes in every thread.
    pub fn start(
        product: &TileProduct,
        slab: &Slab,
        first_thread: usize,
        values: &[Rc<Vec<Scalar>>],
        memory: &mut Memory,
    ) -> Result<Self, String> {
        let ProductForm { dtype, right_type, depth, transposed, overwrites } = product.form;
        let mut tile = |pointer: Value, extent, transposed, dtype| {
            let starts = &values[pointer.0][first_thread..][..WARPGROUP];
            if starts.iter().any(|start| *start != starts[0]) {
                return Err("the threads of a warpgroup give different addresses".to_string());
            }
            let start = aligned(starts[0].int(), SWIZZLE_ALIGNMENT)?;
            let tile = Tile { start, extent, depth, transposed, dtype };
            tile.read(memory).map(|_| tile)
        };
        let left = match &slab.left {
            Left::Shared(pointer) => Factor::Shared(tile(*pointer, SLAB_ROWS, false, dtype)?),
            Left::Registers(fragments) => {
                let mut matrix = vec![vec![0.0; depth]; SLAB_ROWS];
                for (number, fragment) in fragments.iter().enumerate() {
                    let lanes = &values[fragment.0][first_thread * 8..][..WARPGROUP * 8];
                    for (n, lane) in lanes.iter().enumerate() {
                        let (row, step) = position(n / 8, n % 8);
                        matrix[row][number * INSTRUCTION_DEPTH + step] = lane.float();
                    }
                }
                Factor::Registers(matrix)
            }
        };
        let right = tile(product.right, slab.columns(), transposed, right_type)?;
        Ok(Self { first_thread, left, right, overwrites, accumulators: slab.sums.clone() })
    }

    pub fn finish(self, locals: &mut [Rc<Vec<Scalar>>], memory: &mut Memory) -> Result<(), String> {
        let left = match self.left {
            Factor::Shared(tile) => tile.read(memory)?,
            Factor::Registers(matrix) => matrix,
        };
        let right = self.right.read(memory)?;
        for (n, local) in self.accumulators.iter().enumerate() {
            let sums = &mut Rc::make_mut(&mut locals[local.0])[self.first_thread..];
            for (thread, sum) in sums[..WARPGROUP].iter_mut().enumerate() {
                let (row, column) = position(thread, n);
                let terms = left[row].iter().zip(&right[column]).map(|(a, b)| a * b);
                let zero = Scalar::number(0.0, matrix_types(self.right.dtype)[1]);
                *sum = accumulate(if self.overwrites { zero } else { *sum }, terms.sum());
            }
        }
        Ok(())
    }
}

/// A swizzled factor in shared memory.
struct Tile {
    start: i64,
    /// The rows of a left factor, or the columns of a right one.
    extent: usize,
    depth: usize,
    transposed: bool,
    dtype: DType,
}

impl Tile {
    fn read(&self, memory: &mut Memory) -> Result<Matrix, String> {
        let [per_chunk, per_line] =
            [CHUNK_BYTES, SWIZZLED_ROW_BYTES].map(|it| it / self.dtype.size());
        let (panel_rows, width) =
            if self.transposed { (self.depth, self.extent) } else { (self.extent, self.depth) };
        let mut elements = vec![vec![0.0; self.depth]; self.extent];
        for line in 0..panel_rows * width.div_ceil(per_line) {
            let (panel, row) = (line / panel_rows, line % panel_rows);
            for chunk in 0..per_line.min(width - panel * per_line) / per_chunk {
                let offset = line * SWIZZLED_ROW_BYTES + (chunk ^ (row % 8)) * CHUNK_BYTES;
                let bytes = memory.read_by_async_proxy(self.start + offset as i64)?;
                for element in 0..per_chunk {
                    let along = panel * per_line + chunk * per_chunk + element;
                    let (outer, inner) = if self.transposed { (along, row) } else { (row, along) };
                    elements[outer][inner] = Scalar::read(bytes, element, self.dtype).float();
                }
            }
        }
        Ok(elements)
    }
}
