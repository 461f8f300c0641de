//! Whether a diff stays within a limit.
//!
//! A gate passes only what it can see: the total, and each row that matters, must be within the
//! limit even at the top of its confidence interval.

use std::collections::BTreeSet;

use crate::Diff;
use crate::diff::{Change, Verdict};
use crate::render::printable;
use crate::runs::ENOUGH_RUNS;

/// The largest rows that together take this share of the time matter.
const BULK: f64 = 0.9;
/// So does any row that takes this share.
const LARGE: f64 = 0.01;

/// What a limit makes of a [`Diff`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gate {
    /// Nothing that matters can be above the limit.
    Passed,
    /// A line for each row, and for the total, that is above the limit and beyond noise.
    Failed(Vec<String>),
    /// Nothing is clearly above the limit, but something could be.
    Undecided {
        /// A line for each thing that cannot be seen.
        doubts: Vec<String>,
        /// What to record instead.
        remedies: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Remedy {
    WholeProfiles,
    OneProfiler,
    CountedRuns,
    MoreRuns,
    MoreSamples,
    Repeats,
    EachRank,
    HigherLimit,
}

impl Diff {
    /// Checks that no kernel or layer, nor the total, got slower by more than `percent`.
    pub fn gate(&self, percent: f64) -> Gate {
        // A row that appeared or vanished has no ratio, and counts in the total.
        let rows = self.changes.iter().filter(|row| row.is_on_both_sides());
        let all = || [&self.whole].into_iter().chain(rows.clone());
        let allowed_ns = |change: &Change| change.old.time.ns * percent / 100.0;
        let is_above = |change: &Change| change.delta_ns() > allowed_ns(change);
        let failed = all().filter(|change| change.verdict() == Verdict::Slower && is_above(change));
        let failures: Vec<_> = failed.map(|change| self.failure(change)).collect();
        if !failures.is_empty() {
            return Gate::Failed(failures);
        }

        let mut doubts: Vec<_> =
            self.gaps.iter().map(|gap| (gap.clone(), Remedy::WholeProfiles)).collect();
        if self.mixes_clocks {
            doubts.push(("only one side adds up all threads".into(), Remedy::OneProfiler));
        }
        let least_ns = self.least_that_matters();
        for change in all() {
            // However small a row is, it matters if it seems to have cost time that shows.
            let shows = is_above(change) && change.delta_ns() > self.least_change_ns;
            if shows || change.larger_ns() >= least_ns {
                doubts.extend(self.doubt(change, allowed_ns(change)));
            }
        }
        if doubts.is_empty() {
            return Gate::Passed;
        }
        let mut remedies: BTreeSet<_> = doubts.iter().map(|&(_, remedy)| remedy).collect();
        remedies.extend((!self.is_per_run).then_some(Remedy::CountedRuns));
        Gate::Undecided {
            doubts: doubts.into_iter().map(|(doubt, _)| doubt).collect(),
            remedies: remedies.into_iter().map(Remedy::text).collect(),
        }
    }

    fn name_of(&self, change: &Change) -> String {
        if std::ptr::eq(change, &self.whole) { "the total".into() } else { printable(&change.name) }
    }

    fn failure(&self, change: &Change) -> String {
        match change.delta_ns() / change.old.time.ns {
            f64::INFINITY => format!("{} took no time before", self.name_of(change)),
            share => format!("{} is {:.1}% slower", self.name_of(change), share * 100.0),
        }
    }

    fn doubt(&self, change: &Change, allowed_ns: f64) -> Option<(String, Remedy)> {
        let name = self.name_of(change);
        let percent = |ns: f64| format!("{:+.1}%", 100.0 * ns / change.old.time.ns.max(1.0));
        let Some(most_ns) = change.most_ns else {
            return Some((format!("{name} was timed too few times to tell"), Remedy::MoreRuns));
        };
        let (delta_ns, most_ns) = (change.delta_ns(), most_ns.max(change.delta_ns()));
        if most_ns > allowed_ns {
            let [moved, most] = [delta_ns, most_ns].map(percent);
            let doubt = format!("{name} moved by {moved}, and may have by {most}");
            return Some(match delta_ns > allowed_ns && most_ns < change.floor_ns {
                true => (doubt, Remedy::HigherLimit),
                false if self.is_sampled => (doubt, Remedy::MoreSamples),
                false => (doubt, Remedy::Repeats),
            });
        }
        // The typical run of all ranks together does not show one that lags.
        let (rank, share) = change.worst_rank?;
        let ns = share * change.old.time.ns;
        (ns > allowed_ns && ns > change.floor_ns)
            .then(|| (format!("{name} moved by {} in rank {rank}", percent(ns)), Remedy::EachRank))
    }

    /// The time of the smallest row that matters.
    fn least_that_matters(&self) -> f64 {
        let mut times: Vec<_> = self.changes.iter().map(Change::larger_ns).collect();
        times.sort_by(|a, b| b.total_cmp(a));
        let (all, mut so_far) = (times.iter().sum::<f64>(), 0.0);
        let last_of_bulk = times.into_iter().find(|ns| {
            so_far += ns;
            so_far >= BULK * all
        });
        last_of_bulk.unwrap_or(0.0).min(LARGE * self.whole.larger_ns())
    }
}

impl Remedy {
    fn text(self) -> String {
        match self {
            Self::WholeProfiles => "record both sides again, so that no launch is left out".into(),
            Self::OneProfiler => "record both sides with the same profiler".into(),
            Self::CountedRuns => {
                "mark the runs, as `kernym profile` and torch.profiler's step() do".into()
            }
            Self::MoreRuns => format!(
                "record at least {ENOUGH_RUNS} runs of each side, as `kernym trace --runs 50` does"
            ),
            Self::MoreSamples => {
                "record more runs, or use `kernym trace`, which times each launch".into()
            }
            Self::Repeats => {
                "on a quiet machine, record the two sides in turn, five times each, as with \
                `kernym trace --runs 50 -o old/1.json`, and compare the two folders"
                    .into()
            }
            Self::EachRank => "compare that rank's own files".into(),
            Self::HigherLimit => {
                "processes differ by that much by chance, so raise the limit, record \
                larger inputs, or compare whole layers with --depth"
                    .into()
            }
        }
    }
}
