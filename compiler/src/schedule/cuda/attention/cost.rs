//! The tilings that attention may have on the GPU, and the cost model that ranks them.

use indexmap::IndexSet;
use kernym_format::DType;

use super::persistent;
use super::tiling::{AttentionTiling, Engine};
use crate::device::{Device, Features};
use crate::kir::hopper::{SLAB_ROWS, WARPGROUP};
use crate::schedule::cuda::cluster::{self, usable_multiprocessors};
use crate::schedule::cuda::stage::Source;
use crate::schedule::cuda::warp::{Arithmetic, FRAGMENT};
use crate::schedule::structure::{Attention, AttentionExtents};
use crate::schedule::template::Problem;
use crate::size::Size;

/// Warps along the queries and along the keys, and the most keys that one takes at a time.
const FOR_WARPS: [([usize; 2], usize); 12] = [
    ([4, 1], 64),
    ([8, 1], 64),
    ([4, 1], 32),
    ([8, 1], 32),
    ([4, 2], 64),
    ([2, 2], 64),
    ([2, 4], 64),
    ([1, 4], 64),
    ([1, 8], 32),
    ([1, 4], 32),
    ([1, 4], 16),
    ([2, 1], 32),
];
/// Warpgroups in a block, and the keys of a tile. The odd length pads some short sequences less.
const FOR_WARPGROUPS: [(usize, usize); 6] =
    [(2, 128), (2, 64), (3, 64), (1, 128), (1, 112), (1, 64)];
/// The same for a persistent block, which has one more warp for its producer.
const PERSISTENT: [(usize, usize); 5] = [(2, 128), (2, 112), (2, 64), (3, 80), (3, 64)];
/// Stages of queries, and of keys and values. The first that fits is taken.
const PERSISTENT_STAGES: [[usize; 2]; 4] = [[2, 4], [2, 3], [2, 2], [1, 2]];
/// About how many registers a thread of a warpgroup needs beside its scores, weights and outputs.
const SPARE_REGISTERS: usize = 32;
/// And how many more, for a mask that differs between rows.
const MASK_REGISTERS: usize = 8;
const MAX_REGISTERS: usize = 255;
const MAX_RESIDENT_BLOCKS: usize = 4;
/// About how many registers the kernel with `mma.sync` takes.
const REGISTERS_PER_THREAD: usize = 168;
/// A multiprocessor issues instructions from this many warps at once.
const WARP_SCHEDULERS: usize = 4;

#[derive(Clone, Hash)]
pub(super) struct AttentionProblem {
    pub shape: Attention,
    pub sample: AttentionExtents,
    pub arithmetic: Arithmetic,
    /// Whether there is always at least one key.
    pub has_keys: bool,
    /// Whether the queries, the keys and the values are stored in the type that is multiplied.
    pub is_stored: bool,
}

impl Problem for AttentionProblem {
    type Candidate = AttentionTiling;

    fn extents(&self) -> Vec<Size> {
        [self.shape.batch, self.shape.row, self.shape.key].map(|axis| axis.extent).to_vec()
    }

    fn at(&self, value: &dyn Fn(Size) -> usize) -> Self {
        Self { sample: self.shape.extents_at(value), ..self.clone() }
    }

    fn candidates(&self, device: &Device) -> Vec<AttentionTiling> {
        let fits =
            |it: &AttentionTiling| it.shared_bytes(&self.shape) <= device.shared_bytes_per_block(1);
        let all = self
            .for_warps(device)
            .into_iter()
            .chain(self.for_warpgroups(device))
            .chain(self.persistent(device));
        all.filter(fits).collect::<IndexSet<_>>().into_iter().collect()
    }

    /// The whole cycles that the busiest multiprocessor takes.
    fn cost(&self, tiling: &AttentionTiling, device: &Device) -> f64 {
        match tiling.engine {
            Engine::Warps => self.cost_in_warps(tiling, device),
            Engine::Warpgroups { resident } => self.cost_in_warpgroups(tiling, resident, device),
            Engine::Persistent { .. } => self.persistent_cost(tiling, device),
        }
        .floor()
    }
}

impl AttentionProblem {
    fn blocks(&self, tiling: &AttentionTiling) -> usize {
        self.sample.batch * self.sample.rows.div_ceil(tiling.rows()) * tiling.split
    }

    fn for_warps(&self, device: &Device) -> Vec<AttentionTiling> {
        let (&Self { sample, arithmetic, .. }, warp_size) = (self, device.warp_size);
        let tilings = |([row_warps, key_warps], most): ([usize; 2], usize)| {
            let most = if arithmetic.dtype() == DType::F32 { most.min(32) } else { most };
            let share = sample.keys.div_ceil(key_warps).next_multiple_of(FRAGMENT);
            let (engine, keys_per_warp) = (Engine::Warps, share.clamp(FRAGMENT, most));
            cluster::SIZES.map(|split| AttentionTiling {
                engine,
                arithmetic,
                row_warps,
                key_warps,
                keys_per_warp,
                split,
                warp_size,
            })
        };
        let can_split = |tiling: &AttentionTiling| {
            device.has(Features::CLUSTERS)
                && tiling.key_warps > 1
                && tiling.split <= sample.keys.div_ceil(tiling.keys())
                && self.blocks(tiling) <= usable_multiprocessors(device, tiling.split)
        };
        FOR_WARPS
            .into_iter()
            .flat_map(tilings)
            .filter(|it| it.split == 1 || can_split(it))
            .collect()
    }

    /// A tiling of so many warpgroups and keys.
    fn in_groups(
        &self,
        engine: Engine,
        (groups, keys_per_warp): (usize, usize),
        device: &Device,
    ) -> AttentionTiling {
        AttentionTiling {
            engine,
            arithmetic: self.arithmetic,
            row_warps: groups * SLAB_ROWS / FRAGMENT,
            key_warps: 1,
            keys_per_warp,
            split: 1,
            warp_size: device.warp_size,
        }
    }

    fn for_warpgroups(&self, device: &Device) -> Vec<AttentionTiling> {
        let has_wgmma = matches!(self.arithmetic, Arithmetic::Half(dtype)
            if Features::wgmma(dtype).is_some_and(|wgmma| device.has(wgmma)));
        if !has_wgmma || !self.has_keys || self.shape.depth.extent == 0 {
            return Vec::new();
        }
        let tiling = |size| {
            let with = |resident| self.in_groups(Engine::Warpgroups { resident }, size, device);
            let alone = with(1);
            let registers = Some(self.registers(&alone)).filter(|&it| it <= MAX_REGISTERS)?;
            let most = (device.registers / (registers * alone.threads())).min(MAX_RESIDENT_BLOCKS);
            device.resident_blocks(alone.shared_bytes(&self.shape), most).map(with)
        };
        FOR_WARPGROUPS.into_iter().filter_map(tiling).collect()
    }

    /// What a thread of a warpgroup needs.
    fn registers(&self, tiling: &AttentionTiling) -> usize {
        // The scores stay beside their weights, which are halves.
        let scores = tiling.keys() * 3 / 2;
        let spare = SPARE_REGISTERS + MASK_REGISTERS * usize::from(self.shape.is_masked_by_row());
        (scores + AttentionTiling::multiplied(&self.shape)[1]) * SLAB_ROWS / WARPGROUP + spare
    }

    fn persistent(&self, device: &Device) -> Vec<AttentionTiling> {
        let shape = &self.shape;
        if !(device.has(Features::TMA) && self.is_stored && self.has_keys)
            || shape.depth.extent == 0
        {
            return Vec::new();
        }
        let tiling = |size @ (groups, keys): (usize, usize)| {
            persistent::matrices(shape, keys)?;
            let with = |stages| self.in_groups(Engine::Persistent { stages }, size, device);
            // Registers are given out by warpgroup, so the producer's warp counts as a whole one.
            let most = device.registers / ((groups + 1) * WARPGROUP);
            PERSISTENT_STAGES.into_iter().map(with).find(|it| {
                it.shared_bytes(shape) <= device.shared_bytes_per_block(1)
                    && self.registers(it) <= most
            })
        };
        PERSISTENT.into_iter().filter_map(tiling).collect()
    }

    fn persistent_cost(&self, tiling: &AttentionTiling, device: &Device) -> f64 {
        let (shape, costs) = (&self.shape, device.costs.gpu());
        let per_score = costs.attention_turn_element * self.multiplied_elements()
            + costs.attention_turn_load * shape.visible_score().loads().count() as f64;
        let per_key = costs.attention_turn_key + tiling.rows() as f64 * per_score;
        let step = costs.attention_turn + tiling.keys() as f64 * per_key;
        // Tiles of unequal lengths are dealt so that the blocks end together, if each gets two or more.
        let rounds = self.blocks(tiling) as f64 / device.cores as f64;
        let rounds = if shape.is_masked_by_row() && rounds > 2.0 { rounds } else { rounds.ceil() };
        costs.attention_persistent_start
            + rounds * (costs.attention_round + self.average_steps(tiling) * step)
    }

    /// The multiply-adds that `wgmma` does for each score.
    fn multiplied_elements(&self) -> f64 {
        AttentionTiling::multiplied(&self.shape).iter().sum::<usize>() as f64
    }

    /// The tiles of keys that an average block takes. A mask that depends on the row is taken to be
    /// causal, with the last query at the last key.
    fn average_steps(&self, tiling: &AttentionTiling) -> f64 {
        let AttentionExtents { rows, keys, .. } = self.sample;
        let steps = keys.div_ceil(tiling.keys()).div_ceil(tiling.split) as f64;
        if !self.shape.is_masked_by_row() {
            return steps;
        }
        let hidden = rows.min(keys).saturating_sub(tiling.rows()) / 2;
        (steps * (1.0 - hidden as f64 / keys.max(1) as f64)).max(1.0)
    }

    fn cost_in_warps(&self, tiling: &AttentionTiling, device: &Device) -> f64 {
        let (shape, costs) = (&self.shape, device.costs.gpu());
        let blocks = self.blocks(tiling).div_ceil(device.cores) as f64;
        let ([_, keys, values], tiles) = (tiling.tiles(shape), self.average_steps(tiling));
        let elements = (keys.width + values.width) as f64;
        let per_key =
            costs.attention_key + elements * costs.attention_element / self.arithmetic.rate(costs);
        let merge = match tiling.key_warps {
            1 => 0.0,
            warps => costs.attention_merge_warp * warps as f64 + costs.attention_merge,
        };
        let one_warp =
            tiles * (costs.attention_tile + tiling.keys_per_warp as f64 * per_key) + merge;
        let fetch = tiles * (keys.bytes() + values.bytes()) as f64 / costs.attention_fetch_rate;
        let warps_per_scheduler =
            (tiling.row_warps * tiling.key_warps).div_ceil(WARP_SCHEDULERS) as f64;
        let most = device.registers / (REGISTERS_PER_THREAD * tiling.threads());
        let resident = device.resident_blocks(tiling.shared_bytes(shape), most).unwrap_or(1);
        let waves = (blocks / resident as f64).ceil();
        let issue = costs.attention_issue_share * warps_per_scheduler * one_warp;
        let ends = warps_per_scheduler * costs.attention_warp_start
            + cluster::cycles(device, tiling.split);
        // Only a small block can start beside the product before it, and fetch its keys early.
        let is_late = tiling.split > 1 && tiling.shared_bytes(shape) > device.shared_bytes / 3;
        let late = if is_late { costs.memory_latency } else { 0.0 };
        waves * one_warp + blocks * (fetch + issue) + ends + late
    }

    /// Tensor cores, the softmax and copies each limit the throughput. Latency is hidden only by the
    /// other resident blocks.
    fn cost_in_warpgroups(
        &self,
        tiling: &AttentionTiling,
        resident: usize,
        device: &Device,
    ) -> f64 {
        let (shape, costs) = (&self.shape, device.costs.gpu());
        let ([queries, keys, values], tiles) = (tiling.tiles(shape), self.average_steps(tiling));
        let blocks = self.blocks(tiling).div_ceil(device.cores);
        let scores = (queries.rows * keys.rows) as f64;
        let products = scores * self.multiplied_elements() / costs.attention_wgmma_rate;
        let loads = shape.visible_score().loads().count() as f64;
        let softmax = scores * (costs.attention_score + costs.attention_score_load * loads);
        let is_copied = [(&shape.keys, shape.depth), (&shape.values, shape.column)]
            .into_iter()
            .all(|(expr, inner)| Source::new(expr, shape.key, inner).is_contiguous());
        let fetch = (keys.bytes() + values.bytes()) as f64
            * if is_copied { 1.0 } else { costs.computed_chunk }
            / costs.attention_copy_rate;
        let together = resident.min(blocks) as f64;
        let work = products.max(softmax)
            + products.min(softmax) * costs.attention_exposed_share / together
            + fetch;
        let tile_latency =
            costs.attention_group_tile + costs.attention_group_key * keys.rows as f64;
        let latency = costs.attention_group_start + tiles * tile_latency;
        let ends = (queries.rows * values.width) as f64 * costs.attention_result;
        // Once there is more than one wave, blocks start as others end, which evens out the load.
        let share = if blocks > resident {
            self.blocks(tiling) as f64 / device.cores as f64
        } else {
            blocks as f64
        };
        share * (tiles * work + ends) + (blocks as f64 / resident as f64).max(1.0) * latency
    }
}
