//! The table of x86-64 instruction sets.
//!
//! Only the instruction set is taken from the host. Caches and cores are those of a typical
//! processor that has it, so that a model compiles to the same code on every machine.

use std::str::FromStr;

use super::costs::{Costs, CpuCosts};
use super::features::Features;
use super::{Device, ReductionLimits};
use crate::error::{Error, Result, refuse};

/// A set of x86-64 extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// SSE2, which every x86-64 processor has.
    Portable,
    /// AVX2, FMA and F16C.
    Avx2,
    /// Those, and AVX-512 F, BW, DQ and VL.
    Avx512,
    /// Those, and AVX-512 VNNI, for products of 8-bit integers.
    Avx512Vnni,
    /// Those, and AVX-512 BF16, for products of bfloat16.
    Avx512Bf16,
}

struct Row {
    isa: Isa,
    /// As `--isa` takes it.
    name: &'static str,
    /// As LLVM and manifests name them.
    extensions: &'static [&'static str],
    device: Device,
}

const SSE2: Device = Device {
    // LLVM lowers a masked access to branches where there is no instruction for it.
    features: Features::OUT_OF_ORDER.union(Features::VECTOR_MASKS).union(Features::DOT_I16),
    lanes: 4,
    warp_size: 1,
    max_block_threads: 1,
    cores: 16,
    registers: 16 * 4,
    shared_bytes: 0,
    l2_bytes: 512 << 10,
    max_arguments: usize::MAX,
    // One tile suits any number of rows, since a kernel has shorter tiles for its last rows.
    max_bodies: 1,
    reductions: ReductionLimits {
        enough_rows: 8,
        row_piece: 1 << 13,
        enough_results: 256,
        partial_results: 1 << 13,
        strided_piece: (32, 256),
    },
    costs: Costs::Cpu(CpuCosts::AVX2),
};

const AVX2: Device = Device {
    features: SSE2
        .features
        .union(Features::FMA)
        .union(Features::PERMUTE)
        .union(Features::F16_CONVERSION)
        .union(Features::DOT_I8_PAIRS),
    lanes: 8,
    registers: 16 * 8,
    ..SSE2
};

const AVX512: Device = Device {
    lanes: 16,
    registers: 32 * 16,
    l2_bytes: 1 << 20,
    costs: Costs::Cpu(CpuCosts::AVX512),
    ..AVX2
};

const fn avx512_with(features: Features) -> Device {
    Device { features: AVX512.features.union(features), ..AVX512 }
}

/// From the slowest to the fastest.
#[rustfmt::skip]
const TABLE: [Row; 5] = [
    Row { isa: Isa::Portable, name: "portable", extensions: &["sse2"], device: SSE2 },
    Row { isa: Isa::Avx2, name: "avx2", extensions: &["avx2", "fma", "f16c"], device: AVX2 },
    Row {
        isa: Isa::Avx512,
        name: "avx512",
        extensions: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"],
        device: AVX512,
    },
    Row {
        isa: Isa::Avx512Vnni,
        name: "avx512vnni",
        extensions: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"],
        device: avx512_with(Features::DOT_I8),
    },
    Row {
        isa: Isa::Avx512Bf16,
        name: "avx512bf16",
        extensions: &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512bf16"],
        device: avx512_with(Features::DOT_I8.union(Features::DOT_BF16)),
    },
];

impl Isa {
    /// The fastest that this processor runs.
    pub fn host() -> Self {
        TABLE.iter().map(|row| row.isa).rfind(|isa| isa.runs_here()).unwrap_or(Self::Portable)
    }

    /// Whether this processor has all of its extensions.
    pub fn runs_here(self) -> bool {
        // The standard library's test takes only literals.
        macro_rules! detected {
            ($($name:tt)*) => { [$(($name, is_x86_feature_detected!($name))),*] };
        }
        let detected = detected!(
            "sse2" "avx2" "fma" "f16c" "avx512f" "avx512bw" "avx512dq" "avx512vl" "avx512vnni" "avx512bf16"
        );
        self.extensions().iter().all(|&name| detected.contains(&(name, true)))
    }

    pub(crate) fn extensions(self) -> &'static [&'static str] {
        self.row().extensions
    }

    pub(super) fn device(self) -> Device {
        self.row().device
    }

    fn row(self) -> &'static Row {
        TABLE.iter().find(|row| row.isa == self).expect("the table has every instruction set")
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(row) = TABLE.iter().find(|row| row.name == text) else {
            let [names @ .., last] = TABLE.map(|row| row.name);
            refuse!("`{text}` is not an instruction set; choose {} or {last}", names.join(", "))
        };
        Ok(row.isa)
    }
}
