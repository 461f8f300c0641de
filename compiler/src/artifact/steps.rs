//! Writes a plan's steps for the manifest, with the kernels of each stage between them.

use kernym_format::manifest::{self, FoundSize, SizeId};

use crate::graph::{Assignment, Control, Found, Step};
use crate::plan::Plan;
use crate::size::Size;

pub(super) fn describe_found(
    control: &Control,
    formula: &mut dyn FnMut(Size) -> SizeId,
) -> Vec<FoundSize> {
    let describe = |found: &Found| {
        let Found { name, origin, range: [low, high], size, cause, .. } = found.clone();
        FoundSize {
            name,
            origin,
            low,
            high,
            example: size.at_example(),
            size: formula(size),
            cause,
        }
    };
    control.found.iter().map(describe).collect()
}

pub(super) fn describe_steps(
    plan: &Plan,
    formula: &mut dyn FnMut(Size) -> SizeId,
) -> Vec<manifest::Step> {
    let (graph, scheduled) = (&plan.tasks.graph, &plan.scheduled);
    if graph.control.steps.is_empty() {
        return Vec::new();
    }
    let (operand, variable) =
        (|it: usize| scheduled.operands[it].0, |it: usize| scheduled.variables[it].0);
    // Where each stage starts among the manifest's steps.
    let (mut steps, mut starts) = (Vec::new(), Vec::new());
    for stage in 0..=graph.control.steps.len() {
        starts.push(steps.len());
        let kernels = plan.kernels_of_stage(stage);
        steps.extend((!kernels.is_empty()).then_some(manifest::Step::Launch { kernels }));
        steps.extend(graph.control.steps.get(stage).map(|step| match step.clone() {
            Step::Read { operand: from, sizes } => manifest::Step::Read {
                buffer: operand(from),
                dtype: graph[graph.operands[from]].ty.dtype,
                sizes,
            },
            Step::Draw { sizes } => manifest::Step::Draw { sizes },
            Step::Assign(Assignment { sizes, tensors }) => manifest::Step::Assign {
                sizes: sizes.into_iter().map(|(to, size)| (to, formula(size))).collect(),
                buffers:
                    tensors.into_iter().map(|(to, from)| (variable(to), operand(from))).collect(),
            },
            Step::Append { variable: to, operand: from } => {
                manifest::Step::Append { to: variable(to), from: operand(from) }
            }
            Step::JumpUnless { condition, to } => {
                manifest::Step::JumpUnless { condition: formula(condition), to }
            }
            Step::Jump { to } => manifest::Step::Jump { to },
        }));
    }
    for step in &mut steps {
        if let manifest::Step::JumpUnless { to, .. } | manifest::Step::Jump { to } = step {
            *to = starts[*to];
        }
    }
    steps
}
