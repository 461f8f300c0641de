//! Times the most promising schedules of a model's kernels, and stores the fastest for the device.
//!
//! Each kernel is timed inside the whole model, so that it sees realistic caches and neighbours.
//! Round `n` compiles the model with the `n`th candidate for every problem at once. Each round also
//! times the cost model's choices again, so that a drift in the machine's speed affects both.

mod samples;
mod trial;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, thread};

use kernym_compiler::{Choices, Decision, Model, Options, Target};
use kernym_format::files::cached;
use kernym_runtime::{Gpu, SessionOptions};

pub use samples::Sample;
use trial::Trial;

use crate::cache::Cache;
use crate::error::Error;

/// A candidate wins only below this ratio to the time of the cost model's choice. A smaller gain
/// may be noise.
const MAX_TIME_RATIO: f64 = 0.98;
/// How many of a problem's candidates are timed.
const CANDIDATES: usize = 8;

struct Tuner<'a> {
    cache: &'a Cache,
    options: &'a Options,
    session: &'a SessionOptions,
}

impl Cache {
    /// Makes `model` use the fastest schedules for this machine. Kernels that have not been tuned
    /// before are timed first. Symbols do not change.
    ///
    /// `session` says how the model will be run. `progress` is called before each round, with the
    /// number of rounds that are done and the total.
    pub fn tune(
        &self,
        model: &mut Model,
        options: &Options,
        session: &SessionOptions,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<(), Error> {
        let file = self.winners_file(options, session)?;
        let mut winners = read_winners(&file);
        model.choose(winners.clone());
        let decisions = model.plan(options)?.decisions().to_vec();
        let is_untuned = |decision: &&Decision| {
            decision.candidates.len() > 1 && !winners.contains_key(&decision.problem)
        };
        let untuned: BTreeMap<_, _> = decisions
            .iter()
            .filter(is_untuned)
            .map(|it| (&*it.problem, &it.candidates[..]))
            .collect();
        let is_used = |problem: &String| decisions.iter().any(|it| it.problem == *problem);
        winners.retain(|problem, _| is_used(problem));
        if !untuned.is_empty() {
            let tuner = Tuner { cache: self, options, session };
            winners.extend(tuner.find_winners(model, &winners, &untuned, &mut progress)?);
            // Another process may have added to the file meanwhile.
            let all = read_winners(&file).into_iter().chain(winners.clone()).collect();
            write_winners(&file, &all).map_err(|source| self.failed(source))?;
            self.evict();
        }
        model.choose(winners);
        Ok(())
    }

    /// There is one file for each device, precision and release of the compiler.
    fn winners_file(&self, options: &Options, session: &SessionOptions) -> Result<PathBuf, Error> {
        let device = match options.target {
            Target::Cuda(_) => format!("{:?}", Gpu::numbered(session.gpu)?),
            _ => {
                let all = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
                let is_fixed =
                    |line: &&str| line.starts_with("model") || line.starts_with("cache size");
                let lines: Vec<_> =
                    all.lines().take_while(|line| !line.is_empty()).filter(is_fixed).collect();
                format!("{lines:?}{:?}", session.threads.or(thread::available_parallelism().ok()))
            }
        };
        let key =
            blake3::hash(format!("{device}{options:?}{}", kernym_compiler::SOURCE_HASH).as_bytes());
        Ok(self.tuning_file(key))
    }
}

/// A file that is missing or damaged only means that its problems are timed again.
fn read_winners(file: &Path) -> Choices {
    cached::read(file).and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
}

fn write_winners(file: &Path, winners: &Choices) -> std::io::Result<()> {
    cached::write(file, &serde_json::to_vec_pretty(winners)?)
}

impl Tuner<'_> {
    /// Gives a choice for each of the `untuned` problems, which come with their candidates.
    fn find_winners(
        &self,
        model: &mut Model,
        known: &Choices,
        untuned: &BTreeMap<&str, &[String]>,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Choices, Error> {
        let choices = |rank: &dyn Fn(&str) -> usize| -> Choices {
            let take = |(&problem, all): (&&str, &&[String])| {
                (problem.to_string(), all.get(rank(problem)).unwrap_or(&all[0]).clone())
            };
            known.clone().into_iter().chain(untuned.iter().map(take)).collect()
        };
        let ranks = untuned.values().map(|all| all.len()).max().unwrap_or(0).min(CANDIDATES);
        progress(0, ranks + 1);
        let mut baseline = self.compile(model, choices(&|_| 0))?;
        // For each problem, the best rank so far and the ratio of its time to the baseline's.
        let mut best: HashMap<&str, _> =
            untuned.keys().map(|&it| (it, (0, MAX_TIME_RATIO))).collect();
        for rank in 1..ranks {
            progress(rank, ranks + 1);
            let mut trial = self.compile(model, choices(&|_| rank))?;
            let (new, old) = (trial.time_problems(model)?, baseline.time_problems(model)?);
            for (problem, best) in best.iter_mut().filter(|it| rank < untuned[it.0].len()) {
                // This problem may be absent, if another kernel's choice changed its layout.
                let times = new.get(*problem).zip(old.get(*problem));
                let ratio = times.map_or(1.0, |(new, old)| new / old);
                if ratio < best.1 {
                    *best = (rank, ratio);
                }
            }
        }
        // Neighbours affect each other, so the winners must also win together.
        progress(ranks, ranks + 1);
        let winners = choices(&|problem| best[problem].0);
        let mut together = self.compile(model, winners.clone())?;
        let is_faster = together.is_faster_than(&mut baseline, model)?;
        Ok(if is_faster { winners } else { choices(&|_| 0) })
    }

    fn compile(&self, model: &mut Model, choices: Choices) -> Result<Trial, Error> {
        Trial::compile(self.cache, model, self.options, self.session, choices)
    }
}
