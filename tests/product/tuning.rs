//! `--tune`, on the CPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kernym_compiler::Choices;

use crate::command_line::{MODEL, assert_refused, planned, stdout};
use crate::support::*;

/// Gives what the command printed, and how many rounds of tuning it reported.
fn tuned_in(cache: &Path, arguments: &[&str]) -> (String, usize) {
    let mut command = Command::new(program());
    let output =
        command.args(arguments).arg("--tune").env("KERNYM_CACHE_DIR", cache).output().unwrap();
    let rounds = String::from_utf8_lossy(&output.stderr).matches("tuning: round").count();
    (stdout(output), rounds)
}

fn winners_file(cache: &Path) -> PathBuf {
    let files: Vec<_> =
        fs::read_dir(cache.join("tuning")).unwrap().map(|file| file.unwrap().path()).collect();
    assert_eq!(files.len(), 1, "{files:?}");
    files[0].clone()
}

#[test]
fn winners_are_timed_once_and_rename_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path();
    let (names, rounds) = tuned_in(cache, &["names", MODEL]);
    assert!(rounds > 1);
    assert_eq!(names.lines().collect::<Vec<_>>(), planned());
    assert_eq!(tuned_in(cache, &["names", MODEL]), (names.clone(), 0));

    let (file, schedule) =
        (winners_file(cache), tuned_in(cache, &["compile", MODEL, "--emit", "schedule"]).0);
    let winners: Choices = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    assert!(
        !winners.is_empty() && winners.values().all(|winner| schedule.contains(winner)),
        "{schedule}"
    );

    fs::write(&file, "{\"cut short").unwrap();
    assert_eq!(tuned_in(cache, &["names", MODEL]), (names.clone(), rounds));
    assert_eq!(tuned_in(cache, &["names", MODEL]), (names, 0));
}

#[test]
fn an_artifact_cannot_be_tuned() {
    let folder = tempfile::tempdir().unwrap();
    let artifact = folder.path().to_str().unwrap();
    stdout(kernym(&["compile", MODEL, "-o", artifact]));
    assert_refused(&["run", artifact, "--tune"], &["--tune", "artifact"]);
}
