//! Picks the cheapest way to compute each class of the e-graph, and makes a graph of those.

use std::collections::HashMap;

use egg::{CostFunction, Extractor, Id};
use indexmap::IndexSet;

use super::proposal::Remark;
use super::term::{Term, Terms};
use crate::error::{Error, Result};
use crate::graph::{Graph, ValueId};
use crate::ops::Op;

/// Gives a value the cost of the most costly path to it from an input.
///
/// The usual cost, a sum over the operands, would count a shared value once for every path to it,
/// and so would double at each residual connection. A maximum counts it once.
struct CriticalPath<'a>(&'a Terms);

impl CostFunction<Term> for CriticalPath<'_> {
    type Cost = u64;

    fn cost<C: FnMut(Id) -> u64>(&mut self, term: &Term, operand_cost: C) -> u64 {
        let Some(record) = self.0.record(term).filter(|r| !self.0.is_constant(r.class)) else {
            return 0;
        };
        // A node that a rule made costs one more, so that a tie goes to what the author wrote.
        let cost = record.op.cost();
        let own = record.shared_by.map_or(cost, |results| cost / u64::from(results) + 1);
        own + self.0.operands(term).iter().copied().map(operand_cost).max().unwrap_or(0)
    }
}

pub(super) fn extract(
    original: &Graph,
    mut terms: Terms,
    outputs: &[Id],
    remarks: Vec<Remark>,
) -> Result<Graph> {
    terms.gather_origins();
    let extractor = Extractor::new(&terms.0, CriticalPath(&terms));
    let best = |class: Id| {
        let term = extractor.find_best_node(class);
        let operands: Vec<_> = terms.operands(term).iter().map(|&id| terms.0.find(id)).collect();
        (terms.record(term).expect("a tensor has a record"), operands)
    };

    let outputs: Vec<_> = outputs.iter().map(|&output| terms.0.find(output)).collect();
    let mut needed: IndexSet<Id> = outputs.iter().copied().collect();
    let mut next = 0;
    while let Some(&class) = needed.get_index(next) {
        needed.extend(best(class).1);
        next += 1;
    }
    let first_source =
        |&class: &Id| best(class).0.origins.sources.first().map_or(usize::MAX, |s| s.0);
    let mut stack: Vec<Id> = needed.into_iter().collect();
    stack.sort_by_cached_key(first_source);
    stack.reverse();

    let mut graph = original.with_inputs_only()?;
    let mut values: HashMap<Id, ValueId> = HashMap::new();
    while let Some(class) = stack.pop() {
        if values.contains_key(&class) {
            continue;
        }
        let (record, operands) = best(class);
        if let Some(&missing) = operands.iter().find(|operand| !values.contains_key(operand)) {
            stack.extend([class, missing]);
            continue;
        }
        let value = match &record.op {
            Op::Input(position) => graph.inputs[*position],
            Op::Variable(position) => graph.variables[*position],
            Op::Constant(constant) => graph.add_constant(constant.clone()),
            op => {
                let operands: Vec<_> = operands.iter().map(|operand| values[operand]).collect();
                let added = graph.add(op.clone(), &operands, record.origins.clone());
                added.map_err(|error| Error::bug("rewrite", error))?
            }
        };
        values.insert(class, value);
    }
    for Remark { class, op, text } in remarks {
        let value = values.get(&terms.0.find(class)).filter(|&&value| graph[value].op == op);
        if let Some(&value) = value {
            graph.remarks.entry(value).or_insert(text);
        }
    }
    graph.set_roots(original, outputs.iter().map(|class| values[class]));
    Ok(graph)
}
