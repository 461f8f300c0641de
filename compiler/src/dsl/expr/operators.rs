//! The operations that expressions are written with. Each checks its operands' types.

use std::ops;
use std::sync::Arc;

use kernym_format::DType;

use super::{Atom, Expr, Index, Kind};
use crate::dsl::{BinaryOp, Scalar, UnaryOp, compute_type};
use crate::size::Size;

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Self {
            self.unary(UnaryOp::$op)
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, other: impl Into<Self>) -> Self {
            self.binary(BinaryOp::$op, other.into())
        }
    )*};
}

impl Expr {
    /// The value of type `dtype` that is nearest to `value`.
    pub fn constant(value: f64, dtype: DType) -> Self {
        Self::scalar(Scalar::number(value, dtype), dtype)
    }

    unary_methods! {
        /// The absolute value.
        abs => Abs,
        /// The square root.
        sqrt => Sqrt,
        /// e to this power.
        exp => Exp,
        /// The natural logarithm.
        log => Log,
        /// The error function.
        erf => Erf,
        /// The hyperbolic tangent.
        tanh => Tanh,
        /// The sine.
        sin => Sin,
        /// The cosine.
        cos => Cos,
        /// Rounds down.
        floor => Floor,
        /// Rounds up.
        ceil => Ceil,
        /// Rounds to the nearest integer, ties to even.
        round => Round,
    }

    binary_methods! {
        /// This to the power `other`.
        pow => Pow,
        /// The greater of the two, or NaN if either is.
        max => Max,
        /// The lesser of the two, or NaN if either is.
        min => Min,
        /// Whether the two are equal.
        equals => Eq,
        /// Whether this is less than `other`.
        less_than => Lt,
        /// Whether this is at most `other`.
        at_most => Le,
    }

    /// Whether this is NaN.
    pub fn is_nan(&self) -> Self {
        !self.equals(self)
    }

    /// `then` where this boolean is true, else `otherwise`. Both are evaluated.
    pub fn select(&self, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        let (then, otherwise) = unify("select", then.into(), otherwise.into());
        match (self.dtype(), self.as_const()) {
            (DType::Bool, Some(known)) => {
                if known.int() != 0 {
                    then
                } else {
                    otherwise
                }
            }
            (DType::Bool, None) => {
                let dtype = then.dtype();
                Self::new(Kind::Select(self.clone(), then, otherwise), dtype)
            }
            (other, _) => self.or_mistake(format!("a condition must be bool, not {other}")),
        }
    }

    /// Converts to `dtype`. A float that is cast to an integer truncates and saturates. An integer
    /// that is cast to another integer type wraps.
    pub fn cast(&self, dtype: DType) -> Self {
        match self.kind() {
            Kind::Const(value) | Kind::Literal(value) => {
                let constant = Self::scalar(value.cast(self.dtype(), dtype), dtype);
                // A constant carries only its compute type (`f32` for a half). The cast is kept so
                // that a node made of this constant is still stored as `dtype`.
                if constant.dtype() == dtype {
                    constant
                } else {
                    Self::new(Kind::Cast(dtype, constant), DType::F32)
                }
            }
            _ if self.dtype() == dtype => self.clone(),
            _ => Self::new(Kind::Cast(dtype, self.clone()), compute_type(dtype)),
        }
    }

    /// The value of type `to` that has the same bits. The two types must be equally wide. This
    /// value's own type, `from`, is needed because an `f16` or a `bf16` is computed as an `f32`.
    pub fn bitcast(&self, from: DType, to: DType) -> Self {
        let value = if let Kind::Literal(_) = self.kind() { self.cast(from) } else { self.clone() };
        if value.dtype() != compute_type(from) {
            self.or_mistake(format!("`bitcast` is given {}, not {from}", value.dtype()))
        } else if from.bits() != to.bits() {
            let (own, other) = (from.bits(), to.bits());
            self.or_mistake(format!("cannot bitcast {from}, of {own} bits, to {to}, of {other}"))
        } else {
            Self::new(Kind::Bitcast { from, to, value }, compute_type(to))
        }
    }

    /// Uses this integer as an index into an axis of length `bound`. A negative one counts from
    /// the end. One that is out of range fails the run, with an error that mentions `what`.
    pub fn as_index(&self, bound: impl Into<Size>, what: &str) -> Index {
        let bound = bound.into();
        let value = match self.dtype() {
            dtype if dtype.is_float() || dtype == DType::Bool => {
                self.or_mistake(format!("an index must be an integer, not {dtype}"))
            }
            dtype if dtype.is_signed() => {
                let wide = self.cast(DType::I64);
                wide.less_than(0).select(&wide + bound, &wide)
            }
            _ => self.cast(DType::I64),
        };
        value.into_checked_index(bound, what)
    }

    /// This value divided by a count, in its own type.
    pub(crate) fn per(&self, count: Size) -> Self {
        self / Self::from(count).cast(self.dtype())
    }

    pub(crate) fn into_checked_index(self, bound: Size, what: &str) -> Index {
        let fault = format!("{what} is out of range for an axis of length {bound}");
        let value =
            if bound == 0 { self.or_mistake(fault) } else { self.checked(bound, fault.into()) };
        Atom::Data(value, bound).into()
    }

    pub(crate) fn checked(self, bound: Size, fault: Arc<str>) -> Self {
        match self.kind() {
            Kind::Index(index) if index.within(bound) => self,
            Kind::Const(value) if Index::from(value.int()).within(bound) => self,
            _ => Self::new(Kind::Checked { value: self, bound, fault }, DType::I64),
        }
    }

    pub(crate) fn unary(&self, op: UnaryOp) -> Self {
        let value = self.with_default_type();
        let dtype = value.dtype();
        if !op.accepts(dtype) {
            return self.or_mistake(format!("`{op}` is not defined on {dtype}"));
        }
        Self::new(Kind::Unary(op, value), dtype)
    }

    pub(crate) fn binary(&self, op: BinaryOp, other: Self) -> Self {
        let (a, b) = unify(op, self.clone(), other);
        let dtype = a.dtype();
        if !op.accepts(dtype) {
            return a.or_mistake(format!("`{op}` is not defined on {dtype}"));
        }
        match (op, b.as_const().map(Scalar::float)) {
            (BinaryOp::Pow, Some(2.0)) => &a * &a,
            (BinaryOp::Pow, Some(3.0)) => &a * &a * &a,
            (BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow, Some(1.0)) => a,
            _ => Self::new(Kind::Binary(op, a, b), if op.compares() { DType::Bool } else { dtype }),
        }
    }

    /// Gives an untyped literal its default type, `f32` or `i64`. Any other value is unchanged.
    pub(crate) fn with_default_type(&self) -> Self {
        match self.kind() {
            Kind::Literal(Scalar::Float(_)) => self.cast(DType::F32),
            Kind::Literal(Scalar::Int(_)) => self.cast(DType::I64),
            _ => self.clone(),
        }
    }

    /// A mistake with this `message`, unless `self` is one already: the first is the root cause.
    fn or_mistake(&self, message: String) -> Self {
        if matches!(self.kind(), Kind::Mistake(_)) { self.clone() } else { Self::mistake(message) }
    }
}

/// Converts a literal operand to the type of the other operand. If the types still differ, both
/// results are a mistake.
pub(in crate::dsl) fn unify(operation: impl std::fmt::Display, a: Expr, b: Expr) -> (Expr, Expr) {
    let adopt = |value: &Expr, other: &Expr| {
        let dtype = other.with_default_type().dtype();
        match value.kind() {
            Kind::Literal(number) if dtype.is_float() || number.float().fract() == 0.0 => {
                value.cast(dtype)
            }
            _ => value.with_default_type(),
        }
    };
    let a = adopt(&a, &b);
    let b = adopt(&b, &a);
    if a.dtype() == b.dtype() {
        return (a, b);
    }
    let message = format!("`{operation}` mixes {} and {}; cast one of them", a.dtype(), b.dtype());
    let mistake = if matches!(a.kind(), Kind::Mistake(_)) { a } else { b.or_mistake(message) };
    (mistake.clone(), mistake)
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self::new(Kind::Literal(Scalar::Float(value)), DType::F64)
    }
}

impl From<i64> for Expr {
    fn from(value: i64) -> Self {
        Self::new(Kind::Literal(Scalar::Int(value)), DType::I64)
    }
}

impl From<&Expr> for Expr {
    fn from(value: &Expr) -> Self {
        value.clone()
    }
}

/// A fixed size is a literal, and an open one is an `i64`.
impl From<Size> for Expr {
    fn from(size: Size) -> Self {
        size.as_int().map_or_else(|| Index::from(size).into(), Self::from)
    }
}

/// The index as an `i64`.
impl From<Index> for Expr {
    fn from(index: Index) -> Self {
        if let Some(value) = index.as_int() {
            return Self::scalar(Scalar::Int(value), DType::I64);
        }
        Self::new(Kind::Index(index), DType::I64)
    }
}

macro_rules! binary_operators {
    ($($name:ident $method:ident => $op:ident,)*) => {$(
        impl<T: Into<Expr>> ops::$name<T> for Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.binary(BinaryOp::$op, other.into())
            }
        }
        impl<T: Into<Expr>> ops::$name<T> for &Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.binary(BinaryOp::$op, other.into())
            }
        }
        impl ops::$name<Expr> for f64 {
            type Output = Expr;
            fn $method(self, other: Expr) -> Expr {
                Expr::from(self).binary(BinaryOp::$op, other)
            }
        }
    )*};
}
binary_operators! {
    Add add => Add,
    Sub sub => Sub,
    Mul mul => Mul,
    Div div => Div,
    Rem rem => Rem,
    BitAnd bitand => And,
    BitOr bitor => Or,
    BitXor bitxor => Xor,
    Shl shl => Shl,
    Shr shr => Shr,
}

macro_rules! unary_operators {
    ($($operand:ty),*) => {$(
        impl ops::Neg for $operand {
            type Output = Expr;
            fn neg(self) -> Expr {
                self.unary(UnaryOp::Neg)
            }
        }
        impl ops::Not for $operand {
            type Output = Expr;
            fn not(self) -> Expr {
                self.unary(UnaryOp::Not)
            }
        }
    )*};
}
unary_operators!(Expr, &Expr);
