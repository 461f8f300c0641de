//! Evaluates a small open constant, such as a shape, to formulas of the open dimensions.
//!
//! It interprets the constant's tasks one element at a time, so it serves every operator. Where it
//! cannot go on, it asks the question that would let it.

use std::collections::hash_map::{Entry, HashMap};

use kernym_format::{DType, Tensor};

use super::number::Number;
use super::{Constant, Definition, Value};
use crate::dsl::{Atom, BinaryOp, Expr, Guard, Index, Kind, Reduce, Scalar, Task, TensorId, Var};
use crate::error::{Error, Result, refuse};
use crate::size::{Question, Size};

/// The most elements that it computes on the way to one constant.
const MAX_STEPS: usize = 1 << 14;

/// Whether a constant that is not in memory yet may be read or computed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weights {
    Read,
    Unread,
}

struct Evaluator {
    weights: Weights,
    /// What to ask when nothing weaker will do.
    last_resort: Question,
    steps: usize,
    tensors: HashMap<*const Definition, Tensor>,
    elements: HashMap<(*const Definition, TensorId, Vec<Size>), Number>,
}

/// Where an expression is evaluated: in which step, and at which value of each variable.
#[derive(Clone)]
struct Point<'a> {
    constant: &'a Constant,
    task: &'a Task,
    operands: &'a [Constant],
    vars: Vec<(u8, Size)>,
}

/// The elements of an open constant whose shape is fixed.
pub(super) fn elements(
    constant: &Constant,
    weights: Weights,
) -> impl Iterator<Item = Result<Number>> {
    let last_resort = Question::Value(constant.0.open.unwrap_or_default());
    let mut evaluator = Evaluator {
        weights,
        last_resort,
        steps: 0,
        tensors: HashMap::new(),
        elements: HashMap::new(),
    };
    let ty = constant.ty();
    (0..ty.elements().get())
        .map(move |position| evaluator.element(constant, unflatten(position, &ty.shape)))
}

fn unflatten(position: usize, shape: &[Size]) -> Vec<Size> {
    Index::from(position as i64).unflatten(shape).iter().map(Index::constant).collect()
}

impl Evaluator {
    fn element(&mut self, constant: &Constant, index: Vec<Size>) -> Result<Number> {
        let ty = constant.ty();
        let position = || {
            index
                .iter()
                .zip(&ty.shape)
                .fold(Size::ZERO, |flat, (at, size)| flat * size + at)
                .fixed_count()
        };
        match &constant.0.value {
            Value::Sizes(sizes) => Ok(Number::of(sizes[position()?], ty.dtype)),
            Value::Computed(task, operands) if constant.is_open() => self.node(
                &Point { constant, task, operands, vars: Vec::new() },
                task.outputs[0],
                index,
            ),
            value => {
                if self.weights == Weights::Unread && !matches!(value, Value::Stored(_)) {
                    return Err(self.last_resort.into());
                }
                let (position, key) = (position()?, &raw const *constant.0);
                let tensor = match self.tensors.entry(key) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry.insert(constant.tensor()?),
                };
                Ok(Number::Known(Scalar::read(tensor.bytes(), position, ty.dtype)))
            }
        }
    }

    fn node(&mut self, within: &Point, id: TensorId, index: Vec<Size>) -> Result<Number> {
        let node = within.task.tensor(id);
        let Some(body) = &node.body else {
            let position = within.task.inputs().take_while(|&input| input != id).count();
            return self.element(&within.operands[position], index);
        };
        let key = (&raw const *within.constant.0, id, index);
        if let Some(&known) = self.elements.get(&key) {
            return Ok(known);
        }
        self.step()?;
        let point = Point { vars: (0..).zip(key.2.iter().copied()).collect(), ..*within };
        let value = self.value(&point, body)?.fit(node.ty.dtype)?;
        self.elements.insert(key, value);
        Ok(value)
    }

    fn step(&mut self) -> Result<()> {
        self.steps += 1;
        if self.steps > MAX_STEPS { Err(self.last_resort.into()) } else { Ok(()) }
    }

    fn value(&mut self, point: &Point, expr: &Expr) -> Result<Number> {
        Ok(match expr.kind() {
            Kind::Const(value) => Number::Known(*value),
            Kind::Index(index) => Number::of(self.index(point, index)?, DType::I64),
            Kind::Load(load) if self.inside(point, &load.guards)? => {
                let index = load
                    .index
                    .iter()
                    .map(|index| self.index(point, index))
                    .collect::<Result<_>>()?;
                self.node(point, load.tensor, index)?
            }
            Kind::Load(_) => Number::Known(Scalar::number(0.0, expr.dtype())),
            Kind::InBounds(guards) => {
                Number::Known(Scalar::Int(self.inside(point, guards)?.into()))
            }
            Kind::Unary(op, a) => self.value(point, a)?.unary(*op, a.dtype())?,
            Kind::Binary(op @ (BinaryOp::And | BinaryOp::Or), a, b) if a.dtype() == DType::Bool => {
                // Either side may decide the result, and then the other's question is not asked.
                let decisive = Scalar::Int((*op == BinaryOp::Or).into());
                match [self.value(point, a), self.value(point, b)] {
                    [Ok(Number::Known(it)), _] | [_, Ok(Number::Known(it))] if it == decisive => {
                        Number::Known(it)
                    }
                    [a, b] => a?.binary(*op, b?, DType::Bool)?,
                }
            }
            Kind::Binary(op, a, b) => {
                self.value(point, a)?.binary(*op, self.value(point, b)?, a.dtype())?
            }
            Kind::Select(test, a, b) => match self.value(point, test) {
                Ok(Number::Open(_)) => {
                    let [test, then, otherwise] =
                        [test, a, b].map(|it| Ok::<_, Error>(self.value(point, it)?.whole()?));
                    let otherwise = otherwise?;
                    Number::of(otherwise + (then? - otherwise) * test?, a.dtype())
                }
                Ok(test) => self.value(point, if test.known()?.int() != 0 { a } else { b })?,
                Err(error @ Error::Undecided { question, .. }) => {
                    self.either(point, question, [test, a, b]).ok_or(error)?
                }
                Err(error) => return Err(error),
            },
            Kind::Cast(to, a) => self.value(point, a)?.cast(a.dtype(), *to)?,
            Kind::Checked { value, bound, fault } => {
                let value = self.value(point, value)?;
                if !is_within(value.whole()?, *bound)? {
                    refuse!("{fault}");
                }
                value
            }
            Kind::Reduce(reduce) => self.reduce(point, reduce)?,
            _ => return Err(self.last_resort.into()),
        })
    }

    /// A choice by an undecided comparison, if it is a minimum, a maximum or no real choice.
    fn either(
        &mut self,
        point: &Point,
        question: Question,
        [test, a, b]: [&Expr; 3],
    ) -> Option<Number> {
        let Kind::Binary(op, left, right) = test.kind() else { return None };
        if matches!(question, Question::Value(_)) {
            return None;
        }
        let mut whole = |expr| self.value(point, expr).ok()?.whole().ok();
        let (gap, then, otherwise) = (whole(left)? - whole(right)?, whole(a)?, whole(b)?);
        let size = match op {
            BinaryOp::Eq if (then - otherwise).is_multiple_of(gap) => otherwise,
            BinaryOp::Lt | BinaryOp::Le if then - otherwise == gap => then.min(otherwise),
            BinaryOp::Lt | BinaryOp::Le if otherwise - then == gap => then.max(otherwise),
            _ => return None,
        };
        Some(Number::of(size, a.dtype()))
    }

    fn reduce(&mut self, point: &Point, reduce: &Reduce) -> Result<Number> {
        let (Reduce { op, vars, body }, dtype) = (reduce, reduce.body.dtype());
        let at = |values: Vec<Size>| {
            let own = vars.iter().map(|var| var.id).zip(values);
            Point { vars: point.vars.iter().copied().chain(own).collect(), ..*point }
        };
        let extents: Vec<_> = vars.iter().map(|var| var.extent).collect();
        let mut total = Number::Known(op.identity(dtype));
        for position in 0..reduce.terms().fixed_count()? {
            self.step()?;
            let term = self.value(&at(unflatten(position, &extents)), body)?;
            total = if position == 0 { term } else { total.binary(op.combiner(), term, dtype)? };
        }
        Ok(total)
    }

    fn inside(&mut self, point: &Point, guards: &[Guard]) -> Result<bool> {
        for guard in guards {
            if !is_within(self.index(point, &guard.index)?, guard.bound)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn index(&mut self, point: &Point, index: &Index) -> Result<Size> {
        let mut sum = index.constant();
        for (atom, factor) in index.terms() {
            let value = match atom {
                Atom::Var(Var { id, .. }) => {
                    point.vars.iter().find(|it| it.0 == *id).ok_or(self.last_resort)?.1
                }
                Atom::Div(inner, divisor) => self.index(point, inner)? / divisor,
                Atom::Mod(inner, modulus) => self.index(point, inner)? % modulus,
                Atom::Data(value, _) => self.value(point, value)?.whole()?,
            };
            sum += value * factor;
        }
        Ok(sum)
    }
}

fn is_within(position: Size, bound: Size) -> Result<bool> {
    Ok(position.at_least(0)? && position.at_most(bound - 1)?)
}
