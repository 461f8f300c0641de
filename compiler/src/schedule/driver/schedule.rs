//! The result of scheduling: the kernels, their bodies and their buffers.

use std::collections::HashMap;

use indexmap::IndexSet;
use kernym_format::DType;
use petgraph::graph::NodeIndex;

use super::work::Work;
use crate::dsl::TensorId;
use crate::graph::ValueId;
use crate::schedule::storage::{Buffer, BufferId};
use crate::schedule::template::{Body, Decision, Selection};
use crate::size::Size;

pub(crate) struct Kernel {
    pub task: NodeIndex,
    /// The compute nodes that it writes. It is named for the first.
    pub nodes: Vec<TensorId>,
    /// Whether it only reduces pieces of that node's terms, for a later kernel to finish.
    pub is_partial: bool,
    /// Positions in [`Scheduled::bodies`]. There is one unless its sizes are open.
    pub bodies: Vec<usize>,
    /// Which of those to launch.
    pub selection: Selection,
    pub reads: Vec<BufferId>,
    /// Memory that only this kernel uses. Its argument comes before those that are written.
    pub workspace: Option<BufferId>,
    pub writes: Vec<BufferId>,
    pub work: Work,
    /// The optimisations that its task missed, each with the condition that failed.
    pub remarks: Vec<String>,
}

impl Kernel {
    /// The position in [`Scheduled::bodies`] of the body that it launches when sizes have this `value`.
    pub fn body(&self, value: impl Fn(Size) -> i64) -> usize {
        self.bodies[self.selection.evaluate(&value)]
    }
}

pub(crate) struct Scheduled {
    /// In launch order.
    pub kernels: Vec<Kernel>,
    pub bodies: IndexSet<Body>,
    pub buffers: Vec<Buffer>,
    pub inputs: Vec<BufferId>,
    pub outputs: Vec<BufferId>,
    /// Those of the graph's steps.
    pub operands: Vec<BufferId>,
    pub variables: Vec<BufferId>,
    /// For each task's result, its buffer, the type that it is stored as, and its strides.
    pub results: HashMap<ValueId, (BufferId, DType, Vec<Size>)>,
    /// For a buffer whose elements are indices into tables, the length of the shortest table.
    pub index_bounds: HashMap<BufferId, usize>,
    pub decisions: Vec<Decision>,
}
