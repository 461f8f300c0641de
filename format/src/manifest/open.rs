//! How an artifact with open dimensions changes with their values.
//!
//! The rest of the manifest describes such an artifact at one example of those values. This part
//! gives each number that can change as a formula.

use std::ops::Range;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Formula, FoundSize, Launch, SizeId, Step};

/// The part of a manifest that describes open dimensions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Open {
    /// The dimensions that a call is free to choose.
    pub dims: Vec<OpenDim>,
    /// Every size that the other fields refer to.
    pub formulas: Vec<Formula>,
    /// What the dimensions must satisfy, beside their ranges and the shapes of the inputs.
    pub conditions: Vec<Condition>,
    /// Each relation, multiple or fixed dimension that a node needs, as a sentence that names it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assumptions: Vec<String>,
    /// Each of [`Manifest::dims`](super::Manifest::dims).
    pub named: IndexMap<String, SizeId>,
    /// The shape of each input.
    pub inputs: Vec<Vec<SizeId>>,
    /// The shape of each output.
    pub outputs: Vec<Vec<SizeId>>,
    /// The bytes of each buffer.
    pub buffers: Vec<SizeId>,
    /// One for each kernel.
    pub kernels: Vec<OpenKernel>,
    /// The sizes that get their values during a run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub found: Vec<FoundSize>,
    /// What a run does, if it does more than launch each kernel once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
}

/// A dimension whose value each call takes from the shape of an input.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenDim {
    /// The model's name for it.
    pub name: String,
    /// Its least value.
    pub low: usize,
    /// Its greatest value.
    pub high: usize,
    /// The position of that input.
    pub input: usize,
    /// The axis of that input.
    pub axis: usize,
}

/// Something that the compiler assumed about the dimensions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// This must not be negative.
    pub size: SizeId,
    /// The assumption and its reason, as a sentence for an error message.
    pub message: String,
}

/// How a kernel changes with the dimensions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenKernel {
    /// They have the same symbol and the same buffers. On the CPU there is exactly one.
    pub bodies: Vec<OpenBody>,
    /// The position in `bodies` of the one to launch. Each is correct at every size.
    pub selection: SizeId,
    /// The shape of each of [`Work::reads`](super::Work::reads).
    pub reads: Vec<Vec<SizeId>>,
    /// The shape of each of [`Work::writes`](super::Work::writes).
    pub writes: Vec<Vec<SizeId>>,
    /// [`Work::flops`](super::Work::flops).
    pub flops: SizeId,
    /// [`Work::bytes`](super::Work::bytes).
    pub bytes: SizeId,
}

/// One way to compute a kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenBody {
    /// As [`Kernel::body`](super::Kernel::body).
    pub body: usize,
    /// As [`KernelInfo::schedule`](super::KernelInfo::schedule).
    pub schedule: String,
    /// Its launch at the example.
    pub launch: Launch,
    /// The launch's units or blocks. There is at least one, even if the kernel writes nothing.
    pub count: SizeId,
    /// On the CPU, the launch's scratch memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scratch_bytes: Option<SizeId>,
    /// The arguments that follow the fault word. On the CPU each is an `i64` in the array of
    /// pointers. On CUDA each is a parameter that holds the low 32 bits.
    pub sizes: Vec<SizeId>,
    /// As [`Kernel::faults`](super::Kernel::faults).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<String>,
}

impl Open {
    /// The value of each formula, given that of each dimension. Found sizes have their examples.
    /// The manifest must be valid.
    pub fn evaluate(&self, dims: &[usize]) -> Vec<i64> {
        let mut values = Vec::with_capacity(self.formulas.len());
        self.evaluate_into(dims, &self.found_examples(), &mut values);
        values
    }

    pub(super) fn found_examples(&self) -> Vec<i64> {
        self.found.iter().map(|it| it.example).collect()
    }

    pub(super) fn evaluate_into(&self, dims: &[usize], found: &[i64], values: &mut Vec<i64>) {
        values.clear();
        for formula in &self.formulas {
            let get = |id: SizeId| values[id.0];
            values.push(match *formula {
                Formula::Number(number) => number,
                Formula::Dim(dim) => dims[dim].try_into().unwrap_or(i64::MAX),
                Formula::Found(position) => found[position],
                Formula::Add(a, b) => get(a).saturating_add(get(b)),
                Formula::Mul(a, b) => get(a).saturating_mul(get(b)),
                Formula::Div(a, b) if get(b) > 0 => get(a).div_euclid(get(b)),
                Formula::Div(..) => 0,
                Formula::Min(a, b) => get(a).min(get(b)),
                Formula::Max(a, b) => get(a).max(get(b)),
                Formula::IfAtMost(a, b, then, otherwise) => {
                    get(if get(a) <= get(b) { then } else { otherwise })
                }
            });
        }
    }

    /// For each formula, the last of [`found`](Self::found) that it depends on.
    pub fn last_found(&self) -> Vec<Option<usize>> {
        let mut last: Vec<Option<usize>> = Vec::with_capacity(self.formulas.len());
        for formula in &self.formulas {
            last.push(match *formula {
                Formula::Found(found) => Some(found),
                _ => formula.operands().filter_map(|id| last[id.0]).max(),
            });
        }
        last
    }

    /// The steps of each loop.
    pub fn loops(&self) -> impl Iterator<Item = Range<usize>> {
        self.steps.iter().enumerate().filter_map(|(position, step)| match *step {
            Step::Jump { to } if to <= position => Some(to..position + 1),
            _ => None,
        })
    }
}
