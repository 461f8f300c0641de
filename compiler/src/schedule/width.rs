//! Keeps each kernel within what a GPU can launch, and what compiles quickly.

use std::collections::BTreeSet;

use crate::dsl::{Task, TensorId};

/// CUDA gives a kernel 4 KB of parameters: a pointer for each tensor, and one for its faults.
pub(super) const MAX_GPU_OPERANDS: usize = 4096 / size_of::<u64>() - 1;
/// The most inputs and inlined nodes in one kernel. It leaves room for a template's own weights.
const MAX_TENSORS: usize = 448;

/// The nodes to store so that no kernel spans too many tensors, as a Concat of thousands would.
pub(super) fn nodes_to_store(task: &Task) -> Vec<TensorId> {
    let (scans, mut stored) = (task.enclosing_scans(), Vec::new());
    if task.tensors.len() <= MAX_TENSORS {
        return stored;
    }
    // For each tensor, all that a kernel takes on by reading it.
    let mut spans: Vec<BTreeSet<TensorId>> = Vec::new();
    for id in task.ids() {
        let loads = task.tensor(id).body.iter().flat_map(|body| body.loads());
        let operands: BTreeSet<_> = loads.map(|load| load.tensor).collect();
        let span = |spans: &[BTreeSet<TensorId>]| -> BTreeSet<_> {
            operands.iter().flat_map(|operand| &spans[operand.0]).copied().chain([id]).collect()
        };
        while span(&spans).len() > MAX_TENSORS {
            let can_store = |node: &&TensorId| spans[node.0].len() > 1 && scans[node.0].is_none();
            let widest = operands.iter().filter(can_store).max_by_key(|node| spans[node.0].len());
            let Some(&widest) = widest else { break };
            spans[widest.0] = [widest].into();
            stored.push(widest);
        }
        spans.push(span(&spans));
    }
    stored
}
