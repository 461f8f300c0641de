//! Tables, JSON and CSV. A name from a file stays text in each.

mod data;
mod diff;
mod squeeze;
mod table;
mod text;

use std::env;
use std::io::{self, IsTerminal};

/// How a table is drawn. The default is plain, with nothing shortened.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Style {
    /// The columns of the terminal.
    pub width: Option<usize>,
    /// Whether to use ANSI colours.
    pub color: bool,
}

impl Style {
    /// What suits stdout, given `COLUMNS` and `NO_COLOR`.
    pub fn of_stdout() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let terminal = console::Term::stdout().size_checked().map(|(_, columns)| columns.into());
        let is_plain =
            variable("NO_COLOR").is_some() || variable("TERM").is_some_and(|term| term == "dumb");
        Self {
            width: variable("COLUMNS").and_then(|columns| columns.parse().ok()).or(terminal),
            color: io::stdout().is_terminal() && !is_plain,
        }
    }
}

/// `text` with escapes for all that a terminal would obey, or that would reorder a line.
pub(crate) fn printable(text: &str) -> String {
    let is_hidden =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if is_hidden(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// To the nanosecond, which is all that any profiler gives.
pub(crate) fn micros(ns: f64) -> f64 {
    ns.round() / 1e3
}

fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// Three digits and a prefix, such as `12.3G`.
fn scaled(value: f64) -> String {
    let mut value = value;
    let prefix = ["", "k", "M", "G", "T", "P"].into_iter().find(|_| {
        let fits = value < 999.5;
        value /= if fits { 1.0 } else { 1e3 };
        fits
    });
    let decimals =
        if prefix == Some("") || value >= 99.95 { 0 } else { 1 + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", prefix.unwrap_or("E"))
}
