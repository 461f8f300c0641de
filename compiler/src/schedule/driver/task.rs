//! Turns one task into kernels.
//!
//! A work list holds the nodes that have to be stored. The last is inlined into a formula and offered
//! to each template in turn. A template may ask for another node to be stored first, and that node
//! then joins the list.

use std::collections::HashSet;

use kernym_format::manifest::Schedule;
use petgraph::graph::NodeIndex;

use super::kernel::{self, Accepted};
use super::remarks::Remarks;
use super::split_reduction::{self, Partial};
use super::state::State;
use super::width;
use crate::dsl::{Task, TensorId, TensorType};
use crate::error::{Error, Result};
use crate::fuse::FusedTask;
use crate::schedule::structure::{Declined, inline};
use crate::schedule::template::{Chooser, Entry, Layout, Request, Tensors};

struct TaskScheduler<'a, 'b, 'c> {
    state: &'a mut State<'b>,
    templates: &'a [Entry],
    index: NodeIndex,
    fused: &'b FusedTask,
    /// The fused task, with its long reductions split.
    task: Task,
    partials: Vec<Partial>,
    factors: HashSet<TensorId>,
    tensors: Tensors,
    chooser: &'a mut Chooser<'c>,
    remarks: Remarks,
    /// The results of a fused task, which get one launch once all have been accepted.
    sharing: Vec<Accepted>,
}

pub(super) fn schedule(
    state: &mut State,
    index: NodeIndex,
    templates: &[Entry],
    chooser: &mut Chooser,
) -> Result<()> {
    let (fused, first_kernel) = (&state.tasks.tasks[index], state.kernels.len());
    let mut stored = vec![None; fused.task.tensors.len()];
    for (input, &value) in fused.task.inputs().zip(&fused.inputs) {
        stored[input.0] = Some(state.stored(value));
    }
    let (mut task, mut remarks) = (fused.task.clone(), Remarks::default());
    let partials = match state.options.schedule {
        Schedule::Tuned => split_reduction::split(
            &mut task,
            &Tensors::new(stored.clone()),
            &state.device,
            &mut remarks,
        ),
        _ => Vec::new(),
    };
    stored.resize(task.tensors.len(), None);
    let mut scheduler = TaskScheduler {
        state,
        templates,
        index,
        fused,
        task,
        partials,
        factors: fused.task.product_operands(),
        tensors: Tensors::new(stored),
        chooser,
        remarks,
        sharing: Vec::new(),
    };

    let mut waiting = scheduler.required_nodes();
    while let Some(&node) = waiting.last() {
        let first = scheduler.try_node(node, &waiting)?;
        waiting.extend(first);
        waiting.retain(|&node| !scheduler.tensors.is_stored(node));
    }

    let TaskScheduler { chooser, remarks, state, task, tensors, sharing, .. } = scheduler;
    if let Some(accepted) = Accepted::joined(sharing) {
        kernel::add(state, (index, &task), &tensors, accepted)?;
    }

    // Any of the task's kernels may be the one that shows in a profile, so each has all the remarks.
    let (remarks, kernels) = (remarks.into_sentences(), first_kernel..state.kernels.len());
    state.kernels[kernels.clone()]
        .iter_mut()
        .for_each(|kernel| kernel.remarks.clone_from(&remarks));
    state.decisions.extend(chooser.finish_task(kernels));
    Ok(())
}

impl TaskScheduler<'_, '_, '_> {
    fn is_generic(&self) -> bool {
        self.state.options.schedule == Schedule::Generic
    }

    /// The nodes that get a kernel whatever their structure, last first.
    fn required_nodes(&self) -> Vec<TensorId> {
        let task = &self.task;
        let read =
            task.outputs.iter().zip(&self.fused.outputs).filter(|(_, value)| value.is_some());
        let mut required: HashSet<_> = read.map(|(&node, _)| node).collect();
        required.extend(width::nodes_to_store(&self.fused.task));
        // Under the generic schedule, each node of a user's task has a kernel and a name.
        if self.is_generic() && self.fused.words.is_none() {
            for id in task.ids().rev() {
                let body = task.tensor(id).body.as_ref().filter(|_| required.contains(&id));
                required.extend(body.iter().flat_map(|body| body.loads()).map(|load| load.tensor));
            }
        }
        let scans = task.enclosing_scans();
        required.retain(|id| scans[id.0].is_none());
        task.ids()
            .rev()
            .filter(|id| required.contains(id) && !self.tensors.is_stored(*id))
            .collect()
    }

    /// Adds the kernel that writes `node`, or gives another node to store first.
    fn try_node(&mut self, node: TensorId, waiting: &[TensorId]) -> Result<Option<TensorId>> {
        let (task, is_empty) = (&self.task, self.task.tensor(node).ty.elements() == 0);
        let has_formula = task.ordered(node).is_none() || is_empty;
        let formula = match has_formula.then(|| inline(task, self.tensors.all(), node)).transpose()
        {
            Ok(formula) => formula,
            Err(first) => return Ok(Some(first)),
        };
        let split =
            formula.as_ref().and_then(|it| split_reduction::node_to_store(&self.partials, it));
        if split.is_some() && !is_empty {
            return Ok(split);
        }

        let position = task.outputs.iter().position(|&output| output == node);
        let value = position.and_then(|n| self.fused.outputs[n]);
        let output = self.state.output(task, node, value, self.factors.contains(&node));
        let only_basic = self.is_generic() || is_empty;
        for (number, entry) in self.templates.iter().enumerate() {
            if only_basic && !entry.is_basic {
                continue;
            }
            self.chooser.ask_for(0);
            let mut request = Request {
                task,
                node,
                formula: formula.as_ref(),
                options: self.state.options,
                device: self.state.device,
                output,
                tensors: &mut self.tensors,
                chooser: self.chooser,
                layout: None,
                remarks: Vec::new(),
            };
            let template = match (entry.build)(&mut request) {
                Ok(template) => template,
                Err(Declined::NoMatch) => continue,
                Err(Declined::Because(sentence)) => {
                    self.remarks.declined(number, node, sentence);
                    continue;
                }
                Err(Declined::StoreFirst(first)) => return Ok(Some(first)),
                Err(Declined::Failed(error)) => return Err(error),
            };
            self.remarks.accepted(number, waiting);
            request.remarks.drain(..).for_each(|sentence| self.remarks.add(sentence));
            let ((count, selection), mut templates) = (request.chooser.bodies(), vec![template]);
            for body in 1..count {
                request.chooser.ask_for(body);
                let other = (entry.build)(&mut request);
                templates.push(
                    other.map_err(|_| {
                        Error::bug("schedule", "a template declined its own choice")
                    })?,
                );
            }

            let row_major = Layout { dtype: output.dtype, order: None, is_product: false };
            let Layout { dtype, order, is_product } = request.layout.unwrap_or(row_major);
            let ty = TensorType::new(dtype, &task.tensor(node).ty.shape);
            let stored = match value.and_then(|value| self.state.tasks.in_place.get(&value)) {
                Some(&overwritten) => self.state.stored(overwritten),
                None => self.state.buffers.allocate(&ty, order.as_deref()),
            };
            self.state.values.extend(value.map(|value| (value, stored.clone())));
            self.tensors.set(node, stored);
            let partial_of = self.partials.iter().find(|it| it.node == node).map(|it| it.whole);
            let values = match formula {
                Some(formula) => vec![formula.value],
                None => templates[0].values().into_iter().cloned().collect(),
            };
            let accepted = Accepted {
                nodes: vec![node],
                partial_of,
                values,
                is_product,
                templates,
                selection,
            };
            if value.is_some() && self.fused.words.is_some() && accepted.can_share_launch() {
                self.sharing.push(accepted);
                return Ok(None);
            }
            return kernel::add(self.state, (self.index, task), &self.tensors, accepted)
                .map(|()| None);
        }
        Err(Error::bug("schedule", format!("no template takes `{}`", task.tensor(node).name)))
    }
}
