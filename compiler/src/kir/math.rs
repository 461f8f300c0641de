//! The DSL's operations in terms of machine instructions. All lanes of a vector take the same path.
//!
//! `f32` results are within a few units in the last place. NaN and infinities behave as in libm.

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, LOG2_E, SQRT_2};

use kernym_format::DType;

use super::{Op, Val};
use crate::device::Features;
use crate::dsl::{BinaryOp, UnaryOp};

pub(crate) fn unary(op: UnaryOp, x: Val) -> Val {
    match op {
        UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Not | UnaryOp::Sqrt => x.unary(op),
        UnaryOp::Exp => exp(x),
        UnaryOp::Log => log(x),
        UnaryOp::Erf if x.dtype() == DType::F64 => erf_series(x),
        UnaryOp::Erf => ERF.apply(x),
        UnaryOp::Erfc => erfc(x),
        UnaryOp::Tanh if x.dtype() == DType::F64 => tanh_from_exp(x),
        UnaryOp::Tanh => TANH.apply(x),
        UnaryOp::Sin => sine(x, 0),
        UnaryOp::Cos => sine(x, 1),
        UnaryOp::Round => round(x),
        UnaryOp::Floor => floor(x),
        UnaryOp::Ceil => -floor(-x),
    }
}

pub(crate) fn binary<'b>(op: BinaryOp, a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let dtype = a.dtype();
    match op {
        BinaryOp::Pow if dtype.is_float() => pow(a.to(DType::F64), b.to(DType::F64)).to(dtype),
        BinaryOp::Pow => integer_pow(a, b),
        BinaryOp::Rem if dtype.is_float() => remainder(a, b),
        BinaryOp::Div | BinaryOp::Rem if !dtype.is_float() => integer_division(op, a, b),
        BinaryOp::Shl | BinaryOp::Shr => shift(op, a, b),
        _ => a.binary(op, b),
    }
}

/// How a float type lays out its bits.
struct Format {
    unsigned: DType,
    fraction_bits: usize,
    bias: usize,
    /// How many terms of a Taylor series reach its precision on a reduced argument.
    terms: usize,
}

impl Format {
    fn of(x: Val) -> Self {
        match x.dtype() {
            DType::F64 => Self { unsigned: DType::U64, fraction_bits: 52, bias: 1023, terms: 14 },
            _ => Self { unsigned: DType::U32, fraction_bits: 23, bias: 127, terms: 8 },
        }
    }

    /// Every float from here up is an integer.
    fn integers_from(&self) -> f64 {
        2f64.powi(self.fraction_bits as i32)
    }

    /// Adding this rounds a small number to an integer, and leaves it in the low bits.
    fn rounder(&self) -> f64 {
        1.5 * self.integers_from()
    }
}

fn polynomial<'b>(x: Val<'b>, coefficients: impl DoubleEndedIterator<Item = f64>) -> Val<'b> {
    let terms = coefficients.rev().map(|coefficient| x.like(coefficient));
    terms.reduce(|sum, coefficient| sum.mul_add(x, coefficient)).unwrap_or(x.like(0.0))
}

fn inverse_factorial(n: usize) -> f64 {
    (1..=n).map(|factor| factor as f64).product::<f64>().recip()
}

fn with_sign_of<'b>(magnitude: Val<'b>, sign: Val<'b>) -> Val<'b> {
    let bits = Format::of(sign).unsigned;
    let sign_bit = sign.bitcast(bits) ^ sign.abs().bitcast(bits);
    (magnitude.bitcast(bits) | sign_bit).bitcast(sign.dtype())
}

/// Keeps a NaN.
fn clamp(x: Val, limit: f64) -> Val {
    let below = x.gt(limit).select(x.like(limit), x);
    below.lt(-limit).select(x.like(-limit), below)
}

fn round(x: Val) -> Val {
    let limit = Format::of(x).integers_from();
    x.abs().lt(limit).select(with_sign_of(x.abs() + limit - limit, x), x)
}

fn floor(x: Val) -> Val {
    let nearest = round(x);
    nearest.gt(x).select(nearest - 1.0, nearest)
}

/// `1 / x`, for an `x` that is zero or normal. Exact division on a GPU may call a subroutine.
pub(crate) fn reciprocal(x: Val) -> Val {
    match x.builder.device.has(Features::FAST_RECIPROCAL) {
        true => x.apply(Op::FastReciprocal),
        false => x.like(1.0) / x,
    }
}

/// The greater of two `f32` with equal lanes. If one is NaN, it may be either.
pub(crate) fn greater<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    match a.builder.device.has(Features::MAX_NUM) {
        true => a.apply(|a| Op::MaxNum(a, b.id)),
        false => a.gt(b).select(a, b),
    }
}

/// `2^x` in `f32`, on a device with [`Features::FAST_EXP2`].
pub(crate) fn fast_exp2(x: Val) -> Val {
    x.apply(Op::FastExp2)
}

pub(crate) fn exp(x: Val) -> Val {
    if x.builder.device.has(Features::FAST_EXP2) && x.dtype() == DType::F32 {
        return fast_exp2(x * LOG2_E);
    }
    let format = Format::of(x);
    let x = clamp(x, 1.5 * LN_2 * format.bias as f64);
    let rounded = x.mul_add(LOG2_E, format.rounder());
    let n = rounded - format.rounder();
    // ln 2 is taken off in two parts; the first is short, so its product with n is exact.
    let (high, low) = (0.693_145_751_953_125, 1.428_606_820_309_417_3e-6);
    let r = n.mul_add(-low, n.mul_add(-high, x));
    let series = polynomial(r, (0..format.terms).map(inverse_factorial));
    // 2^n is applied in two halves, each a normal number, so the ends of the range come out right.
    let rounder = x.like(format.rounder()).bitcast(format.unsigned);
    let exponents = rounded.bitcast(format.unsigned) - rounder + 2 * format.bias;
    let [first, second] = [exponents >> 1, exponents - (exponents >> 1)];
    series
        * (first << format.fraction_bits).bitcast(x.dtype())
        * (second << format.fraction_bits).bitcast(x.dtype())
}

/// [`exp`] in half the instructions, for an `f32` that is NaN or at most zero, as in a softmax. A
/// subnormal result may be flushed to zero.
pub(crate) fn exp_of_negative(x: Val) -> Val {
    let format = Format::of(x);
    let lowest = -LN_2 * format.bias as f64;
    let x = x.lt(lowest).select(x.like(lowest), x);
    // The low bits are then the exponent of 2^n with its bias, and zero at the lowest.
    let rounder = format.rounder() + format.bias as f64;
    let rounded = x.mul_add(LOG2_E, rounder);
    let series = polynomial((rounded - rounder).mul_add(-LN_2, x), (0..7).map(inverse_factorial));
    series * (rounded.bitcast(format.unsigned) << format.fraction_bits).bitcast(x.dtype())
}

fn log(x: Val) -> Val {
    let format = Format::of(x);
    let subnormal = x.lt(2f64.powi(1 - format.bias as i32));
    let bits = subnormal.select(x * format.integers_from(), x).bitcast(format.unsigned);
    let fraction =
        (bits & ((1 << format.fraction_bits) - 1)) | (format.bias << format.fraction_bits);
    let fraction = fraction.bitcast(x.dtype());
    let bias = subnormal.select(x.like(format.bias + format.fraction_bits), format.bias);
    let exponent = (bits >> format.fraction_bits).to(DType::I32).to(x.dtype()) - bias;
    let halve = fraction.gt(SQRT_2);
    let (m, exponent) =
        (halve.select(fraction * 0.5, fraction), halve.select(exponent + 1.0, exponent));
    // log m = 2 atanh s
    let s = (m - 1.0) / (m + 1.0);
    let series = polynomial(s * s, (0..format.terms - 2).map(|k| 2.0 / (2 * k + 1) as f64));
    let finite = exponent.mul_add(LN_2, s * series);
    let special =
        x.eq(0.0).select(x.like(f64::NEG_INFINITY), x.lt(0.0).select(x.like(f64::NAN), x));
    (x.gt(0.0) & x.lt(f64::INFINITY)).select(finite, special)
}

/// An odd function that tends to ±1, as `x P(x²) / Q(x²)`.
///
/// The coefficients are a minimax fit of the relative error, which is under 3e-8, up to the point
/// from which the function rounds to 1 in `f32`.
struct Sigmoidal<const N: usize> {
    saturation: f64,
    numerator: [f64; N],
    denominator: [f64; N],
}

const ERF: Sigmoidal<6> = Sigmoidal {
    saturation: 3.92,
    numerator: [
        1.128379146,
        0.1904073918,
        5.274885033e-2,
        3.765658171e-3,
        2.84883915e-4,
        2.050083454e-6,
    ],
    denominator: [1.0, 0.5020768981, 0.1141094987, 1.496929859e-2, 1.162546014e-3, 3.809173794e-5],
};

const TANH: Sigmoidal<5> = Sigmoidal {
    saturation: 9.02,
    numerator: [0.999999979, 0.1337971702, 3.49403351e-3, 2.058346545e-5, 1.331905245e-8],
    denominator: [1.0, 0.4671303226, 2.58710691e-2, 3.283091188e-4, 7.762010969e-7],
};

impl<const N: usize> Sigmoidal<N> {
    fn apply<'b>(&self, x: Val<'b>) -> Val<'b> {
        let square = x * x;
        let numerator = x * polynomial(square, self.numerator.into_iter());
        let denominator = polynomial(square, self.denominator.into_iter());
        let quotient = match x.builder.device.has(Features::FAST_RECIPROCAL) {
            true => numerator * denominator.apply(Op::FastReciprocal),
            false => numerator / denominator,
        };
        clamp(x.abs().gt(self.saturation).select(x, quotient), 1.0)
    }
}

/// erf x = 2/√π · e^(-x²) · Σ 2ⁿ x²ⁿ⁺¹ / (2n + 1)!!, whose terms never cancel.
fn erf_series(x: Val) -> Val {
    let b = x.builder;
    let x = clamp(x, 6.0);
    let (term, sum) = (b.variable(x), b.variable(x));
    b.repeat(120, 0, |n| {
        term.set(term.get() * (x * x * 2.0) / (n * 2 + 3).to(DType::I64).to(x.dtype()));
        sum.set(sum.get() + term.get());
    });
    clamp(sum.get() * exp(-(x * x)) * FRAC_2_SQRT_PI, 1.0)
}

/// `erfc(t) / (u e^(-t²))` as a polynomial in `u = 1 / (1 + t/2)`. It is a minimax fit whose relative
/// error starts at 3e-7 and, like that of rounding `t²`, grows to 1e-5 where the result underflows.
const ERFC: [f64; 7] =
    [0.28236006, 0.277010518, 0.285304169, 0.0261949023, 0.407495986, -0.370798497, 0.0924330938];

fn erfc(x: Val) -> Val {
    let t = x.abs();
    let tail = if x.dtype() == DType::F64 {
        // Laplace's continued fraction converges quickly from where the difference would cancel.
        let fraction = x.builder.variable(t);
        x.builder.repeat(64, 0, |n| {
            let depth = (x.builder.index(64) - n).to(DType::I64).to(x.dtype());
            fraction.set(t + depth * 0.5 / fraction.get());
        });
        let far = exp(-(t * t)) * (FRAC_2_SQRT_PI / 2.0) / fraction.get();
        t.gt(2.0).select(far, x.like(1.0) - erf_series(t))
    } else {
        let u = reciprocal(t.mul_add(0.5, 1.0));
        let gaussian = match x.builder.device.has(Features::FAST_EXP2) {
            true => exp(-(t * t)),
            false => exp_of_negative(-(t * t)),
        };
        gaussian * u * polynomial(u, ERFC.into_iter())
    };
    x.lt(0.0).select(x.like(2.0) - tail, tail)
}

/// `log2 Φ(-t)` for `t ≥ 0`, where Φ is the normal distribution function. It is a minimax fit that
/// keeps GELU's error under a tenth of a unit in the last place of an `f16`, and it falls forever.
const LOG_NORMAL_TAIL: [f64; 6] =
    [-1.00012059, -1.14917654, -0.464120301, -0.0482374226, 5.82729263e-3, -3.20508745e-4];

/// GELU of an `f32`, for a result that is rounded to a half. It takes half the instructions.
pub(crate) fn gelu_for_half(x: Val) -> Val {
    let tail = polynomial(x.abs(), LOG_NORMAL_TAIL.into_iter()).apply(Op::FastExp2);
    x * x.lt(0.0).select(tail, x.like(1.0) - tail)
}

fn tanh_from_exp(x: Val) -> Val {
    let t = clamp(x, 20.0) * 2.0;
    let series = t * polynomial(t, (1..16).map(inverse_factorial));
    let expm1 = t.abs().lt(0.5).select(series, exp(t) - 1.0);
    expm1 / (expm1 + 2.0)
}

/// The fraction of 2/π, 24 bits at a time.
const TWO_OVER_PI: [u32; 48] = [
    0xA2F983, 0x6E4E44, 0x1529FC, 0x2757D1, 0xF534DD, 0xC0DB62, 0x95993C, 0x439041, 0xFE5163,
    0xABDEBB, 0xC561B7, 0x246E3A, 0x424DD2, 0xE00649, 0x2EEA09, 0xD1921C, 0xFE1DEB, 0x1CB129,
    0xA73EE8, 0x8235F5, 0x2EBB44, 0x84E99C, 0x7026B4, 0x5F7E41, 0x3991D6, 0x398353, 0x39F49C,
    0x845F8B, 0xBDF928, 0x3B1FF8, 0x97FFDE, 0x05980F, 0xEF2F11, 0x8B5A0A, 0x6D1F6D, 0x367ECF,
    0x27CB09, 0xB74F46, 0x3F669E, 0x5FEA2D, 0x7527BA, 0xC7EBE5, 0xF17B3D, 0x0739F7, 0x8A5292,
    0xEA6BFB, 0x5FB11F, 0x8D5D08,
];

/// Payne and Hanek's reduction: `x · 2/π` modulo 4 in `f64`, as a sum and that sum's rounding error.
fn quarter_turns_modulo_four(x: Val) -> (Val, Val) {
    let (b, is_double, x) = (x.builder, x.dtype() == DType::F64, x.to(DType::F64));
    // Each part is short enough for its product with a digit to be exact, and the digits reach
    // well past the type's largest value.
    let (parts, digits) = if is_double {
        let high = ((x.bitcast(DType::U64) >> 27) << 27).bitcast(DType::F64);
        (vec![b.variable(high), b.variable(x - high)], TWO_OVER_PI.len())
    } else {
        (vec![b.variable(x)], 9)
    };
    let [sum, error] = [0.0; 2].map(|zero| b.variable(x.like(zero).splat(x.lanes())));
    b.repeat(digits, 0, |step| {
        let digit = (0..digits).fold(x.lane(0).like(0.0), |other, at| {
            step.eq(at).select(other.like(f64::from(TWO_OVER_PI[at])), other)
        });
        for part in &parts {
            part.set(part.get() * 2f64.powi(-24));
            let product = part.get() * digit;
            let (before, term) = (sum.get(), product - round(product * 0.25) * 4.0);
            let after = before + term;
            let added = after - before;
            error.set(error.get() + ((before - (after - added)) + (term - added)));
            sum.set(after);
        }
    });
    (sum.get(), error.get())
}

/// Splits `x` into `n · π/2 + r`. Gives an integer whose two low bits are `n`'s, and `r`.
fn reduce_angle(x: Val) -> (Val, Val) {
    let (b, wide) = (x.builder, x.to(DType::F64));
    let rounder = Format::of(wide).rounder();
    let rounded = wide.mul_add(FRAC_2_PI, rounder);
    let n = rounded - rounder;
    let high = f64::from(FRAC_PI_2 as f32);
    let low = (FRAC_PI_2 - high) + 6.123_233_995_736_766e-17;
    let rest = n.mul_add(-low, n.mul_add(-high, wide));
    let (turns, angle) = (b.variable(rounded), b.variable(rest));
    // Past this size, two parts of π/2 are too few.
    let is_large = x.abs().gt(if x.dtype() == DType::F64 { 1e6 } else { 1e8 });
    let lanes = (0..x.lanes().next_power_of_two()).map(|lane| lane % x.lanes());
    b.when(is_large.shuffle(lanes).fold_lanes(|a, b| a | b), || {
        let (sum, error) = quarter_turns_modulo_four(x);
        let nearest = sum + rounder;
        turns.set(is_large.select(nearest, rounded));
        angle.set(is_large.select((sum - (nearest - rounder) + error) * FRAC_PI_2, rest));
    });
    (turns.get().bitcast(DType::U64), angle.get().to(x.dtype()))
}

/// sin(x + quarter_turns · π/2).
fn sine(x: Val, quarter_turns: usize) -> Val {
    let (n, r) = reduce_angle(x);
    let series = |first: usize| {
        let coefficient = |k: usize| (-1f64).powi(k as i32) * inverse_factorial(2 * k + first);
        polynomial(r * r, (0..Format::of(x).terms / 2 + 2).map(coefficient))
    };
    let quadrant = n + quarter_turns;
    let value = (quadrant & 1).eq(0).select(r * series(1), series(0));
    (quadrant & 2).eq(0).select(value, -value)
}

fn pow<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let magnitude = exp(y * log(x.abs()));
    let is_integer = |value: Val<'b>| round(value).eq(value);
    let odd = is_integer(y) & !is_integer(y * 0.5);
    let signed = odd.select(with_sign_of(magnitude, x), magnitude);
    let undefined = x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !is_integer(y);
    let is_one = y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & y.abs().eq(f64::INFINITY));
    is_one.select(x.like(1.0), undefined.select(x.like(f64::NAN), signed))
}

/// Long division, which is exact: each step takes off the divisor times a power of two.
fn remainder<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let (b, format, lanes) = (x.builder, Format::of(x), x.lanes().max(y.lanes()));
    let (dividend, divisor) = (x.abs().splat(lanes), y.abs().splat(lanes));
    let binades = 2 * format.bias + format.fraction_bits;
    let (rest, step) = (b.variable(dividend), b.variable(divisor));
    b.repeat(binades, 0, |_| {
        let doubled = step.get() * 2.0;
        step.set(doubled.gt(dividend).select(step.get(), doubled));
    });
    b.repeat(binades, 0, |_| {
        let (now, by) = (rest.get(), step.get());
        rest.set(now.lt(by).select(now, now - by));
        step.set(by.gt(divisor).select(by * 0.5, by));
    });
    let defined = dividend.lt(f64::INFINITY) & divisor.gt(0.0);
    defined.select(with_sign_of(rest.get(), x), f64::NAN)
}

fn integer_pow<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let b = x.builder;
    let power = b.variable(x.like(1).splat(y.lanes()));
    let width = 8 * x.dtype().size();
    b.repeat(width, 0, |step| {
        let bit = (y >> (b.index(width - 1) - step).to(DType::I64).to(y.dtype())) & 1;
        power.set(power.get() * power.get() * bit.eq(1).select(x, 1));
    });
    (y.lt(0) & !x.abs().eq(1)).select(x.like(0), power.get())
}

/// Avoids the two divisions that trap: by zero, and of the smallest integer by -1.
fn integer_division<'b>(op: BinaryOp, x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let by_minus_one = if y.dtype().is_signed() { y.eq(-1.0) } else { y.builder.boolean(false) };
    let special = y.eq(0) | by_minus_one;
    let result = x.binary(op, special.select(y.like(1), y));
    if op == BinaryOp::Rem { result } else { special.select(x * y, result) }
}

fn shift<'b>(op: BinaryOp, x: Val<'b>, count: Val<'b>) -> Val<'b> {
    let last = 8 * x.dtype().size() - 1;
    let too_far = count.lt(0) | count.gt(last);
    let shifted = x.binary(op, too_far.select(count.like(last), count));
    if op == BinaryOp::Shr && x.dtype().is_signed() {
        shifted
    } else {
        too_far.select(x.like(0), shifted)
    }
}
