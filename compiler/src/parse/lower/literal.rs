//! Numbers that have no type yet, and how they get one.

use kernym_format::DType;

use crate::dsl::{Expr, Index, Scalar, compute_type};
use crate::parse::diagnostic::ParseResult;
use crate::parse::source::Span;
use crate::size::{Question, Size};

/// A number that does not depend on the elements of any tensor.
#[derive(Clone)]
pub(super) enum Number {
    Known(Scalar),
    /// A whole number that is open.
    Size(Size),
    /// An `f64` that the kernel computes from open sizes, of which this is one.
    Real(Expr, Size),
}

impl From<Size> for Number {
    fn from(size: Size) -> Self {
        size.as_int().map_or(Self::Size(size), |value| Self::Known(Scalar::Int(value)))
    }
}

impl Number {
    /// Its value, for a use that cannot take an open size.
    pub fn known(&self) -> Result<Scalar, Question> {
        match self {
            Self::Known(number) => Ok(*number),
            Self::Size(open) | Self::Real(_, open) => Err(Question::Value(*open)),
        }
    }

    pub fn as_size(&self) -> Option<Size> {
        match self {
            Self::Known(Scalar::Int(value)) => Some((*value).into()),
            Self::Size(size) => Some(*size),
            _ => None,
        }
    }

    pub fn open_size(&self) -> Option<Size> {
        if let Self::Size(open) | Self::Real(_, open) = self { Some(*open) } else { None }
    }

    /// The type that it has if there is no typed operand to take one from.
    pub fn default_type(&self) -> DType {
        if self.as_size().is_some() { DType::I64 } else { DType::F32 }
    }

    /// Its value as `dtype`, with no check that it fits.
    pub fn cast(&self, dtype: DType) -> Expr {
        let open = match self {
            Self::Known(number) => return Expr::scalar(number.cast(DType::I64, dtype), dtype),
            Self::Size(size) => Index::from(*size).into(),
            Self::Real(value, _) => value.clone(),
        };
        open.cast(dtype).cast(compute_type(dtype))
    }

    /// Converts it to `dtype`. It may be rounded, but wrapping or truncating it is an error.
    pub fn convert(&self, dtype: DType, span: Span) -> ParseResult<Expr> {
        let fits = |size: Size| {
            let most = (1i64 << (dtype.bits() - usize::from(dtype.is_signed())).min(62)) - 1;
            let least = if dtype.is_signed() { -most - 1 } else { 0 };
            Ok(dtype != DType::Bool
                && (dtype == DType::I64 || (size.at_least(least)? && size.at_most(most)?)))
        };
        match self {
            _ if dtype.is_float() => {}
            Self::Size(size) if span.ask(fits(*size))? => {}
            _ => check_literal(span.ask(self.known())?, dtype, span)?,
        }
        Ok(self.cast(dtype))
    }
}

fn check_literal(number: Scalar, dtype: DType, span: Span) -> ParseResult<()> {
    let value = number.cast(DType::I64, dtype);
    let refuse = |help| Err(span.error(format!("{number} is not a value of {dtype}")).help(help));
    match number {
        _ if dtype == DType::Bool => refuse("write `true` or `false`, or cast the other side"),
        Scalar::Int(whole) if value == number && (whole >= 0 || dtype.is_signed()) => Ok(()),
        Scalar::Int(_) => refuse("cast the other side to a wider type, as in `i64(x)`"),
        Scalar::Float(_) => refuse("cast the other side, as in `f32(x)`"),
    }
}
