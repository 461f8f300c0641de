//! What the host does between kernels: it reads sizes, takes branches and repeats loops.
//!
//! The graph itself stays flat. A step takes values from it, its *operands*, and gives it leaves, its
//! *variables*. Each branch or loop body gets variables and dimensions of its own for all that it
//! uses. So its nodes depend on its first step, and nothing that it assumes holds outside it.

mod branch;
mod follow;
mod host;
mod region;
mod repeat;

pub(crate) use branch::Branch;
pub(crate) use follow::Machine;
pub(crate) use host::Host;
pub(crate) use region::Region;
pub(crate) use repeat::{Collect, Loop, Round};

use super::{Graph, ValueId};
use crate::dsl::Task;
use crate::size::Size;

#[derive(Clone, Debug, Default)]
pub(crate) struct Control {
    pub steps: Vec<Step>,
    pub found: Vec<Found>,
    /// Sizes that depend on those and must not be negative, each with its error.
    pub conditions: Vec<(Size, String)>,
}

/// A size that gets its value during a run.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub name: String,
    pub origin: String,
    pub range: [i64; 2],
    /// Its position among the open dimensions, unless it must follow other sizes.
    pub dim: Option<usize>,
    pub size: Size,
    /// The node that needs it to follow them.
    pub cause: Option<String>,
}

/// As the [manifest's](kernym_format::manifest::Step). An operand is a position in
/// [`Graph::operands`], and a variable one in [`Graph::variables`].
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Read { operand: usize, sizes: Vec<Option<usize>> },
    Draw { sizes: Vec<usize> },
    Assign(Assignment),
    Append { variable: usize, operand: usize },
    JumpUnless { condition: Size, to: usize },
    Jump { to: usize },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Assignment {
    pub sizes: Vec<(usize, Size)>,
    /// Each variable with the operand that it becomes.
    pub tensors: Vec<(usize, usize)>,
}

/// When each variable and each found size is ready. Work of stage `n` runs just before step `n`.
pub(crate) struct Stages {
    pub of_variable: Vec<usize>,
    of_found: Vec<usize>,
}

impl Stages {
    /// When all the sizes of `task` are ready.
    pub fn of_task(&self, task: &Task) -> usize {
        if self.of_found.is_empty() {
            return 0;
        }
        // A loop's own sizes are assigned again after its body, so the last may not be the latest.
        task.sizes()
            .into_iter()
            .flat_map(Size::found)
            .map(|it| self.of_found[it])
            .max()
            .unwrap_or(0)
    }
}

impl Control {
    /// Whether work of this stage may be skipped or repeated.
    pub fn is_conditional(&self, stage: usize) -> bool {
        self.steps.iter().enumerate().any(|(position, step)| match *step {
            Step::JumpUnless { to, .. } | Step::Jump { to } => position < stage && stage < to,
            _ => false,
        })
    }
}

impl Graph {
    /// Makes `value` available to a step.
    pub fn add_operand(&mut self, value: ValueId) -> usize {
        self.operands.push(value);
        self.operands.len() - 1
    }

    /// Gives the new step's position.
    pub fn add_step(&mut self, step: Step) -> usize {
        self.control.steps.push(step);
        self.control.steps.len() - 1
    }

    /// The values that must be stored as they are declared: the outputs, and then the operands.
    pub fn roots(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.values().chain(&self.operands).copied()
    }

    /// Takes the outputs' names from `like`, and a value for each of its [`roots`](Self::roots).
    pub fn set_roots(&mut self, like: &Self, mut values: impl Iterator<Item = ValueId>) {
        self.outputs = like.outputs.keys().cloned().zip(&mut values).collect();
        self.operands = values.collect();
    }

    /// The last step that assigns something decides its stage, which puts the users of a branch's
    /// results after both its sides.
    pub fn stages(&self) -> Stages {
        let (mut of_variable, mut of_found) =
            (vec![0; self.variables.len()], vec![0; self.control.found.len()]);
        for (next, step) in (1..).zip(&self.control.steps) {
            match step {
                Step::Read { sizes, .. } => {
                    sizes.iter().flatten().for_each(|&it| of_found[it] = next)
                }
                Step::Draw { sizes } => sizes.iter().for_each(|&it| of_found[it] = next),
                Step::Assign(Assignment { sizes, tensors }) => {
                    sizes.iter().for_each(|it| of_found[it.0] = next);
                    tensors.iter().for_each(|it| of_variable[it.0] = next);
                }
                Step::Append { .. } | Step::JumpUnless { .. } | Step::Jump { .. } => {}
            }
        }
        Stages { of_variable, of_found }
    }
}
