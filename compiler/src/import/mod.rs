//! Reads an ONNX file into a [`Graph`] of fixed shapes.
//!
//! Weights stay in the mapped file. Which nodes are made depends on the model's structure and
//! element types, never on sizes, so that symbols are the same at every batch size.

mod attributes;
mod dimensions;
mod file;
mod layers;
mod node;
mod operators;
mod order;
mod proto;
mod scopes;
mod tensors;
#[cfg(test)]
mod tests;
mod walk;

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use kernym_runtime::Tensor;

pub use dimensions::Dimensions;
pub(crate) use dimensions::{Declared, Size, resolve_declared};

use crate::error::{Error, Result};
use crate::graph::Graph;

#[derive(Debug)]
pub(crate) struct Imported {
    pub graph: Graph,
    /// The size of each named dimension of the inputs.
    pub dims: IndexMap<String, usize>,
    /// What was decided for the user, such as the size of an open dimension.
    pub notes: Vec<String>,
    /// The model, then each external data file.
    pub files: Vec<PathBuf>,
    /// The inputs whose values were compiled in. They are still inputs of the graph.
    pub bound_inputs: IndexMap<String, Tensor>,
}

pub(crate) fn import_onnx(path: &Path, dimensions: &Dimensions) -> Result<Imported> {
    let import = || walk::import_model(&file::read_model(path)?, path, dimensions);
    import().map_err(|error: Error| error.within(path.display()))
}
