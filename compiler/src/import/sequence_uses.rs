//! Looks ahead at how a model uses each sequence, so that its tensors can lie in one tensor.
//!
//! This only chooses a form. Each form refuses what it cannot do, so a wrong guess is no wrong result.

use std::collections::{HashMap, HashSet};

use super::proto::{GraphProto, ModelProto, NodeProto};

#[derive(Default)]
pub(super) struct SequenceUses<'m> {
    /// The names that a loop's body takes from outside.
    looped: HashSet<&'m str>,
    /// The sequences that a tensor is inserted into or erased from.
    edited: HashSet<&'m str>,
    /// By name, the axis along which all its readers concatenate it, if they do nothing else.
    joined: HashMap<&'m str, Option<i64>>,
}

impl<'m> SequenceUses<'m> {
    pub fn of(model: &'m ModelProto) -> Self {
        let mut uses = Self::default();
        let functions = model.functions.iter().map(|it| &it.node);
        model.graph.iter().map(|it| &it.node).chain(functions).for_each(|it| uses.add(it));
        uses
    }

    /// Whether a loop reads the sequence, and nothing edits it.
    pub fn is_read_by_a_loop(&self, name: &str) -> bool {
        self.looped.contains(name) && !self.edited.contains(name)
    }

    /// The axis along which the sequence is concatenated, if it is otherwise only appended to.
    pub fn joining_axis(&self, name: &str) -> Option<i64> {
        *self.joined.get(name)?
    }

    fn add(&mut self, nodes: &'m [NodeProto]) {
        for node in nodes.iter().rev() {
            node.subgraphs().for_each(|graph| self.add(&graph.node));
            if matches!(&*node.op_type, "Loop" | "Scan") {
                self.looped.extend(node.subgraphs().flat_map(GraphProto::captures));
            }
            if matches!(&*node.op_type, "SequenceInsert" | "SequenceErase") {
                self.edited.extend(node.input.first().map(String::as_str));
            }
            for (position, name) in node.input.iter().enumerate() {
                let axis = self.axis_for(node, position);
                self.joined.entry(name).or_insert(axis).take_if(|it| Some(*it) != axis);
            }
        }
    }

    /// The joining axis that `node` allows its input at `position`.
    fn axis_for(&self, node: &NodeProto, position: usize) -> Option<i64> {
        let int = |name| node.attribute.iter().find(|it| it.name == name).map(|it| it.i);
        let appends = node.input.get(2).is_none_or(String::is_empty);
        match &*node.op_type {
            "ConcatFromSequence" if int("new_axis").unwrap_or(0) == 0 => int("axis"),
            "SequenceInsert" if appends => self.joining_axis(node.output.first()?),
            "Loop" => self.joining_axis(node.output.get(position.checked_sub(2)?)?),
            _ => None,
        }
    }
}
