//! Sequence operators.

use kernym_format::DType;

use super::gather;
use super::layout::split_along;
use crate::constant::Constant;
use crate::dsl::{Scalar, TensorType};
use crate::error::{Result, refuse};
use crate::graph::{Build, Graph, Origins, Removal, ValueId};
use crate::import::attributes::required;
use crate::import::node::{MAX_LIST, Node, Value, axis, extent, size};
use crate::ops::Op;
use crate::size::Size;

fn check_length(length: usize) -> Result<()> {
    if length > MAX_LIST {
        refuse!("a sequence can hold at most {MAX_LIST} tensors");
    }
    Ok(())
}

/// The result of a node that only rearranges a sequence.
fn rearranged(node: &mut Node, tensors: Vec<ValueId>) -> Result<Value> {
    check_length(tensors.len())?;
    node.builder.graph.remove(&node.origins.sources, Removal::Folded);
    Ok(Value::Sequence(tensors.into()))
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

pub(super) fn empty(node: &mut Node) -> Result<Value> {
    node.attributes.ignore(&["dtype"]);
    rearranged(node, Vec::new())
}

pub(super) fn construct(node: &mut Node) -> Result<Value> {
    rearranged(node, node.operands()?)
}

/// The tensors of a sequence that no loop makes or reads.
fn listed(sequence: &Value) -> Result<&[ValueId]> {
    match sequence {
        Value::Sequence(tensors) => Ok(tensors),
        Value::Appended(..) => {
            refuse!("a loop can only append to a sequence that it carries, once in a round")
        }
        Value::Joined(along, _) => {
            refuse!("this loop's sequence can only be appended to, or concatenated on axis {along}")
        }
        _ => refuse!("a sequence that a loop makes or reads can only be read or appended to"),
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

/// `sequence`, and then `part`, concatenated `along` an axis.
pub(in crate::import) fn joined(
    graph: &mut Graph,
    sequence: &Value,
    (along, part): (usize, ValueId),
    origins: &Origins,
) -> Result<Value> {
    let mut parts = match *sequence {
        Value::Joined(own, first) if own == along => vec![first],
        Value::Stack(stack) => vec![merged(graph, stack, along, origins)?],
        _ => listed(sequence)?.to_vec(),
    };
    if parts.is_empty() {
        return Ok(Value::Joined(along, part));
    }
    parts.push(part);
    Ok(Value::Joined(along, graph.add(Op::Concat(along), &parts, origins.clone())?))
}

/// Moves the axis of `tensor` that is at `from`, and keeps the others in order.
pub(in crate::import) fn moved(
    graph: &mut Graph,
    tensor: ValueId,
    [from, to]: [usize; 2],
    origins: &Origins,
) -> Result<ValueId> {
    if from == to {
        return Ok(tensor);
    }
    let mut order = Vec::from_iter((0..graph[tensor].ty.rank()).filter(|&it| it != from));
    order.insert(to, from);
    graph.add(Op::Transpose(order), &[tensor], origins.clone())
}

/// The tensors of `stack`, concatenated `along` one of their axes.
fn merged(graph: &mut Graph, stack: ValueId, along: usize, origins: &Origins) -> Result<ValueId> {
    let along = axis(along as i64, graph[stack].ty.rank() - 1)?;
    let moved = moved(graph, stack, [0, along], origins)?;
    let mut shape = graph[moved].ty.shape.clone();
    let count = shape.remove(along);
    shape[along] = count * shape[along];
    graph.add(Op::Reshape(shape), &[moved], origins.clone())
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
        Value::Joined(along, _) if appends => {
            joined(&mut node.builder.graph, sequence, (along, tensor), &node.origins)
        }
        _ => {
            let mut tensors = listed(sequence)?.to_vec();
            tensors.insert(position(node, 2, tensors.len(), tensors.len() + 1)?, tensor);
            rearranged(node, tensors)
        }
    }
}

pub(super) fn erase(node: &mut Node, sequence: &Value) -> Result<Value> {
    let mut tensors = listed(sequence)?.to_vec();
    tensors.remove(position(node, 1, tensors.len(), tensors.len())?);
    rearranged(node, tensors)
}

pub(super) fn concat(node: &mut Node, sequence: &Value) -> Result<Value> {
    let stacks = node.attributes.flag("new_axis", false)?;
    let given = required(node.attributes.int("axis")?, "axis")?;
    let result = match *sequence {
        Value::Joined(along, all) if !stacks && axis(given, node.rank(all))? == along => {
            node.unchanged(all)
        }
        Value::Stack(stack) if stacks => match axis(given, node.rank(stack))? {
            0 => node.unchanged(stack),
            along => moved(&mut node.builder.graph, stack, [0, along], &node.origins)?,
        },
        Value::Stack(stack) => {
            let along = axis(given, node.rank(stack) - 1)?;
            merged(&mut node.builder.graph, stack, along, &node.origins)?
        }
        _ => concat_tensors(node, listed(sequence)?, given, stacks)?,
    };
    Ok(Value::Tensor(result))
}

fn concat_tensors(
    node: &mut Node,
    tensors: &[ValueId],
    given: i64,
    stacks: bool,
) -> Result<ValueId> {
    let Some(&first) = tensors.first() else { refuse!("the sequence is empty") };
    let along = axis(given, node.rank(first) + usize::from(stacks))?;
    let mut parts = tensors.to_vec();
    for part in parts.iter_mut().filter(|_| stacks) {
        let mut shape = node.shape(*part);
        shape.insert(along.min(shape.len()), Size::ONE);
        *part = node.reshape(*part, &shape)?;
    }
    node.add(Op::Concat(along), &parts)
}

pub(super) fn split(node: &mut Node) -> Result<Value> {
    let x = node.input(0)?;
    let (along, mut shape) = (node.axis_of(x, 0)?, node.shape(x));
    let (total, given) = (shape.remove(along), node.optional(1));
    let keeps_axis = node.attributes.flag("keepdims", true)? || given.is_some();
    // A loop picks a part in each round, so their number may stay open.
    let is_looped = node.outputs.iter().any(|it| node.builder.sequence_uses.is_read_by_a_loop(it));
    if is_looped && let Some([count, each]) = equal_parts(node, total)? {
        shape.splice(along..along, [count].into_iter().chain(keeps_axis.then_some(each)));
        let parts = node.reshape(x, &shape)?;
        return moved(&mut node.builder.graph, parts, [along, 0], &node.origins).map(Value::Stack);
    }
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
        return Ok(Value::Sequence(parts.into()));
    }
    let parts = parts.into_iter().map(|part| node.reshape(part, &shape));
    parts.collect::<Result<_>>().map(Value::Sequence)
}

/// The number and the length of the parts that SplitToSequence cuts `total` into, if they are alike.
fn equal_parts(node: &Node, total: Size) -> Result<Option<[Size; 2]>> {
    let Some(lengths) = node.optional(1) else { return Ok(Some([total, Size::ONE])) };
    let each = node.graph().constant(lengths).and_then(Constant::uniform).map(Scalar::int);
    let Some(each) = each.filter(|&it| size(it, 1, "a length").is_ok()) else { return Ok(None) };
    let count = match node.shape(lengths)[..] {
        [count] => (count * each).equals(total)?.then_some(count),
        [] => total.exact_div(each),
        _ => None,
    };
    Ok(count.map(|count| [count, each.into()]))
}
