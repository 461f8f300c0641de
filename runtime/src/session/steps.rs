//! Runs a manifest's steps: stretches of kernels, and the sizes, branches and loops between them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kernym_format::manifest::{Sizes, Step, drawn, size_of_element};

use super::heap::{Heap, Slice};
use super::{ModelState, Session};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::plan::{Place, StretchPlan};

/// The memory that a session's steps keep from run to run.
#[derive(Default)]
pub(super) struct StepMemory {
    heap: Heap,
    /// The temporaries of whichever stretch of kernels is running, and its size.
    scratch: Option<(Box<dyn Buffer>, u64)>,
    /// By each stretch's first kernel.
    plans: HashMap<usize, StretchPlan>,
}

impl Session {
    /// Submits the whole run, whose inputs must have been bound. Afterwards the session's sizes are
    /// those that it found, and its launches have the addresses of the outputs.
    pub(super) fn submit_steps(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let (model, mut sizes) = (self.model.clone(), self.sizes.take().expect("it was laid out"));
        self.backend.begin_run();
        let result = self.follow_steps(&model.0, Arc::make_mut(&mut sizes), is_interrupted);
        self.sizes = Some(sizes);
        result.inspect(|()| self.backend.end_run())
    }

    fn follow_steps(
        &mut self,
        model: &ModelState,
        sizes: &mut Sizes,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let (manifest, mut next) = (&model.manifest, 0);
        let given = (0..manifest.buffers.len()).map(|buffer| {
            model.planner.is_given[buffer]
                .then(|| Slice::outside(self.launches.address(buffer), sizes.buffers[buffer]))
        });
        self.steps.heap.reset(given);
        while let Some(step) = manifest.steps().get(next) {
            let position = next;
            next += 1;
            let mut found = Vec::new();
            match step {
                Step::Launch { kernels } => {
                    self.submit_stretch(model, sizes, kernels.clone(), is_interrupted)?
                }
                Step::Read { buffer, dtype, sizes: targets } => {
                    let mut bytes = vec![0; targets.len() * dtype.size()];
                    let address = self.contents(*buffer, bytes.len() as u64)?.address;
                    // The copy would wait too, but a trace could not show for which kernel.
                    self.backend.finish()?;
                    self.backend.read(Place::Address(address), &mut bytes)?;
                    // After a fault the values mean nothing.
                    self.check_faults(sizes)?;
                    let values = bytes.chunks(dtype.size()).map(|it| size_of_element(it, *dtype));
                    found.extend(
                        targets.iter().zip(values).filter_map(|(to, value)| Some(((*to)?, value))),
                    );
                }
                Step::Draw { sizes } => {
                    let first = model.draws.fetch_add(sizes.len() as u64, Ordering::Relaxed);
                    found.extend(
                        sizes
                            .iter()
                            .zip(first..)
                            .map(|(&to, position)| (to, drawn(model.seed, position))),
                    );
                }
                Step::Assign { sizes: pairs, buffers } => {
                    found.extend(pairs.iter().map(|&(to, from)| (to, sizes.value(from))));
                    let slices =
                        buffers.iter().map(|&(to, from)| Ok((to, self.contents(from, 0)?)));
                    for (to, slice) in slices.collect::<Result<Vec<_>>>()? {
                        self.steps.heap.set(to, Some(slice));
                    }
                }
                &Step::Append { to, from } => self.append(model, to, from)?,
                &Step::JumpUnless { condition, to } if sizes.value(condition) <= 0 => next = to,
                Step::JumpUnless { .. } => {}
                Step::Jump { .. } if is_interrupted() => return Err(Error::Interrupted),
                Step::Jump { to } => next = *to,
            }
            if !found.is_empty() {
                manifest.set_found(sizes, &found, &model.last_found)?;
            }
            model.planner.lifetimes.ending[position]
                .iter()
                .for_each(|&it| self.steps.heap.set(it, None));
        }
        manifest.size_outputs(sizes)?;
        manifest.outputs.iter().try_for_each(|port| self.bind_contents(port.buffer, sizes))
    }

    fn submit_stretch(
        &mut self,
        model: &ModelState,
        sizes: &mut Sizes,
        kernels: Range<usize>,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let (manifest, is_local) = (&model.manifest, &model.planner.lifetimes.is_local);
        manifest.size_kernels(sizes, kernels.clone())?;
        self.place_temporaries(model, sizes, kernels.clone())?;
        for kernel in &manifest.kernels[kernels.clone()] {
            for &buffer in kernel.writes.iter().filter(|&&it| !is_local[it]) {
                self.steps.heap.allocate(&*model.code, buffer, sizes.buffers[buffer])?;
            }
            let mut others = kernel.reads.iter().chain(&kernel.writes).filter(|&&it| !is_local[it]);
            others.try_for_each(|&buffer| self.bind_contents(buffer, sizes))?;
        }
        self.launches.commit_stretch(&mut *self.backend, manifest, sizes, kernels.clone())?;
        self.stale_faults = self.can_fault;
        match &model.hooks {
            Some(hooks) => hooks.launch(&mut *self.backend, kernels.start, is_interrupted),
            None => self.backend.submit_all(is_interrupted),
        }
    }

    fn place_temporaries(
        &mut self,
        model: &ModelState,
        sizes: &Sizes,
        kernels: Range<usize>,
    ) -> Result<()> {
        let StepMemory { scratch, plans, .. } = &mut self.steps;
        let plan = plans.entry(kernels.start).or_default();
        model.planner.plan_stretch(&model.manifest, kernels, &sizes.buffers, plan);
        if scratch.as_ref().is_none_or(|it| it.1 < plan.bytes) {
            // Earlier kernels may still be using the old one.
            self.backend.finish()?;
            *scratch = None;
            let bytes = plan.bytes + plan.bytes / 4;
            *scratch = Some((model.code.allocate(bytes)?, bytes));
        }
        let base = scratch.as_ref().map_or(0, |it| it.0.address());
        plan.offsets().for_each(|(buffer, offset)| self.launches.bind(buffer, base + offset));
        Ok(())
    }

    fn append(&mut self, model: &ModelState, to: usize, from: usize) -> Result<()> {
        let (old, added) = (self.contents(to, 0)?, self.contents(from, 0)?);
        let new = self.steps.heap.grown(&*model.code, old, old.bytes + added.bytes)?;
        self.steps.heap.set(to, Some(new));
        for (to, from) in [(new.address, old), (new.address + old.bytes, added)] {
            if to != from.address && from.bytes > 0 {
                // SAFETY: `new` has room for both, and neither lies in the part that is written. Its
                // old block is given only to work that is submitted later.
                unsafe { self.backend.copy(to, from.address, from.bytes as usize) }?;
            }
        }
        Ok(())
    }

    fn bind_contents(&mut self, buffer: usize, sizes: &Sizes) -> Result<()> {
        let address = self.contents(buffer, sizes.buffers[buffer])?.address;
        self.launches.bind(buffer, address);
        Ok(())
    }

    /// What `buffer` stands for now, which must be at least `bytes`.
    fn contents(&self, buffer: usize, bytes: u64) -> Result<Slice> {
        self.steps
            .heap
            .get(buffer)
            .filter(|it| it.bytes >= bytes)
            .ok_or(Error::Unwritten { buffer })
    }
}
