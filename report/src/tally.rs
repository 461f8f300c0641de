//! The times of one kernel, in bounded memory.

use std::collections::BTreeMap;
use std::ops::Range;

/// Medians are exact up to this many launches, and come from a uniform sample beyond.
const KEPT: usize = 1024;
/// Launches that cannot be put into runs are compared in this many stretches at most.
const STRETCHES: u64 = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub count: u64,
    pub total_ns: f64,
    pub min_ns: f64,
    pub max_ns: f64,
    /// In the order of the file, until it is full.
    kept: Vec<f64>,
    /// How many times were offered to `kept`.
    offered: u64,
    /// The count and the total so far, at up to `KEPT` points that are evenly spread.
    progress: Vec<(u64, f64)>,
    /// In a folder of traces, the total of each rank.
    pub rank_ns: BTreeMap<u64, f64>,
}

/// A kernel's time in a typical run, and the standard deviation of that between runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Estimate {
    pub ns: f64,
    pub spread_ns: f64,
}

/// The half of the runs that an estimate goes by.
#[derive(Clone, Copy)]
pub(crate) enum Band {
    Middle,
    /// Other processes on a CPU only ever add time.
    Faster,
}

impl Band {
    pub(crate) fn estimate(self, times: Vec<f64>) -> Estimate {
        // The last figure is how many deviations wide that band of a normal distribution is.
        let (shares, deviations) = match self {
            Self::Middle => ([0.25, 0.5, 0.75], 1.35),
            Self::Faster => ([0.05, 0.25, 0.45], 1.52),
        };
        let [low, middle, high] = quantiles(times, shares);
        Estimate { ns: middle, spread_ns: (high - low) / deviations }
    }
}

impl Tally {
    pub(crate) fn add(&mut self, ns: f64) {
        self.widen(1, ns, ns, ns);
        self.offer(ns);
        self.mark(self.count, self.total_ns);
    }

    pub(crate) fn absorb(&mut self, other: &Self, rank: Option<u64>) {
        for &(count, ns) in &other.progress {
            self.mark(self.count + count, self.total_ns + ns);
        }
        self.widen(other.count, other.total_ns, other.min_ns, other.max_ns);
        other.kept.iter().for_each(|&ns| self.offer(ns));
        if let Some(rank) = rank {
            *self.rank_ns.entry(rank).or_default() += other.total_ns;
        }
    }

    fn widen(&mut self, count: u64, total: f64, min: f64, max: f64) {
        self.min_ns = if self.count == 0 { min } else { self.min_ns.min(min) };
        self.max_ns = self.max_ns.max(max);
        self.count += count;
        self.total_ns += total;
    }

    /// Reservoir sampling, seeded by position so that a file always gives the same report.
    fn offer(&mut self, ns: f64) {
        self.offered += 1;
        if self.kept.len() < KEPT {
            return self.kept.push(ns);
        }
        let slot = fastrand::Rng::with_seed(self.offered).u64(..self.offered);
        if let Some(kept) = self.kept.get_mut(slot as usize) {
            *kept = ns;
        }
    }

    fn mark(&mut self, count: u64, total_ns: f64) {
        let stride = count.div_ceil(KEPT as u64 / 2).next_power_of_two();
        if self.progress.last().is_some_and(|last| count - last.0 < stride) {
            return;
        }
        self.progress.push((count, total_ns));
        if self.progress.len() > KEPT {
            self.progress.dedup_by(|later, earlier| later.0 - earlier.0 < stride);
        }
    }

    /// The time that the first `launches` took, interpolated.
    fn total_after(&self, launches: f64) -> f64 {
        let next = self.progress.partition_point(|&(count, _)| (count as f64) < launches);
        let (from, below) = next.checked_sub(1).map_or((0, 0.0), |last| self.progress[last]);
        let (to, above) = self.progress.get(next).copied().unwrap_or((self.count, self.total_ns));
        below + (above - below) * (launches - from as f64) / (to - from).max(1) as f64
    }

    /// The time of each run, if every launch is kept and the runs have equally many.
    pub(crate) fn exact_runs(&self, runs: u64) -> Option<Vec<f64>> {
        let is_whole = self.kept.len() as u64 == self.count && self.count.is_multiple_of(runs);
        let each = (self.count / runs) as usize;
        is_whole.then(|| self.kept.chunks(each).map(|run| run.iter().sum()).collect())
    }

    /// The mean time of some of the `runs`, over which the launches are taken to be spread evenly.
    pub(crate) fn mean_of_runs(&self, runs: u64, Range { start, end }: Range<u64>) -> f64 {
        let after = |run: u64| self.total_after(run as f64 * self.count as f64 / runs as f64);
        (after(end) - after(start)) / (end - start) as f64
    }

    /// The time of each run, or else the mean time of a run in each of several stretches.
    fn times_of_runs(&self, runs: u64) -> Vec<f64> {
        let stretches = runs.min(self.count).min(STRETCHES);
        let edge = |stretch: u64| stretch * runs / stretches;
        let mean = |stretch: u64| self.mean_of_runs(runs, edge(stretch)..edge(stretch + 1));
        match self.exact_runs(runs) {
            Some(times) => times,
            None if self.count == runs => self.kept.clone(),
            None => (0..stretches).map(mean).collect(),
        }
    }

    pub(crate) fn scale(&mut self, factor: f64) {
        let totals = [&mut self.total_ns, &mut self.min_ns, &mut self.max_ns];
        totals.into_iter().chain(&mut self.kept).for_each(|ns| *ns *= factor);
        self.progress.iter_mut().for_each(|(_, ns)| *ns *= factor);
    }

    pub(crate) fn median_ns(&self) -> f64 {
        quantiles(self.kept.clone(), [0.5])[0]
    }

    /// From launches.
    pub(crate) fn per_run(&self, runs: u64, band: Band) -> Estimate {
        band.estimate(self.times_of_runs(runs))
    }

    /// From a sampling profiler, whose counts vary as Poisson's law has it.
    pub(crate) fn per_sampled_run(&self, runs: u64) -> Estimate {
        let ns = self.total_ns / runs as f64;
        Estimate { ns, spread_ns: ns / (self.count as f64).sqrt() }
    }
}

/// Interpolated between neighbours; zero if there are no values.
pub(crate) fn quantiles<const N: usize>(mut values: Vec<f64>, shares: [f64; N]) -> [f64; N] {
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return [0.0; N] };
    shares.map(|share| {
        let place = share * last as f64;
        let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
        below + (above - below) * place.fract()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(times: impl IntoIterator<Item = f64>) -> Tally {
        let mut tally = Tally::default();
        times.into_iter().for_each(|ns| tally.add(ns));
        tally
    }

    #[test]
    fn a_long_profile_keeps_exact_totals_and_a_fair_sample() {
        let tally = tally((1..=100_000).map(f64::from));
        assert_eq!((tally.total_ns, tally.min_ns, tally.max_ns), (5_000_050_000.0, 1.0, 1e5));
        assert_eq!(tally.kept.len(), KEPT);
        assert!((tally.median_ns() - 50_000.0).abs() < 5_000.0, "{}", tally.median_ns());
    }

    #[test]
    fn a_kernel_with_several_sizes_in_a_run_is_summed_by_run() {
        let steady = tally([1.0, 100.0, 5.0].repeat(10));
        assert_eq!(steady.per_run(10, Band::Middle), Estimate { ns: 106.0, spread_ns: 0.0 });
    }

    #[test]
    fn sizes_within_a_run_are_not_noise_however_many_launches_there_are() {
        let run: Vec<_> = (0..71).map(|launch| if launch < 50 { 20.0 } else { 400.0 }).collect();
        for runs in [14, 15, 333, 20_000] {
            let mut long = tally(run.repeat(runs));
            long.absorb(&long.clone(), None);
            let Estimate { ns, spread_ns } = long.per_run(2 * runs as u64, Band::Middle);
            assert!((ns - 9400.0).abs() < 94.0 && spread_ns < 94.0, "{runs}: {ns} {spread_ns}");
            assert!(long.progress.len() <= KEPT);
        }
    }

    #[test]
    fn a_kernel_that_not_every_run_launches_counts_for_its_share() {
        for launches in [1, 5, 14] {
            let ns = tally(vec![100.0; launches]).per_run(10, Band::Middle).ns;
            assert!((ns - 10.0 * launches as f64).abs() < 1e-9, "{launches}: {ns}");
        }
    }
}
