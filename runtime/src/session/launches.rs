//! Keeps a backend's launches in step with the run's sizes and the addresses of its buffers.

use std::ops::Range;

use kernym_format::manifest::{Manifest, Port, Sizes};

use crate::backend::Backend;
use crate::error::Result;
use crate::plan::{FAULT_BYTES, FAULTS_OFFSET, MemoryPlan, Place};

pub(super) struct Launches {
    /// The address that kernels use for each buffer.
    addresses: Vec<u64>,
    /// For each buffer of an input or an output, the steps that read or write it.
    users: Vec<Vec<usize>>,
    /// For each step, whether the backend's launch is out of date.
    is_stale: Vec<bool>,
    is_committed: bool,
    /// One kernel's arguments, kept here so that a run allocates nothing.
    arguments: Vec<u64>,
}

impl Launches {
    pub(super) fn new(manifest: &Manifest) -> Self {
        let mut users = vec![Vec::new(); manifest.buffers.len()];
        for &Port { buffer, .. } in manifest.inputs.iter().chain(&manifest.outputs) {
            let steps = manifest.kernels.iter().enumerate();
            let steps =
                steps.filter(|(_, k)| k.reads.contains(&buffer) || k.writes.contains(&buffer));
            users[buffer] = steps.map(|(step, _)| step).collect();
        }
        Self {
            addresses: vec![0; manifest.buffers.len()],
            users,
            is_stale: vec![true; manifest.kernels.len()],
            is_committed: false,
            arguments: Vec::new(),
        }
    }

    /// Starts again for other sizes, with every buffer where `plan` puts it.
    pub(super) fn reset(&mut self, backend: &dyn Backend, plan: &MemoryPlan) {
        for (address, &place) in self.addresses.iter_mut().zip(&plan.places) {
            *address = backend.address(place);
        }
        self.is_stale.fill(true);
        self.is_committed = false;
    }

    pub(super) fn address(&self, buffer: usize) -> u64 {
        self.addresses[buffer]
    }

    /// Moves the buffer of an input or an output, or any buffer in a run that has steps.
    pub(super) fn bind(&mut self, buffer: usize, address: u64) {
        if self.addresses[buffer] != address {
            (self.addresses[buffer], self.is_committed) = (address, false);
            self.users[buffer].iter().for_each(|&step| self.is_stale[step] = true);
        }
    }

    /// Tells the backend of the launches that have changed.
    pub(super) fn commit(
        &mut self,
        backend: &mut dyn Backend,
        manifest: &Manifest,
        sizes: &Sizes,
    ) -> Result<()> {
        if self.is_committed {
            return Ok(());
        }
        self.commit_stale(backend, manifest, sizes, 0..manifest.kernels.len())?;
        self.is_committed = true;
        Ok(())
    }

    /// Tells the backend of the launches that it is to submit next, in a run that has steps.
    pub(super) fn commit_stretch(
        &mut self,
        backend: &mut dyn Backend,
        manifest: &Manifest,
        sizes: &Sizes,
        kernels: Range<usize>,
    ) -> Result<()> {
        self.is_stale[kernels.clone()].fill(true);
        self.commit_stale(backend, manifest, sizes, kernels)
    }

    fn commit_stale(
        &mut self,
        backend: &mut dyn Backend,
        manifest: &Manifest,
        sizes: &Sizes,
        kernels: Range<usize>,
    ) -> Result<()> {
        let faults = backend.address(Place::Arena(FAULTS_OFFSET));
        for (step, is_stale) in
            kernels.clone().zip(&mut self.is_stale[kernels.clone()]).filter(|it| *it.1)
        {
            let (kernel, (body, launch)) = (&manifest.kernels[step], sizes.launches[step]);
            let buffers = kernel.reads.iter().chain(&kernel.writes);
            self.arguments.clear();
            self.arguments.extend(buffers.map(|&buffer| self.addresses[buffer]));
            self.arguments.push(faults + (step * FAULT_BYTES) as u64);
            self.arguments.extend(manifest.size_arguments(step, sizes).map(i64::cast_unsigned));
            backend.set_launch(step, body, launch, &self.arguments);
            *is_stale = false;
        }
        backend.commit_launches(kernels)
    }
}
