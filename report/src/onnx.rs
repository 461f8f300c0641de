//! The names and modules of an ONNX file's nodes, for a model that the compiler refuses.
//!
//! Only names are read. So operators, types and sizes do not matter, and external data need not exist.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use kernym_naming::Source;
use kernym_naming::scope::{NAME_SCOPES, dynamo_module, legacy_module};
use prost::Message;

use crate::error::{ReadError, Result};

#[derive(Message)]
struct Model {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    outputs: Vec<String>,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    operator: String,
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<Attribute>,
    #[prost(message, repeated, tag = "9")]
    metadata: Vec<Entry>,
}

#[derive(Message)]
struct Attribute {
    #[prost(message, optional, tag = "6")]
    graph: Option<Graph>,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

/// Every node of the model, with those inside branches and loops.
pub(crate) fn nodes(path: &Path) -> Result<Vec<Source>> {
    let bytes = fs::read(path).map_err(|error| ReadError::from(error).at(path))?;
    let graph = Model::decode(&bytes[..]).ok().and_then(|model| model.graph);
    let graph = graph.ok_or_else(|| ReadError::damaged("it is not an ONNX model").at(path))?;
    let mut sources = Vec::new();
    add_nodes(&graph, None, &mut sources);
    Ok(sources)
}

/// `owner` is the layer of the branch or loop that holds the graph.
fn add_nodes(graph: &Graph, owner: Option<&str>, sources: &mut Vec<Source>) {
    let mut producers = HashMap::<&str, usize>::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        let producer = || node.inputs.iter().find_map(|input| producers.get(&**input));
        let layer = (node.recorded_module())
            .or_else(|| node.module_in_name())
            .or_else(|| owner.map(String::from))
            .or_else(|| node.module_of_weight())
            .or_else(|| producer().map(|&at| sources[at].layer.clone()))
            .unwrap_or_default();
        producers.extend(node.outputs.iter().map(|output| (&**output, sources.len())));
        let (name, op) = (node.name.clone(), node.operator.clone());
        sources.push(Source { index, name, op, layer: layer.clone(), location: None });
        for body in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
            add_nodes(body, Some(&layer), sources);
        }
    }
}

impl Node {
    fn recorded_module(&self) -> Option<String> {
        dynamo_module(&self.metadata.iter().find(|it| it.key == NAME_SCOPES)?.value)
    }

    /// Names from other converters, such as TensorFlow's, are a path and then an operator.
    fn module_in_name(&self) -> Option<String> {
        let path = || Some(self.name.rsplit_once('/')?.0.trim_matches('/').replace('/', "."));
        legacy_module(&self.name).or_else(path)
    }

    fn module_of_weight(&self) -> Option<String> {
        let mut inputs = self.inputs.iter();
        inputs
            .find_map(|it| it.strip_suffix(".weight").or(it.strip_suffix(".bias")))
            .map(Into::into)
    }
}
