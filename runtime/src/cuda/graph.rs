//! A CUDA graph that launches all the kernels of a run, or of one stretch of it.

use cudarc::driver::sys::{
    self, CUgraph, CUgraphDependencyType, CUgraphEdgeData, CUgraphExec, CUgraphNode,
};

use super::device::{Device, Owned};
use super::driver::{During, output};
use super::function::{Call, Function};
use super::stream::Stream;
use crate::error::Result;
use crate::order::StreamSchedule;

/// An edge that lets the next kernel start once every block of the previous one has signalled that
/// it may.
const PROGRAMMATIC_EDGE: CUgraphEdgeData = CUgraphEdgeData {
    from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
    to_port: 0,
    type_: CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
    reserved: [0; 5],
};

pub(super) struct Graph {
    executable: Owned<CUgraphExec>,
    /// Each kernel's node in `_source`, by which the driver finds it in the executable.
    nodes: Vec<CUgraphNode>,
    /// What each node of the executable launches now.
    calls: Vec<Call>,
    _source: Owned<CUgraph>,
}

// SAFETY: nodes belong to their graph, not to a thread.
unsafe impl Send for Graph {}

impl Graph {
    /// Gives the graph the same dependencies as `order` gives its streams, so that one memory plan
    /// is valid for both. With `overlaps`, a kernel that can start early gets a programmatic edge.
    ///
    /// The kernels are those from `first` on. Nodes are added one by one. Capturing a stream would fail if another thread synchronised.
    pub(super) fn new(
        device: &Device,
        functions: &[Vec<Function>],
        calls: &[Call],
        (order, first): (&StreamSchedule, usize),
        overlaps: bool,
    ) -> Result<Self> {
        let overlaps = overlaps && order.streams.len() == 1;
        // SAFETY: the two functions are a pair.
        let graph = unsafe { device.own(|g| sys::cuGraphCreate(g, 0), sys::cuGraphDestroy) }
            .during("create a graph")?;
        let mut nodes: Vec<CUgraphNode> = Vec::new();
        for ((bodies, call), slot) in functions.iter().zip(calls).zip(&order.slots[first..]) {
            let function = &bodies[call.body];
            let follows = slot.follows.and_then(|step| step.checked_sub(first));
            let overlapped = follows.filter(|_| overlaps && function.placement.can_start_early);
            let finished = follows.iter().filter(|_| overlapped.is_none()).chain(&slot.awaits);
            let after: Vec<_> = finished.map(|&step| nodes[step]).collect();
            let first = after.first().map_or(std::ptr::null(), |_| after.as_ptr());
            let launch = function.node(call)?;
            // SAFETY: `after` holds nodes of this graph, and the driver copies the parameters.
            let node = unsafe {
                output(|n| {
                    sys::cuGraphAddKernelNode_v2(n, graph.get(), first, after.len(), &launch)
                })
            };
            let node = node.during(format_args!("add {} to a graph", function.symbol()))?;
            if let Some(last) = overlapped {
                // SAFETY: both nodes are this graph's, and the driver copies the edge.
                unsafe {
                    sys::cuGraphAddDependencies_v2(
                        graph.get(),
                        &nodes[last],
                        &node,
                        &PROGRAMMATIC_EDGE,
                        1,
                    )
                }
                .during(format_args!("let {} start early", function.symbol()))?;
            }
            nodes.push(node);
        }
        // SAFETY: the two functions are a pair.
        let executable = unsafe {
            let instantiate = |exec| sys::cuGraphInstantiateWithFlags(exec, graph.get(), 0);
            device.own(instantiate, sys::cuGraphExecDestroy)
        };
        let executable = executable.during("instantiate a graph")?;
        let mut own = Vec::from_iter(calls.iter().map(|_| Call::default()));
        own.iter_mut().zip(calls).for_each(|(own, call)| own.copy_from(call));
        Ok(Self { executable, nodes, calls: own, _source: graph })
    }

    /// How many nodes would change their function to launch `calls`. It is `None` if that needs
    /// other edges or other clusters, which an executable graph cannot be given.
    pub(super) fn distance(&self, functions: &[Vec<Function>], calls: &[Call]) -> Option<usize> {
        let mut changes = 0;
        for ((old, new), bodies) in self.calls.iter().zip(calls).zip(functions) {
            if old.body != new.body {
                changes += 1;
                if bodies[old.body].placement != bodies[new.body].placement {
                    return None;
                }
            }
        }
        Some(changes)
    }

    /// Updates the nodes that differ from `calls`, which must have a [`distance`](Self::distance).
    /// Launches in flight keep the old ones. If the driver refuses a node, that one is unchanged.
    pub(super) fn update(&mut self, functions: &[Vec<Function>], calls: &[Call]) -> Result<()> {
        for (step, (old, new)) in self.calls.iter_mut().zip(calls).enumerate() {
            if old == new {
                continue;
            }
            let function = &functions[step][new.body];
            let (node, launch) = (self.nodes[step], function.node(new)?);
            // SAFETY: the node is this graph's, and the driver copies the parameters.
            unsafe { sys::cuGraphExecKernelNodeSetParams_v2(self.executable.get(), node, &launch) }
                .during(format_args!("update {} in a graph", function.symbol()))?;
            old.copy_from(new);
        }
        Ok(())
    }

    /// Sends updated nodes to the GPU, which the next launch would otherwise do before its first kernel.
    pub(super) fn upload(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive, and no kernel runs.
        unsafe { sys::cuGraphUpload(self.executable.get(), stream.handle()) }
            .during("upload a graph")
    }

    /// # Safety
    ///
    /// The functions must be alive, and it must be safe to launch each of them.
    pub(super) unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuGraphLaunch(self.executable.get(), stream.handle()) }
            .during("launch a graph")
    }
}
