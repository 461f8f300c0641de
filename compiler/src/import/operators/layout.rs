//! Operators that become reshapes, transposes, slices and concatenations.

use super::window::spatial;
use crate::dsl::{MAX_ELEMENTS, TensorType};
use crate::error::{Result, refuse};
use crate::graph::{Build, Steer, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, axes, axis, extent, size};
use crate::ops::{Op, SliceAxis};
use crate::size::Size;

pub(super) fn reshape(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let (from, wanted) = (node.shape(x), required(node.size_list("shape", 1)?, "shape")?);
    let zero_copies = !node.attributes.flag("allowzero", false)?;
    if node.optional(1).is_some_and(|shape| node.builder.is_opaque(shape)) {
        let shape = resolved(node, &from, &wanted, zero_copies)?;
        return node.reshape(x, &shape);
    }
    // An empty axis is its own copy, and one that depends on data may well be empty.
    let is_copy = |entry: Size, same: Size| match entry.is_found() && same.is_found() {
        true => entry.at_least(same.min(1)).map(|is_literal| !is_literal),
        false => entry.equals(0),
    };
    let inferred = wanted.iter().position(|entry| entry.as_int() == Some(-1));
    let entry = |(axis, &entry): (usize, &Size)| match from.get(axis) {
        Some(&same) if zero_copies && (entry == same || is_copy(entry, same)?) => Ok(same),
        _ if Some(axis) == inferred => Ok(Size::ONE),
        _ => extent(entry, 0, "a size"),
    };
    let shape = wanted.iter().enumerate().map(entry).collect::<Result<_>>()?;
    let mut to = TensorType { dtype: node.dtype(x), shape };
    to.check()?;
    if let Some(inferred) = inferred {
        match from.iter().product::<Size>().divide(to.elements())? {
            Some(length) => to.shape[inferred] = length,
            None => refuse!("cannot reshape {from:?} to {wanted:?}"),
        }
    }
    node.reshape(x, &to.shape)
}

/// The shape for entries that are all data, so that any may be 0 or -1.
fn resolved(
    node: &mut Node,
    from: &[Size],
    wanted: &[Size],
    zero_copies: bool,
) -> Result<Vec<Size>> {
    let mut stated = Vec::new();
    for (axis, &entry) in wanted.iter().enumerate() {
        extent(entry, -1, "a size")?;
        let copied = from
            .get(axis)
            .filter(|_| zero_copies)
            .map_or(Size::ZERO, |&same| same * entry.is_zero());
        stated.push(entry.max(-entry) + copied);
    }
    let stated = node.named(&stated)?;
    let rest = from.iter().product::<Size>() / stated.iter().product::<Size>();
    let size = |(&stated, &entry): (&Size, &Size)| stated + (rest - 1) * (-entry).is_positive();
    node.named(&Vec::from_iter(stated.iter().zip(wanted).map(size)))
}

pub(super) fn flatten(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let shape = node.shape(x);
    let split = match node.attributes.int_or("axis", 1)? {
        end if end == shape.len() as i64 => shape.len(),
        inner => axis(inner, shape.len())?,
    };
    node.reshape(x, &[shape[..split].iter().product(), shape[split..].iter().product()])
}

pub(super) fn squeeze(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let shape = node.shape(x);
    let dropped = match node.list("axes", 1)? {
        Some(list) => axes(&list, shape.len())?,
        None => {
            let ones = shape.iter().map(|size| size.equals(1)).collect::<Result<Vec<_>, _>>()?;
            (0..shape.len()).filter(|&axis| ones[axis]).collect()
        }
    };
    for &axis in &dropped {
        if !shape[axis].equals(1)? {
            refuse!("axis {axis} of {shape:?} does not have size 1");
        }
    }
    let kept = (0..shape.len()).filter(|axis| !dropped.contains(axis));
    node.reshape(x, &kept.map(|axis| shape[axis]).collect::<Vec<_>>())
}

pub(super) fn unsqueeze(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let mut shape = node.shape(x);
    let list = required(node.list("axes", 1)?, "axes")?;
    let mut added = axes(&list, shape.len() + list.len())?;
    added.sort_unstable();
    added.into_iter().for_each(|axis| shape.insert(axis, Size::ONE));
    node.reshape(x, &shape)
}

pub(super) fn transpose(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let permutation = match node.attributes.ints("perm")? {
        Some(list) => axes(list, node.rank(x))?,
        None => (0..node.rank(x)).rev().collect(),
    };
    node.add(Op::Transpose(permutation), &[x])
}

pub(super) fn expand(node: &mut Node) -> Result<ValueId> {
    let shape = node.lengths("shape", 1, "a size")?;
    node.add(Op::Expand(shape), &[node.input(0)?])
}

pub(super) fn concat(node: &mut Node) -> Result<ValueId> {
    let parts = node.operands()?;
    let along = axis(required(node.attributes.int("axis")?, "axis")?, node.rank(parts[0]))?;
    node.add(Op::Concat(along), &parts)
}

pub(super) fn slice(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let shape = node.shape(x);
    let starts = required(node.size_list("starts", 1)?, "starts")?;
    let ends = required(node.size_list("ends", 2)?, "ends")?;
    let sliced = node.list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = node.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    if [ends.len(), sliced.len(), steps.len()] != [starts.len(); 3] {
        refuse!("`starts`, `ends`, `axes` and `steps` differ in length");
    }
    let mut slices: Vec<_> = shape.iter().copied().map(SliceAxis::whole).collect();
    for (entry, axis) in axes(&sliced, shape.len())?.into_iter().enumerate() {
        let start = position(node, starts[entry], shape[axis])?;
        let end = position(node, ends[entry], shape[axis])?;
        slices[axis] = slice_axis(shape[axis], start, end, steps[entry])?;
    }
    node.add(Op::Slice(slices), &[x])
}

/// Where a slice's `bound` is along an axis of length `size`. It may be outside it.
fn position(node: &mut Node, bound: Size, size: Size) -> Result<Size> {
    Ok(match bound.as_int() {
        // No axis is this long, so such a bound means one of its ends.
        Some(far) if far >= MAX_ELEMENTS as i64 => size,
        Some(far) if far < -(MAX_ELEMENTS as i64) => -Size::ONE,
        _ if bound.is_found() && bound.at_least(0).is_err() => {
            let position = bound + size * (-bound).is_positive();
            node.named(&[position.min(size).max(-1) + 1])?[0] - 1
        }
        _ if bound.at_least(0)? => bound,
        _ => bound + size,
    })
}

fn slice_axis(size: Size, start: Size, end: Size, step: i64) -> Result<SliceAxis> {
    let (start, span) = match step.signum() {
        0 => refuse!("a step is zero"),
        1 => {
            let [start, end] = [start, end].map(|bound| bound.max(0).min(size));
            (start, end - start)
        }
        _ if !size.at_least(1)? => (Size::ZERO, Size::ZERO),
        _ => {
            let start = start.max(0).min(size - 1);
            (start, start - end.max(-1).min(size - 1))
        }
    };
    // A longer step takes one element too, and may be too large for index arithmetic.
    let step = step.clamp(-i64::from(i32::MAX), i32::MAX.into());
    let length = span.max(0).div_ceil(step.abs());
    Ok(SliceAxis { start, step: if length.is_at_most(1) { 1 } else { step }, length })
}

pub(super) fn split(node: &mut Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let (shape, axis, parts) = (node.shape(x), node.axis_of(x, 0)?, node.outputs.len());
    if parts == 0 || node.attributes.int_or("num_outputs", parts as i64)? != parts as i64 {
        refuse!("it cannot give {parts} outputs");
    }
    let lengths = match node.size_list("split", 1)? {
        Some(_) => node.lengths("split", 1, "a length")?,
        None => {
            let each = shape[axis].div_ceil(parts);
            let start = |part: usize| {
                if part == parts { shape[axis] } else { shape[axis].min(each * part) }
            };
            (0..parts).map(|part| start(part + 1) - start(part)).collect()
        }
    };
    if lengths.len() != parts {
        refuse!("cannot split axis {axis} of {shape:?} into {parts} parts of {lengths:?}");
    }
    split_along(node, x, axis, lengths)
}

/// Splits `x` along `axis` into pieces of these `lengths`.
pub(super) fn split_along(
    node: &mut Node,
    x: ValueId,
    axis: usize,
    lengths: Vec<Size>,
) -> Result<Vec<ValueId>> {
    let shape = node.shape(x);
    if !lengths.iter().sum::<Size>().equals(shape[axis])? {
        refuse!("cannot split axis {axis} of {shape:?} into parts of {lengths:?}");
    }
    let mut end = Size::ZERO;
    let part = |length: Size| {
        end += length;
        node.add(Op::Slice(SliceAxis::along(&shape, axis, end - length, length)), &[x])
    };
    lengths.into_iter().map(part).collect()
}

/// Reshapes `x` to `parts`, transposes it by `order`, and reshapes the result to `shape`.
fn shuffle(
    node: &mut Node,
    x: ValueId,
    parts: &[Size],
    order: &[usize],
    shape: &[Size],
) -> Result<ValueId> {
    let parts = node.reshape(x, parts)?;
    let moved = node.add(Op::Transpose(order.to_vec()), &[parts])?;
    node.reshape(moved, shape)
}

/// The input's shape, the block size, and whether the mode is DCR, in which the position within a
/// block is the major part of the channel index.
fn blocks(node: &Node) -> Result<([Size; 4], Size, bool)> {
    let shape = node.shape(node.input(0)?);
    let &[height, width] = spatial(&shape)? else { refuse!("{shape:?} is not a batch of images") };
    let block = size(required(node.attributes.int("blocksize")?, "blocksize")?, 1, "`blocksize`")?;
    let block_first = node.attributes.choice("mode", &[("DCR", true), ("CRD", false)])?;
    Ok(([shape[0], shape[1], height, width], block.into(), block_first))
}

pub(super) fn depth_to_space(node: &mut Node) -> Result<ValueId> {
    let ([batch, channels, height, width], block, block_first) = blocks(node)?;
    let depth = channels / (block * block);
    let (parts, order) = if block_first {
        ([batch, block, block, depth, height, width], [0, 3, 4, 1, 5, 2])
    } else {
        ([batch, depth, block, block, height, width], [0, 1, 4, 2, 5, 3])
    };
    shuffle(node, node.input(0)?, &parts, &order, &[batch, depth, height * block, width * block])
}

pub(super) fn space_to_depth(node: &mut Node) -> Result<ValueId> {
    let ([batch, channels, height, width], block, block_first) = blocks(node)?;
    let (rows, columns) = (height / block, width / block);
    let order = if block_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let shape = [batch, channels * block * block, rows, columns];
    shuffle(node, node.input(0)?, &[batch, channels, rows, block, columns, block], &order, &shape)
}
