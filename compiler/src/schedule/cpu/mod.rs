//! The templates for the CPU.

mod attention;
mod block;
mod few_filters;
mod few_queries;
mod interior;
mod map;
mod product;
mod recurrence;
mod requantise;
mod resample;
mod rows;
mod scratch;
mod split_keys;
mod tile;
mod top_k;
mod transpose;

use super::common::scan::running;
use super::common::{scan, scatter, sort};
use super::template::Entry;

/// The first that accepts a node computes it.
pub(super) const TEMPLATES: &[Entry] = &[
    Entry::basic(running::build),
    Entry::tuned(recurrence::build),
    Entry::basic(scan::recurrence::build),
    Entry::basic(scatter::build),
    Entry::tuned(top_k::build),
    Entry::basic(sort::whole::build),
    Entry::tuned(attention::build),
    Entry::tuned(few_filters::build),
    Entry::tuned(product::build),
    Entry::tuned(resample::build),
    Entry::tuned(rows::build),
    Entry::tuned(map::build),
    Entry::basic(map::build_scalar),
];
