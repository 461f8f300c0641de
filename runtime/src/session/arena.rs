//! A session's arena, which grows with the sizes that it has run at.
//!
//! A plan is kept for as long as every buffer fits in the room that it gives. Buffers then keep
//! their addresses, so a new size changes only the launches that depend on it.

use kernym_format::manifest::Machine;

use super::model::ModelState;
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::plan::{FAULT_BYTES, FAULTS_OFFSET, MemoryPlan, Place, room_for};
use crate::tools::Allocation;

/// The arena of a model with open dimensions gets this much of what it needs, in percent.
/// Host pages take no memory until they
/// are touched, and a new arena has to fault all its pages in again, so the host gets much more.
const GPU_HEADROOM: u64 = 125;
const HOST_HEADROOM: u64 = 400;

#[derive(Default)]
pub(crate) struct Arena {
    pub(crate) plan: MemoryPlan,
    /// Where the plan puts each buffer.
    pub(super) addresses: Vec<u64>,
    /// The room that the plan gives each buffer. It is `None` until there is a plan and its memory.
    capacities: Option<Vec<u64>>,
    /// How much the backend has allocated.
    pub(crate) bytes: u64,
    announced: Option<Allocation>,
}

impl Arena {
    pub(super) fn has_room_for(&self, buffers: impl Iterator<Item = u64>) -> bool {
        let fits = |room: &Vec<u64>| buffers.zip(room).all(|(bytes, &room)| bytes <= room);
        self.capacities.as_ref().is_some_and(fits)
    }

    /// Makes room for `buffers`. All their contents are lost, even if this fails.
    pub(super) fn grow(
        &mut self,
        model: &ModelState,
        backend: &mut dyn Backend,
        buffers: &[u64],
    ) -> Result<()> {
        let grown = |(&bytes, room): (&u64, u64)| room_for(bytes, room);
        let capacities = match self.capacities.take() {
            Some(old) => buffers.iter().zip(old).map(grown).collect(),
            None => buffers.to_vec(),
        };
        let headroom = match model.manifest.machine {
            _ if model.manifest.open.is_none() => 100,
            Machine::Cpu { .. } => HOST_HEADROOM,
            Machine::Cuda { .. } => GPU_HEADROOM,
        };
        match self.replan(model, backend, capacities, headroom) {
            Err(Error::OutOfMemory { .. }) => self.replan(model, backend, buffers.to_vec(), 100),
            result => result,
        }
    }

    fn replan(
        &mut self,
        model: &ModelState,
        backend: &mut dyn Backend,
        capacities: Vec<u64>,
        headroom: u64,
    ) -> Result<()> {
        self.plan = model.planner.plan(&model.manifest, &capacities);
        if self.plan.arena_bytes > self.bytes {
            // Tools are told of the release before the memory is freed.
            (self.announced, self.bytes) = (None, 0);
            let bytes = self.plan.arena_bytes * headroom / 100;
            backend.allocate_arena(bytes)?;
            backend.write(FAULTS_OFFSET, &vec![0; model.manifest.kernels.len() * FAULT_BYTES])?;
            let address = backend.address(Place::Arena(0));
            self.announced = model
                .hooks
                .as_ref()
                .and_then(|hooks| hooks.allocated(c"kernym::arena", address, bytes));
            self.bytes = bytes;
        }
        self.addresses = self.plan.places.iter().map(|&place| backend.address(place)).collect();
        self.capacities = Some(capacities);
        Ok(())
    }
}
