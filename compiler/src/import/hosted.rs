//! What a client needs to compile parts of a graph that another runtime has loaded. It writes each
//! part as a model of its own. This is not a stable API.

use std::path::Path;

use kernym_format::DType;

pub use super::proto::{
    AttributeKind, AttributeProto, DimensionProto, Entry, GraphProto, ModelProto, NodeProto,
    OpsetProto, ShapeProto, TensorProto, TensorTypeProto, TypeProto, ValueInfoProto,
};
use super::{ModelFile, decode, layers, operators, order, tensors};
use crate::error::{Error, Result, refuse};

/// The element type for a value of ONNX's `TensorProto.DataType`, if the other runtime's tensors of
/// that type are laid out as ours are. It packs elements of under 8 bits, which have a byte each here.
pub fn dtype(code: i32) -> Result<DType> {
    match tensors::dtype(code.into())? {
        dtype if dtype.bits() < 8 => refuse!("a packed tensor of {dtype} cannot be passed"),
        dtype => Ok(dtype),
    }
}

/// Whether the operator of `node` can be imported, at least with some attributes and operands.
pub fn has_operator(node: &NodeProto) -> bool {
    operators::find(node).is_some()
}

/// The positions of `nodes` in topological order. Nodes that are already sorted keep their order.
pub fn topological_order(nodes: &[NodeProto]) -> Result<Vec<usize>> {
    order::topological(nodes)
}

/// The graph of the model at `path`, without the values of its large tensors.
pub fn read_graph(path: &Path) -> Result<GraphProto> {
    Ok(decode::decode_model(&ModelFile::open(path)?)?.graph.unwrap_or_default())
}

/// Writes each node's layer into its metadata, so that it keeps that layer in any other graph.
pub fn record_layers(graph: &mut GraphProto) -> Result<()> {
    let layers = layers::assign(graph, &order::topological(&graph.node)?, None);
    for (node, layer) in graph.node.iter_mut().zip(layers) {
        let entries = layers::RECORDED.into_iter().zip([layer.path, layer.call.to_string()]);
        node.metadata_props.retain(|entry| !layers::RECORDED.contains(&&*entry.key));
        node.metadata_props.extend(entries.map(|(key, value)| Entry { key: key.into(), value }));
    }
    Ok(())
}

/// The position of the node that importing `graph` stopped at with `error`, and what is wrong there.
pub fn refused_node(graph: &GraphProto, error: &Error) -> Option<(usize, String)> {
    let message = error.to_string();
    graph.node.iter().enumerate().find_map(|(position, node)| {
        let (_, reason) = message.split_once(&format!(": {}: ", node.describe(position)))?;
        Some((position, reason.into()))
    })
}
