//! `kernym diff`.

use std::path::PathBuf;

use clap::Args;
use kernym_report::{Profile, Style};

use super::origins::OptionalModel;
use super::report::{RowArgs, say_notes};
use super::{Failure, Outcome, print, print_json};

/// Compare two profiles: what got slower or faster beyond noise, and what appeared or vanished
#[derive(Args)]
#[command(after_help = "Example: kernym diff main.json branch.json --fail-above 10")]
pub struct Diff {
    /// A profile that `report` reads, or a folder of repeats
    old: PathBuf,
    /// The profile to compare it with
    new: PathBuf,
    /// Exit with 1 if a kernel, a layer or the whole is slower by more than this, beyond noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// List the rows that are within noise too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    rows: RowArgs,
    #[command(flatten)]
    model: OptionalModel,
}

impl Diff {
    pub fn execute(self) -> Outcome {
        let (old, new) = (Profile::read(&self.old)?, Profile::read(&self.new)?);
        let options = self.rows.options(self.model.open(&new)?);
        let diff = kernym_report::Diff::new(&old, &new, &options)?;
        say_notes(diff.notes());
        match self.rows {
            RowArgs { json: true, .. } => print_json(&diff.json()),
            RowArgs { csv: true, .. } => print(&diff.csv()),
            _ => print(&diff.table(&Style::of_stdout(), self.all)),
        }?;
        let Some(limit) = self.fail_above else { return Ok(()) };
        match diff.regressions(limit).join("\n  ") {
            none if none.is_empty() => Ok(()),
            lines => Err(Failure::Check(format!("above the limit of {limit}%:\n  {lines}"))),
        }
    }
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok();
    percent
        .filter(|percent| (0.0..f64::INFINITY).contains(percent))
        .ok_or("expected a percentage, such as 10")
}
