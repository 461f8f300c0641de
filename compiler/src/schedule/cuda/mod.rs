//! The templates for the GPU.

mod attention;
mod cluster;
mod map;
mod product;
mod quad;
mod rows;
mod stage;
mod tma;
mod warp;

use super::common::scan::{recurrence, running};
use super::common::{scatter, sort};
use super::template::Entry;

/// The first that accepts a node computes it.
pub(super) const TEMPLATES: &[Entry] = &[
    Entry::basic(running::build),
    Entry::basic(recurrence::build),
    Entry::basic(scatter::build),
    Entry::basic(sort::whole::build),
    Entry::tuned(attention::build),
    Entry::tuned(product::build),
    Entry::tuned(rows::build),
    Entry::tuned(map::build),
    Entry::basic(map::build_scalar),
];
