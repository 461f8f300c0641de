//! How a recurrence is spread over a GPU, and where its weights are kept.

use super::stages::{CHUNK, Stages};
use crate::device::{Device, Features};
use crate::schedule::cuda::cluster::usable_multiprocessors;

const MAX_THREADS: usize = 512;
const MAX_ENTRIES: usize = 8;
/// Each round of a map holds its operands for the next step in registers.
const MAX_ROUNDS: usize = 4;
const MAX_REGISTERS: usize = 255;
/// A multiprocessor's warps and registers are divided among this many schedulers.
const SCHEDULERS: usize = 4;
/// The registers that are left for other things than weights and sums, and more for each round.
const WORKING_REGISTERS: usize = 56;
const ROUND_REGISTERS: usize = 20;

// Estimates for a step, in cycles. They only rank the tilings, and are not fitted.
const ROUND_CYCLES: usize = 300;
const CLUSTER_BARRIER_CYCLES: usize = 600;
const SHARED_BYTES_PER_CYCLE: usize = 128;
const L2_BYTES_PER_CYCLE: usize = 32;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub cluster: usize,
    /// How many entries of the batch a cluster takes together.
    pub entries: usize,
    /// How many units each block has.
    pub units: usize,
    /// How many neighbouring threads share the depth of a unit's sums.
    pub split: usize,
    pub threads: usize,
    /// One for each product.
    pub chunks: Vec<Chunks>,
    /// A block's shared memory holds what its entries keep, and then weights.
    pub shared_bytes: usize,
    cycles: usize,
}

/// How many chunks of each gate's weights a thread has in each kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Chunks {
    pub in_registers: usize,
    pub in_shared: usize,
    /// These are read from global memory at every step.
    pub streamed: usize,
}

impl Chunks {
    pub fn all(self) -> usize {
        self.in_registers + self.in_shared + self.streamed
    }
}

impl Tiling {
    /// The fastest for `batch` entries that keep `entry_bytes` each, if there is any.
    pub fn choose(
        device: &Device,
        stages: &Stages,
        batch: usize,
        entry_bytes: usize,
    ) -> Option<Self> {
        let clusters: &[usize] = if device.has(Features::CLUSTERS) { &[1, 2, 4, 8] } else { &[1] };
        let mut all = Vec::new();
        for &cluster in clusters {
            for split in (0..=device.warp_size.ilog2()).map(|bit| 1 << bit) {
                let tiling =
                    |entries| Self::new(device, stages, [cluster, entries, split], entry_bytes);
                all.extend((1..=batch.clamp(1, MAX_ENTRIES)).filter_map(tiling));
            }
        }
        all.into_iter().min_by_key(|tiling| {
            let at_once = (usable_multiprocessors(device, tiling.cluster) / tiling.cluster).max(1);
            tiling.cycles * batch.max(1).div_ceil(tiling.entries * at_once)
        })
    }

    fn new(
        device: &Device,
        stages: &Stages,
        [cluster, entries, split]: [usize; 3],
        entry_bytes: usize,
    ) -> Option<Self> {
        let units = stages.unit.extent.get().div_ceil(cluster);
        let warps = (units * split).div_ceil(device.warp_size);
        let (threads, turns) = (warps * device.warp_size, warps.div_ceil(SCHEDULERS));
        let rounds: usize = stages
            .maps()
            .map(|map| (entries * map.row.extent.get() * units).div_ceil(threads))
            .sum();
        if threads > MAX_THREADS || rounds > MAX_ROUNDS {
            return None;
        }
        let sums = stages.products().map(|it| it.gate.extent.get() * entries).max()?;
        let registers =
            (device.registers / (turns * SCHEDULERS * device.warp_size)).min(MAX_REGISTERS);
        let mut registers =
            registers.checked_sub(WORKING_REGISTERS + ROUND_REGISTERS * rounds + sums)?;
        let mut shared_bytes = entries * entry_bytes;
        let mut cycles = ROUND_CYCLES * rounds;
        if cluster > 1 {
            cycles += CLUSTER_BARRIER_CYCLES * stages.maps().count();
        }

        let mut chunks = Vec::new();
        for product in stages.products() {
            let (gates, all) =
                (product.gate.extent.get(), product.depth.steps().get().div_ceil(split));
            let (words, bytes) = (gates * CHUNK, gates * CHUNK * size_of::<f32>() * threads);
            // Weights from memory pass through registers too, and two chunks may be in flight.
            let fit = registers / words;
            let in_registers = if all <= fit { all } else { fit.saturating_sub(2) };
            let room = device.shared_bytes_per_block(1).checked_sub(shared_bytes)?;
            let in_shared = (all - in_registers).min(room / bytes);
            let streamed = all - in_registers - in_shared;
            // A lone thread would use half of each sector that it streams. A lone block that streams
            // most of its weights is better off with the packed ones of the general template.
            if streamed > 0 && (split == 1 || (cluster == 1 && 2 * streamed > all)) {
                return None;
            }
            registers -= in_registers * words;
            shared_bytes += in_shared * bytes;
            let shuffles = gates * entries * split.ilog2() as usize;
            // One warp cannot keep its scheduler busy, so it takes as long as two.
            cycles += turns.max(2) * all * entries * (words + 1)
                + warps * shuffles
                + in_shared * bytes / SHARED_BYTES_PER_CYCLE
                + streamed * bytes / L2_BYTES_PER_CYCLE;
            chunks.push(Chunks { in_registers, in_shared, streamed });
        }
        Some(Self { cluster, entries, units, split, threads, chunks, shared_bytes, cycles })
    }
}
