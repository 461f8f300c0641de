//! The tables of CUDA architectures and of GPUs.

use std::fmt;
use std::str::FromStr;

use super::costs::{Costs, GpuCosts};
use super::features::Features;
use super::{Device, ReductionLimits};
use crate::error::{Error, Result, refuse};

/// A CUDA architecture, `sm_80` or later, and perhaps one GPU that has it.
///
/// Code for an architecture such as `sm_80` runs on every GPU from that one on, so it uses no more
/// shared memory than the smallest has. Code for a GPU such as `a100` uses all that this GPU has.
/// Code for `sm_90a` uses Hopper's fastest tensor instructions, and runs on no later GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arch {
    number: u32,
    /// Whether it has the suffix `a`.
    is_specific: bool,
    gpu: Option<GpuResources>,
}

/// What differs between GPUs of one architecture, as the CUDA driver reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GpuResources {
    /// How many streaming multiprocessors it has.
    pub multiprocessors: usize,
    /// The threads of a warp.
    pub warp_size: usize,
    /// The 32-bit registers of one multiprocessor.
    pub registers: usize,
    /// The shared memory of one multiprocessor.
    pub shared_bytes: usize,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
}

/// PTX defines the layouts of its matrix instructions for warps of this size.
const WARP_SIZE: usize = 32;
/// The least shared memory that a multiprocessor has on any GPU from `sm_80` on.
const PORTABLE_SHARED_KB: usize = 100;

const fn resources(multiprocessors: usize, shared_kb: usize, l2_mb: usize) -> GpuResources {
    GpuResources {
        multiprocessors,
        warp_size: WARP_SIZE,
        registers: 64 << 10,
        shared_bytes: shared_kb << 10,
        l2_bytes: l2_mb << 20,
    }
}

/// The GPUs that can be named in place of an architecture.
const GPUS: [(&str, &str, GpuResources); 9] = [
    ("a100", "sm_80", resources(108, 164, 40)),
    ("a10", "sm_86", resources(72, 100, 6)),
    ("a40", "sm_86", resources(84, 100, 6)),
    ("l4", "sm_89", resources(58, 100, 48)),
    ("l40s", "sm_89", resources(142, 100, 96)),
    ("h100", "sm_90a", resources(132, 228, 50)),
    ("h200", "sm_90a", resources(132, 228, 60)),
    ("b200", "sm_100", resources(148, 228, 126)),
    ("rtx5090", "sm_120", resources(170, 100, 96)),
];

/// An architecture that LLVM can generate code for.
struct Generation {
    number: u32,
    /// The first version of PTX that has it, times ten.
    ptx: u32,
    features: Features,
    /// The GPU of [`GPUS`] that schedules are tuned for when none is named.
    typical: &'static str,
    costs: GpuCosts,
}

const AMPERE: Features = Features::THREAD_BLOCKS
    .union(Features::FMA)
    .union(Features::F16_CONVERSION)
    .union(Features::BF16_CONVERSION)
    .union(Features::FAST_EXP2)
    .union(Features::MAX_NUM)
    .union(Features::FAST_RECIPROCAL)
    .union(Features::ASYNC_COPY)
    .union(Features::MMA_F16)
    .union(Features::MMA_BF16)
    .union(Features::MMA_TF32)
    .union(Features::MMA_I8);
const HOPPER: Features = AMPERE.union(Features::CLUSTERS).union(Features::DEPENDENT_LAUNCH);
/// Other GPUs have cache hints too, but ptxas miscompiles those, and the remedy is tested only here.
const HOPPER_ONLY: Features = Features::WGMMA_F16
    .union(Features::WGMMA_BF16)
    .union(Features::WGMMA_I8)
    .union(Features::WGMMA_F8)
    .union(Features::TMA)
    .union(Features::EVICT_FIRST);

/// Oldest first. Costs have been measured on Hopper alone, so every row has its table for now.
#[rustfmt::skip]
const GENERATIONS: [Generation; 6] = [
    Generation { number: 80, ptx: 70, features: AMPERE, typical: "a100", costs: GpuCosts::HOPPER },
    Generation { number: 86, ptx: 71, features: AMPERE, typical: "a40", costs: GpuCosts::HOPPER },
    Generation { number: 89, ptx: 78, features: AMPERE, typical: "l40s", costs: GpuCosts::HOPPER },
    Generation { number: 90, ptx: 80, features: HOPPER, typical: "h100", costs: GpuCosts::HOPPER },
    Generation { number: 100, ptx: 86, features: HOPPER, typical: "b200", costs: GpuCosts::HOPPER },
    Generation { number: 120, ptx: 87, features: HOPPER, typical: "rtx5090", costs: GpuCosts::HOPPER },
];

impl Arch {
    /// The oldest architecture that kernym supports, whose code runs on all the others.
    pub const OLDEST: Self = Self { number: 80, is_specific: false, gpu: None };
    /// `sm_90a`.
    pub const HOPPER: Self = Self { number: 90, is_specific: true, gpu: None };

    /// Each architecture and each named GPU whose tilings can differ from that of all the others.
    pub fn known() -> Vec<Self> {
        let portable = GENERATIONS.iter().map(|row| Self { number: row.number, ..Self::OLDEST });
        let named = GPUS.map(|gpu| gpu.0.parse().expect("it is in the table"));
        // The size of a GPU's L2 changes no tiling, only the order of attention's blocks.
        let device = |arch: &Self| Device { l2_bytes: 0, ..arch.device() };
        let mut known = vec![Self::HOPPER];
        for arch in portable.chain(named) {
            if known.iter().all(|other| device(other) != device(&arch)) {
                known.push(arch);
            }
        }
        known
    }

    /// This architecture, on a GPU that has `resources`.
    pub fn with_resources(self, resources: GpuResources) -> Result<Self> {
        let GpuResources { multiprocessors, warp_size, registers, shared_bytes, .. } = resources;
        if warp_size != WARP_SIZE {
            refuse!("this GPU has warps of {warp_size} threads, and kernym needs {WARP_SIZE}");
        }
        if multiprocessors == 0 || registers < 64 << 10 || shared_bytes < PORTABLE_SHARED_KB << 10 {
            refuse!(
                "this GPU has {multiprocessors} multiprocessors with {registers} registers and {} KB of \
                 shared memory each, and kernym needs one with 65536 and {PORTABLE_SHARED_KB} KB",
                shared_bytes >> 10
            );
        }
        Ok(Self { gpu: Some(resources), ..self })
    }

    /// The newest architecture that LLVM knows and that this one includes, with its PTX version.
    pub(crate) fn ptx_target(self) -> (Self, u32) {
        let Generation { number, ptx, .. } = *self.generation();
        (Self { number, ..self }, ptx)
    }

    pub(super) fn device(self) -> Device {
        let generation = self.generation();
        let gpu = self.gpu.unwrap_or_else(|| {
            let (.., typical) = find_gpu(generation.typical).expect("the table has that GPU");
            let portable = GpuResources { shared_bytes: PORTABLE_SHARED_KB << 10, ..typical };
            if self.is_specific { typical } else { portable }
        });
        let own = if self.is_specific { HOPPER_ONLY } else { Features::empty() };
        Device {
            features: generation.features | own,
            lanes: 1,
            warp_size: gpu.warp_size,
            max_block_threads: 1024,
            cores: gpu.multiprocessors,
            registers: gpu.registers,
            shared_bytes: gpu.shared_bytes,
            l2_bytes: gpu.l2_bytes,
            // CUDA gives a kernel 4 KB of parameters.
            max_arguments: 4096 / size_of::<u64>(),
            max_bodies: 8,
            reductions: ReductionLimits {
                enough_rows: 128,
                row_piece: 1 << 12,
                enough_results: 1 << 16,
                partial_results: 1 << 17,
                strided_piece: (8, usize::MAX),
            },
            costs: Costs::Gpu(generation.costs),
        }
    }

    fn generation(self) -> &'static Generation {
        GENERATIONS.iter().rfind(|row| row.number <= self.number).expect("it is sm_80 or later")
    }
}

fn find_gpu(name: &str) -> Option<(&'static str, &'static str, GpuResources)> {
    GPUS.into_iter().find(|gpu| gpu.0.eq_ignore_ascii_case(name))
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((_, arch, resources)) = find_gpu(text) {
            return arch.parse::<Self>()?.with_resources(resources);
        }
        let digits = text.strip_prefix("sm_").map(|rest| rest.strip_suffix('a').unwrap_or(rest));
        match digits.and_then(|digits| digits.parse().ok()) {
            Some(90) if text.ends_with('a') => Ok(Self::HOPPER),
            // No other architecture has instructions of its own that kernym uses.
            Some(number @ 80..1000) => Ok(Self { number, ..Self::OLDEST }),
            Some(..80) => refuse!("{text} is too old: kernym needs sm_80 or later"),
            _ => refuse!(
                "`{text}` is not a CUDA architecture, such as sm_90, or one of the GPUs {}",
                GPUS.map(|gpu| gpu.0).join(", ")
            ),
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}", self.number, if self.is_specific { "a" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(name: &str) -> Device {
        name.parse::<Arch>().unwrap().device()
    }

    #[test]
    fn an_architecture_keeps_to_the_shared_memory_of_every_gpu_that_runs_it() {
        for generation in GENERATIONS {
            let assumed = device(&format!("sm_{}", generation.number)).shared_bytes;
            assert!(GPUS.iter().all(|gpu| assumed <= gpu.2.shared_bytes));
        }
        assert_eq!(device("sm_90a").shared_bytes, 228 << 10);
    }

    #[test]
    fn a_named_gpu_has_its_own_resources() {
        assert_eq!((device("A100").cores, device("a100").shared_bytes), (108, 164 << 10));
        assert_eq!(
            [device("sm_90"), device("sm_100"), device("l4")].map(|it| it.cores),
            [132, 148, 58]
        );
        assert_eq!("h100".parse::<Arch>().unwrap().to_string(), "sm_90a");
    }

    #[test]
    fn a_later_architecture_need_not_have_the_features_of_an_earlier_one() {
        assert!(device("sm_90a").has(Features::WGMMA_F16));
        assert!(!device("sm_100").has(Features::WGMMA_F16));
        assert!(device("sm_103").has(Features::CLUSTERS));
        assert!(!device("sm_89").has(Features::CLUSTERS));
    }

    #[test]
    fn resources_that_no_schedule_fits_are_refused() {
        let refusal = |gpu| Arch::OLDEST.with_resources(gpu).unwrap_err().to_string();
        assert!(
            refusal(GpuResources { warp_size: 64, ..resources(8, 100, 4) }).contains("warps of 64")
        );
        assert!(refusal(resources(8, 48, 4)).contains("48 KB of shared memory"));
        assert!(refusal(resources(0, 100, 4)).contains("0 multiprocessors"));
    }
}
