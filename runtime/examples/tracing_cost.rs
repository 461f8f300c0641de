//! Measures what tracing and a monitor cost: `tracing_cost ARTIFACT [THREADS]`.
//!
//! Short traced and untraced batches alternate, so that both see the same noise.

use std::env;
use std::error::Error;
use std::time::{Duration, Instant};

use kernym_runtime::{Artifact, Monitor, Result, Session, SessionOptions, Tracer};

const ROUNDS: usize = 30;
/// A batch has at least this many runs, and lasts long enough to outweigh a slow first one.
const BATCH: (usize, Duration) = (5, Duration::from_millis(20));

fn main() -> Result<(), Box<dyn Error>> {
    let artifact = Artifact::open(env::args().nth(1).ok_or("give the folder of an artifact")?)?;
    let mut options = SessionOptions::default();
    options.threads = env::args().nth(2).map(|threads| threads.parse()).transpose()?;
    let mut session = Session::new(&artifact, &options)?;
    session.seed_missing_inputs(0)?;
    session.run()?;

    // CUPTI comes last, because its hooks stay in the driver.
    let (mut off, mut traced, mut monitored, mut rows) = (vec![], vec![], vec![], vec![]);
    for _ in 0..ROUNDS {
        let monitor = Monitor::start();
        monitored.push(time(|| session.launch())?);
        drop(monitor);
        off.push(time(|| session.launch())?);
        let mut tracer = Tracer::start_alone(&mut session)?;
        traced.push(time(|| tracer.launch())?);
        let trace = tracer.stop()?;
        trace.check(artifact.manifest())?;
        let kernels: Duration = trace.summary().iter().map(|kernel| kernel.median).sum();
        rows.push((kernels + trace.idle_time()).as_secs_f64() * 1e6);
    }
    let mut tracer = Tracer::start(&mut session)?;
    let whole_process = (0..ROUNDS).map(|_| time(|| tracer.launch())).collect::<Result<_>>()?;

    println!("{} kernels", artifact.manifest().kernels.len());
    println!("{:28}{:10.1} us", "untraced", median(off.clone()));
    for (label, times) in [
        ("traced alone", traced),
        ("that trace's rows and gap", rows),
        ("monitored", monitored),
        ("traced with the process", whole_process),
    ] {
        let added = median(times.iter().zip(&off).map(|(on, off)| on / off - 1.0).collect());
        println!("{label:28}{:10.1} us, {:+.1}% by pairs", median(times), 100.0 * added);
    }
    Ok(())
}

/// The median of a batch of runs, in microseconds.
fn time(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let (first, mut times) = (Instant::now(), Vec::new());
    while times.len() < BATCH.0 || first.elapsed() < BATCH.1 {
        let start = Instant::now();
        run()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
