//! The template for any formula: each lane computes an element on its own, by plain loops.
//!
//! With one lane it is the generic schedule.

use std::collections::HashMap;
use std::fmt;

use kernym_runtime::manifest::Launch;

use super::emit::Emitter;
use super::inline::Formula;
use super::space::{Assignment, COLUMN, ROW, Strip, flatten, in_memory_order};
use super::structure::split_axes;
use super::task::Tensors;
use super::template::{Emit, tensors_of};
use super::{cpu, cuda};
use crate::dsl::{Atom, Expr, Index, TensorId, TensorType, Var};
use crate::error::Result;
use crate::kir::{Dialect, Val};
use crate::target::Target;

const GPU_THREADS: usize = 128;
/// Below this many elements a GPU has idle threads, and gains nothing from vectors.
const GPU_VECTOR_ELEMENTS: usize = 1 << 14;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Map {
    assignment: Assignment,
    row: Var,
    strip: Strip,
    /// Axes that no reduction depends on. They are looped over, after the reductions.
    serial: Vec<Var>,
}

impl Map {
    pub fn generic(formula: &Formula, whole: &Assignment) -> Self {
        Self::over(whole, &[], &formula.axes, 1, Vec::new())
    }

    pub fn new(
        formula: &Formula,
        whole: &Assignment,
        target: Target,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let (parallel, serial) = split_axes(formula);
        let axes = in_memory_order(&parallel, Some(whole.offset()));
        let elements: usize = axes.iter().map(|axis| axis.extent).product();
        let last = axes.len().saturating_sub(1);
        let inner = axes.get(last).map_or(1, |axis| axis.extent);
        let value = match axes.last() {
            Some(&axis) => with_weights_along(&whole.value, axis, tensors)?,
            None => whole.value.clone(),
        };
        let whole = &Assignment { place: whole.place.clone(), value };
        let lanes = match target {
            Target::Cpu(isa) => isa.lanes().min(elements.next_power_of_two()),
            Target::Cuda(_) if elements >= GPU_VECTOR_ELEMENTS && inner.is_multiple_of(4) => 4,
            Target::Cuda(_) => 1,
        };
        // One long axis wastes no lanes; but if that scatters its accesses, the last axis serves.
        let (flat, bindings) = flatten(&axes, COLUMN);
        let streams = Strip::new(flat, lanes).streams(&whole.value.substitute(&bindings));
        let split = if streams || inner < lanes / 2 { 0 } else { last };
        Ok(Self::over(whole, &axes[..split], &axes[split..], lanes, serial))
    }

    fn over(
        whole: &Assignment,
        outer: &[Var],
        inner: &[Var],
        lanes: usize,
        serial: Vec<Var>,
    ) -> Self {
        let ((row, rows), (column, columns)) = (flatten(outer, ROW), flatten(inner, COLUMN));
        let strip = Strip::new(column, lanes);
        let assignment = whole.substitute(&[rows, columns].concat()).map(|expr| strip.apply(expr));
        Self { assignment, row, strip, serial }
    }

    fn vector<'b>(&self, kernel: &'b Emitter<'b>, number: Val<'b>) {
        let steps = self.strip.steps();
        let step = if self.row.extent == 1 { number } else { number % steps };
        let mut scope =
            kernel.scope().with(self.row, number / steps).at_vector(self.strip, step, steps);
        scope.hoist(&self.assignment.value, &self.serial);
        scope.for_each(&self.serial, 0, &mut |mut scope| scope.assign(&self.assignment));
    }
}

/// Lays out again each weight that `axis` strides through, such as a depthwise convolution's, so
/// that the axis is innermost.
fn with_weights_along(value: &Expr, axis: Var, tensors: &mut Tensors) -> Result<Expr> {
    let mut replacements = HashMap::new();
    for part in value.parts() {
        let Some(load) =
            part.as_load().filter(|load| load.guards.is_empty() && tensors.is_constant(part))
        else {
            continue;
        };
        let plain =
            |(atom, _): &(Atom, i64)| if let Atom::Var(var) = atom { Some(*var) } else { None };
        let Some(mut vars) = load.index[0].terms().iter().map(plain).collect::<Option<Vec<_>>>()
        else {
            continue;
        };
        vars.sort_by_key(|var| *var == axis);
        let stored = tensors.get(load.tensor);
        let ty =
            TensorType::new(stored.dtype, &vars.iter().map(|var| var.extent).collect::<Vec<_>>());
        if matches!(load.index[0].stride(axis.id), Some(0 | 1))
            || ty.check().is_err()
            || ty.elements() > stored.elements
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

impl Emit for Map {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of([&self.assignment.value])
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, vectors) = (kernel.builder, self.row.extent * self.strip.steps());
        match builder.dialect {
            Dialect::Gpu => cuda::for_each_team(builder, vectors, 1, GPU_THREADS, |number, _| {
                self.vector(kernel, number)
            }),
            Dialect::Cpu { .. } => {
                let repeats: usize = self.serial.iter().map(|axis| axis.extent).product();
                let work = cpu::work(&self.assignment.value).saturating_mul(repeats);
                cpu::for_each_item(builder, vectors, work, |number| self.vector(kernel, number))
            }
        }
    }
}

impl fmt::Display for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "map, {} at a time", self.strip.lanes)
    }
}
