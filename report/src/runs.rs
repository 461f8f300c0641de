//! The time that some kernels took together in each run, and how well that gives their typical time.

use std::ops::Range;

use crate::Profile;
use crate::tally::{Band, Estimate, Tally, quantiles};

/// With fewer runs, the spread is too rough to go by.
pub(crate) const ENOUGH_RUNS: u64 = 5;
/// Launches that cannot be put into runs are taken in this many stretches at most.
const STRETCHES: u64 = 32;
/// The standard error of a median is about this many times that of a mean, and so is a quartile's.
const INEFFICIENCY: f64 = 1.3;

/// A typical time, and how far from it the true one may be.
#[derive(Clone, Copy, Default)]
pub(crate) struct Interval {
    pub ns: f64,
    pub margin_ns: f64,
}

/// The times of the runs in each file of a profile.
pub(crate) struct Runs(Vec<Vec<f64>>);

impl Runs {
    pub(crate) fn new(profile: &Profile, tallies: &[&Tally], runs: u64) -> Self {
        let mut first = 0;
        let of_file = |&count: &u64| {
            first += count;
            times(tallies, runs, first - count..first)
        };
        // Ranks are not repeats of each other.
        let are_repeats = profile.ranks.is_empty() && profile.file_runs.iter().sum::<u64>() == runs;
        let files = if are_repeats { &profile.file_runs[..] } else { &[runs] };
        Self(files.iter().map(of_file).collect())
    }

    pub(crate) fn estimate(&self, band: Band) -> Estimate {
        band.estimate(self.0.concat())
    }

    /// `None` if the runs are too few to tell.
    pub(crate) fn interval(&self, band: Band) -> Option<Interval> {
        let (count, files) = (self.0.iter().map(Vec::len).sum::<usize>(), self.0.len());
        let Estimate { ns, spread_ns } = self.estimate(band);
        let within = standard_errors(count) * spread_ns / (count as f64).sqrt();
        // The runs of one process agree better than processes do, and more of them do not help.
        let typical = self.0.iter().map(|file| band.estimate(file.clone()).ns).collect();
        let [low, high] = quantiles(typical, [0.25, 0.75]);
        let between = 1.5 * (high - low) / (files as f64).sqrt();
        (count as u64 >= ENOUGH_RUNS)
            .then(|| Interval { ns, margin_ns: INEFFICIENCY * within.max(between) })
    }
}

impl Interval {
    /// For a kernel's whole time, where runs are not counted. Stretches of its launches stand in
    /// for them. `None` if the launches are too few to tell.
    pub(crate) fn of_total(tally: &Tally) -> Option<Self> {
        let means = stretch_means(&[tally], tally.count, 0..tally.count);
        let (count, mean) = (means.len() as f64, tally.total_ns / tally.count as f64);
        let variance = means.iter().map(|ns| (ns - mean).powi(2)).sum::<f64>() / (count - 1.0);
        let margin_ns =
            standard_errors(means.len()) * (variance / count).sqrt() * tally.count as f64;
        (tally.count >= ENOUGH_RUNS).then_some(Self { ns: tally.total_ns, margin_ns })
    }

    /// The sum of two times whose errors are independent.
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { ns: self.ns + other.ns, margin_ns: self.margin_ns.hypot(other.margin_ns) }
    }

    /// The most by which `self` may exceed `old`.
    pub(crate) fn most_above(self, old: Self) -> f64 {
        self.ns - old.ns + self.margin_ns.hypot(old.margin_ns)
    }
}

/// How many standard errors a margin is. As with Student's t, few samples need more, since they
/// also give their spread only roughly.
pub(crate) fn standard_errors(samples: usize) -> f64 {
    2.0 + 8.0 / samples as f64
}

/// The time of each run in `range`, or else the mean time of a run in each of its stretches.
fn times(tallies: &[&Tally], runs: u64, range: Range<u64>) -> Vec<f64> {
    let exact: Option<Vec<_>> = tallies.iter().map(|tally| tally.exact_runs(runs)).collect();
    match exact {
        Some(exact) => range.map(|run| exact.iter().map(|it| it[run as usize]).sum()).collect(),
        None => stretch_means(tallies, runs, range),
    }
}

fn stretch_means(tallies: &[&Tally], runs: u64, Range { start, end }: Range<u64>) -> Vec<f64> {
    let stretches = (end - start).min(STRETCHES);
    let mean = |stretch: u64| {
        let [from, to] =
            [stretch, stretch + 1].map(|edge| start + edge * (end - start) / stretches);
        tallies.iter().map(|tally| tally.mean_of_runs(runs, from..to)).sum()
    };
    (0..stretches).map(mean).collect()
}
