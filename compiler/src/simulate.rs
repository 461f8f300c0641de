//! Runs a whole plan in the kernel IR's interpreter.

use indexmap::IndexMap;
use kernym_format::Tensor;

use crate::dsl::MAX_ELEMENTS;
use crate::error::{Error, Result, refuse};
use crate::graph::Machine;
use crate::kir;
use crate::model::in_order;
use crate::plan::Plan;
use crate::schedule::Lowered;

struct Simulator<'a> {
    plan: &'a Plan<'a>,
    lowered: &'a [Lowered],
    /// The contents of each buffer.
    memory: Vec<Vec<u8>>,
}

impl Plan<'_> {
    /// Runs the kernels in an interpreter of the kernel IR, which needs no GPU and reports races
    /// and out-of-bounds accesses. It is for testing schedules on small sizes.
    #[doc(hidden)]
    pub fn interpret(&self, inputs: &IndexMap<String, Tensor>) -> Result<IndexMap<String, Tensor>> {
        let (scheduled, graph, inputs) =
            (&self.scheduled, &self.tasks.graph, in_order(self.model, inputs)?);
        let (dims, mut memory) = (self.model.dim_values(&inputs)?, Vec::new());
        for buffer in &scheduled.buffers {
            let weight = buffer.weight.as_ref().map(|weight| weight.tensor()).transpose()?;
            memory.push(weight.map_or(Vec::new(), |weight| weight.bytes().to_vec()));
        }
        for (buffer, tensor) in scheduled.inputs.iter().zip(inputs) {
            memory[buffer.0] = tensor.bytes().to_vec();
        }
        let mut simulator = Simulator { plan: self, lowered: self.lower()?, memory };
        let (dims, mut outputs) = (graph.follow(&mut simulator, dims)?, IndexMap::new());
        for ((name, &value), buffer) in graph.outputs.iter().zip(&scheduled.outputs) {
            let ty = graph[value].ty.at(&dims);
            let tensor =
                Tensor::from_bytes(ty.dtype, &ty.fixed_shape(), simulator.memory[buffer.0].clone());
            outputs.insert(name.clone(), tensor.map_err(|error| Error::bug("schedule", error))?);
        }
        Ok(outputs)
    }
}

impl Machine for Simulator<'_> {
    fn run_stage(&mut self, stage: usize, dims: &[i64]) -> Result<()> {
        let Self { plan, lowered, memory } = self;
        for position in plan.kernels_of_stage(stage) {
            let (kernel, symbol) =
                (&plan.scheduled.kernels[position], &plan.kernels()[position].symbol);
            let body = &lowered[kernel.body(|size| size.at(dims))];
            let (function, faults) = (&body.at(dims), &body.faults);
            // All ones is NaN, so an element that no kernel writes shows in the result.
            for buffer in kernel.workspace.iter().chain(&kernel.writes) {
                let bytes = plan.scheduled.buffers[buffer.0].bytes.at(dims) as usize;
                if bytes > MAX_ELEMENTS * size_of::<u64>() {
                    refuse!("{symbol}: a tensor must have at most {MAX_ELEMENTS} elements");
                }
                memory[buffer.0].resize(bytes, 0xff);
            }
            let buffers = kernel.reads.iter().chain(&kernel.workspace).chain(&kernel.writes);
            let buffers = buffers.map(|buffer| memory[buffer.0].clone());
            let mut arguments: Vec<_> = buffers.chain([vec![0; size_of::<u32>()]]).collect();
            let outcome = kir::interpret::run(function, &mut arguments);
            outcome.map_err(|problem| {
                Error::bug("a schedule", format!("{symbol}: {}", problem.describe(function)))
            })?;
            let fault_word = arguments.pop().expect("it was added last");
            if let Some(fault) = usize::from(fault_word[0]).checked_sub(1) {
                refuse!("{symbol}: {}", faults[fault]);
            }
            for (buffer, bytes) in kernel.writes.iter().rev().zip(arguments.into_iter().rev()) {
                memory[buffer.0] = bytes;
            }
        }
        Ok(())
    }

    fn operand(&mut self, operand: usize, _: &[i64]) -> Result<Vec<u8>> {
        Ok(self.memory[self.plan.scheduled.operands[operand].0].clone())
    }

    fn variable(&mut self, variable: usize) -> &mut Vec<u8> {
        &mut self.memory[self.plan.scheduled.variables[variable].0]
    }
}
