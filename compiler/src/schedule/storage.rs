//! What a precision means for each tensor.
//!
//! Half precision holds what products read and write. All else stays `f32`, scores on their way
//! to a softmax too: a mask's -3.4e38 would become an infinity, and a fully masked row NaN.

use std::collections::HashSet;

use kernym_runtime::DType;
use kernym_runtime::manifest::Precision;

use crate::dsl::{BinaryOp, Expr, Kind, Reduction, Task, TensorId, UnaryOp, compute_type};
use crate::fuse::TaskGraph;
use crate::graph::ValueId;

/// How each value of the graph is read.
pub(super) struct Uses {
    pub by_products: HashSet<ValueId>,
    pub by_softmax: HashSet<ValueId>,
}

impl Uses {
    pub fn of(tasks: &TaskGraph) -> Self {
        let mut uses = Self { by_products: HashSet::new(), by_softmax: HashSet::new() };
        for fused in tasks.tasks.node_weights() {
            let (operands, softmax) = (product_operands(&fused.task), has_softmax(&fused.task));
            for (input, &value) in fused.task.inputs().zip(&fused.inputs) {
                uses.by_products.extend(operands.contains(&input).then_some(value));
                uses.by_softmax.extend(softmax.then_some(value));
            }
        }
        uses
    }
}

fn half_type(precision: Precision) -> DType {
    match precision {
        Precision::F32 | Precision::Tf32 => DType::F32,
        Precision::F16 => DType::F16,
        Precision::Bf16 => DType::Bf16,
    }
}

/// How a tensor that the model declares as `dtype` is stored between kernels.
pub(super) fn stored_type(dtype: DType, precision: Option<Precision>, narrow: bool) -> DType {
    match precision {
        Some(precision) if compute_type(dtype) == DType::F32 => {
            if narrow {
                half_type(precision)
            } else {
                DType::F32
            }
        }
        _ => dtype,
    }
}

/// What a product rounds its operands to, given the types that they are stored in.
pub(super) fn operand_type(precision: Option<Precision>, stored: &[DType]) -> DType {
    match (precision, stored) {
        (Some(precision), _) => half_type(precision),
        (None, [half @ (DType::F16 | DType::Bf16), rest @ ..])
            if rest.iter().all(|other| other == half) =>
        {
            *half
        }
        (None, _) => DType::F32,
    }
}

/// The tensors that a sum of products reads, directly or through views.
pub(super) fn product_operands(task: &Task) -> HashSet<TensorId> {
    let mut operands = HashSet::new();
    let read = |expr: &Expr| expr.as_load().map(|load| load.tensor);
    for id in task.ids().rev() {
        let Some(body) = &task.tensor(id).body else { continue };
        let sum = body.as_reduce().filter(|reduce| reduce.op == Reduction::Sum);
        match sum.and_then(|sum| sum.body.as_binary(BinaryOp::Mul)) {
            Some((a, b)) if a != b => operands.extend(read(a).into_iter().chain(read(b))),
            _ if operands.contains(&id) => operands.extend(read(body)),
            _ => {}
        }
    }
    operands
}

fn has_softmax(task: &Task) -> bool {
    let parts =
        || task.tensors.iter().filter_map(|tensor| tensor.body.as_ref()).flat_map(Expr::parts);
    parts().any(|part| part.as_reduce().is_some_and(|reduce| reduce.op == Reduction::Max))
        && parts().any(|part| matches!(part.kind(), Kind::Unary(UnaryOp::Exp, _)))
}
