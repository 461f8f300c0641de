//! The part of `kernym trace` that shows the critical path, and what kernels waited for.

use std::cmp::Reverse;
use std::time::Duration;

use indexmap::IndexMap;
use kernym::Trace;
use kernym_runtime::manifest::Manifest;
use serde_json::{Value, json};

use crate::cli::output::micros;

const LONGEST_WAITS: usize = 5;

/// The critical path and the longest waits.
pub fn table(trace: &Trace, manifest: &Manifest) -> String {
    // A run with steps has one stream, so every launch is on its critical path.
    let mut text =
        if manifest.steps().is_empty() { critical_path(trace, manifest) } else { String::new() };
    if !trace.launches.is_empty() {
        text += &format!("\n{:>10} {:>6}  longest waits\n", "us", "times");
    }
    text.extend(
        longest_waits(trace).into_iter().map(|(wait, (longest, times))| {
            format!("{:10.1} {times:6}  {wait}\n", micros(longest))
        }),
    );
    text
}

fn critical_path(trace: &Trace, manifest: &Manifest) -> String {
    let path = trace.critical_path(manifest);
    let (Some(first), Some(last)) = (path.first(), path.last()) else { return String::new() };
    let busy: Duration = path.iter().map(|launch| launch.duration).sum();
    let mut text = format!(
        "\ncritical path of the last run: {} of {} kernels, {:.1} us in them and {:.1} us between\n",
        path.len(),
        manifest.kernels.len(),
        micros(busy),
        micros((last.end() - first.start).saturating_sub(busy)),
    );
    // On one stream it is every kernel, and those are listed already.
    if path.len() < manifest.kernels.len() {
        text += &format!("{:>10} {:>6}  kernel\n", "us", "stream");
        text.extend(path.iter().map(|launch| {
            format!("{:10.1} {:6}  {}\n", micros(launch.duration), launch.stream, launch.name)
        }));
    }
    text
}

pub fn describe(trace: &Trace) -> Value {
    let waits = longest_waits(trace).into_iter().map(|(wait, (longest, times))| {
        json!({ "wait": wait, "longest_us": micros(longest), "count": times })
    });
    waits.collect()
}

/// Every run has the same waits, so each is listed once, with its longest time and its count.
fn longest_waits(trace: &Trace) -> IndexMap<String, (Duration, usize)> {
    let mut waits: IndexMap<_, (Duration, usize)> = IndexMap::new();
    for wait in &trace.waits {
        let (longest, times) = waits.entry(wait.to_string()).or_default();
        (*longest, *times) = (wait.duration.max(*longest), *times + 1);
    }
    waits.retain(|_, (longest, _)| !longest.is_zero());
    waits.sort_by_key(|_, (longest, _)| Reverse(*longest));
    waits.truncate(LONGEST_WAITS);
    waits
}
