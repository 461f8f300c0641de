//! Large products of halves or of 8-bit floats on Hopper: a persistent, warp-specialised kernel.
//!
//! Each multiprocessor has one block, which computes tile after tile. A producer warp keeps a ring of
//! stages full with TMA, and runs ahead into the next tile while two consumer warpgroups multiply and
//! store. The blocks of a cluster take tiles that lie one above the other, and each multicasts a part
//! of the right factor that they share.

mod cost;
mod tiling;

use std::fmt;

pub(super) use cost::PersistentProblem;
use kernym_format::DType;
pub(super) use tiling::PersistentTiling;
use tiling::{CONSUMERS, Sharing};

use super::epilogue::prefetch_operands;
use super::warpgroup::GroupAccumulators;
use crate::dsl::TensorId;
use crate::kir::hopper::{SLAB_ROWS, SWIZZLED_ROW_BYTES, TILE_DEPTH};
use crate::kir::{Builtin, Directives, Val, WARP};
use crate::schedule::cuda::quad;
use crate::schedule::cuda::stage::Source;
use crate::schedule::cuda::tma::{Destination, Ring, SharedMemory, Turns, WARPS_PER_GROUP};
use crate::schedule::cuda::warp::{FRAGMENT, FRAGMENT_COLUMNS, Factor};
use crate::schedule::structure::Product;
use crate::schedule::structure::space::{Assignment, Strip};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::{Emitter, Template, tensors_of};

/// How many vectors of results have their operands in flight, at first and at most. Each vector that
/// is stored frees registers for more.
const IN_FLIGHT: [usize; 2] = [2, 12];
/// The sums that a thread has in the largest tiles.
const MAX_SUMS: usize = 128;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Persistent {
    pub shape: Product,
    pub result: Assignment,
    pub factors: [Source; 2],
    pub tiling: PersistentTiling,
}

/// What the warps of one block share.
struct Block<'a, 'b> {
    product: &'a Persistent,
    kernel: &'b Emitter<'b>,
    ring: Ring<'b>,
    /// How many tiles it computes.
    rounds: Val<'b>,
}

impl<'b> Block<'_, 'b> {
    fn produce(&self) {
        let (Persistent { shape, result, factors, tiling }, builder) =
            (self.product, self.kernel.builder);
        let matrices = tiling.matrices(factors).expect("the tiling was offered");
        let [left, right] = matrices.map(|(matrix, rows)| matrix.copier(self.kernel, rows));
        let (steps, rank) = (tiling.steps(shape), builder.builtin(Builtin::Block) % tiling.cluster);
        let share = tiling.columns / tiling.cluster;
        builder.for_range(builder.index(0), self.rounds, |round| {
            let [batch, down, across] = tiling.locate(shape, round);
            let (scope, part) =
                (self.kernel.scope().with(shape.batch, batch), across * tiling.cluster + rank);
            builder.repeat(steps, 0, |step| {
                self.ring.fill(round * steps + step, |to| {
                    left.copy(&scope, [down, step], 1, to);
                    let to = to.moved((rank * share + tiling.rows) * SWIZZLED_ROW_BYTES);
                    let to = Destination { is_multicast: tiling.cluster > 1, ..to };
                    match tiling.transposed {
                        true => right.copy(
                            &scope,
                            [step, part * (share / TILE_DEPTH)],
                            share / TILE_DEPTH,
                            to,
                        ),
                        false => right.copy(&scope, [part, step], 1, to),
                    }
                });
            });
            let tile = ([tiling.rows, tiling.columns], [down, across]);
            prefetch_operands((self.kernel, &scope), (shape, result), tile, WARP);
        });
    }

    fn consume(&self, warp: Val<'b>, turns: Option<Turns<'b>>) {
        let (Persistent { tiling, .. }, builder) = (self.product, self.kernel.builder);
        let (group, zero) = (warp / WARPS_PER_GROUP, builder.index(0));
        let within = warp % WARPS_PER_GROUP * FRAGMENT;
        let Some(turns) = turns else {
            let row = group * tiling.rows_per_group() + within;
            return builder.for_range(zero, self.rounds, |round| self.compute(round, row, || {}));
        };
        builder.for_range(zero, (self.rounds + (CONSUMERS - 1) - group) / CONSUMERS, |turn| {
            turns.take(group, turn);
            self.compute(turn * CONSUMERS + group, within, || turns.pass(group));
        });
    }

    /// Computes the warp's part of one tile, from `row` on. It calls `started` after its last product.
    fn compute(&self, round: Val<'b>, row: Val<'b>, started: impl FnOnce()) {
        let (Persistent { shape, tiling, .. }, builder) = (self.product, self.kernel.builder);
        let (steps, [left, right]) = (tiling.steps(shape), tiling.stage());
        let share = [tiling.rows_per_group() / WARPS_PER_GROUP, tiling.columns];
        let sums = GroupAccumulators::zero(builder, share, tiling.arithmetic);
        builder.repeat(steps, 0, |step| {
            let position = round * steps + step;
            let stage = self.ring.wait(position);
            let right =
                Factor::new(stage.offset(left.bytes(), DType::U8), right, tiling.transposed);
            sums.start(Factor::new(stage, left, false), right, row, builder.index(0));
            sums.wait(1);
            builder.when(step.gt(0), || self.ring.release(position - 1));
        });
        started();
        let fragments = sums.finish();
        self.ring.release((round + 1) * steps - 1);
        self.store(round, row, &fragments);
    }

    /// Applies the epilogue. `fragments` has the warp's sums by slab, and then by columns.
    fn store(&self, round: Val<'b>, row: Val<'b>, fragments: &[Vec<Val<'b>>]) {
        let (Persistent { shape, result, tiling, .. }, builder) =
            (self.product, self.kernel.builder);
        let (strip, [batch, down, across]) =
            (Strip::new(shape.column, tiling.lanes), tiling.locate(shape, round));
        let (result, [downs, acrosses]) =
            (result.map(|expr| strip.apply(expr)), tiling.tiles(shape));
        let (scope, per_row) =
            (self.kernel.scope().with(shape.batch, batch), tiling.columns / strip.lanes);
        let thread = builder.builtin(Builtin::Thread);
        let position =
            if tiling.is_reordered { thread % 4 } else { quad::position(builder, strip.lanes) };
        let first_row = down * tiling.rows + row + thread % WARP / 4;
        let (halves, all_rows) = (2 * fragments.len(), downs * tiling.cluster * tiling.rows);
        // A quad's four vectors take this many fragments.
        let spanned = 4 * strip.lanes / FRAGMENT_COLUMNS;
        let count = halves * per_row / 4;
        let has_spare_registers = count * strip.lanes < MAX_SUMS && !tiling.arithmetic.has_totals();
        let at_first = IN_FLIGHT[0] * if has_spare_registers { 2 } else { 1 };
        let (mut columns, mut pending) = (Vec::new(), Vec::new());
        for number in 0..count {
            let ahead = (at_first + number / 2).min(IN_FLIGHT[1]);
            for next in pending.len()..count.min(number + ahead) {
                let (step, half) = (next / halves, next % halves);
                // What depends on the column alone, such as a bias, is loaded once for all rows.
                if step == columns.len() {
                    let step = across * per_row + step * 4 + position;
                    columns.push(scope.at_vector(strip, step, acrosses * per_row));
                }
                columns[step].preload(&result.value);
                let row = first_row + (half / 2 * SLAB_ROWS + half % 2 * FRAGMENT / 2);
                let mut scope = columns[step].with_clamped(shape.row, row, all_rows);
                scope.preload(&result.value);
                pending.push(scope);
            }
            let (step, half) = (number / halves, number % halves);
            let own = &fragments[half / 2][step * spanned..][..spanned];
            let pairs: Vec<_> =
                own.iter().map(|it| [0, 1].map(|lane| it.lane(half % 2 * 2 + lane))).collect();
            let sums = match tiling.is_reordered {
                true => builder.pack(pairs.as_flattened()),
                false => quad::regroup(&pairs),
            };
            pending[number].finish(&result, sums);
        }
    }
}

impl Template for Persistent {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of([&self.factors[0].expr, &self.factors[1].expr, &self.result.value])
    }

    fn awaits_inputs_itself(&self) -> bool {
        true
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, Self { shape, tiling, .. }) = (kernel.builder, self);
        let cluster = Some(tiling.cluster).filter(|&size| size > 1);
        builder.directives.set(Directives {
            cluster,
            resident: Some(1),
            no_unroll: true,
            ..Default::default()
        });
        let mut shared = SharedMemory::new(builder, tiling.shared_bytes(), tiling.cluster);
        let (readers, turns) = match tiling.sharing {
            Sharing::Cooperative => (CONSUMERS, None),
            Sharing::PingPong => (1, Some(shared.turns(CONSUMERS))),
        };
        let ring = shared.ring(tiling.stages, tiling.stage_bytes(), readers);
        shared.synchronise();
        kernel.await_inputs();

        let block = Block { product: self, kernel, ring, rounds: tiling.rounds(builder, shape) };
        let consumers = CONSUMERS * WARPS_PER_GROUP;
        builder.role(consumers..consumers + 1, |_| block.produce());
        builder.role(0..consumers, |warp| block.consume(warp, turns));
        if cluster.is_some() {
            shared.synchronise();
        }
        Launch::Cuda {
            blocks: tiling.clusters(shape, &builder.device) * tiling.cluster,
            threads: (consumers + 1) * WARP,
            shared_bytes: tiling.shared_bytes(),
        }
    }
}

impl fmt::Display for Persistent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.shape, self.tiling)
    }
}
