//! Where a kernel came from.

use serde::{Deserialize, Serialize};

/// A node of the model or program as its author wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The node's position in the source's node list.
    pub index: usize,
    /// The node's own name, which may be empty.
    pub name: String,
    /// The node's operator, as the source spells it.
    pub op: String,
    /// The path of the module that the node belongs to; empty for the root.
    #[serde(default)]
    pub layer: String,
    /// The author's `file:line`, where the source records one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
}

/// A source node that no kernel computes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removed {
    /// The node.
    #[serde(flatten)]
    pub source: Source,
    /// Why it needs no kernel.
    pub reason: String,
}
