//! What an operator's importer works with: one ONNX node, and the graph that it adds to.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use indexmap::IndexMap;
use kernym_format::Tensor;

use super::CacheSettings;
use super::attributes::{Attributes, required};
use super::sequence_uses::SequenceUses;
use super::tensors::TensorReader;
use crate::constant::Constant;
use crate::dsl::Scalar;
use crate::error::{Result, refuse};
use crate::graph::{Build, Graph, Host, Origins, Steer, ValueId};
use crate::size::Size;

/// The most numbers in a list of sizes, axes or the like.
pub(super) const MAX_LIST: usize = 1 << 16;

/// What a name in the file stands for.
#[derive(Clone, PartialEq)]
pub(super) enum Value {
    Tensor(ValueId),
    /// Its length is known at compile time, so the graph holds only its tensors.
    Sequence(Rc<[ValueId]>),
    /// A sequence that a loop makes or reads. Its tensors lie along this one's first axis.
    Stack(ValueId),
    /// A sequence that a loop makes, already concatenated along this axis. Its tensors may differ there.
    Joined(usize, ValueId),
    /// In a loop's body, a sequence that it carries, and what the round has appended. The numbers
    /// are the loop's site and the sequence's position.
    Appended([usize; 2], Option<ValueId>),
}

/// What a DequantizeLinear was given.
#[derive(Clone, Copy)]
pub(super) struct Dequantised {
    pub levels: ValueId,
    pub scale: ValueId,
    pub zero: Option<ValueId>,
    /// The axis that has a scale for each position, unless there is just one.
    pub axis: Option<usize>,
}

/// Which inputs have their values compiled in if they decide a size, and the user gave them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CompiledIn {
    Nothing,
    /// Small ones that reach the size through no product. They are fixed as the arrays' shapes are.
    Settings,
    Everything,
}

/// The graph under construction.
pub(super) struct Builder<'m> {
    pub graph: Graph,
    pub tensors: &'m mut TensorReader,
    /// The given values that were compiled in, because a shape depends on them.
    pub bound: IndexMap<String, Tensor>,
    /// By the result of each such node that has no blocks.
    pub dequantised: HashMap<ValueId, Dequantised>,
    pub compiled_in: CompiledIn,
    pub cache: Option<&'m CacheSettings>,
    /// The pasts that were imported in a form that is right only if the cache holds them.
    pub assumed_cached: Vec<ValueId>,
    pub sequence_uses: &'m SequenceUses<'m>,
    pub host: Host<'m>,
}

pub(super) struct Node<'a, 'm> {
    pub builder: &'a mut Builder<'m>,
    pub attributes: Attributes<'m>,
    /// `None` where an optional input is skipped.
    pub inputs: Vec<Option<ValueId>>,
    /// The names of its outputs; empty where one is skipped.
    pub outputs: &'m [String],
    pub opset: i64,
    pub origins: Origins,
}

impl Value {
    pub fn tensors(&self) -> Vec<ValueId> {
        match self {
            Self::Tensor(tensor) | Self::Stack(tensor) | Self::Joined(_, tensor) => vec![*tensor],
            Self::Appended(_, tensor) => Vec::from_iter(*tensor),
            Self::Sequence(tensors) => tensors.to_vec(),
        }
    }

    /// Whether the two differ only in their tensors.
    pub fn has_form_of(&self, other: &Self) -> bool {
        self.map(|_| ValueId(0)) == other.map(|_| ValueId(0))
    }

    /// A value of the same form, with other tensors.
    pub fn map(&self, mut other: impl FnMut(ValueId) -> ValueId) -> Self {
        match self {
            Self::Tensor(tensor) => Self::Tensor(other(*tensor)),
            Self::Sequence(tensors) => Self::Sequence(tensors.iter().copied().map(other).collect()),
            Self::Stack(tensor) => Self::Stack(other(*tensor)),
            &Self::Joined(axis, tensor) => Self::Joined(axis, other(tensor)),
            &Self::Appended(position, tensor) => Self::Appended(position, tensor.map(other)),
        }
    }
}

/// Reading the node.
impl Node<'_, '_> {
    pub fn input(&self, position: usize) -> Result<ValueId> {
        self.optional(position).map_or_else(|| refuse!("input {position} is missing"), Ok)
    }

    pub fn optional(&self, position: usize) -> Option<ValueId> {
        self.inputs.get(position).copied().flatten()
    }

    /// Every input up to the last that is present, and at least one.
    pub fn operands(&self) -> Result<Vec<ValueId>> {
        let last = self.inputs.iter().rposition(Option::is_some).unwrap_or(0);
        (0..=last).map(|position| self.input(position)).collect()
    }

    /// Whether any output after the first is named.
    pub fn has_more_outputs(&self) -> bool {
        self.outputs.iter().skip(1).any(|name| !name.is_empty())
    }

    /// The attribute `axis`, as an axis of `value`.
    pub fn axis_of(&self, value: ValueId, default: i64) -> Result<usize> {
        axis(self.attributes.int_or("axis", default)?, self.rank(value))
    }

    /// An optional input that must be a short list, and be known at compile time.
    pub fn constant(&mut self, position: usize) -> Result<Option<Constant>> {
        self.short_list(position)?.map(|value| self.builder.known(value)).transpose()
    }

    fn short_list(&self, position: usize) -> Result<Option<ValueId>> {
        let Some(value) = self.optional(position) else { return Ok(None) };
        let ty = &self.builder.graph[value].ty;
        if ty.elements().known().is_some_and(|count| count > MAX_LIST) {
            refuse!("input {position} must be a short list, not {ty}");
        }
        Ok(Some(value))
    }

    /// An optional input that is a short list of integers. They may be open, or depend on data.
    pub fn sizes(&mut self, position: usize) -> Result<Option<Vec<Size>>> {
        self.short_list(position)?.map(|value| self.builder.sizes(value, &self.origins)).transpose()
    }

    /// The same for an input with one element.
    pub fn size(&mut self, position: usize) -> Result<Option<Size>> {
        self.sizes(position)?.map(|all| single(&all, position)).transpose()
    }

    /// The elements of such an input, for a use that cannot take open sizes.
    pub fn known(&mut self, position: usize) -> Result<Option<Vec<Scalar>>> {
        self.constant(position)?.map(|constant| constant.scalars()).transpose()
    }

    /// Like [`known`](Self::known), for an input with one element.
    pub fn known_scalar(&mut self, position: usize) -> Result<Option<Scalar>> {
        self.known(position)?.map(|all| single(&all, position)).transpose()
    }

    /// The same for an integer that may be open.
    pub fn known_size(&mut self, position: usize) -> Result<Option<Size>> {
        self.constant(position)?.map(|constant| single(&constant.sizes()?, position)).transpose()
    }

    /// Like [`list`](Self::list), for integers that may be open or depend on data.
    pub fn size_list(&mut self, name: &str, position: usize) -> Result<Option<Vec<Size>>> {
        match self.attributes.ints(name)? {
            Some(values) => Ok(Some(values.iter().map(|&value| value.into()).collect())),
            None => self.sizes(position),
        }
    }

    /// The same for a list that must be there, and that holds the lengths of axes.
    pub fn lengths(&mut self, name: &str, position: usize, what: &str) -> Result<Vec<Size>> {
        let list = required(self.size_list(name, position)?, name)?;
        list.into_iter().map(|value| extent(value, 0, what)).collect()
    }

    /// A list of integers that is the attribute `name` in older opsets, and the input at `position`
    /// in newer ones.
    pub fn list(&mut self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        match self.attributes.ints(name)? {
            Some(values) => Ok(Some(values.to_vec())),
            None => Ok(self.known(position)?.map(|all| all.into_iter().map(Scalar::int).collect())),
        }
    }
}

impl Build for Node<'_, '_> {
    fn graph(&self) -> &Graph {
        &self.builder.graph
    }

    fn parts(&mut self) -> (&mut Graph, &Origins) {
        (&mut self.builder.graph, &self.origins)
    }
}

impl<'m> Steer<'m> for Node<'_, 'm> {
    fn host(&mut self) -> (&mut Host<'m>, &mut Graph) {
        (&mut self.builder.host, &mut self.builder.graph)
    }
}

pub(super) fn single<T: Copy>(list: &[T], position: usize) -> Result<T> {
    if let [only] = list { Ok(*only) } else { refuse!("input {position} must be a single number") }
}

/// An axis among `rank`, counted from the end if it is negative.
pub(super) fn axis(axis: i64, rank: usize) -> Result<usize> {
    match usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }) {
        Ok(axis) if axis < rank => Ok(axis),
        _ => refuse!("there is no axis {axis} in a tensor of rank {rank}"),
    }
}

/// Distinct axes among `rank`, in the order given.
pub(super) fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes = list.iter().map(|&entry| axis(entry, rank)).collect::<Result<Vec<_>>>()?;
    if axes.iter().collect::<BTreeSet<_>>().len() != axes.len() {
        refuse!("the axes {list:?} repeat");
    }
    Ok(axes)
}

/// A size or count of at least `least`, small enough that the product of two cannot overflow.
pub(super) fn size(value: i64, least: i64, what: &str) -> Result<usize> {
    if !(least..=i32::MAX.into()).contains(&value) {
        refuse!("{what} must be between {least} and {}, not {value}", i32::MAX);
    }
    Ok(value as usize)
}

/// Like [`size`], for one that may be open. The runtime refuses an open one that is too large.
pub(super) fn extent(value: Size, least: impl Into<Size>, what: &str) -> Result<Size> {
    let least = least.into();
    if !value.at_least(least)? || value.is_at_least(1i64 << 31) {
        refuse!("{what} must be between {least} and {}, not {value}", i32::MAX);
    }
    Ok(value)
}

pub(super) fn sizes(values: &[i64], least: i64, what: &str) -> Result<Vec<usize>> {
    values.iter().map(|&value| size(value, least, what)).collect()
}
