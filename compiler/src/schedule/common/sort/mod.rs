//! What the templates for sorts share.
//!
//! Each key becomes an unsigned number, its *ordinal*, and an *entry* is an ordinal followed by the
//! key's position. All of a row's entries differ, so any way of sorting them is stable.

mod keys;
mod list;
pub(crate) mod whole;

pub(crate) use keys::Keys;
pub(crate) use list::{List, choose, entry, precedes};
