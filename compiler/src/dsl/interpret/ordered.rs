//! The meaning of scans, scatters and sorts.

use std::cmp::Ordering;

use kernym_format::Tensor;

use super::{evaluate_node, tensor_of};
use crate::dsl::{
    BinaryOp, Expr, Index, Order, Ordered, Scalar, Scan, Scatter, Sort, Task, TensorId, TensorType,
};
use crate::error::Result;

/// Computes the node `id` from the `tensors` before it. A scan overwrites the tensors of its step's
/// nodes at every step.
pub(super) fn evaluate(
    task: &Task,
    id: TensorId,
    ordered: &Ordered,
    tensors: &mut [Tensor],
) -> Result<Tensor> {
    let ty = &task.tensor(id).ty;
    match ordered {
        Ordered::Previous(initial) => evaluate_node(initial, ty, tensors, 0),
        Ordered::Scan(node) => scan(task, id, node, tensors),
        Ordered::Scatter(node) => scatter(node, ty, tensors),
        Ordered::Sort(node) => sort(node, ty, tensors),
    }
}

fn scan(task: &Task, id: TensorId, scan: &Scan, tensors: &mut [Tensor]) -> Result<Tensor> {
    let (ty, nodes) = (&task.tensor(id).ty, scan.step_nodes(id));
    let state = &task.tensors[nodes.start].ty;
    let (steps, inner) = along(ty, scan.axis);
    let mut bytes = vec![0; ty.bytes().get()];
    for count in 0..if bytes.is_empty() { 0 } else { steps } {
        let step = if scan.order == Order::Ascending { count } else { steps - 1 - count };
        for position in nodes.clone().skip(1) {
            let node = &task.tensors[position];
            let body = node.body.as_ref().expect("a step has no inputs");
            tensors[position] = evaluate_node(body, &node.ty, tensors, step)?;
        }
        tensors[nodes.start] = evaluate_node(&scan.next, state, tensors, step)?;
        for (n, value) in elements(&tensors[nodes.start]).enumerate() {
            value.write(&mut bytes, (n / inner * steps + step) * inner + n % inner, ty.dtype);
        }
    }
    tensor_of(ty, bytes)
}

fn scatter(scatter: &Scatter, ty: &TensorType, tensors: &[Tensor]) -> Result<Tensor> {
    let each = |value: &Expr| {
        evaluate_node(value, &TensorType::new(value.dtype(), &scatter.extents), tensors, 0)
    };
    let target: Vec<_> = scatter.target.iter().map(Expr::to_index).collect();
    let offsets = each(&Index::flatten(&target, &ty.shape).into())?;
    let mut bytes = evaluate_node(&scatter.base, ty, tensors, 0)?.bytes().to_vec();
    for (offset, update) in elements(&offsets).zip(elements(&each(&scatter.update)?)) {
        let offset = offset.int() as usize;
        let old = Scalar::read(&bytes, offset, ty.dtype);
        let new = scatter.combine.map_or(update, |op| old.binary(op.combiner(), update, ty.dtype));
        new.write(&mut bytes, offset, ty.dtype);
    }
    tensor_of(ty, bytes)
}

fn sort(sort: &Sort, ty: &TensorType, tensors: &[Tensor]) -> Result<Tensor> {
    let dtype = sort.key.dtype();
    let keys = evaluate_node(&sort.key, &TensorType::new(dtype, &sort.key_shape(ty)), tensors, 0)?;
    let keys: Vec<_> = elements(&keys).collect();
    let (length, (count, inner)) = (sort.length.get(), along(ty, sort.axis));
    let mut bytes = vec![0; ty.bytes().get()];
    for row in 0..keys.len() / length.max(1) {
        let offset = |position: usize| (row / inner * length + position) * inner + row % inner;
        let mut positions: Vec<_> = (0..length).collect();
        positions.sort_by(|&a, &b| compare(keys[offset(a)], keys[offset(b)], sort));
        for (rank, &position) in positions[..count].iter().enumerate() {
            let place = (row / inner * count + rank) * inner + row % inner;
            Scalar::Int(position as i64).write(&mut bytes, place, ty.dtype);
        }
    }
    tensor_of(ty, bytes)
}

fn compare(a: Scalar, b: Scalar, sort: &Sort) -> Ordering {
    let less = |a: Scalar, b| a.binary(BinaryOp::Lt, b, sort.key.dtype()).int();
    let ascending = less(b, a).cmp(&less(a, b));
    let by_value = if sort.order == Order::Ascending { ascending } else { ascending.reverse() };
    let sorts_last = |key: Scalar| key.float().is_nan() != sort.nan_first;
    sorts_last(a).cmp(&sorts_last(b)).then(by_value)
}

/// The length of `axis`, and its stride.
fn along(ty: &TensorType, axis: usize) -> (usize, usize) {
    let shape = ty.fixed_shape();
    (shape[axis], shape[axis + 1..].iter().product())
}

fn elements(tensor: &Tensor) -> impl Iterator<Item = Scalar> {
    let (bytes, dtype) = (tensor.bytes(), tensor.dtype());
    (0..bytes.len() / dtype.size()).map(move |position| Scalar::read(bytes, position, dtype))
}
