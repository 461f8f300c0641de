//! Deterministic text for a graph.

use std::fmt;

use super::{Assignment, Graph, Step, ValueId};
use crate::ops::Op;

impl Graph {
    fn operand_text(&self, value: ValueId) -> String {
        match &self[value].op {
            Op::Constant(constant) => match constant.scalar() {
                Some(scalar) => scalar.to_string(),
                None => constant.ty().to_string(),
            },
            _ => format!("%{}", value.0),
        }
    }

    fn step_text(&self, step: &Step) -> String {
        let operand = |operand: usize| self.operand_text(self.operands[operand]);
        let (variable, found) =
            (|it: usize| self.variables[it].0, |it: usize| &*self.control.found[it].name);
        match step {
            Step::Read { operand: from, sizes } => {
                let names = Vec::from_iter(sizes.iter().map(|it| it.map_or("_", found)));
                format!("{} = read {}", names.join(", "), operand(*from))
            }
            Step::Draw { sizes } => {
                format!("{} = draw", Vec::from_iter(sizes.iter().map(|&it| found(it))).join(", "))
            }
            Step::Assign(Assignment { sizes, tensors }) => {
                let sizes = sizes.iter().map(|&(to, size)| format!("{} = {size}", found(to)));
                let tensors = tensors
                    .iter()
                    .map(|&(to, from)| format!("%{} = {}", variable(to), operand(from)));
                Vec::from_iter(sizes.chain(tensors)).join(", ")
            }
            &Step::Append { variable: to, operand: from } => {
                format!("append {} to %{}", operand(from), variable(to))
            }
            Step::JumpUnless { condition, to } => format!("unless {condition} > 0, jump to {to}"),
            Step::Jump { to } => format!("jump to {to}"),
        }
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, &input) in &self.inputs {
            writeln!(f, "%{}: {} = input {name:?}", input.0, self[input].ty)?;
        }
        for value in self.values() {
            let node = &self[value];
            if matches!(node.op, Op::Input(_) | Op::Constant(_)) {
                continue;
            }
            let operands: Vec<_> =
                node.inputs.iter().map(|&input| self.operand_text(input)).collect();
            let sources = self.source_indices(&node.origins);
            writeln!(
                f,
                "%{}: {} = {}({})  # {:?} {sources:?}",
                value.0,
                node.ty,
                node.op,
                operands.join(", "),
                node.origins.layer.path,
            )?;
        }
        for (position, step) in self.control.steps.iter().enumerate() {
            writeln!(f, "step {position}: {}", self.step_text(step))?;
        }
        for (name, &output) in &self.outputs {
            writeln!(f, "output {name:?} = {}", self.operand_text(output))?;
        }
        Ok(())
    }
}
