//! The facts about a graph that fusion decides by. None of them depends on sizes.

use std::collections::HashSet;

use petgraph::graph::{DiGraph, NodeIndex};

use crate::graph::{Graph, ValueId};
use crate::ops::{Class, Op};

/// In a chain of views, one in this many is stored. That bounds the recursion that applies them.
const MAX_VIEW_CHAIN: usize = 16;

pub(super) struct Dataflow<'a> {
    pub graph: &'a Graph,
    /// The values whose memory the model's caller or a step reads.
    pub outputs: &'a [ValueId],
    /// An edge leads from a value to each node that reads it.
    edges: DiGraph<(), ()>,
    needed: Vec<bool>,
    stored: HashSet<ValueId>,
    statistics: Vec<bool>,
}

impl<'a> Dataflow<'a> {
    pub fn new(graph: &'a Graph, outputs: &'a [ValueId]) -> Self {
        let needed = graph.needed_by(outputs.iter().copied());
        let mut edges = DiGraph::new();
        let mut stored: HashSet<_> = outputs.iter().copied().collect();
        let mut view_chains = vec![0; graph.values().len()];
        let mut statistics: Vec<bool> = Vec::new();
        for value in graph.values() {
            let (node, reader) = (&graph[value], edges.add_node(()));
            for input in node.inputs.iter().filter(|_| needed[value.0]) {
                edges.add_edge(NodeIndex::new(input.0), reader, ());
                if node.op.class() == Class::View {
                    view_chains[value.0] = (view_chains[input.0] + 1) % MAX_VIEW_CHAIN;
                    stored.extend((view_chains[value.0] == 0).then_some(value));
                }
            }
            statistics.push(match node.op {
                Op::Input(_) => false,
                ref op if op.varies() => false,
                Op::Reduce(_) => true,
                _ => node.inputs.iter().all(|input| statistics[input.0]),
            });
        }
        Self { graph, outputs, edges, needed, stored, statistics }
    }

    pub fn class(&self, value: ValueId) -> Class {
        self.graph[value].op.class()
    }

    /// Whether an output is computed from `value`. A reshape that only gives an output its shape
    /// is not needed.
    pub fn is_needed(&self, value: ValueId) -> bool {
        self.needed[value.0]
    }

    /// Whether `value` must be written to memory, however the graph is partitioned.
    pub fn is_stored(&self, value: ValueId) -> bool {
        self.stored.contains(&value)
    }

    /// Whether `value` is a view that each reader applies to its own indices.
    pub fn is_inlined_view(&self, value: ValueId) -> bool {
        self.class(value) == Class::View && !self.is_stored(value)
    }

    /// Whether `value` is computed only from constants and the results of reductions, as the mean
    /// of an image's channels is. Such a value is usually far smaller than the model's activations.
    pub fn is_statistic(&self, value: ValueId) -> bool {
        self.statistics[value.0]
    }

    pub fn readers(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.edges.neighbors(NodeIndex::new(value.0)).map(|reader| ValueId(reader.index()))
    }

    /// The nodes that read `value` directly or through inlined views, in the graph's order.
    pub fn consumers(&self, value: ValueId) -> Vec<ValueId> {
        let (mut consumers, mut stack) = (Vec::new(), vec![value]);
        while let Some(read) = stack.pop() {
            for reader in self.readers(read) {
                if self.is_inlined_view(reader) { &mut stack } else { &mut consumers }.push(reader);
            }
        }
        consumers.sort_unstable();
        consumers
    }

    /// The values that `value` reads directly or through inlined views, in its operands' order.
    pub fn producers(&self, value: ValueId) -> Vec<ValueId> {
        self.graph[value].inputs.iter().flat_map(|&input| self.behind_views(input)).collect()
    }

    /// `value` itself or, if it is an inlined view, the values that it is a view of.
    pub fn behind_views(&self, value: ValueId) -> Vec<ValueId> {
        if self.is_inlined_view(value) { self.producers(value) } else { vec![value] }
    }
}
