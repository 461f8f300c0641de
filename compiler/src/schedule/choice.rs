//! Lets a tuner overrule the cost models.
//!
//! A template states its problem and offers candidates, the likeliest first. Candidates are known
//! by their text, so a stored choice that is no longer offered is passed over.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

/// The candidate to take, by problem.
pub type Choices = BTreeMap<String, String>;

/// A choice that a template had.
#[derive(Clone, Debug)]
pub struct Decision {
    /// Equal for kernels that have equal work to do.
    pub problem: String,
    /// The best by the cost model comes first.
    pub candidates: Vec<String>,
    /// The positions of the kernels whose time it decides.
    pub kernels: Range<usize>,
}

/// Takes a candidate, of which there must be one. The decision's kernels are left empty.
pub(super) fn choose<T: Display>(
    choices: &Choices,
    problem: &impl Hash,
    mut candidates: Vec<T>,
) -> (T, Decision) {
    let mut hasher = DefaultHasher::new();
    problem.hash(&mut hasher);
    let problem = format!("{:016x}", hasher.finish());
    let texts: Vec<_> = candidates.iter().map(T::to_string).collect();
    let chosen =
        choices.get(&problem).and_then(|chosen| texts.iter().position(|text| text == chosen));
    let taken = candidates.swap_remove(chosen.unwrap_or(0));
    (taken, Decision { problem, candidates: texts, kernels: 0..0 })
}
