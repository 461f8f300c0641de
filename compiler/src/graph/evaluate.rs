//! Computes a graph with the reference interpreter, one operator at a time.

use std::collections::HashMap;

use kernym_format::Tensor;

use super::{Graph, Machine, ValueId};
use crate::error::{Error, Result};
use crate::ops::Op;

struct Evaluator<'a> {
    graph: &'a Graph,
    /// The operators of each stage.
    stages: HashMap<usize, Vec<ValueId>>,
    /// All the outputs of each input and operator.
    results: HashMap<ValueId, Vec<Tensor>>,
    variables: Vec<Vec<u8>>,
}

impl Graph {
    pub fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let length = |(input, axis): (usize, usize)| inputs[input].shape()[axis] as i64;
        let given =
            self.inputs.values().zip(inputs).map(|(&value, tensor)| (value, vec![tensor.clone()]));
        let variables = vec![Vec::new(); self.variables.len()];
        let mut evaluator = Evaluator {
            graph: self,
            stages: self.by_stage()?,
            results: given.collect(),
            variables,
        };
        let dims =
            self.follow(&mut evaluator, self.dim_axes().into_iter().map(length).collect())?;
        self.outputs.values().map(|&output| evaluator.tensor(output, &dims)).collect()
    }

    fn by_stage(&self) -> Result<HashMap<usize, Vec<ValueId>>> {
        let (ready, mut stages, mut operators) =
            (self.stages(), Vec::new(), HashMap::<_, Vec<_>>::new());
        for value in self.values() {
            let node = &self[value];
            let own = match &node.op {
                Op::Variable(variable) => ready.of_variable[*variable],
                Op::Constant(constant) if constant.is_open() => {
                    ready.of_task(&constant.flatten_open().0)
                }
                Op::Input(_) | Op::Constant(_) | Op::Result(_) => 0,
                _ if self.control.steps.is_empty() => 0,
                op => ready.of_task(&*op.define(&self.types(&node.inputs))?),
            };
            let stage = node.inputs.iter().map(|input| stages[input.0]).fold(own, usize::max);
            stages.push(stage);
            if !node.op.is_leaf() {
                operators.entry(stage).or_default().push(value);
            }
        }
        Ok(operators)
    }
}

impl Evaluator<'_> {
    fn tensor(&self, value: ValueId, dims: &[i64]) -> Result<Tensor> {
        let node = &self.graph[value];
        match &node.op {
            Op::Constant(constant) => constant.tensor_at(dims),
            Op::Variable(variable) => {
                let (shape, bytes) =
                    (node.ty.at(dims).fixed_shape(), self.variables[*variable].clone());
                Tensor::from_bytes(node.ty.dtype, &shape, bytes)
                    .map_err(|error| Error::bug("control", error))
            }
            _ => Ok(self.results[&value][0].clone()),
        }
    }
}

impl Machine for Evaluator<'_> {
    fn run_stage(&mut self, stage: usize, dims: &[i64]) -> Result<()> {
        for &value in self.stages.get(&stage).into_iter().flatten() {
            let node = &self.graph[value];
            let results = if let Op::Result(position) = node.op {
                vec![self.results[&node.inputs[0]][position].clone()]
            } else {
                let operands = node.inputs.iter().map(|&input| self.tensor(input, dims));
                let operands = operands.collect::<Result<Vec<_>>>()?;
                let task = node.op.define(&self.graph.types(&node.inputs))?;
                if task.is_open() {
                    task.at(dims).evaluate(&operands)?
                } else {
                    task.evaluate(&operands)?
                }
            };
            self.results.insert(value, results);
        }
        Ok(())
    }

    fn operand(&mut self, operand: usize, dims: &[i64]) -> Result<Vec<u8>> {
        let value = self.graph.operands[operand];
        Ok(match self.graph[value].op {
            Op::Variable(variable) => self.variables[variable].clone(),
            _ => self.tensor(value, dims)?.bytes().to_vec(),
        })
    }

    fn variable(&mut self, variable: usize) -> &mut Vec<u8> {
        &mut self.variables[variable]
    }
}
