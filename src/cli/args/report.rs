//! The arguments that shape a report, which `report`, `diff` and `profile` share.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use kernym::client::ReadFiles;
use kernym_format::files::replace_file;
use kernym_report::{Options, Profile, Roofline, Style, View};

use super::profiled_model::ProfiledModel;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::{note, print, print_json};

/// About a screen, so that the slowest rows stay in sight.
const ROWS_ON_A_TERMINAL: usize = 20;

/// Which rows there are, and in what format.
#[derive(Args)]
pub struct RowArgs {
    /// Only the kernels with this symbol or in this layer; * stands for any text
    #[arg(long, value_name = "PATTERN")]
    pub layer: Option<String>,
    /// Roll layers up to N parts of their path
    #[arg(long, value_name = "N")]
    depth: Option<NonZeroUsize>,
    /// Roll repeated blocks up into one, such as encoder.layer.*
    #[arg(long)]
    fold: bool,
    /// Only this phase of the profile, by its name or its number
    #[arg(long, value_name = "NAME")]
    pub phase: Option<String>,
    /// Name the profile's phases in the order in which they ran, as in prompt,decode
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    label: Vec<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    pub json: bool,
    /// Print CSV
    #[arg(long)]
    pub csv: bool,
}

#[derive(Args)]
pub struct ShowArgs {
    #[command(flatten)]
    pub rows: RowArgs,
    /// What a row is [default: layer, after the modules if the model is known; kernel in CSV]
    #[arg(long)]
    by: Option<By>,
    /// List only the N slowest rows of a table, or all for 0 [default: 20 on a terminal]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Also write a page with an icicle, a timeline, a roofline and each kernel's sources
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// The roofline of the machine that was profiled [default: this one's, measured]
    #[arg(long, value_name = "TFLOP/S,GB/S", value_parser = parse_peak)]
    peak: Option<Roofline>,
}

#[derive(Clone, Copy, ValueEnum)]
enum By {
    Layer,
    Kernel,
    Module,
}

impl RowArgs {
    /// Applies `--label` and `--phase`.
    pub fn select(&self, mut profile: Profile) -> Outcome<Profile> {
        if !self.label.is_empty() {
            profile.label_phases(&self.label)?;
        }
        Ok(match &self.phase {
            Some(name) => profile.into_phase(name)?,
            None => profile,
        })
    }

    pub fn options(&self, model: ProfiledModel) -> Options {
        let mut options = Options::default();
        (options.origins, options.command) = (model.origins, model.command);
        options.page_notes = model.notes;
        options.layer = self.layer.clone();
        (options.depth, options.fold) = (self.depth.map(usize::from), self.fold);
        options
    }
}

impl ShowArgs {
    pub fn show(&self, path: &Path, profile: &Profile, mut model: ProfiledModel) -> Outcome {
        let roofline = self.peak.clone().or_else(|| model.roofline(profile));
        let mut options = self.rows.options(model);
        options.roofline = roofline;
        options.title = Some(title_of(path));
        let top = self.top.or(io::stdout().is_terminal().then_some(ROWS_ON_A_TERMINAL));
        options.top = top.filter(|&top| top > 0);
        options.view = self.by.map(|by| match by {
            By::Layer => View::Layer,
            By::Kernel => View::Kernel,
            By::Module => View::Module,
        });
        let report = kernym_report::Report::new(profile, &options)?;
        report.notes().iter().for_each(note);
        if let Some(page) = &self.html {
            write_page(page, &report.html(), &[path])?;
        }
        match self.rows {
            RowArgs { json: true, .. } => print_json(&report.json()),
            RowArgs { csv: true, .. } => print(&report.csv()),
            _ => print(&report.table(&Style::of_stdout())),
        }
    }
}

pub fn title_of(profile: &Path) -> String {
    profile.file_name().unwrap_or(profile.as_os_str()).to_string_lossy().into_owned()
}

/// Writes a page, unless that would overwrite one of `profiles`.
pub fn write_page(page: &Path, html: &str, profiles: &[&Path]) -> Outcome {
    profiles.iter().try_for_each(|profile| protect_profile(profile, page))?;
    replace_file(page, |mut file| file.write_all(html.as_bytes()))
        .map_err(|error| Failure::Refused(format!("cannot write {}: {error}", page.display())))
}

/// Refuses an `output` that is `profile`, or one of the profiles in that folder.
fn protect_profile(profile: &Path, output: &Path) -> Outcome {
    let mut read = ReadFiles::default();
    read.add(profile, "the profile");
    read.protect_from(output)?;
    for file in fs::read_dir(profile).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let mut read = ReadFiles::default();
        read.add(&file, "one of the profiles");
        // The folder may also hold an earlier page, and that may be replaced.
        read.protect_from(output)
            .or_else(|clash| Profile::read(&file).map_or(Ok(()), |_| Err(clash)))?;
    }
    Ok(())
}

pub fn parse_peak(text: &str) -> Result<Roofline, &'static str> {
    let rate =
        |text: &str| text.trim().parse().ok().filter(|rate: &f64| (1e-9..1e9).contains(rate));
    let rates = text.split_once(',').and_then(|(flops, bytes)| rate(flops).zip(rate(bytes)));
    let (flops, bytes) = rates.ok_or("expected two rates above zero, such as 989,3350")?;
    Ok(Roofline::given(flops * 1e12, bytes * 1e9))
}
