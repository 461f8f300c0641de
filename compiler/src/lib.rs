//! The stages of the kernym compiler; use the kernym crate instead.

pub mod dsl;
mod error;
mod graph;
mod ops;

pub use error::Error;
