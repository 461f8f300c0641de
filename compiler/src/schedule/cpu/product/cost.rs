//! The ways to compute a product on the CPU, and the cost model that ranks them.

use std::fmt;

use kernym_format::DType;

use super::direct::Blocking;
use super::winograd::{self, Outputs, Patching};
use crate::device::{CpuCosts, Device};
use crate::kir::Dot;
use crate::schedule::cpu::tile::Tile;
use crate::schedule::structure::space::Assignment;
use crate::schedule::structure::{Convolution, Product, ProductExtents};
use crate::schedule::template::Problem;
use crate::size::Size;

const TILES_TO_TRY: usize = 2;
/// An open depth is padded to whole blocks, so those are short.
const OPEN_BLOCK_STEPS: usize = 32;
/// Each block is summed from zero, so short ones keep the rounding error of a deep product small.
const MAX_F32_BLOCK_STEPS: usize = 256;
const SLAB_ROWS: usize = 256;
const SHORT_SLAB_ROWS: usize = 64;
/// Fewer patches than this do not repay fetching the weights.
const MIN_SLAB_PATCHES: usize = 32;

#[derive(Clone, PartialEq)]
pub(super) enum Method {
    Direct(Blocking),
    Winograd(Box<Convolution>, Patching),
}

#[derive(Clone, Hash)]
pub(super) struct ProductProblem {
    pub shape: Product,
    pub sample: ProductExtents,
    pub result: Assignment,
    pub dot: Option<Dot>,
    /// The type that the right factor is packed as.
    pub weight_type: DType,
    /// Whether the right factor is constant, and so is packed when the model is compiled.
    pub has_weights: bool,
    pub is_quantised: bool,
    /// The convolution, if Winograd's method may be used.
    pub window: Option<Convolution>,
}

impl Problem for ProductProblem {
    type Candidate = Method;

    fn extents(&self) -> Vec<Size> {
        self.shape.axes().map(|axis| axis.extent).to_vec()
    }

    fn at(&self, value: &dyn Fn(Size) -> usize) -> Self {
        Self { sample: self.shape.extents_at(value), ..self.clone() }
    }

    fn candidates(&self, device: &Device) -> Vec<Method> {
        let cheapest_first = |dot, method: &dyn Fn(Tile) -> Method| {
            let mut tiles: Vec<_> = Tile::all(device, dot)
                .map(|tile| (self.cost(&method(tile), device), tile))
                .collect();
            tiles.sort_by(|a, b| a.0.total_cmp(&b.0));
            tiles.into_iter().map(|it| it.1)
        };
        let usual = |tile| Method::Direct(self.blockings(tile, device)[0]);
        let (mut tiles, others): (Vec<_>, Vec<_>) =
            cheapest_first(self.dot, &usual).partition(|&it| self.has_shared_layout(it, device));
        tiles.truncate(TILES_TO_TRY);
        tiles.extend(others.first());
        let mut all: Vec<_> = tiles.iter().copied().map(usual).collect();
        for other in self.blockings(tiles[0], device).map(Method::Direct) {
            if !all.contains(&other) {
                all.push(other);
            }
        }
        if let Some(window) = &self.window {
            use Outputs::{Four, Two};
            for patch in [[Four, Four], [Two, Four], [Two, Two]] {
                let method = |tile| {
                    Method::Winograd(window.clone().into(), patching(window, patch, tile, device))
                };
                all.extend(cheapest_first(None, &method).take(TILES_TO_TRY).map(method));
            }
        }
        all
    }

    fn cost(&self, method: &Method, device: &Device) -> f64 {
        match method {
            Method::Direct(blocking) => self.direct_cost(*blocking, device),
            Method::Winograd(window, patching) => self.winograd_cost(window, *patching, device),
        }
    }

    /// The model cannot tell blockings apart, and another width of tile would cost a copy of the weights.
    fn needs_tuning(&self, method: &Method, device: &Device) -> bool {
        matches!(*method, Method::Direct(blocking @ Blocking { tile, .. })
            if blocking != self.blockings(tile, device)[0] || !self.has_shared_layout(tile, device))
    }
}

impl ProductProblem {
    /// Weights are packed in panels as wide as the tile. That width is the best for many rows, whatever
    /// the rows really are, so that every size of a model can share one packed copy.
    fn has_shared_layout(&self, tile: Tile, device: &Device) -> bool {
        let (columns, costs) = (self.sample.columns, device.costs.cpu());
        let per_row = |tile: &Tile| tile.cost(tile.rows, columns, costs) / tile.rows as f64;
        let best = || Tile::all(device, tile.dot).min_by(|a, b| per_row(a).total_cmp(&per_row(b)));
        !self.has_weights || best().is_some_and(|best| best.vectors == tile.vectors)
    }

    fn weight_bytes(&self) -> usize {
        self.sample.depth * self.sample.columns * self.weight_type.size()
    }

    /// The usual blocking comes first. The others suit other caches, which only tuning can tell.
    fn blockings(&self, tile: Tile, device: &Device) -> [Blocking; 4] {
        // If all the weights stay in L2, slabs can be short, which keeps their rows in cache too. But a
        // right factor that is quantised or not constant is packed again for each slab.
        let is_resident = self.has_weights
            && !self.is_quantised
            && self.weight_bytes() <= device.l2_bytes * 3 / 8;
        let [rows, other_rows] =
            if is_resident { [SHORT_SLAB_ROWS, SLAB_ROWS] } else { [SLAB_ROWS, SHORT_SLAB_ROWS] };
        // L2 has to hold this block of weights, the next one, and a slab's rows.
        let bytes = device.l2_bytes * 9 / 64;
        let steps = self
            .shape
            .depth
            .extent
            .known()
            .map_or(OPEN_BLOCK_STEPS, |it| it.div_ceil(tile.group()));
        let is_f32 = self.weight_type == DType::F32 && !self.is_quantised;
        let steps = if is_f32 { steps.min(MAX_F32_BLOCK_STEPS) } else { steps };
        [(rows, bytes), (other_rows, bytes), (rows, bytes * 2), (rows, bytes / 3)].map(
            |(rows, bytes)| {
                let longest = (bytes / (tile.columns() * size_of::<u32>())).min(steps);
                Blocking { tile, slab: tile.slab(self.shape.row.extent, rows), longest }
            },
        )
    }

    fn direct_cost(&self, blocking: Blocking, device: &Device) -> f64 {
        let (ProductExtents { rows, columns, depth, .. }, tile) = (self.sample, blocking.tile);
        let (costs, steps) = (device.costs.cpu(), depth.div_ceil(tile.group()));
        let arithmetic = tile.cost(rows, columns, costs) * steps as f64;
        overlapped(arithmetic, self.weight_bytes(), costs)
    }

    fn winograd_cost(&self, window: &Convolution, patching: Patching, device: &Device) -> f64 {
        let (Patching { patch, tile, slab }, costs) = (patching, device.costs.cpu());
        // The sample has only the number of pixels, so the example gives how many fall in a patch.
        let scaled = winograd::patches(window, patch).example() * self.sample.rows;
        let (patches, points) =
            (scaled.div_ceil(self.shape.row.extent.example().max(1)), winograd::points(patch));
        let (channels, columns) = (window.channel.extent.get(), self.sample.columns);
        // Channels that are not adjacent are gathered one at a time.
        let gathered = if window.channel_stride() == 1 { 0 } else { channels * device.lanes / 4 };
        let vectors = patches * points * (channels + gathered + columns) / device.lanes;
        let transforms = costs.winograd_transform * vectors as f64;
        let products = tile.cost(patches, columns, costs) * (points * channels) as f64;
        let weight_bytes = points * channels * columns * DType::F32.size();

        // The units of work are few and large, so a last round that is not full leaves threads idle
        // for long. Running on two threads is common, and running on every core counts for less.
        let slabs = patches.div_ceil(slab * tile.rows);
        let units = self.sample.batch * slabs * tile.panels(self.shape.column).get();
        let idle = |threads| units.next_multiple_of(threads) as f64 / units as f64 - 1.0;
        let imbalance = 1.0 + idle(2) + idle(device.cores).min(3.0) / device.cores as f64;
        (overlapped(products, weight_bytes, costs) + transforms) * imbalance
    }
}

/// The transformed pixels of a slab take half of L2, within limits.
fn patching(window: &Convolution, patch: [Outputs; 2], tile: Tile, device: &Device) -> Patching {
    let patch_bytes = winograd::points(patch) * window.channel.extent.get() * DType::F32.size();
    let longest = (device.l2_bytes / 2 / patch_bytes).clamp(MIN_SLAB_PATCHES, SHORT_SLAB_ROWS);
    let slab = tile.slab(winograd::patches(window, patch), longest).known();
    Patching { patch, tile, slab: slab.unwrap_or(longest.div_ceil(tile.rows)) }
}

/// The time for arithmetic that reads its weights from memory as it goes.
fn overlapped(arithmetic: f64, weight_bytes: usize, costs: &CpuCosts) -> f64 {
    let memory = weight_bytes as f64 / costs.memory_rate;
    arithmetic.max(memory) + arithmetic.min(memory) * costs.exposed_share
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct(blocking) => blocking.fmt(f),
            Self::Winograd(_, patching) => patching.fmt(f),
        }
    }
}
