//! The times of one kernel, in bounded memory.

use std::collections::BTreeMap;

/// Medians are exact up to this many launches, and come from a uniform sample beyond.
const KEPT: usize = 1024;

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

impl Tally {
    pub(crate) fn add(&mut self, ns: f64) {
        self.widen(1, ns, ns, ns);
        self.offer(ns);
    }

    pub(crate) fn absorb(&mut self, other: &Self, rank: Option<u64>) {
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

    pub(crate) fn scale(&mut self, factor: f64) {
        let totals = [&mut self.total_ns, &mut self.min_ns, &mut self.max_ns];
        totals.into_iter().chain(&mut self.kept).for_each(|ns| *ns *= factor);
    }

    pub(crate) fn median_ns(&self) -> f64 {
        quantiles(self.kept.clone(), [0.5])[0]
    }

    /// From launches.
    pub(crate) fn per_run(&self, runs: u64, band: Band) -> Estimate {
        let launches = self.count as f64 / runs as f64;
        let is_whole = self.kept.len() as u64 == self.count && self.count.is_multiple_of(runs);
        if !is_whole && launches.round() != 1.0 {
            // Launches cannot be put into runs, so their differences all count as noise.
            let mean = self.total_ns / self.count as f64;
            let squares: f64 = self.kept.iter().map(|ns| (ns - mean).powi(2)).sum();
            let variance = squares / self.kept.len() as f64;
            return Estimate { ns: mean * launches, spread_ns: (variance * launches).sqrt() };
        }
        let sums = self.kept.chunks(launches.round() as usize).map(|run| run.iter().sum());
        // The last figure is how many deviations wide that band of a normal distribution is.
        let (shares, deviations) = match band {
            Band::Middle => ([0.25, 0.5, 0.75], 1.35),
            Band::Faster => ([0.05, 0.25, 0.45], 1.52),
        };
        let [low, middle, high] = quantiles(sums.collect(), shares);
        Estimate { ns: middle, spread_ns: (high - low) / deviations }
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
}
