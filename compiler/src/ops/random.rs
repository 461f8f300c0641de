//! Random numbers. Each element's is a hash of a key and its position, so any schedule on any target
//! gives the same ones.

use std::f64::consts::TAU;

use kernym_format::DType;
use kernym_format::manifest::DRAWN_BITS;

use crate::dsl::{Expr, Index, compute_type};
use crate::size::Size;

/// The random numbers of one operator in one run.
#[derive(Clone, Copy)]
pub(crate) struct Generator {
    /// The numbers that the host has drawn.
    pub drawn: [Size; 2],
    /// Tells operators apart.
    pub salt: u64,
}

impl Generator {
    /// A number in `0..1`.
    pub fn uniform(self, position: &Index, dtype: DType) -> Expr {
        self.fraction(position, 0, dtype)
    }

    /// A number of the standard normal distribution, by the method of Box and Muller.
    pub fn normal(self, position: &Index, dtype: DType) -> Expr {
        let [radius, angle] = [0, 1].map(|part| self.fraction(position, part, compute_type(dtype)));
        ((1.0 - radius).log() * -2.0).sqrt() * (angle * TAU).cos()
    }

    /// It has no more bits than `dtype` holds, so that it is never rounded up to 1.
    fn fraction(self, position: &Index, part: i64, dtype: DType) -> Expr {
        let bits: i32 = match dtype {
            DType::Bf16 => 8,
            DType::F16 => 11,
            DType::F32 => 24,
            _ => 53,
        };
        let [high, low] = self.drawn.map(|it| Expr::from(it).cast(DType::U64));
        let key = mix(((high << i64::from(DRAWN_BITS)) | low) ^ word(self.salt));
        let counter = Expr::from(position.clone()).cast(DType::U64) * 2 + part;
        let hash = mix(key + counter * word(0x9e37_79b9_7f4a_7c15));
        (hash >> i64::from(64 - bits)).cast(compute_type(dtype)) * 0.5f64.powi(bits)
    }
}

fn word(bits: u64) -> Expr {
    Expr::from(bits.cast_signed()).cast(DType::U64)
}

/// SplitMix64's finaliser.
fn mix(mut state: Expr) -> Expr {
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)] {
        state = (&state ^ (&state >> shift)) * word(factor);
    }
    &state ^ (&state >> 31)
}
