//! How much a kernel has to do, counted from its task's definition and not from its template.

use kernym_format::manifest::{self, Shaped};

use crate::dsl::{Expr, Kind, Ordered, Task, TensorId, TensorType};
use crate::schedule::template::Operand;
use crate::size::Size;

/// A [`manifest::Work`] whose sizes may be open.
pub(crate) struct Work {
    pub reads: Vec<TensorType>,
    pub writes: Vec<TensorType>,
    pub flops: Size,
    pub bytes: Size,
}

impl Work {
    /// The work of the kernel that writes `nodes`.
    pub(super) fn measure(task: &Task, nodes: &[TensorId], operands: &[Operand]) -> Self {
        let operand = |id| operands.iter().find(|operand| operand.tensor == id);
        let stored_type = |id: TensorId| {
            let ty = &task.tensor(id).ty;
            TensorType::new(operand(id).map_or(ty.dtype, |stored| stored.dtype), &ty.shape)
        };
        // How many of each tensor's elements are needed: a gather reads only some rows of its table.
        let mut needed = vec![Size::ZERO; task.tensors.len()];
        let mut steps = vec![Size::ONE; task.tensors.len()];
        let (mut flops, mut reads) = (Size::ZERO, Vec::new());
        for &node in nodes {
            // A scatter that writes in place touches only its updates.
            needed[node.0] = match task.ordered(node) {
                Some(Ordered::Scatter(scatter))
                    if scatter.base.as_load().is_some_and(|base| {
                        task.tensor(base.tensor).body.is_none() && operand(base.tensor).is_none()
                    }) =>
                {
                    scatter.axes().iter().map(|axis| axis.extent).product()
                }
                _ => task.tensor(node).ty.elements(),
            };
        }
        // Readers are visited first. A node reads only earlier nodes, and partial results, which come last.
        let (earlier, later): (Vec<_>, Vec<_>) =
            task.ids().partition(|id| nodes.iter().any(|node| id <= node));
        for id in earlier.into_iter().rev().chain(later) {
            let tensor = task.tensor(id);
            needed[id.0] = needed[id.0].min(tensor.ty.elements() * steps[id.0]);
            match &tensor.body {
                _ if needed[id.0] == 0 => {}
                Some(value) if nodes.contains(&id) || operand(id).is_none() => {
                    let mut times = needed[id.0];
                    match value.kind() {
                        Kind::Reduce(reduce) => times *= reduce.terms(),
                        Kind::Ordered(ordered) if let Ordered::Scan(scan) = &**ordered => {
                            steps[id.0 - scan.nodes..id.0].fill(tensor.ty.shape[scan.axis]);
                        }
                        Kind::Ordered(ordered) if let Ordered::Sort(sort) = &**ordered => {
                            times = sort.key_shape(&tensor.ty).into_iter().product();
                        }
                        _ => {}
                    }
                    flops += times * operations(value);
                    value.loads().for_each(|load| needed[load.tensor.0] += times);
                }
                _ => reads.insert(0, stored_type(id)),
            }
        }
        let bytes = operands.iter().map(|operand| {
            let needed = needed.get(operand.tensor.0).copied().unwrap_or(operand.elements);
            needed.min(operand.elements) * operand.dtype.size()
        });
        Self {
            reads,
            writes: nodes.iter().copied().map(stored_type).collect(),
            flops,
            bytes: bytes.sum(),
        }
    }

    pub fn at_example(&self) -> manifest::Work {
        let shaped = |ty: &TensorType| Shaped {
            dtype: ty.dtype,
            shape: ty.shape.iter().map(|size| size.example()).collect(),
        };
        manifest::Work {
            reads: self.reads.iter().map(shaped).collect(),
            writes: self.writes.iter().map(shaped).collect(),
            flops: self.flops.example() as u64,
            bytes: self.bytes.example() as u64,
        }
    }
}

fn operations(expr: &Expr) -> usize {
    let counts =
        |part: &&Expr| matches!(part.kind(), Kind::Unary(..) | Kind::Binary(..) | Kind::Reduce(_));
    expr.parts().into_iter().filter(counts).filter(|part| part.dtype().is_float()).count()
}
