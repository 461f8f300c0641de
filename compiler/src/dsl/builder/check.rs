//! Validates a task. It reports the mistakes that its expressions carry, and any tensor or index
//! that belongs to another task or node.

use crate::dsl::{
    Atom, Expr, Guard, Index, Kind, Ordered, Task, TaskTensor, TensorId, Var, compute_type,
};
use crate::error::{Error, Result, refuse};
use crate::size::Size;

/// Gives the first invalid tensor, with its error. Mistakes in expressions are looked for first,
/// since they can cause the other errors.
pub(super) fn check(task: &Task) -> Result<(), (TensorId, Error)> {
    task.ids().try_for_each(|id| check_mistakes(task.tensor(id)).map_err(|error| (id, error)))?;
    let scans = task.enclosing_scans();
    task.ids().try_for_each(|id| check_node(task, &scans, id).map_err(|error| (id, error)))
}

fn check_mistakes(tensor: &TaskTensor) -> Result<()> {
    tensor.ty.check()?;
    match tensor.body.as_ref().map(Expr::kind) {
        Some(Kind::Mistake(message)) => refuse!("{message}"),
        _ => Ok(()),
    }
}

fn check_node(task: &Task, scans: &[Option<TensorId>], id: TensorId) -> Result<()> {
    let TaskTensor { ty, body: Some(body), .. } = task.tensor(id) else { return Ok(()) };
    let (operands, scopes) = match task.ordered(id) {
        Some(ordered) => (ordered.operands(), ordered.scopes(ty)),
        None => {
            let reduced = body.as_reduce().map_or(&[][..], |reduce| &reduce.vars);
            (vec![body], vec![[&ty.axes(), reduced].concat()])
        }
    };
    // The initial state is computed before any step.
    let scan = scans[id.0].filter(|_| task.ordered(id).is_none());
    let step = scan.and_then(|scan| match task.ordered(scan) {
        Some(Ordered::Scan(node)) => Some(node.step(&task.tensor(scan).ty)),
        _ => None,
    });
    for (operand, mut own) in operands.into_iter().zip(scopes) {
        own.extend(step);
        for part in operand.parts() {
            check_part(part, &own, &task.tensors[..id.0])?;
            let Some(read) = part.as_load().map(|load| load.tensor) else { continue };
            if scans[read.0].is_some_and(|owner| owner != id && Some(owner) != scan) {
                refuse!("it reads `{}`, which exists only within a step", task.tensor(read).name);
            }
        }
    }
    Ok(())
}

fn check_part(part: &Expr, own: &[Var], earlier: &[TaskTensor]) -> Result<()> {
    let mut foreign = false;
    part.kind().for_each_atom(&mut |atom| {
        foreign |= matches!(atom, Atom::Var(var) if !own.contains(var));
    });
    if foreign {
        refuse!("it uses an index of another node");
    }
    // An index that fails its check becomes 0, so there must be an element there to read. An axis
    // that depends on data is often empty, and may be as long as nothing is then computed.
    if let Kind::Checked { bound, fault, .. } = part.kind() {
        let is_used = || {
            own.iter()
                .map(|var| var.extent)
                .filter(|it| !it.is_at_least(1))
                .product::<Size>()
                .min(1)
        };
        let may_be_empty = bound.is_found() && !bound.is_at_least(1);
        if !bound.at_least(if may_be_empty { is_used() } else { Size::ONE })? {
            refuse!("{fault}");
        }
    }
    let Some(load) = part.as_load() else { return Ok(()) };
    let fits = |read: &TaskTensor| {
        let covered = |(index, &bound): (&Index, &Size)| {
            index.fits_axis(bound) || load.guards.contains(&Guard { index: index.clone(), bound })
        };
        compute_type(read.ty.dtype) == part.dtype()
            && read.ty.rank() == load.index.len()
            && load.index.iter().zip(&read.ty.shape).all(covered)
    };
    if !earlier.get(load.tensor.0).is_some_and(fits) {
        refuse!("it reads a tensor of another task");
    }
    Ok(())
}
