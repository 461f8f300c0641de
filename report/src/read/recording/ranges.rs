//! What the name of a range on the host says about the work inside it.

use super::host::Source;
use super::inductor::marked_launch;

#[derive(Clone, Copy)]
pub(super) enum Meaning<'n> {
    /// `kernym.annotate` gives a module's whole path, in the forward pass or the backward pass.
    Module {
        path: &'n str,
        is_backward: bool,
    },
    /// Kineto gives a module's class and a number, such as `Linear_3`.
    Class(&'n str),
    /// Any other range of the user's.
    Range(&'n str),
    Phase(&'n str),
    /// One launch of a graph that Inductor compiled, with its layer.
    Marker(&'n str),
    /// Autograd evaluates one node of the backward graph.
    BackwardNode,
    Optimizer,
    Collective,
    /// An operator, or a framework's own range. It says nothing about the layer.
    Other,
}

/// PyTorch's own annotations, which wrap a model and are no part of it.
const WRAPPERS: [&str; 6] = [
    "DistributedDataParallel.forward",
    "FullyShardedDataParallel.",
    "Torch-Compiled Region",
    "## Call CompiledFxGraph",
    "CompiledFunction",
    "enumerate(DataLoader)",
];

pub(super) fn meaning(name: &str, source: Source) -> Meaning<'_> {
    let after = |prefix: &str| name.strip_prefix(prefix).map(str::trim).filter(|it| !it.is_empty());
    if source == Source::Call {
        Meaning::Other
    } else if let Some(path) = after("module: ") {
        Meaning::Module { path, is_backward: false }
    } else if let Some(path) = after("backward: ") {
        Meaning::Module { path, is_backward: true }
    } else if let Some(class) = after("nn.Module: ") {
        Meaning::Class(class)
    } else if let Some(phase) = after("phase: ") {
        Meaning::Phase(phase)
    } else if let Some((_, layer)) = marked_launch(name) {
        Meaning::Marker(layer)
    } else if name.starts_with("autograd::engine::evaluate_function") {
        Meaning::BackwardNode
    } else if name.starts_with("Optimizer.") {
        Meaning::Optimizer
    } else if is_collective(name) {
        Meaning::Collective
    } else if source == Source::Annotation
        // Libraries name their ranges for their functions, as `cub::DeviceScan` and `FSDP::` do.
        && !(name.is_empty() || name.contains("::"))
        && !WRAPPERS.iter().any(|wrapper| name.starts_with(wrapper))
    {
        Meaning::Range(name)
    } else {
        Meaning::Other
    }
}

/// Whether a kernel or a range with this name communicates with other ranks.
pub(in crate::read) fn is_collective(name: &str) -> bool {
    let name = name.strip_prefix("void ").unwrap_or(name);
    ["nccl", "rccl", "gloo:", "c10d::", "_c10d_functional::", "record_param_comms"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}
