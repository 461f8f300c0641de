//! What the map templates share. In a map, each lane computes one element on its own, and any
//! reductions are plain loops. It can compute any formula.

use std::collections::HashMap;
use std::fmt;

use crate::dsl::{Atom, Expr, Index, TensorId, TensorType, Var};
use crate::error::Result;
use crate::kir::Val;
use crate::schedule::structure::space::{
    Assignment, COLUMN, ROW, Strip, fixed_stride, flatten, in_memory_order,
};
use crate::schedule::structure::{Declined, Rows};
use crate::schedule::template::{Request, Scope, Tensors, tensors_of};
use crate::size::Size;

/// A formula whose vector width is still to be chosen.
pub(crate) struct Elements {
    pub assignment: Assignment,
    /// The axes that are spread over lanes and threads, in the result's memory order.
    pub axes: Vec<Var>,
    /// The axes that no reduction depends on. One thread loops over them, after the reductions.
    pub serial: Vec<Var>,
}

/// The elements as rows of vectors.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Vectors {
    pub assignment: Assignment,
    pub row: Var,
    pub strip: Strip,
    pub serial: Vec<Var>,
}

impl Elements {
    /// The result is stored in the order of the formula's main input.
    pub fn of(request: &mut Request) -> Result<Self, Declined> {
        let formula = request.formula()?;
        let Rows { rows, columns: serial } = Rows::find(formula)?;
        let mut assignment = request.result(formula, &Rows::input_order(formula));
        let axes = in_memory_order(&rows, Some(assignment.offset()));
        if let Some(&axis) = axes.last() {
            assignment.value = with_weights_along(&assignment.value, axis, request.tensors)?;
        }
        Ok(Self { assignment, axes, serial })
    }

    pub fn count(&self) -> Size {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    pub fn innermost(&self) -> Option<Var> {
        self.axes.last().copied()
    }

    pub fn row_length(&self) -> Size {
        self.innermost().map_or(Size::ONE, |axis| axis.extent)
    }

    /// All the axes as one, and the value in terms of that.
    pub fn flattened(&self) -> (Var, Expr) {
        let (flat, bindings) = flatten(&self.axes, COLUMN);
        (flat, self.assignment.value.substitute(&bindings))
    }

    /// Whether vectors of `lanes` that run on from one row to the next need no gathers.
    pub fn is_contiguous(&self, lanes: usize) -> bool {
        let (flat, value) = self.flattened();
        Strip::new(flat, lanes).is_contiguous(&value)
    }

    /// With `by_rows`, vectors stay within the innermost axis. Otherwise all the axes form one long
    /// row, which wastes no lanes at the ends of short rows.
    pub fn vectorise(self, lanes: usize, by_rows: bool) -> Vectors {
        let split = if by_rows { self.axes.len().saturating_sub(1) } else { 0 };
        let (outer, inner) = self.axes.split_at(split);
        let ((row, rows), (column, columns)) = (flatten(outer, ROW), flatten(inner, COLUMN));
        let strip = Strip::new(column, lanes);
        let assignment = self.assignment.substitute(&[rows, columns].concat());
        Vectors {
            assignment: assignment.map(|expr| strip.apply(expr)),
            row,
            strip,
            serial: self.serial,
        }
    }
}

impl Vectors {
    /// One element at a time in row-major order, which is the generic schedule.
    pub fn scalar(request: &mut Request) -> Result<Self, Declined> {
        let formula = request.formula()?;
        if let Some(node) =
            Rows::shared_reduction(formula).filter(|_| !request.shape().contains(&Size::ZERO))
        {
            return Err(Declined::StoreFirst(node));
        }
        let assignment = request.result(formula, &[]);
        Ok(Elements { assignment, axes: formula.axes.clone(), serial: Vec::new() }
            .vectorise(1, false))
    }

    pub fn reads(&self) -> Vec<TensorId> {
        tensors_of([&self.assignment.value])
    }

    /// Computes the reductions of `value` for vector `step` of a `row`, and then runs `body` for
    /// each position along the serial axes.
    pub fn for_each<'b>(
        &self,
        row: &Scope<'b>,
        step: Val<'b>,
        value: &Expr,
        body: &mut dyn FnMut(Scope<'b>),
    ) {
        let mut scope = row.at_vector(self.strip, step, self.strip.steps());
        scope.hoist(value, &self.serial);
        scope.for_each(&self.serial, 0, body);
    }
}

/// Repacks each weight that is not contiguous along `axis`, such as a depthwise convolution's, so
/// that it is.
fn with_weights_along(value: &Expr, axis: Var, tensors: &mut Tensors) -> Result<Expr> {
    let mut replacements = HashMap::new();
    for part in value.parts() {
        let Some(load) =
            part.as_load().filter(|load| load.guards.is_empty() && tensors.is_constant(part))
        else {
            continue;
        };
        let plain =
            |(atom, _): &(Atom, Size)| if let Atom::Var(var) = atom { Some(*var) } else { None };
        let Some(mut vars) = load.index[0].terms().iter().map(plain).collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        vars.sort_by_key(|var| *var == axis);
        let stored = tensors.get(load.tensor);
        let ty =
            TensorType::new(stored.dtype, &vars.iter().map(|var| var.extent).collect::<Vec<_>>());
        if matches!(fixed_stride(&load.index[0], axis.id), Some(0 | 1))
            || ty.check().is_err()
            || !ty.elements().is_at_most(stored.elements)
        {
            continue;
        }
        let offset =
            Index::flatten(&vars.iter().map(|&var| var.into()).collect::<Vec<_>>(), &ty.shape);
        let weight = tensors.add_weight(ty, |i| {
            part.substitute(&vars.iter().copied().zip(i.to_vec()).collect::<Vec<_>>())
        })?;
        replacements
            .insert(part.clone(), Expr::load(weight, part.dtype(), vec![offset], Vec::new()));
    }
    Ok(if replacements.is_empty() { value.clone() } else { value.replace(&mut replacements) })
}

impl fmt::Display for Vectors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "map, {} at a time", self.strip.lanes)
    }
}
