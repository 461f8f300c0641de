//! `kernym completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Command, Outcome, print};

/// Print the script that makes a shell complete kernym's commands and options
#[derive(Args)]
#[command(after_help = "Example: source <(kernym completions bash)")]
pub struct Completions {
    /// The shell that is to read it
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "kernym", &mut script);
        print(&String::from_utf8_lossy(&script))
    }
}
