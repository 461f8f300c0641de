//! Scalar values, and the meaning of each operation on them. The reference interpreter and the
//! kernel IR's interpreter both use these.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};
use kernym_format::DType;

/// A value whose type is known from its context. Booleans are 0 and 1; a `u64` keeps its bits.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scalar {
    Int(i64),
    Float(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UnaryOp {
    Neg,
    Abs,
    Not,
    Sqrt,
    Exp,
    Log,
    Erf,
    /// `1 - erf`, computed so that it stays accurate where the result is small.
    Erfc,
    Tanh,
    Sin,
    Cos,
    Floor,
    Ceil,
    /// Ties go to even.
    Round,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Integers truncate, and give 0 for a divisor of 0.
    Div,
    /// The result has the sign of the dividend.
    Rem,
    Pow,
    /// NaN on either side gives NaN.
    Max,
    Min,
    And,
    Or,
    Xor,
    /// A count past the type's width shifts everything out.
    Shl,
    Shr,
    Eq,
    Lt,
    Le,
}

/// How a reduction combines its terms. The order of the terms is up to the schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum; 0 if there are no terms.
    Sum,
    /// The product; 1 if there are no terms.
    Product,
    /// The greatest term, or NaN if any is NaN.
    Max,
    /// The least term, or NaN if any is NaN.
    Min,
}

/// The type in which elements of `dtype` are computed.
pub(crate) fn compute_type(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::Bf16) { DType::F32 } else { dtype }
}

impl UnaryOp {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            _ if dtype.is_narrow() => false,
            Self::Neg | Self::Abs => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

impl BinaryOp {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            _ if dtype.is_narrow() => false,
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::Shl | Self::Shr => !dtype.is_float() && dtype != DType::Bool,
            Self::Max | Self::Min | Self::Eq | Self::Lt | Self::Le => true,
            _ => dtype != DType::Bool,
        }
    }

    pub fn compares(self) -> bool {
        matches!(self, Self::Eq | Self::Lt | Self::Le)
    }
}

impl Reduction {
    pub(crate) fn combiner(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        }
    }

    pub(crate) fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::number(0.0, dtype),
            Self::Product => Scalar::number(1.0, dtype),
            Self::Max if dtype == DType::Bool => Scalar::Int(0),
            Self::Max => Scalar::number(f64::NEG_INFINITY, dtype),
            Self::Min => Scalar::number(f64::INFINITY, dtype),
        }
    }
}

impl Scalar {
    /// The value of type `dtype` that is nearest to `value`.
    pub fn number(value: f64, dtype: DType) -> Self {
        Self::Float(value).cast(DType::F64, dtype)
    }

    pub fn int(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    pub fn float(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Rounds or wraps into `dtype`.
    #[inline]
    pub fn fit(self, dtype: DType) -> Self {
        Self::from_bits(self.bits(dtype), dtype)
    }

    #[inline]
    pub fn bits(self, dtype: DType) -> u64 {
        match dtype {
            DType::F16 | DType::Bf16 | DType::F32 if self.float().is_nan() => {
                nan_bits(self.float(), dtype)
            }
            DType::F16 => f16::from_f32(self.float() as f32).to_bits().into(),
            DType::Bf16 => bf16::from_f32(self.float() as f32).to_bits().into(),
            DType::F32 => (self.float() as f32).to_bits().into(),
            DType::F64 => self.float().to_bits(),
            _ if dtype.is_float() => dtype.encode_narrow(self.float()).into(),
            _ => self.int() as u64 & (u64::MAX >> (64 - dtype.bits())),
        }
    }

    #[inline]
    pub fn from_bits(bits: u64, dtype: DType) -> Self {
        let spare = 64 - dtype.bits();
        let widened =
            |value: f64| Self::Float(if value.is_nan() { nan(bits, dtype) } else { value });
        match dtype {
            DType::F16 => widened(f16::from_bits(bits as u16).into()),
            DType::Bf16 => widened(bf16::from_bits(bits as u16).into()),
            DType::F32 => widened(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(bits)),
            DType::Bool => Self::Int((bits as u8 != 0).into()),
            _ if dtype.is_float() => Self::Float(dtype.decode_narrow(bits as u8)),
            _ if dtype.is_signed() => Self::Int((bits << spare) as i64 >> spare),
            _ => Self::Int((bits << spare >> spare) as i64),
        }
    }

    /// Reads element `position` of little-endian `bytes`.
    #[inline]
    pub fn read(bytes: &[u8], position: usize, dtype: DType) -> Self {
        let bits = match dtype.size() {
            1 => bytes[position].into(),
            2 => u16::from_le_bytes(bytes.as_chunks().0[position]).into(),
            4 => u32::from_le_bytes(bytes.as_chunks().0[position]).into(),
            _ => u64::from_le_bytes(bytes.as_chunks().0[position]),
        };
        Self::from_bits(bits, dtype)
    }

    #[inline]
    pub fn write(self, bytes: &mut [u8], position: usize, dtype: DType) {
        let bits = self.bits(dtype);
        match dtype.size() {
            1 => bytes[position] = bits as u8,
            2 => bytes.as_chunks_mut().0[position] = (bits as u16).to_le_bytes(),
            4 => bytes.as_chunks_mut().0[position] = (bits as u32).to_le_bytes(),
            _ => bytes.as_chunks_mut().0[position] = bits.to_le_bytes(),
        }
    }

    /// A float that is cast to an integer truncates and saturates. An integer wraps.
    pub fn cast(self, from: DType, to: DType) -> Self {
        let width = to.bits() as u32;
        match self {
            _ if to == DType::Bool => Self::Int((self.float() != 0.0).into()),
            Self::Int(_) if to.is_float() && to.is_narrow() => self.cast(from, DType::F32).fit(to),
            Self::Float(value)
                if value.is_nan() && to.is_float() && (from.is_narrow() || to.is_narrow()) =>
            {
                Self::Float(f64::NAN.copysign(value)).fit(to)
            }
            Self::Int(value) if to.is_float() && from == DType::U64 => {
                Self::Float(value as u64 as f64).fit(to)
            }
            Self::Float(value) if to.is_signed() => {
                Self::Int((value as i64).clamp(i64::MIN >> (64 - width), i64::MAX >> (64 - width)))
            }
            Self::Float(value) if !to.is_float() => {
                Self::Int((value as u64).min(u64::MAX >> (64 - width)) as i64)
            }
            _ => self.fit(to),
        }
    }

    /// The value of type `to` that has the bits of this one as a `from`.
    pub fn bitcast(self, from: DType, to: DType) -> Self {
        Self::from_bits(self.bits(from), to)
    }

    /// Applies `op` to a value of `dtype`. A float result is not yet rounded to `dtype`.
    pub fn unary(self, op: UnaryOp, dtype: DType) -> Self {
        match self {
            Self::Int(value) => Self::Int(match op {
                UnaryOp::Neg => value.wrapping_neg(),
                UnaryOp::Abs if dtype.is_signed() => value.wrapping_abs(),
                UnaryOp::Not if dtype == DType::Bool => value ^ 1,
                UnaryOp::Not => !value,
                _ => value,
            })
            .fit(dtype),
            Self::Float(value) => Self::Float(match op {
                UnaryOp::Neg => -value,
                UnaryOp::Abs => value.abs(),
                UnaryOp::Sqrt => value.sqrt(),
                UnaryOp::Exp => libm::exp(value),
                UnaryOp::Log => libm::log(value),
                UnaryOp::Erf => libm::erf(value),
                UnaryOp::Erfc => libm::erfc(value),
                UnaryOp::Tanh => libm::tanh(value),
                UnaryOp::Sin => libm::sin(value),
                UnaryOp::Cos => libm::cos(value),
                UnaryOp::Floor => value.floor(),
                UnaryOp::Ceil => value.ceil(),
                UnaryOp::Round => value.round_ties_even(),
                UnaryOp::Not => unreachable!("`not` does not accept floats"),
            }),
        }
    }

    /// Applies `op` to two values of `dtype`. A float result is not yet rounded to `dtype`.
    #[inline]
    pub fn binary(self, op: BinaryOp, other: Self, dtype: DType) -> Self {
        match self {
            Self::Float(a) => float_binary(op, a, other.float()),
            Self::Int(a) => {
                let widen = |value: i64| {
                    if dtype == DType::U64 { (value as u64).into() } else { value.into() }
                };
                let result = Self::Int(int_binary(op, widen(a), widen(other.int())) as i64);
                if op.compares() { result } else { result.fit(dtype) }
            }
        }
    }
}

/// How many more bits the fraction of an `f64` has than that of `dtype`, an `f32` or a half.
fn missing_fraction_bits(dtype: DType) -> u32 {
    f64::MANTISSA_DIGITS
        - match dtype {
            DType::F16 => f16::MANTISSA_DIGITS,
            DType::Bf16 => bf16::MANTISSA_DIGITS,
            _ => f32::MANTISSA_DIGITS,
        }
}

/// The NaN that has these bits in `dtype`. A conversion would make it quiet, which a bitcast shows.
fn nan(bits: u64, dtype: DType) -> f64 {
    let sign = bits >> (dtype.bits() - 1) << 63;
    let payload = (bits << missing_fraction_bits(dtype)) & (u64::MAX >> 1);
    f64::from_bits(sign | f64::INFINITY.to_bits() | payload)
}

/// The inverse of [`nan`].
fn nan_bits(value: f64, dtype: DType) -> u64 {
    let (missing, sign) = (missing_fraction_bits(dtype), 1 << (dtype.bits() - 1));
    let infinity = Scalar::Float(f64::INFINITY).bits(dtype);
    let magnitude = |value: f64| (value.to_bits() >> missing) & (sign - 1);
    let kept = if magnitude(value) == infinity { f64::NAN } else { value };
    magnitude(kept) | if value.is_sign_negative() { sign } else { 0 }
}

#[inline]
fn float_binary(op: BinaryOp, a: f64, b: f64) -> Scalar {
    Scalar::Float(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Pow => libm::pow(a, b),
        BinaryOp::Max if a > b || a.is_nan() => a,
        BinaryOp::Min if a < b || a.is_nan() => a,
        BinaryOp::Max | BinaryOp::Min => b,
        BinaryOp::Eq => return Scalar::Int((a == b).into()),
        BinaryOp::Lt => return Scalar::Int((a < b).into()),
        BinaryOp::Le => return Scalar::Int((a <= b).into()),
        _ => unreachable!("{op:?} does not accept floats"),
    })
}

#[inline]
fn int_binary(op: BinaryOp, a: i128, b: i128) -> i128 {
    let count = || if (0..64).contains(&b) { b } else { 64 };
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div => a.checked_div(b).unwrap_or(0),
        BinaryOp::Rem => a.checked_rem(b).unwrap_or(0),
        BinaryOp::Pow if b < 0 && a.abs() != 1 => 0,
        BinaryOp::Pow => (0..64).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
        }),
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl => a << count(),
        BinaryOp::Shr => a >> count(),
        BinaryOp::Eq => (a == b).into(),
        BinaryOp::Lt => (a < b).into(),
        BinaryOp::Le => (a <= b).into(),
    }
}

/// Scalars are equal when their bits are, so NaN equals itself and the two zeros differ.
impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            _ => false,
        }
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Int(value) => value.hash(state),
            Self::Float(value) => value.to_bits().hash(state),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if f64::from(value as f32) == value => {
                write!(f, "{:?}", value as f32)
            }
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

macro_rules! display_in_lower_case {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}
display_in_lower_case!(UnaryOp, BinaryOp, Reduction);
