//! Says why a softmax between two products is not recognised as attention.
//!
//! These searches are looser than the rule's own: they pass through any view or elementwise work.

use std::collections::{HashSet, VecDeque};

use egg::Id;

use super::scores::{MAX_ADJUSTMENTS, is_adjustment};
use crate::ops::{Class, Op};
use crate::rewrite::proposal::{Remark, other_use};
use crate::rewrite::term::{Record, Terms};

pub(super) const MISSED: &str = "fused into attention";
/// A product that is more operators than this from a softmax is taken to be unrelated to it.
const MAX_DISTANCE: usize = 12;

/// The operators from a softmax's operand back to a product of two activations, which is last.
pub(super) struct ScorePath<'a>(Vec<&'a Record>);

impl<'a> ScorePath<'a> {
    pub fn find(terms: &'a Terms, scores: Id) -> Option<Self> {
        let producers = |class: Id| terms.alternatives(class).map(|(record, _)| record);
        let earlier = |record: &Record| {
            terms.operands_of(record).iter().flat_map(|&operand| producers(operand)).collect()
        };
        let multiplies_activations = |product: &Record| matches!(*terms.operands_of(product), [a, b] if !terms.is_constant(a) && !terms.is_constant(b));
        path_to_product(producers(scores).collect(), earlier, multiplies_activations).map(Self)
    }

    /// What on this path keeps the product out of attention.
    pub fn obstacle(&self, terms: &Terms) -> Option<String> {
        let (product, between) = self.0.split_last()?;
        if product.op != Op::MatMul {
            return Some(format!("{} is not a plain matrix product", terms.describe(product)));
        }
        if let Some(view) = between.iter().find(|record| !is_adjustment(terms, record)) {
            return Some(format!("{} rearranges the scores", terms.describe(view)));
        }
        if let Some(shared) = self.0.iter().find(|record| !terms.has_single_use(record.class)) {
            let is_on_path = |reader: &Record| {
                let class = terms.0.find(reader.class);
                matches!(reader.op, Op::Softmax(_))
                    || self.0.iter().any(|record| terms.0.find(record.class) == class)
            };
            return Some(other_use(terms, shared.class, "the scores", is_on_path));
        }
        (between.len() > MAX_ADJUSTMENTS)
            .then(|| format!("more than {MAX_ADJUSTMENTS} operators change the scores"))
    }
}

/// Remarks on the softmaxes between two products that the rule's patterns do not even match.
pub(in crate::rewrite::rules) fn unmatched_softmaxes(terms: &Terms) -> Vec<Remark> {
    let all = terms.0.classes().flat_map(|class| terms.alternatives(class.id));
    let softmaxes = all.filter(|(record, _)| matches!(record.op, Op::Softmax(_)));
    let remark = |(softmax, operands): (&Record, &[Id])| {
        let readers = |record: &Record| terms.readers(record.class).map(|it| it.0).collect();
        let path = path_to_product(readers(softmax), readers, |_| true)?;
        let (product, between) = path.split_last()?;
        // A second way to compute the product is the attention that the rule has added.
        if terms.alternatives(product.class).count() > 1 {
            return None;
        }
        ScorePath::find(terms, operands[0])?;
        let product = terms.describe(product);
        let reason = match between.first() {
            Some(first) => format!("{} comes between it and {product}", terms.describe(first)),
            None => format!("it is not the left factor of a plain matrix product in {product}"),
        };
        Some(Remark::new(terms, softmax, MISSED, &reason))
    };
    softmaxes.filter_map(remark).collect()
}

/// The shortest path, through views and elementwise work, from one of `starts` to a product that
/// `is_goal` accepts. `neighbours` sets the direction of the search.
fn path_to_product<'a>(
    starts: Vec<&'a Record>,
    neighbours: impl Fn(&Record) -> Vec<&'a Record>,
    is_goal: impl Fn(&Record) -> bool,
) -> Option<Vec<&'a Record>> {
    let mut paths: VecDeque<_> = starts.into_iter().map(|start| vec![start]).collect();
    let mut seen = HashSet::new();
    while let Some(path) = paths.pop_front() {
        let last = path[path.len() - 1];
        match last.op.class() {
            Class::Product if is_goal(last) => return Some(path),
            Class::View | Class::Elementwise if path.len() <= MAX_DISTANCE => {
                let unseen = neighbours(last).into_iter().filter(|&it| seen.insert(&raw const *it));
                paths.extend(unseen.map(|next| [&path[..], &[next]].concat()));
            }
            _ => {}
        }
    }
    None
}
