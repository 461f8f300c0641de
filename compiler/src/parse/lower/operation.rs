//! The elementwise operators and functions, which mean the same in a task and in a graph.

use kernym_format::DType;

use super::literal::Number;
use crate::dsl::{BinaryOp, Expr, Kind, UnaryOp, compute_type};
use crate::ops::{Function, activation, math};
use crate::parse::diagnostic::{ParseResult, pluralize};
use crate::parse::source::Span;
use crate::parse::syntax::{DTYPES, Name, Operator, dtype_named};

#[derive(Clone, Copy)]
pub(super) enum Operation {
    /// A function that is an operator of the graph, so that rewrites can match it.
    Primitive(Function),
    /// A formula, with the word that stands for it in symbols.
    Unary(&'static str, fn(Expr) -> Expr),
    Binary(&'static str, fn(Expr, Expr) -> Expr),
}

const fn unary(op: UnaryOp) -> Operation {
    Operation::Primitive(Function::Unary(op))
}

const fn binary(op: BinaryOp) -> Operation {
    Operation::Primitive(Function::Binary(op))
}

const FUNCTIONS: [(&str, Operation); 25] = [
    ("abs", unary(UnaryOp::Abs)),
    ("sqrt", unary(UnaryOp::Sqrt)),
    ("exp", unary(UnaryOp::Exp)),
    ("log", unary(UnaryOp::Log)),
    ("erf", unary(UnaryOp::Erf)),
    ("tanh", unary(UnaryOp::Tanh)),
    ("sin", unary(UnaryOp::Sin)),
    ("cos", unary(UnaryOp::Cos)),
    ("floor", unary(UnaryOp::Floor)),
    ("ceil", unary(UnaryOp::Ceil)),
    ("round", unary(UnaryOp::Round)),
    ("max", binary(BinaryOp::Max)),
    ("min", binary(BinaryOp::Min)),
    ("bit_not", unary(UnaryOp::Not)),
    ("bit_and", binary(BinaryOp::And)),
    ("bit_or", binary(BinaryOp::Or)),
    ("bit_xor", binary(BinaryOp::Xor)),
    ("shift_left", binary(BinaryOp::Shl)),
    ("shift_right", binary(BinaryOp::Shr)),
    ("is_nan", Operation::Primitive(Function::IsNan)),
    ("relu", Operation::Primitive(Function::Relu)),
    ("sigmoid", Operation::Primitive(Function::Sigmoid)),
    ("silu", Operation::Primitive(Function::Silu)),
    ("gelu", Operation::Primitive(Function::Gelu)),
    ("gelu_tanh", Operation::Primitive(Function::GeluTanh)),
];

/// Functions that are defined by a formula. Their name is also their word in symbols.
const COMPOSITES: [Operation; 7] = [
    Operation::Unary("sign", math::sign),
    Operation::Unary("log1p", math::log1p),
    Operation::Unary("expm1", math::expm1),
    Operation::Unary("tan", math::tan),
    Operation::Unary("atan", math::atan),
    Operation::Unary("softplus", activation::softplus),
    Operation::Binary("leaky_relu", activation::leaky_relu),
];

fn functions() -> impl Iterator<Item = (&'static str, Operation)> {
    let named = |operation| match operation {
        Operation::Unary(name, _) | Operation::Binary(name, _) => Some((name, operation)),
        Operation::Primitive(_) => None,
    };
    FUNCTIONS.into_iter().chain(COMPOSITES.into_iter().filter_map(named))
}

impl Operation {
    /// A function, or the cast to a type.
    pub fn named(name: &str) -> Option<Self> {
        let function = functions().find(|function| function.0 == name).map(|function| function.1);
        function.or_else(|| Some(Self::Primitive(Function::Cast(dtype_named(name)?))))
    }

    pub fn names() -> impl Iterator<Item = String> {
        let functions = functions().map(|function| function.0).chain([super::bitcast::NAME]);
        functions.map(String::from).chain(DTYPES.map(|dtype| dtype.to_string()))
    }

    pub fn of(operator: Operator) -> Self {
        match operator {
            Operator::If => Self::Primitive(Function::Where),
            Operator::Or => binary(BinaryOp::Or),
            Operator::And => binary(BinaryOp::And),
            Operator::Not => unary(UnaryOp::Not),
            Operator::Equal => binary(BinaryOp::Eq),
            Operator::NotEqual => Self::Binary("not_equal", |a, b| !a.equals(b)),
            Operator::Less => binary(BinaryOp::Lt),
            Operator::LessOrEqual => binary(BinaryOp::Le),
            Operator::Greater => Self::Primitive(Function::Greater),
            Operator::GreaterOrEqual => Self::Primitive(Function::GreaterOrEqual),
            Operator::Add => binary(BinaryOp::Add),
            Operator::Subtract => binary(BinaryOp::Sub),
            Operator::Multiply => binary(BinaryOp::Mul),
            Operator::Divide => binary(BinaryOp::Div),
            Operator::FloorDivide => Self::Binary("floor_div", floored_quotient),
            Operator::Remainder => Self::Binary("mod", math::floored_remainder),
            Operator::Negate => unary(UnaryOp::Neg),
            Operator::Power => binary(BinaryOp::Pow),
        }
    }

    pub fn check_count(self, function: Name, given: usize) -> ParseResult<()> {
        let takes = match self {
            Self::Primitive(Function::Binary(_)) | Self::Binary(..) => 2,
            _ => 1,
        };
        if given == takes {
            return Ok(());
        }
        let takes = pluralize(takes, "operand", "operands");
        Err(function.span.error(format!("`{function}` takes {takes}, not {given}")))
    }

    pub fn element(self, operands: &[Expr]) -> Expr {
        match self {
            Self::Primitive(function) => function.element(operands),
            Self::Unary(_, function) => function(operands[0].clone()),
            Self::Binary(_, function) => function(operands[0].clone(), operands[1].clone()),
        }
    }
}

fn floored_quotient(dividend: Expr, divisor: Expr) -> Expr {
    let quotient = &dividend / &divisor;
    if quotient.dtype().is_float() {
        return quotient.floor();
    }
    let remainder = dividend % &divisor;
    let was_raised = !remainder.equals(0) & (remainder.less_than(0) ^ divisor.less_than(0));
    was_raised.select(&quotient - 1, &quotient)
}

/// A typed value of a task or a graph, or a literal that has no type yet.
#[derive(Clone)]
pub(super) enum Operand<T> {
    Number(Number),
    Typed(T, DType),
}

/// One use of an operation in the program's text.
pub(super) struct Application<'s> {
    pub operation: Operation,
    /// The operator or function name, as it was written.
    pub spelling: &'s str,
    pub span: Span,
}

impl Application<'_> {
    /// Type-checks the operands. Each literal takes the type of the other operands, and `constant`
    /// makes a value of it.
    pub fn check_operands<T>(
        &self,
        operands: Vec<(Operand<T>, Span)>,
        mut constant: impl FnMut(Expr, DType) -> ParseResult<T>,
    ) -> ParseResult<Vec<T>> {
        let conditions =
            usize::from(matches!(self.operation, Operation::Primitive(Function::Where)));
        let common = self.common_type(&operands[conditions..])?;
        let (mut checked, mut samples) = (Vec::new(), Vec::new());
        for (position, (operand, span)) in operands.into_iter().enumerate() {
            let dtype = if position < conditions { DType::Bool } else { common };
            samples.push(Expr::new(Kind::Hole(0), compute_type(dtype)));
            checked.push(match operand {
                Operand::Number(number) => constant(number.convert(dtype, span)?, dtype)?,
                Operand::Typed(value, own) if position >= conditions || own == dtype => value,
                Operand::Typed(_, own) => {
                    let error = span.error(format!("a condition must be bool, not {own}"));
                    return Err(error.help("compare it, as in `x != 0`"));
                }
            });
        }
        let is_defined = !matches!(self.operation.element(&samples).kind(), Kind::Mistake(_));
        let help = match self.spelling {
            "and" | "or" | "not" if common != DType::Bool => "compare it, as in `x != 0`",
            "/" if !common.is_float() => "cast with `f32(x)`, or round down with `//`",
            _ if is_defined => return Ok(checked),
            _ if common.is_float() && !common.is_narrow() => "cast it, as in `i32(x)`",
            _ => "cast it, as in `f32(x)`",
        };
        Err(self.span.error(format!("`{}` is not defined on {common}", self.spelling)).help(help))
    }

    fn common_type<T>(&self, operands: &[(Operand<T>, Span)]) -> ParseResult<DType> {
        let (mut numbers, mut types) = (Vec::new(), Vec::new());
        for (operand, span) in operands {
            match operand {
                Operand::Number(number) => numbers.push(number.default_type()),
                Operand::Typed(_, dtype) => types.push((*dtype, *span)),
            }
        }
        let is_cast = matches!(self.operation, Operation::Primitive(Function::Cast(_)));
        match types[..] {
            [] if !numbers.contains(&DType::F32) => Ok(DType::I64),
            [] => Ok(if is_cast { DType::F64 } else { DType::F32 }),
            [(a, left), (b, right)] if compute_type(a) != compute_type(b) => {
                let wider =
                    [a, b].into_iter().max_by_key(|t| (t.is_float(), t.size())).unwrap_or(a);
                let error = self.span.error(format!("`{}` mixes {a} and {b}", self.spelling));
                let error = error.label(left, a.to_string()).label(right, b.to_string());
                Err(error.help(format!("cast one side, as in `{wider}(…)`")))
            }
            [(dtype, _), ..] => Ok(dtype),
        }
    }
}
