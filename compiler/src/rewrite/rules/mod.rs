//! The rules. None turns a NaN into a number. Those that change rounding say so.

mod activation;
mod arithmetic;
mod attention;
mod batch_norm;
mod casts;
mod gating;
mod layout;
mod merge_products;
mod norm;
mod rotary;

use std::sync::LazyLock;

use super::pattern::Rule;
use super::proposal::Proposals;
use super::term::Terms;

/// The rules that are written as patterns.
static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    [
        arithmetic::rules,
        layout::rules,
        batch_norm::rules,
        norm::rules,
        casts::rules,
        activation::rules,
        gating::rules,
        rotary::rules,
        attention::rules,
    ]
    .iter()
    .flat_map(|rules| rules())
    .collect()
});

/// What every rule would add to the e-graph as it stands.
pub(super) fn propose(terms: &Terms) -> Proposals {
    let mut proposals = Proposals::default();
    // It matches any number of products, which a pattern cannot.
    merge_products::propose(terms, &mut proposals);
    RULES.iter().for_each(|rule| rule.propose(terms, &mut proposals));
    proposals.remarks.extend(attention::unmatched_softmaxes(terms));
    proposals
}
