//! Brings tiles into shared memory with the tensor memory accelerator (TMA), through a ring of stages.
//!
//! One warp, the producer, starts the copies. The consumers wait for a stage's barrier to say that it
//! is full, and tell another when they have done with it. No barrier stops the whole block.

use kernym_format::DType;
use kernym_format::manifest::TensorMap;

use super::stage::Source;
use crate::dsl::{Index, TensorId, Var};
use crate::kir::hopper::{Hopper, SWIZZLED_ROW_BYTES, WARPGROUP};
use crate::kir::pipeline::MBARRIER_BYTES;
use crate::kir::{Builder, Builtin, Val, WARP};
use crate::schedule::structure::space::LANE;
use crate::schedule::template::{Emitter, Scope, Tensors};
use crate::size::Size;

/// Room for all of a kernel's barriers.
pub(super) const BARRIER_BYTES: usize = 256;
pub(super) const WARPS_PER_GROUP: usize = WARPGROUP / WARP;

/// Whether TMA can copy `source` as `dtype`, as far as that does not depend on the tile.
pub(super) fn is_stored_as(source: &Source, dtype: DType, tensors: &Tensors) -> bool {
    dtype.size() <= TensorMap::ELEMENT_BYTES
        && source.expr.as_load().is_some_and(|load| tensors.get(load.tensor).dtype == dtype)
}

/// A factor in the form that a tensor map describes: rows at equal distances.
pub(super) struct Matrix {
    tensor: TensorId,
    /// Its rows, columns and pitch. The map takes two bytes for one element.
    shape: [Size; 3],
    /// It and its rows start at multiples of this many elements.
    unit: usize,
    /// Where it starts.
    start: Index,
    /// If the rows are regular only within a tile, each tile is a matrix. This then numbers them.
    tile: Option<Var>,
    /// See [`TensorMap::rows_per_thread`].
    rows_per_thread: Option<usize>,
}

impl Matrix {
    /// `source` for tiles of so many `rows`, if TMA can address it.
    pub fn of(source: &Source, rows: usize) -> Option<Self> {
        let (load, Source { outer, inner, .. }) = (source.expr.as_load()?, source);
        if !load.guards.is_empty() || load.index[0].reads_data() {
            return None;
        }
        // A load of halves has the type that they are computed in.
        let size = source.expr.dtype().size().min(TensorMap::ELEMENT_BYTES);
        let [unit, paired] = [TensorMap::UNIT_BYTES, TensorMap::ELEMENT_BYTES].map(|it| it / size);
        let along = |offset: &Index, row: Var, tile| {
            let (pitch, start) = (offset.stride(row.id)?, offset.without(row.id).without(inner.id));
            let is_regular = offset.stride(inner.id)? == 1
                && pitch != 0
                && pitch.is_at_least(0)
                && pitch.is_multiple_of(unit)
                && start.is_multiple_of(unit)
                && inner.extent.is_multiple_of(paired);
            let shape = [row.extent, inner.extent / paired, pitch / paired];
            let (tensor, rows_per_thread) = (load.tensor, None);
            is_regular.then_some(Self { tensor, shape, unit, start, tile, rows_per_thread })
        };
        along(&load.index[0], *outer, None).or_else(|| {
            let (tile, row) =
                (Var::new(outer.id, outer.extent.div_ceil(rows)), Var::new(LANE, rows));
            let tiled = source.expr.substitute(&[(*outer, Index::from(tile) * rows + row)]);
            let tiled = tiled.as_load().filter(|_| outer.extent.is_multiple_of(rows))?;
            along(&tiled.index[0], row, Some(tile))
        })
    }

    /// The same right factor, copied in such an order that each thread gets the sums of `count`
    /// consecutive rows of it.
    pub fn reordered(self, count: usize) -> Option<Self> {
        let is_whole = self.start == Index::from(0) && self.shape[0].is_multiple_of(4 * count);
        is_whole.then_some(Self { rows_per_thread: Some(count), ..self })
    }

    /// Declares its tensor map, for tiles of so many `rows`.
    pub fn copier(self, kernel: &Emitter, rows: usize) -> Copier {
        let argument = kernel.position(self.tensor);
        let map = kernel.builder.tensor_map(argument, self.shape, rows, self.rows_per_thread);
        Copier { matrix: self, map, rows }
    }
}

pub(super) struct Copier {
    matrix: Matrix,
    map: usize,
    rows: usize,
}

/// Where a copy goes.
#[derive(Clone, Copy)]
pub(super) struct Destination<'b> {
    pub start: Val<'b>,
    pub barrier: Val<'b>,
    /// Whether every block of the cluster gets it.
    pub is_multicast: bool,
}

impl<'b> Destination<'b> {
    pub fn moved(self, bytes: Val<'b>) -> Self {
        Self { start: self.start.offset(bytes, DType::U8), ..self }
    }
}

impl Copier {
    /// Starts to copy so many swizzled `panels` of tile `down`, from panel `across` on. `scope` has the batch.
    pub fn copy<'b>(
        &self,
        scope: &Scope<'b>,
        [down, across]: [Val<'b>; 2],
        panels: usize,
        to: Destination<'b>,
    ) {
        let (Matrix { start, tile, .. }, builder) = (&self.matrix, down.builder);
        let (mut scope, row) = match *tile {
            // A cluster's last tile may lie past the end. Its results are not stored.
            Some(tile) => (scope.with(tile, down.min(tile.extent - 1)), builder.index(0)),
            None => (scope.clone(), down * self.rows),
        };
        let unit = scope.index(start) / self.matrix.unit;
        for panel in 0..panels {
            let column = (across + panel) * TensorMap::BOX_COLUMNS;
            let to = to.moved(builder.index(panel * self.rows * SWIZZLED_ROW_BYTES));
            to.start.copy_tile(self.map, [column, row, unit], to.barrier, to.is_multicast);
        }
    }
}

/// Hands out a kernel's shared memory: barriers from `barriers` on, and stages from the start.
pub(super) struct SharedMemory<'b> {
    builder: &'b Builder,
    stages: usize,
    barriers: usize,
    cluster: usize,
}

impl<'b> SharedMemory<'b> {
    /// `bytes` includes [`BARRIER_BYTES`].
    pub fn new(builder: &'b Builder, bytes: usize, cluster: usize) -> Self {
        Self { builder, stages: 0, barriers: bytes - BARRIER_BYTES, cluster }
    }

    /// Each of its stages is read by so many warpgroups, in every block of the cluster.
    pub fn ring(&mut self, stages: usize, stage_bytes: usize, readers: usize) -> Ring<'b> {
        let start = self.builder.builtin(Builtin::Scratch).offset(self.stages, DType::U8);
        self.stages += stages * stage_bytes;
        let [full, empty] = [1, readers * WARPS_PER_GROUP * self.cluster]
            .map(|arrivals| self.barriers(stages, arrivals));
        Ring { start, full, empty, stages, stage_bytes, cluster: self.cluster }
    }

    pub fn turns(&mut self, groups: usize) -> Turns<'b> {
        Turns { barriers: self.barriers(groups, WARPS_PER_GROUP), groups }
    }

    fn barriers(&mut self, count: usize, arrivals: usize) -> Val<'b> {
        let first = self.builder.builtin(Builtin::Scratch).offset(self.barriers, DType::U8);
        let thread = self.builder.builtin(Builtin::Thread);
        self.builder.when(thread.lt(count), || barrier(first, thread).init_barrier(arrivals));
        self.barriers += count * MBARRIER_BYTES;
        first
    }

    /// Makes the barriers ready for use. A cluster must also do this before any of its blocks exits.
    pub fn synchronise(&self) {
        match self.cluster {
            1 => self.builder.barrier(),
            _ => self.builder.hopper(Hopper::ClusterBarrier),
        }
    }
}

fn barrier<'b>(first: Val<'b>, number: Val<'b>) -> Val<'b> {
    first.offset(number * MBARRIER_BYTES, DType::U8)
}

fn lane(builder: &Builder) -> Val<'_> {
    builder.builtin(Builtin::Thread) % WARP
}

/// Stages that are filled and read in turn. A `position` counts all that have been filled before it.
#[derive(Clone, Copy)]
pub(super) struct Ring<'b> {
    start: Val<'b>,
    full: Val<'b>,
    empty: Val<'b>,
    stages: usize,
    stage_bytes: usize,
    cluster: usize,
}

impl<'b> Ring<'b> {
    /// The producer waits until the stage is free, and one of its threads then starts the copies.
    pub fn fill(self, position: Val<'b>, copy: impl FnOnce(Destination<'b>)) {
        let (stage, builder) = (position % self.stages, position.builder);
        barrier(self.empty, stage).await_phase((position / self.stages + 1) % 2);
        builder.when(lane(builder).eq(0), || {
            let barrier = barrier(self.full, stage);
            barrier.expect_bytes(self.stage_bytes);
            copy(Destination { start: self.stage(position), barrier, is_multicast: false });
        });
    }

    /// A consumer waits until the stage is full, and gets its address.
    pub fn wait(self, position: Val<'b>) -> Val<'b> {
        barrier(self.full, position % self.stages).await_phase(position / self.stages % 2);
        self.stage(position)
    }

    /// Each of a consumer's warps tells every producer of the cluster that it has read the stage.
    pub fn release(self, position: Val<'b>) {
        let (empty, lane) = (barrier(self.empty, position % self.stages), lane(position.builder));
        let arrive = || empty.arrive((self.cluster > 1).then_some(lane));
        position.builder.when(lane.lt(self.cluster), arrive);
    }

    fn stage(self, position: Val<'b>) -> Val<'b> {
        self.start.offset(position % self.stages * self.stage_bytes, DType::U8)
    }
}

/// Gives the tensor cores to the warpgroups one after another, which is called ping-pong scheduling.
/// While one multiplies, the others do their arithmetic.
#[derive(Clone, Copy)]
pub(super) struct Turns<'b> {
    barriers: Val<'b>,
    groups: usize,
}

impl<'b> Turns<'b> {
    /// Waits for the turn of `group` that has this `number`.
    pub fn take(self, group: Val<'b>, number: Val<'b>) {
        let starts = group.eq(0).select(group.like(1), 0);
        barrier(self.barriers, group).await_phase((number + starts) % 2);
    }

    pub fn pass(self, group: Val<'b>) {
        let next = barrier(self.barriers, (group + 1) % self.groups);
        group.builder.when(lane(group.builder).eq(0), || next.arrive(None));
    }
}
