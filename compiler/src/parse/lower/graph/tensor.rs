//! Lowers a term of a graph, whose values are whole tensors.

use kernym_format::DType;

use super::options::Options;
use super::{GraphLowerer, builtin};
use crate::constant::Constant;
use crate::dsl::{Expr, TensorType};
use crate::graph::{Origins, ValueId};
use crate::ops::{Class, Function, Op, broadcast};
use crate::parse::diagnostic::ParseResult;
use crate::parse::lower::bitcast;
use crate::parse::lower::literal::Number;
use crate::parse::lower::operation::{Application, Operand, Operation};
use crate::parse::lower::scope::Binding;
use crate::parse::source::Span;
use crate::parse::syntax::{Name, Term, TermKind};

impl<'s> GraphLowerer<'_, 's> {
    /// Lowers `term` to its tensors. There is one, unless it calls a task that has several outputs.
    pub(super) fn tensors(&mut self, term: &Term<'s>) -> ParseResult<Vec<ValueId>> {
        if let TermKind::Call { function, operands, options } = &*term.kind
            && let Some(task) = self.globals.tasks.get(function.text)
        {
            if let Some((option, _)) = options.first() {
                return Err(option.span.error("a task takes its inputs in order, without names"));
            }
            return self.call_task(task, *function, operands);
        }
        Ok(vec![match self.operand(term)? {
            Operand::Number(number) => self.number(&number, number.default_type(), term.span)?,
            Operand::Typed(value, _) => value,
        }])
    }

    /// Lowers `term` to one tensor. A literal becomes a scalar of `dtype`.
    pub(super) fn tensor_or_scalar(
        &mut self,
        term: &Term<'s>,
        dtype: DType,
    ) -> ParseResult<ValueId> {
        match self.operand(term)? {
            Operand::Number(number) => self.number(&number, dtype, term.span),
            Operand::Typed(value, _) => Ok(value),
        }
    }

    fn number(&mut self, number: &Number, dtype: DType, span: Span) -> ParseResult<ValueId> {
        self.constant(number.convert(dtype, span)?, dtype, span)
    }

    pub(super) fn constant(
        &mut self,
        value: Expr,
        dtype: DType,
        span: Span,
    ) -> ParseResult<ValueId> {
        if let Some(known) = value.as_const() {
            return Ok(self
                .graph
                .add_constant(Constant::from_scalars(&TensorType::scalar(dtype), [known])));
        }
        let op = Op::defined("number", Class::Indexing, &[], |task, _| {
            Ok(task.map_as("number", dtype, &[], |_| value))
        });
        self.add(op.map_err(|error| span.wrap(error))?, &[], &Origins::default(), span)
    }

    fn operand(&mut self, term: &Term<'s>) -> ParseResult<Operand<ValueId>> {
        let calls_task = |part: &Term| matches!(&*part.kind, TermKind::Call { function, .. } if self.globals.tasks.contains_key(function.text));
        if let Some(number) = self.scope.fold(term)?
            && !term.walk().into_iter().any(calls_task)
        {
            return Ok(Operand::Number(number));
        }
        let value = match &*term.kind {
            TermKind::Number(number) => return Ok(Operand::Number(Number::Known(*number))),
            TermKind::Bool(boolean) => self.constant(
                Expr::constant((*boolean).into(), DType::Bool),
                DType::Bool,
                term.span,
            )?,
            TermKind::Name(name) => match self.scope.get(*name)? {
                Binding::Number(number) => return Ok(Operand::Number(number.clone())),
                Binding::Item(value) => *value,
            },
            TermKind::List(_) => {
                let error = term.span.error("a list can only be the value of an option");
                return Err(error.help("name the option, as in `reshape(x, shape = [2, 3])`"));
            }
            TermKind::Element { .. } | TermKind::Over { .. } => {
                let error = term.span.error("a graph works on whole tensors");
                return Err(error.help("use an operator such as `slice` or `sum`, or call a task"));
            }
            TermKind::Call { function, .. } if calls_task(term) => match self.tensors(term)?[..] {
                [only] => only,
                _ => {
                    let error = term.span.error(format!("`{function}` has several outputs"));
                    return Err(error.help(format!("name them first: `a, b = {function}(…)`")));
                }
            },
            TermKind::Call { function, operands, options } => {
                self.call(*function, operands, options, term.span)?
            }
            TermKind::Operation(operator, operands) => {
                let (operation, spelling) = (Operation::of(*operator), operator.spelling());
                self.apply(&Application { operation, spelling, span: term.span }, operands)?
            }
        };
        Ok(Operand::Typed(value, self.graph[value].ty.dtype))
    }

    fn call(
        &mut self,
        function: Name<'s>,
        operands: &[Term<'s>],
        options: &[(Name<'s>, Term<'s>)],
        span: Span,
    ) -> ParseResult<ValueId> {
        if function.text == bitcast::NAME {
            Options::new(function, options, &[], &self.scope)?;
            let (operand, to) = bitcast::operands(function, operands)?;
            let x = self.tensor_or_scalar(operand, DType::F32)?;
            let (from, origins) = (self.graph[x].ty.dtype, self.source(function));
            bitcast::check_widths(from, to, span)?;
            return self.add(Op::Elementwise(Function::Bitcast { from, to }), &[x], &origins, span);
        }
        // `max` and `min` are elementwise with two operands, and reductions with one.
        let operation = Operation::named(function.text);
        let builtin = builtin::named(function.text);
        if let Some(builtin) = builtin.filter(|_| operation.is_none() || operands.len() == 1) {
            builtin.check_count(function, operands.len())?;
            let inputs = operands.iter().map(|operand| self.tensor_or_scalar(operand, DType::F32));
            let inputs = inputs.collect::<ParseResult<Vec<_>>>()?;
            let origins = self.source(function);
            let options = Options::new(function, options, builtin.options, &self.scope)?;
            self.host.place = self.globals.file.location(span);
            let call = builtin::Call {
                graph: &mut self.graph,
                host: &mut self.host,
                inputs,
                options,
                origins,
                span,
            };
            return (builtin.lower)(call);
        }
        let Some(operation) = operation else {
            let known =
                self.globals.tasks.keys().copied().chain(builtin::names()).map(String::from);
            let error = function.span.error(format!("there is no task or operator `{function}`"));
            return Err(error.suggest(function.text, known.chain(Operation::names())));
        };
        Options::new(function, options, &[], &self.scope)?;
        operation.check_count(function, operands.len())?;
        self.apply(&Application { operation, spelling: function.text, span }, operands)
    }

    /// Applies an operation to each element, with NumPy's broadcasting.
    fn apply(&mut self, application: &Application, operands: &[Term<'s>]) -> ParseResult<ValueId> {
        let Application { operation, spelling, span } = *application;
        let operands = operands.iter().map(|term| Ok((self.operand(term)?, term.span)));
        let operands = operands.collect::<ParseResult<_>>()?;
        let inputs = application
            .check_operands(operands, |value, dtype| self.constant(value, dtype, span))?;
        let op = match operation {
            Operation::Primitive(function) => Op::Elementwise(function),
            Operation::Unary(word, _) | Operation::Binary(word, _) => {
                let types: Vec<_> = inputs.iter().map(|&input| &self.graph[input].ty).collect();
                let op = Op::defined(word, Class::Elementwise, &types, |task, inputs| {
                    let shape = broadcast(&inputs.iter().map(|x| x.shape()).collect::<Vec<_>>())?;
                    Ok(task.map_as(word, inputs[0].dtype(), &shape, |i| {
                        operation
                            .element(&inputs.iter().map(|x| x.broadcast_at(i)).collect::<Vec<_>>())
                    }))
                });
                op.map_err(|error| span.wrap(error))?
            }
        };
        let origins = self.source(Name { text: spelling, span });
        self.add(op, &inputs, &origins, span)
    }
}
