//! Sizes: integers that may depend on the dimensions that a model leaves open.
//!
//! A [`Size`] has no `<`, because for open sizes there are three different things to ask:
//!
//! - `a.is_at_most(b)` says whether that holds at every size. It suits an optimisation, which is
//!   skipped otherwise. `a == b` is of this kind too: it compares the formulas.
//! - `a.at_most(b)?` suits a branch that changes what the model means. See [`Question`].
//! - `a.example()` is a typical value. It suits a choice between ways that are all correct.

mod assume;
mod dims;
mod intern;
mod memo;
mod polynomial;
mod prove;
mod question;
#[cfg(test)]
mod tests;
mod text;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter::{Product, Sum};
use std::ops::{Add, AddAssign, Div, Mul, MulAssign, Neg, Rem, Sub};

pub(crate) use assume::{Assumptions, FoundDims, Variable, View, Wanted};
pub(crate) use dims::{Dim, MAX_DIM, OpenDims};
pub(crate) use polynomial::{Factor, Polynomial};
pub use question::Question;

use memo::{Operation, remembered};
pub(crate) use question::{fixed_shape, same_shape};

/// A model that computes a longer formula than this has its dimensions fixed.
const MAX_FACTORS: usize = 512;
/// A value of every dimension at which a formula shows whether it rises or falls.
const LARGE: i64 = 1 << 14;

/// An integer that is fixed, or a formula of open dimensions. It may be negative, as a stride or
/// an offset may. Arithmetic saturates, quotients round down, and remainders are never negative.
#[derive(Clone, Copy)]
pub struct Size(Repr);

#[derive(Clone, Copy)]
enum Repr {
    Fixed(i64),
    Open(&'static Open),
}

struct Open {
    dims: &'static OpenDims,
    polynomial: Polynomial,
    /// Made from the formula and not from an address, so that it is the same in every run.
    hash: u64,
}

impl Size {
    pub(crate) const ZERO: Self = Self::of(0);
    pub(crate) const ONE: Self = Self::of(1);

    pub(crate) const fn of(value: usize) -> Self {
        Self(Repr::Fixed(if value > i64::MAX as usize { i64::MAX } else { value as i64 }))
    }

    pub(crate) fn list(values: &[usize]) -> Vec<Self> {
        values.iter().map(|&value| Self::of(value)).collect()
    }

    pub(crate) fn new(dims: &'static OpenDims, polynomial: Polynomial) -> Self {
        static ALL: intern::Table<Open> = intern::Table::new();
        if let Some(constant) = polynomial.as_constant() {
            return constant.into();
        }
        let mut hasher = DefaultHasher::new();
        polynomial.hash(&mut hasher);
        let open = Open { dims, polynomial, hash: hasher.finish() };
        Self(Repr::Open(ALL.get(open)))
    }

    /// Its value, if it is fixed.
    pub(crate) fn as_int(self) -> Option<i64> {
        if let Repr::Fixed(value) = self.0 { Some(value) } else { None }
    }

    /// Its value, if it is fixed and not negative.
    pub(crate) fn known(self) -> Option<usize> {
        self.as_int()?.try_into().ok()
    }

    /// The value of a size that is known to be fixed, such as a weight's.
    #[track_caller]
    pub(crate) fn get(self) -> usize {
        self.known().unwrap_or_else(|| panic!("the size {self} is not a fixed count"))
    }

    /// Whether a coefficient may have saturated, or the formula has grown too long to work with.
    pub(crate) fn is_near_limit(self) -> bool {
        let polynomial = self.polynomial();
        let is_long = polynomial.nested_factors().len() > MAX_FACTORS;
        is_long || polynomial.terms().iter().any(|term| term.1.unsigned_abs() >= 1 << 62)
    }

    pub(crate) fn is_open(self) -> bool {
        self.as_int().is_none()
    }

    pub(crate) fn dims(self) -> Option<&'static OpenDims> {
        if let Repr::Open(open) = self.0 { Some(open.dims) } else { None }
    }

    /// The number of each found dimension that it depends on, in ascending order.
    pub(crate) fn found(self) -> Vec<usize> {
        let Repr::Open(Open { dims, polynomial, .. }) = self.0 else { return Vec::new() };
        if dims.dims.last().is_none_or(|last| last.found.is_none()) {
            return Vec::new();
        }
        polynomial.dims().into_iter().filter_map(|dim| dims.dims[dim].found).collect()
    }

    pub(crate) fn last_found(self) -> Option<usize> {
        self.found().pop()
    }

    /// Whether it depends on data, so that what is assumed about it cannot be mended by compiling again.
    pub(crate) fn is_found(self) -> bool {
        self.last_found().is_some()
    }

    /// One where it is positive, and otherwise zero.
    pub(crate) fn is_positive(self) -> Self {
        self.max(0).min(1)
    }

    /// One where it is zero, and otherwise zero.
    pub(crate) fn is_zero(self) -> Self {
        Self::ONE - self.max(-self).min(1)
    }

    /// The position of the dimension that it equals.
    pub(crate) fn as_dim(self) -> Option<usize> {
        let dims = self.dims()?;
        self.polynomial().dims().into_iter().find(|&dim| dims.size(dim) == self)
    }

    pub(crate) fn polynomial(self) -> Polynomial {
        match self.0 {
            Repr::Fixed(value) => value.into(),
            Repr::Open(open) => open.polynomial.clone(),
        }
    }

    /// Its value when each dimension has the value at its position in `values`.
    pub(crate) fn at(self, values: &[i64]) -> i64 {
        match self.0 {
            Repr::Fixed(value) => value,
            Repr::Open(open) => open.polynomial.at(&|dim| values[dim]),
        }
    }

    /// Its value at the example of each dimension, or zero if that is negative.
    pub(crate) fn example(self) -> usize {
        self.at_example().max(0) as usize
    }

    /// The same for a size that may be negative.
    pub(crate) fn at_example(self) -> i64 {
        match self.0 {
            Repr::Fixed(value) => value,
            Repr::Open(open) => open.polynomial.at(&|dim| open.dims.dims[dim].example),
        }
    }

    /// Replaces each dimension, by its position, and simplifies the result.
    pub(crate) fn substitute(self, dim: &dyn Fn(usize) -> Self) -> Self {
        match self.0 {
            Repr::Fixed(_) => self,
            Repr::Open(open) => Self::from_polynomial(&open.polynomial, dim),
        }
    }

    /// The value of `polynomial`, with `dim` giving the size of each dimension.
    pub(crate) fn from_polynomial(polynomial: &Polynomial, dim: &dyn Fn(usize) -> Self) -> Self {
        let inner = |polynomial| Self::from_polynomial(polynomial, dim);
        let mut sum = Self::ZERO;
        for (monomial, coefficient) in polynomial.terms() {
            let factors = monomial.factors().iter().map(|factor| match factor {
                Factor::Dim(position) => dim(*position),
                Factor::Div(a, b) => inner(a) / inner(b),
                Factor::Min(a, b) => inner(a).min(inner(b)),
                Factor::Max(a, b) => inner(a).max(inner(b)),
            });
            sum += factors.product::<Self>() * *coefficient;
        }
        sum
    }

    /// Whether it is at most `other` at every size.
    pub(crate) fn is_at_most(self, other: impl Into<Self>) -> bool {
        let difference = other.into() - self;
        match difference.0 {
            Repr::Fixed(gap) => gap >= 0,
            Repr::Open(gap) => {
                let prove = || usize::from(prove::is_nonnegative(&gap.polynomial, gap.dims)).into();
                remembered(Operation::IsAtMost, Self::ZERO, difference, prove) == 1
            }
        }
    }

    pub(crate) fn is_at_least(self, other: impl Into<Self>) -> bool {
        other.into().is_at_most(self)
    }

    pub(crate) fn is_less_than(self, other: impl Into<Self>) -> bool {
        Self::ONE.is_at_most(other.into() - self)
    }

    /// The quotient, if the division leaves nothing over at any size.
    pub(crate) fn exact_div(self, divisor: impl Into<Self>) -> Option<Self> {
        let divisor = divisor.into();
        let (quotient, rest) = (divisor != 0).then(|| self.div_rem(divisor))?;
        (rest == 0).then_some(quotient)
    }

    /// Whether it is a multiple of `divisor` at every size.
    pub(crate) fn is_multiple_of(self, divisor: impl Into<Self>) -> bool {
        self == 0 || self.exact_div(divisor).is_some()
    }

    /// Writes it as `quotient * divisor + rest`, with as little left in `rest` as the formulas
    /// allow. For open sizes, `rest` may be negative or exceed the divisor, which must not be zero.
    pub(crate) fn div_rem(self, divisor: Self) -> (Self, Self) {
        let dims = match (self.0, divisor.0) {
            (Repr::Fixed(a), Repr::Fixed(b)) => {
                return (a.wrapping_div_euclid(b).into(), a.wrapping_rem_euclid(b).into());
            }
            (Repr::Open(open), _) | (_, Repr::Open(open)) => open.dims,
        };
        let quotient = remembered(Operation::WholePart, self, divisor, || {
            let (quotient, rest) = self.polynomial().div_rem(&divisor.polynomial());
            let carry = divisor.as_int().map_or(0, |by| rest.constant().wrapping_div_euclid(by));
            Self::new(dims, quotient) + carry
        });
        (quotient, self - quotient * divisor)
    }

    /// One in place of a size that is never positive. It suits a divisor in a loop that is then empty.
    pub(crate) fn nonzero(self) -> Self {
        if self.is_at_most(0) { Self::ONE } else { self }
    }

    /// A common divisor, which is the greatest for fixed sizes.
    pub(crate) fn gcd(self, other: Self) -> Self {
        match (self.0, other.0) {
            (Repr::Fixed(a), Repr::Fixed(b)) => polynomial::gcd(a, b).into(),
            (Repr::Fixed(0), _) => other,
            (_, Repr::Fixed(0)) => self,
            _ => remembered(Operation::Gcd, self, other, || self.combine(other, Polynomial::gcd)),
        }
    }

    pub(crate) fn div_ceil(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + divisor - 1) / divisor
    }

    pub(crate) fn next_multiple_of(self, step: impl Into<Self>) -> Self {
        let step = step.into();
        self.div_ceil(step) * step
    }

    pub(crate) fn min(self, other: impl Into<Self>) -> Self {
        match other.into() {
            other if self.is_at_most(other) => self,
            other if other.is_at_most(self) => other,
            other => {
                self.combine(other, |a, b| Factor::Min(a.min(b).clone(), a.max(b).clone()).into())
            }
        }
    }

    pub(crate) fn max(self, other: impl Into<Self>) -> Self {
        match other.into() {
            other if self.is_at_most(other) => other,
            other if other.is_at_most(self) => self,
            other => {
                self.combine(other, |a, b| Factor::Max(a.min(b).clone(), a.max(b).clone()).into())
            }
        }
    }

    /// The quotient, rounded down. It means nothing at sizes where the divisor is not positive, so
    /// it is simplified as if the divisor were.
    fn quotient(self, divisor: Self) -> Self {
        match (self.as_int(), divisor.as_int()) {
            (Some(a), Some(b)) => polynomial::floor_div(a, b).into(),
            (_, Some(..=0)) => Self::ZERO,
            _ => remembered(Operation::Div, self, divisor, || self.open_quotient(divisor)),
        }
    }

    fn open_quotient(self, divisor: Self) -> Self {
        let (whole, rest) = self.div_rem(divisor);
        let least = divisor.polynomial().content();
        let is_below = |part: Self| part.is_less_than(least) || part.is_less_than(divisor);
        if rest.is_at_least(0) && is_below(rest) {
            return whole;
        }
        if rest.is_less_than(0) && is_below(-rest - 1) {
            return whole - 1;
        }
        whole + rest.reduced_quotient(divisor)
    }

    /// The same for a dividend from which no more multiples of the divisor can be taken.
    fn reduced_quotient(self, divisor: Self) -> Self {
        // `-a / b` is minus `a / b` rounded up, so that both ways to write a ceiling agree.
        let constant = self.polynomial().constant();
        if !divisor.is_open() && self.polynomial().at(&|_| LARGE) < constant.min(0) {
            return -(-self).div_ceil(divisor);
        }
        // `(a * g + r) / (b * g)` is `a / b` for `r` in `0..g`.
        let common = (self - constant).gcd(divisor);
        if common != 1 && common != divisor && common.is_at_least(0) {
            let (high, low) = self.div_rem(common);
            if low.is_at_least(0) && low.is_less_than(common) || low == 0 || low == -Self::ONE {
                return (high + low.min(0)) / (divisor / common);
            }
        }
        // `(a / b + c) / d` is `(a + b * c) / (b * d)`.
        if let (Some(dims), Some(factor @ Factor::Div(dividend, first))) =
            (self.dims(), self.polynomial().outermost_factor())
            && let (Some(first), (scale, rest)) =
                (first.as_constant(), self.polynomial().split(factor))
            && scale == 1.into()
        {
            return Self::new(dims, dividend + &rest.scaled(first)) / (divisor * first);
        }
        self.combine(divisor, |a, b| Factor::Div(a.clone(), b.clone()).into())
    }

    /// Applies `op` to two sizes of which at least one is open.
    fn combine(self, other: Self, op: impl FnOnce(&Polynomial, &Polynomial) -> Polynomial) -> Self {
        let dims = self.dims().or(other.dims()).expect("one of the two is open");
        debug_assert!(other.dims().is_none_or(|others| std::ptr::eq(dims, others)));
        Self::new(dims, op(&self.polynomial(), &other.polynomial()))
    }
}

impl PartialEq for Open {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.dims, other.dims) && self.polynomial == other.polynomial
    }
}

impl Eq for Open {}

/// Only for interning. One formula may be kept for many sets of dimensions.
impl Hash for Open {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.hash, std::ptr::from_ref(self.dims)).hash(state);
    }
}

impl PartialEq for Size {
    fn eq(&self, other: &Self) -> bool {
        match (self.0, other.0) {
            (Repr::Fixed(a), Repr::Fixed(b)) => a == b,
            (Repr::Open(a), Repr::Open(b)) => std::ptr::eq(a, b),
            _ => false,
        }
    }
}

impl Eq for Size {}

impl PartialEq<usize> for Size {
    fn eq(&self, other: &usize) -> bool {
        self.known() == Some(*other)
    }
}

impl Hash for Size {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self.0 {
            Repr::Fixed(value) => value.hash(state),
            Repr::Open(open) => open.hash.hash(state),
        }
    }
}

impl Default for Size {
    fn default() -> Self {
        Self::ZERO
    }
}

impl From<i64> for Size {
    fn from(value: i64) -> Self {
        Self(Repr::Fixed(value))
    }
}

/// For a literal, which is an `i32` where several types would do.
impl From<i32> for Size {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Size {
    fn from(value: usize) -> Self {
        Self::of(value)
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Self {
        *size
    }
}

macro_rules! ring_operators {
    ($($name:ident $method:ident => $fixed:ident, $identity:literal;)*) => {$(
        impl<T: Into<Size>> $name<T> for Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                let other = other.into();
                match (self.0, other.0) {
                    (Repr::Fixed(a), Repr::Fixed(b)) => a.$fixed(b).into(),
                    (_, Repr::Fixed($identity)) => self,
                    _ => remembered(Operation::$name, self, other, || self.combine(other, |a, b| a.$method(b))),
                }
            }
        }
    )*};
}

ring_operators! {
    Add add => saturating_add, 0;
    Sub sub => saturating_sub, 0;
    Mul mul => saturating_mul, 1;
}

impl<T: Into<Size>> Div<T> for Size {
    type Output = Size;

    fn div(self, divisor: T) -> Size {
        self.quotient(divisor.into())
    }
}

impl<T: Into<Size>> Rem<T> for Size {
    type Output = Size;

    fn rem(self, modulus: T) -> Size {
        let modulus = modulus.into();
        self - self / modulus * modulus
    }
}

impl Neg for Size {
    type Output = Size;

    fn neg(self) -> Size {
        Self::ZERO - self
    }
}

impl<T: Into<Size>> AddAssign<T> for Size {
    fn add_assign(&mut self, other: T) {
        *self = *self + other;
    }
}

impl<T: Into<Size>> MulAssign<T> for Size {
    fn mul_assign(&mut self, other: T) {
        *self = *self * other;
    }
}

impl<T: Into<Size>> Sum<T> for Size {
    fn sum<I: Iterator<Item = T>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Add::add)
    }
}

impl<T: Into<Size>> Product<T> for Size {
    fn product<I: Iterator<Item = T>>(sizes: I) -> Self {
        sizes.fold(Self::ONE, Mul::mul)
    }
}
