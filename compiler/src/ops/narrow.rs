//! ONNX's casts to the narrow types, which differ from the DSL's for numbers that do not fit.

use kernym_format::DType;

use crate::dsl::Expr;

/// Which power of two a number becomes in `f8e8m0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rounding {
    Up,
    Down,
    Nearest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Narrowing {
    pub to: DType,
    /// Whether a float that is too large becomes the largest one, and not NaN or an infinity.
    pub saturate: bool,
    pub rounding: Rounding,
}

impl Narrowing {
    pub fn element(self, x: &Expr) -> Expr {
        let Self { to, saturate, .. } = self;
        if !to.is_float() && !x.dtype().is_float() {
            return x.cast(to);
        }
        let x = if x.dtype() == DType::F64 { x.clone() } else { x.cast(DType::F32) };
        let (least, most) = to.limits();
        match to {
            DType::F8E8M0 => self.power_of_two(&x.abs()),
            // ONNX leaves a float that is out of range undefined, and its reference gives zero.
            _ if !to.is_float() => {
                (Expr::from(least - 1.0).less_than(&x) & x.less_than(most + 1.0)).select(&x, 0)
            }
            _ if saturate => saturated(&x, to),
            _ => x,
        }
        .cast(to)
    }

    fn power_of_two(self, x: &Expr) -> Expr {
        let most = DType::F8E8M0.limits().1;
        let nearest = x.min(most).cast(DType::F8E8M0).cast(x.dtype());
        let rounded = match self.rounding {
            Rounding::Up => nearest.less_than(x).select(&nearest * 2.0, &nearest),
            Rounding::Down => x.less_than(&nearest).select(&nearest * 0.5, &nearest),
            Rounding::Nearest => x.clone(),
        };
        // As in ONNX's reference, an infinity becomes NaN even when numbers saturate.
        match self.saturate {
            true => x.less_than(f64::INFINITY).select(rounded.min(most), x),
            false => x.less_than(2.0 * most).select(rounded, x),
        }
    }
}

/// The float `x` within the range of `dtype`. Unlike `min` and `max`, it keeps a NaN's sign.
pub(super) fn saturated(x: &Expr, dtype: DType) -> Expr {
    let (least, most) = dtype.limits();
    x.less_than(least).select(least, Expr::from(most).less_than(x).select(most, x))
}
