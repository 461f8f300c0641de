//! The rules. None turns a NaN into a number. Those that change rounding say so.

mod activation;
mod attention;
mod batch_norm;
mod casts;
mod layout;
mod merge_products;
mod norm;
mod rotary;

use std::sync::LazyLock;

use super::pattern::{Match, Rule};
use super::term::{New, Patch, Terms};
use crate::dsl::BinaryOp;
use crate::ops::{Function, Op};

static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    [
        spellings,
        layout::rules,
        batch_norm::rules,
        norm::rules,
        casts::rules,
        activation::rules,
        rotary::rules,
        attention::rules,
    ]
    .iter()
    .flat_map(|rules| rules())
    .collect()
});

/// What every rule would add to the e-graph as it stands.
pub(super) fn propose(terms: &Terms) -> Vec<Patch> {
    let mut patches = merge_products::propose(terms);
    RULES.iter().for_each(|rule| rule.propose(terms, &mut patches));
    patches
}

/// Other ways to write the same thing, so that each pattern needs only one.
fn spellings() -> Vec<Rule> {
    let commute =
        |m: &mut Match| m.merged(m.root().op.clone(), [m.operand("?b")?, m.operand("?a")?]);
    vec![
        Rule::new("commute-add", "(add ?a ?b)", commute),
        Rule::new("commute-mul", "(mul ?a ?b)", commute),
        Rule::new("square", "(pow ?x ?2)", |m| {
            m.merged(binary(BinaryOp::Mul), [m.operand("?x")?, m.operand("?x")?])
        }),
        Rule::new("reciprocal", "(div ?1 ?x)", |m| {
            m.merged(Op::Elementwise(Function::Reciprocal), m.operand("?x"))
        }),
    ]
}

fn binary(op: BinaryOp) -> Op {
    Op::Elementwise(Function::Binary(op))
}
