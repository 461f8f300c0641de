//! The codes of the narrow types, and tensors of them as ordinary numbers.

use crate::dtype::DType;
use crate::tensor::Tensor;

/// The layout of a narrow float that has a sign, an exponent and a fraction.
#[derive(Clone, Copy, Debug)]
pub struct Minifloat {
    /// The mask of the sign bit.
    pub sign: u8,
    /// How many bits the fraction has.
    pub fraction_bits: u8,
    /// The exponent's bias.
    pub bias: i32,
    /// The code of the largest finite number.
    pub largest: u8,
    /// The code that a larger number becomes: an infinity, a NaN or `largest`.
    pub overflow: u8,
    /// The code that a NaN becomes.
    pub nan: u8,
}

impl Minifloat {
    /// None for a type that is no narrow float, and for `f8e8m0`, which is only an exponent.
    pub fn of(dtype: DType) -> Option<Self> {
        let (sign, fraction_bits, bias, [largest, overflow, nan]) = match dtype {
            DType::F8E4M3Fn => (0x80, 3, 7, [0x7e, 0x7f, 0x7f]),
            DType::F8E4M3Fnuz => (0x80, 3, 8, [0x7f, 0x80, 0x80]),
            DType::F8E5M2 => (0x80, 2, 15, [0x7b, 0x7c, 0x7e]),
            DType::F8E5M2Fnuz => (0x80, 2, 16, [0x7f, 0x80, 0x80]),
            // It has no NaN. Like ml_dtypes, we make one a zero of the other sign.
            DType::F4E2M1 => (0x8, 1, 1, [0x7, 0x7, 0x8]),
            _ => return None,
        };
        Some(Self { sign, fraction_bits, bias, largest, overflow, nan })
    }

    /// If it has none, the code with only the sign bit is its NaN.
    pub fn has_negative_zero(self) -> bool {
        self.overflow != self.sign
    }

    /// Whether `overflow` is an infinity.
    pub fn has_infinity(self) -> bool {
        self.overflow > self.largest && self.overflow != self.nan
    }

    /// The number that `code` stands for. A NaN keeps its sign and its payload.
    pub fn decode(self, code: u8) -> f64 {
        let (magnitude, one) = (code & (self.sign - 1), 1 << self.fraction_bits);
        let (exponent, fraction) = (i32::from(magnitude / one), magnitude % one);
        let value = if magnitude > self.largest {
            let payload = u64::from(fraction) << (F64_FRACTION_BITS - self.fraction_bits);
            f64::from_bits(f64::INFINITY.to_bits() | payload)
        } else if code == self.sign && !self.has_negative_zero() {
            f64::NAN
        } else {
            let steps = if exponent == 0 { fraction } else { one + fraction };
            f64::from(steps) * self.step(exponent.max(1) - self.bias)
        };
        if code & self.sign == 0 { value } else { -value }
    }

    /// The code that is nearest to `value`. Ties go to even.
    pub fn encode(self, value: f64) -> u8 {
        let magnitude = if value.is_nan() {
            let top = (value.to_bits() >> (F64_FRACTION_BITS - self.fraction_bits)) as u8;
            let payload = top % (1 << self.fraction_bits);
            if self.has_infinity() && payload != 0 { self.overflow | payload } else { self.nan }
        } else {
            let value = value.abs().min(f32::MAX.into());
            let exponent = exponent_of(value.to_bits()).max(1 - self.bias);
            let steps = (value / self.step(exponent)).round_ties_even() as i32;
            let code = ((exponent + self.bias - 1) << self.fraction_bits) + steps;
            code.min(self.overflow.into()) as u8
        };
        let has_sign = self.has_negative_zero() || !magnitude.is_multiple_of(self.sign);
        if value.is_sign_negative() && has_sign { magnitude ^ self.sign } else { magnitude }
    }

    /// The distance between the numbers that have this exponent.
    fn step(self, exponent: i32) -> f64 {
        2f64.powi(exponent - i32::from(self.fraction_bits))
    }
}

const F64_FRACTION_BITS: u8 = 52;
const E8M0_BIAS: i32 = 127;

fn exponent_of(bits: u64) -> i32 {
    (bits >> F64_FRACTION_BITS) as i32 - 1023
}

impl DType {
    /// The least and the greatest finite value of this narrow type.
    #[doc(hidden)]
    pub fn limits(self) -> (f64, f64) {
        let all = u8::MAX >> (8 - self.bits());
        let (least, most) = match Minifloat::of(self) {
            Some(format) => (format.sign | format.largest, format.largest),
            None if self == Self::F8E8M0 => (0, all - 1),
            None if self.is_signed() => (all / 2 + 1, all / 2),
            None => (0, all),
        };
        (self.decode_narrow(least), self.decode_narrow(most))
    }

    /// The number that a byte of this narrow type holds.
    #[doc(hidden)]
    pub fn decode_narrow(self, code: u8) -> f64 {
        let spare = 8 - self.bits();
        match Minifloat::of(self) {
            Some(format) => format.decode(code),
            None if self == Self::F8E8M0 && code == u8::MAX => f64::NAN,
            None if self == Self::F8E8M0 => 2f64.powi(i32::from(code) - E8M0_BIAS),
            None if self.is_signed() => ((code << spare) as i8 >> spare).into(),
            None => (code << spare >> spare).into(),
        }
    }

    /// The byte that holds `value` in this narrow type. A float is rounded, and an integer wraps.
    #[doc(hidden)]
    pub fn encode_narrow(self, value: f64) -> u8 {
        match Minifloat::of(self) {
            Some(format) => format.encode(value),
            // The nearest power of two to the magnitude. Ties go up.
            None if self == Self::F8E8M0 => {
                let exponent = exponent_of(value.abs().to_bits() + (1 << (F64_FRACTION_BITS - 1)));
                (exponent + E8M0_BIAS).clamp(0, u8::MAX.into()) as u8
            }
            None => value as i64 as u8 & (u8::MAX >> (8 - self.bits())),
        }
    }
}

/// A number that a narrow type does not hold.
#[derive(Debug, thiserror::Error)]
#[error("{value} is not a value of {dtype}")]
pub struct Inexact {
    value: f32,
    dtype: DType,
}

impl Tensor {
    /// The same numbers in the [widened](DType::widened) type.
    pub fn widened(&self) -> Tensor {
        let (dtype, shape) = (self.dtype(), self.shape());
        let numbers = self.bytes().iter().map(|&code| dtype.decode_narrow(code));
        match dtype.widened() {
            _ if !dtype.is_narrow() => self.clone(),
            DType::I8 => Self::collect(shape, numbers.map(|number| number as i8)),
            DType::U8 => Self::collect(shape, numbers.map(|number| number as u8)),
            _ => Self::collect(shape, numbers.map(|number| number as f32)),
        }
    }

    /// The same numbers in the narrow type `dtype`, which must hold each of them exactly.
    ///
    /// # Panics
    ///
    /// If `dtype` is not narrow, or this tensor does not have its [widened](DType::widened) type.
    pub fn narrowed(&self, dtype: DType) -> Result<Tensor, Inexact> {
        assert!(dtype.is_narrow(), "{dtype} is not a narrow type");
        let encode = |value: f32| {
            let code = dtype.encode_narrow(value.into());
            let held = dtype.decode_narrow(code) as f32;
            let is_exact = held == value || (held.is_nan() && value.is_nan());
            if is_exact { Ok(code) } else { Err(Inexact { value, dtype }) }
        };
        let codes: Result<Vec<u8>, _> = match dtype.widened() {
            DType::I8 => self.elements::<i8>().map(f32::from).map(encode).collect(),
            DType::U8 => self.elements::<u8>().map(f32::from).map(encode).collect(),
            _ => self.elements::<f32>().map(encode).collect(),
        };
        Ok(Self::from_bytes(dtype, self.shape(), codes?).expect("each element has a byte"))
    }
}
