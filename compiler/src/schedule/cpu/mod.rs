//! The templates for the CPU.

mod attention;
mod block;
mod few_queries;
mod interior;
mod map;
mod product;
mod requantise;
mod rows;
mod scratch;
mod tile;
mod top_k;
mod transpose;

use super::common::scan::{recurrence, running};
use super::common::{scatter, sort};
use super::template::Entry;

/// The first that accepts a node computes it.
pub(super) const TEMPLATES: &[Entry] = &[
    Entry::basic(running::build),
    Entry::basic(recurrence::build),
    Entry::basic(scatter::build),
    Entry::tuned(top_k::build),
    Entry::basic(sort::whole::build),
    Entry::tuned(attention::build),
    Entry::tuned(product::build),
    Entry::tuned(rows::build),
    Entry::tuned(map::build),
    Entry::basic(map::build_scalar),
];
