//! Picks the cheapest form of each class and makes a graph of them.

use std::collections::HashMap;

use egg::{CostFunction, Extractor, Id};
use indexmap::IndexSet;

use super::term::{Term, Terms};
use crate::error::{Error, Result};
use crate::graph::{Graph, ValueId};
use crate::ops::{Class, Op};

/// The cost of the dearest path from an input.
///
/// A sum over operands would price a shared value once for every path to it, which doubles at
/// each residual connection. A maximum prices it once.
struct CriticalPath<'a>(&'a Terms);

impl CostFunction<Term> for CriticalPath<'_> {
    type Cost = u64;

    fn cost<C: FnMut(Id) -> u64>(&mut self, term: &Term, operand_cost: C) -> u64 {
        let Some(record) = self.0.record(term).filter(|r| !self.0.is_constant(r.class)) else {
            return 0;
        };
        let own = match record.op.class() {
            Class::Given | Class::View => 10,
            // It must win over the last of the products that it replaces.
            Class::Product if record.op.word() == "attention" => 900,
            Class::Product => 1000,
            _ => 100,
        };
        // A tie goes to what the author wrote.
        let own = record.sharers.map_or(own, |sharers| own / u64::from(sharers) + 1);
        own + self.0.operands(term).iter().copied().map(operand_cost).max().unwrap_or(0)
    }
}

pub(super) fn extract(original: &Graph, mut terms: Terms, outputs: &[Id]) -> Result<Graph> {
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

    let mut graph = original.emptied()?;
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
            Op::Constant(constant) => graph.add_constant(constant.clone()),
            op => {
                let operands: Vec<_> = operands.iter().map(|operand| values[operand]).collect();
                let added = graph.add(op.clone(), &operands, record.origins.clone());
                added.map_err(|error| Error::bug("rewrite", error))?
            }
        };
        values.insert(class, value);
    }
    let names = original.outputs.keys().cloned();
    graph.outputs = names.zip(outputs.iter().map(|class| values[class])).collect();
    Ok(graph)
}
