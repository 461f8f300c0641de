//! Brings tiles of a factor into shared memory.
//!
//! A chunk that lies in memory as it is wanted is copied asynchronously, with zeros for padding.
//! Any other is computed in registers, which is how prologues, casts and odd strides get in.

use kernym_runtime::DType;

use crate::dsl::{Expr, Load, Var};
use crate::kir::{Builtin, CHUNK_BYTES, Val};
use crate::schedule::emit::{Emitter, Scope};
use crate::schedule::space::{LANE, Strip};

/// A matrix whose rows are staged with their `inner` axis contiguous.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Source {
    pub expr: Expr,
    pub outer: Var,
    pub inner: Var,
}

/// The shape of a tile in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TileShape {
    pub rows: usize,
    pub width: usize,
    pub dtype: DType,
}

impl TileShape {
    pub fn chunk(self) -> usize {
        CHUNK_BYTES / self.dtype.size()
    }

    /// Rows are an odd number of chunks apart, so eight in a row lie in different banks.
    pub fn pitch(self) -> usize {
        ((self.width / self.chunk()) | 1) * self.chunk()
    }

    pub fn bytes(self) -> usize {
        self.rows * self.pitch() * self.dtype.size()
    }
}

impl Source {
    pub fn new(expr: &Expr, outer: Var, inner: Var) -> Self {
        Self { expr: expr.clone(), outer, inner }
    }

    /// Whether its inner axis is contiguous in memory.
    pub fn streams(&self) -> bool {
        Strip::new(self.inner, 4).streams(&self.expr)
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
        let (expr, per_row) = (strip.apply(&self.expr), tile.width / tile.chunk());
        let copied = expr
            .as_load()
            .filter(|load| kernel.dtype(load.tensor) == tile.dtype && is_whole_chunk(load, strip));
        let (thread, chunks) = (builder.builtin(Builtin::Thread), tile.rows * per_row);
        builder.repeat(
            chunks.div_ceil(threads),
            if copied.is_some() { usize::MAX } else { 2 },
            |round| {
                let number = round * threads + thread;
                let (row, chunk) = if threads.is_multiple_of(per_row) {
                    (round * (threads / per_row) + thread / per_row, thread % per_row)
                } else {
                    (number / per_row, number % per_row)
                };
                builder.when(
                    if chunks % threads == 0 { builder.boolean(true) } else { number.lt(chunks) },
                    || {
                        let mut scope = scope
                            .with_clamped(
                                self.outer,
                                down * tile.rows + row,
                                self.outer.extent.next_multiple_of(tile.rows),
                            )
                            .at_vector(
                                strip,
                                across * per_row + chunk,
                                strip.steps().next_multiple_of(per_row),
                            );
                        let place =
                            to.offset(row * tile.pitch() + chunk * tile.chunk(), tile.dtype);
                        match copied {
                            Some(load) => {
                                let (from, inside) = scope.address(load);
                                place.copy_async(from, inside & scope.is_live());
                            }
                            None => place.write(scope.padded(&expr).encode(tile.dtype)),
                        }
                    },
                );
            },
        );
    }
}

fn is_whole_chunk(load: &Load, strip: Strip) -> bool {
    strip.axis.extent.is_multiple_of(strip.lanes)
        && load.index[0].stride(LANE) == Some(1)
        && load.index[0].without(LANE).is_multiple_of(strip.lanes as i64)
        && !load.guards.iter().any(|guard| guard.index.free().has(LANE))
}
