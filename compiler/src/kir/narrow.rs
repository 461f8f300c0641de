//! Conversions to and from the narrow types, as integer operations.
//!
//! The kernel IR can only move a narrow value or take its bits. It has no cast of one.

use kernym_format::{DType, Minifloat};

use super::Val;

const F32_FRACTION_BITS: usize = 23;
const F32_BIAS: usize = 127;

/// Converts a narrow `value` to its widened type, which is exact.
pub(super) fn widen(value: Val) -> Val {
    let (dtype, byte) = (value.dtype(), value.bitcast(DType::U8));
    match Minifloat::of(dtype) {
        Some(format) => decode(byte.to(DType::U32), format),
        None if dtype == DType::F8E8M0 => {
            let code = byte.to(DType::U32);
            let power = (code << F32_FRACTION_BITS).bitcast(DType::F32);
            let least = power.like(0.5f64.powi(F32_BIAS as i32));
            code.eq(0xff).select(power.like(f64::NAN), code.eq(0).select(least, power))
        }
        None => (byte << (8 - dtype.bits())).to(dtype.widened()) >> (8 - dtype.bits()),
    }
}

/// Converts `value`, which is not narrow, to the narrow type `dtype`.
pub(super) fn narrow(value: Val, dtype: DType) -> Val {
    // An `f64` is rounded only once.
    let float = || if value.dtype() == DType::F64 { value } else { value.to(DType::F32) };
    let mask = (1usize << dtype.bits()) - 1;
    let code = match Minifloat::of(dtype) {
        Some(format) => encode(Fields::of(float()), format),
        None if dtype == DType::F8E8M0 => nearest_exponent(Fields::of(float())),
        None if value.dtype().is_float() => {
            let (least, most) = dtype.limits();
            float().to(DType::I32).max(least).min(most) & mask
        }
        None => value.to(DType::U8) & mask,
    };
    code.to(DType::U8).bitcast(dtype)
}

fn decode(code: Val, format: Minifloat) -> Val {
    let (sign, fraction_bits) = (usize::from(format.sign), usize::from(format.fraction_bits));
    let magnitude = code & (sign - 1);
    let rebias = (F32_BIAS - format.bias as usize) << F32_FRACTION_BITS;
    let normal = ((magnitude << (F32_FRACTION_BITS - fraction_bits)) + rebias).bitcast(DType::F32);
    let subnormal = magnitude.to(DType::I32).to(DType::F32) * format.decode(1);
    let mut value = magnitude.lt(1 << fraction_bits).select(subnormal, normal);
    if !format.has_negative_zero() {
        value = code.eq(sign).select(value.like(f64::NAN), value);
    } else if format.overflow > format.largest {
        value = magnitude.gt(usize::from(format.largest)).select(value.like(f64::NAN), value);
    }
    if format.has_infinity() {
        value = magnitude.eq(usize::from(format.overflow)).select(value.like(f64::INFINITY), value);
    }
    let sign = (code & sign) << (31 - sign.ilog2() as usize);
    (value.bitcast(DType::U32) | sign).bitcast(DType::F32)
}

/// An `f32` or an `f64`, taken apart.
struct Fields<'b> {
    magnitude: Val<'b>,
    /// The magnitude's bits.
    bits: Val<'b>,
    is_negative: Val<'b>,
    fraction_bits: usize,
    bias: usize,
}

impl<'b> Fields<'b> {
    fn of(value: Val<'b>) -> Self {
        let (unsigned, fraction_bits, bias) = match value.dtype() {
            DType::F64 => (DType::U64, 52, 1023),
            _ => (DType::U32, F32_FRACTION_BITS, F32_BIAS),
        };
        let (all, mask) = (value.bitcast(unsigned), (1 << (unsigned.bits() - 1)) - 1);
        let (bits, is_negative) = (all & mask, all.gt(mask));
        Self { magnitude: bits.bitcast(value.dtype()), bits, is_negative, fraction_bits, bias }
    }
}

fn encode(x: Fields, format: Minifloat) -> Val {
    let (sign, dropped) =
        (usize::from(format.sign), x.fraction_bits - usize::from(format.fraction_bits));
    let rebiased = x.bits - ((x.bias - format.bias as usize) << x.fraction_bits);
    let normal = round_off(rebiased, dropped).min(usize::from(format.overflow));
    // Just above `anchor`, floats are as far apart as the subnormals, so adding it rounds to one.
    let least_normal = 2f64.powi(1 - format.bias);
    let anchor = least_normal * 2f64.powi(dropped as i32);
    let subnormal = (x.magnitude + anchor).bitcast(x.bits.dtype()) & 0xff;
    let number = x.magnitude.lt(least_normal).select(subnormal, normal).to(DType::U32);
    let code = x.magnitude.eq(x.magnitude).select(number, usize::from(format.nan));
    let has_sign = match format.has_negative_zero() {
        true => x.is_negative,
        false => x.is_negative & (code & (sign - 1)).gt(0),
    };
    has_sign.select(code ^ sign, code)
}

/// The code of `f8e8m0` for the nearest power of two. Ties go up.
fn nearest_exponent(x: Fields) -> Val {
    let exponent = (x.bits + (1 << (x.fraction_bits - 1))) >> x.fraction_bits;
    let code = (exponent - (x.bias - F32_BIAS)).min(0xff);
    x.magnitude.lt(1.5 * 0.5f64.powi(F32_BIAS as i32)).select(code.like(0), code)
}

/// Drops the low `count` bits, rounding to nearest and ties to even.
pub(super) fn round_off(bits: Val, count: usize) -> Val {
    (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
}
