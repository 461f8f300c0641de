//! The JSON that `python/kernym/backend/serialise.py` writes.

use indexmap::IndexMap;
use kernym_format::DType;
use serde::Deserialize;

use super::formula::Formula;

#[derive(Debug, Deserialize)]
pub(super) struct Program {
    /// The least and the greatest value of each open dimension.
    pub dims: IndexMap<String, [i64; 2]>,
    /// A few operators round, or treat a divisor of zero, differently on a GPU.
    pub on_gpu: bool,
    /// The type that a Python float gives to an operation on integers.
    pub default_float: DType,
    pub inputs: Vec<Input>,
    /// In the order of [`AtenGraph::weights`](super::AtenGraph).
    pub weights: Vec<Tensor>,
    pub sources: Vec<Source>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Output>,
}

/// Defines a value. It has no strides: a view is an operator like any other.
#[derive(Debug, Deserialize)]
pub(super) struct Tensor {
    pub value: usize,
    pub dtype: DType,
    pub shape: Vec<Formula>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Input {
    pub name: String,
    pub tensor: Tensor,
}

/// One call in the user's code, which may have become several nodes.
#[derive(Debug, Deserialize)]
pub(super) struct Source {
    pub name: String,
    pub op: String,
    pub layer: String,
    pub call: u32,
    pub location: Option<String>,
    pub function: Option<String>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Node {
    /// Such as `add.Tensor` or `relu`.
    pub op: String,
    /// All of them, in the order of the operator's schema.
    pub arguments: IndexMap<String, Argument>,
    pub results: Vec<Tensor>,
    pub source: usize,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub(super) enum Argument {
    None,
    Flag(bool),
    Text(String),
    List(Vec<Argument>),
    Tensor { value: usize },
    Number(Formula),
}

#[derive(Debug, Deserialize)]
pub(super) struct Output {
    pub name: String,
    pub value: usize,
    /// The input whose new contents it is.
    pub updates: Option<String>,
}

impl Argument {
    /// Calls `visit` on each value that it holds.
    pub fn for_each_value(&self, visit: &mut impl FnMut(usize)) {
        match self {
            Self::Tensor { value } => visit(*value),
            Self::List(items) => items.iter().for_each(|item| item.for_each_value(visit)),
            _ => {}
        }
    }
}
