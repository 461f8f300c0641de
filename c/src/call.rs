//! The arguments of a run, and their checks.

use std::ffi::c_void;
use std::sync::{Arc, MutexGuard};

use kernym_runtime::manifest::{Manifest, Port, Sizes};
use kernym_runtime::{Address, KeyValueCache, LoadedModel, Session};

use crate::cache::kernym_cache;
use crate::pointer::array;
use crate::status::kernym_status::KERNYM_OUT_OF_RESOURCES;
use crate::status::{Failure, Result, invalid, lock};
use crate::tensor::{bytes_needed, dtype_code, kernym_tensor, shape_array};

/// The arguments of one run.
#[repr(C)]
pub struct kernym_call {
    /// One for each of the model's inputs, in its order. One that the cache holds is ignored.
    pub inputs: *const kernym_tensor,
    pub input_count: usize,
    /// One for each output. A run reads `data`, `bytes` and `on_gpu`, and sets the other fields.
    pub outputs: *mut kernym_tensor,
    pub output_count: usize,
    /// The state of a model that was compiled with a capacity. For any other model it is null.
    pub cache: *mut kernym_cache,
    /// CUDA: a `cudaStream_t` of the GPU's primary context to run on. If it is null, the run has
    /// finished when it returns. For the default stream, pass `cudaStreamLegacy`.
    pub stream: *mut c_void,
    /// If it is not null, it gives the memory for each output whose `data` is null, once the shapes
    /// are known. The run stores that in `data` and `bytes`. It must not call this library.
    pub allocate: Option<
        unsafe extern "C" fn(context: *mut c_void, output: usize, bytes: usize) -> *mut c_void,
    >,
    /// The first argument of `allocate`.
    pub context: *mut c_void,
}

/// A call whose counts, types and shapes suit its model.
pub(crate) struct CheckedCall<'a> {
    call: &'a kernym_call,
    model: &'a LoadedModel,
    inputs: Vec<(&'a Port, &'a kernym_tensor, Vec<usize>)>,
    outputs: Vec<(&'a Port, &'a mut kernym_tensor, Vec<usize>)>,
    pub sizes: Arc<Sizes>,
    pub cache: Option<MutexGuard<'a, KeyValueCache>>,
}

impl kernym_call {
    /// Works out the sizes of the run. It needs the crate's contract, and `session` must be one of
    /// `model`'s.
    pub(crate) unsafe fn check<'a>(
        &'a self,
        model: &'a LoadedModel,
        session: &mut Session,
    ) -> Result<CheckedCall<'a>> {
        let manifest = model.manifest();
        let [input_ports, output_ports] = manifest.callers_ports();
        check_count("input", self.input_count, &input_ports)?;
        check_count("output", self.output_count, &output_ports)?;
        // SAFETY: the contract.
        let (given, results, cache) = unsafe {
            let given = array(self.inputs, self.input_count, "inputs")?;
            (given, array(self.outputs, self.output_count, "outputs")?, self.cache.as_ref())
        };
        let (given_range, results_range) = (given.as_ptr_range(), results.as_ptr_range());
        if given_range.start < results_range.end && results_range.start < given_range.end {
            return Err(invalid("the arrays `inputs` and `outputs` overlap"));
        }
        if cache.is_none() && manifest.cache.is_some() {
            return Err(invalid("`cache` is null, but the model was compiled with a capacity"));
        }
        let cache = cache.map(|cache| lock(&cache.0, "cache")).transpose()?;

        let mut inputs = Vec::from_iter(input_ports.into_iter().zip(given));
        if let Some(taken) = cache.as_ref().map(|cache| cache.step_inputs(manifest)) {
            inputs.retain(|(port, _)| taken.iter().any(|it| it.name == port.name));
        }
        let shapes = inputs.iter().map(|(port, tensor)| tensor.shape_for(port));
        let shapes = shapes.collect::<Result<Vec<_>>>()?;
        let sizes = match &cache {
            Some(cache) => cache.next_sizes(manifest, &shapes)?,
            None => {
                session.set_input_shapes(&shapes)?;
                session.sizes()?
            }
        };
        let inputs = inputs.into_iter().zip(shapes).map(|((port, it), shape)| (port, it, shape));
        let outputs = output_ports.into_iter().zip(KeyValueCache::output_shapes(manifest, &sizes));
        // SAFETY: the contract. The array is not null, and is apart from that of the inputs.
        let outputs = outputs
            .enumerate()
            .map(|(index, (port, shape))| (port, unsafe { &mut *self.outputs.add(index) }, shape));
        Ok(CheckedCall {
            call: self,
            model,
            inputs: inputs.collect(),
            outputs: outputs.collect(),
            sizes,
            cache,
        })
    }
}

fn check_count(kind: &str, given: usize, ports: &[&Port]) -> Result<()> {
    if given == ports.len() {
        return Ok(());
    }
    let names = Vec::from_iter(ports.iter().map(|port| &port.name));
    Err(invalid(format!("`{kind}_count` is {given}, but the model's {kind}s are {names:?}")))
}

/// The memory that a run uses for one port.
struct Span<'a> {
    port: &'a Port,
    address: Address,
    bytes: usize,
    is_output: bool,
}

impl Span<'_> {
    fn range(&self) -> (u64, u64) {
        let (Address::Host(start) | Address::Gpu(start)) = self.address;
        (start, start.saturating_add(self.bytes as u64))
    }

    /// An output may be the very input that it shares a buffer with.
    fn clashes_with(&self, other: &Self) -> bool {
        let ((start, end), (other_start, other_end)) = (self.range(), other.range());
        let is_in_place = self.is_output != other.is_output
            && self.port.buffer == other.port.buffer
            && start == other_start;
        start.max(other_start) < end.min(other_end) && !is_in_place
    }
}

impl CheckedCall<'_> {
    /// Sets each output's type and shape.
    fn describe_outputs(&mut self) {
        for (port, tensor, shape) in &mut self.outputs {
            tensor.dtype = dtype_code(port.dtype);
            (tensor.rank, tensor.shape) = (shape.len(), shape_array(shape));
        }
    }

    /// Sets each output's type and shape, and its `bytes` to what it needs.
    pub(crate) fn size_outputs(&mut self) -> Result<()> {
        if self.model.manifest().finds_output_shapes() {
            return Err(invalid(
                "the shapes of this model's outputs depend on data; give the run `allocate`, or \
                 buffers that are large enough",
            ));
        }
        self.describe_outputs();
        for (port, tensor, shape) in &mut self.outputs {
            tensor.bytes = bytes_needed(port, shape)?;
        }
        Ok(())
    }

    pub(crate) fn input_addresses(&self) -> Result<Vec<Address>> {
        let inputs = self.inputs.iter();
        inputs.map(|(port, it, shape)| Ok(it.memory_for(self.model, port, shape)?.0)).collect()
    }

    /// Replaces the outputs' shapes with those that the run has found.
    pub(crate) fn set_output_shapes(&mut self, shapes: &[Vec<usize>]) {
        self.outputs.iter_mut().zip(shapes).for_each(|(output, shape)| output.2.clone_from(shape));
    }

    fn allocate_outputs(&mut self) -> Result<()> {
        let Some(allocate) = self.call.allocate else { return Ok(()) };
        for (index, (port, tensor, shape)) in self.outputs.iter_mut().enumerate() {
            let bytes = bytes_needed(port, shape)?;
            if tensor.data.is_null() && bytes > 0 {
                // SAFETY: the crate's contract, which `check` was given.
                tensor.data = unsafe { allocate(self.call.context, index, bytes) };
                if tensor.data.is_null() {
                    let message = format!("`allocate` gave no memory for {:?}", port.name);
                    return Err(Failure(KERNYM_OUT_OF_RESOURCES, message));
                }
                tensor.bytes = bytes;
            }
        }
        Ok(())
    }

    /// Describes the outputs and gives their addresses, if each has room and no tensor is
    /// overwritten by another.
    pub(crate) fn output_addresses(&mut self) -> Result<Vec<Address>> {
        self.describe_outputs();
        self.allocate_outputs()?;
        let inputs = self.inputs.iter().map(|(port, it, shape)| (*port, &**it, shape, false));
        let outputs = self.outputs.iter().map(|(port, it, shape)| (*port, &**it, shape, true));
        let spans = inputs.chain(outputs).map(|(port, tensor, shape, is_output)| {
            let (address, bytes) = tensor.memory_for(self.model, port, shape)?;
            Ok(Span { port, address, bytes, is_output })
        });
        let spans = spans.collect::<Result<Vec<_>>>()?;
        let manifest = self.model.manifest();
        for (index, written) in spans.iter().enumerate() {
            if !written.is_output && !is_updated_in_place(manifest, written.port) {
                continue;
            }
            let mut others = spans[..index].iter().chain(&spans[index + 1..]);
            if let Some(other) = others.find(|other| written.clashes_with(other)) {
                let (name, other) = (&written.port.name, &other.port.name);
                return Err(invalid(format!("{name:?} is written, and overlaps {other:?}")));
            }
        }
        Ok(spans[self.inputs.len()..].iter().map(|span| span.address).collect())
    }
}

fn is_updated_in_place(manifest: &Manifest, input: &Port) -> bool {
    manifest.outputs.iter().any(|output| output.buffer == input.buffer)
        && manifest.kernels.iter().any(|kernel| kernel.writes.contains(&input.buffer))
}
