//! Writes some nodes of a graph as a model of their own.

use std::borrow::Cow;
use std::collections::HashSet;

use bytes::Bytes;
use indexmap::{IndexMap, IndexSet};
use kernym::client::CompileError;
use kernym::client::onnx::{
    Entry, GraphProto, ModelProto, OpsetProto, TensorTypeProto, TypeProto, ValueInfoProto,
};
use kernym::{Dimensions, Model, ModelSource};
use prost::Message;

use crate::api::Result;
use crate::graph::Graph;

/// What messages call a part.
const FILE_NAME: &str = "the model";
/// A larger constant is passed as external data, so that it is never copied.
const MAX_INLINE_BYTES: usize = 1024;

/// The bytes that a running session has for a constant, if it has kept that constant.
pub type Constants<'a> = &'a dyn Fn(&str) -> Result<Option<Cow<'a, [u8]>>>;

#[derive(Clone)]
pub struct Part {
    graph: GraphProto,
    opsets: Vec<OpsetProto>,
}

impl Part {
    /// `positions` must be in order.
    pub fn new(graph: &Graph, positions: &[usize]) -> Self {
        let is_inside = |position: &usize| positions.binary_search(position).is_ok();
        let nodes = || positions.iter().map(|&position| &graph.nodes[position]);
        let others = graph.nodes.iter().enumerate().filter(|(position, _)| !is_inside(position));
        let needed: HashSet<_> = others.flat_map(|it| it.1.reads()).chain(&graph.outputs).collect();
        let reads = nodes().flat_map(|node| node.reads());
        let reads = reads.filter(|name| !graph.producers.get(*name).is_some_and(is_inside));
        let value = |name: &String| ValueInfoProto {
            name: name.clone(),
            ty: Some(TypeProto { tensor_type: graph.types.get(name).cloned() }),
            ..ValueInfoProto::default()
        };

        let writes = nodes().flat_map(|node| node.writes());
        let mut own = GraphProto {
            node: nodes().map(|node| node.proto.clone()).collect(),
            output: writes.filter(|name| needed.contains(name)).map(value).collect(),
            ..GraphProto::default()
        };
        for name in reads.collect::<IndexSet<_>>() {
            match graph.constants.get(name) {
                Some(tensor) => own.initializer.push(tensor.clone()),
                None => own.input.push(value(name)),
            }
        }
        Self { graph: own, opsets: graph.opsets.clone() }
    }

    pub fn graph(&self) -> &GraphProto {
        &self.graph
    }

    /// Whether its constants are the same as the session's.
    pub fn has_constants(&self, session: Constants) -> Result<bool> {
        self.graph.initializer.iter().try_fold(true, |are_same, own| {
            Ok(are_same && session(&own.name)?.is_none_or(|it| *it == *own.raw_data))
        })
    }

    /// Frees the constants that the session can give again.
    pub fn forget_constants(&mut self, session: Constants) -> Result<()> {
        for own in &mut self.graph.initializer {
            if session(&own.name)?.is_some() {
                own.raw_data = Bytes::new();
            }
        }
        Ok(())
    }

    /// The same part, with the session's constants.
    pub fn with_constants(&self, session: Constants) -> Result<Self> {
        let mut copy = self.clone();
        for own in &mut copy.graph.initializer {
            if let Some(bytes) = session(&own.name)? {
                own.raw_data = bytes.into_owned().into();
            }
        }
        Ok(copy)
    }

    /// The same part, for inputs of any shape.
    pub fn without_shapes(&self) -> Self {
        let mut copy = self.clone();
        let types =
            copy.graph.input.iter_mut().filter_map(|it| it.ty.as_mut()?.tensor_type.as_mut());
        types.for_each(|ty| ty.shape = None);
        copy
    }

    /// Those of the user's sizes that are about this part's inputs. All others stay open.
    pub fn dimensions(&self, given: &Dimensions) -> Dimensions {
        let inputs = &self.graph.input;
        let shapes = || inputs.iter().filter_map(|input| tensor_type(input)?.shape.as_ref());
        let has = |name: &String| shapes().flat_map(|it| &it.dim).any(|it| it.dim_param == *name);
        let mut own = given.clone();
        own.named.retain(|name, _| has(name));
        own.ranges.retain(|name, _| has(name));
        own.shapes.retain(|name, _| inputs.iter().any(|input| input.name == *name));
        (own.open, own.is_hosted) = (true, true);
        own
    }

    pub fn source(&self) -> ModelSource {
        let (bytes, external_data) = self.serialised();
        ModelSource::Onnx { name: FILE_NAME.into(), bytes, external_data }
    }

    pub fn import(&self, given: &Dimensions) -> Result<Model, CompileError> {
        let (bytes, external_data) = self.serialised();
        Model::from_onnx_bytes(FILE_NAME, bytes, external_data, &self.dimensions(given))
    }

    /// The model, and its external data.
    fn serialised(&self) -> (Bytes, IndexMap<String, Bytes>) {
        let (mut graph, mut external_data) = (self.graph.clone(), IndexMap::new());
        for tensor in graph.initializer.iter_mut().filter(|it| it.raw_data.len() > MAX_INLINE_BYTES)
        {
            let location = external_data.len().to_string();
            external_data.insert(location.clone(), std::mem::take(&mut tensor.raw_data));
            tensor.external_data = vec![Entry { key: "location".into(), value: location }];
            tensor.is_external = true;
        }
        let opset_import = self.opsets.clone();
        let model = ModelProto { graph: Some(graph), opset_import, ..ModelProto::default() };
        (model.encode_to_vec().into(), external_data)
    }
}

pub fn tensor_type(value: &ValueInfoProto) -> Option<&TensorTypeProto> {
    value.ty.as_ref()?.tensor_type.as_ref()
}
