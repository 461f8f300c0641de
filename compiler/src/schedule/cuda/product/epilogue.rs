//! Finishes and stores a block's tile of sums, a vector of columns at a time.
//!
//! If each sum is whole in one thread, that happens straight from its registers. Otherwise the
//! sums go through shared memory, where the warps and the blocks that shared the depth add up.

use kernym_format::DType;

use super::swapped::FRAGMENT_ROWS;
use super::tiling::{Position, Tiling};
use crate::dsl::VarSet;
use crate::kir::hopper::Hopper;
use crate::kir::{Builtin, Val};
use crate::schedule::cuda::stage::{Source, TileShape};
use crate::schedule::cuda::warp::{FRAGMENT, FRAGMENT_COLUMNS};
use crate::schedule::structure::Product;
use crate::schedule::structure::space::{Assignment, Strip};
use crate::schedule::template::{Emitter, Scope};

/// How many sums a thread takes from shared memory at a time.
const SHARED_LANES: usize = 4;
/// At most this many vectors have their operands in flight together.
const IN_FLIGHT: usize = 4;
/// About how many registers the operands and the addresses of one take.
const REGISTERS_PER_VECTOR: usize = 24;

pub(super) struct Epilogue<'a, 'b> {
    product: &'a Product,
    tiling: &'a Tiling,
    at: Position<'b>,
    scope: &'a Scope<'b>,
    strip: Strip,
    result: Assignment,
    /// If a thread has few vectors, their scopes are set up before the main loop, which then hides
    /// the latency of their loads.
    early: Vec<Vector<'b>>,
}

/// A vector of results, and its row and first column within the tile.
struct Vector<'b> {
    scope: Scope<'b>,
    row: Val<'b>,
    column: Val<'b>,
}

/// Has L2 fetch what the `result` of a tile of this `size` reads for each of its elements, such as a
/// residual. An epilogue has too few registers to wait for all of that at once.
pub(super) fn prefetch_operands<'b>(
    (kernel, scope): (&Emitter<'b>, &Scope<'b>),
    (product, result): (&Product, &Assignment),
    (size, position): ([usize; 2], [Val<'b>; 2]),
    threads: usize,
) {
    let axes = VarSet::of(&[product.batch, product.row, product.column]);
    let is_by_row =
        |free: VarSet| free.has(product.row.id) && free.without(axes) == VarSet::default();
    for part in result.value.parts().into_iter().filter(|it| is_by_row(it.free())) {
        if let Some(load) = part.as_load() {
            let tile = TileShape::new(size[0], size[1], kernel.dtype(load.tensor));
            let source = Source::new(part, product.row, product.column);
            source.prefetch(kernel, scope, tile, position, threads);
        }
    }
}

impl<'a, 'b> Epilogue<'a, 'b> {
    pub fn new(
        product: &'a Product,
        result: &Assignment,
        tiling: &'a Tiling,
        at: Position<'b>,
        scope: &'a Scope<'b>,
    ) -> Self {
        let strip = Strip::new(product.column, tiling.columns_per_thread.unwrap_or(SHARED_LANES));
        let result = result.map(|expr| strip.apply(expr));
        let mut epilogue = Self { product, tiling, at, scope, strip, result, early: Vec::new() };
        if epilogue.rounds() <= IN_FLIGHT {
            let vector = |round| epilogue.vector(at.row.builder.index(round));
            epilogue.early = (0..epilogue.rounds()).map(vector).collect();
        }
        epilogue
    }

    pub fn preload_weights(&mut self) {
        self.early.iter_mut().for_each(|vector| vector.scope.preload_weights(&self.result.value));
    }

    pub fn preload(&mut self) {
        self.early.iter_mut().for_each(|vector| vector.scope.preload(&self.result.value));
    }

    /// `fragments` has the warp's sums by fragment row, then fragment column. If the operands were
    /// swapped, they are those of the transposed product.
    pub fn finish(self, fragments: &[Vec<Val<'b>>]) {
        match self.tiling.columns_per_thread {
            Some(width) => self.finish_from_registers(fragments, width),
            None => {
                let builder = self.at.row.builder;
                builder.barrier();
                match self.tiling.swapped {
                    true => self.write_transposed(fragments),
                    false => self.write_to_shared(fragments),
                }
                match self.tiling.split {
                    1 => builder.barrier(),
                    _ => builder.hopper(Hopper::ClusterBarrier),
                }
                self.finish_from_shared();
            }
        }
    }

    /// How many of the tile's vectors a block finishes.
    fn share_of_vectors(&self) -> usize {
        (self.tiling.rows * self.tiling.columns / self.strip.lanes).div_ceil(self.tiling.split)
    }

    fn rounds(&self) -> usize {
        self.share_of_vectors().div_ceil(self.tiling.threads())
    }

    fn vector(&self, round: Val<'b>) -> Vector<'b> {
        let (Self { product, tiling, at, strip, .. }, builder) = (self, round.builder);
        let (thread, threads) = (builder.builtin(Builtin::Thread), tiling.threads());
        let (per_row, share) = (tiling.columns / strip.lanes, self.share_of_vectors());
        let mut exists = builder.boolean(true);
        let (row, step) = if tiling.columns_per_thread.is_some() {
            let halves = 2 * tiling.warp_share()[0] / FRAGMENT;
            let below = round % halves / 2 * tiling.fragment_stride() + round % 2 * 8;
            let step = at.column / strip.lanes + thread % 4 + round / halves * 4;
            (at.row + thread % tiling.warp_size / 4 + below, step)
        } else if tiling.split == 1
            && threads.is_multiple_of(per_row)
            && share.is_multiple_of(threads)
        {
            (thread / per_row + round * (threads / per_row), thread % per_row)
        } else {
            let own = thread + round * threads;
            let (number, last) = (at.part * share + own, tiling.rows * per_row - 1);
            exists = own.lt(share) & number.lt(last + 1);
            (number.min(last) / per_row, number.min(last) % per_row)
        };
        let [downs, acrosses] = tiling.tiles(product);
        let scope = (self.scope.only_if(exists))
            .with_clamped(product.row, at.down * tiling.rows + row, downs * tiling.rows)
            .at_vector(*strip, at.across * per_row + step, acrosses * per_row);
        Vector { scope, row, column: step * strip.lanes }
    }

    fn preloaded_vector(&self, round: Val<'b>) -> Vector<'b> {
        let mut vector = self.vector(round);
        vector.scope.preload(&self.result.value);
        vector
    }

    fn finish_from_registers(mut self, fragments: &[Vec<Val<'b>>], width: usize) {
        let (builder, halves) = (self.at.row.builder, 2 * fragments.len());
        let mut pending = std::mem::take(&mut self.early);
        // Each vector that is stored frees registers for more operands.
        let spare = builder.device.registers / self.tiling.threads() - self.rounds() * width;
        let in_flight =
            |round: usize| (spare / REGISTERS_PER_VECTOR + round / 2).clamp(1, IN_FLIGHT);
        for round in 0..self.rounds() {
            for next in pending.len()..self.rounds().min(round + in_flight(round)) {
                pending.push(self.preloaded_vector(builder.index(next)));
            }
            let own = &fragments[round % halves / 2][round / halves * width / 2..];
            let lanes: Vec<_> =
                (0..width).map(|n| own[n / 2].lane(round % 2 * 2 + n % 2)).collect();
            pending[round].scope.finish(&self.result, builder.pack(&lanes));
        }
    }

    /// Where the sum in `row` and `column` of the warps in `layer` is.
    fn shared_sum(&self, layer: Val<'b>, row: Val<'b>, column: Val<'b>) -> Val<'b> {
        let offset = (layer * self.tiling.rows + row) * self.tiling.sums_pitch() + column;
        row.builder.builtin(Builtin::Scratch).offset(offset, DType::F32)
    }

    fn write_to_shared(&self, fragments: &[Vec<Val<'b>>]) {
        let (Self { tiling, at, .. }, builder) = (self, self.at.row.builder);
        let lane = builder.builtin(Builtin::Thread) % tiling.warp_size;
        let start = self.shared_sum(at.layer, at.row + lane / 4, at.column + lane % 4 * 2);
        for (i, line) in fragments.iter().enumerate() {
            for (j, fragment) in line.iter().enumerate() {
                for (half, lanes) in [(0, 0..2), (8, 2..4)] {
                    let row = i * tiling.fragment_stride() + half;
                    let offset = row * tiling.sums_pitch() + j * FRAGMENT_COLUMNS;
                    start.offset(offset, DType::F32).write(fragment.shuffle(lanes));
                }
            }
        }
    }

    fn write_transposed(&self, fragments: &[Vec<Val<'b>>]) {
        let (Self { tiling, at, .. }, builder) = (self, self.at.row.builder);
        let lane = builder.builtin(Builtin::Thread) % tiling.warp_size;
        for next in 0..tiling.rows.min(2) {
            let row = lane % 4 * 2 + next;
            let exists = if tiling.rows < FRAGMENT_ROWS {
                row.lt(tiling.rows)
            } else {
                builder.boolean(true)
            };
            let start = self.shared_sum(at.layer, at.row + row, at.column + lane / 4);
            builder.when(exists, || {
                for (i, panel) in fragments.iter().enumerate() {
                    for (j, fragment) in panel.iter().enumerate() {
                        for half in 0..2 {
                            let offset =
                                j * FRAGMENT_ROWS * tiling.sums_pitch() + i * FRAGMENT + half * 8;
                            start.offset(offset, DType::F32).write(fragment.lane(2 * half + next));
                        }
                    }
                }
            });
        }
    }

    fn finish_from_shared(mut self) {
        let (early, builder, tiling) =
            (std::mem::take(&mut self.early), self.at.row.builder, self.tiling);
        let total = |vector: &Vector<'b>| {
            let parts = (0..tiling.split * tiling.warps[2]).map(|part| {
                let layer = builder.index(part % tiling.warps[2]);
                let place = self.shared_sum(layer, vector.row, vector.column);
                let dtype = tiling.arithmetic.sum_type();
                match tiling.split {
                    1 => place.read(dtype, SHARED_LANES),
                    _ => place.read_cluster(dtype, part / tiling.warps[2]),
                }
            });
            parts.collect::<Vec<_>>().into_iter().reduce(|a, b| a + b).expect("there is a part")
        };
        let finish = |mut vectors: Vec<Vector<'b>>| {
            let totals: Vec<_> = vectors.iter().map(total).collect();
            let vectors = vectors.iter_mut().zip(totals);
            vectors.for_each(|(vector, total)| vector.scope.finish(&self.result, total));
        };
        if early.is_empty() {
            let window =
                (1..=IN_FLIGHT).rfind(|&size| self.rounds().is_multiple_of(size)).unwrap_or(1);
            builder.repeat(self.rounds() / window, 0, |batch| {
                finish((0..window).map(|n| self.preloaded_vector(batch * window + n)).collect());
            });
        }
        finish(early);
        if tiling.split > 1 {
            builder.hopper(Hopper::ClusterBarrier);
        }
    }
}
