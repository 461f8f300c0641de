//! How a product is cut up among blocks, warps and stages.

use std::fmt;

use super::packing::Packing;
use crate::kir::hopper::{SLAB_ROWS, SWIZZLE_ALIGNMENT, SWIZZLED_ROW_BYTES, WARPGROUP};
use crate::kir::{Builder, Builtin, Val};
use crate::schedule::cuda::stage::TileShape;
use crate::schedule::cuda::warp::{Arithmetic, FRAGMENT};
use crate::schedule::structure::Product;
use crate::size::Size;

/// Up to this many rows, a product's time is that of reading its right factor.
pub(super) const FEW_ROWS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub engine: Engine,
    pub rows: usize,
    pub columns: usize,
    /// The depth of one stage.
    pub depth: usize,
    /// Along rows, columns and depth.
    pub warps: [usize; 3],
    pub stages: usize,
    /// Split-K: how many blocks, in one cluster, share a tile's depth.
    pub split: usize,
    /// How many blocks a multiprocessor holds at once.
    pub resident: usize,
    pub arithmetic: Arithmetic,
    /// Whether the right factor's tile has a row for each step of the depth.
    pub transposed: bool,
    /// Whether the warps compute the [transposed product](super::swapped).
    pub swapped: bool,
    /// How the right factor is quantised, if it is. The operands are then swapped.
    pub packing: Option<Packing>,
    /// If the epilogue works straight from the accumulators, how many consecutive columns a thread has.
    pub columns_per_thread: Option<usize>,
    pub warp_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Engine {
    /// Each warp multiplies from its registers.
    Warps,
    /// Four warps multiply together, asynchronously, from shared memory.
    Warpgroups,
}

/// Where a thread works.
#[derive(Clone, Copy)]
pub(super) struct Position<'b> {
    pub batch: Val<'b>,
    /// The block's tile, and its share of the depth.
    pub down: Val<'b>,
    pub across: Val<'b>,
    pub part: Val<'b>,
    /// Within the tile, the first row and column of the warp's fragments.
    pub row: Val<'b>,
    pub column: Val<'b>,
    /// The warp's share of each stage's depth.
    pub layer: Val<'b>,
}

impl Tiling {
    pub fn threads(&self) -> usize {
        self.warps.iter().product::<usize>() * self.warp_size
    }

    /// How many tiles there are down the rows, and across the columns.
    pub fn tiles(&self, product: &Product) -> [Size; 2] {
        [product.row.extent.div_ceil(self.rows), product.column.extent.div_ceil(self.columns)]
    }

    /// Whether there are so few rows that the right factor streams past once. If their number is
    /// open, a low tile is the sign of that.
    pub fn streams_right(&self, product: &Product) -> bool {
        match product.row.extent.known() {
            Some(rows) => rows <= FEW_ROWS,
            None => self.rows <= SLAB_ROWS,
        }
    }

    pub fn blocks(&self, product: &Product) -> Size {
        product.batch.extent * self.tiles(product).iter().product::<Size>() * self.split
    }

    /// The steps of one block.
    pub fn steps(&self, product: &Product) -> Size {
        product.depth.extent.div_ceil(self.depth) / self.split
    }

    /// An open depth may take any number of steps.
    pub fn most_steps(&self, product: &Product) -> usize {
        self.steps(product).known().unwrap_or(usize::MAX)
    }

    /// How many `wgmma` are still running when the next step begins. Each keeps its stage in use.
    pub fn products_in_flight(&self, product: &Product) -> usize {
        let has_room = self.stages >= self.most_steps(product).min(4);
        usize::from(
            self.engine == Engine::Warpgroups
                && has_room
                && !self.swapped
                && !self.arithmetic.has_totals(),
        )
    }

    /// How many steps are fetched before the first is used.
    pub fn prefetch_steps(&self, product: &Product) -> usize {
        let steps = self.most_steps(product);
        if steps <= self.stages {
            steps
        } else {
            self.stages - 1 - self.products_in_flight(product)
        }
    }

    /// The rows, columns and depth of a stage that one warp takes.
    pub fn warp_share(&self) -> [usize; 3] {
        [self.rows / self.warps[0], self.columns / self.warps[1], self.depth / self.warps[2]]
    }

    /// The rows from one of a warp's fragments to the one below.
    pub fn fragment_stride(&self) -> usize {
        if self.engine == Engine::Warpgroups && !self.swapped { SLAB_ROWS } else { FRAGMENT }
    }

    pub fn left(&self) -> TileShape {
        TileShape::new(self.rows, self.depth, self.arithmetic.dtype())
    }

    pub fn right(&self) -> TileShape {
        let (rows, width) =
            if self.transposed { (self.depth, self.columns) } else { (self.columns, self.depth) };
        let plain = TileShape::new(rows, width, self.arithmetic.right_type());
        TileShape {
            columns_per_thread: self.columns_per_thread.unwrap_or(plain.columns_per_thread),
            ..plain
        }
    }

    pub fn right_bytes(&self) -> usize {
        self.packing.map_or_else(|| self.right().bytes(), |it| it.bytes(self.columns, self.depth))
    }

    pub fn stage_bytes(&self) -> usize {
        let alignment = match self.engine {
            Engine::Warpgroups => SWIZZLE_ALIGNMENT,
            Engine::Warps => SWIZZLED_ROW_BYTES,
        };
        (self.left().bytes() + self.right_bytes()).next_multiple_of(alignment)
    }

    /// Floats between rows of the sums in shared memory; the extra ones spread them over the banks.
    pub fn sums_pitch(&self) -> usize {
        self.columns + if self.swapped { 4 } else { 8 }
    }

    pub fn shared_bytes(&self) -> usize {
        let sums = self.warps[2] * self.rows * self.sums_pitch() * size_of::<f32>();
        (self.stages * self.stage_bytes()).max(if self.columns_per_thread.is_some() {
            0
        } else {
            sums
        })
    }

    pub fn locate<'b>(&self, builder: &'b Builder, product: &Product) -> Position<'b> {
        let (block, warp) =
            (builder.builtin(Builtin::Block), builder.builtin(Builtin::Thread) / self.warp_size);
        let (tile, [downs, acrosses]) = (block / self.split, self.tiles(product));
        // Neighbouring blocks share a tile of the larger factor, so that it is read from memory once.
        let (by_rows, by_columns) = (
            || [tile / acrosses % downs, tile % acrosses],
            || [tile % downs, tile / downs % acrosses],
        );
        let is_wide = builder.index(product.row.extent).lt(product.column.extent);
        let [down, across] = match is_wide.known() {
            Some(known) => {
                if known.int() == 0 {
                    by_rows()
                } else {
                    by_columns()
                }
            }
            None => {
                let (tall, wide) = (by_rows(), by_columns());
                [0, 1].map(|axis| is_wide.select(wide[axis], tall[axis]))
            }
        };
        let ([by_row, by_column, by_depth], [rows, columns, _]) = (self.warps, self.warp_share());
        let together = self.fragment_stride() / FRAGMENT;
        Position {
            batch: tile / (downs * acrosses),
            down,
            across,
            part: block % self.split,
            row: warp % by_row / together * (together * rows) + warp % together * FRAGMENT,
            column: warp / by_row % by_column * columns,
            layer: warp / (by_row * by_column) % by_depth,
        }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, depth, warps, stages, arithmetic, .. } = self;
        write!(f, "{arithmetic} tiles of {rows} x {columns} x {depth}, ")?;
        match self.engine {
            Engine::Warps => write!(f, "warps {warps:?}"),
            Engine::Warpgroups => {
                let mut groups = [warps[0], warps[1]];
                groups[usize::from(self.swapped)] /= WARPGROUP / self.warp_size;
                write!(f, "warpgroups {groups:?}")
            }
        }?;
        if self.swapped {
            f.write_str(" with swapped operands")?;
        }
        write!(f, ", {stages} stages")?;
        if self.split > 1 {
            write!(f, ", depth split {} ways", self.split)?;
        }
        self.packing.map_or(Ok(()), |packing| write!(f, ", {packing}"))
    }
}
