//! The tilings that a persistent product may have, and their costs.

use super::tiling::{CONSUMERS, PersistentTiling, Sharing};
use crate::device::{Device, Features};
use crate::kir::hopper::{TILE_DEPTH, WARPGROUP};
use crate::schedule::cuda::product::cost::ProductProblem;
use crate::schedule::cuda::product::tiling::FEW_ROWS;
use crate::schedule::cuda::stage::Source;
use crate::schedule::cuda::tma::BARRIER_BYTES;
use crate::schedule::cuda::warp::Arithmetic;
use crate::schedule::structure::ProductExtents;
use crate::schedule::template::Problem;
use crate::size::Size;

/// A block of nine warps leaves each thread 168 registers, so it has at most 128 sums. Moving the
/// producer's registers to the consumers would need `setmaxnreg`, which the driver's linker ignores.
/// The odd widths are for results whose tiles would otherwise leave the last round nearly empty.
const SHAPES: [(Sharing, [usize; 2]); 6] = [
    (Sharing::Cooperative, [128, 256]),
    (Sharing::Cooperative, [256, 128]),
    (Sharing::Cooperative, [128, 192]),
    (Sharing::PingPong, [128, 128]),
    (Sharing::Cooperative, [128, 208]),
    (Sharing::Cooperative, [128, 160]),
];
/// The same when partial sums take some of those registers.
const SHAPES_WITH_TOTALS: [(Sharing, [usize; 2]); 4] = [
    (Sharing::Cooperative, [128, 128]),
    (Sharing::Cooperative, [128, 176]),
    (Sharing::Cooperative, [128, 192]),
    (Sharing::Cooperative, [128, 208]),
];
/// The most results that a thread stores at once after a function such as GELU, which needs registers.
const LANES_AFTER_FUNCTIONS: usize = 4;
const MAX_STAGES: usize = 8;

#[derive(Clone, Hash)]
pub(in crate::schedule::cuda::product) struct PersistentProblem {
    pub tiled: ProductProblem,
    /// None if they are not stored as they are multiplied, or if the depth may be zero.
    pub factors: Option<[Source; 2]>,
}

impl Problem for PersistentProblem {
    type Candidate = PersistentTiling;

    fn extents(&self) -> Vec<Size> {
        self.tiled.extents()
    }

    fn at(&self, value: &dyn Fn(Size) -> usize) -> Self {
        Self { tiled: self.tiled.at(value), factors: self.factors.clone() }
    }

    fn candidates(&self, device: &Device) -> Vec<PersistentTiling> {
        let ProductProblem { arithmetic, transposed, result_lanes, epilogue, .. } = self.tiled;
        let Some(factors) = self.factors.as_ref().filter(|_| device.has(Features::TMA)) else {
            return Vec::new();
        };
        let (mut all, room) = (Vec::new(), device.shared_bytes_per_block(1) - BARRIER_BYTES);
        let lanes = if epilogue.functions > 0 {
            result_lanes.min(LANES_AFTER_FUNCTIONS)
        } else {
            result_lanes
        };
        let shapes = if arithmetic.has_totals() { &SHAPES_WITH_TOTALS[..] } else { &SHAPES };
        for &(sharing, [rows, columns]) in shapes {
            // The four threads of a row store whole vectors.
            let lanes = lanes.min(1 << (columns / 4).trailing_zeros());
            for cluster in [1, 2] {
                let mut tiling = PersistentTiling {
                    rows,
                    columns,
                    sharing,
                    stages: 1,
                    cluster,
                    lanes,
                    is_reordered: lanes > 2 && matches!(arithmetic, Arithmetic::Half(_)),
                    arithmetic,
                    transposed,
                };
                tiling.is_reordered &= tiling.matrices(factors).is_some();
                let fills_panels = !transposed || (columns / cluster).is_multiple_of(TILE_DEPTH);
                // With one tile for each block there is no next one to run ahead into.
                if fills_panels
                    && self.rounds(&tiling, device) > 1.0
                    && tiling.matrices(factors).is_some()
                {
                    tiling.stages = (room / tiling.stage_bytes()).min(MAX_STAGES);
                    all.push(tiling);
                }
            }
        }
        all
    }

    /// The whole cycles that the busiest multiprocessor takes.
    fn cost(&self, tiling: &PersistentTiling, device: &Device) -> f64 {
        let (costs, depth) = (device.costs.gpu(), self.tiled.sample.depth);
        let rounds = self.rounds(tiling, device);
        let ProductExtents { batch, rows, columns, .. } = self.tiled.sample;
        // Few rows are bound by memory, which this model leaves out. Only several rounds of tiles use all of it.
        if rows <= FEW_ROWS && batch * columns < 2 * device.cores * tiling.columns {
            return f64::INFINITY;
        }
        let (rate, together) = match tiling.sharing {
            Sharing::Cooperative => (costs.persistent_rate, CONSUMERS),
            Sharing::PingPong => (costs.ping_pong_rate, 1),
        };
        let results = (tiling.rows * tiling.columns) as f64;
        let lines = (tiling.rows + tiling.columns / tiling.cluster) as f64;
        // A stage of bytes is twice as deep, and takes as long.
        let step = results * TILE_DEPTH as f64 / rate + costs.persistent_line * lines;
        let products = depth.div_ceil(tiling.depth()) as f64 * step;
        let instructions = costs.persistent_store
            + if tiling.is_reordered { 0.0 } else { costs.persistent_shuffle }
            + costs.persistent_load * self.tiled.epilogue.row_loads as f64
            + self.tiled.epilogue.instructions(costs);
        let epilogue =
            results / (together * WARPGROUP) as f64 * instructions * costs.persistent_instruction;
        let between = match tiling.sharing {
            Sharing::Cooperative => products + epilogue + costs.persistent_drain,
            Sharing::PingPong => products.max((products + epilogue) / CONSUMERS as f64),
        };
        // A last round that is not full is quicker, since idle multiprocessors leave L2 and power to the others.
        let later = (f64::midpoint(rounds, rounds.ceil()) - 1.0).max(0.0);
        (costs.persistent_start + later * between + products + epilogue).floor()
    }
}

impl PersistentProblem {
    /// How many tiles the average block takes.
    fn rounds(&self, tiling: &PersistentTiling, device: &Device) -> f64 {
        let ProductExtents { batch, rows, columns, .. } = self.tiled.sample;
        let tiles =
            batch * rows.div_ceil(tiling.rows * tiling.cluster) * columns.div_ceil(tiling.columns);
        tiles as f64 / (device.cores / tiling.cluster) as f64
    }
}
