//! Scatters, and updates of a cache.

use kernym_format::DType;

use crate::constant::Constant;
use crate::dsl::{Reduction, Scalar, TensorType, compute_type};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::node::Node;
use crate::ops::scatter::{self, Addressing};
use crate::ops::{Class, Op};
use crate::size::fixed_shape;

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
    let operands = [node.input(0)?, node.input(1)?, node.input(2)?];
    let [shape, indices, updates] = operands.map(|operand| node.shape(operand));
    let depth = addressing.depth(&shape, &indices, &updates)?;
    if node.attributes.text("reduction")? == Some("mean") {
        return mean(node, addressing, operands);
    }
    let combine = node.attributes.choice("reduction", &reductions)?;
    if let (None, Some(known)) = (combine, node.builder.graph.constant(operands[1])) {
        let table = match fixed_shape(&shape[..depth]) {
            Ok(decided) if !known.is_open() => {
                let table =
                    addressing.invert(&decided, &fixed_shape(&indices)?, &known.scalars()?)?;
                let ty = TensorType::new(DType::I32, &[table.len()]);
                Constant::from_scalars(&ty, table.into_iter().map(Scalar::Int))
            }
            _ => {
                let table =
                    node.define("scatter", Class::Ordered, &operands[1..2], |task, x| {
                        Ok(addressing.inverted(task, &shape[..depth], &x[0]))
                    })?;
                let flat = node.reshape(table, &[shape[..depth].iter().product()])?;
                node.builder.known(flat)?
            }
        };
        return look_up(node, table, depth);
    }
    in_order(node, "scatter", addressing, operands, combine)
}

fn in_order(
    node: &mut Node,
    word: &str,
    addressing: Addressing,
    operands: [ValueId; 3],
    combine: Option<Reduction>,
) -> Result<ValueId> {
    node.define(word, Class::Ordered, &operands, |task, x| {
        Ok(addressing.scatter(task, [&x[0], &x[1], &x[2]], combine))
    })
}

/// The mean of each element and its updates. Integers round down.
fn mean(
    node: &mut Node,
    addressing: Addressing,
    [x, indices, updates]: [ValueId; 3],
) -> Result<ValueId> {
    let dtype = node.dtype(x);
    let wide = match dtype {
        DType::Bool => refuse!("there is no mean of {dtype}"),
        _ if dtype.is_float() => compute_type(dtype),
        _ if dtype.is_signed() => DType::I64,
        _ => DType::U64,
    };
    let terms = [node.cast(x, wide)?, indices, node.cast(updates, wide)?];
    let one = node.scalar(1.0, DType::I32);
    let mut ones = |like| node.add(Op::Expand(node.shape(like)), &[one]);
    let ones = [ones(x)?, indices, ones(updates)?];
    let sums = in_order(node, "scatter", addressing, terms, Some(Reduction::Sum))?;
    let counts = in_order(node, "scatter_count", addressing, ones, Some(Reduction::Sum))?;
    let mean = node.map("div", [sums, counts], |[sum, count]| {
        let count = count.cast(wide);
        let quotient = &sum / &count;
        if wide == DType::I64 { quotient - (sum % count).less_than(0).cast(wide) } else { quotient }
    })?;
    node.cast(mean, dtype)
}

/// Imports a scatter at constant indices as a table look-up, which can be fused and has no order of
/// updates to keep. Exporters write `x[a:b] = y` as such a scatter.
fn look_up(node: &mut Node, table: Constant, depth: usize) -> Result<ValueId> {
    let (x, updates) = (node.input(0)?, node.input(2)?);
    let (shape, own) = (node.shape(x), node.shape(updates));
    let columns = shape[depth..].iter().product();
    let count = own[..own.len() + depth - shape.len()].iter().product();
    let operands = [
        node.reshape(x, &[table.ty().elements(), columns])?,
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
    node.add(Op::UpdateCache { axis, circular }, &operands)
}
