//! Finds the scatters that can write into the caller's own tensor, such as a decoder's cache.
//!
//! An output that is declared to update an input may be a chain of scatters that starts at that
//! input. If nothing needs a version of the tensor once the next one is written, they can all be one
//! buffer. Each scatter then writes only its updates.

use std::collections::HashMap;

use petgraph::graph::{DiGraph, NodeIndex};

use super::compose::FusedTask;
use crate::dsl::{Expr, Index, Ordered};
use crate::graph::{Graph, ValueId};

/// For each scatter that writes in place, the value that it overwrites.
pub(super) fn find(
    graph: &Graph,
    tasks: &DiGraph<FusedTask, ValueId>,
    writers: &HashMap<ValueId, NodeIndex>,
    stored_outputs: &[ValueId],
) -> HashMap<ValueId, ValueId> {
    let mut last_readers = HashMap::new();
    for index in tasks.node_indices() {
        last_readers.extend(tasks[index].inputs.iter().map(|&input| (input, index)));
    }
    let overwritten = |value: ValueId| {
        let writer = *writers.get(&value)?;
        let base = scatter_base(&tasks[writer], value)?;
        (last_readers[&base] == writer && !stored_outputs.contains(&base)).then_some(base)
    };
    let mut in_place = HashMap::new();
    for (output, input) in &graph.updates {
        let last = stored_outputs[graph.outputs.get_index_of(output).expect("it is an output")];
        let chain: Vec<_> = std::iter::successors(Some(last), |&it| overwritten(it)).collect();
        if chain.last() == Some(&graph.inputs[input]) {
            in_place.extend(chain.windows(2).map(|pair| (pair[0], pair[1])));
        }
    }
    in_place
}

/// If `value` is a scatter into an input of its task, which reads that for nothing else, the input.
fn scatter_base(
    FusedTask { task, inputs, outputs, .. }: &FusedTask,
    value: ValueId,
) -> Option<ValueId> {
    let result = task.outputs[outputs.iter().position(|&output| output == Some(value))?];
    let Ordered::Scatter(scatter) = task.ordered(result)? else { return None };
    let base = scatter.base.as_load().filter(|load| load.guards.is_empty())?;
    let ty = &task.tensor(result).ty;
    let is_whole = task.tensor(base.tensor).ty == *ty
        && base.index.iter().cloned().eq(ty.axes().into_iter().map(Index::from));
    let others =
        task.ids().filter(|&id| id != result).filter_map(|id| task.tensor(id).body.as_ref());
    let mut loads = others.chain(&scatter.target).chain([&scatter.update]).flat_map(Expr::loads);
    let position = task.inputs().position(|input| input == base.tensor)?;
    (is_whole && loads.all(|load| load.tensor != base.tensor)).then(|| inputs[position])
}
