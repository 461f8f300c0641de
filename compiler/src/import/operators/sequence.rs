//! Sequence operators.

use kernym_format::DType;

use super::gather;
use super::layout::split_along;
use crate::constant::Constant;
use crate::dsl::TensorType;
use crate::error::{Result, refuse};
use crate::graph::{Build, Graph, Origins, Removal, ValueId};
use crate::import::attributes::required;
use crate::import::node::{MAX_LIST, Node, Value, axis, extent};
use crate::ops::Op;
use crate::size::Size;

fn check_length(length: usize) -> Result<()> {
    if length > MAX_LIST {
        refuse!("a sequence can hold at most {MAX_LIST} tensors");
    }
    Ok(())
}

/// The result of a node that only rearranges a sequence.
fn rearranged(node: &mut Node, tensors: Vec<ValueId>) -> Result<Vec<ValueId>> {
    check_length(tensors.len())?;
    node.builder.graph.remove(&node.origins.sources, Removal::Folded);
    Ok(tensors)
}

/// Reads a position in a sequence of `length` from the input at `input`. It must be less than
/// `positions`, and is the last of those by default.
fn position(node: &mut Node, input: usize, length: usize, positions: usize) -> Result<usize> {
    let given = node.known_scalar(input)?.map_or(positions as i64 - 1, |position| position.int());
    match usize::try_from(if given < 0 { given + length as i64 } else { given }) {
        Ok(position) if position < positions => Ok(position),
        _ => refuse!("there is no position {given} in a sequence of {length}"),
    }
}

pub(super) fn empty(node: &mut Node) -> Result<Vec<ValueId>> {
    node.attributes.ignore(&["dtype"]);
    rearranged(node, Vec::new())
}

pub(super) fn construct(node: &mut Node) -> Result<Vec<ValueId>> {
    rearranged(node, node.operands()?)
}

/// The tensors of a sequence that no loop has made.
fn listed(sequence: &Value) -> Result<&[ValueId]> {
    match sequence {
        Value::Sequence(tensors) => Ok(tensors),
        Value::Appended(..) => {
            refuse!("a loop can only append to a sequence that it carries, once in a round")
        }
        _ => refuse!("a sequence that a loop has made can only be read or appended to"),
    }
}

/// The tensors along a new first axis. They must have one shape.
fn stacked(graph: &mut Graph, tensors: &[ValueId], origins: &Origins) -> Result<ValueId> {
    let row = |&tensor: &ValueId| {
        let shape = [&[Size::ONE], &graph[tensor].ty.shape[..]].concat();
        graph.add(Op::Reshape(shape), &[tensor], origins.clone())
    };
    match tensors.iter().map(row).collect::<Result<Vec<_>>>()?[..] {
        [only] => Ok(only),
        ref rows => graph.add(Op::Concat(0), rows, origins.clone()),
    }
}

/// `sequence`, and then the tensors of `stack`.
pub(in crate::import) fn extended(
    graph: &mut Graph,
    sequence: &Value,
    stack: ValueId,
    origins: &Origins,
) -> Result<Value> {
    let first = match sequence {
        Value::Stack(first) => *first,
        _ if listed(sequence)?.is_empty() => return Ok(Value::Stack(stack)),
        _ => stacked(graph, listed(sequence)?, origins)?,
    };
    graph.add(Op::Concat(0), &[first, stack], origins.clone()).map(Value::Stack)
}

pub(super) fn length(node: &mut Node, sequence: &Value) -> Result<Value> {
    let length = match sequence {
        Value::Stack(stack) => node.shape(*stack)[0],
        _ => listed(sequence)?.len().into(),
    };
    let length = Constant::from_sizes(&TensorType::scalar(DType::I64), vec![length]);
    Ok(Value::Tensor(node.folded(length)))
}

pub(super) fn at(node: &mut Node, sequence: &Value) -> Result<Value> {
    let (index, graph) = (node.input(1)?, &mut node.builder.graph);
    let stack = match sequence {
        Value::Stack(stack) => *stack,
        _ => {
            let tensors = listed(sequence)?;
            let is_known = graph.constant(index).is_some_and(|it| !it.is_open());
            let are_alike = tensors.windows(2).all(|two| graph[two[0]].ty == graph[two[1]].ty);
            if is_known || !are_alike || tensors.is_empty() {
                let position = position(node, 1, tensors.len(), tensors.len())?;
                return Ok(Value::Tensor(node.unchanged(tensors[position])));
            }
            stacked(graph, tensors, &node.origins)?
        }
    };
    let index = node.reshape(index, &[])?;
    gather::rows(node, stack, index).map(Value::Tensor)
}

pub(super) fn insert(node: &mut Node, sequence: &Value) -> Result<Value> {
    let (tensor, appends) = (node.input(1)?, node.optional(2).is_none());
    match *sequence {
        Value::Appended(position, None) if appends => {
            Ok(Value::Appended(position, Some(node.unchanged(tensor))))
        }
        Value::Stack(_) if appends => {
            let last = stacked(&mut node.builder.graph, &[tensor], &node.origins)?;
            extended(&mut node.builder.graph, sequence, last, &node.origins)
        }
        _ => {
            let mut tensors = listed(sequence)?.to_vec();
            tensors.insert(position(node, 2, tensors.len(), tensors.len() + 1)?, tensor);
            Ok(Value::Sequence(rearranged(node, tensors)?.into()))
        }
    }
}

pub(super) fn erase(node: &mut Node, sequence: &Value) -> Result<Value> {
    let mut tensors = listed(sequence)?.to_vec();
    tensors.remove(position(node, 1, tensors.len(), tensors.len())?);
    Ok(Value::Sequence(rearranged(node, tensors)?.into()))
}

pub(super) fn concat(node: &mut Node, sequence: &Value) -> Result<Value> {
    let Value::Stack(stack) = *sequence else { return concat_tensors(node, listed(sequence)?) };
    let (stacks, rank) = (node.attributes.flag("new_axis", false)?, node.rank(stack));
    let along = axis(required(node.attributes.int("axis")?, "axis")?, rank - usize::from(!stacks))?;
    let mut order = Vec::from_iter(1..rank);
    order.insert(along, 0);
    let moved = node.add(Op::Transpose(order), &[stack])?;
    let mut shape = node.shape(moved);
    if !stacks {
        let count = shape.remove(along);
        shape[along] = count * shape[along];
    }
    node.reshape(moved, &shape).map(Value::Tensor)
}

fn concat_tensors(node: &mut Node, tensors: &[ValueId]) -> Result<Value> {
    let Some(&first) = tensors.first() else { refuse!("the sequence is empty") };
    let stacks = node.attributes.flag("new_axis", false)?;
    let rank = node.rank(first) + usize::from(stacks);
    let along = axis(required(node.attributes.int("axis")?, "axis")?, rank)?;
    let mut parts = tensors.to_vec();
    for part in parts.iter_mut().filter(|_| stacks) {
        let mut shape = node.shape(*part);
        shape.insert(along.min(shape.len()), Size::ONE);
        *part = node.reshape(*part, &shape)?;
    }
    node.add(Op::Concat(along), &parts).map(Value::Tensor)
}

pub(super) fn split(node: &mut Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let (along, mut shape) = (node.axis_of(x, 0)?, node.shape(x));
    let (total, given) = (shape.remove(along), node.optional(1));
    let keeps_axis = node.attributes.flag("keepdims", true)? || given.is_some();
    let lengths = if given.is_some_and(|lengths| node.rank(lengths) > 0) {
        node.lengths("split", 1, "a length")?
    } else {
        let each = extent(node.known_size(1)?.unwrap_or(Size::ONE), 1, "`split`")?;
        let count = total.exact_div(each).unwrap_or_else(|| total.div_ceil(each)).fixed_count()?;
        check_length(count)?;
        (0..count).map(|part| each.min(total - each * part)).collect()
    };
    let parts = split_along(node, x, along, lengths)?;
    if keeps_axis {
        return Ok(parts);
    }
    parts.into_iter().map(|part| node.reshape(part, &shape)).collect()
}
