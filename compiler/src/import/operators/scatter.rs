//! Scatters whose indices are constants, and updates of a cache.

use kernym_runtime::DType;

use crate::dsl::{Reduction, Scalar, TensorType};
use crate::error::{Result, refuse};
use crate::graph::{Constant, ValueId};
use crate::import::node::Node;
use crate::ops::{Class, scatter};

fn constant_indices(node: &Node) -> Result<Vec<Scalar>> {
    match node.builder.graph.constant(node.input(1)?) {
        Some(indices) => indices.scalars(),
        None => refuse!("indices that are computed at run time are not supported"),
    }
}

fn position(index: Scalar, length: usize) -> Result<usize> {
    let index = index.int();
    match usize::try_from(if index < 0 { index + length as i64 } else { index }) {
        Ok(position) if position < length => Ok(position),
        _ => refuse!("the index {index} is out of range for an axis of length {length}"),
    }
}

pub(super) fn nd(node: &mut Node) -> Result<ValueId> {
    let (shape, indices) = (node.shape(node.input(0)?), node.shape(node.input(1)?));
    let Some(&depth) = indices.last().filter(|depth| (1..=shape.len()).contains(depth)) else {
        refuse!("the indices {indices:?} do not suit {shape:?}");
    };
    let row = |coordinates: &[Scalar]| {
        let mut along = coordinates.iter().zip(&shape);
        along.try_fold(0, |row, (&index, &length)| Ok(row * length + position(index, length)?))
    };
    let targets = constant_indices(node)?.chunks(depth).map(row).collect::<Result<Vec<_>>>()?;
    scatter_rows(node, depth, &targets)
}

pub(super) fn elements(node: &mut Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let (shape, own, axis) = (node.shape(x), node.shape(node.input(1)?), node.axis_of(x, 0)?);
    if own.len() != shape.len() || (0..own.len()).any(|a| a != axis && own[a] > shape[a]) {
        refuse!("the indices {own:?} do not suit {shape:?} along axis {axis}");
    }
    let target = |(mut rest, index): (usize, Scalar)| {
        let (mut target, mut stride) = (0, 1);
        for a in (0..shape.len()).rev() {
            target += stride * if a == axis { position(index, shape[a])? } else { rest % own[a] };
            (rest, stride) = (rest / own[a], stride * shape[a]);
        }
        Ok(target)
    };
    let targets = constant_indices(node)?.into_iter().enumerate().map(target);
    scatter_rows(node, shape.len(), &targets.collect::<Result<Vec<_>>>()?)
}

/// Sends each update to its entry of `targets`, a position in the first `depth` axes of the data.
fn scatter_rows(node: &mut Node, depth: usize, targets: &[usize]) -> Result<ValueId> {
    let reductions = [
        ("none", None),
        ("add", Some(Reduction::Sum)),
        ("mul", Some(Reduction::Product)),
        ("max", Some(Reduction::Max)),
        ("min", Some(Reduction::Min)),
    ];
    let combine = node.attributes.choice("reduction", &reductions)?;
    let shape = node.shape(node.input(0)?);
    let [rows, columns] = [&shape[..depth], &shape[depth..]].map(|sizes| sizes.iter().product());
    let (width, table) = scatter::invert(targets, rows, combine.is_some())?;
    let ty = TensorType::new(DType::I32, &[rows, width]);
    let operands = [
        node.reshape(node.input(0)?, &[rows, columns])?,
        node.reshape(node.input(2)?, &[targets.len(), columns])?,
        node.builder
            .graph
            .add_constant(Constant::from_scalars(&ty, table.into_iter().map(Scalar::Int))),
    ];
    let class = if combine.is_some() { Class::Product } else { Class::Indexing };
    let matrix = node.define("scatter", class, &operands, |task, x| {
        Ok(scatter::by_table(task, [&x[0], &x[1], &x[2]], combine))
    })?;
    node.reshape(matrix, &shape)
}

pub(super) fn cache(node: &mut Node) -> Result<ValueId> {
    let axis = node.axis_of(node.input(0)?, -2)?;
    let circular = node.attributes.choice("mode", &[("linear", false), ("circular", true)])?;
    let mut operands = vec![node.input(0)?, node.input(1)?];
    operands.extend(node.optional(2).map(|starts| node.cast(starts, DType::I64)).transpose()?);
    node.define("scatter", Class::Indexing, &operands, |task, x| {
        scatter::update_cache(task, [&x[0], &x[1]], x.get(2), axis, circular)
    })
}
