//! `kernym bench`.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::{Value, json};

use crate::cli::args::generation::{Generation, GenerationArgs, Phase};
use crate::cli::args::session::{Loaded, SessionArgs};
use crate::cli::failure::Outcome;
use crate::cli::output::{print, print_json};

/// Long enough for clocks and caches to settle.
const WARM_UP: Duration = Duration::from_millis(200);
const TIMED: Duration = Duration::from_secs(1);
const MIN_RUNS: usize = 10;
const MIN_GENERATIONS: usize = 3;

/// Time whole runs, after a warm-up
#[derive(Args)]
#[command(after_help = "Example: kernym bench model.onnx --threads 2 --dim batch=8")]
pub struct Bench {
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    generation: GenerationArgs,
    /// How many runs to time [default: a second's worth, and at least 10]; with --prompt, how many
    /// times to run it and its steps [default: at least 3]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn execute(mut self) -> Outcome {
        if let Some(generation) = self.generation.load(&mut self.session)? {
            return self.time_phases(generation);
        }
        let Loaded { mut session, compile_time } = self.session.load()?;
        // Unlike `launch`, `run` reports a bad index, which would make the timings meaningless.
        session.run()?;
        let mut time = |repeats, duration| time_runs(0..1, repeats, duration, |_| session.launch());
        time(2, WARM_UP)?;
        let times = match self.runs {
            Some(runs) => time(runs.get(), Duration::ZERO)?,
            None => time(MIN_RUNS, TIMED)?,
        };
        let (times, compile) = (Times::new(times), compile_time.as_secs_f64());
        if self.json {
            let mut described = times.describe();
            described["compile_s"] = compile.into();
            return print_json(&described);
        }
        print(&format!("{}\n{compile:.2} s to compile and load\n", times.line("a run")))
    }

    fn time_phases(&self, mut generation: Generation) -> Outcome {
        let (least, duration) =
            self.runs.map_or((MIN_GENERATIONS, TIMED), |runs| (runs.get(), Duration::ZERO));
        let (mut text, mut phases) = (String::new(), Vec::new());
        let lengths = generation.lengths;
        // Each phase is timed by itself, because a GPU lowers its clocks for a while after a long prompt.
        for phase in Phase::ALL {
            let mut time = |repeats, duration| {
                time_runs(lengths.runs(phase), repeats, duration, |run| generation.run(run, None))
            };
            time(1, WARM_UP)?;
            let times = Times::new(time(least, duration)?);
            let tokens = generation.batch * lengths.positions(lengths.runs(phase).start).len();
            let (name, rate) = (phase.name(), tokens as f64 * 1e6 / times.percentile(50));
            let line = times.line(if phase == Phase::Prompt { "a prompt" } else { "a step" });
            text += &format!("{name}: {rate:.1} tokens a second, {line}\n");
            let mut described = times.describe();
            (described["phase"], described["tokens_per_s"]) = (name.into(), rate.into());
            phases.push(described);
        }
        let compile = generation.compile_time.as_secs_f64();
        if self.json {
            return print_json(&json!({ "phases": phases, "compile_s": compile }));
        }
        print(&format!("{text}{compile:.2} s to compile and load\n"))
    }
}

/// From the shortest to the longest.
struct Times(Vec<Duration>);

impl Times {
    fn new(mut times: Vec<Duration>) -> Self {
        times.sort();
        Self(times)
    }

    /// In microseconds.
    fn percentile(&self, percent: usize) -> f64 {
        self.0[self.0.len() * percent / 100].as_secs_f64() * 1e6
    }

    fn describe(&self) -> Value {
        let [min, low, median, high] = [0, 10, 50, 90].map(|it| self.percentile(it));
        json!({ "median_us": median, "min_us": min, "p10_us": low, "p90_us": high, "runs": self.0.len() })
    }

    fn line(&self, each: &str) -> String {
        let ([low, median, high], runs) =
            ([10, 50, 90].map(|it| self.percentile(it)), self.0.len());
        format!("{median:.1} us {each} (median of {runs}; 80% lie from {low:.1} to {high:.1})")
    }
}

/// Times each of the `runs`, which are repeated at least `repeats` times and for at least `duration`.
fn time_runs(
    runs: Range<usize>,
    repeats: usize,
    duration: Duration,
    mut run: impl FnMut(usize) -> kernym_runtime::Result<()>,
) -> Outcome<Vec<Duration>> {
    let (first, mut times) = (Instant::now(), Vec::new());
    while times.len() < repeats * runs.len() || first.elapsed() < duration {
        for number in runs.clone() {
            let start = Instant::now();
            run(number)?;
            times.push(start.elapsed());
        }
    }
    Ok(times)
}
