//! The integer arithmetic that gives a run its sizes.

use serde::{Deserialize, Serialize};

/// A position in [`Open::formulas`](super::Open::formulas).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SizeId(pub usize);

/// One step of arithmetic on the results of earlier steps. Results saturate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Formula {
    /// A constant.
    Number(i64),
    /// The value of the dimension at this position in [`Open::dims`](super::Open::dims).
    Dim(usize),
    /// The latest value of the size at this position in [`Open::found`](super::Open::found).
    Found(usize),
    /// A sum.
    Add(SizeId, SizeId),
    /// A product.
    Mul(SizeId, SizeId),
    /// A quotient, rounded down. It is zero if the divisor is not positive.
    Div(SizeId, SizeId),
    /// The lesser of two.
    Min(SizeId, SizeId),
    /// The greater of two.
    Max(SizeId, SizeId),
    /// The third if the first is at most the second, and otherwise the fourth.
    IfAtMost(SizeId, SizeId, SizeId, SizeId),
}

impl Formula {
    pub(super) fn operands(self) -> impl Iterator<Item = SizeId> {
        let (ids, count) = match self {
            Self::Number(_) | Self::Dim(_) | Self::Found(_) => ([SizeId(0); 4], 0),
            Self::Add(a, b)
            | Self::Mul(a, b)
            | Self::Div(a, b)
            | Self::Min(a, b)
            | Self::Max(a, b) => ([a, b, a, b], 2),
            Self::IfAtMost(a, b, c, d) => ([a, b, c, d], 4),
        };
        ids.into_iter().take(count)
    }
}
