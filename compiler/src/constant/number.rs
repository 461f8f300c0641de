//! Arithmetic on one element of a constant that may depend on open sizes.
//!
//! Exporters also compute sizes in floats, as in `floor(h * 2.0)` or `ceil(h / 7)`. Such a float is
//! followed as a fraction, for as long as its type is known to round it harmlessly.
//!
//! A comparison of sizes is settled by an assumption, unless they depend on data. Its result is then a
//! formula that is 0 or 1.

use kernym_format::DType;

use crate::dsl::{BinaryOp, Scalar, UnaryOp};
use crate::size::{Question, Size};

type Answer<T> = Result<T, Question>;

/// A fixed float joins in if it is a multiple of one over this. Others have no short exact form.
const MAX_DENOMINATOR: f64 = 1024.0;

#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    Known(Scalar),
    Open(Fraction),
}

/// The denominator is positive. Unless it is a power of two, the float is only near this value.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fraction {
    numerator: Size,
    denominator: Size,
}

impl Fraction {
    fn new(numerator: Size, denominator: Size) -> Self {
        match numerator.exact_div(denominator) {
            Some(whole) => whole.into(),
            None => Self { numerator, denominator },
        }
    }

    fn question(self) -> Question {
        Question::Value(if self.numerator.is_open() { self.numerator } else { self.denominator })
    }

    /// Itself, if a float holds it with no rounding. A quotient may turn out to be whole.
    fn exact(self) -> Answer<Self> {
        if self.denominator.known().is_some_and(usize::is_power_of_two) {
            return Ok(self);
        }
        if self.denominator.is_open() {
            return Err(self.question());
        }
        self.numerator.divide(self.denominator)?.map(Self::from).ok_or(self.question())
    }

    fn truncated(self) -> Answer<Size> {
        let Self { numerator, denominator } = self;
        Ok(match denominator == 1 || numerator.is_at_least(0) {
            true => numerator / denominator,
            false if numerator.is_found() => {
                numerator.max(0) / denominator - (-numerator).max(0) / denominator
            }
            false if numerator.is_at_most(0) || !numerator.at_least(0)? => {
                numerator.div_ceil(denominator)
            }
            false => numerator / denominator,
        })
    }

    fn over(self, divisor: Self) -> Answer<Self> {
        let (above, below) =
            (self.numerator * divisor.denominator, self.denominator * divisor.numerator);
        match below {
            _ if below.at_least(1)? => Ok(Self::new(above, below)),
            _ if below.at_most(-1)? => Ok(Self::new(-above, -below)),
            _ => Err(self.question()),
        }
    }

    /// The numerators of the two over a common denominator, and that.
    fn with(self, other: Self) -> [Size; 3] {
        let common = self.denominator.max(other.denominator);
        let scaled = |it: Self| it.numerator * (common / it.denominator);
        [scaled(self), scaled(other), common]
    }
}

impl From<Size> for Fraction {
    fn from(numerator: Size) -> Self {
        Self { numerator, denominator: Size::ONE }
    }
}

impl Number {
    /// `size` as a number of `dtype`, which is known to hold it.
    pub fn of(size: Size, dtype: DType) -> Self {
        match size.as_int() {
            Some(value) => Self::Known(Scalar::Int(value).cast(DType::I64, dtype)),
            None => Self::Open(size.into()),
        }
    }

    pub fn known(&self) -> Answer<Scalar> {
        match self {
            Self::Known(scalar) => Ok(*scalar),
            Self::Open(fraction) => Err(fraction.question()),
        }
    }

    /// Its value as a size. A fraction that is fixed is truncated.
    pub fn size(&self) -> Answer<Size> {
        self.known().map(|it| it.int().into()).or_else(|_| self.whole())
    }

    /// Its value as a size, if it is a whole number.
    pub fn whole(&self) -> Answer<Size> {
        match *self {
            Self::Known(Scalar::Int(value)) => Ok(value.into()),
            Self::Known(Scalar::Float(value))
                if (value as i64 as f64).to_bits() == value.to_bits() =>
            {
                Ok((value as i64).into())
            }
            Self::Known(_) => Err(Question::Value(Size::ZERO)),
            Self::Open(fraction) if fraction.denominator == 1 => Ok(fraction.numerator),
            Self::Open(fraction) => Err(fraction.question()),
        }
    }

    /// Rounds it into `dtype`. An open number must be small enough to come through unharmed.
    pub fn fit(self, dtype: DType) -> Answer<Self> {
        let fraction = match self {
            Self::Known(scalar) => return Ok(Self::Known(scalar.fit(dtype))),
            Self::Open(fraction) => fraction,
        };
        let bits = match dtype {
            DType::I64 | DType::Bool => return Ok(self),
            _ if dtype.is_narrow() => return Err(fraction.question()),
            DType::F64 => 53,
            DType::F32 => 24,
            DType::F16 => 11,
            DType::Bf16 => 8,
            _ => (8 * dtype.size() - usize::from(dtype.is_signed())).min(60),
        };
        let most = (1i64 << bits) - 1;
        let least = if dtype.is_float() || dtype.is_signed() { -most } else { 0 };
        let Fraction { numerator, denominator } = fraction;
        let fits =
            numerator.at_most(most)? && numerator.at_least(least)? && denominator.at_most(most)?;
        if fits { Ok(self) } else { Err(fraction.question()) }
    }

    pub fn cast(self, from: DType, to: DType) -> Answer<Self> {
        match self {
            Self::Known(scalar) => Ok(Self::Known(scalar.cast(from, to))),
            Self::Open(it) if to == DType::Bool && it.numerator.is_found() => {
                Ok(Self::of(Size::ONE - it.numerator.is_zero(), to))
            }
            Self::Open(it) if to == DType::Bool => Ok(boolean(!it.numerator.equals(0)?)),
            Self::Open(_) if to.is_float() => self.fit(to),
            Self::Open(fraction) => Self::of(fraction.truncated()?, to).fit(to),
        }
    }

    pub fn unary(self, op: UnaryOp, dtype: DType) -> Answer<Self> {
        let fraction = match self {
            Self::Known(scalar) => return Ok(Self::Known(scalar.unary(op, dtype))),
            Self::Open(fraction) => fraction,
        };
        let Fraction { numerator, denominator } = fraction;
        let result = match op {
            UnaryOp::Neg => Fraction::new(-numerator, denominator),
            UnaryOp::Abs => Fraction::new(numerator.max(-numerator), denominator),
            UnaryOp::Not if dtype == DType::Bool => (Size::ONE - numerator).into(),
            UnaryOp::Floor => (numerator / denominator).into(),
            UnaryOp::Ceil => numerator.div_ceil(denominator).into(),
            UnaryOp::Round if denominator == 1 => fraction,
            _ => return Err(fraction.question()),
        };
        Self::from_fraction(result, dtype)
    }

    pub fn binary(self, op: BinaryOp, other: Self, dtype: DType) -> Answer<Self> {
        if let (Self::Known(a), Self::Known(b)) = (self, other) {
            return Ok(Self::Known(a.binary(op, b, dtype)));
        }
        let unknown = self.known().and(other.known()).expect_err("one of the two is open");
        let is_huge =
            |number: Self| dtype == DType::U64 && number.known().is_ok_and(|it| it.int() < 0);
        if is_huge(self) || is_huge(other) {
            return Err(unknown);
        }
        let (a, b) = (self.exact(unknown)?, other.exact(unknown)?);
        let [left, right, common] = a.with(b);
        let (gap, truth) = (right - left, |size| Ok(Self::of(size, DType::Bool)));
        let result = match op {
            BinaryOp::Eq if gap.is_found() => return truth(gap.is_zero()),
            BinaryOp::Lt if gap.is_found() => return truth(gap.is_positive()),
            BinaryOp::Le if gap.is_found() => return truth((gap + 1).is_positive()),
            BinaryOp::And if dtype == DType::Bool => return truth(left.min(right)),
            BinaryOp::Or if dtype == DType::Bool => return truth(left.max(right)),
            BinaryOp::Eq => return Ok(boolean(left.equals(right)?)),
            BinaryOp::Lt => return Ok(boolean(left.at_most(right - 1)?)),
            BinaryOp::Le => return Ok(boolean(left.at_most(right)?)),
            BinaryOp::Add => Fraction::new(left + right, common),
            BinaryOp::Sub => Fraction::new(left - right, common),
            BinaryOp::Min => Fraction::new(left.min(right), common),
            BinaryOp::Max => Fraction::new(left.max(right), common),
            BinaryOp::Mul => {
                Fraction::new(a.numerator * b.numerator, a.denominator * b.denominator)
            }
            BinaryOp::Div if dtype.is_float() => a.over(b)?,
            BinaryOp::Div => a.over(b)?.truncated()?.into(),
            BinaryOp::Rem => Fraction::new(left - a.over(b)?.truncated()? * right, common),
            _ => return Err(unknown),
        };
        // Sizes saturate where integers wrap, so a result near the limit cannot be trusted.
        if result.numerator.is_near_limit() {
            return Err(unknown);
        }
        Self::from_fraction(result, dtype)
    }

    fn from_fraction(fraction: Fraction, dtype: DType) -> Answer<Self> {
        match (fraction.numerator.as_int(), fraction.denominator.as_int()) {
            (Some(whole), Some(1)) => Ok(Self::of(whole.into(), dtype)),
            (Some(a), Some(b)) => Ok(Self::Known(Scalar::Float(a as f64 / b as f64))),
            _ => Self::Open(fraction).fit(dtype),
        }
    }

    fn exact(self, otherwise: Question) -> Answer<Fraction> {
        match self {
            Self::Open(fraction) => fraction.exact(),
            Self::Known(Scalar::Int(value)) => Ok(Size::from(value).into()),
            Self::Known(Scalar::Float(value)) => {
                let (numerator, denominator) = short_fraction(value).ok_or(otherwise)?;
                Ok(Fraction { numerator: numerator.into(), denominator: denominator.into() })
            }
        }
    }
}

/// `value` as a numerator and a small power of two, if it is exactly that.
pub(crate) fn short_fraction(value: f64) -> Option<(i64, i64)> {
    let powers =
        (0..).map(|bits| f64::from(1 << bits)).take_while(|&power| power <= MAX_DENOMINATOR);
    let mut fractions = powers.map(|power| (value * power, power));
    let (numerator, denominator) = fractions.find(|it| it.0.fract() == 0.0 && it.0.abs() < 1e15)?;
    Some((numerator as i64, denominator as i64))
}

fn boolean(value: bool) -> Number {
    Number::Known(Scalar::Int(value.into()))
}
