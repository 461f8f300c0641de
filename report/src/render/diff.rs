//! A diff as a table, JSON and CSV.

use serde_json::{Value, json};

use super::data::csv;
use super::table::{BOLD, GREEN, Line, PLAIN, RED, Table};
use super::text::time;
use super::{Style, micros};
use crate::Diff;
use crate::diff::{Change, Side, Verdict};

impl Diff {
    /// The changes that are beyond noise, or `all` of them, and then the total.
    pub fn table(&self, style: &Style, all: bool) -> String {
        let shown: Vec<_> =
            self.changes.iter().filter(|c| all || c.verdict() != Verdict::Same).collect();
        let lines = shown.iter().map(|change| {
            let [old, new] = [&change.old, &change.new].map(|side| side.symbols.len());
            let ink = match change.verdict() {
                Verdict::Slower | Verdict::Appeared => RED,
                Verdict::Faster | Verdict::Vanished => GREEN,
                Verdict::Same => PLAIN,
            };
            let regrouped =
                (change.is_layer && old != new).then(|| format!(" ({old} -> {new} kernels)"));
            Line {
                name: change.name.clone() + &regrouped.unwrap_or_default(),
                ink,
                ..Line::default()
            }
        });
        let total = Line { name: "total".into(), ink: BOLD, ..Line::default() };
        let mut table = Table::new("kernel or layer", lines.chain([total]).collect());
        let mut column = |title, luxury, cell: fn(&Change) -> Option<String>, total| {
            table.column(title, luxury, shown.iter().map(|change| cell(change)).chain([total]));
        };
        let [old, new] = self.totals_ns();
        column("old us", 0, |change| present(&change.old).map(time), Some(time(old)));
        column("new us", 0, |change| present(&change.new).map(time), Some(time(new)));
        column("delta", 2, |change| Some(signed(change.delta_ns())), Some(signed(new - old)));
        column(
            "noise",
            3,
            |change| percent(change).map(|_| format!("±{}", time(change.noise_ns))),
            None,
        );
        let signed_percent =
            |change: &Change| percent(change).map(|percent| format!("{percent:+.1}%"));
        let whole = (old > 0.0).then(|| format!("{:+.1}%", (new / old - 1.0) * 100.0));
        column("change", 0, signed_percent, whole);
        column("", 1, |change| Some(change.verdict().name().into()), None);

        let verdicts = [Verdict::Slower, Verdict::Faster, Verdict::Appeared, Verdict::Vanished];
        let count =
            |verdict| self.changes.iter().filter(|change| change.verdict() == verdict).count();
        let counts = verdicts.map(|verdict| format!("{} {}", count(verdict), verdict.name()));
        format!(
            "{}\n{}, {} within noise\n",
            table.draw(style),
            counts.join(", "),
            count(Verdict::Same)
        )
    }

    /// The totals, and each row's times, noise and verdict.
    pub fn json(&self) -> Value {
        let [old, new] = self.totals_ns().map(micros);
        json!({
            "old_us": old,
            "new_us": new,
            "beyond_noise_us": micros(self.real_delta_ns()),
            "per_run": self.is_per_run,
            "changes": self.records(),
            "notes": self.notes(),
        })
    }

    /// A line for each row.
    pub fn csv(&self) -> String {
        let columns = [
            "name",
            "layer",
            "joined_by",
            "verdict",
            "old_us",
            "new_us",
            "delta_us",
            "noise_us",
            "percent",
        ];
        csv(&columns, &self.records())
    }

    fn records(&self) -> Vec<Value> {
        let record = |change: &Change| {
            json!({
                "name": change.name,
                "layer": change.layer,
                "joined_by": if change.is_layer { "layer" } else { "symbol" },
                "verdict": change.verdict().name(),
                "old_us": present(&change.old).map(micros),
                "new_us": present(&change.new).map(micros),
                "delta_us": micros(change.delta_ns()),
                "noise_us": micros(change.noise_ns),
                "percent": percent(change),
                "old_symbols": change.old.symbols,
                "new_symbols": change.new.symbols,
            })
        };
        self.changes.iter().map(record).collect()
    }
}

fn present(side: &Side) -> Option<f64> {
    (!side.symbols.is_empty()).then_some(side.time.ns)
}

fn percent(change: &Change) -> Option<f64> {
    let (old, new) = (present(&change.old).filter(|&old| old > 0.0)?, present(&change.new)?);
    Some((new / old - 1.0) * 100.0)
}

fn signed(ns: f64) -> String {
    format!("{:+.1}", ns / 1e3)
}
