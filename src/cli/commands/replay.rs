//! `kernym replay`: what `kernym profile` runs under a profiler.

use std::fs::File;
use std::io::{self, Read, Write};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use kernym::Session;

use super::perf_fifos::PERF_FIFOS;
use crate::cli::args::generation::{GenerationArgs, Phase};
use crate::cli::args::session::SessionArgs;
use crate::cli::failure::{Failure, Outcome};

/// Long enough for clocks and caches to settle.
const WARM_UP: Duration = Duration::from_millis(200);
const PERF_TIMEOUT_MS: i32 = 10_000;

/// Warm up, and then run with the profiler switched on
#[derive(Args)]
#[command(after_help = "Example: nsys profile -c cudaProfilerApi --capture-range-end=stop \
                  kernym replay --runs 10 model.onnx --target cuda")]
pub struct Replay {
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    generation: GenerationArgs,
    /// With --prompt, the phase that the profiler sees [default: both]
    #[arg(long, requires = "prompt")]
    phase: Option<Phase>,
    /// How many runs the profiler sees
    #[arg(long, value_name = "N")]
    runs: NonZeroUsize,
    /// The folder of the FIFOs `control` and `ack`, which switch perf
    #[arg(long, value_name = "FOLDER")]
    perf_control: Option<PathBuf>,
}

impl Replay {
    pub fn execute(mut self) -> Outcome {
        if let Some(mut generation) = self.generation.load(&mut self.session)? {
            let lengths = generation.lengths;
            let runs = self.phase.map_or(0..lengths.steps + 1, |phase| lengths.runs(phase));
            self.switch_profiler(&mut generation.session, true)?;
            let mut all = (0..self.runs.get()).flat_map(|_| runs.clone());
            all.try_for_each(|run| generation.run(run, None))?;
            return self.switch_profiler(&mut generation.session, false);
        }
        let mut session = self.session.load()?.session;
        // Unlike `launch`, `run` reports a bad index.
        session.run()?;
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            session.launch()?;
        }
        self.switch_profiler(&mut session, true)?;
        (0..self.runs.get()).try_for_each(|_| session.launch())?;
        self.switch_profiler(&mut session, false)
    }

    fn switch_profiler(&self, session: &mut Session, on: bool) -> Outcome {
        match &self.perf_control {
            None => Ok(session.set_profiling(on)?),
            Some(folder) => switch_perf(folder, on)
                .map_err(|error| Failure::Refused(format!("cannot switch perf: {error}"))),
        }
    }
}

fn switch_perf(folder: &Path, on: bool) -> io::Result<()> {
    // Opening a FIFO in one direction would block until perf opens the other.
    let [control, ack] =
        PERF_FIFOS.map(|name| File::options().read(true).write(true).open(folder.join(name)));
    let (mut control, mut ack) = (control?, ack?);
    control.write_all(if on { b"enable\n" } else { b"disable\n" })?;
    let mut answer = libc::pollfd { fd: ack.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one `pollfd`, which outlives the call.
    match unsafe { libc::poll(&mut answer, 1, PERF_TIMEOUT_MS) } {
        0 => Err(io::ErrorKind::TimedOut.into()),
        1 => ack.read(&mut [0; 16]).map(drop),
        _ => Err(io::Error::last_os_error()),
    }
}
