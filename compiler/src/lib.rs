//! The stages of the kernym compiler; use the kernym crate instead.

pub mod dsl;
mod error;
mod graph;
mod import;
mod ops;

pub use error::Error;
pub use import::Dimensions;
