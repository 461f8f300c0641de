//! Lowers a term to the value of one element.

use kernym_format::DType;

use super::value::{Value, apply, index_arithmetic};
use super::{Item, TaskLowerer, over};
use crate::dsl::{Expr, Index, Kind, Scalar};
use crate::parse::diagnostic::ParseResult;
use crate::parse::lower::bitcast;
use crate::parse::lower::literal::Number;
use crate::parse::lower::operation::{Application, Operation};
use crate::parse::lower::scope::Binding;
use crate::parse::source::Span;
use crate::parse::syntax::{Name, Operator, Term, TermKind};

/// Limits on a node's expression after functions are inlined. They bound later passes' recursion.
const MAX_HEIGHT: u32 = 256;
const MAX_SIZE: u32 = 1 << 14;

impl<'s> TaskLowerer<'_, 's> {
    pub(super) fn element(&mut self, term: &Term<'s>) -> ParseResult<Expr> {
        self.value(term).map(Value::with_default_type)
    }

    pub(super) fn value(&mut self, term: &Term<'s>) -> ParseResult<Value> {
        if let Some(number) = self.context.scope.fold(term)? {
            return Ok(Value::Number(number));
        }
        let expr = match &*term.kind {
            TermKind::Number(number) => return Ok(Value::Number(Number::Known(*number))),
            TermKind::Bool(boolean) => Expr::scalar(Scalar::Int((*boolean).into()), DType::Bool),
            TermKind::Name(name) => match self.context.scope.get(*name)? {
                Binding::Item(Item::Axis(var)) => Index::from(*var).into(),
                _ => self.read(*name, &[], None)?,
            },
            TermKind::List(_) => return Err(term.span.error("a task has no lists")),
            TermKind::Element { tensor, indices, fill } => {
                self.read(*tensor, indices, fill.as_ref())?
            }
            TermKind::Call { function, operands, options } => {
                if let Some((option, _)) = options.first() {
                    return Err(option.span.error("a function in a task takes no options"));
                }
                self.call(*function, operands, term.span)?
            }
            TermKind::Over { function, axes, term } => self.inner_node(*function, axes, term)?,
            TermKind::Operation(operator, operands) => {
                self.operate(*operator, operands, term.span)?
            }
        };
        if let Kind::Mistake(message) = expr.kind() {
            return Err(term.span.error(message));
        }
        if expr.exceeds(MAX_HEIGHT, MAX_SIZE) {
            let message = "this is too large for one node once its functions are written out";
            return Err(term.span.error(message).help("make a part of it a node of its own"));
        }
        Ok(expr.or_line(Some(self.context.file.line(term.span))).into())
    }

    fn call(&mut self, function: Name<'s>, operands: &[Term<'s>], span: Span) -> ParseResult<Expr> {
        if function.text == bitcast::NAME {
            let (operand, to) = bitcast::operands(function, operands)?;
            let value = self.element(operand)?;
            let from = bitcast::written_type(operand).unwrap_or(value.dtype());
            return bitcast::check_widths(from, to, span).map(|()| value.bitcast(from, to));
        }
        let operation = Operation::named(function.text);
        if over::names().any(|name| name == function.text)
            && (operation.is_none() || operands.len() == 1)
        {
            let error = function.span.error(format!("`{function}` needs axes to run over"));
            return Err(error.help(format!("write `{function}[j](x[i, j])`")));
        }
        let Some(operation) = operation else {
            let error = function.span.error(format!("a task has no function `{function}`"));
            return Err(if self.context.scope.has(function.text) {
                error.help(format!("an element is written `{function}[i, j]`"))
            } else {
                error.suggest(function.text, Operation::names())
            });
        };
        operation.check_count(function, operands.len())?;
        let values = operands.iter().map(|term| Ok((self.value(term)?, term.span)));
        let values = values.collect::<ParseResult<_>>()?;
        apply(&Application { operation, spelling: function.text, span }, values)
    }

    fn operate(
        &mut self,
        operator: Operator,
        operands: &[Term<'s>],
        span: Span,
    ) -> ParseResult<Expr> {
        let mut values: Vec<(Value, Span)> = Vec::new();
        for (position, term) in operands.iter().enumerate() {
            let condition = match (operator, position, values.first()) {
                (Operator::If | Operator::And, 1, Some((Value::Typed(test, DType::Bool), _))) => {
                    Some(test.clone())
                }
                (Operator::If | Operator::Or, _, Some((Value::Typed(test, DType::Bool), _))) => {
                    Some(!test)
                }
                _ => None,
            };
            values.push((self.value_if(condition, term)?, term.span));
        }
        if let Some(index) = span.ask(index_arithmetic(operator, &values))? {
            return Ok(index.into());
        }
        let operation = Operation::of(operator);
        apply(&Application { operation, spelling: operator.spelling(), span }, values)
    }

    /// Lowers a term whose value is used only where `condition` holds.
    pub(super) fn value_if(
        &mut self,
        condition: Option<Expr>,
        term: &Term<'s>,
    ) -> ParseResult<Value> {
        let outer = self.context.conditions.len();
        self.context.conditions.extend(condition);
        let value = self.value(term);
        self.context.conditions.truncate(outer);
        value
    }
}
