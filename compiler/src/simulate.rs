//! Runs a whole plan in the kernel IR's interpreter.

use indexmap::IndexMap;
use kernym_format::Tensor;

use crate::error::{Error, Result, refuse};
use crate::kir;
use crate::model::in_order;
use crate::plan::Plan;

impl Plan<'_> {
    /// Runs the kernels in an interpreter of the kernel IR, which needs no GPU and reports races
    /// and out-of-bounds accesses. It is for testing schedules on small sizes.
    #[doc(hidden)]
    pub fn interpret(&self, inputs: &IndexMap<String, Tensor>) -> Result<IndexMap<String, Tensor>> {
        let (scheduled, graph, lowered) = (&self.scheduled, &self.tasks.graph, self.lower()?);
        let inputs = in_order(self.model, inputs)?;
        let (dims, mut memory) = (self.model.dim_values(&inputs)?, Vec::new());
        for buffer in &scheduled.buffers {
            // All ones is NaN, so an element that no kernel writes shows in the result.
            memory.push(match &buffer.weight {
                Some(weight) => weight.tensor()?.bytes().to_vec(),
                None => vec![0xff; buffer.bytes.at(&dims) as usize],
            });
        }
        for (buffer, tensor) in scheduled.inputs.iter().zip(inputs) {
            memory[buffer.0] = tensor.bytes().to_vec();
        }
        for (kernel, name) in scheduled.kernels.iter().zip(self.kernels()) {
            let body = &lowered[kernel.body(|size| size.at(&dims))];
            let (function, faults) = (&body.at(&dims), &body.faults);
            let buffers = kernel.reads.iter().chain(&kernel.workspace).chain(&kernel.writes);
            let buffers = buffers.map(|buffer| memory[buffer.0].clone());
            let mut arguments: Vec<_> = buffers.chain([vec![0; size_of::<u32>()]]).collect();
            let outcome = kir::interpret::run(function, &mut arguments);
            outcome.map_err(|problem| {
                Error::bug("a schedule", format!("{}: {}", name.symbol, problem.describe(function)))
            })?;
            let fault_word = arguments.pop().expect("it was added last");
            if let Some(fault) = usize::from(fault_word[0]).checked_sub(1) {
                refuse!("{}: {}", name.symbol, faults[fault]);
            }
            for (buffer, bytes) in kernel.writes.iter().rev().zip(arguments.into_iter().rev()) {
                memory[buffer.0] = bytes;
            }
        }
        let mut outputs = IndexMap::new();
        for ((name, &value), buffer) in graph.outputs.iter().zip(&scheduled.outputs) {
            let ty = graph[value].ty.at(&dims);
            let tensor = Tensor::from_bytes(ty.dtype, &ty.fixed_shape(), memory[buffer.0].clone());
            outputs.insert(name.clone(), tensor.map_err(|error| Error::bug("schedule", error))?);
        }
        Ok(outputs)
    }
}
