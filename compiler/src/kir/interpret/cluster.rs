//! The state of the threads that run together: a cluster, a single block, or one call on the CPU.

use std::collections::VecDeque;
use std::rc::Rc;

use kernym_format::manifest::Launch;

use super::memory::{self, Memory};
use super::wgmma::PendingWgmma;
use crate::dsl::Scalar;
use crate::kir::hopper::SWIZZLE_ALIGNMENT;
use crate::kir::{Access, CHUNK_BYTES, Function, Value};

/// A CPU launch is split into this many calls, to stand for threads that get uneven shares of it.
const CPU_CALLS: u64 = 3;

/// Every lane of a value in every thread, thread by thread.
pub(super) type Lanes = Rc<Vec<Scalar>>;

/// What all clusters of a launch have in common. A call on the CPU counts as a block of one thread.
pub(super) struct Grid {
    pub blocks: usize,
    pub block_threads: usize,
    pub cluster_blocks: usize,
    /// The units of work of a CPU launch.
    pub units: usize,
    scratch_bytes: usize,
    /// The lanes of each value that is a constant.
    constants: Vec<Lanes>,
}

impl Grid {
    pub fn new(function: &Function) -> Self {
        let [blocks, block_threads, units, scratch_bytes] = match function.launch {
            Launch::Cpu { units, scratch_bytes } => [units.min(CPU_CALLS), 1, units, scratch_bytes],
            Launch::Cuda { blocks, threads, shared_bytes } => {
                [blocks, threads, 0, shared_bytes].map(u64::from)
            }
        }
        .map(|number| number as usize);
        let cluster_blocks = function.directives.cluster.unwrap_or(1);
        let threads = block_threads * cluster_blocks;
        let constants = (function.values.iter())
            .map(|info| info.constant.map_or(Vec::new(), |c| vec![c; threads * info.ty.lanes]))
            .map(Rc::new)
            .collect();
        Self { blocks, block_threads, cluster_blocks, units, scratch_bytes, constants }
    }

    pub fn cluster_threads(&self) -> usize {
        self.block_threads * self.cluster_blocks
    }

    /// The distance between the shared memories of a cluster's blocks, which lie end to end.
    pub fn scratch_stride(&self) -> usize {
        self.scratch_bytes.next_multiple_of(SWIZZLE_ALIGNMENT)
    }
}

/// An asynchronous copy that has been started and not waited for.
pub(super) struct PendingCopy {
    pub thread: usize,
    pub to: i64,
    pub data: [u8; CHUNK_BYTES],
}

/// One element that a load or a store accesses.
pub(super) struct ElementAccess {
    pub thread: usize,
    /// The element's position in the value's [`Lanes`].
    pub slot: usize,
    pub address: i64,
}

pub(super) struct Cluster<'a> {
    pub function: &'a Function,
    pub grid: &'a Grid,
    pub first_block: usize,
    pub memory: Memory<'a>,
    /// The threads that are in lockstep: all of them, or those of one agent of a role.
    pub together: Vec<bool>,
    pub values: Vec<Lanes>,
    pub locals: Vec<Lanes>,
    /// Groups of copies, oldest first. The last group has not been committed.
    pub copies: VecDeque<Vec<PendingCopy>>,
    /// Groups of warpgroup products, oldest first.
    pub wgmmas: VecDeque<Vec<PendingWgmma>>,
}

impl<'a> Cluster<'a> {
    pub fn new(
        function: &'a Function,
        grid: &'a Grid,
        first_block: usize,
        arguments: &'a mut [Vec<u8>],
    ) -> Self {
        let scratch_bytes = grid.scratch_stride() * (grid.cluster_blocks - 1) + grid.scratch_bytes;
        let mut memory = Memory::new(arguments, scratch_bytes);
        if matches!(function.launch, Launch::Cpu { .. }) {
            memory.zero_first_word();
        }
        let zeros = |lanes| Rc::new(vec![Scalar::Int(0); grid.cluster_threads() * lanes]);
        Self {
            function,
            grid,
            first_block,
            memory,
            together: vec![true; grid.cluster_threads()],
            values: grid.constants.clone(),
            locals: function.locals.iter().map(|ty| zeros(ty.lanes)).collect(),
            copies: VecDeque::from([Vec::new()]),
            wgmmas: VecDeque::new(),
        }
    }

    pub fn get(&self, value: Value) -> Lanes {
        self.values[value.0].clone()
    }

    /// The elements that the `active` threads access when they load or store `value`.
    pub fn elements(
        &self,
        access: &Access,
        value: Value,
        active: &[bool],
    ) -> Result<Vec<ElementAccess>, String> {
        let (ty, pointers) = (self.function.ty(value), self.get(access.pointer));
        let mask = access.mask.map(|mask| self.get(mask));
        let mut elements = Vec::new();
        for slot in 0..active.len() * ty.lanes {
            let (thread, lane) = (slot / ty.lanes, slot % ty.lanes);
            if active[thread] && mask.as_ref().is_none_or(|mask| mask[slot].int() != 0) {
                let start = memory::aligned(pointers[thread].int(), access.alignment)?;
                let address = start + (lane * ty.dtype().size()) as i64;
                elements.push(ElementAccess { thread, slot, address });
            }
        }
        Ok(elements)
    }
}
