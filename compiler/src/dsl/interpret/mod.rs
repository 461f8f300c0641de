//! The reference interpreter. It also folds constants and packs weights.
//!
//! A node is evaluated one chunk of elements at a time, and each subexpression gives a column of
//! values, one for each element of the chunk. Floats are computed in `f64` and rounded once, when
//! the node is stored.

mod copy;
mod ordered;
mod product;

use std::collections::HashMap;
use std::rc::Rc;

use kernym_format::Tensor;
use rayon::prelude::*;

use super::{Atom, Expr, Guard, Index, Kind, Load, Reduce, STEP, Scalar, Task, TensorType};
use crate::error::{Error, Result, refuse};
use crate::size::Size;

/// Long enough to hide the cost of walking the expression, short enough to stay in cache.
const CHUNK_LENGTH: usize = 1024;
/// If a long reduction has fewer results than this, its terms are chunked instead of its results.
const SHORT_CHUNK: usize = 16;

impl Task {
    /// Computes the outputs from the definition alone, slowly and accurately.
    pub fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if self.is_open() {
            return Err(Error::bug("interpret", format!("task `{}` has open sizes", self.name)));
        }
        let expected = self.inputs().count();
        if inputs.len() != expected {
            refuse!("task `{}` takes {expected} inputs, not {}", self.name, inputs.len());
        }
        let mut inputs = inputs.iter();
        let mut tensors = Vec::new();
        for (id, scan) in self.ids().zip(self.enclosing_scans()) {
            let node = self.tensor(id);
            let tensor = match (&node.body, self.ordered(id)) {
                (_, Some(ordered)) => ordered::evaluate(self, id, ordered, &mut tensors)?,
                // A node of a scan's step gets a placeholder here. The scan computes it.
                _ if scan.is_some() => tensor_of(&node.ty, vec![0; node.ty.bytes().get()])?,
                (Some(body), _) => evaluate_node(body, &node.ty, &tensors, 0)?,
                (None, _) => inputs.next().expect("the inputs were counted").clone(),
            };
            let given = TensorType::new(tensor.dtype(), tensor.shape());
            if given != node.ty {
                refuse!("input `{}` must be {}, not {given}", node.name, node.ty);
            }
            tensors.push(tensor);
        }
        Ok(self.outputs.iter().map(|output| tensors[output.0].clone()).collect())
    }
}

fn evaluate_node(body: &Expr, ty: &TensorType, tensors: &[Tensor], step: usize) -> Result<Tensor> {
    let (shape, size) = (ty.fixed_shape(), ty.dtype.size());
    let Ok(mut bytes) = bytemuck::allocation::try_zeroed_vec(ty.bytes().get()) else {
        refuse!("there is not enough memory for a tensor of {ty}");
    };
    if copy::fill(body, ty, tensors, &mut bytes).is_some() {
        return tensor_of(ty, bytes);
    }
    let fill = |(number, bytes): (usize, &mut [u8])| -> Result<()> {
        let mut chunk = Chunk::new(tensors, &shape, number * CHUNK_LENGTH, bytes.len() / size);
        chunk.vars[usize::from(STEP)] = vec![step as i64; chunk.length];
        for (position, value) in chunk.value(body)?.iter().enumerate() {
            value.write(bytes, position, ty.dtype);
        }
        Ok(())
    };
    let chunks = bytes.par_chunks_mut(CHUNK_LENGTH * size).enumerate();
    chunks.map(fill).find_first(Result::is_err).unwrap_or(Ok(()))?;
    tensor_of(ty, bytes)
}

fn tensor_of(ty: &TensorType, bytes: Vec<u8>) -> Result<Tensor> {
    Tensor::from_bytes(ty.dtype, &ty.fixed_shape(), bytes)
        .map_err(|error| Error::bug("interpret", error))
}

fn int(size: Size) -> i64 {
    size.as_int().expect("a task is evaluated only at fixed sizes")
}

type Column = Rc<Vec<Scalar>>;

/// Evaluates expressions for `length` consecutive elements at once.
struct Chunk<'a> {
    tensors: &'a [Tensor],
    length: usize,
    /// The values of each variable, by id.
    vars: Vec<Vec<i64>>,
    cache: HashMap<&'a Expr, Column>,
}

impl<'a> Chunk<'a> {
    fn new(tensors: &'a [Tensor], shape: &[usize], first: usize, length: usize) -> Self {
        let mut vars = vec![Vec::new(); usize::from(STEP) + 1];
        let mut stride = 1;
        for (axis, &size) in shape.iter().enumerate().rev() {
            let (mut value, mut left) = (first / stride % size, stride - first % stride);
            vars[axis].extend((0..length).map(|_| {
                if left == 0 {
                    (value, left) = (if value + 1 == size { 0 } else { value + 1 }, stride);
                }
                left -= 1;
                value as i64
            }));
            stride *= size;
        }
        Self { tensors, length, vars, cache: HashMap::new() }
    }

    fn value(&mut self, expr: &'a Expr) -> Result<Column> {
        if let Some(column) = self.cache.get(expr) {
            return Ok(column.clone());
        }
        let column = Rc::new(match expr.kind() {
            Kind::Const(value) => vec![*value; self.length],
            Kind::Index(index) => self.index(index)?.into_iter().map(Scalar::Int).collect(),
            Kind::Load(load) => self.load(load)?,
            Kind::InBounds(guards) => {
                self.inside(guards)?.into_iter().map(|holds| Scalar::Int(holds.into())).collect()
            }
            Kind::Unary(op, a) => self.value(a)?.iter().map(|x| x.unary(*op, a.dtype())).collect(),
            Kind::Binary(op, a, b) => {
                let (left, right) = (self.value(a)?, self.value(b)?);
                left.iter().zip(right.iter()).map(|(x, y)| x.binary(*op, *y, a.dtype())).collect()
            }
            Kind::Select(condition, a, b) => {
                let (condition, a, b) = (self.value(condition)?, self.value(a)?, self.value(b)?);
                (0..self.length)
                    .map(|i| if condition[i].int() != 0 { a[i] } else { b[i] })
                    .collect()
            }
            Kind::Cast(to, a) => self.value(a)?.iter().map(|x| x.cast(a.dtype(), *to)).collect(),
            Kind::Bitcast { from, to, value } => {
                self.value(value)?.iter().map(|x| x.bitcast(*from, *to)).collect()
            }
            Kind::Checked { value, bound, fault } => {
                let values = self.value(value)?;
                if values.iter().any(|value| !(0..int(*bound)).contains(&value.int())) {
                    refuse!("{fault}");
                }
                values.to_vec()
            }
            Kind::Reduce(reduce)
                if self.length < SHORT_CHUNK && reduce.terms().get() > CHUNK_LENGTH =>
            {
                let each = (0..self.length).map(|element| self.reduce_one(reduce, element));
                each.collect::<Result<_>>()?
            }
            Kind::Reduce(reduce) => match self.sum_of_products(reduce)? {
                Some(sums) => sums,
                None => self.reduce(reduce)?,
            },
            Kind::Literal(_) | Kind::Ordered(_) | Kind::Hole(_) | Kind::Mistake(_) => {
                return Err(Error::bug("interpret", "a task holds an unfinished expression"));
            }
        });
        self.cache.insert(expr, column.clone());
        Ok(column)
    }

    fn reduce(&mut self, reduce: &'a Reduce) -> Result<Vec<Scalar>> {
        let Reduce { op, vars, body } = reduce;
        let mut totals = vec![op.identity(body.dtype()); self.length];
        for step in 0..reduce.terms().get() {
            let mut rest = step;
            for var in vars.iter().rev() {
                self.vars[var.id as usize] = vec![(rest % var.extent.get()) as i64; self.length];
                rest /= var.extent.get();
            }
            self.cache.clear();
            for (total, term) in totals.iter_mut().zip(self.value(body)?.iter()) {
                *total = total.binary(op.combiner(), *term, body.dtype());
            }
        }
        Ok(totals)
    }

    fn reduce_one(&self, reduce: &'a Reduce, element: usize) -> Result<Scalar> {
        let (Reduce { op, vars, body }, terms) = (reduce, reduce.terms().get());
        let extents: Vec<_> = vars.iter().map(|var| var.extent.get()).collect();
        let mut total = op.identity(body.dtype());
        for first in (0..terms).step_by(CHUNK_LENGTH) {
            let mut chunk =
                Chunk::new(self.tensors, &extents, first, CHUNK_LENGTH.min(terms - first));
            let fixed = |values: &Vec<i64>| {
                values.get(element).map_or(Vec::new(), |&value| vec![value; chunk.length])
            };
            let outer = self.vars.iter().map(fixed).collect();
            for (var, values) in vars.iter().zip(std::mem::replace(&mut chunk.vars, outer)) {
                chunk.vars[usize::from(var.id)] = values;
            }
            for term in chunk.value(body)?.iter() {
                total = total.binary(op.combiner(), *term, body.dtype());
            }
        }
        Ok(total)
    }

    fn offsets(&mut self, load: &'a Load) -> Result<Vec<i64>> {
        let tensor = &self.tensors[load.tensor.0];
        let mut offsets = vec![0; self.length];
        let mut stride = 1;
        for (index, &size) in load.index.iter().zip(tensor.shape()).rev() {
            self.accumulate(index, stride, &mut offsets)?;
            stride *= size as i64;
        }
        Ok(offsets)
    }

    fn load(&mut self, load: &'a Load) -> Result<Vec<Scalar>> {
        let tensor = &self.tensors[load.tensor.0];
        let (bytes, dtype, offsets) = (tensor.bytes(), tensor.dtype(), self.offsets(load)?);
        let zero = Scalar::number(0.0, dtype);
        let read = |(offset, holds)| {
            if holds { Scalar::read(bytes, offset as usize, dtype) } else { zero }
        };
        Ok(offsets.into_iter().zip(self.inside(&load.guards)?).map(read).collect())
    }

    fn inside(&mut self, guards: &'a [Guard]) -> Result<Vec<bool>> {
        let mut holds = vec![true; self.length];
        for guard in guards {
            for (holds, value) in holds.iter_mut().zip(self.index(&guard.index)?) {
                *holds &= (0..int(guard.bound)).contains(&value);
            }
        }
        Ok(holds)
    }

    fn index(&mut self, index: &'a Index) -> Result<Vec<i64>> {
        let mut values = vec![0; self.length];
        self.accumulate(index, 1, &mut values)?;
        Ok(values)
    }

    /// Adds `index * scale` to `sums`.
    fn accumulate(&mut self, index: &'a Index, scale: i64, sums: &mut [i64]) -> Result<()> {
        sums.iter_mut().for_each(|sum| *sum += int(index.constant()) * scale);
        for (atom, factor) in index.terms() {
            let computed: Vec<i64> = match atom {
                Atom::Var(_) => Vec::new(),
                Atom::Div(inner, by) => {
                    let by = int(*by);
                    self.index(inner)?.iter().map(|x| x.div_euclid(by)).collect()
                }
                Atom::Mod(inner, by) => {
                    let by = int(*by);
                    self.index(inner)?.iter().map(|x| x.rem_euclid(by)).collect()
                }
                Atom::Data(value, _) => self.value(value)?.iter().map(|x| x.int()).collect(),
            };
            let values =
                if let Atom::Var(var) = atom { &self.vars[var.id as usize] } else { &computed };
            let factor = int(*factor) * scale;
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * factor);
        }
        Ok(())
    }
}
