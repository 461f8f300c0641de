//! Lists the tilings that a product may have on the GPU, from the fastest by a cost model.
//!
//! Large products want large tiles, which read each factor less often. Small ones want enough
//! blocks to occupy every multiprocessor, and so share out the depth too.

use indexmap::IndexSet;

use super::tiling::{Engine, Tiling};
use super::warp::Arithmetic;
use crate::dsl::{Expr, Kind, UnaryOp};
use crate::kir::hopper::{SWIZZLED_ROW_BYTES, TILE_DEPTH};
use crate::kir::{CHUNK_BYTES, WARP};
use crate::schedule::structure::Product;
use crate::target::Arch;

/// Rows and columns of a block, then warps along rows, columns and depth.
type Shape = ([usize; 2], [usize; 3]);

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
const FOR_WARPGROUPS: [Shape; 17] = [
    ([128, 256], [8, 1, 1]),
    ([256, 128], [8, 1, 1]),
    ([128, 192], [8, 1, 1]),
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
/// Eight is the largest cluster that every GPU with clusters has.
pub(super) const SPLITS: [usize; 6] = [1, 2, 3, 4, 6, 8];
const MAX_STAGES: usize = 12;
const REGISTERS: usize = 1 << 16;
/// About how many registers a thread needs beside its sums.
const SPARE_REGISTERS: usize = 64;

/// A cluster stays within one group of multiprocessors, which leaves some over.
pub(super) fn usable_multiprocessors(arch: Arch, cluster: usize) -> usize {
    arch.multiprocessors() * if cluster > 2 { 10 } else { 11 } / 11
}

/// What it costs a cluster's blocks to start together and to add up their results.
pub(super) fn cluster_cycles(cluster: usize) -> f64 {
    if cluster > 1 { 1300.0 + 400.0 * cluster as f64 } else { 0.0 }
}

/// All that the choice of a tiling depends on.
#[derive(Clone, Copy, Hash)]
pub(super) struct Problem<'a> {
    pub product: &'a Product,
    pub arch: Arch,
    pub arithmetic: Arithmetic,
    pub has_weights: bool,
    pub transposed: bool,
    /// Whether the left factor passes through registers.
    pub computes_left: bool,
    /// How many of the results make a vector.
    pub result_lanes: usize,
}

impl Problem<'_> {
    pub fn candidates(&self) -> Vec<Tiling> {
        let has_groups =
            self.arch.has_warpgroup_products() && matches!(self.arithmetic, Arithmetic::Half(_));
        let fills_panels = |([_, columns], warps): &Shape| columns / warps[1] % TILE_DEPTH == 0;
        let groups = (FOR_WARPGROUPS.into_iter())
            .filter(|shape| has_groups && (!self.transposed || fills_panels(shape)))
            .map(|shape| (Engine::Warpgroups, shape));
        let mut all = IndexSet::new();
        for (engine, shape) in groups.chain(FOR_WARPS.map(|shape| (Engine::Warps, shape))) {
            for split in SPLITS {
                all.extend(
                    (1..=4).filter_map(|sharers| self.tiling(engine, shape, split, sharers)),
                );
            }
        }
        let mut all: Vec<_> = all.into_iter().collect();
        let epilogue_work = self.epilogue_work();
        all.sort_by_cached_key(|tiling| self.cycles(tiling, epilogue_work) as u64);
        all
    }

    /// How many blocks a multiprocessor runs at once. Room for two lets the next kernel start.
    pub fn resident(&self, tiling: &Tiling) -> usize {
        let fit =
            |&blocks: &usize| tiling.shared_bytes() <= self.arch.shared_bytes_per_block(blocks);
        (1..=self.most_resident(tiling)).rfind(fit).unwrap_or(1)
    }

    /// As far as registers allow, and as there are blocks for.
    fn most_resident(&self, tiling: &Tiling) -> usize {
        let [rows, columns, _] = tiling.warp_share();
        let copies = if self.arithmetic == Arithmetic::Integer { 2 } else { 1 };
        let registers = (copies * rows * columns / WARP + SPARE_REGISTERS) * tiling.threads();
        (REGISTERS / registers).clamp(1, self.turns(tiling).max(2))
    }

    /// How many blocks the busiest multiprocessor gets.
    fn turns(&self, tiling: &Tiling) -> usize {
        tiling.blocks(self.product).div_ceil(usable_multiprocessors(self.arch, tiling.split))
    }

    /// The tiling with as many stages as let `sharers` blocks share a multiprocessor's memory.
    fn tiling(&self, engine: Engine, shape: Shape, split: usize, sharers: usize) -> Option<Tiling> {
        let (([rows, columns], warps), Self { product, arithmetic, transposed, .. }) =
            (shape, *self);
        let depth = SWIZZLED_ROW_BYTES * warps[2].div_ceil(2) / arithmetic.dtype().size();
        let divides = |lanes: &usize| {
            (columns / warps[1]).is_multiple_of(4 * lanes)
                && product.column.extent.is_multiple_of(*lanes)
        };
        let has_whole_sums = split * warps[2] == 1 && !transposed;
        let run = [self.result_lanes, self.result_lanes.min(4)].into_iter().find(divides);
        let run = run.filter(|_| has_whole_sums);
        let mut tiling = Tiling {
            engine,
            rows,
            columns,
            depth,
            warps,
            stages: 1,
            split,
            arithmetic,
            transposed,
            run,
        };

        let (room, steps) = (self.arch.shared_bytes_per_block(sharers), tiling.steps(product));
        tiling.stages = (room / tiling.stage_bytes()).min(steps).clamp(1, MAX_STAGES);
        let can_split = self.arch.has_clusters()
            && steps > 0
            && product.depth.extent.div_ceil(depth).is_multiple_of(split)
            && self.turns(&tiling) <= 2;
        (sharers <= self.most_resident(&tiling)
            && tiling.shared_bytes() <= room
            && tiling.stages >= steps.min(2)
            && (split == 1 || can_split))
            .then_some(tiling)
    }

    /// An estimate for the busiest multiprocessor: its blocks take turns at working, and those that
    /// are resident together wait together. The constants are fitted to timings on an H200.
    fn cycles(&self, tiling: &Tiling, epilogue_work: usize) -> f64 {
        let (turns, steps) = (self.turns(tiling), tiling.steps(self.product));
        let (ahead, threads) = (tiling.ahead(self.product) as f64, tiling.threads() as f64);
        let results = (tiling.rows * tiling.columns) as f64;
        let line_chunks = (tiling.depth * self.arithmetic.dtype().size() / CHUNK_BYTES) as f64;
        let left_chunks = tiling.rows as f64 * line_chunks;
        // A lone block has its first weights by the time that the last kernel ends.
        let early = if self.has_weights && turns == 1 { ahead / steps.max(1) as f64 } else { 0.0 };
        let chunks = left_chunks * if self.computes_left { 25.0 } else { 1.0 }
            + tiling.columns as f64 * line_chunks * (1.0 - early);

        let rate =
            if tiling.engine == Engine::Warpgroups { 3800.0 } else { self.arithmetic.rate() };
        let step_work = (results * tiling.depth as f64 / rate).max(chunks / 9.4);
        let mut step_wait = 190.0 + 1.8 * chunks / threads;
        if tiling.lag(self.product) == 0 {
            step_wait += 70.0;
        }
        if steps > tiling.stages {
            let gathering = if self.computes_left { 170.0 * left_chunks / threads } else { 0.0 };
            step_wait += (640.0 / ahead - step_work).max(0.0) + gathering;
        }

        let own_results = results / tiling.split as f64;
        let sharing = if tiling.run.is_some() { 0.0 } else { results * tiling.warps[2] as f64 };
        let work = steps as f64 * step_work + 0.23 * own_results + 0.09 * sharing;
        let start = 740.0 + 1.2 * threads;
        let finish = 2.2 * own_results / threads * epilogue_work as f64;
        let wait = start + steps as f64 * step_wait + cluster_cycles(tiling.split) + finish;
        // Multiprocessors that are left free let the neighbouring kernels overlap this one.
        let occupied = tiling.blocks(self.product) as f64 / self.arch.multiprocessors() as f64;
        let waves = turns.div_ceil(self.resident(tiling));
        turns as f64 * work + waves as f64 * wait + 1600.0 * occupied.min(1.0)
    }

    /// About how many instructions each result takes after its sum.
    fn epilogue_work(&self) -> usize {
        let work = |part: &Expr| match part.kind() {
            Kind::Unary(UnaryOp::Erf | UnaryOp::Erfc | UnaryOp::Tanh | UnaryOp::Log, _) => 20,
            Kind::Load(_) if part.free().has(self.product.row.id) => 8,
            Kind::Unary(..) | Kind::Binary(..) | Kind::Select(..) => 1,
            _ => 0,
        };
        3 + self.product.epilogue.parts().into_iter().map(work).sum::<usize>()
    }
}
