//! Hooks for external tools: a Kokkos tool, NVTX, and the CUDA profiler.
//!
//! With none attached and no focus, a model has no [`Hooks`], and runs pay nothing for them.

mod commands;
mod kokkos;
mod kokkos_abi;
mod nvtx;

use std::collections::HashMap;
use std::ffi::CStr;

use commands::{Command, commands_for, label};
use kernym_format::manifest::{Machine, Manifest};
use kokkos::{Tool, ToolGuard, View};
use kokkos_abi::{DeviceId, Space};
use nvtx::Nvtx;

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::options::SessionOptions;

/// The label of the fence that ends a run. It is part of the run, unlike the fences made for a
/// tool.
const RUN_FENCE: &CStr = c"kernym::fence: end of run";

pub(crate) struct Hooks {
    /// By the first kernel of each stretch.
    commands: HashMap<usize, Vec<Command>>,
    tool: Option<&'static Tool>,
    nvtx: Option<Nvtx>,
    device: DeviceId,
    space: Space,
}

/// Whether a profiler takes NVTX ranges from this process.
pub fn nvtx_is_attached() -> bool {
    Nvtx::attached().is_some()
}

/// Which way a port's value is copied.
pub(crate) enum Direction {
    In,
    Out,
}

impl Hooks {
    /// The hooks for a model, or `None` if no tool is attached and there is no focus.
    pub(crate) fn new(manifest: &Manifest, options: &SessionOptions) -> Result<Option<Self>> {
        let (tool, focus) = (Tool::attached()?, options.focus.as_deref());
        let nvtx = if options.real_run { None } else { Nvtx::attached() };
        if tool.is_none() && nvtx.is_none() && focus.is_none() {
            return Ok(None);
        }
        let (device, space) = match manifest.machine {
            Machine::Cpu { .. } => (DeviceId::THREADS, Space::HOST),
            Machine::Cuda { .. } => (DeviceId::CUDA, Space::CUDA),
        };
        Ok(Some(Self { commands: commands_for(manifest, focus)?, tool, nvtx, device, space }))
    }

    /// Runs the stretch that starts at `first` kernel by kernel, because tools cannot be called between the kernels of a
    /// graph.
    pub(crate) fn launch(
        &self,
        backend: &mut dyn Backend,
        first: usize,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let tool = self.lock_tool();
        let mut result = Ok(());
        for command in &self.commands[&first] {
            match (command, &tool) {
                // After a failure we skip the launches but not the ranges, so that open ranges get
                // closed.
                (Command::Launch(..) | Command::Profile(true), _) if result.is_err() => {}
                (Command::Launch(..), _) if is_interrupted() => result = Err(Error::Interrupted),
                (Command::Launch(step, Some(symbol)), Some(tool)) => {
                    result = tool.kernel(symbol, || backend.submit(*step));
                }
                (Command::Launch(step, _), _) => result = backend.submit(*step),
                (Command::Profile(on), _) => result = result.and(backend.set_profiling(*on)),
                (Command::Enter(module), _) => {
                    tool.iter().for_each(|tool| tool.push_region(module));
                    self.nvtx.iter().for_each(|nvtx| nvtx.push(module));
                }
                (Command::Leave, _) => {
                    self.nvtx.iter().for_each(|nvtx| nvtx.pop());
                    tool.iter().for_each(ToolGuard::pop_region);
                }
            }
        }
        self.nvtx.iter().for_each(|nvtx| nvtx.push(RUN_FENCE));
        let waited = match &tool {
            Some(tool) => tool.fence(RUN_FENCE, || backend.wait()),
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
        self.lock_tool()?.allocation(true, view, bytes);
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
        let Some(tool) = self.lock_tool() else { return copy() };
        let port = View { space: self.space, label: &label(port), address };
        let tensor = View { space: Space::HOST, label: c"tensor", address: host.addr() as u64 };
        match direction {
            Direction::In => tool.copy(port, tensor, host.len() as u64, copy),
            Direction::Out => tool.copy(tensor, port, host.len() as u64, copy),
        }
    }

    fn lock_tool(&self) -> Option<ToolGuard> {
        self.tool?.lock(self.device)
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
        if let Some(tool) = self.tool.lock(self.device) {
            tool.allocation(false, self.view, self.bytes);
        }
    }
}
