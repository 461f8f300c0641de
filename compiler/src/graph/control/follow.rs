//! Follows a graph's steps for the interpreters.

use kernym_format::manifest::{drawn, size_of_element};

use super::{Assignment, Control, Found, Step};
use crate::error::{Result, refuse};
use crate::graph::Graph;
use crate::size::Size;

/// An interpreter that [`Graph::follow`] drives. Each method is given the value of every dimension.
pub(crate) trait Machine {
    fn run_stage(&mut self, stage: usize, dims: &[i64]) -> Result<()>;
    fn operand(&mut self, operand: usize, dims: &[i64]) -> Result<Vec<u8>>;
    fn variable(&mut self, variable: usize) -> &mut Vec<u8>;
}

impl Graph {
    /// Runs every step and stage on `machine`, as a model's first run with seed 0 does. It takes
    /// the inputs' dimensions, and gives all of them.
    pub fn follow(&self, machine: &mut impl Machine, mut dims: Vec<i64>) -> Result<Vec<i64>> {
        dims.extend(self.control.found.iter().filter_map(|it| it.dim).map(|_| 0));
        let (mut next, mut draws) = (0, 0..);
        loop {
            machine.run_stage(next, &dims)?;
            let Some(step) = self.control.steps.get(next) else { return Ok(dims) };
            next += 1;
            let mut found = Vec::new();
            match step {
                Step::Read { operand, sizes } => {
                    let (dtype, bytes) =
                        (self[self.operands[*operand]].ty.dtype, machine.operand(*operand, &dims)?);
                    let values = bytes.chunks(dtype.size()).map(|it| size_of_element(it, dtype));
                    found.extend(
                        sizes.iter().zip(values).filter_map(|(to, value)| Some(((*to)?, value))),
                    );
                }
                Step::Draw { sizes } => {
                    found.extend(sizes.iter().zip(&mut draws).map(|(&to, at)| (to, drawn(0, at))))
                }
                Step::Assign(Assignment { sizes, tensors }) => {
                    found.extend(sizes.iter().map(|&(to, size)| (to, size.at(&dims))));
                    let values =
                        tensors.iter().map(|&(to, from)| Ok((to, machine.operand(from, &dims)?)));
                    for (to, bytes) in values.collect::<Result<Vec<_>>>()? {
                        *machine.variable(to) = bytes;
                    }
                }
                &Step::Append { variable, operand } => {
                    let added = machine.operand(operand, &dims)?;
                    machine.variable(variable).extend(added);
                }
                &Step::JumpUnless { condition, to } if condition.at(&dims) <= 0 => next = to,
                Step::JumpUnless { .. } => {}
                Step::Jump { to } => next = *to,
            }
            self.control.set_found(&mut dims, &found)?;
        }
    }
}

impl Control {
    fn set_found(&self, dims: &mut [i64], values: &[(usize, i64)]) -> Result<()> {
        for &(found, value) in values {
            self.found[found].dim.into_iter().for_each(|dim| dims[dim] = value);
        }
        for &(found, value) in values {
            let Found { name, origin, range: [low, high], size, .. } = &self.found[found];
            let is_broken =
                |it: &&(Size, String)| it.0.last_found() == Some(found) && it.0.at(dims) < 0;
            let message = match self.conditions.iter().find(is_broken) {
                Some((_, message)) => message.clone(),
                None if size.at(dims) != value => format!("{name} must be {size}"),
                None if !(low..=high).contains(&&value) => {
                    format!("{name} must be in {low}..{high}")
                }
                None => continue,
            };
            refuse!("{message}; but {name}, {origin}, is {value}");
        }
        Ok(())
    }
}
