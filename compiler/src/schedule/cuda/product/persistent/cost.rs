//! The tilings that a persistent product may have, and their costs.

use super::tiling::{CONSUMERS, PersistentTiling, Sharing};
use crate::device::{Device, Features};
use crate::kir::hopper::{TILE_DEPTH, WARPGROUP};
use crate::schedule::cuda::product::cost::ProductProblem;
use crate::schedule::cuda::stage::Source;
use crate::schedule::cuda::tma::BARRIER_BYTES;
use crate::schedule::structure::ProductExtents;
use crate::schedule::template::Problem;
use crate::size::Size;

/// A block of nine warps leaves each thread 168 registers, so it has at most 128 sums. Moving the
/// producer's registers to the consumers would need `setmaxnreg`, which the driver's linker ignores.
const SHAPES: [(Sharing, [usize; 2]); 4] = [
    (Sharing::Cooperative, [128, 256]),
    (Sharing::Cooperative, [256, 128]),
    (Sharing::Cooperative, [128, 192]),
    (Sharing::PingPong, [128, 128]),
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
        for (sharing, [rows, columns]) in SHAPES {
            for cluster in [1, 2] {
                let dtype = arithmetic.dtype();
                let mut tiling = PersistentTiling {
                    rows,
                    columns,
                    sharing,
                    stages: 1,
                    cluster,
                    lanes,
                    dtype,
                    transposed,
                };
                let fills_panels = !transposed || (columns / cluster).is_multiple_of(TILE_DEPTH);
                // With one tile for each block there is no next one to run ahead into.
                if fills_panels
                    && self.rounds(&tiling, device) > 1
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
        let (rate, together) = match tiling.sharing {
            Sharing::Cooperative => (costs.persistent_rate, CONSUMERS),
            Sharing::PingPong => (costs.ping_pong_rate, 1),
        };
        let results = (tiling.rows * tiling.columns) as f64;
        let lines = (tiling.rows + tiling.columns / tiling.cluster) as f64;
        let step = results * TILE_DEPTH as f64 / rate + costs.persistent_line * lines;
        let products = depth.div_ceil(TILE_DEPTH) as f64 * step;
        let instructions = costs.persistent_store + self.tiled.epilogue.instructions(costs);
        let epilogue =
            results / (together * WARPGROUP) as f64 * instructions * costs.persistent_instruction;
        let between = match tiling.sharing {
            Sharing::Cooperative => products + epilogue,
            Sharing::PingPong => products.max((products + epilogue) / CONSUMERS as f64),
        };
        let later = self.rounds(tiling, device).saturating_sub(1) as f64;
        (costs.persistent_start + later * between + products + epilogue).floor()
    }
}

impl PersistentProblem {
    /// How many tiles the busiest block takes.
    fn rounds(&self, tiling: &PersistentTiling, device: &Device) -> usize {
        let ProductExtents { batch, rows, columns, .. } = self.tiled.sample;
        let tiles =
            batch * rows.div_ceil(tiling.rows * tiling.cluster) * columns.div_ceil(tiling.columns);
        tiles.div_ceil(device.cores / tiling.cluster)
    }
}
