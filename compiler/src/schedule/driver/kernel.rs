//! Turns a template that has accepted a node into a kernel with arguments.

use indexmap::IndexSet;
use kernym_format::DType;
use petgraph::graph::NodeIndex;

use super::schedule::Kernel;
use super::state::State;
use super::work::Work;
use crate::dsl::{Expr, Kind, Line, Task, TensorId, TensorType};
use crate::error::{Result, refuse};
use crate::schedule::common::joint::Joint;
use crate::schedule::template::launch::WORKSPACE;
use crate::schedule::template::{Body, Operand, Selection, Template, Tensors};
use crate::size::Size;

/// A template that has accepted a node, which has been given its buffer.
pub(super) struct Accepted {
    /// There are several only after [`Accepted::joined`].
    pub nodes: Vec<TensorId>,
    /// If the node holds partial results, the node that finishes them.
    pub partial_of: Option<TensorId>,
    /// The expressions that it computes.
    pub values: Vec<Expr>,
    pub is_product: bool,
    /// One for each body. They read the same tensors.
    pub templates: Vec<Box<dyn Template>>,
    pub selection: Selection,
}

impl Accepted {
    pub fn can_share_launch(&self) -> bool {
        matches!(&self.templates[..], [only] if only.can_share_launch())
    }

    /// One launch for all `parts`, which are independent and can share one.
    pub fn joined(mut parts: Vec<Self>) -> Option<Self> {
        if parts.len() <= 1 {
            return parts.pop();
        }
        let nodes = parts.iter().map(|part| part.nodes[0]).collect();
        let values = parts.iter().flat_map(|part| part.values.clone()).collect();
        let own = |mut part: Self| (part.templates.swap_remove(0), part.nodes[0]);
        Some(Self {
            nodes,
            partial_of: None,
            values,
            is_product: false,
            templates: vec![Box::new(Joint(parts.into_iter().map(own).collect()))],
            selection: Selection::Body(0),
        })
    }
}

/// Adds a kernel to the task at `index`.
pub(super) fn add(
    state: &mut State,
    (index, task): (NodeIndex, &Task),
    tensors: &Tensors,
    accepted: Accepted,
) -> Result<()> {
    let Accepted { nodes, partial_of, values, is_product, templates, selection } = accepted;
    let template = &templates[0];
    let mut ids: IndexSet<_> = template.reads().into_iter().collect();
    ids.extend(&nodes);
    let read = ids.len() - nodes.len();
    let operand = |&tensor: &TensorId| {
        let stored = tensors.get(tensor);
        let is_weight = stored.as_constant().is_some();
        Operand {
            tensor,
            dtype: stored.dtype,
            elements: stored.elements,
            is_weight,
            is_result: nodes.contains(&tensor),
        }
    };
    let mut operands: Vec<_> = ids.iter().map(operand).collect();
    let workspace = Some(template.workspace_bytes()).filter(|&bytes| bytes != 0).map(|elements| {
        let (tensor, dtype) = (WORKSPACE, DType::U8);
        operands
            .insert(read, Operand { tensor, dtype, elements, is_weight: false, is_result: false });
        let stored = state.buffers.allocate(&TensorType::new(dtype, &[elements]), None);
        state.buffers.id(&stored)
    });
    // One more argument points at the word for faults.
    let (count, limit) = (operands.len(), state.device.max_arguments - 1);
    if count > limit {
        let layer = &state.tasks.tasks[index].origins.layer.path;
        refuse!("a kernel of `{layer}` would take {count} tensors, past a GPU's limit of {limit}");
    }
    let mut reads: Vec<_> = ids.iter().map(|&id| state.buffers.id(tensors.get(id))).collect();
    let writes = reads.split_off(read);

    let tables = values.iter().flat_map(|value| value.parts()).filter_map(table_index);
    for (tensor, bound) in tables.filter(|(tensor, _)| ids.contains(tensor)) {
        let known =
            state.index_bounds.entry(state.buffers.id(tensors.get(tensor))).or_insert(bound);
        *known = bound.min(*known);
    }
    let line = task.tensor(nodes[0]).body.as_ref().and_then(Expr::line);
    let lines = line.map_or_else(Vec::new, |line| lines(&values, line, is_product));
    let body = |template| Body {
        template,
        operands: operands.clone(),
        lines: lines.clone(),
        next_head_start: Size::ZERO,
    };
    state.bodies.push(templates.into_iter().map(body).collect());
    state.kernels.push(Kernel {
        task: index,
        is_partial: partial_of.is_some(),
        work: Work::measure(task, &nodes, &operands),
        nodes: partial_of.map_or(nodes, |whole| vec![whole]),
        bodies: Vec::new(),
        selection,
        reads,
        workspace,
        writes,
        remarks: Vec::new(),
    });
    Ok(())
}

/// The [`Body::lines`] of a kernel that computes `values` for a node on the line `node`.
fn lines(values: &[Expr], node: Line, is_product: bool) -> Vec<Line> {
    // The loops of a product or of attention belong to the line of the sum that it computes.
    let mut sums = values.iter().flat_map(|value| value.outer_reductions());
    let loops = sums.find_map(Expr::line).filter(|_| is_product).unwrap_or(node);
    let parts = values.iter().flat_map(|value| value.parts()).filter_map(Expr::line);
    [loops, node].into_iter().chain(parts).collect()
}

/// If `expr` is the bounds check of an index that is read straight from a tensor, gives that tensor
/// and the bound.
fn table_index(expr: &Expr) -> Option<(TensorId, usize)> {
    let Kind::Checked { value, bound, .. } = expr.kind() else { return None };
    let mut index = value;
    while let Kind::Select(_, _, inner) | Kind::Cast(_, inner) = index.kind() {
        index = inner;
    }
    Some((index.as_load()?.tensor, bound.example()))
}
