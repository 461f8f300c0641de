//! Spells the node part of each task's symbol.

use std::collections::{HashMap, HashSet};

use super::dataflow::Dataflow;
use super::partition::Group;
use crate::graph::{Graph, Layer, ValueId};
use crate::ops::{Class, Op};

/// What attention calls its first three operands.
const ROLES: [&str; 3] = ["q", "k", "v"];

const MAX_WORDS: usize = 8;

/// What a task's symbol is made from.
pub(super) struct Spelling {
    pub layer: Layer,
    /// A user's task has none, since its nodes have names of their own.
    pub words: Option<String>,
}

impl Spelling {
    /// The spelling of a task that has the results of all `parts`.
    pub fn joined(mut parts: Vec<Self>) -> Self {
        if parts.len() == 1 {
            return parts.swap_remove(0);
        }
        let layers: Vec<_> = parts.iter().map(|part| &part.layer).collect();
        let words: Vec<_> = parts.iter().filter_map(|part| part.words.as_deref()).collect();
        Self { layer: Layer::common(&layers), words: Some(words.join("_")) }
    }
}

/// Gives one spelling for each of `groups`.
pub(super) fn spell(flow: &Dataflow, groups: &[&Group]) -> Vec<Spelling> {
    let graph = flow.graph;
    let plain = |group: &&Group| {
        let named = named_nodes(graph, group);
        // The anchor's layer. A group with no anchor is named for its last arithmetic.
        let arithmetic = named.iter().rfind(|&&node| !graph[node].op.is_silent());
        let node = group.anchor.or(arithmetic.copied()).unwrap_or(group.result);
        (graph[node].origins.layer.clone(), words(graph, &named, group.anchor))
    };
    let plain: Vec<_> = groups.iter().map(plain).collect();
    let roles: Vec<_> = groups.iter().map(|group| role(flow, group.result)).collect();
    let mut siblings: HashMap<_, HashSet<_>> = HashMap::new();
    for (key, role) in plain.iter().zip(&roles) {
        siblings.entry(key).or_default().insert(role);
    }
    let side = |group: &&Group| {
        let sources = &graph[group.anchor.unwrap_or(group.result)].origins.sources;
        sources.first().and_then(|source| graph.sides.get(source)).copied()
    };
    let mut sides: HashMap<_, HashSet<&str>> = HashMap::new();
    for (key, side) in plain.iter().zip(groups.iter().map(side)) {
        sides.entry(key).or_default().extend(side);
    }
    let spelling = |at: usize| {
        let (group, key, role) = (groups[at], &plain[at], &roles[at]);
        let (layer, mut words) = key.clone();
        // There are always two rotations, though only that of the keys may be joined to a cache.
        let rotation = words.iter().position(|word| word == "rotary").map(|at| at + 1);
        if let (Some(role), Some(at)) =
            (role, rotation.or((siblings[key].len() > 1).then_some(words.len())))
        {
            words.insert(at, (*role).into());
        }
        // A merged decoder has each layer on both sides of a branch.
        words.extend(side(&group).filter(|_| sides[key].len() > 1).map(String::from));
        let is_users = matches!(graph[group.result].op, Op::Call(_));
        Spelling { layer, words: (!is_users).then(|| words.join("_")) }
    };
    (0..groups.len()).map(spelling).collect()
}

/// A word for each of `nodes`. If that is too many to read, those that come from one function of
/// the author's give way to its name. The `anchor` always keeps its word, since it is what costs.
fn words(graph: &Graph, nodes: &[ValueId], anchor: Option<ValueId>) -> Vec<String> {
    let function = |&node: &ValueId| {
        let source = graph[node].origins.sources.first()?;
        graph.functions.get(source).filter(|_| nodes.len() > MAX_WORDS && Some(node) != anchor)
    };
    let functions = Vec::from_iter(nodes.iter().map(function));
    let word = |(at, function): (usize, &Option<&String>)| match function {
        Some(name) if functions.iter().filter(|it| *it == function).count() > 1 => {
            (!functions[..at].contains(function)).then(|| name.to_string())
        }
        _ => Some(graph[nodes[at]].op.word()),
    };
    functions.iter().enumerate().filter_map(word).collect()
}

/// The nodes whose words are in the task's symbol, in the symbol's order.
fn named_nodes(graph: &Graph, group: &Group) -> Vec<ValueId> {
    let nodes = group.nodes.iter().copied();
    let mut named: Vec<_> = nodes.filter(|&node| !graph[node].op.is_silent()).collect();
    // The product comes first. The rest is its epilogue, even a node that the model lists earlier.
    named.sort_by_key(|&node| graph[node].op.class() != Class::Product);
    // A kernel whose result is a concatenation copies each part that it does not compute, such as
    // the whole of a cache.
    let last = behind_layout(graph, group.result);
    let is_copied = |&part: &ValueId| !group.nodes.contains(&behind_layout(graph, part));
    if matches!(graph[last].op, Op::Concat(_))
        && group.nodes.contains(&last)
        && graph[last].inputs.iter().any(is_copied)
    {
        named.push(last);
    }
    if named.is_empty() { vec![group.result] } else { named }
}

/// What `value` is a view or a cast of.
fn behind_layout(graph: &Graph, mut value: ValueId) -> ValueId {
    while graph[value].op.is_silent() && !matches!(graph[value].op, Op::Concat(_)) {
        let Some(&operand) = graph[value].inputs.first() else { break };
        value = operand;
    }
    value
}

/// Whether `value` becomes attention's queries, keys or values, if it becomes just one of them with
/// no other product or reduction on the way.
fn role(flow: &Dataflow, value: ValueId) -> Option<&'static str> {
    let (mut seen, mut stack, mut found) = (HashSet::new(), vec![value], HashSet::new());
    while let Some(operand) = stack.pop() {
        for reader in flow.readers(operand) {
            let node = &flow.graph[reader];
            if node.op.is_attention() {
                let operands = node.inputs.iter().zip(ROLES);
                found.extend(operands.filter(|it| *it.0 == operand).map(|(_, role)| role));
            } else if !matches!(node.op.class(), Class::Product | Class::Reduction | Class::Opaque)
                && seen.insert(reader)
            {
                stack.push(reader);
            }
        }
    }
    found.iter().next().copied().filter(|_| found.len() == 1)
}
