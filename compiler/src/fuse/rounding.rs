//! Decides which halves are rounded inside a task.
//!
//! Fused arithmetic on halves stays in `f32`, which is only more accurate. But a comparison, a cast or
//! a rounding turns a last digit, or an overflow that did not happen, into another answer. So the
//! values that lead up to such an operator are rounded as they would be if each were stored.

use std::collections::HashSet;

use super::groups::{Cut, Group};
use crate::dsl::{BinaryOp, Expr, Kind, Ordered, UnaryOp, compute_type};
use crate::error::Result;
use crate::graph::{Graph, ValueId};
use crate::ops::{Function, Op};

pub(super) fn rounded_values(graph: &Graph, cut: &Cut, group: &Group) -> Result<HashSet<ValueId>> {
    let is_half = |value: &ValueId| compute_type(graph[*value].ty.dtype) != graph[*value].ty.dtype;
    let (mut observed, mut rounded) = (HashSet::new(), HashSet::new());
    if !group.nodes.iter().any(is_half) {
        return Ok(rounded);
    }
    for &reader in group.nodes.iter().rev() {
        if !observed.contains(&reader) && !is_discontinuous(graph, reader)? {
            continue;
        }
        let mut operands = graph[reader].inputs.clone();
        while let Some(value) = operands.pop() {
            if cut.is_free_view(graph, value) {
                operands.extend(&graph[value].inputs);
            } else if group.nodes.contains(&value) {
                observed.insert(value);
                // The steps within one operator of the model, such as a Gemm, are not its tensors.
                let is_tensor = graph[value].origins.sources != graph[reader].origins.sources;
                rounded.extend((is_tensor && is_half(&value)).then_some(value));
            }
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
        Kind::Cast(to, a) => a.dtype().is_float() && !to.is_float(),
        Kind::Ordered(ordered) => matches!(**ordered, Ordered::Sort(_)),
        _ => false,
    };
    Ok(match &node.op {
        // Widening shows every digit, and leaves no trace in an expression.
        Op::Elementwise(Function::Cast(_)) => true,
        Op::Call(_) | Op::Result(_) => false,
        op => {
            let task = op.define(&node.inputs.iter().map(|&v| &graph[v].ty).collect::<Vec<_>>())?;
            task.tensors.iter().flat_map(|tensor| &tensor.body).flat_map(Expr::parts).any(jumps)
        }
    })
}
