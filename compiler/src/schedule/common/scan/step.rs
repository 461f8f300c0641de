//! Writes a scan's step in terms of the tensors in memory and of those that the kernel keeps.
//!
//! An entry is one position along the independent axes, such as one sequence of a batch. For each
//! entry, the kernel keeps the previous state and the costly nodes that depend on it. The other
//! nodes are inlined.

use std::collections::BTreeSet;

use crate::dsl::{Expr, Index, Order, Ordered, Scan, TensorId, Var, compute_type};
use crate::kir::Val;
use crate::schedule::common::ordered::{self, indices, reduced_nodes};
use crate::schedule::storage::Stored;
use crate::schedule::structure::scan::{BatchAxis, batch_axes, loop_carried, worth_keeping};
use crate::schedule::structure::space::{BATCH, Bindings, flatten};
use crate::schedule::structure::{Declined, Formula, inline, inline_operand};
use crate::schedule::template::{Operand, Request};
use crate::size::Size;

/// A scan's steps, in the order that they are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Steps {
    pub var: Var,
    order: Order,
}

/// A tensor of which each entry keeps its own part.
pub(crate) struct Kept {
    pub operand: Operand,
    /// The axes of that part.
    pub axes: Vec<Var>,
    /// Each of the tensor's other axes, and the axis of the state that it corresponds to.
    pub batch: Vec<(Var, Var)>,
    pub place: Expr,
    /// For the state, its initial value.
    pub value: Expr,
    strides: Vec<Size>,
}

pub(crate) struct Step {
    pub steps: Steps,
    /// The axes of the state that tell entries apart.
    pub batch: Vec<Var>,
    pub state: Kept,
    /// The other tensors that an entry keeps, in the order that they are computed.
    pub nodes: Vec<Kept>,
    pub next: Expr,
    /// Where the node holds `next`.
    pub place: Expr,
}

impl Steps {
    /// The position along the axis after `count` steps.
    pub fn position(self, count: Val) -> Val {
        match self.order {
            Order::Ascending => count,
            Order::Descending => count.like(self.var.extent - 1) - count,
        }
    }
}

impl Step {
    pub fn new(request: &Request) -> Result<Self, Declined> {
        let Some(Ordered::Scan(scan)) = request.ordered() else { return Err(Declined::NoMatch) };
        let (task, nodes) = (request.task, scan.step_nodes(request.node));
        let carried = loop_carried(task, request.node, scan);
        let batch = batch_axes(task, request.node, scan, &carried);
        let mut kept = worth_keeping(task, &carried);
        loop {
            match Self::keeping(request, scan, &batch, &kept) {
                // A node of the step is too large to inline, so it is kept too.
                Err(node) if nodes.contains(&node.0) => kept.insert(node),
                result => return result.map_err(Declined::StoreFirst),
            };
        }
    }

    fn keeping(
        request: &Request,
        scan: &Scan,
        batch: &[BatchAxis],
        kept: &BTreeSet<TensorId>,
    ) -> Result<Self, TensorId> {
        let (task, nodes) = (request.task, scan.step_nodes(request.node));
        let previous = TensorId(nodes.start);
        let Some(Ordered::Previous(initial)) = task.ordered(previous) else {
            unreachable!("a step starts with the previous state");
        };
        let without_outer_reductions = |formula: Formula| {
            let outside = reduced_nodes(&formula).find(|node| !nodes.contains(&node.0));
            outside.map_or(Ok(formula.value), Err)
        };
        let mut stored = request.tensors.all().to_vec();
        let state = Kept::new(request, previous, batch, ordered::inline(request, initial)?);
        stored[previous.0] = Some(state.stored());
        let mut computed = Vec::new();
        for &node in kept {
            let own = Kept::new(
                request,
                node,
                batch,
                without_outer_reductions(inline(task, &stored, node)?)?,
            );
            stored[node.0] = Some(own.stored());
            computed.push(own);
        }
        let steps = Steps { var: scan.step(&task.tensor(request.node).ty), order: scan.order };
        let mut index = indices(&task.tensor(previous).ty.axes());
        index.insert(scan.axis, steps.var.into());
        Ok(Self {
            next: without_outer_reductions(inline_operand(task, &stored, &scan.next)?)?,
            place: ordered::place(request, &index),
            batch: batch.iter().map(|batch| batch.axis).collect(),
            steps,
            state,
            nodes: computed,
        })
    }

    /// The variable that numbers the entries, and the batch axes of `kept` in terms of it.
    pub fn entries(&self, kept: &Kept) -> (Var, Bindings) {
        let (entry, bindings) = flatten(&self.batch, BATCH);
        let of_state = |axis: Var| bindings.iter().find(|binding| binding.0 == axis);
        let own =
            kept.batch.iter().filter_map(|&(own, axis)| Some((own, of_state(axis)?.1.clone())));
        (entry, own.collect())
    }
}

impl Kept {
    fn new(request: &Request, node: TensorId, batch: &[BatchAxis], value: Expr) -> Self {
        let ty = &request.task.tensor(node).ty;
        let all = ty.axes();
        let corresponding =
            |batch: &BatchAxis| Some((all[*batch.positions.get(&node)?], batch.axis));
        let batch: Vec<_> = batch.iter().filter_map(corresponding).collect();
        let is_own = |axis: &Var| axis.extent != 1 && batch.iter().all(|pair| pair.0 != *axis);
        let axes: Vec<_> = all.iter().copied().filter(is_own).collect();
        // An axis of one element has a stride too, or an index into it would go unchecked.
        let mut strides: Vec<_> =
            all.iter().map(|axis| Size::of(usize::from(axis.extent == 1))).collect();
        let mut elements = Size::ONE;
        for axis in axes.iter().rev() {
            strides[usize::from(axis.id)] = elements;
            elements *= axis.extent;
        }
        let operand = Operand {
            tensor: node,
            dtype: compute_type(ty.dtype),
            elements,
            is_weight: false,
            is_result: false,
        };
        let offset = Index::strided(&indices(&all), &strides);
        let place = Expr::load(node, operand.dtype, vec![offset], Vec::new());
        Self { operand, axes, batch, place, value, strides }
    }

    fn stored(&self) -> Stored {
        Stored::local(self.operand.dtype, self.operand.elements, self.strides.clone())
    }
}
