//! The graph: operators on whole tensors, in topological order, each with its origins.

mod build;
mod control;
mod evaluate;
mod origin;
mod text;

use std::collections::BTreeMap;
use std::ops::Index;

use indexmap::IndexMap;
use kernym_format::manifest::CachePorts;
use kernym_naming::Source;

use crate::constant::{Constant, check_positions};
pub(crate) use build::{Build, MAX_TRANSFORM_LENGTH, Steer, einsum, fourier, fourier_basis};
pub(crate) use control::{
    Assignment, Branch, Collect, Control, Found, Host, Loop, Machine, Region, Round, Step,
};
pub(crate) use origin::{Layer, Origins, Removal, SourceId};

use crate::dsl::{Line, TensorType};
use crate::error::{Error, Result, refuse};
use crate::ops::{Class, Op};

/// A node, and the tensor that it gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ValueId(pub usize);

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<ValueId>,
    pub ty: TensorType,
    pub origins: Origins,
}

impl Node {
    /// How a remark refers to this node.
    pub fn describe(&self, sources: &[Source]) -> String {
        self.origins.describe(&self.op.word(), sources)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    nodes: Vec<Node>,
    pub inputs: IndexMap<String, ValueId>,
    pub outputs: IndexMap<String, ValueId>,
    /// For an output that is the new contents of an input, that input. The caller lets kernels
    /// overwrite it.
    pub updates: IndexMap<String, String>,
    /// The ports that are a decoder's cache, if it is kept in place.
    pub cache: Option<CachePorts>,
    pub control: Control,
    /// The values that its steps take, and those that they give.
    pub operands: Vec<ValueId>,
    pub variables: Vec<ValueId>,
    /// For a source in a branch that a run takes or skips, "then" or "else".
    pub sides: BTreeMap<SourceId, &'static str>,
    /// For a source that was written in a helper function, that function's name.
    pub functions: BTreeMap<SourceId, String>,
    /// The nodes of the model as its author wrote them.
    pub sources: Vec<Source>,
    /// Why a source node needs no kernel. An entry is ignored if some kernel has that source.
    pub removals: BTreeMap<SourceId, Removal>,
    /// The line of each source, if the graph is a `.kn` program's.
    pub lines: BTreeMap<SourceId, Line>,
    /// For a node that a rewrite nearly applied to, a sentence with the condition that failed.
    pub remarks: BTreeMap<ValueId, String>,
}

impl Graph {
    pub fn add_source(&mut self, source: Source) -> SourceId {
        self.sources.push(source);
        SourceId(self.sources.len() - 1)
    }

    /// Adds a source that was written in a Python `function`. A module's own method and a function
    /// with no name say no more than the layer does.
    pub fn add_source_in(&mut self, source: Source, function: Option<&str>) -> SourceId {
        let is_helper = |name: &&str| {
            !(name.is_empty()
                || name.contains("forward")
                || name.starts_with('<')
                || name.ends_with("__"))
        };
        let id = self.add_source(source);
        self.functions
            .extend(function.filter(is_helper).map(|it| (id, it.trim_matches('_').into())));
        id
    }

    pub fn add_input(&mut self, name: &str, ty: TensorType) -> Result<ValueId> {
        ty.check().map_err(|error| error.within(format!("input `{name}`")))?;
        if self.inputs.contains_key(name) {
            refuse!("there are two inputs named `{name}`");
        }
        let value = self.push(Op::Input(self.inputs.len()), &[], ty, Origins::default());
        self.inputs.insert(name.into(), value);
        Ok(value)
    }

    /// Gives the new variable's position, and its value.
    pub fn add_variable(&mut self, ty: TensorType) -> (usize, ValueId) {
        let position = self.variables.len();
        let value = self.push(Op::Variable(position), &[], ty, Origins::default());
        self.variables.push(value);
        (position, value)
    }

    pub fn add_constant(&mut self, constant: impl Into<Constant>) -> ValueId {
        let constant = constant.into();
        let ty = constant.ty().clone();
        self.push(Op::Constant(constant), &[], ty, Origins::default())
    }

    /// Adds a node that applies `op`, or refuses operands that do not suit it.
    ///
    /// An operator on constants gives a constant, whatever its size, so that what is left to
    /// compute depends on the model's structure alone.
    pub fn add(&mut self, op: Op, inputs: &[ValueId], origins: Origins) -> Result<ValueId> {
        if let Op::Result(position) = op {
            let Op::Call(task) = &self[inputs[0]].op else {
                return Err(Error::bug("graph", "only a call has further results"));
            };
            let ty = task.output_type(position).clone();
            return Ok(self.push(op, inputs, ty, origins));
        }
        let task = op.define(&self.types(inputs))?;
        let constants: Vec<_> = inputs.iter().map(|&input| self.constant(input)).collect();
        // A user's task may check an index only where a condition holds.
        if !matches!(op, Op::Call(_)) {
            check_positions(&task, &constants)?;
        }
        match constants.into_iter().map(Option::<&Constant>::cloned).collect::<Option<Vec<_>>>() {
            Some(operands) if !matches!(op, Op::Call(_)) && !op.varies() => {
                self.remove(&origins.sources, Removal::Folded);
                Ok(self.add_constant(Constant::computed(task, operands)?))
            }
            _ => Ok(self.push(op, inputs, task.output_type(0).clone(), origins)),
        }
    }

    /// Adds a node that copies the constant `value`, so that a task writes it.
    pub fn add_copy(&mut self, value: ValueId, layer: Layer) -> Result<ValueId> {
        let ty = self[value].ty.clone();
        let op = Op::defined("constant", Class::Indexing, &[&ty], |task, x| {
            Ok(task.map_as("constant", ty.dtype, &ty.shape, |i| x[0].at(i)))
        })?;
        Ok(self.push(op, &[value], ty, Origins { layer, sources: Vec::new() }))
    }

    /// Records why `sources` need no kernel, unless an earlier pass has said so.
    pub fn remove(&mut self, sources: &[SourceId], reason: Removal) {
        for &source in sources {
            self.removals.entry(source).or_insert(reason);
        }
    }

    pub fn constant(&self, value: ValueId) -> Option<&Constant> {
        if let Op::Constant(constant) = &self[value].op { Some(constant) } else { None }
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = ValueId> + ExactSizeIterator + use<> {
        (0..self.nodes.len()).map(ValueId)
    }

    pub fn types(&self, values: &[ValueId]) -> Vec<&TensorType> {
        values.iter().map(|&value| &self[value].ty).collect()
    }

    /// The positions of the sources of `origins` in the model's own list of nodes.
    pub fn source_indices(&self, origins: &Origins) -> Vec<usize> {
        origins.sources.iter().map(|source| self.sources[source.0].index).collect()
    }

    /// For each value, whether it is one of `roots` or is needed to compute one.
    pub fn needed_by(&self, roots: impl Iterator<Item = ValueId>) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        roots.for_each(|root| needed[root.0] = true);
        for value in self.values().rev() {
            if needed[value.0] {
                self[value].inputs.iter().for_each(|input| needed[input.0] = true);
            }
        }
        needed
    }

    /// A graph with the same sources, steps, inputs and variables, and no other nodes.
    pub fn with_inputs_only(&self) -> Result<Self> {
        let mut graph = Self {
            sources: self.sources.clone(),
            removals: self.removals.clone(),
            lines: self.lines.clone(),
            updates: self.updates.clone(),
            cache: self.cache.clone(),
            control: self.control.clone(),
            sides: self.sides.clone(),
            functions: self.functions.clone(),
            ..Self::default()
        };
        for (name, &input) in &self.inputs {
            graph.add_input(name, self[input].ty.clone())?;
        }
        for &variable in &self.variables {
            graph.add_variable(self[variable].ty.clone());
        }
        Ok(graph)
    }

    /// For each open dimension, the first input and axis that has it as its length.
    pub fn dim_axes(&self) -> Vec<(usize, usize)> {
        let mut axes = BTreeMap::new();
        for (position, &input) in self.inputs.values().enumerate() {
            for (axis, size) in self[input].ty.shape.iter().enumerate() {
                if let Some(dim) = size.as_dim() {
                    axes.entry(dim).or_insert((position, axis));
                }
            }
        }
        axes.into_values().collect()
    }

    fn push(&mut self, op: Op, inputs: &[ValueId], ty: TensorType, origins: Origins) -> ValueId {
        self.nodes.push(Node { op, inputs: inputs.to_vec(), ty, origins });
        ValueId(self.nodes.len() - 1)
    }
}

impl Index<ValueId> for Graph {
    type Output = Node;

    fn index(&self, value: ValueId) -> &Node {
        &self.nodes[value.0]
    }
}
