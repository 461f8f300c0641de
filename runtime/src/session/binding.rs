//! Running on the caller's own memory and CUDA stream.

use std::ptr;

use kernym_format::manifest::Port;

use super::{Session, bytes_of};
use crate::cuda::Capture;
use crate::error::{Error, Result};
use crate::tools::Direction;

/// Where a dense, row-major tensor of the caller's starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// In host memory.
    Host(u64),
    /// In the GPU's memory.
    Gpu(u64),
}

/// The caller's own input and output tensors for one run. See [`Session::run_on`].
#[derive(Clone, Copy, Debug)]
pub struct Lent<'a> {
    /// One for each of the manifest's inputs.
    pub inputs: &'a [Address],
    /// One for each of its outputs.
    pub outputs: &'a [Address],
    /// The `CUstream` to run on. With none, the run has finished when it returns.
    pub stream: Option<usize>,
}

/// Gives an address for each output, given their shapes. It gives `None` to end the run.
pub type Allocate<'a> = dyn FnMut(&[Vec<usize>]) -> Option<Vec<Address>> + 'a;

impl Address {
    /// Kernels use a tensor in place if it starts at a multiple of this many bytes, or if their
    /// manifest says that they take any address.
    pub const ALIGNMENT: u64 = 64;

    fn get(self) -> u64 {
        let (Self::Host(address) | Self::Gpu(address)) = self;
        address
    }
}

impl Session {
    /// Runs the model once on the caller's tensors. Kernels access a tensor in place if it is in
    /// the target's memory and [aligned](Address::ALIGNMENT); any other is copied.
    ///
    /// If the model has open dimensions, [`set_input_shapes`](Self::set_input_shapes) comes first.
    /// It also gives the shapes that the outputs must have. If those depend on data, this fails, and
    /// [`run_allocating`](Self::run_allocating) takes its place.
    ///
    /// On a stream, this returns without waiting, unless there is a tensor in host memory, a kernel
    /// that can raise a fault, a tool attached, or more than one stream in the session's options.
    /// A fault needs no wait if the options say that it [`asserts`](crate::SessionOptions::asserts).
    /// Afterwards, inputs must be set again before a plain [`run`](Self::run).
    ///
    /// If the stream is being captured, the run becomes part of that graph. The graph keeps the
    /// model and working memory of its own, and a fault in it always asserts.
    ///
    /// # Safety
    ///
    /// Each address must hold a tensor of its port's type and of its shape in the session's
    /// [`sizes`](Self::sizes), and outputs must overlap nothing. The exception is an
    /// output that has the buffer of an input, which may be given that input's address.
    /// Until the run has finished, the memory must stay allocated, and nothing else may
    /// write to it or read an output. A stream must belong to the GPU's primary context.
    ///
    /// # Panics
    ///
    /// If there is not one address for each port, or one is on the GPU and the model is not.
    pub unsafe fn run_on(&mut self, tensors: Lent<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_on_until(tensors, &mut || false) }
    }

    /// As [`run_on`](Self::run_on), but on the CPU it calls `is_interrupted` between kernels, and
    /// ends with [`Error::Interrupted`] if that returns true. The outputs then hold nothing of use.
    ///
    /// # Safety
    ///
    /// As for [`run_on`](Self::run_on).
    pub unsafe fn run_on_until(
        &mut self,
        tensors: Lent<'_>,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        self.check_addresses(tensors.inputs, &self.manifest().inputs);
        self.check_addresses(tensors.outputs, &self.manifest().outputs);
        if self.has_steps() {
            if self.manifest().finds_output_shapes() {
                return Err(Error::OutputShapesUnknown);
            }
            let allocate = &mut |_: &[_]| Some(tensors.outputs.to_vec());
            // SAFETY: the caller's promise.
            return unsafe {
                self.run_allocating(tensors.inputs, tensors.stream, allocate, is_interrupted)
            };
        }
        let _context = self.backend.bind()?;
        let stream = tensors.stream.filter(|_| self.is_on_gpu());
        // SAFETY: the caller's promise.
        unsafe {
            match stream.map(|stream| Capture::of(stream)).transpose()?.flatten() {
                Some(capture) => self.run_in(&capture, tensors),
                None => self.run_lent(tensors, is_interrupted),
            }
        }
    }

    /// As [`run_on_until`](Self::run_on_until), but it asks for the outputs' memory once their shapes
    /// are known. This suits every model. One that has [steps](kernym_format::manifest::Manifest::steps) asks after its last
    /// kernel, and copies its outputs. If `allocate` refuses, the run ends with [`Error::Interrupted`].
    ///
    /// # Safety
    ///
    /// As for [`run_on`](Self::run_on).
    pub unsafe fn run_allocating(
        &mut self,
        inputs: &[Address],
        stream: Option<usize>,
        allocate: &mut Allocate,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        if !self.has_steps() {
            let outputs = &allocate(&self.sizes()?.outputs).ok_or(Error::Interrupted)?;
            // SAFETY: the caller's promise.
            return unsafe { self.run_on_until(Lent { inputs, outputs, stream }, is_interrupted) };
        }
        self.check_addresses(inputs, &self.manifest().inputs);
        let (_context, stream) = (self.backend.bind()?, stream.filter(|_| self.is_on_gpu()));
        // SAFETY: the caller's promise.
        unsafe {
            if stream.map(|stream| Capture::of(stream)).transpose()?.flatten().is_some() {
                return Err(Error::Capture(
                    "the host decides its sizes, branches or random numbers".into(),
                ));
            }
            self.on_stream(stream, |session| {
                session.bind_and_submit(inputs, &[], is_interrupted)?;
                let outputs = allocate(&session.sizes()?.outputs).ok_or(Error::Interrupted)?;
                session.check_addresses(&outputs, &session.manifest().outputs);
                session.copy_outputs(&outputs)?;
                Ok(is_any_on_host(inputs) || is_any_on_host(&outputs))
            })
        }
    }

    fn check_addresses(&self, addresses: &[Address], ports: &[Port]) {
        assert_eq!(addresses.len(), ports.len(), "one address for each port");
        assert!(self.is_on_gpu() || addresses.iter().all(|it| matches!(it, Address::Host(_))));
    }

    /// # Safety
    ///
    /// As for [`run_on`](Self::run_on).
    pub(super) unsafe fn run_lent(
        &mut self,
        tensors: Lent<'_>,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.on_stream(tensors.stream, |session| {
                session.bind_and_submit(tensors.inputs, tensors.outputs, is_interrupted)?;
                session.copy_outputs(tensors.outputs)?;
                Ok(is_any_on_host(tensors.inputs) || is_any_on_host(tensors.outputs))
            })
        }
    }

    /// Does `work` on the caller's stream. It says whether it uses host memory, and must be waited for.
    ///
    /// # Safety
    ///
    /// The stream must be alive.
    unsafe fn on_stream(
        &mut self,
        stream: Option<usize>,
        work: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        self.invalidate_ports();
        // SAFETY: the caller's promise.
        let result = unsafe { self.backend.enter_stream(stream) }.and_then(|()| work(self));
        let must_finish = stream.is_none() || !matches!(result, Ok(false));
        let waited = if must_finish && !self.is_captured { self.backend.wait() } else { Ok(()) };
        result.and(waited).and(self.backend.leave_stream())
    }

    /// # Safety
    ///
    /// As for [`run_on`](Self::run_on).
    unsafe fn bind_and_submit(
        &mut self,
        inputs: &[Address],
        outputs: &[Address],
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let model = self.model.clone();
        let manifest = model.manifest();
        let sizes = self.sizes()?;
        let inputs = || manifest.inputs.iter().zip(&sizes.inputs).zip(inputs.iter().copied());
        let outputs = || manifest.outputs.iter().zip(&sizes.outputs).zip(outputs.iter().copied());

        // If several ports share a buffer, it is bound to the first one's tensor, and the others
        // are copied.
        let ports = || inputs().chain(outputs()).enumerate();
        for (index, ((port, shape), address)) in ports() {
            if self.owns_buffer[index] {
                let fills_buffer = sizes.buffers[port.buffer] == bytes_of(port, shape) as u64;
                let is_external = fills_buffer && self.can_use_in_place(port, address);
                self.is_laid_out &= is_external || !self.is_external[port.buffer];
                self.is_external[port.buffer] = is_external;
            }
        }
        self.lay_out()?;
        for (index, ((port, _), address)) in ports() {
            if self.owns_buffer[index] && self.is_external[port.buffer] {
                self.launches.bind(port.buffer, address.get());
            }
        }
        self.commit(&sizes)?;
        for ((port, shape), address) in inputs() {
            // SAFETY: each copy is between a port's buffer and the caller's tensor of the same size.
            unsafe {
                match &port.fixed_bytes {
                    Some(fixed) => self.check_fixed_input(port, address, fixed),
                    None => self.copy_port(Direction::In, port, shape, address),
                }
            }?;
        }
        // Steps change the sizes, and would have to copy them if they were shared.
        drop(sizes);
        self.submit_checked(is_interrupted)
    }

    /// # Safety
    ///
    /// Each address must hold a tensor of its output's shape.
    unsafe fn copy_outputs(&mut self, outputs: &[Address]) -> Result<()> {
        let (model, sizes) = (self.model.clone(), self.sizes()?);
        let mut outputs = model.manifest().outputs.iter().zip(&sizes.outputs).zip(outputs);
        // SAFETY: the caller's promise.
        outputs.try_for_each(|((port, shape), &address)| unsafe {
            self.copy_port(Direction::Out, port, shape, address)
        })
    }

    fn submit_checked(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        self.clear_faults()?;
        if self.is_captured {
            return self.backend.submit_all(is_interrupted);
        }
        if self.model.0.hooks.is_some() || self.model.0.planner.order.streams.len() > 1 {
            // The session's other streams are not ordered after the work on the caller's stream.
            self.backend.wait()?;
            self.launch_and_wait(is_interrupted)?;
        } else {
            self.submit(is_interrupted)?;
        }
        let sizes = self.sizes()?;
        if let Some(previous) = self.previous_step.take() {
            self.commit_ahead(&previous, &sizes);
        }
        self.check_faults(&sizes)
    }

    fn can_use_in_place(&self, port: &Port, address: Address) -> bool {
        let manifest = self.manifest();
        matches!(address, Address::Gpu(_)) == self.is_on_gpu()
            && (manifest.takes_unaligned || address.get().is_multiple_of(Address::ALIGNMENT))
            && manifest.buffers[port.buffer].weight_offset.is_none()
            && port.fixed_bytes.is_none()
    }

    /// Marks the inputs as unset and the outputs as unreadable, because a run on the caller's
    /// memory may overwrite them. Inputs whose values were compiled in stay set.
    fn invalidate_ports(&mut self) {
        let inputs = self.model.manifest().inputs.iter().zip(&mut self.inputs);
        inputs.filter(|(port, _)| port.fixed_bytes.is_none()).for_each(|(_, input)| input.unset());
        (self.has_outputs, self.has_external_bindings) = (false, true);
    }

    /// Binds the ports to the session's own buffers again, once the runs on the caller's stream
    /// have finished.
    pub(super) fn unbind_ports(&mut self) -> Result<()> {
        if self.has_external_bindings {
            self.backend.wait_for_external_stream()?;
            self.is_external.fill(false);
            (self.is_laid_out, self.has_external_bindings) = (false, false);
        }
        Ok(())
    }

    /// Copies between a port's buffer and the caller's tensor, unless they are the same memory.
    ///
    /// # Safety
    ///
    /// `external` must hold a tensor of that shape until the backend's work has finished.
    unsafe fn copy_port(
        &mut self,
        direction: Direction,
        port: &Port,
        shape: &[usize],
        external: Address,
    ) -> Result<()> {
        let internal = self.launches.address(port.buffer);
        if internal == external.get() || shape.contains(&0) {
            return Ok(());
        }
        let bytes = bytes_of(port, shape);
        let (to, from) = match direction {
            Direction::In => (internal, external.get()),
            Direction::Out => (external.get(), internal),
        };
        // SAFETY: the caller's promise.
        let mut copy = || unsafe { self.backend.copy(to, from, bytes) };
        match (&self.model.0.hooks, external) {
            (Some(hooks), Address::Host(host)) => {
                let host = ptr::without_provenance(host as usize);
                hooks.copy(
                    direction,
                    (&port.name, internal),
                    ptr::slice_from_raw_parts(host, bytes),
                    copy,
                )
            }
            _ => copy(),
        }
    }

    /// Refuses a tensor that differs from the values that were compiled in.
    ///
    /// # Safety
    ///
    /// `external` must hold as many bytes as `fixed`.
    unsafe fn check_fixed_input(
        &mut self,
        port: &Port,
        external: Address,
        fixed: &[u8],
    ) -> Result<()> {
        let mut given = vec![0_u8; fixed.len()];
        if !given.is_empty() {
            let to = given.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: the caller's promise, and `given` outlives the wait.
            unsafe { self.backend.copy(to, external.get(), fixed.len()) }
                .and(self.backend.wait())?;
        }
        if given == fixed { Ok(()) } else { Err(Error::InputValue { name: port.name.clone() }) }
    }
}

fn is_any_on_host(addresses: &[Address]) -> bool {
    addresses.iter().any(|address| matches!(address, Address::Host(_)))
}
