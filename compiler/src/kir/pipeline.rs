//! Hopper's asynchronous pipelines: barriers in shared memory, copies by the tensor memory
//! accelerator (TMA), and warps that take different roles.

use std::ops::Range;

use kernym_format::manifest::{Extent, TensorMap};

use super::{Builder, Statement, Type, Val, Value};
use crate::size::Size;

pub(crate) const MBARRIER_BYTES: usize = 8;

/// An `mbarrier` goes through phases. One ends when all its arrivals and all the bytes that it
/// expects have come, and the next then begins.
#[derive(Clone, Debug)]
pub(crate) enum Pipeline {
    /// A barrier for the block, or for the cluster if there is one, must follow before its first use.
    Init { barrier: Value, arrivals: usize },
    /// With a `rank`, the barrier is the one at the same place in that block of the cluster.
    Arrive { barrier: Value, rank: Option<Value> },
    /// Arrives, and makes the phase last until copies have delivered this many bytes.
    Expect { barrier: Value, bytes: usize },
    /// Waits until the current phase's number does not have this parity. So on a new barrier, a wait
    /// for parity one does not block.
    Wait { barrier: Value, parity: Value },
    /// Starts to copy a box of a [`TensorMap`] to a swizzled panel, and counts its bytes at `barrier`.
    /// A multicast does both in every block of the cluster.
    CopyTile { map: usize, to: Value, barrier: Value, coordinates: [Value; 3], is_multicast: bool },
}

impl Pipeline {
    pub fn operands(&self) -> Vec<Value> {
        match *self {
            Self::Init { barrier, .. } | Self::Expect { barrier, .. } => vec![barrier],
            Self::Arrive { barrier, rank } => [barrier].into_iter().chain(rank).collect(),
            Self::Wait { barrier, parity } => vec![barrier, parity],
            Self::CopyTile { to, barrier, coordinates, .. } => {
                [to, barrier].into_iter().chain(coordinates).collect()
            }
        }
    }
}

impl Builder {
    /// Only `warps` run `body`, which gets the warp's number. Consecutive roles run at the same time.
    pub fn role<'b>(&'b self, warps: Range<usize>, body: impl FnOnce(Val<'b>)) {
        let warp = self.value(Type::INDEX, None);
        let body = self.nested(|| body(warp));
        self.push(Statement::Role { warp: warp.id, warps, body });
    }

    /// Declares a map of the `argument`, and gives its number. `shape` is its rows, columns and pitch.
    pub fn tensor_map(
        &self,
        argument: usize,
        shape: [Size; 3],
        box_rows: usize,
        rows_per_thread: Option<usize>,
    ) -> usize {
        let [rows, columns, pitch] = shape.map(|size| match size.known() {
            Some(number) => Extent::Fixed(number as u64),
            None => Extent::Size(self.size_argument(size)),
        });
        let mut maps = self.tensor_maps.borrow_mut();
        maps.push(TensorMap { argument, rows, columns, pitch, box_rows, rows_per_thread });
        maps.len() - 1
    }
}

impl Val<'_> {
    pub fn init_barrier(self, arrivals: usize) {
        self.pipeline(Pipeline::Init { barrier: self.id, arrivals });
    }

    pub fn arrive(self, rank: Option<Self>) {
        self.pipeline(Pipeline::Arrive { barrier: self.id, rank: rank.map(|rank| rank.id) });
    }

    pub fn expect_bytes(self, bytes: usize) {
        self.pipeline(Pipeline::Expect { barrier: self.id, bytes });
    }

    pub fn await_phase(self, parity: Self) {
        self.pipeline(Pipeline::Wait { barrier: self.id, parity: parity.id });
    }

    /// Copies to this address.
    pub fn copy_tile(self, map: usize, coordinates: [Self; 3], barrier: Self, is_multicast: bool) {
        let (to, barrier, coordinates) = (self.id, barrier.id, coordinates.map(|it| it.id));
        self.pipeline(Pipeline::CopyTile { map, to, barrier, coordinates, is_multicast });
    }

    fn pipeline(self, instruction: Pipeline) {
        self.builder.push(Statement::Pipeline(instruction));
    }
}
