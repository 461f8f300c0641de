//! The tilings that a product may have on the GPU, and the cost model that ranks them.
//!
//! Large products want large tiles, which read each factor less often. Small ones want enough
//! blocks to occupy every multiprocessor, and so split the depth too.

use indexmap::IndexSet;

use super::packing::Packing;
use super::swapped::FRAGMENT_ROWS;
use super::tiling::{Engine, FEW_ROWS, Tiling};
use crate::device::{Device, Features, GpuCosts};
use crate::dsl::{Kind, UnaryOp};
use crate::kir::CHUNK_BYTES;
use crate::kir::hopper::{SWIZZLED_ROW_BYTES, TILE_DEPTH};
use crate::schedule::cuda::cluster::{self, usable_multiprocessors};
use crate::schedule::cuda::warp::Arithmetic;
use crate::schedule::structure::{Product, ProductExtents};
use crate::schedule::template::Problem;
use crate::size::Size;

/// Rows and columns of a block, then warps along rows, columns and depth.
pub(super) type Shape = ([usize; 2], [usize; 3]);

const FOR_WARPS: [Shape; 11] = [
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
const FOR_WARPGROUPS: [Shape; 18] = [
    ([128, 256], [8, 1, 1]),
    ([256, 128], [8, 1, 1]),
    ([128, 192], [8, 1, 1]),
    ([128, 144], [8, 1, 1]),
    ([128, 128], [8, 1, 1]),
    ([128, 128], [4, 1, 1]),
    ([256, 64], [8, 1, 1]),
    ([128, 96], [8, 1, 1]),
    ([128, 64], [8, 1, 1]),
    ([128, 64], [4, 1, 1]),
    ([64, 128], [4, 2, 1]),
    ([64, 128], [4, 1, 1]),
    ([64, 96], [4, 2, 1]),
    ([64, 64], [4, 2, 1]),
    ([64, 64], [4, 1, 1]),
    ([64, 48], [4, 1, 1]),
    ([64, 32], [4, 1, 1]),
    ([64, 16], [4, 1, 1]),
];
/// The largest tiles, for halves. They can cover in one wave a result that would otherwise leave
/// its last wave nearly empty.
const FOR_THREE_WARPGROUPS: [Shape; 2] = [([192, 256], [12, 1, 1]), ([192, 192], [12, 1, 1])];
/// The shapes for quantised weights, whose operands are swapped.
const QUANTISED_FOR_WARPS: [Shape; 5] = [
    ([128, 128], [2, 4, 1]),
    ([64, 128], [1, 4, 1]),
    ([64, 64], [1, 4, 1]),
    ([32, 64], [1, 4, 1]),
    ([16, 32], [1, 2, 2]),
];
const QUANTISED_FOR_WARPGROUPS: [Shape; 6] = [
    ([256, 128], [1, 8, 1]),
    ([128, 256], [1, 8, 1]),
    ([128, 128], [1, 8, 1]),
    ([128, 64], [1, 4, 1]),
    ([64, 128], [1, 8, 1]),
    ([64, 64], [1, 4, 1]),
];
const MAX_STAGES: usize = 12;
const MAX_RESIDENT_BLOCKS: usize = 4;
/// About how many registers a thread needs beside its accumulators.
const SPARE_REGISTERS: usize = 64;
const MAX_ACCUMULATORS: usize = 192;

#[derive(Clone, Hash)]
pub(super) struct ProductProblem {
    pub product: Product,
    pub sample: ProductExtents,
    pub arithmetic: Arithmetic,
    pub has_weights: bool,
    pub transposed: bool,
    pub packing: Option<Packing>,
    /// Whether the left factor passes through registers on its way to shared memory.
    pub computes_left: bool,
    /// How many results make the widest store.
    pub result_lanes: usize,
    pub epilogue: EpilogueWork,
}

/// The operations that each result takes after its sum.
#[derive(Clone, Copy, Default, Hash)]
pub(super) struct EpilogueWork {
    pub functions: usize,
    pub row_loads: usize,
    others: usize,
}

impl EpilogueWork {
    pub fn of(product: &Product) -> Self {
        let mut work = Self::default();
        for part in product.epilogue.parts() {
            match part.kind() {
                Kind::Unary(UnaryOp::Erf | UnaryOp::Erfc | UnaryOp::Tanh | UnaryOp::Log, _) => {
                    work.functions += 1
                }
                Kind::Load(_) if part.free().has(product.row.id) => work.row_loads += 1,
                Kind::Unary(..) | Kind::Binary(..) | Kind::Select(..) => work.others += 1,
                _ => {}
            }
        }
        work
    }

    /// For one result.
    pub fn instructions(self, costs: &GpuCosts) -> f64 {
        costs.epilogue_base
            + costs.epilogue_function * self.functions as f64
            + costs.epilogue_load * self.row_loads as f64
            + self.others as f64
    }
}

impl Problem for ProductProblem {
    type Candidate = Tiling;

    fn extents(&self) -> Vec<Size> {
        self.product.axes().map(|axis| axis.extent).to_vec()
    }

    fn at(&self, value: &dyn Fn(Size) -> usize) -> Self {
        Self { sample: self.product.extents_at(value), ..self.clone() }
    }

    fn candidates(&self, device: &Device) -> Vec<Tiling> {
        let has_wgmma = matches!(self.arithmetic, Arithmetic::Half(dtype) | Arithmetic::Bytes(dtype) | Arithmetic::Float8([dtype, _])
            if Features::wgmma(dtype).is_some_and(|wgmma| device.has(wgmma)));
        let fills_panels = |([_, columns], warps): &Shape| columns / warps[1] % TILE_DEPTH == 0;
        let (for_groups, for_warps) = match self.packing {
            Some(_) => (&QUANTISED_FOR_WARPGROUPS[..], &QUANTISED_FOR_WARPS[..]),
            None if self.arithmetic.dtype().is_narrow() => (&FOR_WARPGROUPS[..], &[][..]),
            None => (&FOR_WARPGROUPS[..], &FOR_WARPS[..]),
        };
        let groups = (for_groups.iter().copied())
            .filter(|shape| has_wgmma && (!self.transposed || fills_panels(shape)))
            .filter(|([rows, columns], warps)| {
                let threads = warps.iter().product::<usize>() * device.warp_size;
                !self.arithmetic.has_totals() || 2 * rows * columns / threads <= MAX_ACCUMULATORS
            })
            .map(|shape| (Engine::Warpgroups, shape));
        let mut all = IndexSet::new();
        for (engine, shape) in groups.chain(for_warps.iter().map(|&shape| (Engine::Warps, shape))) {
            for split in cluster::SIZES {
                let tiling = |resident| self.tiling(engine, shape, split, resident, device);
                all.extend((1..=MAX_RESIDENT_BLOCKS).filter_map(tiling));
            }
        }
        let is_half = matches!(self.arithmetic, Arithmetic::Half(_)) && self.packing.is_none();
        if has_wgmma && is_half && !self.computes_left {
            let tiling = |shape| self.tiling(Engine::Warpgroups, shape, 1, 1, device);
            let is_one_wave = |it: &Tiling| self.blocks_per_core(it, device) == 1;
            all.extend(FOR_THREE_WARPGROUPS.into_iter().filter_map(tiling).filter(is_one_wave));
        }
        if self.streams() {
            all.extend(self.streaming_tilings(device));
        }
        all.into_iter().collect()
    }

    /// The whole cycles that the busiest multiprocessor takes. Its blocks share its throughput, so
    /// their work adds up. Blocks that are resident together overlap their latencies.
    fn cost(&self, tiling: &Tiling, device: &Device) -> f64 {
        let (costs, product) = (device.costs.gpu(), &self.product);
        let (blocks, steps) = (
            self.blocks_per_core(tiling, device),
            self.sample.depth.div_ceil(tiling.depth) / tiling.split,
        );
        let (prefetched, threads) =
            (tiling.prefetch_steps(product) as f64, tiling.threads() as f64);
        let results = (tiling.rows * tiling.columns) as f64;
        let line_chunks = (tiling.depth * self.arithmetic.dtype().size() / CHUNK_BYTES) as f64;
        let left_chunks = tiling.rows as f64 * line_chunks;
        let right_chunks = match tiling.packing {
            Some(_) => (tiling.right_bytes() / CHUNK_BYTES) as f64,
            None => tiling.columns as f64 * line_chunks,
        };
        // A block that is alone on its multiprocessor fetches its first weights during the previous kernel.
        let early =
            if self.has_weights && blocks == 1 { prefetched / steps.max(1) as f64 } else { 0.0 };
        let right_chunk = if self.sample.rows > FEW_ROWS { costs.right_chunk } else { 1.0 };
        let chunks = left_chunks * if self.computes_left { costs.computed_chunk } else { 1.0 }
            + right_chunks * right_chunk * (1.0 - early);

        let step_work = self.multiply_cycles(tiling, costs).max(chunks / costs.copy_rate);
        let mut step_latency = costs.step_latency + costs.copy_issue * chunks / threads;
        if tiling.products_in_flight(product) == 0 {
            step_latency += costs.product_wait;
        }
        if steps > tiling.stages {
            let computed = if self.computes_left { left_chunks } else { 0.0 };
            step_latency += (costs.memory_latency / prefetched - step_work).max(0.0)
                + costs.computed_chunk_latency * computed / threads;
        }

        let own_results = results / tiling.split as f64;
        let exchanged = match tiling.columns_per_thread {
            Some(_) => 0.0,
            None => results * tiling.warps[2] as f64,
        };
        let is_narrow = tiling.columns_per_thread.is_some_and(|lanes| lanes < self.result_lanes);
        let work = steps as f64 * step_work
            + (costs.store_result + if is_narrow { costs.narrow_store } else { 0.0 }) * own_results
            + costs.exchange_result * exchanged;
        let instructions = self.epilogue.instructions(costs);
        let start = costs.block_start + costs.thread_start * threads;
        let finish = costs.epilogue_instruction * own_results / threads * instructions;
        let latency =
            start + steps as f64 * step_latency + cluster::cycles(device, tiling.split) + finish;
        let occupied = (self.blocks(tiling) as f64 / device.cores as f64).min(1.0);
        let waves = blocks.div_ceil(tiling.resident);
        let shared = if self.streams() {
            self.streaming_cycles(tiling, device)
        } else {
            let keeps_next_out = self.sample.rows <= FEW_ROWS
                && tiling.shared_bytes() > device.shared_bytes_per_block(2);
            costs.full_occupancy * occupied + if keeps_next_out { costs.late_weights } else { 0.0 }
        };
        (blocks as f64 * work + waves as f64 * latency + shared).floor()
    }
}

impl ProductProblem {
    /// The cycles that a block's warps take to multiply one stage.
    fn multiply_cycles(&self, tiling: &Tiling, costs: &GpuCosts) -> f64 {
        let rate = match (tiling.engine, self.arithmetic) {
            (Engine::Warpgroups, Arithmetic::Bytes(_) | Arithmetic::Float8(_)) => {
                2.0 * costs.wgmma_rate
            }
            (Engine::Warpgroups, _) => costs.wgmma_rate,
            (_, Arithmetic::F32 | Arithmetic::Tf32) if tiling.swapped => costs.mma_tf32_rate / 2.0,
            (_, arithmetic) => arithmetic.rate(costs),
        };
        let (rows, weights) = (tiling.rows.max(FRAGMENT_ROWS), tiling.columns * tiling.depth);
        let products = (rows * weights) as f64 / rate;
        let widening = (weights * tiling.warps[0]) as f64 / costs.widen_rate;
        let left_bytes = rows * tiling.depth * self.arithmetic.dtype().size();
        let reading =
            (tiling.right_bytes() + tiling.warps[1] * left_bytes) as f64 / costs.shared_rate;
        match (tiling.engine, tiling.packing) {
            (Engine::Warpgroups, _) if !tiling.swapped => {
                products + costs.left_reread * (rows * (tiling.warps[1] - 1)) as f64
            }
            _ if !tiling.swapped => products,
            (Engine::Warpgroups, _) => products + widening / tiling.resident as f64,
            (_, Some(_)) => reading.max(products + widening),
            (_, None) => reading.max(products),
        }
    }

    /// A tiling with swapped operands, and with one stage of the least depth.
    pub(super) fn swapped(&self, engine: Engine, shape: Shape, device: &Device) -> Tiling {
        let ([rows, columns], warps) = shape;
        Tiling {
            engine,
            rows,
            columns,
            depth: warps[2] * self.packing.map_or(TILE_DEPTH, Packing::span),
            warps,
            stages: 1,
            split: 1,
            resident: 1,
            arithmetic: self.arithmetic,
            transposed: false,
            swapped: true,
            packing: self.packing,
            columns_per_thread: None,
            warp_size: device.warp_size,
        }
    }

    /// How many blocks a multiprocessor can hold at once.
    fn resident_blocks(&self, tiling: &Tiling, device: &Device) -> usize {
        let most = self.max_resident_blocks(tiling, device);
        device.resident_blocks(tiling.shared_bytes(), most).unwrap_or(1)
    }

    /// The limit that registers and the size of the grid set. Room for a second block is useful
    /// even in a small grid, because it lets the next kernel start early.
    fn max_resident_blocks(&self, tiling: &Tiling, device: &Device) -> usize {
        let [rows, columns, _] = tiling.warp_share();
        let copies = if self.arithmetic.has_totals() { 2 } else { 1 };
        let registers =
            (copies * rows * columns / device.warp_size + SPARE_REGISTERS) * tiling.threads();
        (device.registers / registers).clamp(1, self.blocks_per_core(tiling, device).max(2))
    }

    pub(super) fn blocks(&self, tiling: &Tiling) -> usize {
        let ProductExtents { batch, rows, columns, .. } = self.sample;
        batch * rows.div_ceil(tiling.rows) * columns.div_ceil(tiling.columns) * tiling.split
    }

    /// How many blocks the busiest multiprocessor runs in all.
    pub(super) fn blocks_per_core(&self, tiling: &Tiling, device: &Device) -> usize {
        self.blocks(tiling).div_ceil(usable_multiprocessors(device, tiling.split))
    }

    /// The tiling with the most stages that still let `resident` blocks fit in shared memory.
    fn tiling(
        &self,
        engine: Engine,
        shape: Shape,
        split: usize,
        resident: usize,
        device: &Device,
    ) -> Option<Tiling> {
        let (([_, columns], warps), &Self { ref product, arithmetic, transposed, .. }) =
            (shape, self);
        let depth = SWIZZLED_ROW_BYTES * warps[2].div_ceil(2) / arithmetic.dtype().size();
        let divides = |lanes: &usize| {
            (columns / warps[1]).is_multiple_of(4 * lanes)
                && product.column.extent.is_multiple_of(*lanes)
        };
        let has_whole_sums = split * warps[2] == 1 && !transposed;
        let widest = [self.result_lanes, self.result_lanes.min(4)].into_iter().find(divides);
        let mut tiling = Tiling { split, resident, ..self.swapped(engine, shape, device) };
        if self.packing.is_none() {
            let columns_per_thread = widest.filter(|_| has_whole_sums);
            tiling = Tiling { depth, transposed, swapped: false, columns_per_thread, ..tiling };
        }

        let (room, steps) = (device.shared_bytes_per_block(resident), tiling.most_steps(product));
        tiling.stages = (room / tiling.stage_bytes()).min(steps).clamp(1, MAX_STAGES);
        tiling.resident = self.resident_blocks(&tiling, device);
        let can_split = device.has(Features::CLUSTERS)
            && steps > 0
            && product
                .depth
                .extent
                .known()
                .is_some_and(|all| all.div_ceil(tiling.depth).is_multiple_of(split))
            && self.blocks_per_core(&tiling, device) <= 2;
        (resident <= self.max_resident_blocks(&tiling, device)
            && tiling.shared_bytes() <= room
            && tiling.stages >= steps.min(2)
            && (split == 1 || can_split))
            .then_some(tiling)
    }
}
