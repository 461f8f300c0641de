//! Reads an ONNX model, from a file or from memory, into a [`Graph`] .
//!
//! Weights are not read until they are needed. The graph's nodes depend on the model's structure
//! and element types but never on its sizes, so that symbols are the same at every batch size.

mod attributes;
mod cache;
mod conditions;
mod control;
mod decode;
mod dimensions;
mod file;
mod float_weights;
pub mod hosted;
mod known;
mod layers;
mod node;
mod note;
mod operators;
mod order;
mod packed;
mod placeholders;
mod proto;
mod scopes;
mod search;
mod sequence_uses;
mod signature;
mod tensors;
#[cfg(test)]
mod tests;
mod walk;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use kernym_format::Tensor;

pub(crate) use dimensions::{Axis, Declared};
pub use dimensions::{CacheSettings, Dimensions};
pub(crate) use file::ModelFile;
pub use float_weights::Quantization;
pub(crate) use float_weights::quantize_weights;
pub use note::Note;
pub(crate) use search::import_with_sizes;
pub(crate) use signature::{InputTypes, Signature};
pub(crate) use tensors::whole_file;

use crate::error::Result;
use crate::graph::Graph;
use crate::size::{OpenDims, Size};

#[derive(Debug)]
pub(crate) struct Imported {
    pub graph: Graph,
    /// The size of each named dimension of the inputs.
    pub dims: IndexMap<String, Size>,
    /// The dimensions that are free at each call.
    pub open_dims: &'static OpenDims,
    /// Sizes that must not be negative, each with the error for a call at which it is.
    pub conditions: Vec<(Size, String)>,
    /// What was decided for the user, such as the size of an open dimension.
    pub notes: Vec<Note>,
    /// The model, then each external data file.
    pub files: Vec<Arc<ModelFile>>,
    /// The inputs whose values were compiled in. They are still inputs of the graph.
    pub bound_inputs: IndexMap<String, Tensor>,
}

impl From<Graph> for Imported {
    fn from(graph: Graph) -> Self {
        let (dims, conditions, notes, files, bound_inputs) = Default::default();
        Self {
            graph,
            dims,
            open_dims: OpenDims::default().interned(),
            conditions,
            notes,
            files,
            bound_inputs,
        }
    }
}

pub(crate) fn import_onnx(path: &Path, dimensions: &Dimensions) -> Result<Imported> {
    let file = ModelFile::open(path).map_err(|error| error.within(path.display()))?;
    import_onnx_file(file, dimensions)
}

pub(crate) fn import_onnx_file(file: ModelFile, dimensions: &Dimensions) -> Result<Imported> {
    let file = Arc::new(file);
    let imported = decode::decode_model(&file)
        .and_then(|model| walk::import_model(&model, Arc::clone(&file), dimensions));
    // A file that is still being written looks damaged, so a change is reported in preference.
    file.check_unchanged().and(imported).map_err(|error| error.within(file.path.display()))
}

/// Every file that the model at `path` names as external data, whether or not it is needed.
pub(crate) fn external_files(path: &Path) -> Result<Vec<PathBuf>> {
    Ok(tensors::external_files(&decode::decode_model(&ModelFile::open(path)?)?, path))
}
