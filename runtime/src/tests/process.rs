//! Running a test in a process of its own, for what is read from the environment once.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

const CHILD: &str = "KERNYM_TEST_CHILD";

/// Whether this process was started by [`rerun`].
pub fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Runs the calling test again with `variables` set, checks that it passes, and gives its stderr.
pub fn rerun(variables: &[(&str, &dyn AsRef<OsStr>)]) -> String {
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]).env(CHILD, "1");
    let output = child.envs(variables.iter().copied()).output().unwrap();
    let [report, log] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success() && report.contains("ok. 1 passed"), "{report}{log}");
    log
}

/// Whether this is a process in which `variable` is set. If not, runs the calling test in one.
pub fn in_process_with(variable: &str, value: &str) -> bool {
    if !is_child() {
        rerun(&[(variable, &value)]);
    }
    is_child()
}

/// Compiles C `source` to a library in `dir`.
pub fn build_library(dir: &Path, source: &str) -> PathBuf {
    fs::write(dir.join("library.c"), source).unwrap();
    let arguments = ["-shared", "-fPIC", "library.c", "-o", "library.so"];
    assert!(Command::new("cc").args(arguments).current_dir(dir).status().unwrap().success());
    dir.join("library.so")
}
