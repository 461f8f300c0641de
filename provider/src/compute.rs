//! Runs a part as the node that ONNX Runtime has fused it into.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;

use kernym::client::onnx::ValueInfoProto;
use kernym::{Lent, Session};
use ort_sys::{OrtKernelContext, OrtNode, OrtStatusPtr};

use crate::abi::{ComputeTable, VERSION};
use crate::api::{Result, failure, get, guard, list, ort};
use crate::graph::names;
use crate::program::{Program, tracer};
use crate::tensor::{Memory, View};
use crate::{cancel, gpu};

/// ONNX Runtime sees only the table.
#[repr(C)]
pub struct FusedNode {
    table: ComputeTable,
    program: Program,
    /// For each of the part's inputs and outputs, its position among the node's.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// The position of each of the node's inputs, which may include constants.
    by_name: HashMap<String, usize>,
    /// The address of its provider.
    provider: usize,
}

impl FusedNode {
    /// # Safety
    ///
    /// `node` must be valid.
    pub unsafe fn new(node: *const OrtNode, program: Program, provider: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (inputs, outputs) = unsafe {
            let inputs = names(&list!(Node_GetNumInputs, Node_GetInputs, node)?)?;
            (inputs, names(&list!(Node_GetNumOutputs, Node_GetOutputs, node)?)?)
        };
        let own = program.part().graph().clone();
        if outputs.len() != own.output.len() {
            return Err(failure(format!("a fused node has unexpected outputs: {outputs:?}")));
        }
        Ok(Self {
            table: ComputeTable { version: VERSION, create_state, compute, release_state },
            inputs: positions(&own.input, &inputs)?,
            outputs: positions(&own.output, &outputs)?,
            by_name: inputs.into_iter().zip(0..).collect(),
            program,
            provider,
        })
    }

    /// # Safety
    ///
    /// `context` must be that of a call of this node.
    unsafe fn run(&self, context: *mut OrtKernelContext) -> Result<()> {
        // SAFETY: the caller's promise.
        let input = |&at: &usize| unsafe { View::of(get!(KernelContext_GetInput(context, at))?) };
        let inputs = self.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        let shapes = Vec::from_iter(inputs.iter().map(|view| &view.shape[..]));
        // SAFETY: a node is called within a run of its provider's.
        let is_cancelled = unsafe { cancel::flag(self.provider) };
        let constant = |name: &str| match self.by_name.get(name) {
            // SAFETY: an input lasts for this call, and nothing writes to a constant.
            Some(at) => unsafe { gpu::contents(&input(at)?) },
            None => Ok(None),
        };
        let (variant, mut session) = self.program.session_for(&shapes, &constant, &is_cancelled)?;

        let (manifest, gpu, sizes) =
            (variant.model.manifest(), variant.model.gpu(), session.sizes()?);
        let ports = manifest.inputs.iter().zip(&sizes.inputs).zip(&inputs);
        let read = ports.map(|((port, shape), view)| view.address(port, shape, gpu));
        let read = read.collect::<Result<Vec<_>>>()?;
        let ports = manifest.outputs.iter().zip(&sizes.outputs).zip(&self.outputs);
        let written = ports.map(|((port, shape), &at)| {
            let lengths = Vec::from_iter(shape.iter().map(|&length| length as i64));
            // SAFETY: the caller's promise.
            let view = unsafe {
                View::of(get!(KernelContext_GetOutput(context, at, lengths.as_ptr(), shape.len()))?)
            };
            view?.address(port, shape, gpu)
        });
        let written = written.collect::<Result<Vec<_>>>()?;
        if let Some(Memory::Gpu(gpu)) = inputs.first().map(|view| view.memory) {
            // SAFETY: the caller's promise. The stream is another provider's for this GPU, or null.
            unsafe {
                let stream = get!(KernelContext_GetGPUComputeStream(context))?;
                gpu::allocator(gpu)?.wait_for(stream.expose_provenance())?;
            }
        }

        let tensors = Lent { inputs: &read, outputs: &written, stream: None };
        // SAFETY: each tensor has its port's type and shape, and lasts for this call. ONNX Runtime
        // gives a node's outputs memory of their own, and the run has finished when this returns.
        let run = |it: &mut Session| unsafe { it.run_on_until(tensors, &mut { is_cancelled }) };
        let result = session.with_threads(
            // SAFETY: the caller's promise.
            |count, task| unsafe { parallel_for(context, count, task) },
            |session| match tracer() {
                Some(tracer) => tracer.record(session, run),
                None => run(session),
            },
        );
        variant.give_back(session);
        result.map_err(|error| match error {
            kernym_runtime::Error::Interrupted => failure("the run's terminate flag was set"),
            error => error.into(),
        })
    }
}

fn positions(values: &[ValueInfoProto], names: &[String]) -> Result<Vec<usize>> {
    let position = |value: &ValueInfoProto| {
        let missing = || failure(format!("a fused node lacks the tensor `{}`", value.name));
        names.iter().position(|name| *name == value.name).ok_or_else(missing)
    };
    values.iter().map(position).collect()
}

/// Calls `task` up to `count` times on the session's intra-op threads.
unsafe fn parallel_for(context: *const OrtKernelContext, count: usize, task: &(dyn Fn() + Sync)) {
    unsafe extern "C" fn call(task: *mut c_void, _index: usize) {
        // SAFETY: it is the reference below, which outlives the loop.
        unsafe { (*task.cast::<&(dyn Fn() + Sync)>())() }
    }
    let data = ptr::from_ref(&task).cast_mut().cast();
    // SAFETY: the context is that of the current call. If this fails, the caller works alone.
    let _ = unsafe { ort!(KernelContext_ParallelFor(context, call, count, 0, data)) };
}

unsafe extern "C" fn create_state(
    node: *mut ComputeTable,
    _context: *mut c_void,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: the interface. The node itself holds all the state.
    unsafe { state.write(node.cast()) };
    OrtStatusPtr::default()
}

unsafe extern "C" fn compute(
    node: *mut ComputeTable,
    _state: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: the interface, and the table is the start of a `FusedNode`.
    guard(|| unsafe { (*node.cast::<FusedNode>()).run(context) })
}

extern "C" fn release_state(_node: *mut ComputeTable, _state: *mut c_void) {}
