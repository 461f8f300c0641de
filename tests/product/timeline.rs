//! `trace -o`, `--streams` and `--focus`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

const MODEL: &str = "examples/tiny_encoder.onnx";

/// Traces two runs, and checks that the timeline has each planned kernel twice.
fn assert_timeline_is_whole(options: &[&str]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let command = ["trace", MODEL, "--json", "--runs", "2", "-o", file.path().to_str().unwrap()];
    let output = kernym(&[&command, options].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    let timeline: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();

    let events = timeline["traceEvents"].as_array().unwrap();
    let kernels = Vec::from_iter(events.iter().filter(|event| event["cat"] == "kernel"));
    let launched = summary["launched"].as_array().unwrap();
    assert_eq!(kernels.len(), 2 * launched.len());
    assert!(launched.iter().all(|name| kernels.iter().filter(|k| k["name"] == *name).count() == 2));
    assert!(events.iter().any(|event| event["cat"] == "gpu_user_annotation"));
    assert!(!summary["critical_path"].as_array().unwrap().is_empty());
}

#[test]
fn the_cpus_timeline_is_whole_even_under_a_focus() {
    assert_timeline_is_whole(&[]);
    assert_timeline_is_whole(&["--focus", "*_compute_matmul*"]);
}

#[test]
fn the_gpu_times_its_own_kernels_with_no_cupti() {
    if !has_gpu() {
        return skip("no GPU");
    }
    assert_timeline_is_whole(&["--target", "cuda"]);
    // This many runs wrap around the log of timestamps.
    let arguments = ["trace", MODEL, "--target", "cuda", "--runs", "20000", "--json"];
    let output =
        Command::new(program()).args(arguments).env("KERNYM_CUPTI", "/nowhere").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    for kernel in summary["kernels"].as_array().unwrap() {
        assert!(kernel["count"] == 20000 && kernel["total_us"].as_f64() > Some(0.0), "{kernel}");
    }
}

#[test]
fn the_gpus_timeline_is_whole_on_several_streams() {
    if !has_gpu() {
        return skip("no GPU");
    }
    assert_timeline_is_whole(&["--target", "cuda", "--streams", "4"]);
    assert_timeline_is_whole(&["--target", "cuda", "--streams", "4", "--no-graph"]);
}

#[test]
fn impossible_requests_are_refused_by_name() {
    for [option, value, word] in [
        ["--focus", "no_such_layer", "no_such_layer"],
        ["--streams", "0", "--streams"],
        ["-o", "/nowhere/trace.json", "/nowhere/trace.json"],
    ] {
        let output = kernym(&["trace", MODEL, option, value]);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(word));
    }
}
