//! Brings tiles of a factor into shared memory.
//!
//! A chunk is 16 bytes. One that is already in memory in the right type and order is copied with
//! `cp.async`, with zeros for padding. Any other is computed in registers, which is how prologues,
//! casts and odd strides are handled.

use kernym_format::DType;

use crate::dsl::{Expr, Load, TensorId, Var};
use crate::kir::hopper::SWIZZLED_ROW_BYTES;
use crate::kir::{Builtin, CHUNK_BYTES, Val};
use crate::schedule::structure::space::{LANE, Strip};
use crate::schedule::template::{Emitter, Scope, tensors_of};
use crate::size::Size;

const CHUNKS_PER_PANEL: usize = SWIZZLED_ROW_BYTES / CHUNK_BYTES;
/// A thread computes at most this many chunks of a tile without a loop.
const UNROLLED_CHUNKS: usize = 8;
/// L2 reads this many chunks from memory at a time.
const PREFETCHED_CHUNKS: usize = 4;

/// A matrix whose rows are staged with their `inner` axis contiguous.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Source {
    pub expr: Expr,
    pub outer: Var,
    pub inner: Var,
    /// How far tiles may go along the outer axis. Rows past the end of the matrix are zeros.
    padded_extent: Size,
    /// If `expr` is a load with guards, what stands where they fail instead of zero.
    padding: Option<Expr>,
    /// Whether only one block reads each element. It then need not push anything else out of L2.
    is_read_once: bool,
}

/// The shape of a tile in shared memory.
///
/// To avoid bank conflicts, the same chunk of eight consecutive rows must lie in different banks.
/// Rows of halves or bytes that are a multiple of 128 bytes are swizzled, as `wgmma` needs them. Other rows
/// are padded to an odd number of chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TileShape {
    pub rows: usize,
    pub width: usize,
    pub dtype: DType,
    /// As a right factor, its rows are shuffled so that each thread gets the sums of this many
    /// consecutive columns.
    pub columns_per_thread: usize,
}

impl TileShape {
    /// With no shuffling, tensor cores give each thread two consecutive columns.
    pub fn new(rows: usize, width: usize, dtype: DType) -> Self {
        Self { rows, width, dtype, columns_per_thread: 2 }
    }

    pub fn chunk(self) -> usize {
        CHUNK_BYTES / self.dtype.size()
    }

    pub fn chunks_per_row(self) -> usize {
        self.width / self.chunk()
    }

    pub fn is_swizzled(self) -> bool {
        self.dtype != DType::F32 && self.chunks_per_row().is_multiple_of(CHUNKS_PER_PANEL)
    }

    /// The elements from one row to the next.
    pub fn pitch(self) -> usize {
        self.chunk() * if self.is_swizzled() { CHUNKS_PER_PANEL } else { self.chunks_per_row() | 1 }
    }

    pub fn bytes(self) -> usize {
        self.rows * self.pitch().max(self.width) * self.dtype.size()
    }

    /// Where a chunk is, in the tile at `start`.
    pub fn place<'b>(self, start: Val<'b>, row: Val<'b>, chunk: Val<'b>) -> Val<'b> {
        let chunk = match self.is_swizzled() {
            true => {
                chunk / CHUNKS_PER_PANEL * (self.rows * CHUNKS_PER_PANEL)
                    + ((chunk % CHUNKS_PER_PANEL) ^ (row % CHUNKS_PER_PANEL))
            }
            false => chunk,
        };
        start.offset(row * self.pitch() + chunk * self.chunk(), self.dtype)
    }

    /// The row of the matrix that is stored in the tile's `row`. This only permutes bits, so it can
    /// be applied to the high and the low bits separately.
    fn source_row(self, row: Val) -> Val {
        if self.columns_per_thread == 2 {
            return row;
        }
        let (group, fragment, pair) = (
            row / (4 * self.columns_per_thread),
            row / 8 % (self.columns_per_thread / 2),
            row / 2 % 4,
        );
        (group * 4 + pair) * self.columns_per_thread + fragment * 2 + row % 2
    }
}

impl Source {
    pub fn new(expr: &Expr, outer: Var, inner: Var) -> Self {
        Self {
            expr: expr.clone(),
            outer,
            inner,
            padded_extent: outer.extent,
            padding: None,
            is_read_once: false,
        }
    }

    /// `padding` must not depend on the inner axis.
    pub fn padded_with(self, padding: Expr) -> Self {
        Self { padding: Some(padding), ..self }
    }

    pub fn reads(&self) -> Vec<TensorId> {
        tensors_of([&self.expr].into_iter().chain(&self.padding))
    }

    pub fn read_once(self, is_read_once: bool) -> Self {
        Self { is_read_once, ..self }
    }

    pub fn padded_to(self, padded_extent: Size) -> Self {
        Self { padded_extent, ..self }
    }

    /// Whether its inner axis is contiguous in memory.
    pub fn is_contiguous(&self) -> bool {
        Strip::new(self.inner, 4).is_contiguous(&self.expr)
    }

    /// Whether a tile of `dtype` can be copied as it is. `stored` gives each tensor's type.
    pub fn is_copied(&self, dtype: DType, stored: impl Fn(&Load) -> DType) -> bool {
        let strip = Strip::new(self.inner, CHUNK_BYTES / dtype.size());
        let expr = strip.apply(&self.expr);
        expr.as_load().is_some_and(|load| stored(load) == dtype && is_whole_chunk(load, strip))
    }

    /// Fills the tile at `to` with tile `[down, across]` of the matrix, on all `threads` threads.
    pub fn stage<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        tile: TileShape,
        [down, across]: [Val<'b>; 2],
        to: Val<'b>,
        threads: usize,
    ) {
        let (builder, strip) = (kernel.builder, Strip::new(self.inner, tile.chunk()));
        let (expr, per_row) = (strip.apply(&self.expr), tile.chunks_per_row());
        let is_copied = self.is_copied(tile.dtype, |load| kernel.dtype(load.tensor));
        let copied = expr.as_load().filter(|_| is_copied);
        let computed = match expr.as_load().zip(self.padding.as_ref()) {
            Some((load, padding)) => Expr::inside(load.guards.clone()).select(&expr, padding),
            None => expr.clone(),
        };
        let (thread, chunks) = (builder.builtin(Builtin::Thread), tile.rows * per_row);
        // Where rows are not contiguous, neighbouring threads do better with neighbouring rows.
        let by_rows = !is_copied && !self.is_contiguous();
        let unroll = if is_copied { usize::MAX } else { UNROLLED_CHUNKS };
        // Shuffled rows can be found in two parts only if those share no bits.
        let has_separate_bits =
            tile.columns_per_thread == 2 || (threads / per_row).is_power_of_two();
        builder.repeat(chunks.div_ceil(threads), unroll, |round| {
            let (number, zero) = (round * threads + thread, builder.index(0));
            // The round's part of the row is kept separate where possible, so that it folds to a constant.
            let (rows, chunk) = match by_rows {
                true if threads.is_multiple_of(tile.rows) => {
                    let own = if threads == tile.rows { zero } else { thread / tile.rows };
                    ([zero, thread % tile.rows], round * (threads / tile.rows) + own)
                }
                true => ([zero, number % tile.rows], number / tile.rows),
                false if threads.is_multiple_of(per_row) && has_separate_bits => {
                    ([round * (threads / per_row), thread / per_row], thread % per_row)
                }
                false => ([zero, number / per_row], number % per_row),
            };
            let exists =
                if chunks % threads == 0 { builder.boolean(true) } else { number.lt(chunks) };
            builder.when(exists, || {
                let row = down * tile.rows + tile.source_row(rows[1]) + tile.source_row(rows[0]);
                let limit = strip.steps().next_multiple_of(per_row);
                let mut scope = scope
                    .with_clamped(self.outer, row, self.padded_extent.next_multiple_of(tile.rows))
                    .at_vector(strip, across * per_row + chunk, limit);
                let place = tile.place(to, rows[1] + rows[0], chunk);
                let Some(load) = copied else {
                    return place.write(scope.padded(&computed).encode(tile.dtype));
                };
                let ((from, inside), is_live) = (scope.address(load), scope.is_live());
                let Some(padding) = &self.padding else {
                    return place.copy_async(from, inside & is_live, self.is_read_once);
                };
                let padding = scope.value(padding).splat(strip.lanes);
                builder.when(inside, || place.copy_async(from, is_live, self.is_read_once));
                builder.when(!inside, || place.write(padding));
            });
        });
    }

    /// Has L2 fetch tile `[down, across]`, if it is copied as it is. Since L2 is coherent, this may
    /// come before [`Emitter::await_inputs`] for any tensor.
    pub fn prefetch<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        tile: TileShape,
        [down, across]: [Val<'b>; 2],
        threads: usize,
    ) {
        let (builder, strip) = (kernel.builder, Strip::new(self.inner, tile.chunk()));
        let (expr, per_row) = (strip.apply(&self.expr), tile.chunks_per_row());
        let is_copied = self.is_copied(tile.dtype, |load| kernel.dtype(load.tensor));
        let Some(load) = expr.as_load().filter(|_| is_copied && expr.loads().count() == 1) else {
            return;
        };
        let lines = per_row.div_ceil(PREFETCHED_CHUNKS);
        builder.repeat((tile.rows * lines).div_ceil(threads), 0, |round| {
            let number = round * threads + builder.builtin(Builtin::Thread) % threads;
            let (row, chunk) = (
                down * tile.rows + number / lines,
                across * per_row + number % lines * PREFETCHED_CHUNKS,
            );
            builder.when(
                number.lt(tile.rows * lines) & row.lt(self.outer.extent) & chunk.lt(strip.steps()),
                || {
                    scope
                        .with(self.outer, row)
                        .at_whole_vector(strip, chunk)
                        .address(load)
                        .0
                        .prefetch();
                },
            );
        });
    }
}

fn is_whole_chunk(load: &Load, strip: Strip) -> bool {
    strip.axis.extent.is_multiple_of(strip.lanes)
        && load.index[0].stride(LANE) == Some(Size::ONE)
        && load.index[0].without(LANE).is_multiple_of(strip.lanes)
        && !load.guards.iter().any(|guard| guard.index.free().has(LANE))
}
