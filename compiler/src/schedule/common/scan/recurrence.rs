//! The template for any scan: a team takes one entry of the batch through all its steps.
//!
//! A step is a few stages with a barrier after each: one for each node that the kernel keeps, then
//! one that writes the next state.

use std::fmt;

use super::memory::Memory;
use super::step::{Kept, Step, Steps};
use crate::dsl::{Atom, Expr, Index, STEP, TensorId, TensorType, Var};
use crate::schedule::common::ordered::{self, indices};
use crate::schedule::structure::space::{COLUMN, ROW, Strip, fixed_stride, flatten};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::{Team, Teams, threads};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, Tensors, tensors_of};
use crate::size::Size;

/// With vectors, this many independent accumulators hide the latency of the additions.
const ACCUMULATORS: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Recurrence {
    entry: Var,
    steps: Steps,
    memory: Memory,
    start: Stage,
    stages: Vec<Stage>,
    teams: Teams,
}

/// One entry's part of a tensor, whose vectors the team shares out.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Stage {
    places: Vec<Expr>,
    value: Expr,
    row: Var,
    strip: Strip,
}

pub(crate) fn build(request: &mut Request) -> Built {
    let step = &Step::new(request)?;
    let Step { state, nodes, .. } = step;
    let next = Memory::next_place(step);
    let mut stage = |kept: &Kept, places: &[&Expr], value: &Expr| {
        let value = match kept.axes.last().filter(|_| request.is_tuned()) {
            Some(&column) => with_weights_along(column, value, request.tensors),
            None => value.clone(),
        };
        Stage::new(request, step, kept, places, &value)
    };
    let start = stage(state, &[&next], &state.value);
    let mut stages: Vec<_> =
        nodes.iter().map(|kept| stage(kept, &[&kept.place], &kept.value)).collect();
    stages.push(stage(state, &[&next, &step.place], &step.next));

    let memory = Memory::new(step);
    let width = stages.iter().map(Stage::vectors).fold(Size::ONE, Size::max);
    let entry = step.entries(state).0;
    let teams = Teams::new(&request.device, entry.extent, width, memory.bytes());
    Ok(Box::new(Recurrence { entry, steps: step.steps, memory, start, stages, teams }))
}

impl Template for Recurrence {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.values()).into_iter().filter(|&id| !self.memory.holds(id)).collect()
    }

    fn values(&self) -> Vec<&Expr> {
        [&self.start].into_iter().chain(&self.stages).map(|stage| &stage.value).collect()
    }

    fn workspace_bytes(&self) -> Size {
        self.teams.workspace_bytes()
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let work =
            |stage: &Stage| threads::work(&stage.value).saturating_mul(stage.vectors().example());
        let work = self.stages.iter().map(work).fold(0, usize::saturating_add);
        self.teams.launch(kernel, work.saturating_mul(self.steps.var.extent.example()), |team| {
            let scope = kernel.scope().with(self.entry, team.item);
            self.memory.bind(kernel, team.memory, kernel.builder.index(1));
            self.start.emit(&scope, team);
            kernel.builder.repeat(self.steps.var.extent, 0, |count| {
                self.memory.bind(kernel, team.memory, count);
                let scope = scope.with(self.steps.var, self.steps.position(count));
                self.stages.iter().for_each(|stage| stage.emit(&scope, team));
            });
        })
    }
}

impl Stage {
    fn new(request: &Request, step: &Step, kept: &Kept, places: &[&Expr], value: &Expr) -> Self {
        let (outer, inner) = kept.axes.split_at(kept.axes.len().saturating_sub(1));
        let ((row, by_row), (column, by_column)) = (flatten(outer, ROW), flatten(inner, COLUMN));
        let lanes = ordered::lanes(request, column.extent);
        let is_wide = lanes > 1
            && !value.reductions().is_empty()
            && column.extent.example() >= ACCUMULATORS * lanes;
        let strip = Strip::new(column, if is_wide { ACCUMULATORS * lanes } else { lanes });
        let bindings = [step.entries(kept).1, by_row, by_column].concat();
        let arrange = |expr: &Expr| strip.apply(&expr.substitute(&bindings));
        let places = places.iter().map(|place| arrange(place)).collect();
        Self { places, value: arrange(value), row, strip }
    }

    fn vectors(&self) -> Size {
        self.row.extent * self.strip.steps()
    }

    fn emit<'b>(&self, scope: &Scope<'b>, team: Team<'b>) {
        let steps = self.strip.steps();
        team.share(self.vectors(), |vector| {
            let mut scope =
                scope.with(self.row, vector / steps).at_vector(self.strip, vector % steps, steps);
            let value = scope.value(&self.value);
            self.places.iter().for_each(|place| scope.store(place, value));
        });
    }
}

/// Repacks each weight that every step would otherwise read with a stride along `column`.
fn with_weights_along(column: Var, value: &Expr, tensors: &mut Tensors) -> Expr {
    let mut repack = |part: &Expr| {
        let load = part.as_load().filter(|load| load.guards.is_empty())?;
        let (offset, weight) = (&load.index[0], tensors.constant(load.tensor)?.ty().clone());
        let mut vars = Vec::new();
        offset.for_each_atom(&mut |atom| match atom {
            Atom::Var(var) if *var != column && !vars.contains(var) => vars.push(*var),
            _ => {}
        });
        vars.push(column);
        let shape: Vec<_> = vars.iter().map(|var| var.extent).collect();
        let elements = shape.iter().product::<Size>().known()?;
        if matches!(fixed_stride(offset, column.id), Some(0 | 1))
            || offset.free().has(STEP)
            || !part.kind().operands().is_empty()
            || elements > weight.elements().get()
            || offset.uses_open_size()
        {
            return None;
        }
        let element = |index: &[Index]| {
            part.substitute(&vars.iter().copied().zip(index.to_vec()).collect::<Vec<_>>())
        };
        let packed = tensors.add_weight(TensorType::new(weight.dtype, &shape), element).ok()?;
        let offset = Index::flatten(&indices(&vars), &shape);
        Some((part.clone(), Expr::load(packed, weight.dtype, vec![offset], Vec::new())))
    };
    value.replace(&mut value.parts().into_iter().filter_map(&mut repack).collect())
}

impl fmt::Display for Recurrence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "recurrence of {} stages, an entry to a {}", self.stages.len(), self.teams.word())
    }
}
