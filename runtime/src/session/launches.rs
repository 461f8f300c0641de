//! Keeps a backend's launches in step with the run's sizes and the addresses of its buffers.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use kernym_format::manifest::{Manifest, Port, Sizes};

use crate::backend::Backend;
use crate::error::Result;
use crate::plan::{FAULT_BYTES, FAULTS_OFFSET, Place};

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
    ahead: Option<Ahead>,
}

/// What the backend's launches were set for, before there was such a run.
struct Ahead {
    sizes: Arc<Sizes>,
    addresses: Vec<u64>,
    faults: u64,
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
            ahead: None,
        }
    }

    /// Starts again for other sizes, with every buffer at its `planned` address.
    pub(super) fn reset(&mut self, planned: &[u64]) {
        self.addresses.copy_from_slice(planned);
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
        let is_right = |it: &Ahead| ptr::eq(&*it.sizes, sizes) && it.faults == faults(backend);
        if let Some(Ahead { addresses, .. }) = self.ahead.take().filter(is_right) {
            let has_moved = |&buffer: &usize| addresses[buffer] != self.addresses[buffer];
            // The GPU is idle meanwhile, so the usual case does not walk the kernels.
            let is_any_moved = addresses != self.addresses;
            for (is_stale, kernel) in self.is_stale.iter_mut().zip(&manifest.kernels) {
                *is_stale =
                    is_any_moved && kernel.reads.iter().chain(&kernel.writes).any(has_moved);
            }
        }
        self.commit_stale(backend, manifest, sizes, 0..manifest.kernels.len())?;
        self.is_committed = true;
        Ok(())
    }

    /// Commits the launches of a run that is likely to come, with the buffers where they are now.
    /// If that fails, so does the run's own commit, which reports it.
    pub(super) fn commit_ahead(
        &mut self,
        backend: &mut dyn Backend,
        manifest: &Manifest,
        sizes: Arc<Sizes>,
    ) {
        let committed = self
            .commit_stretch(backend, manifest, &sizes, 0..manifest.kernels.len())
            .and_then(|()| backend.prepare_to_submit());
        let (addresses, faults) = (self.addresses.clone(), faults(backend));
        self.ahead = committed.is_ok().then_some(Ahead { sizes, addresses, faults });
        self.is_stale.fill(true);
        self.is_committed = false;
    }

    pub(super) fn sizes_ahead(&self) -> Option<Arc<Sizes>> {
        self.ahead.as_ref().map(|it| Arc::clone(&it.sizes))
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
        let faults = faults(backend);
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

/// The address of the first kernel's fault word.
fn faults(backend: &dyn Backend) -> u64 {
    backend.address(Place::Arena(FAULTS_OFFSET))
}
