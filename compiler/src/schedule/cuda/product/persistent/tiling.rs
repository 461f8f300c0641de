//! How a persistent product is cut into tiles, and the order in which blocks take them.

use std::fmt;

use crate::device::Device;
use crate::kir::hopper::SWIZZLED_ROW_BYTES;
use crate::kir::{Builder, Builtin, Val};
use crate::schedule::cuda::stage::{Source, TileShape};
use crate::schedule::cuda::tma::{BARRIER_BYTES, Matrix};
use crate::schedule::cuda::warp::Arithmetic;
use crate::schedule::structure::Product;
use crate::size::Size;

/// The warpgroups that multiply.
pub(super) const CONSUMERS: usize = 2;
/// Tiles are taken in bands of this many rows, column by column. Those that are computed at the same
/// time then form a rough square, and share most of their factors in L2.
const BAND_ROWS: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::schedule::cuda::product) struct PersistentTiling {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) sharing: Sharing,
    pub(super) stages: usize,
    /// How many blocks share a tile of the right factor.
    pub(super) cluster: usize,
    /// How many consecutive results a thread stores at once.
    pub(super) lanes: usize,
    /// Whether the right factor's copies put those in one thread. Otherwise shuffles regroup them.
    pub(super) is_reordered: bool,
    pub(super) arithmetic: Arithmetic,
    /// Whether the right factor's tile has a row for each step of the depth.
    pub(super) transposed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Sharing {
    /// Each consumer has half the rows of every tile. Tiles are larger, so less is read.
    Cooperative,
    /// The consumers take alternate tiles. One's epilogue overlaps the other's products.
    PingPong,
}

impl PersistentTiling {
    pub(super) fn rows_per_group(&self) -> usize {
        if self.sharing == Sharing::PingPong { self.rows } else { self.rows / CONSUMERS }
    }

    /// That of one stage.
    pub(super) fn depth(&self) -> usize {
        SWIZZLED_ROW_BYTES / self.arithmetic.dtype().size()
    }

    /// The left and the right tile.
    pub(super) fn stage(&self) -> [TileShape; 2] {
        let Self { rows, columns, arithmetic, .. } = *self;
        let [lines, width] =
            if self.transposed { [self.depth(), columns] } else { [columns, self.depth()] };
        [
            TileShape::new(rows, self.depth(), arithmetic.dtype()),
            TileShape::new(lines, width, arithmetic.right_type()),
        ]
    }

    pub(super) fn stage_bytes(&self) -> usize {
        self.stage().map(TileShape::bytes).iter().sum()
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.stages * self.stage_bytes() + BARRIER_BYTES
    }

    /// Each factor with the rows of one of its copies, if TMA can address both.
    pub(super) fn matrices(&self, [left, right]: &[Source; 2]) -> Option<[(Matrix, usize); 2]> {
        let share = if self.transposed { self.depth() } else { self.columns / self.cluster };
        let mut right = Matrix::of(right, share)?;
        if self.is_reordered {
            let takes_groups = !self.transposed && share.is_multiple_of(4 * self.lanes);
            right = right.reordered(self.lanes).filter(|_| takes_groups)?;
        }
        Some([(Matrix::of(left, self.rows)?, self.rows), (right, share)])
    }

    pub(super) fn steps(&self, product: &Product) -> Size {
        product.depth.extent.div_ceil(self.depth())
    }

    /// How many of a cluster's stacks of tiles there are down the rows, and across the columns.
    pub(super) fn tiles(&self, product: &Product) -> [Size; 2] {
        let Product { row, column, .. } = product;
        [row.extent.div_ceil(self.rows * self.cluster), column.extent.div_ceil(self.columns)]
    }

    fn all_tiles(&self, product: &Product) -> Size {
        product.batch.extent * self.tiles(product).iter().product::<Size>()
    }

    pub(super) fn clusters(&self, product: &Product, device: &Device) -> Size {
        self.all_tiles(product).min(device.cores / self.cluster)
    }

    /// How many tiles this block computes.
    pub(super) fn rounds<'b>(&self, builder: &'b Builder, product: &Product) -> Val<'b> {
        let (cluster, most) =
            (builder.builtin(Builtin::Block) / self.cluster, builder.device.cores / self.cluster);
        (builder.index(self.all_tiles(product)) + (most - 1) - cluster) / most
    }

    /// The batch of this block's tile in a `round`, and its position down and across.
    pub(super) fn locate<'b>(&self, product: &Product, round: Val<'b>) -> [Val<'b>; 3] {
        let (block, [downs, acrosses]) =
            (round.builder.builtin(Builtin::Block), self.tiles(product));
        let number = round * (round.builder.device.cores / self.cluster) + block / self.cluster;
        let (within, band) = (number % (downs * acrosses), BAND_ROWS / self.rows / self.cluster);
        let (first, place) = (within / (acrosses * band) * band, within % (acrosses * band));
        let height = match downs.is_multiple_of(band) {
            true => round.like(band),
            false => (round.like(downs) - first).min(band),
        };
        let down = (first + place % height) * self.cluster + block % self.cluster;
        [number / (downs * acrosses), down, place / height]
    }
}

impl fmt::Display for PersistentTiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { rows, columns, arithmetic, stages, .. }, depth) = (self, self.depth());
        let sharing = if self.sharing == Sharing::PingPong { "ping-pong" } else { "cooperative" };
        write!(f, "{arithmetic} tiles of {rows} x {columns} x {depth}, persistent {sharing}")?;
        write!(f, ", {stages} stages by TMA")?;
        if self.is_reordered {
            f.write_str(", columns reordered")?;
        }
        if self.cluster > 1 { write!(f, ", multicast to {}", self.cluster) } else { Ok(()) }
    }
}
