//! `kernym trace`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use kernym::{Session, Tracer};
use kernym_runtime::manifest::{Machine, Manifest};
use kernym_runtime::trace::SharedTracer;
use serde_json::{Value, json};

use super::waits;
use crate::cli::args::generation::{Generation, GenerationArgs, Phase};
use crate::cli::args::session::SessionArgs;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::{micros, note, print, print_json, say};

const WARM_UP_RUNS: usize = 2;
/// Long enough for clocks and caches to settle.
const WARM_UP: Duration = Duration::from_millis(200);

/// Run the model, read the launched names back, check them against the plan, and time each kernel
#[derive(Args)]
#[command(after_help = "Example: kernym trace model.onnx --target cuda --precision f16")]
pub struct Trace {
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    generation: GenerationArgs,
    /// How many runs to trace; each kernel's time is that of its median run. With --prompt, it counts prompts
    #[arg(long, value_name = "N", default_value = "10")]
    runs: NonZeroUsize,
    /// Where to write the timeline, as Kineto's JSON for Perfetto and Holistic Trace Analysis. In a
    /// folder, it is rank-N.json
    #[arg(short, long, value_name = "TRACE.json")]
    output: Option<PathBuf>,
    /// Print the names of one run's launches, and the times, as JSON
    #[arg(long)]
    json: bool,
}

impl Trace {
    pub fn execute(mut self) -> Outcome {
        self.session.model.protect_from(self.output.as_deref().map(kernym::Trace::file_for))?;
        let generation = self.generation.load(&mut self.session)?;
        let has_phases = generation.is_some();
        let (recorded, session) = match generation {
            Some(mut generation) => (self.record_phases(&mut generation), generation.session),
            None => {
                let mut session = self.session.load()?.session;
                (self.record(&mut session), session)
            }
        };
        let trace = match recorded {
            Err(reason @ kernym_runtime::Error::OtherProfiler { .. }) => {
                note(reason);
                if let Some(path) = &self.output {
                    note(format_args!("{} is not written", path.display()));
                }
                return if self.json {
                    print_json(&json!({ "launched": null, "dropped": null }))
                } else {
                    Ok(())
                };
            }
            recorded => recorded?,
        };
        let manifest = session.manifest();
        if let Some(path) = &self.output {
            trace.save(std::slice::from_ref(manifest), path)?;
        }
        match manifest.machine {
            _ if has_phases => self.print_phases(&trace, manifest),
            _ if self.json => print_json(&describe(&trace, manifest)),
            Machine::Cpu { .. } => print(&table(&trace)),
            Machine::Cuda { .. } => {
                print(&(table(&trace) + &whole_run(&trace) + &waits::table(&trace, manifest)))
            }
        }?;
        trace.check(manifest).map_err(|mismatch| Failure::Check(mismatch.to_string()))?;
        let counts = || trace.launches_by_run().map(<[_]>::len);
        let names = match (counts().min(), counts().max()) {
            (Some(least), Some(most)) if least < most && !manifest.steps().is_empty() => {
                format!("{least} to {most}")
            }
            _ => (trace.launches.len() / trace.runs.max(1)).to_string(),
        };
        say(format_args!("read back {names} names in each of {} runs, all as planned", trace.runs));
        Ok(())
    }

    fn record_phases(&self, generation: &mut Generation) -> kernym_runtime::Result<kernym::Trace> {
        let (tracer, lengths, mut labels) =
            (SharedTracer::start_alone(), generation.lengths, Vec::new());
        for phase in (0..self.runs.get()).flat_map(|_| Phase::ALL) {
            lengths.runs(phase).try_for_each(|run| generation.run(run, Some(&tracer)))?;
            labels.extend(lengths.runs(phase).map(|_| phase.name()));
        }
        let (mut trace, _) = tracer.stop()?;
        trace.label_runs(labels);
        Ok(trace)
    }

    fn print_phases(&self, trace: &kernym::Trace, manifest: &Manifest) -> Outcome {
        let phases = Phase::ALL.map(|phase| (phase.name(), trace.phase(phase.name())));
        if !self.json {
            let is_cuda = matches!(manifest.machine, Machine::Cuda { .. });
            let table = |it| table(it) + &if is_cuda { whole_run(it) } else { String::new() };
            let each = phases
                .each_ref()
                .map(|(name, it)| format!("{name}, {} runs\n{}", it.runs, table(it)));
            return print(&each.join("\n"));
        }
        let mut whole = describe(trace, manifest);
        whole["phases"] = Value::from_iter(phases.iter().map(|(name, phase)| {
            let mut described = describe(phase, manifest);
            described["phase"] = (*name).into();
            described
        }));
        print_json(&whole)
    }

    fn record(&self, session: &mut Session) -> kernym_runtime::Result<kernym::Trace> {
        // Unlike `launch`, `run` reports a bad index.
        (0..WARM_UP_RUNS).try_for_each(|_| session.run())?;
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            session.launch()?;
        }
        let mut tracer = Tracer::start_alone(session)?;
        (0..self.runs.get()).try_for_each(|_| tracer.launch())?;
        tracer.stop()
    }
}

fn describe(trace: &kernym::Trace, manifest: &Manifest) -> Value {
    let first_run = trace.launches_by_run().next().unwrap_or_default();
    let launched = Vec::from_iter(first_run.iter().map(|launch| &*launch.name));
    let kernels = trace.summary().into_iter().map(|kernel| {
        json!({ "symbol": kernel.name, "count": kernel.count, "total_us": micros(kernel.total), "median_us": micros(kernel.median), "per_run_us": micros(kernel.per_run) })
    });
    let path = trace.critical_path(manifest).into_iter().map(|launch| &*launch.name);
    json!({
        "launched": launched,
        "dropped": trace.dropped,
        "runs": trace.runs,
        "kernels": kernels.collect::<Value>(),
        "idle_us": micros(trace.idle_time()),
        "critical_path": path.collect::<Value>(),
        "waits": waits::describe(trace),
    })
}

/// Slowest first.
fn table(trace: &kernym::Trace) -> String {
    let mut kernels = trace.summary();
    kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.per_run));
    let total = micros(kernels.iter().map(|kernel| kernel.per_run).sum());
    let row = |time: f64, name: &str| {
        format!("{time:10.1} {:5.1}%  {name}\n", 100.0 * time / total.max(f64::MIN_POSITIVE))
    };
    let rows = String::from_iter(kernels.iter().map(|kernel| {
        let (count, name, runs) = (kernel.count, &kernel.name, trace.runs);
        let label =
            if count == runs { name } else { &format!("{name} ({count} launches in {runs} runs)") };
        row(micros(kernel.per_run), label)
    }));
    format!(
        "{:>10} {:>6}  kernel\n{rows}{}",
        "us",
        "share",
        row(total, &format!("all {} kernels", kernels.len()))
    )
}

/// The rows that take the kernels' total to the time of a run, which is what `bench` measures.
fn whole_run(trace: &kernym::Trace) -> String {
    let kernels = trace.summary().into_iter().map(|kernel| kernel.per_run).sum::<Duration>();
    let idle = trace.idle_time();
    let row = |time, name: &str| format!("{:10.1} {:6}  {name}\n", micros(time), "");
    row(idle, "outside kernels: launching and waiting") + &row(kernels + idle, "in all")
}
