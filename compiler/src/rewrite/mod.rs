//! Algebra on the graph, in an e-graph.
//!
//! Needs a graph in topological order. Gives an equivalent one with no dead nodes, in the order
//! of its sources, where every source is either still an origin or has a reason for its removal.
//!
//! No rule and no cost looks at sizes, and the budgets count nodes and rounds, so the result has
//! the same structure on every machine and for every batch size.

mod extract;
mod pattern;
mod rules;
mod term;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use egg::Id;

use crate::error::Result;
use crate::graph::{Graph, Removal, SourceId, ValueId};
use term::Terms;

/// The longest chain of rules, for a spelled-out layer norm, takes seven rounds.
const MAX_ROUNDS: usize = 12;
/// How many times its first size the e-graph may grow.
const MAX_GROWTH: usize = 8;

pub(crate) fn rewrite(graph: &Graph) -> Result<Graph> {
    let live = graph.reaching(graph.outputs.values().copied());
    let (mut terms, outputs) = enter(graph, &live);
    let matched_by = saturate(&mut terms);
    let mut rewritten = extract::extract(graph, terms, &outputs)?;

    let kept: HashSet<SourceId> =
        rewritten.values().flat_map(|value| rewritten[value].origins.sources.clone()).collect();
    for value in graph.values() {
        for source in graph[value].origins.sources.iter().filter(|source| !kept.contains(source)) {
            let reason = match matched_by.get(source) {
                Some(rule) => Removal::Rewritten(rule),
                None if live[value.0] => Removal::Duplicate,
                None => Removal::Unused,
            };
            rewritten.remove(&[*source], reason);
        }
    }
    Ok(rewritten)
}

/// Gives the e-graph of the live nodes, and the class of each output.
fn enter(graph: &Graph, live: &[bool]) -> (Terms, Vec<Id>) {
    let mut terms = Terms::default();
    let mut classes: HashMap<ValueId, Id> = HashMap::new();
    for value in graph.values().filter(|value| live[value.0]) {
        let operands: Vec<_> = graph[value].inputs.iter().map(|input| classes[input]).collect();
        classes.insert(value, terms.add_original(&graph[value], &operands));
    }
    let outputs: Vec<_> = graph.outputs.values().map(|output| classes[output]).collect();
    outputs.iter().for_each(|&output| terms.mark_output(output));
    terms.rebuild();
    (terms, outputs)
}

/// Applies the rules until nothing changes. Gives the last rule that matched each source.
fn saturate(terms: &mut Terms) -> HashMap<SourceId, &'static str> {
    let mut matched_by = HashMap::new();
    let budget = MAX_GROWTH * terms.size();
    for _ in 0..MAX_ROUNDS {
        let mut changed = false;
        for patch in rules::propose(terms) {
            if terms.size() <= budget && terms.apply(&patch) {
                changed = true;
                matched_by.extend(patch.matched.iter().map(|&source| (source, patch.rule)));
            }
        }
        terms.rebuild();
        if !changed {
            break;
        }
    }
    matched_by
}
