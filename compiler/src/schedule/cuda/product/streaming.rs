//! The tilings for a product of few rows, whose time is that of reading its right factor.
//!
//! There is about one block for each multiprocessor, with a deep ring of stages. It starts as soon as
//! the previous product's block leaves room, and fills that ring while the small kernels between the
//! two run. So the memory is kept busy from one product to the next.
//!
//! Widening quantised weights keeps a block busy, so the multiprocessor that has the most blocks sets
//! the time. Blocks that start early land unevenly, unless there are enough to fill every place. So
//! such a product has two for each multiprocessor.
//!
//! A small product's time is latency, not bandwidth. A head start would only take the room that the
//! kernels before it need to start early themselves, and deep stages would lengthen its code.

use super::cost::ProductProblem;
use super::swapped::{FRAGMENT_ROWS, STEP};
use super::tiling::{Engine, FEW_ROWS, Tiling};
use crate::device::{Device, Features};
use crate::kir::hopper::TILE_DEPTH;
use crate::schedule::cuda::warp::{Arithmetic, FRAGMENT};
use crate::schedule::structure::Product;
use crate::size::Size;

/// Fewer weights than this are a small product. On an H200, 2.5 million ran faster as one.
const MANY_WEIGHTS: usize = 3 << 20;
/// A block's warps and the greatest depth of its stages, in a small product of halves and in any other.
const SMALL_BLOCK: (usize, usize) = (4, 256);
const LARGE_BLOCK: (usize, usize) = (8, usize::MAX);
/// The most fragments of sums that a warp holds.
const MAX_FRAGMENTS: usize = 16;
/// The warps that share a tile's depth add up their sums through shared memory, and nothing is being
/// read meanwhile. So a tile of halves with more sums than this has fewer such layers of warps.
const SMALL_TILE_SUMS: usize = 512;
const LARGE_TILE_LAYERS: usize = 4;
/// The most panels of quantised weights that a warp takes. More were slower on an H200.
const MAX_QUANTISED_PANELS: usize = 2;
const SPLITS: [usize; 4] = [1, 2, 4, 8];
/// How many stages the shared memory is cut into. One is enough if it holds the whole depth.
const STAGES: [usize; 4] = [1, 3, 4, 6];

fn is_small(product: &Product) -> bool {
    (product.column.extent * product.depth.extent).is_at_most(MANY_WEIGHTS - 1)
}

/// A size that is not zero when a product with `tiling` should start early.
pub(super) fn head_start(product: &Product, tiling: &Tiling) -> Size {
    match tiling.swapped && tiling.engine == Engine::Warps && !is_small(product) {
        true => (Size::of(FEW_ROWS + 1) - product.row.extent).max(0).min(1),
        false => Size::ZERO,
    }
}

impl ProductProblem {
    /// Whether the sample has few rows, and its factors suit swapped operands.
    pub(super) fn streams(&self) -> bool {
        let is_half = matches!(self.arithmetic, Arithmetic::Half(_)) && !self.transposed;
        let is_few = match self.packing {
            Some(_) => self.sample.rows <= FEW_ROWS,
            None if is_small(&self.product) => self.sample.rows <= FRAGMENT && is_half,
            None => self.sample.rows <= FEW_ROWS && is_half,
        };
        let has_depth = self.product.depth.extent.known().is_some_and(|depth| depth > 0);
        is_few && has_depth && !self.product.column.extent.is_open()
    }

    /// The shared memory of one block. A block that starts early may take more than half, so that no
    /// multiprocessor gets two. Any other leaves room for a second, and for a small kernel.
    fn room(&self, tiling: &Tiling, device: &Device) -> usize {
        match self.packing.is_none() && self.blocks_per_core(tiling, device) == 1 {
            true => device.shared_bytes * 9 / 14,
            false => device.shared_bytes * 3 / 7,
        }
    }

    fn block_limits(&self) -> (usize, usize) {
        if self.packing.is_none() && is_small(&self.product) { SMALL_BLOCK } else { LARGE_BLOCK }
    }

    pub(super) fn streaming_tilings(&self, device: &Device) -> Vec<Tiling> {
        let rows = match self.sample.rows.next_power_of_two() {
            exact if !self.product.row.extent.is_open() => exact,
            // A kernel has only a few bodies for all its sizes, so these serve a range each.
            ..=2 => 2,
            rows if self.packing.is_some() => rows.max(FRAGMENT_ROWS),
            rows => rows.max(FRAGMENT),
        };
        let panels = self.sample.columns.div_ceil(FRAGMENT);
        let (most, places) = match self.packing {
            Some(_) => (MAX_QUANTISED_PANELS, 2 * device.cores),
            None => (MAX_FRAGMENTS / rows.div_ceil(FRAGMENT_ROWS).max(2), device.cores),
        };
        // A split makes tiles wider, so that they read the left factor less often. But it costs two
        // barriers, and clusters of more than two land unevenly. So it stops at a useful width.
        let can_split = |split: usize| {
            let useful_panels = match self.packing {
                Some(_) if rows < FRAGMENT_ROWS => 1,
                Some(_) => (rows / FRAGMENT_ROWS).max(2),
                None if split == 2 => 4,
                None => 2,
            };
            self.sample.batch * panels * split <= places * useful_panels
                && device.has(Features::CLUSTERS)
        };
        let ((warps, _), mut all) = (self.block_limits(), Vec::new());
        for split in SPLITS.into_iter().filter(|&it| it == 1 || can_split(it)) {
            let even = (self.sample.batch * panels * split).div_ceil(places).clamp(1, panels);
            for across in (0..=warps.ilog2()).map(|power| 1 << power).filter(|&it| it <= even) {
                let columns = even.div_ceil(across).min(most) * across * FRAGMENT;
                let is_large = self.packing.is_none() && rows * columns > SMALL_TILE_SUMS;
                let layers = (warps / across).min(if is_large { LARGE_TILE_LAYERS } else { warps });
                let shape = ([rows, columns], [1, across, layers]);
                let tiling =
                    Tiling { split, resident: 2, ..self.swapped(Engine::Warps, shape, device) };
                all.extend(
                    // Quantised weights must be widened while more of them arrive.
                    (STAGES.into_iter().filter(|&stages| stages > 1 || self.packing.is_none()))
                        .filter_map(|stages| self.with_stages(tiling, stages, device)),
                );
            }
        }
        all
    }

    /// `tiling` with the deepest stages of which `stages` fit.
    fn with_stages(&self, tiling: Tiling, stages: usize, device: &Device) -> Option<Tiling> {
        let unit = (tiling.warps[2] * self.packing.map_or(STEP, |it| it.span())).max(TILE_DEPTH);
        let room = self.room(&tiling, device);
        let share = self.sample.depth.div_ceil(tiling.split);
        let tilings = (1..=share.div_ceil(unit)).map(|units| Tiling {
            depth: units * unit,
            stages,
            ..tiling
        });
        let steps = |it: &Tiling| self.sample.depth.div_ceil(it.depth);
        let deepest = tilings
            .take_while(|it| it.shared_bytes() <= room && it.depth <= self.block_limits().1)
            .filter(|it| steps(it).is_multiple_of(it.split))
            .min_by_key(steps)?;
        let steps = deepest.most_steps(&self.product);
        let stages = (room / deepest.stage_bytes()).min(steps);
        (stages >= steps.min(3)).then_some(Tiling { stages, ..deepest })
    }

    /// The cycles that reading the factors takes once the previous kernel has ended. It is limited by
    /// the memory, by how many bytes are in flight, and by the busiest multiprocessor's link to L2.
    pub(super) fn streaming_cycles(&self, tiling: &Tiling, device: &Device) -> f64 {
        let (costs, blocks) = (device.costs.gpu(), self.blocks(tiling));
        let (steps, per_core) =
            (tiling.most_steps(&self.product), self.blocks_per_core(tiling, device));
        let in_flight = tiling.prefetch_steps(&self.product) * tiling.right_bytes();
        let fits_beside = per_core == 1 && tiling.shared_bytes() <= self.room(tiling, device);
        let early = if self.has_weights && fits_beside { in_flight } else { 0 };
        let at_once = blocks.min(device.cores * tiling.resident) * in_flight;
        let rate =
            (costs.memory_rate * device.cores as f64).min(at_once as f64 / costs.loaded_latency);
        let from_memory = (blocks * (steps * tiling.right_bytes() - early)) as f64 / rate;
        from_memory.max((per_core * steps * tiling.stage_bytes() - early) as f64 / costs.l2_rate)
    }
}
