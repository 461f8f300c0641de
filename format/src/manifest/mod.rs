//! The manifest of an artifact, which is the whole interface between the compiler and the runtime.
//!
//! An artifact is a folder of [`MANIFEST_FILE`], weights and code. The weights are in
//! [`WEIGHTS_FILE`] and in any number of [`weight_file`]s. The code is [`CPU_LIBRARY_FILE`] for the
//! CPU, or one [`ptx_file`] per body for CUDA.

mod bind;
mod cache;
mod find;
mod formula;
pub mod instrumentation;
mod json;
mod kernel;
mod open;
#[cfg(test)]
mod open_tests;
mod port;
mod random;
mod sizes;
mod steps;
mod tensor_map;
#[cfg(test)]
mod tests;
mod text;
mod validate;
mod validate_open;
mod validate_steps;

pub use bind::SizeError;
pub use cache::{CachePorts, CacheTensor, CacheWrites};
pub use formula::{Formula, SizeId};
pub use kernel::{Kernel, KernelInfo, Launch, Shaped, Work};
use kernym_naming::Removed;
pub use open::{Condition, Open, OpenBody, OpenDim, OpenKernel};
use serde::{Deserialize, Serialize};
pub use sizes::Sizes;
pub use steps::{DRAWN_BITS, FoundSize, Step, drawn, size_of_element};
pub use tensor_map::{Extent, TensorMap};

pub use crate::digest::digest;
use crate::dtype::DType;

/// The format version that this release writes.
pub const FORMAT: u32 = 2;
/// The manifest, as JSON.
pub const MANIFEST_FILE: &str = "manifest.json";
/// The weights that have no file of their own.
pub const WEIGHTS_FILE: &str = "weights.bin";
/// An ELF library with one function per kernel.
pub const CPU_LIBRARY_FILE: &str = "kernels.so";
/// Every buffer starts at a multiple of this many bytes.
pub const BUFFER_ALIGNMENT: u64 = 256;
/// The entry name in every PTX body. It is longer than any symbol, so that the runtime can
/// assemble a body once and overwrite this name in a copy of the cubin for each kernel.
pub const PTX_ENTRY: &str = "kernym_body_placeholder_\
    0000000000000000000000000000000000000000000000000000\
    0000000000000000000000000000000000000000000000000000";
const _: () = assert!(PTX_ENTRY.len() >= kernym_naming::MAX_SYMBOL_LEN);

/// The file that holds the PTX of a body.
pub fn ptx_file(body: usize) -> String {
    format!("body_{body}.ptx")
}

/// The file of a large weight, which is named for its `digest`.
pub fn weight_file(digest: blake3::Hash) -> String {
    format!("weight_{digest}.bin")
}

fn is_weight_file(name: &str) -> bool {
    let digest = name.strip_prefix("weight_").and_then(|rest| rest.strip_suffix(".bin"));
    digest.is_some_and(|digest| blake3::Hash::from_hex(digest).is_ok())
}

/// A compiled model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The version of the format that it was written in.
    pub format: u32,
    /// What the code runs on.
    pub machine: Machine,
    /// The precision that was asked for; none keeps the model's own types.
    pub precision: Option<Precision>,
    /// The family of schedules that was used.
    pub schedule: Schedule,
    /// The sizes that the model's symbolic dimensions were given.
    pub dims: indexmap::IndexMap<String, usize>,
    /// The model's inputs.
    pub inputs: Vec<Port>,
    /// The model's outputs.
    pub outputs: Vec<Port>,
    /// Whether the kernels can use an input or an output that starts at any address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_unaligned: bool,
    /// The ports that are a decoder's cache, if it was compiled to keep one in place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<CachePorts>,
    /// All memory that kernels read and write.
    pub buffers: Vec<Buffer>,
    /// The kernels in launch order. Each is launched once in a run, unless there are [steps](Self::steps).
    pub kernels: Vec<Kernel>,
    /// For each CUDA body that takes tensor maps, those in order.
    #[serde(default, skip_serializing_if = "indexmap::IndexMap::is_empty")]
    pub tensor_maps: indexmap::IndexMap<usize, Vec<TensorMap>>,
    /// The CPU bodies that must be called once more after their last unit, with an empty range, to merge
    /// the units' results.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub merging_bodies: Vec<usize>,
    /// If some dimensions are open, how the sizes above change with them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open: Option<Open>,
    /// The source nodes that no kernel computes.
    pub removed: Vec<Removed>,
    /// The [`digest`] of each other file of the artifact, by name.
    pub digests: indexmap::IndexMap<String, String>,
}

impl Manifest {
    /// The files that hold weights, in the order of first use, each with how many of its bytes the
    /// buffers cover. The manifest must be valid.
    pub fn weight_files(&self) -> indexmap::IndexMap<&str, u64> {
        let mut files = indexmap::IndexMap::new();
        for buffer in &self.buffers {
            if let Some((name, offset)) = buffer.weight() {
                let covered = files.entry(name).or_insert(0);
                *covered = (offset + buffer.bytes).max(*covered);
            }
        }
        files
    }

    /// How many bytes of weights it has. The manifest must be valid.
    pub fn weight_bytes(&self) -> u64 {
        self.weight_files().values().sum()
    }

    /// The file that holds the code of each body of each kernel.
    pub(crate) fn code_files(&self) -> impl Iterator<Item = String> {
        let open = self.open.iter().flat_map(|open| &open.kernels).flat_map(|it| &it.bodies);
        let bodies = self.kernels.iter().map(|it| it.body).chain(open.map(|it| it.body));
        bodies.map(|body| match self.machine {
            Machine::Cpu { .. } => CPU_LIBRARY_FILE.into(),
            Machine::Cuda { .. } => ptx_file(body),
        })
    }

    /// The names of the artifact's files, with the manifest's last. Only names that the compiler
    /// could have written are listed, even if the manifest has others.
    pub(crate) fn files(&self) -> Vec<String> {
        let is_code = |name: &&String| {
            let body = || name.strip_prefix("body_")?.strip_suffix(".ptx")?.parse().ok();
            *name == CPU_LIBRARY_FILE || body().is_some_and(|body| ptx_file(body) == **name)
        };
        let code = self.code_files().chain(self.digests.keys().filter(is_code).cloned());
        let named = self.buffers.iter().filter_map(|buffer| buffer.weight_file.clone());
        let weights = named.filter(|name| is_weight_file(name));
        let all = code.chain(weights).chain([WEIGHTS_FILE, MANIFEST_FILE].map(String::from));
        all.collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }
}

/// What an artifact's code runs on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "target", rename_all = "lowercase")]
pub enum Machine {
    /// An x86-64 processor.
    Cpu {
        /// The extensions that the code uses, as `is_x86_feature_detected!` spells them.
        features: Vec<String>,
    },
    /// An NVIDIA GPU.
    Cuda {
        /// The oldest architecture that runs the code, such as `sm_80`.
        arch: String,
    },
}

/// How activations are stored and how the operands of products are rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// IEEE single precision.
    F32,
    /// Stored as f32; tensor cores keep 10 bits of each operand's fraction.
    Tf32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
}

/// A family of schedules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// Templates picked by each task's structure.
    #[default]
    Tuned,
    /// Plain loops, one output element at a time.
    Generic,
}

/// An input or output of the model, dense and row-major.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// The graph's own name for it.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its buffer. An output may share one with an input, a weight or another output. If a kernel
    /// writes a buffer that an input and an output share, the run updates that input in place.
    pub buffer: usize,
    /// For an input that holds indices into tables, the length of the shortest table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index_bound: Option<usize>,
    /// For an input whose values were compiled in, their little-endian bytes. The input accepts no
    /// other values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fixed_bytes: Option<Vec<u8>>,
}

/// A block of memory. A buffer that is not a weight, an input or an output is a temporary: one
/// kernel writes all of it, and its space is free again after its last reader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Buffer {
    /// Its size, which may be zero.
    pub bytes: u64,
    /// For a weight, where it starts in its file. It is in the layout that its kernel reads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight_offset: Option<u64>,
    /// For a weight that is not in [`WEIGHTS_FILE`], its [`weight_file`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight_file: Option<String>,
}

impl Buffer {
    /// For a weight, the name of its file and where it starts in that file.
    pub fn weight(&self) -> Option<(&str, u64)> {
        Some((self.weight_file.as_deref().unwrap_or(WEIGHTS_FILE), self.weight_offset?))
    }
}
