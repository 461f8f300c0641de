//! The templates for scans.

pub(crate) mod memory;
pub(crate) mod recurrence;
pub(crate) mod running;
pub(crate) mod step;
