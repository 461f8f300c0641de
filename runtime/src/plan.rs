//! The memory plan: where each buffer lives during a run.
//!
//! Everything but the weights shares one arena. It holds the fault words, then the inputs and
//! outputs, which keep their values between runs, and then the temporaries, which reuse each
//! other's space. A buffer's space is reused only when every later kernel is ordered after all the
//! buffer's users, so the plan is safe however the streams interleave.
//!
//! If a run has steps, the arena holds only the fault words and the inputs. The temporaries of each
//! stretch of kernels are planned in the same way once their sizes are known.

use std::ops::Range;

use kernym_format::manifest::{BUFFER_ALIGNMENT, Buffer, Manifest};

use crate::lifetimes::Lifetimes;
use crate::order::StreamSchedule;

/// The size of a kernel's fault word.
pub(crate) const FAULT_BYTES: usize = size_of::<u32>();
/// Where the fault words start in the arena. They follow each other in launch order.
pub(crate) const FAULTS_OFFSET: u64 = 0;

/// A byte offset into a file of weights, or into the session's arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// `file` is a position in [`Manifest::weight_files`].
    Weights {
        file: usize,
        offset: u64,
    },
    Arena(u64),
    /// Not an offset: an address in other memory of the target's, which must stay valid.
    Address(u64),
}

/// What a model's memory plans have in common, whatever the sizes of its buffers.
pub(crate) struct Planner {
    /// The place of each buffer that is a weight.
    weights: Vec<Option<Place>>,
    /// For each buffer, the last step that may run while it is needed.
    last_use: Vec<usize>,
    /// The assignment to streams that the plans are valid for.
    pub(crate) order: StreamSchedule,
    /// For each buffer, whether it has its contents when a run begins.
    pub(crate) is_given: Vec<bool>,
    pub(crate) lifetimes: Lifetimes,
}

/// Where the temporaries of one stretch of kernels are, in scratch memory of `bytes`.
#[derive(Default)]
pub(crate) struct StretchPlan {
    /// Each buffer with the bytes that it may take. It is `None` until they are planned.
    places: Option<Vec<(usize, Range<u64>)>>,
    pub(crate) bytes: u64,
}

impl StretchPlan {
    pub(crate) fn offsets(&self) -> impl Iterator<Item = (usize, u64)> {
        self.places.iter().flatten().map(|(buffer, room)| (*buffer, room.start))
    }
}

#[derive(Debug, Default)]
pub(crate) struct MemoryPlan {
    /// The place of each buffer.
    pub(crate) places: Vec<Place>,
    pub(crate) arena_bytes: u64,
}

impl Planner {
    pub(crate) fn new(manifest: &Manifest, streams: usize) -> Self {
        let order = StreamSchedule::new(manifest, streams);
        let files = manifest.weight_files();
        let weight_place = |buffer: &Buffer| {
            let (name, offset) = buffer.weight()?;
            Some(Place::Weights { file: files.get_index_of(name)?, offset })
        };
        let mut last_use = vec![0; manifest.buffers.len()];
        for (step, kernel) in manifest.kernels.iter().enumerate() {
            let until = order.last_concurrent_with(step);
            for &buffer in kernel.reads.iter().chain(&kernel.writes) {
                last_use[buffer] = until.max(last_use[buffer]);
            }
        }
        let weights: Vec<_> = manifest.buffers.iter().map(weight_place).collect();
        let mut is_given: Vec<_> = weights.iter().map(Option::is_some).collect();
        manifest.inputs.iter().for_each(|port| is_given[port.buffer] = true);
        Self { weights, last_use, order, is_given, lifetimes: Lifetimes::new(manifest) }
    }

    /// Makes `plan` suit the `bytes` of each buffer. If it does already, it is left as it is.
    pub(crate) fn plan_stretch(
        &self,
        manifest: &Manifest,
        kernels: Range<usize>,
        bytes: &[u64],
        plan: &mut StretchPlan,
    ) {
        let fits = |(buffer, room): &(usize, Range<u64>)| room.start + bytes[*buffer] <= room.end;
        if plan.places.as_ref().is_some_and(|places| places.iter().all(fits)) {
            return;
        }
        let old = plan.places.take().unwrap_or_default();
        let (mut places, mut arena) = (Vec::new(), Arena::default());
        for step in kernels {
            for &buffer in
                manifest.kernels[step].writes.iter().filter(|&&it| self.lifetimes.is_local[it])
            {
                let room = old
                    .get(places.len())
                    .map_or(bytes[buffer], |it| room_for(bytes[buffer], it.1.end - it.1.start));
                let start = arena.allocate(room, self.last_use[buffer]);
                places.push((buffer, start..start + room));
            }
            arena.release(step);
        }
        *plan = StretchPlan { places: Some(places), bytes: arena.size };
    }

    /// A plan that gives each buffer of `manifest` room for its `capacities`, in bytes.
    pub(crate) fn plan(&self, manifest: &Manifest, capacities: &[u64]) -> MemoryPlan {
        let Manifest { kernels, inputs, outputs, .. } = manifest;
        let (mut places, mut arena) = (self.weights.clone(), Arena::default());
        let faults = arena.allocate((kernels.len() * FAULT_BYTES) as u64, FOREVER);
        debug_assert_eq!(faults, FAULTS_OFFSET);
        let mut place = |arena: &mut Arena, buffer: usize, until: usize| {
            let allocate = || Place::Arena(arena.allocate(capacities[buffer], until));
            places[buffer].get_or_insert_with(allocate);
        };
        let (outputs, kernels) = if manifest.steps().is_empty() {
            (&outputs[..], &kernels[..])
        } else {
            Default::default()
        };
        for port in inputs.iter().chain(outputs) {
            place(&mut arena, port.buffer, FOREVER);
        }
        for (step, kernel) in kernels.iter().enumerate() {
            for &buffer in &kernel.writes {
                place(&mut arena, buffer, self.last_use[buffer]);
            }
            arena.release(step);
        }

        // A buffer that nothing writes is empty or unused, so any address will do.
        let places = places.into_iter().map(|place| place.unwrap_or(Place::Arena(0))).collect();
        MemoryPlan { places, arena_bytes: arena.size }
    }
}

/// The room to give a buffer of `bytes` that had `room`. One that has grown may well grow again.
pub(crate) fn room_for(bytes: u64, room: u64) -> u64 {
    if bytes <= room { room } else { bytes + bytes / 2 }
}

const FOREVER: usize = usize::MAX;

#[derive(Default)]
struct Arena {
    size: u64,
    /// The ranges in use, in ascending order, each with the last step that needs it.
    live: Vec<(Range<u64>, usize)>,
    /// Where released ranges started, the most recent last.
    released: Vec<u64>,
}

impl Arena {
    fn allocate(&mut self, bytes: u64, until: usize) -> u64 {
        if bytes == 0 {
            return 0;
        }
        let bytes = bytes.next_multiple_of(BUFFER_ALIGNMENT);
        // What was released last is the most likely to be in cache still.
        let warm = self.released.iter().rev().copied().filter(|start| start + bytes <= self.size);
        let gaps = [0].into_iter().chain(self.live.iter().map(|(range, _)| range.end));
        let start = warm
            .chain(gaps)
            .find(|&start| self.is_free(start..start + bytes))
            .expect("all space after the last live range is free");
        let position = self.live.partition_point(|(range, _)| range.start < start);
        self.live.insert(position, (start..start + bytes, until));
        self.size = self.size.max(start + bytes);
        start
    }

    fn is_free(&self, wanted: Range<u64>) -> bool {
        let next = self.live.partition_point(|(range, _)| range.end <= wanted.start);
        self.live.get(next).is_none_or(|(range, _)| wanted.end <= range.start)
    }

    fn release(&mut self, step: usize) {
        for (range, _) in self.live.extract_if(.., |(_, until)| *until == step) {
            self.released.retain(|&start| start != range.start);
            self.released.push(range.start);
        }
    }
}
