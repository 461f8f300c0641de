//! The CPU's dot products of narrow numbers, a few of which fill each 32-bit lane.

use kernym_format::DType;

use super::{Op, Val};
use crate::device::Features;
use crate::dsl::Scalar;

/// What the lanes of a dot product hold. Integer sums wrap, and never saturate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Dot {
    /// Needs AVX-512 BF16, which takes a subnormal number for zero.
    Bf16Pairs,
    ShortPairs,
    /// Unsigned on the left and signed on the right. Needs AVX-512 VNNI.
    ByteQuads,
    /// The same bytes, but each pair is added to its own half of the sum, as an `i16`. The one
    /// exception to wrapping is that a pair's own total saturates. Needs AVX2.
    BytePairs,
}

impl Dot {
    /// The types of the left factor, the right factor and the sum.
    pub fn types(self) -> [DType; 3] {
        match self {
            Self::Bf16Pairs => [DType::Bf16, DType::Bf16, DType::F32],
            Self::ShortPairs => [DType::I16, DType::I16, DType::I32],
            Self::ByteQuads => [DType::U8, DType::I8, DType::I32],
            Self::BytePairs => [DType::U8, DType::I8, DType::U32],
        }
    }

    /// What a device needs for it.
    pub fn feature(self) -> Features {
        match self {
            Self::Bf16Pairs => Features::DOT_BF16,
            Self::ShortPairs => Features::DOT_I16,
            Self::ByteQuads => Features::DOT_I8,
            Self::BytePairs => Features::DOT_I8_PAIRS,
        }
    }

    /// How many numbers a lane holds.
    pub fn group(self) -> usize {
        size_of::<u32>() / self.types()[0].size()
    }

    /// One lane's result.
    pub(super) fn evaluate(self, left: Scalar, right: Scalar, sum: Scalar) -> Scalar {
        let [left_type, right_type, _] = self.types();
        let number = |word: Scalar, n, dtype| Scalar::read(&word.int().to_le_bytes(), n, dtype);
        if self == Self::BytePairs {
            let product = |n| number(left, n, left_type).int() * number(right, n, right_type).int();
            let half = |at: usize| {
                let pair = (product(2 * at) + product(2 * at + 1)).clamp(-0x8000, 0x7fff);
                (number(sum, at, DType::I16).int() + pair) & 0xffff
            };
            return Scalar::Int(half(0) | half(1) << 16);
        }
        (0..self.group()).fold(sum, |sum, n| {
            match (number(left, n, left_type), number(right, n, right_type)) {
                (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(sum.int() + a * b),
                (a, b) => Scalar::Float(a.float().mul_add(b.float(), sum.float())),
            }
        })
    }
}

impl Val<'_> {
    /// Adds to `sum` the dot product of each lane of two vectors of `u32` that fill a register.
    pub fn dot_add(self, dot: Dot, other: Self, sum: Self) -> Self {
        sum.apply(|sum| Op::DotAdd(dot, self.id, other.id, sum))
    }
}
