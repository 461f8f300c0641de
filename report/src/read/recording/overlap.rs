//! Takes the overlap of early starts out of a profiler's times.
//!
//! One of our kernels may start before the previous one on its stream has ended, and then waits for
//! it. A profiler counts that wait as the kernel's time. Here it counts from the previous one's end.

use std::collections::HashMap;

use super::logged::Logged;
use crate::profile::timeline::{Kind, Track};

/// A profiler's clock sometimes steps back, so a few overlaps do not show that kernels start early.
const MIN_SHARE: f64 = 0.05;

type Stream = (u32, Track);

/// How many of our kernels overlap the one before.
#[derive(Default)]
pub(super) struct OverlapCount {
    last_ends: HashMap<Stream, i64>,
    launches: u64,
    overlaps: u64,
}

impl OverlapCount {
    /// Goes by the order of the file, which spares most files the memory for [`Ends`].
    pub(super) fn add(&mut self, launch: &Logged) {
        if may_start_early(launch) {
            let last_end = self.last_ends.insert(stream(launch), end(launch));
            self.overlaps += u64::from(last_end.is_some_and(|last_end| launch.start < last_end));
            self.launches += 1;
        }
    }

    pub(super) fn add_exactly(&mut self, launch: &Logged, ends: &Ends) {
        self.overlaps += u64::from(ends.trim(*launch).start != launch.start);
        self.launches += u64::from(may_start_early(launch));
    }

    pub(super) fn is_common(&self) -> bool {
        self.overlaps as f64 > MIN_SHARE * self.launches as f64
    }
}

/// When each of our kernels ended on each stream. They must be sorted before use.
#[derive(Default)]
pub(super) struct Ends(HashMap<Stream, Vec<i64>>);

impl Ends {
    pub(super) fn add(&mut self, launch: &Logged) {
        if may_start_early(launch) {
            self.0.entry(stream(launch)).or_default().push(end(launch));
        }
    }

    pub(super) fn sort(&mut self) {
        self.0.values_mut().for_each(|ends| ends.sort_unstable());
    }

    /// The launch from when it could begin its work.
    pub(super) fn trim<'n>(&self, launch: Logged<'n>) -> Logged<'n> {
        let ends = self.0.get(&stream(&launch)).filter(|_| may_start_early(&launch));
        let previous = ends.and_then(|it| it[..it.partition_point(|&it| it < end(&launch))].last());
        match previous {
            Some(&start) if start > launch.start => {
                Logged { start, ns: (end(&launch) - start) as f64, ..launch }
            }
            _ => launch,
        }
    }
}

/// Other people's kernels keep the profiler's own times.
fn may_start_early(launch: &Logged) -> bool {
    launch.is_symbol && launch.kind == Kind::Kernel
}

fn stream(launch: &Logged) -> Stream {
    (launch.process, launch.track)
}

fn end(launch: &Logged) -> i64 {
    launch.start.saturating_add(launch.ns as i64)
}
