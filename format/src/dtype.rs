//! Element types.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The type of a tensor's elements. All are little-endian; a `Bool` is one byte, 0 or 1.
///
/// The types from `F8E4M3Fn` on are [narrow](Self::is_narrow). Each of their elements has a byte to
/// itself. One of 4 or 2 bits is in the low bits, and the other bits mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    F8E4M3Fn,
    F8E4M3Fnuz,
    F8E5M2,
    F8E5M2Fnuz,
    F8E8M0,
    F4E2M1,
    I4,
    U4,
    I2,
    U2,
}

impl DType {
    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            _ => 1,
        }
    }

    /// How many of an element's bits hold its value. For a `Bool` that is all 8.
    pub fn bits(self) -> usize {
        match self {
            Self::F4E2M1 | Self::I4 | Self::U4 => 4,
            Self::I2 | Self::U2 => 2,
            _ => 8 * self.size(),
        }
    }

    /// Whether this is a float of at most 8 bits, or an integer of fewer. Such elements are moved
    /// and converted, but there is no arithmetic on them.
    pub fn is_narrow(self) -> bool {
        self.widened() != self
    }

    /// For a narrow type, the one of `F32`, `I8` and `U8` that holds its values. Else itself.
    pub fn widened(self) -> Self {
        match self {
            Self::F8E4M3Fn | Self::F8E4M3Fnuz | Self::F8E5M2 | Self::F8E5M2Fnuz => Self::F32,
            Self::F8E8M0 | Self::F4E2M1 => Self::F32,
            Self::I4 | Self::I2 => Self::I8,
            Self::U4 | Self::U2 => Self::U8,
            _ => self,
        }
    }

    /// The size in bytes of a dense tensor of this type, or `None` on overflow.
    pub fn bytes_for(self, shape: &[usize]) -> Option<usize> {
        shape.iter().try_fold(self.size(), |size, &dim| size.checked_mul(dim))
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self.widened(), Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed integer type.
    pub fn is_signed(self) -> bool {
        matches!(self.widened(), Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
