//! The groups of arguments that several commands share.

pub mod forward;
pub mod generation;
pub mod inputs;
pub mod model;
pub mod profiled_model;
pub mod report;
pub mod session;
pub mod sizes;
