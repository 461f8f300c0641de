//! The command line. Results go to stdout and all else to stderr.
//!
//! It is in the library so that the Python package can hold it too. It is not a stable API.

mod bench;
mod compile;
mod completions;
mod diff;
mod doctor;
pub mod embed;
mod explain;
mod forward;
mod inputs;
mod model;
mod names;
mod origins;
mod perf_fifos;
mod profile;
mod read_files;
mod replay;
mod report;
mod run;
mod session;
mod snapshot;
mod trace;
mod verify;
mod waits;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

/// A tensor compiler whose kernels are named for the layers that they compute.
#[derive(Parser)]
#[command(name = "kernym", version)]
enum Command {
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

/// Why a command did not succeed.
pub enum Failure {
    /// Exit status 1.
    Check(String),
    /// Exit status 2: the input was refused, or the machine lacks something.
    Refused(String),
    /// Exit status 3: a gate could neither pass nor fail what it was given.
    Undecided(String),
}

type Outcome<T = ()> = Result<T, Failure>;

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Refused(error.to_string())
    }
}

/// Runs the command in `arguments`, of which the first is the program, and gives its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Command::parse_from(arguments) {
        Command::Trace(command) => command.execute(),
        Command::Report(command) => command.execute(),
        Command::Diff(command) => command.execute(),
        Command::Profile(command) => command.execute(),
        Command::Replay(command) => command.execute(),
        Command::Names(command) => command.execute(),
        Command::Explain(command) => command.execute(),
        Command::Compile(command) => command.execute(),
        Command::Run(command) => command.execute(),
        Command::Verify(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Doctor(command) => command.execute(),
        Command::Completions(command) => command.execute(),
    };
    let (status, message) = match outcome {
        Ok(()) => return 0,
        Err(Failure::Check(message)) => (1, message),
        Err(Failure::Refused(message)) => (2, message),
        Err(Failure::Undecided(message)) => (3, message),
    };
    say(format_args!("error: {message}"));
    status
}

/// Names come from files, so their control characters are shown as text.
fn printable(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.into() }
    };
    text.chars().map(escape).collect()
}

/// Writes a line to stderr.
fn say(line: impl std::fmt::Display) {
    // There is nowhere left to report that stderr is closed.
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// Writes a result. A reader that has seen enough, as `head` has, is no error.
fn print(text: &str) -> Outcome {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Refused(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

fn print_json(value: &serde_json::Value) -> Outcome {
    print(&format!("{value:#}\n"))
}
