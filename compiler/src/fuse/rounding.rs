//! Decides which halves are rounded inside a task.
//!
//! Fused arithmetic on halves stays in `f32`, which is usually just more accurate. But a comparison,
//! a cast or a rounding can give a quite different answer when its operand differs in the last
//! digit, or has not overflowed. So the values that lead up to such an operator are rounded as they
//! would be if each were stored.

use std::collections::HashSet;

use super::dataflow::Dataflow;
use super::partition::Group;
use crate::dsl::{BinaryOp, Expr, Kind, Ordered, UnaryOp, compute_type};
use crate::error::Result;
use crate::graph::{Graph, ValueId};
use crate::ops::{Function, Op};

pub(super) fn rounded_values(flow: &Dataflow, group: &Group) -> Result<HashSet<ValueId>> {
    let graph = flow.graph;
    let is_half = |value: &ValueId| compute_type(graph[*value].ty.dtype) != graph[*value].ty.dtype;
    let (mut observed, mut rounded) = (HashSet::new(), HashSet::new());
    if !group.nodes.iter().any(is_half) {
        return Ok(rounded);
    }
    for &reader in group.nodes.iter().rev() {
        if !observed.contains(&reader) && !is_discontinuous(graph, reader)? {
            continue;
        }
        for value in flow.producers(reader).into_iter().filter(|it| group.nodes.contains(it)) {
            observed.insert(value);
            // A step inside one of the model's operators, such as a Gemm, is never stored.
            let is_tensor = graph[value].origins.sources != graph[reader].origins.sources;
            rounded.extend((is_tensor && is_half(&value)).then_some(value));
        }
    }
    Ok(rounded)
}

/// Whether the operator's result can jump when an operand changes in its last digit.
fn is_discontinuous(graph: &Graph, value: ValueId) -> Result<bool> {
    let node = &graph[value];
    let jumps = |part: &Expr| match part.kind() {
        Kind::Unary(op, _) => matches!(op, UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round),
        Kind::Binary(op, a, _) => a.dtype().is_float() && (op.compares() || *op == BinaryOp::Rem),
        Kind::Cast(to, a) => a.dtype().is_float() && (!to.is_float() || to.is_narrow()),
        Kind::Bitcast { .. } => true,
        Kind::Ordered(ordered) => matches!(**ordered, Ordered::Sort(_)),
        _ => false,
    };
    Ok(match &node.op {
        // A widening cast exposes the extra digits. The test below would miss it, because an
        // expression computes halves in `f32` and so has no cast.
        Op::Elementwise(Function::Cast(_)) => true,
        Op::Call(_) | Op::Result(_) => false,
        op => op.define(&graph.types(&node.inputs))?.parts().any(jumps),
    })
}
