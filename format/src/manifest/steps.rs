//! Runs that the host steers: sizes that depend on data, branches and loops.
//!
//! Such a run follows a list of steps. A step that gives a size its value comes before every kernel
//! that takes that size, so each stretch of kernels can be planned when it is reached.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Manifest, SizeId};
use crate::dtype::DType;

/// The bits of each size that [`Step::Draw`] gives a value.
pub const DRAWN_BITS: u32 = 30;

/// A size that gets its value during a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FoundSize {
    /// What shapes and messages call it.
    pub name: String,
    /// Where it comes from, such as "the count of node 3 (NonZero)".
    pub origin: String,
    /// Its least value, which may be negative.
    pub low: i64,
    /// Its greatest value.
    pub high: i64,
    /// Its value at the manifest's example.
    pub example: i64,
    /// What it must equal. That is itself, unless a node needs it to follow other sizes.
    pub size: SizeId,
    /// That node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// One step of a run. Sizes are positions in [`Open::found`](super::Open::found), and a jump leads to the position of a
/// step or to the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Step {
    /// Launches these kernels in order.
    Launch { kernels: Range<usize> },
    /// Waits for the kernels, and takes sizes from the integers of a buffer. There is an entry for
    /// each element, which is empty if that one is not needed.
    Read { buffer: usize, dtype: DType, sizes: Vec<Option<usize>> },
    /// Gives each size the model's next [random number](drawn).
    Draw { sizes: Vec<usize> },
    /// Gives sizes the values of formulas, and makes the first buffer of each pair stand for the
    /// memory of the second. All are read before any is changed.
    Assign { sizes: Vec<(usize, SizeId)>, buffers: Vec<(usize, usize)> },
    /// Adds the bytes of one buffer to the end of another.
    Append { to: usize, from: usize },
    /// Jumps unless the condition is positive.
    JumpUnless { condition: SizeId, to: usize },
    /// Jumps. Only this step may jump backwards.
    Jump { to: usize },
}

impl Step {
    /// The sizes that it gives values.
    pub fn found(&self) -> Vec<usize> {
        match self {
            Self::Read { sizes, .. } => sizes.iter().flatten().copied().collect(),
            Self::Draw { sizes } => sizes.clone(),
            Self::Assign { sizes, .. } => sizes.iter().map(|it| it.0).collect(),
            _ => Vec::new(),
        }
    }

    /// The buffers that it reads or changes, through `manifest`'s kernels too.
    pub fn buffers(&self, manifest: &Manifest) -> Vec<usize> {
        match self {
            Self::Launch { kernels } => {
                let kernels = manifest.kernels[kernels.clone()].iter();
                kernels.flat_map(|it| it.reads.iter().chain(&it.writes)).copied().collect()
            }
            Self::Read { buffer, .. } => vec![*buffer],
            Self::Assign { buffers, .. } => buffers.iter().flat_map(|&(a, b)| [a, b]).collect(),
            Self::Append { to, from } => vec![*to, *from],
            _ => Vec::new(),
        }
    }
}

/// The random number at `position` in the sequence that `seed` starts, by SplitMix64.
pub fn drawn(seed: u64, position: u64) -> i64 {
    let mut state = seed.wrapping_add((position + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)] {
        state = (state ^ (state >> shift)).wrapping_mul(factor);
    }
    (state >> (u64::BITS - DRAWN_BITS)).cast_signed()
}

/// The size that the `bytes` of one integer give. Exporters write the ends of `i64` for "no limit",
/// and those become the ends of `i32`, which no axis reaches.
pub fn size_of_element(bytes: &[u8], dtype: DType) -> i64 {
    let is_negative = dtype.is_signed() && bytes.last().is_some_and(|top| *top >= 0x80);
    let mut wide = [if is_negative { 0xff } else { 0 }; size_of::<i64>()];
    wide[..bytes.len()].copy_from_slice(bytes);
    match i64::from_le_bytes(wide) {
        value if dtype == DType::Bool => (value != 0).into(),
        ..0 if !is_negative => i64::MAX,
        value if value.unsigned_abs() >= i64::MAX.cast_unsigned() => {
            value.signum() * i64::from(i32::MAX)
        }
        value => value,
    }
}

impl Manifest {
    /// The steps of a run. There are none if it just launches each kernel once, in order.
    pub fn steps(&self) -> &[Step] {
        self.open.as_ref().map_or(&[], |open| &open.steps)
    }

    /// Whether the shape of some output is known only after a run.
    pub fn finds_output_shapes(&self) -> bool {
        self.open.as_ref().filter(|open| !open.found.is_empty()).is_some_and(|open| {
            let last = open.last_found();
            open.outputs.iter().flatten().any(|id| last[id.0].is_some())
        })
    }
}
