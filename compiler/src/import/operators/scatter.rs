//! Scatters, and updates of a cache.

use kernym_runtime::DType;

use crate::dsl::{Reduction, Scalar, TensorType};
use crate::error::Result;
use crate::graph::{Constant, ValueId};
use crate::import::node::Node;
use crate::ops::Class;
use crate::ops::scatter::{self, Addressing};

pub(super) fn nd(node: &mut Node) -> Result<ValueId> {
    apply(node, Addressing::Coordinates)
}

pub(super) fn elements(node: &mut Node) -> Result<ValueId> {
    apply(node, Addressing::Along(node.axis_of(node.input(0)?, 0)?))
}

fn apply(node: &mut Node, addressing: Addressing) -> Result<ValueId> {
    let reductions = [
        ("none", None),
        ("add", Some(Reduction::Sum)),
        ("mul", Some(Reduction::Product)),
        ("max", Some(Reduction::Max)),
        ("min", Some(Reduction::Min)),
    ];
    let combine = node.attributes.choice("reduction", &reductions)?;
    let operands = [node.input(0)?, node.input(1)?, node.input(2)?];
    let [shape, indices, updates] = operands.map(|operand| node.shape(operand));
    let depth = addressing.depth(&shape, &indices, &updates)?;
    if let (None, Some(known)) = (combine, node.builder.graph.constant(operands[1])) {
        let table = addressing.invert(&shape[..depth], &indices, &known.scalars()?)?;
        return look_up(node, &table, depth);
    }
    node.define("scatter", Class::Ordered, &operands, |task, x| {
        Ok(addressing.scatter(task, [&x[0], &x[1], &x[2]], combine))
    })
}

/// Exporters write `x[a:b] = y` as a scatter at constant indices. As a look-up, it fuses and has
/// no order to keep.
fn look_up(node: &mut Node, table: &[i64], depth: usize) -> Result<ValueId> {
    let (x, updates) = (node.input(0)?, node.input(2)?);
    let (shape, own) = (node.shape(x), node.shape(updates));
    let columns = shape[depth..].iter().product();
    let count = own[..own.len() + depth - shape.len()].iter().product();
    let ty = TensorType::new(DType::I32, &[table.len()]);
    let table = Constant::from_scalars(&ty, table.iter().copied().map(Scalar::Int));
    let operands = [
        node.reshape(x, &[ty.elements(), columns])?,
        node.reshape(updates, &[count, columns])?,
        node.builder.graph.add_constant(table),
    ];
    let matrix = node.define("scatter", Class::Indexing, &operands, |task, x| {
        Ok(scatter::by_table(task, [&x[0], &x[1], &x[2]]))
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
