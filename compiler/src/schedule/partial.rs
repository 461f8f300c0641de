//! Cuts a task's [long reductions](LongReduction) in two, before it is scheduled.

use super::inline::inline;
use super::structure::LongReduction;
use super::task::Tensors;
use crate::dsl::{Expr, Index, MAX_RANK, Task, TaskTensor, TensorId, TensorType, Var};
use crate::target::Target;

/// A node that reduces pieces of another's terms.
#[derive(Clone, Copy)]
pub(super) struct Partial {
    pub node: TensorId,
    /// The node of the task as it was written, which now reduces those results.
    pub whole: TensorId,
}

/// New nodes go last, though earlier ones read them, so that every other node keeps its id.
pub(super) fn cut(task: &mut Task, tensors: &Tensors, target: Target) -> Vec<Partial> {
    let scans = task.enclosing_scans();
    let find = |id: TensorId| {
        let tensor = task.tensor(id);
        tensor.body.as_ref()?.as_reduce()?;
        if scans[id.0].is_some() || tensor.ty.rank() + 2 > MAX_RANK {
            return None;
        }
        let formula = inline(task, tensors.all(), id).ok()?;
        Some((id, LongReduction::find(&formula, target, &|expr| tensors.is_constant(expr))?))
    };
    let found: Vec<_> = task.ids().filter_map(find).collect();
    found.iter().map(|(whole, long)| add_partial(task, *whole, long)).collect()
}

fn add_partial(task: &mut Task, whole: TensorId, long: &LongReduction) -> Partial {
    let TaskTensor { name, ty, body } = task.tensor(whole).clone();
    let body = body.expect("it is a compute node");
    let reduce = body.as_reduce().expect("it is a reduction");
    let extents = [long.run.extent / long.piece, long.rest.extent, long.piece];
    let [piece, rest, within] = [0, 1, 2].map(|n| Var::new((ty.rank() + n) as u8, extents[n]));

    let by_run: Vec<_> = reduce.vars.iter().copied().zip(long.vars.clone()).collect();
    let along = Index::from(piece) * long.piece as i64 + within;
    let term =
        reduce.body.substitute(&by_run).substitute(&[(long.run, along), (long.rest, rest.into())]);
    let ty = TensorType::new(body.dtype(), &[&ty.shape, &extents[..2]].concat());
    let (node, index) = (TensorId(task.tensors.len()), ty.axes().into_iter().map(Index::from));
    let result = Expr::load(node, ty.dtype, index.collect(), Vec::new());

    let over = |vars, term| Some(Expr::reduce(reduce.op, vars, term).or_line(body.line()));
    task.tensors[whole.0].body = over(vec![piece, rest], result);
    task.tensors.push(TaskTensor { name, ty, body: over(vec![within], term) });
    Partial { node, whole }
}
