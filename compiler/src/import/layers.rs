//! Assigns a layer to every node of a graph, from the best evidence in the file.
//!
//! The first of these that exists is used: the scope that the exporter recorded; the module of a
//! weight that only this node reads; a name that a person gave the node; a neighbour's layer; and
//! last the node's generated name, its output's name or its operator.

use std::collections::{BTreeSet, HashMap, HashSet};

use kernym_naming::scope::python_strings;

use super::order::producers;
use super::proto::{GraphProto, NodeProto, lookup};
use super::scopes::{self, Scope};
use crate::graph::Layer;

/// Gives one layer for each node of `graph`. `order` is a topological order of the nodes.
/// In the body of a branch or a loop, the layer of its `owner` is better than a generated name.
pub(super) fn assign(graph: &GraphProto, order: &[usize], owner: Option<&Layer>) -> Vec<Layer> {
    let weights = Weights::new(graph);
    let scopes: Vec<_> = graph.node.iter().map(|node| weights.corrected_scope(node)).collect();
    let mut layers = vec![None; graph.node.len()];
    number_dynamo_calls(graph, order, &scopes, &weights, &mut layers);
    number_legacy_calls(graph, &scopes, &weights, &mut layers);
    for ((node, scope), layer) in graph.node.iter().zip(scopes).zip(&mut layers) {
        if let Some(recorded) = recorded(node) {
            *layer = Some(recorded);
        } else if layer.is_none() {
            let path = scope.map(Scope::into_path).or_else(|| weights.own_module(node));
            *layer = path.map(Layer::new);
        }
    }
    inherit_from_neighbours(&graph.node, order, &weights, &mut layers);
    let or_own_name = |(layer, node): (Option<Layer>, &NodeProto)| {
        let mut names = [&node.name].into_iter().chain(&node.output);
        let layer = layer.or_else(|| owner.filter(|_| scopes::has_generated_name(node)).cloned());
        layer.unwrap_or_else(|| Layer::new(names.find(|n| !n.is_empty()).unwrap_or(&node.op_type)))
    };
    layers.into_iter().zip(&graph.node).map(or_own_name).collect()
}

/// The keys of a node's metadata that hold a layer which was assigned before its graph was cut up.
pub(super) const RECORDED: [&str; 2] = ["kernym.layer", "kernym.call"];

fn recorded(node: &NodeProto) -> Option<Layer> {
    let [path, call] = RECORDED.map(|key| lookup(&node.metadata_props, key));
    Some(Layer { path: path?.into(), call: call?.parse().ok()? })
}

/// The initializers of a graph and their transposes, by name.
struct Weights<'a>(HashMap<&'a str, Weight<'a>>);

#[derive(Clone)]
struct Weight<'a> {
    /// Identifies the parameter. Its copies share this, since dynamo transposes it for each call.
    origin: &'a str,
    module: Option<String>,
    readers: usize,
    /// False for scalars and shapes. Exporters deduplicate those, so two nodes that share one need
    /// not be related.
    is_learned: bool,
}

impl<'a> Weights<'a> {
    fn new(graph: &'a GraphProto) -> Self {
        const INT64: i32 = 7;
        let mut weights = HashMap::new();
        for tensor in &graph.initializer {
            let module = scopes::weight_module(&tensor.name);
            let is_learned = tensor.data_type != INT64 && tensor.dims.iter().any(|&size| size > 1);
            let origin = tensor.name.as_str();
            weights.insert(origin, Weight { origin, module, readers: 0, is_learned });
        }
        for info in &graph.value_info {
            let originals = lookup(&info.metadata_props, "pkg.onnxscript.optimizer.folded_from");
            if let (Some(weight), Some(originals)) = (weights.get_mut(&*info.name), originals) {
                weight.origin = originals;
                let originals = python_strings(originals);
                let module = originals.iter().find_map(|name| scopes::weight_module(name));
                weight.module = weight.module.take().or(module);
            }
        }
        for node in graph.node.iter().filter(|node| node.op_type == "Transpose") {
            let weight = node.input.first().and_then(|name| weights.get(name.as_str())).cloned();
            weights.extend(node.output.first().map(String::as_str).zip(weight));
        }
        for name in graph.node.iter().flat_map(|node| &node.input) {
            weights.entry(name).and_modify(|weight| weight.readers += 1);
        }
        Self(weights)
    }

    fn read_by(&self, node: &NodeProto) -> impl Iterator<Item = &Weight<'a>> {
        node.input.iter().filter_map(|name| self.0.get(name.as_str()))
    }

    /// The origins of the learned weights that `node` reads.
    fn learned(&self, node: &NodeProto) -> impl Iterator<Item = &'a str> {
        self.read_by(node).filter(|weight| weight.is_learned).map(|weight| weight.origin)
    }

    /// The module of a weight that only `node` reads. A tied weight is named for just one of its
    /// readers, so shared weights do not count.
    fn own_module(&self, node: &NodeProto) -> Option<String> {
        self.read_by(node).filter(|weight| weight.readers == 1).find_map(|w| w.module.clone())
    }

    /// The recorded scope, corrected for a node that was given the scope of a folded batch norm.
    fn corrected_scope(&self, node: &NodeProto) -> Option<Scope> {
        let module = self.read_by(node).find_map(|weight| weight.module.as_ref());
        match module {
            Some(module) if scopes::has_batch_norm_scope(node) => {
                Some(Scope::Dynamo(module.clone()))
            }
            _ => Scope::of(node),
        }
    }
}

/// Whether `inner` is the module `outer` or lies within it.
fn contains_module(outer: &str, inner: &str) -> bool {
    outer.is_empty()
        || inner.strip_prefix(outer).is_some_and(|r| r.is_empty() || r.starts_with('.'))
}

/// A node, as far as that shows whether a module's code is running again.
struct Statement<'a> {
    op_type: &'a str,
    /// The Python stack up to the module's `forward`, and from there on.
    callers: &'a str,
    own_frames: &'a str,
    weights: Vec<&'a str>,
}

/// The latest call of a module.
#[derive(Default)]
struct ModuleCall<'a> {
    number: u32,
    statements: Vec<Statement<'a>>,
    /// Whether a node from outside the module has run since its last one.
    was_left: bool,
}

impl ModuleCall<'_> {
    /// Whether `next` starts another call. Code that only applies one tensor twice does not.
    fn is_ended_by(&self, next: &Statement) -> bool {
        let repeats =
            |it: &Statement| (it.op_type, it.own_frames) == (next.op_type, next.own_frames);
        let Some(first) = self.statements.first() else { return true };
        if self.was_left {
            return self.statements.iter().any(repeats);
        }
        let shares_weight = next.weights.iter().any(|it| first.weights.contains(it));
        repeats(first) && (first.callers != next.callers || shares_weight)
    }
}

/// Numbers the calls of each module in a dynamo export, which lists nodes in execution order.
fn number_dynamo_calls<'a>(
    graph: &'a GraphProto,
    order: &[usize],
    scopes: &'a [Option<Scope>],
    weights: &Weights<'a>,
    layers: &mut [Option<Layer>],
) {
    // The exporter moves and merges arithmetic on shapes and weights, so only the nodes that
    // compute activations say anything about calls.
    let inputs = graph.input.iter().map(|input| input.name.as_str());
    let mut activations: HashSet<_> = inputs.filter(|name| !weights.0.contains_key(name)).collect();
    let mut calls: HashMap<&str, ModuleCall> = HashMap::new();
    // The modules that are running, outermost first.
    let mut running: Vec<&str> = Vec::new();
    for &position in order {
        let node = &graph.node[position];
        let computes = !matches!(node.op_type.as_str(), "Shape" | "Size")
            && node.input.iter().any(|name| activations.contains(name.as_str()));
        if computes {
            activations.extend(node.output.iter().map(String::as_str));
        }
        let Some(Scope::Dynamo(path)) = &scopes[position] else { continue };
        if computes {
            for module in running.extract_if(.., |module| !contains_module(module, path)) {
                calls.entry(module).or_default().was_left = true;
            }
            if running.last() != Some(&path.as_str()) {
                running.push(path);
            }
            let (callers, own_frames) = scopes::split_stack(node);
            let weights = weights.learned(node).collect();
            let statement = Statement { op_type: &node.op_type, callers, own_frames, weights };
            let call = calls.entry(path).or_default();
            // The root runs once.
            if call.is_ended_by(&statement) && (call.number == 0 || !path.is_empty()) {
                *call = ModuleCall { number: call.number + 1, ..ModuleCall::default() };
            }
            call.statements.push(statement);
            call.was_left = false;
        }
        let call = calls.get(path.as_str()).map_or(1, |call| call.number);
        layers[position] = Some(Layer { path: path.clone(), call });
    }
}

/// Numbers the calls of each module in a legacy export, which writes the second call of `relu` as
/// `relu_1`. A module may really have such a name. It is taken to, if there is no earlier call or
/// if it has children or weights of its own.
fn number_legacy_calls(
    graph: &GraphProto,
    scopes: &[Option<Scope>],
    weights: &Weights,
    layers: &mut [Option<Layer>],
) {
    let mut learned: HashMap<&str, BTreeSet<&str>> = HashMap::new();
    let mut parents = HashSet::new();
    for (node, scope) in graph.node.iter().zip(scopes) {
        let Some(Scope::Legacy(path)) = scope else { continue };
        learned.entry(path).or_default().extend(weights.learned(node));
        parents.extend(path.match_indices('.').map(|(end, _)| &path[..end]));
    }
    let later_call = |path: &str| {
        let (module, suffix) = path.rsplit_once('_')?;
        let earlier = suffix.parse::<u16>().ok().filter(|_| !suffix.starts_with(['0', '+']))?;
        let follows = earlier == 1 || learned.contains_key(&*format!("{module}_{}", earlier - 1));
        (follows && !parents.contains(path) && learned[path].is_subset(learned.get(module)?))
            .then(|| Layer { path: module.into(), call: u32::from(earlier) + 1 })
    };
    for (scope, layer) in scopes.iter().zip(layers) {
        if let Some(Scope::Legacy(path)) = scope {
            *layer = later_call(path);
        }
    }
}

/// Gives a neighbour's layer to each node that has no layer and only a generated name.
fn inherit_from_neighbours(
    nodes: &[NodeProto],
    order: &[usize],
    weights: &Weights,
    layers: &mut [Option<Layer>],
) {
    let producers = producers(nodes);
    let sources = |position: usize| {
        nodes[position].input.iter().filter_map(|name| producers.get(name.as_str()).copied())
    };
    let mut first_reader = vec![None; nodes.len()];
    for &position in order.iter().rev() {
        sources(position).for_each(|source| first_reader[source] = Some(position));
    }
    let is_unassigned =
        |&&at: &&usize| layers[at].is_none() && scopes::has_generated_name(&nodes[at]);
    let unassigned: Vec<usize> = order.iter().filter(is_unassigned).copied().collect();
    for &position in &unassigned {
        let before = sources(position).find_map(|source| layers[source].as_ref());
        let after = first_reader[position].and_then(|reader| layers[reader].as_ref());
        layers[position] = match (before, after) {
            // A matrix product's weight loses its name when the exporter transposes it. The bias
            // that is added next keeps its name, so the reader's layer is the right one.
            (_, Some(after)) if weights.learned(&nodes[position]).next().is_some() => Some(after),
            // A node between a child module and its parent's own code belongs to the parent.
            (Some(before), Some(after)) if contains_module(&after.path, &before.path) => {
                Some(after)
            }
            _ => before,
        }
        .cloned();
    }
    for &position in unassigned.iter().rev() {
        if let (None, Some(reader)) = (&layers[position], first_reader[position]) {
            layers[position] = layers[reader].clone();
        }
    }
}
