//! Running on a caller's memory, in order with a caller's CUDA stream.

use std::ptr;

use crate::manifest::Port;
use crate::plan::Place;
use crate::tools::Direction;
use crate::{Error, Result, Session};

/// Where a dense, row-major tensor of the caller's starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// In host memory.
    Host(u64),
    /// In the GPU's memory.
    Gpu(u64),
}

/// The tensors of one run, which stay the caller's. See [`Session::run_on`].
#[derive(Clone, Copy, Debug)]
pub struct Lent<'a> {
    /// One for each of the manifest's inputs.
    pub inputs: &'a [Address],
    /// One for each of its outputs.
    pub outputs: &'a [Address],
    /// The `CUstream` to run on. With none, the run has finished when it returns.
    pub stream: Option<usize>,
}

impl Address {
    /// Kernels use a tensor where it lies if it starts at a multiple of this many bytes.
    pub const ALIGNMENT: u64 = 64;

    fn get(self) -> u64 {
        let (Self::Host(address) | Self::Gpu(address)) = self;
        address
    }
}

impl Session {
    /// Runs the model once on the caller's tensors. Kernels read and write in place each that is
    /// in the target's memory and [aligned](Address::ALIGNMENT); any other is copied.
    ///
    /// On a stream, this returns without waiting, unless there is a tensor in host memory, a kernel
    /// that can raise a fault, a tool attached, or more than one stream in the session's options.
    /// Afterwards, inputs must be set again before a plain [`run`](Self::run).
    ///
    /// # Safety
    ///
    /// Each address must hold a tensor of its port's type and shape, and outputs must overlap
    /// nothing. Until the run has finished, the memory must stay allocated, and nothing else may
    /// write to it or read an output. A stream must belong to the GPU's primary context.
    ///
    /// # Panics
    ///
    /// If there is not one address for each port, or one is on the GPU and the model is not.
    pub unsafe fn run_on(&mut self, lent: Lent<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_on_until(lent, &mut || false) }
    }

    /// As [`run_on`](Self::run_on), but on the CPU it calls `is_interrupted` between kernels, and
    /// ends with [`Error::Interrupted`] once that says so. The outputs then hold nothing of use.
    ///
    /// # Safety
    ///
    /// As for [`run_on`](Self::run_on).
    pub unsafe fn run_on_until(
        &mut self,
        lent: Lent<'_>,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let manifest = self.manifest();
        let mut addresses = lent.inputs.iter().chain(lent.outputs);
        assert_eq!(lent.inputs.len(), manifest.inputs.len(), "one address for each input");
        assert_eq!(lent.outputs.len(), manifest.outputs.len(), "one address for each output");
        assert!(self.is_on_gpu() || addresses.all(|address| matches!(address, Address::Host(_))));

        let _bound = self.backend.bind()?;
        self.forget_ports();
        // SAFETY: the caller's promise.
        let result = unsafe {
            self.backend.enter(lent.stream).and_then(|()| self.run_entered(lent, is_interrupted))
        };
        let on_host = |address: &Address| matches!(address, Address::Host(_));
        let must_finish = result.is_err()
            || lent.stream.is_none()
            || lent.inputs.iter().chain(lent.outputs).any(on_host);
        let waited = if must_finish { self.backend.wait() } else { Ok(()) };
        result.and(waited).and(self.backend.leave())
    }

    /// # Safety
    ///
    /// As for [`run_on`](Self::run_on).
    unsafe fn run_entered(
        &mut self,
        Lent { inputs, outputs, .. }: Lent<'_>,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let model = self.model.clone();
        let manifest = model.manifest();
        let inputs = || manifest.inputs.iter().zip(inputs.iter().copied());
        let outputs = || manifest.outputs.iter().zip(outputs.iter().copied());

        // A buffer that several ports share goes to the first of them, and the others get copies.
        let mut homes: Vec<(usize, u64)> = Vec::new();
        for (port, address) in inputs().chain(outputs()) {
            if homes.iter().all(|&(buffer, _)| buffer != port.buffer) {
                homes.push((port.buffer, self.home(port, address)));
            }
        }
        self.move_ports(&homes)?;

        // SAFETY: each copy is between a port's buffer and the caller's tensor of the same size.
        unsafe {
            for (port, address) in inputs() {
                match &port.fixed_bytes {
                    Some(fixed) => self.compare(port, address, fixed)?,
                    None => self.exchange(Direction::In, port, address)?,
                }
            }
            self.submit_checked(is_interrupted)?;
            outputs().try_for_each(|(port, address)| self.exchange(Direction::Out, port, address))
        }
    }

    fn submit_checked(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        self.clear_faults()?;
        if self.model.0.hooks.is_some() || self.model.0.plan.order.streams.len() > 1 {
            // The session's other streams know nothing of what the caller's still has to do.
            self.backend.wait()?;
            self.launch_and_wait(is_interrupted)?;
        } else {
            self.stale_faults = self.can_fault;
            self.backend.submit_all(is_interrupted)?;
        }
        self.check_faults()
    }

    /// Where kernels are to find `port`: at `address` if they can, and else in its own place.
    fn home(&self, port: &Port, address: Address) -> u64 {
        let place = self.model.0.plan.places[port.buffer];
        let serves = matches!(address, Address::Gpu(_)) == self.is_on_gpu()
            && address.get().is_multiple_of(Address::ALIGNMENT)
            && matches!(place, Place::Arena(_))
            && port.fixed_bytes.is_none()
            && self.manifest().buffers[port.buffer].bytes == port.bytes() as u64;
        if serves { address.get() } else { self.backend.address(place) }
    }

    /// Gives buffers new addresses, and tells the kernels that use one which has changed.
    fn move_ports(&mut self, homes: &[(usize, u64)]) -> Result<()> {
        let mut steps = Vec::new();
        for &(buffer, address) in homes {
            if self.port_homes[&buffer].address != Some(address) {
                steps.extend_from_slice(&self.port_homes[&buffer].users);
                // Should the driver fail below, the next run starts again.
                self.port_homes[&buffer].address = None;
            }
        }
        steps.sort_unstable();
        steps.dedup();
        for step in steps {
            let kernel = &self.model.manifest().kernels[step];
            let places = self.model.0.plan.arguments[step].iter();
            let mut addresses: Vec<_> = places.map(|&place| self.backend.address(place)).collect();
            for (used, address) in kernel.reads.iter().chain(&kernel.writes).zip(&mut addresses) {
                *address =
                    homes.iter().find(|home| home.0 == *used).map_or(*address, |home| home.1);
            }
            self.backend.point(step, addresses)?;
        }
        homes.iter().for_each(|(buffer, address)| self.port_homes[buffer].address = Some(*address));
        Ok(())
    }

    /// Puts the ports back in their own places, once the runs on a caller's stream have finished.
    pub(crate) fn reclaim(&mut self) -> Result<()> {
        if self.is_lending {
            self.backend.settle()?;
            let own = |&buffer| (buffer, self.backend.address(self.model.0.plan.places[buffer]));
            self.move_ports(&Vec::from_iter(self.port_homes.keys().map(own)))?;
            self.is_lending = false;
        }
        Ok(())
    }

    /// Copies between a port's buffer and the caller's tensor, unless they are the same memory.
    ///
    /// # Safety
    ///
    /// `theirs` must hold a tensor of the port's size until the backend's work has finished.
    unsafe fn exchange(&mut self, way: Direction, port: &Port, theirs: Address) -> Result<()> {
        let ours = self.port_homes[&port.buffer].address.expect("the ports were moved");
        if ours == theirs.get() || port.bytes() == 0 {
            return Ok(());
        }
        let (to, from) = match way {
            Direction::In => (ours, theirs.get()),
            Direction::Out => (theirs.get(), ours),
        };
        // SAFETY: the caller's promise.
        let mut copy = || unsafe { self.backend.copy(to, from, port.bytes()) };
        match (&self.model.0.hooks, theirs) {
            (Some(hooks), Address::Host(host)) => {
                let host = ptr::without_provenance(host as usize);
                hooks.copy(
                    way,
                    (&port.name, ours),
                    ptr::slice_from_raw_parts(host, port.bytes()),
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
    /// `theirs` must hold as many bytes as `fixed`.
    unsafe fn compare(&mut self, port: &Port, theirs: Address, fixed: &[u8]) -> Result<()> {
        let mut given = vec![0_u8; fixed.len()];
        if !given.is_empty() {
            let to = given.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: the caller's promise, and `given` outlives the wait.
            unsafe { self.backend.copy(to, theirs.get(), fixed.len()) }.and(self.backend.wait())?;
        }
        if given == fixed { Ok(()) } else { Err(Error::InputValue { name: port.name.clone() }) }
    }
}

/// Where the kernels now find a port's buffer.
pub(crate) struct Home {
    /// Unknown after a failure.
    pub(crate) address: Option<u64>,
    /// The steps that read or write it.
    pub(crate) users: Vec<usize>,
}
