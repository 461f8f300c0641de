//! Rewrites the graph by equality saturation, in an e-graph.
//!
//! Needs a graph in topological order. Gives an equivalent one with no dead nodes, in the order
//! of its sources. Every source is either still the origin of a node or has a reason for its
//! removal. A node that a rule nearly applied to has a remark that says why it did not.
//!
//! No rule and no cost looks at sizes, and the budgets count nodes and rounds, so the result has
//! the same structure on every machine and for every batch size.

mod extract;
mod pattern;
mod proposal;
mod rules;
mod term;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use egg::Id;

use crate::error::Result;
use crate::graph::{Graph, Removal, SourceId, ValueId};
use proposal::{Proposals, Remark};
use term::Terms;

/// The longest chain of rules, for a spelled-out layer norm, takes seven rounds.
const MAX_ROUNDS: usize = 12;
/// The e-graph may grow to this many times its initial size.
const MAX_GROWTH: usize = 8;

pub(crate) fn rewrite(graph: &Graph) -> Result<Graph> {
    let live = graph.needed_by(graph.roots());
    let (mut terms, outputs) = to_egraph(graph, &live);
    let (matched_by, remarks) = saturate(&mut terms);
    let mut rewritten = extract::extract(graph, terms, &outputs, remarks)?;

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

/// Gives the e-graph of the live nodes, and the class of each root.
fn to_egraph(graph: &Graph, live: &[bool]) -> (Terms, Vec<Id>) {
    let mut terms = Terms::new(&graph.sources);
    let mut classes: HashMap<ValueId, Id> = HashMap::new();
    for value in graph.values().filter(|value| live[value.0]) {
        let operands: Vec<_> = graph[value].inputs.iter().map(|input| classes[input]).collect();
        classes.insert(value, terms.add_original(&graph[value], &operands));
    }
    let outputs: Vec<_> = graph.roots().map(|root| classes[&root]).collect();
    outputs.iter().for_each(|&output| terms.mark_output(output));
    terms.rebuild();
    (terms, outputs)
}

/// Applies the rules until nothing changes.
///
/// Returns the last rule that matched each source, and the remarks of the last round. Earlier
/// remarks are dropped, since a later rewrite may have removed the obstacle.
fn saturate(terms: &mut Terms) -> (HashMap<SourceId, &'static str>, Vec<Remark>) {
    let (mut matched_by, mut last_remarks) = (HashMap::new(), Vec::new());
    let budget = MAX_GROWTH * terms.size();
    for _ in 0..MAX_ROUNDS {
        let Proposals { patches, remarks } = rules::propose(terms);
        last_remarks = remarks;
        let mut changed = false;
        for patch in patches {
            if terms.size() <= budget && terms.add_alternative(patch.class, &patch.replacement) {
                changed = true;
                matched_by.extend(patch.matched.iter().map(|&source| (source, patch.rule)));
            }
        }
        terms.rebuild();
        if !changed {
            break;
        }
    }
    (matched_by, last_remarks)
}
