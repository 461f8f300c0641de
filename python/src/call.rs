//! A program at one set of shapes, which runs on bare addresses.
//!
//! `torch.compile` passes every weight in every call. Reading a DLPack capsule for each would take
//! longer than many models run, and dynamo's guards have already checked their types and shapes.

use kernym::Sizes;
use kernym_runtime::Address;
use kernym_runtime::manifest::Port;
use pyo3::prelude::*;

use crate::error::refuse;
use crate::program::Program;
use crate::trace::Tracer;

#[pyclass(frozen, module = "kernym._native")]
pub struct Call {
    program: Py<Program>,
    sizes: Sizes,
    /// For each input and then each output, whether it is on the GPU.
    on_gpu: Vec<bool>,
}

#[pymethods]
impl Call {
    /// Raises [`SizeError`](crate::error::SizeError) if compiling for these shapes might help.
    #[new]
    fn new(program: Py<Program>, shapes: Vec<Vec<usize>>, on_gpu: Vec<bool>) -> PyResult<Self> {
        let sizes = program.get().sizes_for(&shapes)?;
        if on_gpu.contains(&true) && program.get().model.gpu().is_none() {
            return Err(refuse("a tensor is on the GPU, but the graph was compiled for the CPU"));
        }
        Ok(Self { program, sizes, on_gpu })
    }

    #[getter]
    fn output_shapes(&self) -> Vec<Vec<usize>> {
        self.sizes.outputs.clone()
    }

    /// For each output, the input whose memory the kernels overwrite with it, if there is one.
    #[getter]
    fn overwritten(&self) -> Vec<Option<usize>> {
        let manifest = self.program.get().model.manifest();
        let is_written =
            |port: &Port| manifest.kernels.iter().any(|it| it.writes.contains(&port.buffer));
        let input = |output: &Port| {
            let shared = manifest.inputs.iter().position(|input| input.buffer == output.buffer);
            shared.filter(|_| is_written(output))
        };
        manifest.outputs.iter().map(input).collect()
    }

    /// Takes the address of each input and then of each output. The caller must keep a tensor of
    /// the right type and shape at each, as [`Session::run_on`](kernym::Session::run_on) requires.
    fn run(
        &self,
        py: Python<'_>,
        addresses: Vec<u64>,
        stream: Option<usize>,
        tracer: Option<&Bound<'_, Tracer>>,
    ) -> PyResult<()> {
        let place = |(&address, &on_gpu): (&u64, &bool)| {
            if on_gpu { Address::Gpu(address) } else { Address::Host(address) }
        };
        let addresses: Vec<_> = addresses.iter().zip(&self.on_gpu).map(place).collect();
        let (inputs, outputs) = addresses.split_at(self.sizes.inputs.len().min(addresses.len()));
        let tensors = kernym::Lent { inputs, outputs, stream };
        // SAFETY: the caller's promise. This class is private to the package.
        unsafe {
            self.program.get().run_on(
                py,
                tensors,
                [&self.sizes.inputs, &self.sizes.outputs],
                tracer,
            )
        }
    }
}

/// Whether one of the ranges that are `written` overlaps any other.
#[pyfunction]
pub fn any_overlap(starts: Vec<u64>, lengths: Vec<u64>, written: Vec<bool>) -> bool {
    let mut ranges: Vec<_> = starts.into_iter().zip(lengths).zip(written).collect();
    ranges.retain(|&((_, length), _)| length > 0);
    ranges.sort_unstable();
    let (mut any_end, mut written_end) = (0, 0);
    ranges.into_iter().any(|((start, length), is_written)| {
        let overlaps = start < if is_written { any_end } else { written_end };
        any_end = any_end.max(start + length);
        written_end = written_end.max(if is_written { start + length } else { 0 });
        overlaps
    })
}
