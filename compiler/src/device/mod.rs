//! The hardware that code is generated for, as data.
//!
//! A user chooses a [`Target`], and [`Target::device`] looks up what that hardware has. Schedules
//! and the kernel IR ask the [`Device`], and never test which target it came from.

mod arch;
mod costs;
mod features;
mod isa;
mod target;

use std::fmt;

pub use arch::{Arch, GpuResources};
pub use costs::{Costs, Parameter};
pub(crate) use costs::{CpuCosts, GpuCosts};
pub(crate) use features::Features;
pub use isa::Isa;
pub use target::Target;

/// What a processor has, as far as it matters to the compiler.
///
/// A core is a core of a CPU or a streaming multiprocessor of a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Device {
    pub(crate) features: Features,
    /// How many `f32` one thread's vector register holds. It is 1 on a GPU.
    pub(crate) lanes: usize,
    /// How many threads execute in lockstep. It is 1 on a CPU.
    pub(crate) warp_size: usize,
    /// The most threads that can synchronise at a barrier. It is 1 on a CPU.
    pub(crate) max_block_threads: usize,
    pub(crate) cores: usize,
    /// The size of one core's register file, in 32-bit words.
    pub(crate) registers: usize,
    /// One core's shared memory.
    pub(crate) shared_bytes: usize,
    /// The L2 cache that one core can use. A GPU's cores all use the same one.
    pub(crate) l2_bytes: usize,
    /// The most pointers that a kernel can take.
    pub(crate) max_arguments: usize,
    /// The most bodies that a kernel with open sizes gets.
    pub(crate) max_bodies: usize,
    pub(crate) reductions: ReductionLimits,
    pub(crate) costs: Costs,
}

/// When a long reduction has too few results to occupy the device, and how it is then split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReductionLimits {
    /// This many rows of adjacent terms occupy the device.
    pub enough_rows: usize,
    /// With fewer, each row is split into pieces of about this many terms.
    pub row_piece: usize,
    /// This many results occupy the device when their terms are not adjacent.
    pub enough_results: usize,
    /// With fewer, the terms are split to give about this many partial results.
    pub partial_results: usize,
    /// The fewest and the most terms in such a piece.
    pub strided_piece: (usize, usize),
}

impl Device {
    pub(crate) fn has(&self, features: Features) -> bool {
        self.features.contains(features)
    }

    pub(crate) fn vector_registers(&self) -> usize {
        self.registers / self.lanes
    }

    /// The most shared memory that each of `blocks` may use if all are to fit on one core.
    pub(crate) fn shared_bytes_per_block(&self, blocks: usize) -> usize {
        /// CUDA keeps this much for itself in each block.
        const RESERVED: usize = 1 << 10;
        (self.shared_bytes / blocks).saturating_sub(RESERVED)
    }

    /// How many blocks with so much shared memory fit on one core, up to `most`.
    pub(crate) fn resident_blocks(&self, shared_bytes: usize, most: usize) -> Option<usize> {
        (1..=most).rfind(|&blocks| shared_bytes <= self.shared_bytes_per_block(blocks))
    }

    /// The parameters of its cost models.
    #[doc(hidden)]
    pub fn costs(&self) -> Costs {
        self.costs
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has(Features::THREAD_BLOCKS) {
            let (cores, shared, l2) = (self.cores, self.shared_bytes >> 10, self.l2_bytes >> 20);
            write!(f, "{cores} multiprocessors with {shared} KB of shared memory, {l2} MB of L2")
        } else {
            let (registers, bits) = (self.vector_registers(), self.lanes * 32);
            write!(f, "{registers} vector registers of {bits} bits")
        }
    }
}
