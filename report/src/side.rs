//! One side of a row of a diff: some kernels of one profile.

use crate::Profile;
use crate::runs::{ENOUGH_RUNS, Interval, Runs, standard_errors};
use crate::tally::{Band, Estimate, Tally};

#[derive(Default)]
pub(crate) struct Side {
    pub symbols: Vec<String>,
    pub time: Estimate,
}

impl Side {
    pub(crate) fn total<'s>(sides: impl Iterator<Item = &'s Self>) -> Self {
        sides.fold(Self::default(), |mut all, side| {
            all.symbols.extend(side.symbols.iter().cloned());
            all.time.ns += side.time.ns;
            all.time.spread_ns = all.time.spread_ns.hypot(side.time.spread_ns);
            all
        })
    }

    fn tallies<'p>(&self, profile: &'p Profile) -> Vec<&'p Tally> {
        self.symbols.iter().map(|symbol| &profile.kernels[symbol]).collect()
    }

    /// Its time by each of `bands`, with a margin. Its spread is widened to that of its kernels
    /// together, since a busy machine slows them all at once.
    pub(crate) fn measure(
        &mut self,
        profile: &Profile,
        runs: Option<u64>,
        bands: &[Band],
    ) -> Option<Vec<Interval>> {
        let tallies = self.tallies(profile);
        let samples = tallies.iter().map(|tally| tally.count).max().unwrap_or(0);
        let whole = match runs {
            _ if tallies.is_empty() => Interval::default(),
            _ if profile.is_sampled() => {
                let margin_ns = standard_errors(samples as usize) * self.time.spread_ns;
                Interval { ns: self.time.ns, margin_ns }
            }
            Some(runs) => {
                let runs = Runs::new(profile, &tallies, runs);
                self.time.spread_ns = self.time.spread_ns.max(runs.estimate(bands[0]).spread_ns);
                let intervals = bands.iter().map(|&band| runs.interval(band));
                return intervals.collect::<Option<_>>().filter(|_| samples >= ENOUGH_RUNS);
            }
            None => {
                // A kernel that was launched only a few times could as well have taken twice as long.
                let rough =
                    |tally: &Tally| Interval { ns: tally.total_ns, margin_ns: tally.total_ns };
                let each =
                    tallies.iter().map(|tally| Interval::of_total(tally).unwrap_or(rough(tally)));
                let known = tallies.iter().filter_map(|tally| Interval::of_total(tally));
                self.time.spread_ns =
                    known.fold(Interval::default(), Interval::plus).margin_ns / 2.0;
                each.reduce(Interval::plus).filter(|_| samples >= ENOUGH_RUNS)?
            }
        };
        Some(vec![whole; bands.len()])
    }

    /// Its mean time in a run of one rank.
    pub(crate) fn in_rank(&self, profile: &Profile, rank: u64) -> Option<f64> {
        let runs = profile.ranks.get(&rank)?.unwrap_or(1);
        let tallies = self.tallies(profile);
        Some(tallies.iter().filter_map(|tally| tally.rank_ns.get(&rank)).sum::<f64>() / runs as f64)
    }

    pub(crate) fn add(&mut self, symbol: &str, time: Estimate) {
        self.symbols.push(symbol.into());
        self.time.ns += time.ns;
        // Neighbours in a layer are slowed together, so their spreads add up in full.
        self.time.spread_ns += time.spread_ns;
    }
}
