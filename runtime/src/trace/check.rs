//! Comparing what ran with what was planned.

use std::fmt;

use indexmap::IndexMap;
use kernym_format::manifest::Manifest;

use super::{Launched, Trace};
use crate::order::dependencies;

/// How many differences a message lists.
const MAX_SHOWN: usize = 20;

/// A [`Trace`] that is not what the manifest planned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// What differs; at least one thing.
    pub differences: Vec<Difference>,
}

/// One way in which a trace departs from the plan.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Difference {
    /// Records were lost, so the trace is incomplete.
    Dropped { records: u64 },
    /// A kernel ran more or less often than planned. One that is not in the plan has `planned` 0.
    Count { name: String, planned: usize, launched: usize },
    /// The right kernels ran in the wrong order, first at this index of the trace's launches.
    Order { position: usize, planned: String, launched: String },
    /// On several streams, a kernel started before one that it depends on had finished.
    Dependency { run: usize, name: String, needs: String },
}

impl Trace {
    /// Checks that each run launched the kernels of `manifest`, and nothing else. On one stream
    /// they must come in its order; on several, each must come after those that it depends on.
    ///
    /// If the model has branches or loops, each run must have taken one of the paths through them.
    pub fn check(&self, manifest: &Manifest) -> Result<(), Mismatch> {
        let mut differences = match manifest.steps() {
            [] => self.differences(manifest),
            _ => Vec::from_iter(self.departure_from_steps(manifest)),
        };
        if self.dropped > 0 {
            differences.insert(0, Difference::Dropped { records: self.dropped });
        }
        if differences.is_empty() { Ok(()) } else { Err(Mismatch { differences }) }
    }

    fn differences(&self, manifest: &Manifest) -> Vec<Difference> {
        let plan = (0..self.runs).flat_map(|_| &manifest.kernels).map(|k| k.symbol.as_str());
        let mut counts: IndexMap<&str, (usize, usize)> = IndexMap::new();
        plan.clone().for_each(|name| counts.entry(name).or_default().0 += 1);
        self.names().for_each(|name| counts.entry(name).or_default().1 += 1);

        let mut differences = Vec::new();
        for (name, (planned, launched)) in counts {
            if planned != launched {
                differences.push(Difference::Count { name: name.into(), planned, launched });
            }
        }
        // One missing launch shifts all that follow, so we check the order only if the counts
        // agree.
        if differences.is_empty() && self.is_concurrent {
            differences = self.broken_dependencies(manifest);
        } else if differences.is_empty()
            && let Some((position, (planned, launched))) =
                plan.zip(self.names()).enumerate().find(|(_, (a, b))| a != b)
        {
            let (planned, launched) = (planned.into(), launched.into());
            differences.push(Difference::Order { position, planned, launched });
        }
        differences
    }

    /// Each kernel must have been launched once in every run.
    fn broken_dependencies(&self, manifest: &Manifest) -> Vec<Difference> {
        let mut launches: IndexMap<&str, Vec<&Launched>> =
            manifest.kernels.iter().map(|kernel| (kernel.symbol.as_str(), Vec::new())).collect();
        self.launches.iter().for_each(|launch| launches[&*launch.name].push(launch));

        let edges = dependencies(manifest).into_iter().enumerate();
        let edges = edges.flat_map(|(step, needs)| needs.into_iter().map(move |need| (step, need)));
        let broken = edges.filter_map(|(step, need)| {
            let mut runs = launches[step].iter().zip(&launches[need]);
            let run = runs.position(|(launch, needed)| launch.start < needed.end())?;
            let [name, needs] = [step, need].map(|step| manifest.kernels[step].symbol.to_string());
            Some(Difference::Dependency { run, name, needs })
        });
        broken.collect()
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dropped { records } => write!(f, "records lost: {records}"),
            Self::Count { name, planned, launched } => {
                write!(f, "{name}: planned {planned}, launched {launched}")
            }
            Self::Order { position, planned, launched } => {
                write!(f, "launch {position} was {launched}, where {planned} was planned")
            }
            Self::Dependency { run, name, needs } => {
                write!(f, "in run {run}, {name} started before {needs} had finished")
            }
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the kernels that ran differ from the plan:")?;
        for difference in self.differences.iter().take(MAX_SHOWN) {
            write!(f, "\n  {difference}")?;
        }
        if self.differences.len() > MAX_SHOWN {
            write!(f, "\n  and {} more", self.differences.len() - MAX_SHOWN)?;
        }
        Ok(())
    }
}

impl std::error::Error for Mismatch {}
