//! Partitions the graph into groups of nodes, each of which has one result.
//!
//! First each anchor, in the graph's order, takes its epilogue. Then each node that is left, from
//! last to first, joins the group that reads it or starts a new one. The [rules](super::rules)
//! decide each step.
//!
//! This file itself only ensures that a group has one result, so that groups cannot form a cycle.
//! An inlined view needs no group, since each reader applies it.

use std::collections::BTreeSet;

use super::dataflow::Dataflow;
use super::rules::{Candidate, Rule, Side};
use crate::graph::ValueId;
use crate::ops::{Class, Op};

pub(super) struct Group {
    /// The product, reduction, ordered or opaque operator that the rest is fused around.
    pub anchor: Option<ValueId>,
    pub nodes: BTreeSet<ValueId>,
    pub result: ValueId,
    /// The rule that stopped the group from reaching further down the graph, if one did. It ended
    /// the anchor's epilogue or, with no anchor, kept the result out of the group that reads it.
    pub refusal: Option<Refusal>,
}

/// A rule kept `node` out of a group.
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    pub rule: &'static Rule,
    pub node: ValueId,
}

pub(super) struct Partition {
    groups: Vec<Group>,
    /// For each value, the position of its group.
    owners: Vec<Option<usize>>,
}

impl Partition {
    pub fn new(flow: &Dataflow) -> Self {
        let values = || flow.graph.values();
        let mut partition = Self { groups: Vec::new(), owners: vec![None; values().len()] };
        for anchor in values().filter(|&value| is_anchor(flow, value)) {
            partition.add(partition.around_anchor(flow, anchor));
        }
        for value in values().rev().filter(|&value| needs_group(flow, value)) {
            if partition.owners[value.0].is_none() {
                partition.add_to_consumer(flow, value);
            }
        }
        partition
    }

    /// They can run in the order of their results.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub fn group_of(&self, value: ValueId) -> Option<&Group> {
        self.owners[value.0].map(|owner| &self.groups[owner])
    }

    fn add(&mut self, group: Group) {
        group.nodes.iter().for_each(|node| self.owners[node.0] = Some(self.groups.len()));
        self.groups.push(group);
    }

    /// The group of `anchor` and its epilogue.
    ///
    /// It follows readers in the graph's order until a rule refuses one. The epilogue then ends at
    /// the last node where every path from the anchor had met again, which leaves it one result.
    fn around_anchor(&self, flow: &Dataflow, anchor: ValueId) -> Group {
        let (mut chain, mut kept, mut refusal) = (vec![anchor], 1, None);
        let (mut last, mut pending) = (anchor, BTreeSet::new());
        while !flow.is_stored(last) {
            pending.extend(flow.readers(last));
            let Some(node) = pending.pop_first() else { break };
            let candidate = Candidate {
                flow,
                node,
                side: Side::Epilogue,
                anchor: Some(anchor),
                task_size: chain.len(),
                is_taken: self.owners[node.0].is_some(),
            };
            if let Some(rule) = candidate.refused_by() {
                refusal = Some(Refusal { rule, node });
                break;
            }
            chain.push(node);
            last = node;
            if pending.is_empty() && !flow.is_inlined_view(node) {
                kept = chain.len();
            }
        }
        chain.truncate(kept);
        let result = chain[kept - 1];
        // A user's task may have further outputs, and each of those is a node.
        chain.extend(flow.readers(anchor).filter(|&it| matches!(flow.graph[it].op, Op::Result(_))));
        Group { anchor: Some(anchor), nodes: chain.into_iter().collect(), result, refusal }
    }

    /// Puts `node` into the only group that reads it, if the rules allow, or else into a new one.
    fn add_to_consumer(&mut self, flow: &Dataflow, node: ValueId) {
        let mut refusal = None;
        if let Some(owner) = self.only_consumer(flow, node) {
            let group = &mut self.groups[owner];
            let candidate = Candidate {
                flow,
                node,
                side: Side::Prologue,
                anchor: group.anchor,
                task_size: group.nodes.len(),
                is_taken: false,
            };
            let Some(rule) = candidate.refused_by() else {
                group.nodes.insert(node);
                self.owners[node.0] = Some(owner);
                return;
            };
            refusal = Some(Refusal { rule, node });
        }
        self.add(Group { anchor: None, nodes: [node].into(), result: node, refusal });
    }

    /// The position of the group that reads `value`, if nothing outside that group needs it.
    fn only_consumer(&self, flow: &Dataflow, value: ValueId) -> Option<usize> {
        let mut owners = flow.consumers(value).into_iter().map(|reader| self.owners[reader.0]);
        let first = owners.next()?;
        first.filter(|_| !flow.is_stored(value) && owners.all(|owner| owner == first))
    }
}

fn is_anchor(flow: &Dataflow, value: ValueId) -> bool {
    match flow.class(value) {
        Class::Product | Class::Reduction | Class::Ordered => true,
        Class::Opaque => !matches!(flow.graph[value].op, Op::Result(_)),
        Class::Leaf | Class::View | Class::Elementwise | Class::Indexing => false,
    }
}

fn needs_group(flow: &Dataflow, value: ValueId) -> bool {
    flow.is_needed(value) && flow.class(value) != Class::Leaf && !flow.is_inlined_view(value)
}
