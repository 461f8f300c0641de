//! The subcommands. Each has a file with its arguments and what it does.

mod bench;
mod compile;
mod completions;
mod diff;
mod doctor;
mod explain;
mod names;
mod perf_fifos;
mod profile;
mod replay;
mod report;
mod run;
mod trace;
mod verify;
mod verify_quantized;
mod verify_sizes;
mod waits;

use clap::{CommandFactory, Parser};

use crate::cli::failure::Outcome;

/// A tensor compiler whose kernels are named for the layers that they compute.
#[derive(Parser)]
#[command(name = "kernym", version)]
pub enum Command {
    Trace(trace::Trace),
    Report(report::Report),
    Diff(diff::Diff),
    Profile(profile::Profile),
    #[command(hide = true)]
    Replay(replay::Replay),
    Names(names::Names),
    Explain(explain::Explain),
    Compile(compile::Compile),
    Run(run::Run),
    Bench(bench::Bench),
    Verify(verify::Verify),
    Doctor(doctor::Doctor),
    Completions(completions::Completions),
}

impl Command {
    pub fn execute(self) -> Outcome {
        match self {
            Self::Trace(command) => command.execute(),
            Self::Report(command) => command.execute(),
            Self::Diff(command) => command.execute(),
            Self::Profile(command) => command.execute(),
            Self::Replay(command) => command.execute(),
            Self::Names(command) => command.execute(),
            Self::Explain(command) => command.execute(),
            Self::Compile(command) => command.execute(),
            Self::Run(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Verify(command) => command.execute(),
            Self::Doctor(command) => command.execute(),
            Self::Completions(command) => command.execute(Self::command()),
        }
    }
}
