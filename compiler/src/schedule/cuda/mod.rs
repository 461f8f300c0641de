//! The templates for the GPU.

mod attention;
mod cluster;
mod map;
mod product;
mod quad;
mod recurrence;
mod rows;
mod stage;
mod tma;
mod top_k;
mod warp;
mod window;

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
    Entry::tuned(product::build),
    Entry::tuned(rows::build),
    Entry::tuned(window::build),
    Entry::tuned(map::build),
    Entry::basic(map::build_scalar),
];
