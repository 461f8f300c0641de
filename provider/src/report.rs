//! Says which nodes were left to ONNX Runtime, and why.

use indexmap::IndexMap;

use crate::claim::Reasons;
use crate::graph::Graph;

/// What has not been said yet, by the outputs of its graph. A model that has functions is offered
/// again once they are inlined, and only the last offer counts.
#[derive(Default)]
pub struct Report(IndexMap<Vec<String>, Vec<Left>>);

struct Left {
    operator: String,
    name: String,
    reason: String,
}

impl Report {
    pub fn set(&mut self, graph: &Graph, reasons: Reasons) {
        let left = reasons.into_iter().map(|(position, reason)| {
            let node = &graph.nodes[position].proto;
            let mut names = [&node.name].into_iter().chain(&node.output);
            let name = names.find(|name| !name.is_empty()).cloned().unwrap_or_default();
            Left { operator: node.op_type.clone(), name, reason }
        });
        self.0.insert(graph.outputs.clone(), left.collect());
    }

    /// One message for all that was left since the last call, if anything was.
    pub fn take(&mut self) -> Option<String> {
        let mut groups = IndexMap::<_, (Left, usize)>::new();
        for left in self.0.drain(..).flat_map(|(_, left)| left) {
            // Reasons that differ only in the names that they quote are the same.
            let reason: String = left.reason.split('`').step_by(2).collect();
            groups.entry((left.operator.clone(), reason)).or_insert((left, 0)).1 += 1;
        }
        let line = |(Left { operator, name, reason }, count): &(Left, usize)| match count {
            1 => format!("\n  {operator} (node `{name}`): {reason}"),
            _ => format!("\n  {operator} ({count} nodes, the first `{name}`): {reason}"),
        };
        let lines: String = groups.values().map(line).collect();
        (!lines.is_empty()).then(|| format!("kernym leaves these nodes to ONNX Runtime:{lines}"))
    }
}
