//! A report as JSON and as CSV.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::number::{micros, share};
use crate::escape::printable;
use crate::kernel::work::{Launches, Throughput};
use crate::options::View;
use crate::profile::tally::Tally;
use crate::report::{Report, Row};

impl Report<'_> {
    /// All of the report: `kernels`, `layers` and `modules`, each of which covers the whole time.
    /// Each of `phases` has the same fields for its own runs.
    pub fn json(&self) -> Value {
        let phases = self.phases.iter().map(|(name, phase)| {
            let mut tables = phase.tables();
            tables["phase"] = name.as_str().into();
            tables
        });
        let mut json = self.tables();
        let header = json!({
            "format": self.profile.format.name(),
            "gpu": self.profile.gpu_name,
            "is_real_run": self.is_real_run(),
            "roofline": self.options.roofline,
            "phases": phases.collect::<Value>(),
            "notes": self.notes(),
        });
        merge(&mut json, header);
        json
    }

    fn tables(&self) -> Value {
        let profile = self.profile;
        let copies = profile.copies.iter().map(|(name, tally)| {
            json!({ "name": name, "count": tally.count, "total_us": micros(tally.total_ns) })
        });
        json!({
            "runs": profile.runs,
            "ranks": profile.ranks.keys().collect::<Vec<_>>(),
            "total_us": micros(self.total().total_ns()),
            "typical_us": profile.runs.map(|_| micros(self.total().typical_ns())),
            "kernels": self.records(View::Kernel),
            "layers": self.records(View::Layer),
            "modules": self.records(View::Module),
            "copies": copies.collect::<Value>(),
        })
    }

    /// A row for each kernel, or for each layer if they are rolled up; or the view that was asked for.
    pub fn csv(&self) -> String {
        let is_rolled_up = self.options.fold || self.options.depth.is_some();
        let view =
            self.options.view.unwrap_or(if is_rolled_up { View::Layer } else { View::Kernel });
        let (names, more): (&[_], &[_]) = match view {
            View::Kernel => {
                (&["symbol", "layer"], &["median_us", "min_us", "max_us", "shapes", "location"])
            }
            View::Layer => (&["layer"], &[]),
            View::Module => (&["module", "depth"], &[]),
        };
        let figures =
            ["count", "total_us", "per_run_us", "share", "flops", "bytes", "roofline_share"];
        let mut columns: Vec<_> =
            [names, &figures, more].concat().into_iter().map(String::from).collect();
        columns.push("typical_us".into());
        if self.has_backward() {
            columns.extend(["forward_us", "backward_us"].map(String::from));
        }
        let mut records = self.records(view);
        for (index, rank) in self.profile.ranks.keys().enumerate() {
            let column = format!("rank_{rank}_us");
            records
                .iter_mut()
                .for_each(|record| record[&column] = record["by_rank_us"][index].clone());
            columns.push(column);
        }
        csv(&columns, &records)
    }

    pub(crate) fn records(&self, view: View) -> Vec<Value> {
        let (whole, has_backward) = (self.total().typical_ns(), self.has_backward());
        let record = |row: &Row| {
            let mut record = self.figures(row, whole);
            if has_backward {
                let [forward, backward] = row.passes().map(|part| micros(part.total_ns()));
                merge(&mut record, json!({ "forward_us": forward, "backward_us": backward }));
            }
            merge(
                &mut record,
                match view {
                    View::Kernel => self.kernel(row, &self.profile.kernels[&row.name]),
                    View::Module => json!({ "module": row.name, "depth": row.depth }),
                    View::Layer => json!({
                        "layer": row.name,
                        "foreign": row.kernels[0].layer.is_foreign(),
                        "kind": row.kernels[0].layer.kind(),
                        "symbols": row.kernels.iter().map(|it| it.name).collect::<IndexSet<_>>(),
                    }),
                },
            );
            record
        };
        self.rows(view).iter().map(record).collect()
    }

    pub(crate) fn figures(&self, row: &Row, whole: f64) -> Value {
        let mut figures = json!({
            "count": row.count(),
            "total_us": micros(row.total_ns()),
            "per_run_us": self.profile.runs.map(|runs| micros(row.total_ns() / runs as f64)),
            "typical_us": self.profile.runs.map(|_| micros(row.typical_ns())),
            "share": share(row.typical_ns(), whole),
        });
        if let Some(throughput) = self.throughput(row) {
            merge(&mut figures, throughput_fields(throughput));
        }
        if !self.profile.ranks.is_empty() {
            figures["by_rank_us"] = self.by_rank_ns(row).into_iter().map(micros).collect();
        }
        figures
    }

    /// The fields of a row whose kernels have one name. `tally` has all their launches.
    pub(crate) fn kernel(&self, row: &Row, tally: &Tally) -> Value {
        let kernel = row.kernels[0];
        let has_one_layer = row.kernels.iter().all(|other| other.layer == kernel.layer);
        let layer = (has_one_layer && !kernel.layer.is_foreign()).then(|| kernel.layer.name());
        let mut record = json!({ "symbol": kernel.name, "layer": layer });
        if !self.profile.is_sampled() {
            let [median, min, max] = [tally.median_ns(), tally.min_ns, tally.max_ns].map(micros);
            merge(&mut record, json!({ "median_us": median, "min_us": min, "max_us": max }));
        }
        if let Some(operator) = self.profile.operators.get(kernel.name) {
            merge(
                &mut record,
                json!({ "operator": operator, "layer_is_guessed": kernel.is_guessed }),
            );
        }
        if let Some(origin) = kernel.planned.map(|planned| &planned.info.origin) {
            merge(&mut record, json!({ "sources": origin.sources, "location": origin.location() }));
        }
        if let Some(limit) = self.limit(kernel).filter(|_| row.kernels.len() == 1) {
            merge(&mut record, json!({ "limited_by": limit.cause, "limit_reason": limit.reason }));
        }
        match &kernel.launches[..] {
            [] => {}
            [only] => merge(&mut record, tensor_fields(only)),
            several => {
                let sizes: Value = several.iter().map(|launches| self.size(launches)).collect();
                merge(&mut record, json!({ "shapes": kernel.shapes(), "sizes": sizes }));
            }
        }
        record
    }

    /// The record for a kernel's launches at one of its sizes. FLOPs and bytes are those of one
    /// launch.
    fn size(&self, launches: &Launches) -> Value {
        let (subtotal, work) = (launches.subtotal, launches.work);
        let mut record = json!({ "count": subtotal.count, "total_us": micros(subtotal.ns) });
        merge(&mut record, tensor_fields(launches));
        if let Some(throughput) = self.throughput_of(&[std::slice::from_ref(launches)]) {
            let bytes = throughput.bytes.map(|_| work.bytes as f64);
            merge(
                &mut record,
                throughput_fields(Throughput { flops: work.flops as f64, bytes, ..throughput }),
            );
        }
        record
    }
}

fn throughput_fields(throughput: Throughput) -> Value {
    let whole = |amount: f64| amount.round() as u64;
    json!({
        "flops": whole(throughput.flops),
        "bytes": throughput.bytes.map(whole),
        "flops_per_s": throughput.flops_per_s.map(f64::round),
        "bytes_per_s": throughput.bytes_per_s.map(f64::round),
        "roofline_share": throughput.roofline_share,
    })
}

fn tensor_fields(launches: &Launches) -> Value {
    let mut fields = json!({ "shapes": launches.shapes() });
    if launches.has_precision {
        let Launches { work, schedule, .. } = launches;
        merge(
            &mut fields,
            json!({ "reads": work.reads, "writes": work.writes, "schedule": schedule }),
        );
    }
    fields
}

pub(crate) fn merge(record: &mut Value, more: Value) {
    if let (Value::Object(record), Value::Object(more)) = (record, more) {
        record.extend(more);
    }
}

pub(super) fn csv(columns: &[impl AsRef<str>], records: &[Value]) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let header = columns.iter().map(|column| column.as_ref().to_owned()).collect::<Vec<_>>();
    let rows =
        records.iter().map(|record| header.iter().map(|column| cell(&record[column])).collect());
    for row in [header.clone()].into_iter().chain(rows) {
        writer.write_record(row).expect("rows are of one length, and go to memory");
    }
    String::from_utf8(writer.into_inner().expect("it is in memory")).expect("cells are text")
}

/// `text` in a form that a spreadsheet does not run as a formula.
fn escape_formula(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, printable(text))
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // In many locales, a spreadsheet starts a new cell at each semicolon.
        Value::String(text) => text.split(';').map(escape_formula).collect::<Vec<_>>().join(";"),
        other => other.to_string(),
    }
}
