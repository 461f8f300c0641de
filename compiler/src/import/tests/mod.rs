//! Tests on small models that are built in code.

mod dimensions;
mod files;
mod layers;
mod open;
mod operators;
mod structure;
mod top_k;

use std::fs;

use kernym_format::Tensor;
use prost::Message;

use super::proto::{
    AttributeProto, DimensionProto, Entry, GraphProto, ModelProto, NodeProto, OpsetProto,
    ShapeProto, TensorProto, TensorTypeProto, TypeProto, ValueInfoProto,
};
use super::{Dimensions, Imported, import_onnx};
use crate::error::Result;

const FLOAT: i32 = 1;
const INT64: i32 = 7;

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(|word| if word == "_" { "" } else { word }.into()).collect()
}

/// Inputs and outputs are separated by spaces, and `_` is an omitted optional one.
fn node(op_type: &str, inputs: &str, outputs: &str) -> NodeProto {
    let (input, output) = (words(inputs), words(outputs));
    NodeProto { op_type: op_type.into(), input, output, ..Default::default() }
}

fn entry(key: &str, value: &str) -> Entry {
    Entry { key: key.into(), value: value.into() }
}

impl NodeProto {
    fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    fn with(mut self, name: &str, set: impl FnOnce(&mut AttributeProto)) -> Self {
        let mut attribute = AttributeProto { name: name.into(), ..Default::default() };
        set(&mut attribute);
        self.attribute.push(attribute);
        self
    }

    fn int(self, name: &str, value: i64) -> Self {
        self.with(name, |attribute| attribute.i = value)
    }

    fn ints(self, name: &str, values: &[i64]) -> Self {
        self.with(name, |attribute| attribute.ints = values.into())
    }

    fn text(self, name: &str, value: &'static str) -> Self {
        self.with(name, |attribute| attribute.s = value.into())
    }
}

/// A graph whose output is `y`.
fn graph(nodes: impl Into<Vec<NodeProto>>) -> GraphProto {
    let output = vec![ValueInfoProto { name: "y".into(), ..Default::default() }];
    GraphProto { node: nodes.into(), output, ..Default::default() }
}

impl GraphProto {
    /// Declares an input whose `sizes` are numbers or names.
    fn fed(mut self, name: &str, elem_type: i32, sizes: &str) -> Self {
        let dimension = |size: String| match size.parse() {
            Ok(size) => DimensionProto { dim_value: Some(size), ..Default::default() },
            Err(_) => DimensionProto { dim_value: None, dim_param: size },
        };
        let shape = Some(ShapeProto { dim: words(sizes).into_iter().map(dimension).collect() });
        let ty = Some(TypeProto { tensor_type: Some(TensorTypeProto { elem_type, shape }) });
        self.input.push(ValueInfoProto { name: name.into(), ty, ..Default::default() });
        self
    }

    fn stored(mut self, name: &str, dims: &[i64], tensor: TensorProto) -> Self {
        self.initializer.push(TensorProto { name: name.into(), dims: dims.into(), ..tensor });
        self
    }

    fn floats(self, name: &str, dims: &[i64], values: &[f32]) -> Self {
        let tensor =
            TensorProto { data_type: FLOAT, float_data: values.into(), ..Default::default() };
        self.stored(name, dims, tensor)
    }

    fn integers(self, name: &str, dims: &[i64], values: &[i64]) -> Self {
        let tensor =
            TensorProto { data_type: INT64, int64_data: values.into(), ..Default::default() };
        self.stored(name, dims, tensor)
    }

    fn at_opset(self, version: i64) -> ModelProto {
        let opset_import = vec![OpsetProto { domain: String::new(), version }];
        ModelProto { graph: Some(self), opset_import, functions: Vec::new() }
    }
}

impl From<GraphProto> for ModelProto {
    fn from(graph: GraphProto) -> Self {
        graph.at_opset(20)
    }
}

fn import(model: impl Into<ModelProto>, dimensions: &Dimensions) -> Result<Imported> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    fs::write(&path, model.into().encode_to_vec()).unwrap();
    import_onnx(&path, dimensions)
}

/// The shape and elements of the output, given the elements of the only input.
fn run(model: impl Into<ModelProto>, x: &[f32]) -> (Vec<usize>, Vec<f32>) {
    let graph = import(model, &Dimensions::default()).unwrap().graph;
    let x = Tensor::from_slice(&graph[graph.inputs[0]].ty.fixed_shape(), x).unwrap();
    let y = graph.evaluate(&[x]).unwrap().remove(0);
    (y.shape().into(), y.to_vec().unwrap())
}

#[track_caller]
fn assert_fails(result: Result<Imported>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "`{message}` lacks `{expected}`");
}

#[track_caller]
fn assert_refused(model: impl Into<ModelProto>, expected: &str) {
    assert_fails(import(model, &Dimensions::default()), expected);
}
