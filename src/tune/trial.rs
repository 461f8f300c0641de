//! Compiles a model with given choices, and times the kernels that they affect.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use kernym_compiler::{Choices, Decision, Model, Options};
use kernym_format::files::Staging;
use kernym_runtime::{Session, SessionOptions, Tracer};

use crate::cache::{Cache, open_just_written};
use crate::error::Error;

const MIN_RUNS: usize = 7;
const MAX_RUNS: usize = 50;
const MIN_DURATION: Duration = Duration::from_millis(300);

/// A model that is compiled with some choices, and ready to run.
pub(super) struct Trial {
    session: Session,
    pub decisions: Vec<Decision>,
    _folder: Staging,
}

impl Trial {
    pub fn compile(
        cache: &Cache,
        model: &mut Model,
        options: &Options,
        session: &SessionOptions,
        choices: Choices,
    ) -> Result<Self, Error> {
        model.choose(choices);
        let plan = model.plan(options)?;
        let folder = cache.staging_folder()?;
        let mut store = cache.weight_store();
        plan.write_linked(folder.path(), &mut store)?;
        let mut session = session.clone();
        (session.focus, session.streams) = (None, NonZeroUsize::MIN);
        // Random inputs may hold an index that is out of range.
        (session.real_run, session.asserts) = (true, false);
        let mut session = Session::new(&open_just_written(folder.path())?, &session)?;
        session.seed_missing_inputs(0)?;
        Ok(Self { session, decisions: plan.decisions().to_vec(), _folder: folder })
    }

    pub fn symbol(&self, kernel: usize) -> String {
        self.session.manifest().kernels[kernel].symbol.to_string()
    }

    /// The seconds that a run spends on each problem.
    pub fn time_problems(&mut self, model: &Model) -> Result<HashMap<String, f64>, Error> {
        let symbols =
            self.session.manifest().kernels.iter().map(|kernel| kernel.symbol.to_string());
        let positions: HashMap<_, _> = symbols.zip(0..).collect();
        let mut tracer = Tracer::start_alone(&mut self.session)?;
        repeat(model, || tracer.launch())?;
        let mut times = vec![Vec::new(); positions.len()];
        for launch in &tracer.stop()?.launches {
            if let Some(&position) = positions.get(&*launch.name) {
                times[position].push(launch.duration.as_secs_f64());
            }
        }
        if let Some(missing) = times.iter().position(Vec::is_empty) {
            return Err(Error::Untimed { symbol: self.symbol(missing) });
        }
        let medians: Vec<_> = times.into_iter().map(median).collect();
        let mut totals = HashMap::new();
        for Decision { problem, kernels, .. } in &self.decisions {
            *totals.entry(problem.clone()).or_default() +=
                medians[kernels.clone()].iter().sum::<f64>();
        }
        Ok(totals)
    }

    pub fn is_faster_than(&mut self, other: &mut Self, model: &Model) -> Result<bool, Error> {
        let time = |trial: &mut Self| {
            let start = Instant::now();
            trial.session.launch().map(|()| start.elapsed().as_secs_f64())
        };
        let mut ratios = Vec::new();
        repeat(model, || {
            ratios.push(time(self)? / time(other)?);
            Ok(())
        })?;
        Ok(median(ratios) < 1.0)
    }
}

fn repeat(model: &Model, mut run: impl FnMut() -> kernym_runtime::Result<()>) -> Result<(), Error> {
    let start = Instant::now();
    (0..MAX_RUNS)
        .take_while(|&done| done < MIN_RUNS || start.elapsed() < MIN_DURATION)
        .try_for_each(|_| {
            model.check_interrupt()?;
            Ok(run()?)
        })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
