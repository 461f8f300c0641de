//! Gives ONNX Runtime's nodes the layers that they have in the model's file.
//!
//! Its interface does not show a node's metadata, which is where PyTorch's exporter puts modules. So
//! the file is read for its names alone. No weight or operator is taken from it.

use std::collections::HashMap;
use std::path::Path;

use kernym::client::CompileError;
use kernym::client::onnx::{self, GraphProto, NodeProto, ValueInfoProto};

use crate::graph::Graph;

/// The nodes of a model's file, with their layers recorded.
#[derive(Default)]
pub struct FileNodes {
    nodes: Vec<NodeProto>,
    by_name: HashMap<String, usize>,
    by_output: HashMap<String, usize>,
}

impl FileNodes {
    pub fn read(path: &Path) -> Result<Self, CompileError> {
        let (mut file, mut graphs) = (Self::default(), vec![onnx::read_graph(path)?]);
        while let Some(mut graph) = graphs.pop() {
            onnx::record_layers(&mut graph)?;
            for mut node in graph.node {
                graphs.extend(node.attribute.drain(..).filter_map(|it| Some(*it.g?)));
                let position = file.nodes.len();
                file.by_name.insert(node.name.clone(), position);
                file.by_output.extend(node.output.iter().map(|name| (name.clone(), position)));
                file.nodes.push(node);
            }
        }
        file.by_name.remove("");
        file.by_output.remove("");
        Ok(file)
    }

    /// The node that `node` is, or that it replaces.
    fn original(&self, node: &NodeProto) -> Option<&NodeProto> {
        let by_name = || self.by_name.get(&node.name).or(self.by_name.get(stem(&node.name)));
        let by_output = || node.output.iter().find_map(|name| self.by_output.get(name));
        by_name().or_else(by_output).map(|&position| &self.nodes[position])
    }
}

/// Records a layer in each node's metadata. This is done for the whole graph, since a node with no
/// evidence of its own takes a neighbour's layer, and that neighbour may end up in another part.
pub fn record(graph: &mut Graph, file: &FileNodes) -> Result<(), CompileError> {
    let named = |node: &NodeProto| {
        let mut node = NodeProto { attribute: Vec::new(), ..node.clone() };
        match file.original(&node) {
            Some(original) => {
                node.metadata_props.clone_from(&original.metadata_props);
                node.doc_string = original.doc_string.clone();
            }
            // ONNX Runtime added it, so its name says nothing of the model.
            None if !file.nodes.is_empty() || node.name.starts_with("gemm_") => node.name.clear(),
            None => node.name = stem(&node.name).into(),
        }
        node
    };
    let reads = graph.nodes.iter().flat_map(|node| node.reads());
    let inputs = reads.filter(|name| !graph.producers.contains_key(*name));
    let mut whole = GraphProto {
        node: graph.nodes.iter().map(|node| named(&node.proto)).collect(),
        initializer: graph.constants.values().cloned().collect(),
        input: inputs.map(|it| ValueInfoProto { name: it.clone(), ..Default::default() }).collect(),
        ..GraphProto::default()
    };
    onnx::record_layers(&mut whole)?;
    for (node, named) in graph.nodes.iter_mut().zip(whole.node) {
        (node.proto.metadata_props, node.proto.doc_string) =
            (named.metadata_props, named.doc_string);
    }
    Ok(())
}

/// A node's name without what ONNX Runtime's optimisers append, as in `/up/MatMul/MatMulAddFusion`.
fn stem(name: &str) -> &str {
    let name = name.split("_token_").next().unwrap_or(name).trim_end_matches('/');
    match name.rsplit_once('/') {
        Some((start, end)) if end.ends_with("Fusion") || end == "duplicated" => stem(start),
        _ => name,
    }
}
