//! Writes one group of nodes, or a few independent ones, as one DSL task.

use std::collections::{HashMap, HashSet};

use super::dataflow::Dataflow;
use super::partition::Group;
use super::rematerialise::Definitions;
use super::rounding::rounded_values;
use super::words::Spelling;
use crate::constant::Constant;
use crate::dsl::{Expr, Task, TaskBuilder, TensorId, TensorRef};
use crate::error::{Error, Result};
use crate::graph::{Origins, SourceId, ValueId};
use crate::ops::Op;

pub(crate) struct FusedTask {
    pub task: Task,
    /// The value of each of the task's inputs.
    pub inputs: Vec<ValueId>,
    /// The value of each of the task's outputs, if anything reads it.
    pub outputs: Vec<Option<ValueId>>,
    pub origins: Origins,
    /// The fused operators' words; none for a user's task, whose nodes have names of their own.
    pub words: Option<String>,
    /// Each rewrite or fusion that was declined at this task, with the condition that failed.
    pub remarks: Vec<String>,
}

/// The sources of the nodes in `groups`.
pub(super) fn sources(flow: &Dataflow, groups: &[&Group]) -> HashSet<SourceId> {
    let nodes = groups.iter().flat_map(|group| &group.nodes);
    nodes.flat_map(|&node| &flow.graph[node].origins.sources).copied().collect()
}

/// `all_sources` are the [`sources`] of every task's groups.
pub(super) fn compose(
    flow: &Dataflow,
    (definitions, all_sources): (&Definitions, &HashSet<SourceId>),
    groups: &[&Group],
    Spelling { layer, words }: Spelling,
    remarks: Vec<String>,
) -> Result<FusedTask> {
    let graph = flow.graph;
    let (group, result) = (groups[0], &graph[groups[0].result]);
    let rounded = groups.iter().map(|group| rounded_values(flow, group));
    let mut composer = Composer {
        flow,
        groups,
        definitions,
        own_sources: sources(flow, groups),
        all_sources,
        rounded: rounded.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
        task: TaskBuilder::new(words.as_ref().unwrap_or(&result.op.word())),
        tensors: HashMap::new(),
        inputs: Vec::new(),
        open_nodes: HashSet::new(),
        origins: Origins { layer, sources: Vec::new() },
    };
    let (tensors, outputs) = match &result.op {
        Op::Call(callee) => {
            let arguments = composer.operands(group.result)?;
            let mut outputs = vec![None; callee.outputs.len()];
            for &node in &group.nodes {
                let position = if let Op::Result(position) = graph[node].op { position } else { 0 };
                outputs[position] = Some(node);
            }
            (composer.task.call(callee, &arguments), outputs)
        }
        _ => (
            groups.iter().map(|group| composer.tensor(group.result)).collect::<Result<_>>()?,
            groups.iter().map(|group| Some(group.result)).collect(),
        ),
    };
    let Composer { task, inputs, origins, open_nodes, .. } = composer;
    let task = task.finish_builtin(&tensors.iter().collect::<Vec<_>>());
    let mut task = task.map_err(|error| Error::bug("fuse", error))?.with_wide_intermediates();
    if !open_nodes.is_empty() {
        task = task.with_positions_inlined(&open_nodes);
    }
    Ok(FusedTask { task, inputs, outputs, origins, words, remarks })
}

struct Composer<'a> {
    flow: &'a Dataflow<'a>,
    groups: &'a [&'a Group],
    definitions: &'a Definitions,
    own_sources: HashSet<SourceId>,
    all_sources: &'a HashSet<SourceId>,
    rounded: HashSet<ValueId>,
    task: TaskBuilder,
    tensors: HashMap<ValueId, TensorRef>,
    inputs: Vec<ValueId>,
    /// The nodes that compute open constants.
    open_nodes: HashSet<TensorId>,
    origins: Origins,
}

impl Composer<'_> {
    fn operands(&mut self, value: ValueId) -> Result<Vec<TensorRef>> {
        let node = &self.flow.graph[value];
        let (mut origins, own) = (node.origins.clone(), &self.own_sources);
        // Several operators may share a view, as each layer's attention does its mask. A task that
        // computes one of them does not stand for the others.
        if origins.sources.iter().any(|source| own.contains(source)) {
            origins.sources.retain(|it| own.contains(it) || !self.all_sources.contains(it));
        }
        self.origins.absorb(&origins);
        node.inputs.iter().map(|&input| self.tensor(input)).collect()
    }

    fn tensor(&mut self, value: ValueId) -> Result<TensorRef> {
        if let Some(tensor) = self.tensors.get(&value) {
            return Ok(tensor.clone());
        }
        let node = &self.flow.graph[value];
        let constant = self.flow.graph.constant(value);
        let is_member = self.groups.iter().any(|group| group.nodes.contains(&value))
            && !matches!(node.op, Op::Call(_));
        let tensor = if is_member || self.flow.is_inlined_view(value) {
            let operands = self.operands(value)?;
            let mut tensor = node.op.build(&mut self.task, &operands)?;
            if self.rounded.contains(&value) {
                let rounded = |i: &[_]| tensor.at(i).cast(node.ty.dtype);
                tensor = self.task.map("rounded", &node.ty.shape, rounded);
            }
            let line = node.origins.sources.first().and_then(|s| self.flow.graph.lines.get(s));
            self.task.locate(line.copied());
            tensor
        } else if let Some((definition, operands)) = self.definitions.get(&value) {
            let operands = operands.iter().map(|&operand| self.tensor(operand));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let tensor = self.task.call(definition, &operands).swap_remove(0);
            if constant.is_some_and(Constant::is_open) {
                let added = definition.tensors.len() - operands.len();
                self.open_nodes.extend((0..added).map(|back| TensorId(tensor.id.0 - back)));
            }
            tensor
        } else if let Some(number) = constant.and_then(|constant| constant.scalar()) {
            let element = |_: &[_]| Expr::scalar(number, node.ty.dtype);
            self.task.map_as("number", node.ty.dtype, &node.ty.shape, element)
        } else {
            self.inputs.push(value);
            let name = if constant.is_some() { "weight" } else { "x" };
            self.task.input(name, node.ty.dtype, &node.ty.shape)
        };
        self.tensors.insert(value, tensor.clone());
        Ok(tensor)
    }
}
