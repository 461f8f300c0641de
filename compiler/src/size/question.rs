//! Questions about sizes whose answer decides what a model means.
//!
//! If the ranges do not settle a question, the import stops with it. The importer then makes an
//! assumption that settles it, and starts again.

use std::fmt;

use super::Size;

/// What could not be decided at compile time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// What is its value?
    Value(Size),
    /// Are the two equal?
    Equal(Size, Size),
    /// Is the first at most the second?
    AtMost(Size, Size),
    /// Are the two equal, or is one of them 1?
    Broadcast(Size, Size),
    /// Nothing is asked, but the import has learned something that changes what it has done so far.
    Again,
}

impl Size {
    /// Its value, for a use that cannot take an open size.
    pub(crate) fn fixed(self) -> Result<i64, Question> {
        self.as_int().ok_or(Question::Value(self))
    }

    /// The same for a size that is not negative, such as the length of an axis.
    pub(crate) fn fixed_count(self) -> Result<usize, Question> {
        self.known().ok_or(Question::Value(self))
    }

    /// An equation between found sizes may only be known as two facts, with the formulas left apart.
    fn is_same(self, other: Self) -> bool {
        self == other
            || ((self - other).is_found() && self.is_at_most(other) && other.is_at_most(self))
    }

    pub(crate) fn equals(self, other: impl Into<Self>) -> Result<bool, Question> {
        let other = other.into();
        if self.is_same(other) {
            return Ok(true);
        }
        let differs = self.is_less_than(other) || other.is_less_than(self);
        if differs { Ok(false) } else { Err(Question::Equal(self, other)) }
    }

    pub(crate) fn at_most(self, other: impl Into<Self>) -> Result<bool, Question> {
        let other = other.into();
        match (self.is_at_most(other), other.is_less_than(self)) {
            (false, false) => Err(Question::AtMost(self, other)),
            (holds, _) => Ok(holds),
        }
    }

    pub(crate) fn at_least(self, other: impl Into<Self>) -> Result<bool, Question> {
        other.into().at_most(self)
    }

    /// The quotient, if the divisor is positive and leaves nothing over.
    pub(crate) fn divide(self, divisor: impl Into<Self>) -> Result<Option<Self>, Question> {
        let divisor = divisor.into();
        if let Some(quotient) = self.exact_div(divisor) {
            return Ok(Some(quotient));
        }
        let quotient = self / divisor;
        Ok((divisor.at_least(1)? && self.equals(quotient * divisor)?).then_some(quotient))
    }

    /// The length that NumPy's broadcasting gives to two axes, if they suit each other.
    pub(crate) fn broadcast(self, other: Self) -> Result<Option<Self>, Question> {
        if self.is_same(other) || other == 1 {
            return Ok(Some(self));
        }
        if self == 1 {
            return Ok(Some(other));
        }
        let pairs = [(self, other), (self, Self::ONE), (other, Self::ONE)];
        let never = pairs.iter().all(|(a, b)| a.equals(b) == Ok(false));
        if never { Ok(None) } else { Err(Question::Broadcast(self, other)) }
    }
}

/// Whether two shapes are equal. It asks nothing if they surely differ along some axis.
pub(crate) fn same_shape(a: &[Size], b: &[impl Into<Size> + Copy]) -> Result<bool, Question> {
    let answers = || a.iter().zip(b).map(|(a, &b)| a.equals(b));
    if a.len() != b.len() || answers().any(|answer| answer == Ok(false)) {
        return Ok(false);
    }
    answers().find(Result::is_err).unwrap_or(Ok(true))
}

/// A shape for a use that cannot take open sizes.
pub(crate) fn fixed_shape(shape: &[Size]) -> Result<Vec<usize>, Question> {
    shape.iter().map(|size| size.fixed_count()).collect()
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(size) => write!(f, "the value of {size}"),
            Self::Equal(a, b) => write!(f, "whether {a} equals {b}"),
            Self::AtMost(a, b) => write!(f, "whether {a} is at most {b}"),
            Self::Broadcast(a, b) => write!(f, "how {a} and {b} broadcast"),
            Self::Again => f.write_str("too many sizes that a run finds"),
        }
    }
}
