//! The template for any formula: each lane computes an element on its own, by plain loops.
//!
//! With one lane it is the generic schedule.

use std::fmt;

use kernym_runtime::manifest::Launch;

use super::emit::Emitter;
use super::inline::Formula;
use super::space::{Assignment, COLUMN, ROW, Strip, flatten, in_memory_order};
use super::structure::split_axes;
use super::template::{Emit, tensors_of};
use super::{cpu, cuda};
use crate::dsl::{TensorId, Var};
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

    pub fn new(formula: &Formula, whole: &Assignment, target: Target) -> Self {
        let (parallel, serial) = split_axes(formula);
        let axes = in_memory_order(&parallel, Some(whole.offset()));
        let elements: usize = axes.iter().map(|axis| axis.extent).product();
        let last = axes.len().saturating_sub(1);
        let inner = axes.get(last).map_or(1, |axis| axis.extent);
        let lanes = match target {
            Target::Cpu(isa) => isa.lanes().min(elements.next_power_of_two()),
            Target::Cuda(_) if elements >= GPU_VECTOR_ELEMENTS && inner % 4 == 0 => 4,
            Target::Cuda(_) => 1,
        };
        // One long axis wastes no lanes; but if that scatters its accesses, the last axis serves.
        let (flat, bindings) = flatten(&axes, COLUMN);
        let streams = Strip::new(flat, lanes).streams(&whole.value.substitute(&bindings));
        let split = if streams || inner < lanes / 2 { 0 } else { last };
        Self::over(whole, &axes[..split], &axes[split..], lanes, serial)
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
