//! Fuses the graph's nodes into tasks.
//!
//! Needs a graph with no dead nodes. Gives a DAG of tasks, each one DSL task, in which every
//! source node is accounted for. The [`rules`] look only at the graph's structure, never at sizes,
//! precision or the target. That is what keeps symbols stable.

mod cache_step;
mod compose;
mod dataflow;
mod in_place;
mod partition;
mod remarks;
mod rematerialise;
mod rounding;
mod rules;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use kernym_format::manifest::CacheTensor;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::constant::Constant;
use crate::error::{Error, Result, refuse};
use crate::graph::{Graph, Layer, Origins, Removal, SourceId, ValueId};
use crate::ops::Op;
pub(crate) use compose::FusedTask;
use dataflow::Dataflow;
use partition::Partition;
use words::Spelling;

pub(crate) struct TaskGraph {
    pub graph: Graph,
    /// An edge carries a value to a task that reads it. Node order is launch order within a stage.
    pub tasks: DiGraph<FusedTask, ValueId>,
    /// For each task, the earliest stage at which its inputs and its sizes are ready.
    pub stages: Vec<usize>,
    /// For each [root](Graph::roots) of the graph, the value that is stored for it. The two have the same
    /// elements in row-major order, but may differ in shape.
    pub stored_outputs: Vec<ValueId>,
    /// For a result that is written over another value, that value. The two share a buffer.
    pub in_place: HashMap<ValueId, ValueId>,
    /// The sources that no task computes.
    pub removed: Vec<(SourceId, Removal)>,
}

pub(crate) fn fuse(mut graph: Graph) -> Result<TaskGraph> {
    copy_open_outputs(&mut graph)?;
    let (stored_outputs, reshapes): (Vec<_>, Vec<_>) =
        graph.roots().map(|root| skip_reshapes(&graph, root)).unzip();

    let mut tasks = DiGraph::new();
    let mut writers: HashMap<ValueId, NodeIndex> = HashMap::new();
    let definitions = rematerialise::find(&mut graph);
    let flow = Dataflow::new(&graph, &stored_outputs);
    let partition = Partition::new(&flow);
    let in_order = cache_step::tasks(&flow, &partition);
    let mut spellings = words::spell(&flow, &in_order.concat()).into_iter();
    let sources = compose::sources(&flow, &in_order.concat());
    for groups in &in_order {
        let spelling = Spelling::joined(spellings.by_ref().take(groups.len()).collect());
        let remarks = groups.iter().flat_map(|group| remarks::remarks(&flow, &partition, group));
        let task =
            compose::compose(&flow, (&definitions, &sources), groups, spelling, remarks.collect())?;
        let task = tasks.add_node(task);
        for input in tasks[task].inputs.clone() {
            if let Some(&writer) = writers.get(&input) {
                tasks.add_edge(writer, task, input);
            } else if !graph[input].op.is_leaf() {
                return Err(Error::bug(
                    "fuse",
                    format!("%{} is read before it is written", input.0),
                ));
            }
        }
        writers.extend(tasks[task].outputs.iter().flatten().map(|&output| (output, task)));
    }
    for (stored, reshapes) in stored_outputs.iter().zip(reshapes) {
        match writers.get(stored) {
            Some(&writer) => tasks[writer].origins.absorb(&reshapes),
            None => graph.remove(&reshapes.sources, Removal::Identity),
        }
    }
    let removed = removed_sources(&graph, &tasks)?;
    let in_place = in_place::find(&graph, &tasks, &writers, &stored_outputs);
    let is_copied = |it: &&CacheTensor| !in_place.contains_key(&stored_outputs[it.output]);
    if let Some(tensor) = graph.cache.iter().flat_map(|cache| &cache.tensors).find(is_copied) {
        let name = graph.inputs.keys().nth(tensor.input).expect("it is an input");
        refuse!("`{name}` cannot be written in place, since its past is read after its present");
    }
    let stages = stages(&graph, &tasks, &writers);
    Ok(TaskGraph { graph, tasks, stages, stored_outputs, in_place, removed })
}

impl TaskGraph {
    pub fn in_launch_order(&self) -> Vec<NodeIndex> {
        let mut order: Vec<_> = self.tasks.node_indices().collect();
        order.sort_by_key(|task| self.stages[task.index()]);
        order
    }
}

/// Each task runs as early as it can, which leaves the host the least to wait for at each step.
fn stages(
    graph: &Graph,
    tasks: &DiGraph<FusedTask, ValueId>,
    writers: &HashMap<ValueId, NodeIndex>,
) -> Vec<usize> {
    let (ready, mut stages) = (graph.stages(), Vec::new());
    for FusedTask { task, inputs, .. } in tasks.node_weights() {
        let of_input = |input: &ValueId| match graph[*input].op {
            Op::Variable(variable) => ready.of_variable[variable],
            _ => writers.get(input).map_or(0, |writer| stages[writer.index()]),
        };
        stages.push(inputs.iter().map(of_input).fold(ready.of_task(task), usize::max));
    }
    stages
}

/// A root that is an open constant cannot be stored with the weights, so a task writes it.
fn copy_open_outputs(graph: &mut Graph) -> Result<()> {
    for (name, value) in graph.outputs.clone() {
        if graph.constant(value).is_some_and(Constant::is_open) {
            let copy = graph.add_copy(value, Layer::new(&name))?;
            graph.outputs.insert(name, copy);
        }
    }
    for (position, value) in graph.operands.clone().into_iter().enumerate() {
        if graph.constant(value).is_some_and(Constant::is_open) {
            graph.operands[position] = graph.add_copy(value, Layer::default())?;
        }
    }
    Ok(())
}

/// An output that only reshapes a value needs no copy. Gives that value and the reshapes' origins.
fn skip_reshapes(graph: &Graph, mut value: ValueId) -> (ValueId, Origins) {
    let mut origins = Origins::default();
    while matches!(graph[value].op, Op::Reshape(_)) {
        origins.absorb(&graph[value].origins);
        value = graph[value].inputs[0];
    }
    (value, origins)
}

/// The sources that no task computes, each with its reason. One with no reason is a bug.
fn removed_sources(
    graph: &Graph,
    tasks: &DiGraph<FusedTask, ValueId>,
) -> Result<Vec<(SourceId, Removal)>> {
    let computed: BTreeSet<_> =
        tasks.node_weights().flat_map(|task| &task.origins.sources).collect();
    let others = (0..graph.sources.len()).map(SourceId).filter(|source| !computed.contains(source));
    let explain = |source: SourceId| match graph.removals.get(&source) {
        Some(&reason) => Ok((source, reason)),
        None => Err(Error::bug("fuse", format!("{:?} was lost", graph.sources[source.0]))),
    };
    others.map(explain).collect()
}

impl fmt::Display for TaskGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for index in self.tasks.node_indices() {
            let FusedTask { task, origins, .. } = &self.tasks[index];
            let sources = self.graph.source_indices(origins);
            let earlier = self.tasks.neighbors_directed(index, petgraph::Incoming);
            let earlier: BTreeSet<_> = earlier.map(NodeIndex::index).collect();
            let (number, layer) = (index.index(), &origins.layer.path);
            writeln!(
                f,
                "# {number}: layer {layer:?}, sources {sources:?}, after {earlier:?}\n{task}"
            )?;
        }
        Ok(())
    }
}
