//! Decides which nodes share a task.
//!
//! A group has one result, so groups cannot form a cycle. A view belongs to no group: each reader
//! applies it again, for free.

use std::collections::{BTreeSet, HashSet};

use petgraph::graph::{DiGraph, NodeIndex};

use crate::dsl::BinaryOp;
use crate::graph::{Graph, ValueId};
use crate::ops::{Class, Function, Op};

/// Bounds the size of a kernel, and the recursion that builds it.
const MAX_GROUP_NODES: usize = 32;
/// A longer chain of views is stored along the way, for the same reason.
const MAX_VIEW_CHAIN: usize = 16;

pub(super) struct Group {
    /// The product, reduction or call that the rest is fused around.
    pub anchor: Option<ValueId>,
    pub nodes: BTreeSet<ValueId>,
    pub result: ValueId,
}

pub(super) struct Cut {
    /// In an order that they can run in.
    pub groups: Vec<Group>,
    /// Values that are written to memory even if they are views.
    stored: HashSet<ValueId>,
}

impl Cut {
    pub fn is_free_view(&self, graph: &Graph, value: ValueId) -> bool {
        graph[value].op.class() == Class::View && !self.stored.contains(&value)
    }
}

struct Cutter<'a> {
    graph: &'a Graph,
    /// An edge leads from a value to each node that reads it.
    flow: DiGraph<(), ()>,
    owners: Vec<Option<usize>>,
    /// Whether each value comes from reductions and constants alone.
    summaries: Vec<bool>,
    cut: Cut,
}

pub(super) fn cut(graph: &Graph, outputs: &[ValueId]) -> Cut {
    let mut flow = DiGraph::new();
    let mut stored: HashSet<_> = outputs.iter().copied().collect();
    let mut view_chains = vec![0; graph.values().len()];
    // This leaves out the reshapes that only give an output its shape.
    let needed = graph.reaching(outputs.iter().copied());
    for value in graph.values() {
        let reader = flow.add_node(());
        for input in graph[value].inputs.iter().filter(|_| needed[value.0]) {
            flow.add_edge(NodeIndex::new(input.0), reader, ());
            if graph[value].op.class() == Class::View {
                view_chains[value.0] = (view_chains[input.0] + 1) % MAX_VIEW_CHAIN;
                stored.extend((view_chains[value.0] == 0).then_some(value));
            }
        }
    }
    let owners = vec![None; graph.values().len()];
    let cut = Cut { groups: Vec::new(), stored };
    let mut cutter = Cutter { graph, flow, owners, summaries: summaries(graph), cut };
    // The earlier of two anchors takes the work that joins them, so a residual goes with `conv2`.
    graph.values().for_each(|value| cutter.anchor(value));
    graph.values().rev().filter(|value| needed[value.0]).for_each(|value| cutter.place(value));
    cutter.cut.groups.sort_by_key(|group| group.result);
    cutter.cut
}

fn summaries(graph: &Graph) -> Vec<bool> {
    let mut summaries: Vec<bool> = Vec::new();
    for value in graph.values() {
        summaries.push(match graph[value].op {
            Op::Input(_) => false,
            Op::Reduce(_) => true,
            _ => graph[value].inputs.iter().all(|input| summaries[input.0]),
        });
    }
    summaries
}

impl Cutter<'_> {
    fn readers(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.flow.neighbors(NodeIndex::new(value.0)).map(|reader| ValueId(reader.index()))
    }

    fn open(&mut self, anchor: Option<ValueId>, nodes: BTreeSet<ValueId>, result: ValueId) {
        nodes.iter().for_each(|node| self.owners[node.0] = Some(self.cut.groups.len()));
        self.cut.groups.push(Group { anchor, nodes, result });
    }

    /// Opens a group for `value` if it is an anchor, with the elementwise work after it.
    fn anchor(&mut self, value: ValueId) {
        match &self.graph[value].op {
            Op::Call(_) => {
                let is_result = |reader: &ValueId| matches!(self.graph[*reader].op, Op::Result(_));
                let nodes = self.readers(value).filter(is_result).chain([value]).collect();
                self.open(Some(value), nodes, value);
            }
            Op::Result(_) => {}
            op => match op.class() {
                Class::Product | Class::Reduction => {
                    let nodes = self.with_epilogue(value);
                    self.open(Some(value), nodes.iter().copied().collect(), nodes[nodes.len() - 1]);
                }
                Class::Ordered | Class::Opaque => self.open(Some(value), [value].into(), value),
                _ => {}
            },
        }
    }

    /// Follows readers for as long as they are elementwise, and keeps them up to the last point
    /// where every path from the anchor has met again.
    fn with_epilogue(&self, anchor: ValueId) -> Vec<ValueId> {
        let (mut nodes, mut kept) = (vec![anchor], 1);
        let mut waiting = BTreeSet::new();
        let mut last = anchor;
        // A gate that was computed from a pooled image is far smaller than the image that it
        // scales, and its product has too few results to share that work out.
        let is_gate = self.graph[anchor].op.class() == Class::Product && self.summaries[anchor.0];
        while !self.cut.stored.contains(&last) && nodes.len() < MAX_GROUP_NODES {
            waiting.extend(self.readers(last));
            let Some(next) = waiting.pop_first() else { break };
            let op = &self.graph[next].op;
            let renumbers = matches!(op, Op::Reshape(_) | Op::Transpose(_));
            let follows = renumbers || op.class() == Class::Elementwise;
            if self.owners[next.0].is_some() || !follows || (is_gate && !self.summaries[next.0]) {
                break;
            }
            nodes.push(next);
            last = next;
            if waiting.is_empty() && !self.cut.is_free_view(self.graph, next) {
                kept = nodes.len();
            }
        }
        nodes.truncate(kept);
        nodes
    }

    /// Puts what no anchor took into the one group that reads it, or else into a new one.
    fn place(&mut self, value: ValueId) {
        if self.owners[value.0].is_some()
            || self.graph[value].op.class() == Class::Given
            || self.cut.is_free_view(self.graph, value)
        {
            return;
        }
        match self.only_reading_group(value) {
            Some(group) if self.cut.groups[group].nodes.len() < MAX_GROUP_NODES => {
                self.owners[value.0] = Some(group);
                self.cut.groups[group].nodes.insert(value);
            }
            _ => self.open(None, [value].into(), value),
        }
    }

    /// The group that holds every reader of `value`, if it would not compute it many times over.
    fn only_reading_group(&self, value: ValueId) -> Option<usize> {
        let is_scale = self.graph[value].op == Op::Elementwise(Function::Binary(BinaryOp::Mul))
            && self.summaries[value.0];
        let (mut group, mut stack) = (None, vec![value]);
        while let Some(read) = stack.pop().filter(|read| !self.cut.stored.contains(read)) {
            for reader in self.readers(read) {
                if self.cut.is_free_view(self.graph, reader) {
                    stack.push(reader);
                    continue;
                }
                let owner = self.owners[reader.0]?;
                let anchor = self.cut.groups[owner].anchor;
                let takes_it = match anchor.map(|anchor| self.graph[anchor].op.class()) {
                    None | Some(Class::Reduction | Class::Ordered) => true,
                    // Such as the joint scale of two quantised factors, which an epilogue applies.
                    Some(Class::Product) => is_scale && anchor != Some(reader),
                    Some(_) => false,
                };
                if *group.get_or_insert(owner) != owner || !takes_it {
                    return None;
                }
            }
            if stack.is_empty() {
                return group;
            }
        }
        None
    }
}
