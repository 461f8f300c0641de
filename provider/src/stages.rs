//! Groups the nodes that we take into as few parts as can run one after another.
//!
//! A part is fused into one node, so no path may leave it and come back. Parts are numbered from 1,
//! and a node of ONNX Runtime's has the number of the last part that it waits for.

use std::collections::BTreeMap;

use crate::graph::Graph;

/// What a node's results depend on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Dependence {
    Constants,
    Shapes,
    Values,
}

/// The positions of each part's nodes, in order.
pub fn parts(graph: &Graph, is_taken: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
    let mut is_taken = Vec::from_iter((0..graph.nodes.len()).map(is_taken));
    let (mut stages, mut dependences) = (Vec::<usize>::new(), Vec::new());
    let mut readers = vec![Vec::new(); graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate() {
        let of_value = |name: &String| match graph.producers.get(name) {
            Some(&producer) => dependences[producer],
            None if graph.constants.contains_key(name) => Dependence::Constants,
            None => Dependence::Values,
        };
        let dependence = node.reads().map(of_value).max().unwrap_or(Dependence::Constants);
        let dependence = match &*node.proto.op_type {
            _ if !is_taken[position] => Dependence::Values,
            "Shape" | "Size" => dependence.min(Dependence::Shapes),
            _ => dependence,
        };
        let after =
            |source: usize| stages[source] + usize::from(is_taken[position] && !is_taken[source]);
        let first = usize::from(is_taken[position] && dependence > Dependence::Constants);
        stages.push(graph.sources(position).map(after).fold(first, usize::max));
        dependences.push(dependence);
        graph.sources(position).for_each(|source| readers[source].push(position));
    }

    // Work on weights and shapes moves to the first part that needs it. Only there can it be folded,
    // and only there does a Reshape know the shape that it is given.
    for position in (0..graph.nodes.len()).rev() {
        let needed_at = |&reader: &usize| stages[if is_taken[reader] { reader } else { position }];
        if dependences[position] < Dependence::Values {
            let stage = readers[position].iter().map(needed_at).min().unwrap_or(stages[position]);
            (stages[position], is_taken[position]) = (stage, stage > 0);
        }
    }

    let mut parts = BTreeMap::<usize, Vec<usize>>::new();
    for position in (0..graph.nodes.len()).filter(|&position| is_taken[position]) {
        parts.entry(stages[position]).or_default().push(position);
    }
    parts.into_values().collect()
}
