//! The numbers of a manifest at one value of each open dimension.
//!
//! Validation checks a manifest at its example. What the runtime relies on is checked again here
//! for every other size: ports fit their buffers, weights keep their size, and launches are possible.

use super::validate::{Checked, MAX_BYTES, check_launch, ensure};
use super::{Kernel, Launch, Manifest, Open, OpenBody, OpenKernel, Port, Shaped, SizeId, Work};

/// The shapes, buffers and launches of one run. [`Manifest::sizes_for`] gives them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sizes {
    /// The value of each of [`Open::dims`].
    pub dims: Vec<usize>,
    /// The shape of each input.
    pub inputs: Vec<Vec<usize>>,
    /// The shape of each output.
    pub outputs: Vec<Vec<usize>>,
    /// The bytes of each buffer.
    pub buffers: Vec<u64>,
    /// For each kernel, the position in [`Manifest::bodies`] of the body to launch, and its launch.
    pub launches: Vec<(usize, Launch)>,
    /// The value of each of [`Open::found`].
    pub(super) found: Vec<i64>,
    /// The value of each of [`Open::formulas`].
    pub(super) values: Vec<i64>,
}

impl Sizes {
    /// Evaluates `open`, whose indices must be valid. `values` are those of its formulas at `dims`.
    /// If it has steps, only the inputs are checked now, and the rest as a run reaches it.
    pub(super) fn new(
        manifest: &Manifest,
        open: &Open,
        dims: Vec<usize>,
        values: Vec<i64>,
    ) -> Checked<Self> {
        let ((inputs, outputs, launches), is_final) = (Default::default(), open.steps.is_empty());
        let buffers = open.buffers.iter().map(|id| values[id.0].max(0).cast_unsigned()).collect();
        let mut sizes =
            Self { dims, inputs, outputs, buffers, launches, found: open.found_examples(), values };
        if is_final {
            (0..open.buffers.len())
                .try_for_each(|buffer| sizes.size_buffer(manifest, open, buffer))?;
            let total = sizes.buffers.iter().copied().fold(0, u64::saturating_add);
            ensure!(total <= MAX_BYTES, "its buffers are impossibly large");
        }
        for (port, ids) in manifest.inputs.iter().zip(&open.inputs) {
            sizes.size_buffer(manifest, open, port.buffer)?;
            sizes.inputs.push(sizes.shape(port, ids, true)?);
        }
        for (port, ids) in manifest.outputs.iter().zip(&open.outputs) {
            sizes.outputs.push(sizes.shape(port, ids, is_final)?);
        }
        for (kernel, open) in manifest.kernels.iter().zip(&open.kernels) {
            sizes.launches.push(sizes.launch(manifest, kernel, open, is_final)?);
        }
        Ok(sizes)
    }

    /// The value of one of [`Open::formulas`].
    pub fn value(&self, id: SizeId) -> i64 {
        self.values[id.0]
    }

    fn count(&self, id: SizeId, is_checked: bool) -> Checked<u64> {
        ensure!(!is_checked || self.value(id) >= 0, "a size is {}", self.value(id));
        Ok(self.number(id))
    }

    pub(super) fn size_buffer(
        &mut self,
        manifest: &Manifest,
        open: &Open,
        index: usize,
    ) -> Checked {
        let (buffer, bytes) = (&manifest.buffers[index], self.count(open.buffers[index], true)?);
        ensure!(bytes <= MAX_BYTES, "its buffers are impossibly large");
        ensure!(
            buffer.weight_offset.is_none() || buffer.bytes == bytes,
            "weight {index} changes its size"
        );
        self.buffers[index] = bytes;
        Ok(())
    }

    pub(super) fn shape(
        &self,
        port: &Port,
        ids: &[SizeId],
        is_checked: bool,
    ) -> Checked<Vec<usize>> {
        let (Port { name, dtype, .. }, room) = (port, self.buffers[port.buffer]);
        let shape = ids.iter().map(|&id| Ok(self.count(id, is_checked)? as usize));
        let shape: Vec<_> = shape.collect::<Checked<_>>()?;
        let fits = !is_checked || dtype.bytes_for(&shape).is_some_and(|bytes| bytes as u64 <= room);
        ensure!(fits, "{name:?}, of {dtype} {shape:?}, does not fit in {room} bytes");
        let keeps_values = port.fixed_bytes.is_none() || shape == port.shape;
        ensure!(keeps_values, "{name:?} has fixed values, but changes its shape");
        Ok(shape)
    }

    pub(super) fn launch(
        &self,
        manifest: &Manifest,
        kernel: &Kernel,
        open: &OpenKernel,
        is_checked: bool,
    ) -> Checked<(usize, Launch)> {
        let (number, symbol) = (|id| self.count(id, is_checked), &kernel.symbol);
        let position = number(open.selection)? as usize;
        let body = open.bodies.get(position);
        let body = body.ok_or_else(|| format!("kernel {symbol} has no body {position}"))?;
        let count = number(body.count)?;
        let launch = match body.launch {
            Launch::Cpu { scratch_bytes, .. } => Launch::Cpu {
                units: count,
                scratch_bytes: body.scratch_bytes.map_or(Ok(scratch_bytes), number)?,
            },
            Launch::Cuda { threads, shared_bytes, .. } => {
                Launch::Cuda { blocks: count.try_into().unwrap_or(u32::MAX), threads, shared_bytes }
            }
        };
        if is_checked {
            check_launch(&manifest.machine, launch)
                .map_err(|why| format!("kernel {symbol}: {why}"))?;
        }
        Ok((position, launch))
    }

    /// The sizes that a manifest states outside its `open` part.
    pub(super) fn stated(manifest: &Manifest) -> Self {
        let shapes = |ports: &[Port]| ports.iter().map(|port| port.shape.clone()).collect();
        Self {
            dims: Vec::new(),
            inputs: shapes(&manifest.inputs),
            outputs: shapes(&manifest.outputs),
            buffers: manifest.buffers.iter().map(|buffer| buffer.bytes).collect(),
            launches: manifest.kernels.iter().map(|kernel| (0, kernel.launch)).collect(),
            found: Vec::new(),
            values: Vec::new(),
        }
    }

    fn number(&self, id: SizeId) -> u64 {
        self.values[id.0].try_into().unwrap_or(0)
    }
}

/// Each method that takes [`Sizes`] needs them to be this manifest's. A step is a kernel's position.
impl Manifest {
    /// The sizes at which the rest of the manifest describes the artifact.
    pub fn example_sizes(&self) -> Sizes {
        let Some(open) = &self.open else { return Sizes::stated(self) };
        let dims: Vec<_> =
            open.dims.iter().map(|it| self.inputs[it.input].shape[it.axis]).collect();
        let values = open.evaluate(&dims);
        Sizes::new(self, open, dims, values).expect("the manifest was validated")
    }

    /// The number and the example launch of each body that the kernel at `step` may launch.
    pub fn bodies(&self, step: usize) -> Vec<(usize, Launch)> {
        match &self.open {
            Some(open) => open.kernels[step].bodies.iter().map(|it| (it.body, it.launch)).collect(),
            None => vec![(self.kernels[step].body, self.kernels[step].launch)],
        }
    }

    /// The arguments that follow a kernel's fault word.
    pub fn size_arguments(&self, step: usize, sizes: &Sizes) -> impl Iterator<Item = i64> {
        let ids = self.open_body(step, sizes).map_or(&[][..], |body| &body.sizes);
        ids.iter().map(|id| sizes.values[id.0])
    }

    /// The message of each error that a kernel can raise.
    pub fn faults(&self, step: usize, sizes: &Sizes) -> &[String] {
        self.open_body(step, sizes).map_or(&self.kernels[step].faults, |body| &body.faults)
    }

    /// The schedule of the body that a kernel launches.
    pub fn schedule(&self, step: usize, sizes: &Sizes) -> &str {
        self.open_body(step, sizes).map_or(&self.kernels[step].schedule, |body| &body.schedule)
    }

    /// How much a kernel has to do.
    pub fn work(&self, step: usize, sizes: &Sizes) -> Work {
        let example = &self.kernels[step].work;
        let Some(open) = &self.open else { return example.clone() };
        let kernel = &open.kernels[step];
        let shaped = |(example, ids): (&Shaped, &Vec<SizeId>)| Shaped {
            dtype: example.dtype,
            shape: ids.iter().map(|&id| sizes.number(id) as usize).collect(),
        };
        Work {
            reads: example.reads.iter().zip(&kernel.reads).map(shaped).collect(),
            writes: example.writes.iter().zip(&kernel.writes).map(shaped).collect(),
            flops: sizes.number(kernel.flops),
            bytes: sizes.number(kernel.bytes),
        }
    }

    /// A copy whose example is `sizes`.
    pub fn at(&self, sizes: &Sizes) -> Self {
        let mut copy = self.clone();
        let Some(open) = &self.open else { return copy };
        let found = copy.open.iter_mut().flat_map(|open| &mut open.found);
        found.zip(&sizes.found).for_each(|(found, &value)| found.example = value);
        for (name, &id) in &open.named {
            copy.dims.insert(name.clone(), sizes.number(id) as usize);
        }
        let ports = copy.inputs.iter_mut().chain(&mut copy.outputs);
        for (port, shape) in ports.zip(sizes.inputs.iter().chain(&sizes.outputs)) {
            port.shape.clone_from(shape);
        }
        for (buffer, &bytes) in copy.buffers.iter_mut().zip(&sizes.buffers) {
            buffer.bytes = bytes;
        }
        for (step, kernel) in copy.kernels.iter_mut().enumerate() {
            let (position, launch) = sizes.launches[step];
            let body = &open.kernels[step].bodies[position];
            (kernel.body, kernel.launch, kernel.faults) = (body.body, launch, body.faults.clone());
            (kernel.info.schedule, kernel.info.work) =
                (body.schedule.clone(), self.work(step, sizes));
        }
        copy
    }

    fn open_body(&self, step: usize, sizes: &Sizes) -> Option<&OpenBody> {
        Some(&self.open.as_ref()?.kernels[step].bodies[sizes.launches[step].0])
    }
}
