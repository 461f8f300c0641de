//! What the manifest says about each kernel, and how a kernel is called.

use std::ops::Deref;

use kernym_naming::Origin;
use serde::{Deserialize, Serialize};

use crate::dtype::DType;

/// One launch site.
///
/// The kernel's arguments are pointers: one to each buffer in `reads`, then one to each in
/// `writes`, then one to its fault word. That is a zeroed `u32`, in which the kernel stores `n` to
/// raise `faults[n - 1]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    /// What it is and where it came from. Its fields can be read as the kernel's own, as in
    /// `kernel.symbol`.
    #[serde(flatten)]
    pub info: KernelInfo,
    /// Kernels with the same body have the same machine code.
    pub body: usize,
    /// The buffers that it reads.
    pub reads: Vec<usize>,
    /// The buffers that it writes.
    pub writes: Vec<usize>,
    /// How to launch it.
    pub launch: Launch,
    /// The message of each error that it can raise, such as an index that is out of range.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<String>,
}

impl Deref for Kernel {
    type Target = KernelInfo;

    fn deref(&self) -> &KernelInfo {
        &self.info
    }
}

/// The description of a kernel that a plan, a manifest and a report share.
///
/// The fields of its [`Origin`] can be read as its own: `info.symbol`, `info.layer` and
/// `info.sources`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelInfo {
    /// Its symbol, and the part of the model that it computes.
    #[serde(flatten)]
    pub origin: Origin,
    /// Its template and that template's parameters, as text for people to read.
    pub schedule: String,
    /// Each optimisation that was considered for it and declined, with the condition that failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remarks: Vec<String>,
    /// Its tensors, operations and memory traffic.
    #[serde(default)]
    pub work: Work,
}

impl Deref for KernelInfo {
    type Target = Origin;

    fn deref(&self) -> &Origin {
        &self.origin
    }
}

/// How much a kernel has to do, whatever its schedule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    /// The tensors that it reads, with the model's shapes. A packed weight has the model's type.
    pub reads: Vec<Shaped>,
    /// The tensors that it writes.
    pub writes: Vec<Shaped>,
    /// Floating-point operations: a multiply-add counts as two, a function such as `exp` as one.
    pub flops: u64,
    /// The least memory traffic: each element that it needs, read or written once.
    pub bytes: u64,
}

/// The type of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shaped {
    /// Its element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Launch {
    /// The symbol is an
    /// `extern "C" fn(arguments: *const *mut u8, begin: u64, end: u64, scratch: *mut u8)` that
    /// computes the independent units `begin..end`. Neighbouring units share cached data.
    Cpu {
        /// How many units there are; at least one.
        units: u64,
        /// The size of the aligned scratch memory that each thread needs. The first eight bytes are
        /// zero when a thread makes its first call of a launch. The contents are kept between that
        /// thread's calls, so a kernel can record there what it has already packed.
        scratch_bytes: u64,
    },
    /// The symbol is a CUDA kernel that takes the arguments one by one, and then those of its
    /// [`instrumentation`](super::instrumentation).
    Cuda {
        /// Blocks along x; at least one.
        blocks: u32,
        /// Threads in a block, along x.
        threads: u32,
        /// Dynamic shared memory, which may exceed 48 KB.
        shared_bytes: u32,
    },
}
