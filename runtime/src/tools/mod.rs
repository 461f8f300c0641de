//! Telling other people's tools what a model does: a Kokkos tool, NVTX, and the CUDA profiler.
//!
//! With none attached and no focus, a model has no [`Hooks`], and runs pay nothing for them.

mod kokkos;
mod kokkos_abi;
mod nvtx;
mod script;

use std::ffi::CStr;

use kokkos::{Tool, Turn, View};
use kokkos_abi::{DeviceId, Space};
use nvtx::Nvtx;
use script::{Cue, label, script};

use crate::backend::Backend;
use crate::manifest::{Machine, Manifest};
use crate::{Error, Result};

/// The fence that ends a run. It is the user's own, unlike those made for a tool.
const RUN_FENCE: &CStr = c"kernym::fence: end of run";

pub(crate) struct Hooks {
    script: Vec<Cue>,
    tool: Option<&'static Tool>,
    nvtx: Option<Nvtx>,
    device: DeviceId,
    space: Space,
}

/// Whether a profiler takes NVTX ranges from this process.
pub fn nvtx_is_heard() -> bool {
    Nvtx::attached().is_some()
}

/// Which way a port's value is copied.
pub(crate) enum Direction {
    In,
    Out,
}

impl Hooks {
    /// The hooks for a model, unless nobody would listen.
    pub(crate) fn new(manifest: &Manifest, focus: Option<&str>) -> Result<Option<Self>> {
        let (tool, nvtx) = (Tool::attached()?, Nvtx::attached());
        if tool.is_none() && nvtx.is_none() && focus.is_none() {
            return Ok(None);
        }
        let (device, space) = match manifest.machine {
            Machine::Cpu { .. } => (DeviceId::THREADS, Space::HOST),
            Machine::Cuda { .. } => (DeviceId::CUDA, Space::CUDA),
        };
        Ok(Some(Self { script: script(manifest, focus)?, tool, nvtx, device, space }))
    }

    /// Runs the model kernel by kernel, since nobody could be told of the kernels in a graph.
    pub(crate) fn launch(
        &self,
        backend: &mut dyn Backend,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let turn = self.turn();
        let mut result = Ok(());
        for cue in &self.script {
            match (cue, &turn) {
                // After a failure, only ranges go on, so that those which are open get closed.
                (Cue::Launch(..) | Cue::Profile(true), _) if result.is_err() => {}
                (Cue::Launch(..), _) if is_interrupted() => result = Err(Error::Interrupted),
                (Cue::Launch(step, Some(symbol)), Some(turn)) => {
                    result = turn.kernel(symbol, || backend.submit(*step));
                }
                (Cue::Launch(step, _), _) => result = backend.submit(*step),
                (Cue::Profile(on), _) => result = result.and(backend.set_profiling(*on)),
                (Cue::Enter(module), _) => {
                    turn.iter().for_each(|turn| turn.push_region(module));
                    self.nvtx.iter().for_each(|nvtx| nvtx.push(module));
                }
                (Cue::Leave, _) => {
                    self.nvtx.iter().for_each(|nvtx| nvtx.pop());
                    turn.iter().for_each(Turn::pop_region);
                }
            }
        }
        self.nvtx.iter().for_each(|nvtx| nvtx.push(RUN_FENCE));
        let waited = match &turn {
            Some(turn) => turn.fence(RUN_FENCE, || backend.wait()),
            None => backend.wait(),
        };
        self.nvtx.iter().for_each(|nvtx| nvtx.pop());
        result.and(waited)
    }

    /// Announces memory on the model's target, and its release when the result is dropped.
    pub(crate) fn allocated(
        &self,
        label: &'static CStr,
        address: u64,
        bytes: u64,
    ) -> Option<Allocation> {
        let view = View { space: self.space, label, address };
        self.turn()?.allocation(true, view, bytes);
        Some(Allocation { tool: self.tool?, device: self.device, view, bytes })
    }

    /// Announces `copy`, between `host` and the port that is at `address` on the model's target.
    pub(crate) fn copy<T>(
        &self,
        direction: Direction,
        (port, address): (&str, u64),
        host: *const [u8],
        copy: impl FnOnce() -> T,
    ) -> T {
        let Some(turn) = self.turn() else { return copy() };
        let port = View { space: self.space, label: &label(port), address };
        let tensor = View { space: Space::HOST, label: c"tensor", address: host.addr() as u64 };
        match direction {
            Direction::In => turn.copy(port, tensor, host.len() as u64, copy),
            Direction::Out => turn.copy(tensor, port, host.len() as u64, copy),
        }
    }

    fn turn(&self) -> Option<Turn> {
        self.tool?.turn(self.device)
    }
}

/// Memory that a tool has been told of.
pub(crate) struct Allocation {
    tool: &'static Tool,
    device: DeviceId,
    view: View<'static>,
    bytes: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(turn) = self.tool.turn(self.device) {
            turn.allocation(false, self.view, self.bytes);
        }
    }
}
