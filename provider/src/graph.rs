//! Copies one of ONNX Runtime's graphs into ONNX's own structures.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use bytes::Bytes;
use kernym::client::onnx::{
    self, AttributeKind, AttributeProto, NodeProto, OpsetProto, TensorProto, TensorTypeProto,
};
use ort_sys::{OrtGraph, OrtNode, OrtOpAttr, OrtOpAttrType, OrtValueInfo};

use crate::api::{Result, api, failure, get, list, ort, result_of, text};
use crate::tensor::{copy_tensor, declared_type};

/// The main graph, a branch or the body of a loop.
#[derive(Default)]
pub struct Graph {
    /// In topological order.
    pub nodes: Vec<Node>,
    /// The position of the node that computes each value.
    pub producers: HashMap<String, usize>,
    /// The type of each value that is known to be a tensor.
    pub types: HashMap<String, TensorTypeProto>,
    pub constants: HashMap<String, TensorProto>,
    pub outputs: Vec<String>,
    pub opsets: Vec<OpsetProto>,
    /// The model's file, unless it was loaded from memory.
    pub path: Option<PathBuf>,
    pub is_main: bool,
}

pub struct Node {
    pub handle: *const OrtNode,
    pub proto: NodeProto,
    /// The values that its subgraphs take from this graph.
    captures: Vec<String>,
    /// Whether a provider already has it.
    pub is_assigned: bool,
    /// Why its attributes or its constants could not be copied.
    pub problem: Option<String>,
}

// SAFETY: the handle is only a name here, and is used on the thread that was offered the graph.
unsafe impl Send for Node {}

impl Node {
    pub fn reads(&self) -> impl Iterator<Item = &String> {
        self.proto.input.iter().chain(&self.captures).filter(|name| !name.is_empty())
    }

    pub fn writes(&self) -> impl Iterator<Item = &String> {
        self.proto.output.iter().filter(|name| !name.is_empty())
    }
}

impl Graph {
    /// # Safety
    ///
    /// `graph` must be valid. The handles of the nodes are valid for as long as it is.
    pub unsafe fn read(graph: *const OrtGraph) -> Result<Self> {
        // SAFETY: the caller's promise, which covers all that the graph holds.
        unsafe {
            let path = CStr::from_ptr(get!(Graph_GetModelPath(graph))?);
            let mut copy = Self {
                outputs: names(&list!(Graph_GetNumOutputs, Graph_GetOutputs, graph)?)?,
                opsets: opsets(graph)?,
                path: (!path.is_empty()).then(|| OsStr::from_bytes(path.to_bytes()).into()),
                is_main: get!(Graph_GetParentNode(graph))?.is_null(),
                ..Self::default()
            };
            let handles = list!(Graph_GetNumNodes, Graph_GetNodes, graph)?.into_iter();
            let numbered = handles.map(|handle| Ok((get!(Node_GetId(handle))?, handle)));
            let by_id: BTreeMap<usize, _> = numbered.collect::<Result<_>>()?;
            let nodes = by_id.into_values().map(|handle| copy.read_node(handle));
            let nodes = nodes.collect::<Result<_>>()?;
            copy.add_in_order(nodes).map(|()| copy)
        }
    }

    /// `nodes` are in the file's order, followed by those that ONNX Runtime has added. Its own
    /// topological order is another, and the order decides which of two layers gets a residual sum.
    fn add_in_order(&mut self, nodes: Vec<Node>) -> Result<()> {
        let edges = Vec::from_iter(nodes.iter().map(|node| NodeProto {
            input: node.reads().cloned().collect(),
            output: node.proto.output.clone(),
            ..NodeProto::default()
        }));
        let mut nodes = Vec::from_iter(nodes.into_iter().map(Some));
        let order = onnx::topological_order(&edges).map_err(kernym::Error::from)?;
        for node in order.into_iter().filter_map(|position| nodes[position].take()) {
            self.producers.extend(node.writes().map(|name| (name.clone(), self.nodes.len())));
            self.nodes.push(node);
        }
        Ok(())
    }

    /// The positions of the nodes whose results the node at `position` reads.
    pub fn sources(&self, position: usize) -> impl Iterator<Item = usize> {
        self.nodes[position].reads().filter_map(|name| self.producers.get(name).copied())
    }

    unsafe fn read_node(&mut self, handle: *const OrtNode) -> Result<Node> {
        // SAFETY: the node is valid, and so are its values and its attributes.
        unsafe {
            let inputs = list!(Node_GetNumInputs, Node_GetInputs, handle)?;
            let outputs = list!(Node_GetNumOutputs, Node_GetOutputs, handle)?;
            let captures = list!(Node_GetNumImplicitInputs, Node_GetImplicitInputs, handle)?;
            let mut proto = NodeProto {
                name: text(get!(Node_GetName(handle))?),
                op_type: text(get!(Node_GetOperatorType(handle))?),
                domain: text(get!(Node_GetDomain(handle))?),
                input: names(&inputs)?,
                output: names(&outputs)?,
                ..NodeProto::default()
            };
            let is_assigned = !text(get!(Node_GetEpName(handle))?).is_empty();
            let mut copy_details = || {
                let values = inputs.iter().chain(&outputs);
                for (&value, name) in values.zip(proto.input.iter().chain(&proto.output)) {
                    self.add_value(value, name)?;
                }
                let attributes = list!(Node_GetNumAttributes, Node_GetAttributes, handle)?;
                attributes.into_iter().map(|it| attribute(it)).collect::<Result<Vec<_>>>()
            };
            let mut problem = None;
            match copy_details() {
                Ok(attributes) => proto.attribute = attributes,
                Err(failure) => problem = Some(failure.message),
            }
            Ok(Node { handle, proto, captures: names(&captures)?, is_assigned, problem })
        }
    }

    unsafe fn add_value(&mut self, value: *const OrtValueInfo, name: &str) -> Result<()> {
        if value.is_null() || self.types.contains_key(name) || self.constants.contains_key(name) {
            return Ok(());
        }
        // SAFETY: the value is valid, and it owns its type and its tensor.
        unsafe {
            if get!(ValueInfo_IsConstantInitializer(value))? {
                let tensor = copy_tensor(get!(ValueInfo_GetInitializerValue(value))?)?;
                self.constants.insert(name.into(), TensorProto { name: name.into(), ..tensor });
            } else if let Ok(ty) = get!(GetValueInfoTypeInfo(value))
                && !ty.is_null()
                && let Ok(tensor) = get!(CastTypeInfoToTensorInfo(ty))
                && !tensor.is_null()
            {
                self.types.insert(name.into(), declared_type(tensor)?);
            }
        }
        Ok(())
    }
}

/// The name of each value, which is empty for an optional one that is left out.
///
/// # Safety
///
/// Each must be null or valid.
pub unsafe fn names(values: &[*const OrtValueInfo]) -> Result<Vec<String>> {
    let name = |&value: &*const OrtValueInfo| match value.is_null() {
        true => Ok(String::new()),
        // SAFETY: the caller's promise.
        false => unsafe { Ok(text(get!(GetValueInfoName(value))?)) },
    };
    values.iter().map(name).collect()
}

unsafe fn opsets(graph: *const OrtGraph) -> Result<Vec<OpsetProto>> {
    // SAFETY: the graph is valid, and both lists have room for every set.
    unsafe {
        let count = get!(Graph_GetNumOperatorSets(graph))?;
        let (mut domains, mut versions) = (vec![ptr::null(); count], vec![0; count]);
        ort!(Graph_GetOperatorSets(graph, domains.as_mut_ptr(), versions.as_mut_ptr(), count))?;
        let opset = |(domain, version)| OpsetProto { domain: text(domain), version };
        let mut opsets = Vec::from_iter(domains.into_iter().zip(versions).map(opset));
        // They come from a hash table, and the cache's key covers their order.
        opsets.sort_by(|a, b| a.domain.cmp(&b.domain));
        Ok(opsets)
    }
}

unsafe fn attribute(handle: *const OrtOpAttr) -> Result<AttributeProto> {
    use OrtOpAttrType::*;
    let is = |code: i32, kind: OrtOpAttrType| code == kind as i32;
    // SAFETY: the attribute is valid, its type is an `i32`, and its tensor is ours to release.
    unsafe {
        let name = text(get!(OpAttr_GetName(handle))?);
        let mut copy = AttributeProto { name, ..AttributeProto::default() };
        let ints = |kind| items(handle, kind, i64::from_ne_bytes);
        let floats = |kind| items(handle, kind, f32::from_ne_bytes);
        let kind = match result_of(|out: *mut i32| (api().OpAttr_GetType)(handle, out.cast()))? {
            code if is(code, ORT_OP_ATTR_INT) => {
                copy.i = ints(ORT_OP_ATTR_INT)?.first().copied().unwrap_or_default();
                AttributeKind::Int
            }
            code if is(code, ORT_OP_ATTR_INTS) => {
                copy.ints = ints(ORT_OP_ATTR_INTS)?;
                AttributeKind::Ints
            }
            code if is(code, ORT_OP_ATTR_FLOAT) => {
                copy.f = floats(ORT_OP_ATTR_FLOAT)?.first().copied().unwrap_or_default();
                AttributeKind::Float
            }
            code if is(code, ORT_OP_ATTR_FLOATS) => {
                copy.floats = floats(ORT_OP_ATTR_FLOATS)?;
                AttributeKind::Floats
            }
            code if is(code, ORT_OP_ATTR_STRING) => {
                copy.s = items(handle, ORT_OP_ATTR_STRING, |[byte]| byte)?.into();
                AttributeKind::String
            }
            code if is(code, ORT_OP_ATTR_STRINGS) => {
                let bytes = items(handle, ORT_OP_ATTR_STRINGS, |[byte]| byte)?;
                copy.strings = bytes.split(|&byte| byte == 0).map(Bytes::copy_from_slice).collect();
                // Each string ends with a zero, so the last piece is none of them.
                copy.strings.pop();
                AttributeKind::Strings
            }
            code if is(code, ORT_OP_ATTR_TENSOR) => {
                let value = get!(OpAttr_GetTensorAttributeAsOrtValue(handle))?;
                let tensor = copy_tensor(value);
                (api().ReleaseValue)(value);
                copy.t = Some(Box::new(tensor?));
                AttributeKind::Tensor
            }
            code if is(code, ORT_OP_ATTR_GRAPH) => {
                return Err(failure("it holds a subgraph, which is compiled by itself"));
            }
            _ => return Err(failure(format!("the attribute `{}` cannot be read", copy.name))),
        };
        Ok(AttributeProto { kind: kind as i32, ..copy })
    }
}

/// The contents of an attribute, as items of `N` bytes.
unsafe fn items<const N: usize, T>(
    handle: *const OrtOpAttr,
    kind: OrtOpAttrType,
    item: fn([u8; N]) -> T,
) -> Result<Vec<T>> {
    let mut length = 0;
    // SAFETY: the attribute is valid, and the words are aligned for any item and have room for all.
    let words = unsafe {
        // With no room this fails, but it gives the length.
        let _ = ort!(ReadOpAttr(handle, kind, ptr::null_mut(), 0, &mut length));
        let mut words = vec![0_u64; length / 8 + 1];
        ort!(ReadOpAttr(handle, kind, words.as_mut_ptr().cast(), length, &mut length))?;
        words
    };
    let bytes = Vec::from_iter(words.into_iter().flat_map(u64::to_ne_bytes).take(length));
    Ok(bytes.as_chunks().0.iter().copied().map(item).collect())
}
