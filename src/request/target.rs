//! Turns the settings, and the hardware that is present, into a target.

use kernym_compiler::{Arch, GpuResources, Isa, Target};
use kernym_runtime::Gpu;

use super::settings::Settings;
use crate::error::{Conflict, Error};
use crate::setting::{Setting, TargetKind};

/// What a model is opened for. With CUDA as the target, this decides whether a GPU is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// To read its names. The driver is never started, and the architecture defaults to the oldest.
    Describe,
    /// To generate code. The architecture defaults to that of the GPU, if one is present.
    Compile,
    /// To run it here, so a missing GPU is reported before any time is spent on compiling.
    Run,
}

/// This is the only place where a request asks what hardware is present.
pub(super) fn resolve_target(settings: &Settings, purpose: Purpose) -> Result<Target, Error> {
    let needs = |setting, target| Err(Conflict::NeedsTarget { setting, target }.into());
    match (settings.target.unwrap_or_default(), settings.arch, settings.isa) {
        (TargetKind::Cpu, Some(_), _) => needs(Setting::Arch, TargetKind::Cuda),
        (TargetKind::Cuda, _, Some(_)) => needs(Setting::Isa, TargetKind::Cpu),
        (TargetKind::Cpu, None, isa) => Ok(Target::Cpu(isa.unwrap_or_else(Isa::host))),
        (TargetKind::Cuda, arch, None) => {
            let gpu = match purpose {
                Purpose::Run => Some(Gpu::numbered(settings.session.gpu)?),
                Purpose::Compile if arch.is_none() => Gpu::numbered(settings.session.gpu).ok(),
                Purpose::Compile | Purpose::Describe => None,
            };
            let present = gpu.as_ref().map(arch_of).transpose()?;
            Ok(Target::Cuda(arch.or(present).unwrap_or(Arch::OLDEST)))
        }
    }
}

/// The architecture of the GPU that is present, with the resources that its driver reports.
pub fn present_gpu() -> Result<Arch, Error> {
    arch_of(&Gpu::detect()?)
}

fn arch_of(gpu: &Gpu) -> Result<Arch, Error> {
    Ok(gpu.arch.parse::<Arch>()?.with_resources(GpuResources {
        multiprocessors: gpu.multiprocessors as usize,
        warp_size: gpu.warp_size as usize,
        registers: gpu.registers as usize,
        shared_bytes: gpu.shared_bytes as usize,
        l2_bytes: gpu.l2_bytes as usize,
    })?)
}
