//! Says which nodes were left to ONNX Runtime, and why.

use indexmap::{IndexMap, IndexSet};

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
        let mut groups = IndexMap::<String, Vec<Left>>::new();
        for left in self.0.drain(..).flat_map(|(_, left)| left) {
            // Reasons that differ only in their names and their numbers are the same.
            let unquoted = left.reason.split('`').step_by(2).flat_map(str::chars);
            groups.entry(unquoted.filter(|c| c.is_alphabetic()).collect()).or_default().push(left);
        }
        let lines: String = groups.values().map(|group| line(group)).collect();
        (!lines.is_empty()).then(|| format!("kernym leaves these nodes to ONNX Runtime:{lines}"))
    }
}

fn line(group: &[Left]) -> String {
    let operators = IndexSet::<_>::from_iter(group.iter().map(|left| &*left.operator));
    let (operators, Left { name, reason, .. }) = (Vec::from_iter(operators).join(", "), &group[0]);
    match group.len() {
        1 => format!("\n  {operators} (node `{name}`): {reason}"),
        count => format!("\n  {operators} ({count} nodes, the first `{name}`): {reason}"),
    }
}
