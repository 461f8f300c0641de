//! What has been scheduled so far, and where each value of the graph is stored.

use std::collections::HashMap;

use indexmap::IndexSet;

use super::schedule::{Kernel, Scheduled};
use crate::device::Device;
use crate::dsl::{Ordered, Task, TensorId};
use crate::fuse::TaskGraph;
use crate::graph::ValueId;
use crate::options::Options;
use crate::schedule::storage::{BufferId, Buffers, Stored, Uses, stored_type};
use crate::schedule::template::{Body, Decision, Output};
use crate::size::Size;

pub(super) struct State<'a> {
    pub tasks: &'a TaskGraph,
    pub options: Options,
    pub device: Device,
    pub buffers: Buffers,
    pub values: HashMap<ValueId, Stored>,
    pub kernels: Vec<Kernel>,
    /// Those of each kernel. Equal ones are merged at the end.
    pub bodies: Vec<Vec<Body>>,
    pub index_bounds: HashMap<BufferId, usize>,
    pub decisions: Vec<Decision>,
    uses: Uses,
}

impl<'a> State<'a> {
    pub fn new(tasks: &'a TaskGraph, options: Options) -> Self {
        Self {
            tasks,
            options,
            device: options.target.device(),
            buffers: Buffers::default(),
            values: HashMap::new(),
            kernels: Vec::new(),
            bodies: Vec::new(),
            index_bounds: HashMap::new(),
            decisions: Vec::new(),
            uses: Uses::of(tasks, options.precision),
        }
    }

    /// Where `value` is. An input or a constant keeps the type and the order that the model gives it.
    pub fn stored(&mut self, value: ValueId) -> Stored {
        let graph = &self.tasks.graph;
        let given = || match graph.constant(value) {
            Some(constant) => Stored::constant(constant.clone()),
            None => self.buffers.allocate(&graph[value].ty, None),
        };
        self.values.entry(value).or_insert_with(given).clone()
    }

    pub fn buffer(&mut self, value: ValueId) -> BufferId {
        let stored = self.stored(value);
        self.buffers.id(&stored)
    }

    /// How `node` may be stored. It is the graph's `value` if other tasks read it, and `is_factor`
    /// says whether a product in its own task does.
    pub fn output(
        &self,
        task: &Task,
        node: TensorId,
        value: Option<ValueId>,
        is_factor: bool,
    ) -> Output {
        let declared = task.tensor(node).ty.dtype;
        let is_in_place = value.is_some_and(|value| self.tasks.in_place.contains_key(&value));
        if is_in_place || value.is_some_and(|value| self.tasks.stored_outputs.contains(&value)) {
            return Output {
                dtype: declared,
                product_dtype: declared,
                is_row_major: true,
                is_in_place,
            };
        }
        // A scatter accumulates in the buffer that it writes, so a half would round at each update.
        let accumulates = matches!(task.ordered(node), Some(Ordered::Scatter(_)));
        let [dtype, product_dtype] = [false, true].map(|is_product| {
            let narrow =
                is_factor || value.is_some_and(|value| self.uses.allows_half(value, is_product));
            stored_type(declared, self.options.precision, narrow && !accumulates)
        });
        Output { dtype, product_dtype, is_row_major: false, is_in_place: false }
    }

    pub fn finish(mut self, inputs: Vec<BufferId>) -> Scheduled {
        let tasks = self.tasks;
        let mut outputs: Vec<_> =
            tasks.stored_outputs.iter().map(|&output| self.buffer(output)).collect();
        let operands = outputs.split_off(tasks.graph.outputs.len());
        let variables =
            tasks.graph.variables.iter().map(|&variable| self.buffer(variable)).collect();
        let written = tasks.tasks.node_weights().flat_map(|task| task.outputs.iter().flatten());
        let locate = |&value: &ValueId| {
            let stored = self.stored(value);
            (value, (self.buffers.id(&stored), stored.dtype, stored.strides))
        };
        let results = written.map(locate).collect();
        let Self { mut kernels, bodies: mut own, buffers, index_bounds, decisions, .. } = self;
        give_head_starts(&mut own);
        let mut bodies = IndexSet::new();
        for (kernel, own) in kernels.iter_mut().zip(own) {
            kernel.bodies = own.into_iter().map(|body| bodies.insert_full(body).0).collect();
        }
        let buffers = buffers.into_list();
        Scheduled {
            kernels,
            bodies,
            buffers,
            inputs,
            outputs,
            operands,
            variables,
            results,
            index_bounds,
            decisions,
        }
    }
}

/// Tells the bodies of each kernel what head start the next product asks for.
fn give_head_starts(kernels: &mut [Vec<Body>]) {
    let mut next = Size::ZERO;
    for bodies in kernels.iter_mut().rev() {
        bodies.iter_mut().for_each(|body| body.next_head_start = next);
        let asked = bodies.iter().filter_map(|body| body.template.head_start());
        next = asked.reduce(Size::max).unwrap_or(next);
    }
}
