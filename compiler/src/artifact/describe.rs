//! Makes a plan's manifest. Open sizes have their example values there.

use kernym_format::manifest::{self, Manifest, Port};

use super::open::describe_open;
use crate::device::Target;
use crate::graph::ValueId;
use crate::plan::{Exposed, Plan};
use crate::schedule::{BufferId, Lowered};
use crate::size::Size;

pub(super) fn describe(
    plan: &Plan,
    lowered: &[Lowered],
    buffers: Vec<manifest::Buffer>,
    more_outputs: Vec<Exposed>,
) -> Manifest {
    let (graph, scheduled) = (&plan.tasks.graph, &plan.scheduled);
    let exposed = |((name, &value), &buffer): ((&String, &ValueId), &BufferId)| Exposed {
        name: name.clone(),
        ty: graph[value].ty.clone(),
        buffer,
    };
    let inputs: Vec<_> = graph.inputs.iter().zip(&scheduled.inputs).map(exposed).collect();
    let outputs = graph.outputs.iter().zip(&scheduled.outputs).map(exposed);
    let outputs: Vec<_> = outputs.chain(more_outputs).collect();
    let port = |Exposed { name, ty, buffer }: &Exposed| Port {
        name: name.clone(),
        dtype: ty.dtype,
        shape: ty.shape.iter().map(|size| size.example()).collect(),
        buffer: buffer.0,
        index_bound: scheduled.index_bounds.get(buffer).copied(),
        fixed_bytes: None,
    };
    let input = |port: Port| Port {
        fixed_bytes: plan.model.bound_inputs.get(&port.name).map(|fixed| fixed.bytes().to_vec()),
        ..port
    };
    let kernels = plan.kernels().iter().zip(&scheduled.kernels).map(|(name, kernel)| {
        let body = kernel.body(Size::at_example);
        manifest::Kernel {
            info: name.clone(),
            body,
            reads: kernel.reads.iter().map(|buffer| buffer.0).collect(),
            writes: kernel.workspace.iter().chain(&kernel.writes).map(|buffer| buffer.0).collect(),
            launch: lowered[body].function.launch,
            faults: lowered[body].faults.clone(),
        }
    });
    Manifest {
        format: manifest::FORMAT,
        machine: plan.options.target.machine(),
        precision: plan.options.precision,
        schedule: plan.options.schedule,
        dims: plan.model.dims.iter().map(|(name, size)| (name.clone(), size.example())).collect(),
        inputs: inputs.iter().map(port).map(input).collect(),
        outputs: outputs.iter().map(port).collect(),
        takes_unaligned: matches!(plan.options.target, Target::Cpu(_)),
        cache: graph.cache.clone(),
        buffers,
        kernels: kernels.collect(),
        tensor_maps: (lowered.iter().map(|it| it.function.tensor_maps.clone()).enumerate())
            .filter(|(_, maps)| !maps.is_empty())
            .collect(),
        merging_bodies: (0..lowered.len())
            .filter(|&it| lowered[it].function.directives.merges)
            .collect(),
        open: (plan.model.is_open() || plan.model.has_steps()).then(|| {
            describe_open(
                plan,
                lowered,
                [&inputs, &outputs].map(|ports| ports.iter().map(|it| &it.ty).collect()),
            )
        }),
        removed: plan.removed(),
        digests: Default::default(),
    }
}
