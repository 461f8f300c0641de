//! Moves values between the types that they are stored in and computed in.
//!
//! Where the device has no instruction for a conversion, LLVM would call a library function. A
//! kernel must call nothing, so those conversions are written out as integer operations.

use kernym_format::DType;

use super::narrow::{self, round_off};
use super::{Builder, Element, Val};
use crate::device::Features;
use crate::dsl::compute_type;

impl Builder {
    /// The type that elements of `dtype` are loaded and stored as.
    pub fn storage_type(&self, dtype: DType) -> DType {
        match dtype {
            DType::Bool => DType::U8,
            DType::F16 if !self.device.has(Features::F16_CONVERSION) => DType::U16,
            DType::Bf16 if !self.device.has(Features::BF16_CONVERSION) => DType::U16,
            _ => dtype,
        }
    }
}

impl Val<'_> {
    pub fn to(self, dtype: DType) -> Self {
        match self.dtype() {
            own if own != dtype && own.is_narrow() => narrow::widen(self).to(dtype),
            own if own != dtype && dtype.is_narrow() => narrow::narrow(self, dtype),
            _ => self.cast(Element::Data(dtype)),
        }
    }

    /// From a stored `dtype` to the type that it is computed in.
    pub fn decode(self, dtype: DType) -> Self {
        let value = match (dtype, self.dtype()) {
            (DType::Bf16, DType::U16) => (self.to(DType::U32) << 16).bitcast(DType::F32),
            (DType::F16, DType::U16) => decode_f16(self.to(DType::U32)),
            _ => self.to(compute_type(dtype)),
        };
        if compute_type(dtype) != dtype && self.dtype() == self.builder.storage_type(dtype) {
            self.builder.decoded.borrow_mut().insert((value.id.0, dtype), self.id);
        }
        value
    }

    /// Converts to `dtype`, as it is stored.
    pub fn encode(self, dtype: DType) -> Self {
        // A half that was only moved keeps its bits. Converting it back could change a NaN's.
        if let Some(&id) = self.builder.decoded.borrow().get(&(self.id.0, dtype)) {
            return Self { id, ..self };
        }
        let value = self.to(compute_type(dtype));
        match (dtype, self.builder.storage_type(dtype)) {
            (DType::Bf16, DType::U16) => encode_bf16(value).to(DType::U16),
            (DType::F16, DType::U16) => encode_f16(value).to(DType::U16),
            (_, stored) => value.to(stored),
        }
    }

    /// Takes the bits of a `from` for a `to`. Both values are as they are computed.
    pub fn reinterpret(self, from: DType, to: DType) -> Self {
        let (bits, stored) = (self.encode(from), self.builder.storage_type(to));
        if bits.dtype() == stored { bits } else { bits.bitcast(stored) }.decode(to)
    }

    /// Converts to `dtype`, as it is computed.
    pub fn round_to(self, dtype: DType) -> Self {
        if compute_type(dtype) == dtype { self.to(dtype) } else { self.encode(dtype).decode(dtype) }
    }
}

const F32_INFINITY: usize = 0x7f80_0000;

fn decode_f16(bits: Val) -> Val {
    let shifted = (bits & 0x7fff) << 13;
    // Multiplying corrects the exponent's bias, and also normalises subnormal numbers.
    let finite = (shifted.bitcast(DType::F32) * 2f64.powi(112)).bitcast(DType::U32);
    let magnitude = (bits & 0x7c00).eq(0x7c00).select(shifted | F32_INFINITY, finite);
    (magnitude | ((bits & 0x8000) << 16)).bitcast(DType::F32)
}

fn encode_f16(value: Val) -> Val {
    let magnitude = value.abs();
    let bits = magnitude.bitcast(DType::U32);
    // Just above 0.5, f32 values are as far apart as f16's subnormals, so adding 0.5 rounds to one.
    let subnormal = (magnitude + 0.5).bitcast(DType::U32) - 0.5f32.to_bits() as usize;
    let normal = round_off(bits - (112 << 23), 13).min(0x7c00);
    let finite = magnitude.lt(2f64.powi(-14)).select(subnormal, normal);
    bits.gt(F32_INFINITY).select(bits.like(0x7e00), finite)
        | ((value.bitcast(DType::U32) >> 16) & 0x8000)
}

fn encode_bf16(value: Val) -> Val {
    let bits = value.bitcast(DType::U32);
    value.eq(value).select(round_off(bits, 16), (bits >> 16) | 0x40)
}
