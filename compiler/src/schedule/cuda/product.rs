//! Products and convolutions on the GPU.
//!
//! A block takes a tile of the result. Tiles of both factors pass through a ring of stages in
//! shared memory, copied several steps ahead of the warps that multiply them. The sums then go
//! through shared memory too, which adds up the warps that shared the depth and lets the epilogue
//! read and write whole rows.

use std::fmt;

use kernym_runtime::DType;
use kernym_runtime::manifest::Launch;

use super::launch;
use super::stage::Source;
use super::tiling::Tiling;
use super::warp::{Factor, Sums};
use crate::dsl::{Expr, Guard, Index, TensorId, TensorType, Var};
use crate::error::Result;
use crate::kir::{Builtin, CHUNK_BYTES, Val, WARP};
use crate::schedule::emit::{Emitter, Scope};
use crate::schedule::space::{Assignment, Strip};
use crate::schedule::structure;
use crate::schedule::task::Tensors;
use crate::schedule::template::{Emit, tensors_of};
use crate::target::Arch;

/// How many results a thread's epilogue takes at a time.
const EPILOGUE_LANES: usize = 4;
/// An epilogue of at most this many rounds loads its operands before the product starts.
const EARLY_ROUNDS: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(in crate::schedule) struct Product {
    shape: structure::Product,
    result: Assignment,
    left: Source,
    right: Source,
    tiling: Tiling,
}

impl Product {
    pub fn new(
        result: Assignment,
        shape: structure::Product,
        arch: Arch,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let dtype = tensors.operand_type(&[&shape.left, &shape.right]);
        let left = Source::new(&shape.left, shape.row, shape.depth);
        let right = match Source::new(&shape.right, shape.column, shape.depth) {
            _ if tensors.is_constant(&shape.right) => pack_weights(&shape, dtype, tensors)?,
            by_depth if by_depth.streams() => by_depth,
            _ => Source::new(&shape.right, shape.depth, shape.column),
        };
        Ok(Self { tiling: Tiling::choose(&shape, dtype, arch), shape, result, left, right })
    }

    fn is_transposed(&self) -> bool {
        self.right.inner == self.shape.column
    }

    /// Floats between rows of the sums in shared memory; the extra ones spread them over the banks.
    fn sums_pitch(&self) -> usize {
        self.tiling.columns + 8
    }

    fn main_loop<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        [down, across]: [Val<'b>; 2],
        warp: [Val<'b>; 3],
    ) -> Sums<'b> {
        let (builder, tiling, transposed) = (kernel.builder, &self.tiling, self.is_transposed());
        let (steps, ahead) = (tiling.steps(&self.shape), tiling.stages - 1);
        let factors = |step: Val<'b>| {
            let start = builder
                .builtin(Builtin::Scratch)
                .offset(step % tiling.stages * tiling.stage_bytes(), DType::U8);
            let right = start.offset(tiling.left().bytes(), DType::U8);
            (
                Factor { start, tile: tiling.left(), transposed: false },
                Factor { start: right, tile: tiling.right(transposed), transposed },
            )
        };
        let fetch = |step: Val<'b>| {
            builder.when(step.lt(steps), || {
                let (left, right) = factors(step);
                let position = if transposed { [step, across] } else { [across, step] };
                self.right.stage(
                    kernel,
                    scope,
                    right.tile,
                    position,
                    right.start,
                    tiling.threads(),
                );
                self.left.stage(
                    kernel,
                    scope,
                    left.tile,
                    [down, step],
                    left.start,
                    tiling.threads(),
                );
            });
            builder.commit_copies();
        };

        let [rows, columns, depth] = [
            tiling.rows / tiling.warps[0],
            tiling.columns / tiling.warps[1],
            tiling.depth / tiling.warps[2],
        ];
        let sums = Sums::zero(builder, rows, columns);
        builder.repeat(ahead, 0, fetch);
        builder.repeat(steps, 0, |step| {
            builder.wait_copies(ahead - 1);
            // Past this, the step's tiles are there for all, and the last step's stage is free.
            builder.barrier();
            if steps > ahead {
                fetch(step + ahead);
            } else {
                builder.commit_copies();
            }
            let (left, right) = factors(step);
            sums.add_product(
                left.moved(warp[0] * rows, warp[2] * depth),
                right.moved(warp[1] * columns, warp[2] * depth),
                depth,
            );
        });
        sums
    }

    fn share_sums<'b>(&self, sums: &Sums<'b>, warp: [Val<'b>; 3], shared: Val<'b>) {
        let (tiling, (group, pair)) = (&self.tiling, sums.place());
        let row = warp[2] * tiling.rows + warp[0] * (tiling.rows / tiling.warps[0]) + group;
        let column = warp[1] * (tiling.columns / tiling.warps[1]) + pair * 2;
        let start = shared.offset(row * self.sums_pitch() + column, DType::F32);
        shared.builder.barrier();
        for (row, column, fragment) in sums.each() {
            for (half, lanes) in [(0, 0..2), (8, 2..4)] {
                start
                    .offset((row + half) * self.sums_pitch() + column, DType::F32)
                    .write(fragment.get().pick(lanes));
            }
        }
        shared.builder.barrier();
    }
}

/// Lays constant weights out as `[batch][column][depth]`, with the depth padded to whole chunks.
fn pack_weights(shape: &structure::Product, dtype: DType, tensors: &mut Tensors) -> Result<Source> {
    let structure::Product { batch, column, depth, .. } = *shape;
    let padded = Var::new(depth.id, depth.extent.next_multiple_of(CHUNK_BYTES / dtype.size()));
    let ty = TensorType::new(dtype, &[batch.extent, column.extent, padded.extent]);
    let offset = Index::flatten(&[batch, column, padded].map(Index::from), &ty.shape);
    let weights = tensors.add_weight(ty, |i| {
        let element = shape.right.substitute(&[
            (batch, i[0].clone()),
            (column, i[1].clone()),
            (depth, &i[2] % depth.extent as i64),
        ]);
        element.guarded(vec![Guard { index: i[2].clone(), bound: depth.extent }])
    })?;
    Ok(Source::new(&Expr::load(weights, dtype, vec![offset], Vec::new()), column, padded))
}

impl Emit for Product {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of([&self.left.expr, &self.right.expr, &self.result.value])
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, tiling, shape) = (kernel.builder, &self.tiling, &self.shape);
        let [block, thread, shared] =
            [Builtin::Block, Builtin::Thread, Builtin::Scratch].map(|name| builder.builtin(name));
        let [downs, acrosses] =
            [shape.row.extent.div_ceil(tiling.rows), shape.column.extent.div_ceil(tiling.columns)];
        let (down, across) = (block / acrosses % downs, block % acrosses);
        let [by_row, by_column, by_depth] = tiling.warps;
        let warp = [
            thread / WARP % by_row,
            thread / (WARP * by_row) % by_column,
            thread / (WARP * by_row * by_column) % by_depth,
        ];
        let scope = kernel.scope().with(shape.batch, block / (downs * acrosses));

        let strip = Strip::new(shape.column, EPILOGUE_LANES);
        let result = self.result.map(|expr| strip.apply(expr));
        let per_row = tiling.columns / EPILOGUE_LANES;
        let rows_at_once = tiling.threads() / per_row;
        let rounds = tiling.rows.div_ceil(rows_at_once);
        let enter = |round| {
            let row = thread / per_row + round * rows_at_once;
            // Threads beyond the tile's last row get a row that does not exist.
            let limit = shape.row.extent.next_multiple_of(tiling.rows);
            let (global, limit) = match rows_at_once > tiling.rows {
                true => (row.lt(tiling.rows).select(down * tiling.rows + row, limit), limit + 1),
                false => (down * tiling.rows + row, limit),
            };
            let scope = scope.with_clamped(shape.row, global, limit);
            (
                row % tiling.rows,
                scope.at_vector(strip, across * per_row + thread % per_row, acrosses * per_row),
            )
        };
        let finish = |(row, mut scope): (Val<'b>, Scope<'b>)| {
            let start = shared
                .offset(row * self.sums_pitch() + thread % per_row * EPILOGUE_LANES, DType::F32);
            let part = |warp| {
                start
                    .offset(warp * tiling.rows * self.sums_pitch(), DType::F32)
                    .read(DType::F32, EPILOGUE_LANES)
            };
            scope.finish(&result, (1..by_depth).map(part).fold(part(0), |sum, part| sum + part));
        };

        let mut early: Vec<_> = (0..rounds)
            .filter(|_| rounds <= EARLY_ROUNDS)
            .map(|round| enter(builder.index(round)))
            .collect();
        early.iter_mut().for_each(|(_, scope)| scope.preload(&result.value));
        let sums = self.main_loop(kernel, &scope, [down, across], warp);
        self.share_sums(&sums, warp, shared);
        if early.is_empty() {
            // A few rounds at a time have their loads in flight together.
            builder.repeat(rounds / EARLY_ROUNDS, 0, |batch| {
                let mut entered: Vec<_> =
                    (0..EARLY_ROUNDS).map(|round| enter(batch * EARLY_ROUNDS + round)).collect();
                entered.iter_mut().for_each(|(_, scope)| scope.preload(&result.value));
                entered.into_iter().for_each(finish);
            });
        }
        early.into_iter().for_each(finish);

        let sums_bytes = by_depth * tiling.rows * self.sums_pitch() * size_of::<f32>();
        launch(
            tiling.blocks(shape),
            tiling.threads(),
            sums_bytes.max(tiling.stages * tiling.stage_bytes()),
        )
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tiling { rows, columns, depth, warps, stages, dtype } = self.tiling;
        write!(
            f,
            "{}, {dtype} tiles of {rows} x {columns} x {depth}, warps {warps:?}, {stages} stages",
            self.shape
        )
    }
}
