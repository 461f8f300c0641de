//! What a Kokkos tool and an NVTX profiler are told.

use std::time::Duration;
use std::{env, thread};

use super::fixture::*;
use super::process::{build_library, in_process_with, is_child, rerun};
use crate::backend::Backend;
use crate::plan::Place;
use crate::record::Recording;
use crate::{Error, LoadedModel, Result, SessionOptions};

pub const KOKKOS: &str = "KOKKOS_TOOLS_LIBS";
const NVTX: &str = "NVTX_INJECTION64_PATH";

/// Runs the calling test with our tool named in each of `roles`, and gives the tool's log.
pub fn log_of(roles: &[&str], variables: &[(&str, &str)]) -> String {
    let dir = tempfile::tempdir().unwrap();
    let library = build_library(dir.path(), include_str!("c/tool.c"));
    // Only the first of a list is ours to load.
    let list = format!("{};/nowhere/next.so", library.display());
    let roles =
        roles.iter().map(|&role| (role, if role == KOKKOS { &list as _ } else { &library as _ }));
    rerun(&Vec::from_iter(roles.chain(variables.iter().map(|(name, value)| (*name, value as _)))))
}

fn layered() -> Fixture {
    let mut fixture = Fixture::cpu();
    for (kernel, layer) in fixture.manifest.kernels.iter_mut().zip(["", "l.0", "l.1[a/b]"]) {
        kernel.info.origin.layer = layer.into();
    }
    fixture
}

fn focused(pattern: &str) -> SessionOptions {
    SessionOptions { focus: Some(pattern.into()), ..threads(1) }
}

fn run_once() {
    assert_computes(&mut layered().load(&threads(2)).unwrap(), 4.0);
}

#[test]
fn a_tool_is_told_of_memory_copies_layers_kernels_and_the_last_fence() {
    if is_child() {
        return run_once();
    }
    let variables = [("TOOL_DECLINES_FENCES", "1"), ("KOKKOS_TOOLS_ARGS", "-v --last")];
    let expected = "init 0 20240906 | args 3 --last
        allocate Host kernym::weights 296 | allocate Host kernym::arena 2560
        copy Host ids <- Host tensor 768 | end copy
        kernel embed_compute_gather 06000001 | end kernel
        region l
            region l.0 | kernel l_0_compute_add 06000001 | end kernel | end region
            region l.1_a_b_ | kernel l_1_compute_add 06000001 | end kernel | end region
        end region
        fence end of run 06000001 | end fence
        copy Host tensor <- Host y 384 | end copy
        free Host kernym::arena 2560 | free Host kernym::weights 296 | finalize";
    assert_eq!(lines(&log_of(&[KOKKOS], &variables)), lines(expected));
}

#[test]
fn global_fences_follow_the_tool_unless_the_environment_decides() {
    if is_child() {
        return run_once();
    }
    let fences = |variables: &[_]| {
        log_of(&[KOKKOS], variables).matches("fence Kokkos Profile Tool Fence 06000000").count()
    };
    let (declines, forced) = (("TOOL_DECLINES_FENCES", "1"), "KOKKOS_TOOLS_GLOBALFENCES");
    // Before both ends of three kernels and three regions, and before no other callback.
    assert_eq!([fences(&[]), fences(&[declines, (forced, "1")])], [12, 12]);
    assert_eq!([fences(&[declines]), fences(&[(forced, "0")])], [0, 0]);
}

#[test]
fn ranges_nest_like_modules_and_leave_out_fences_made_for_a_tool() {
    if is_child() {
        return run_once();
    }
    let expected = "range l | range l.0 | end range | range l.1_a_b_ | end range | end range
        range kernym::fence: end of run | end range";
    assert_eq!(lines(&log_of(&[NVTX], &[])), lines(expected));

    let log = log_of(&[NVTX, KOKKOS], &[("TOOL_ASKS_FOR_FENCES", "1")]);
    assert_eq!(log.matches("fence Tool Requested Fence 06000000").count(), 3);
    assert!(log.lines().filter(|line| line.contains("range")).eq(lines(expected)));
}

#[test]
fn threads_call_a_tool_one_at_a_time() {
    if !is_child() {
        return assert_eq!(log_of(&[KOKKOS], &[]).matches("end kernel").count(), 4 * 50 * 3);
    }
    let model = LoadedModel::load(&layered().open().unwrap(), &threads(1)).unwrap();
    thread::scope(|scope| {
        for mut session in (0..4).map(|_| model.session().unwrap()) {
            scope.spawn(move || (0..50).for_each(|_| assert_computes(&mut session, 4.0)));
        }
    });
}

#[test]
fn a_tool_that_cannot_be_loaded_is_an_error() {
    if in_process_with(KOKKOS, "/nowhere/tool.so") {
        let error = layered().load(&threads(1)).unwrap_err();
        assert!(matches!(&error, Error::Tool { reason } if reason.contains("/nowhere/tool.so")));
    }
}

#[test]
fn a_focus_that_matches_nothing_is_an_error() {
    assert!(matches!(layered().load(&focused("decoder")), Err(Error::NothingInFocus { .. })));
}

#[test]
fn the_profiler_is_on_only_around_the_focus_whatever_the_fences() {
    if is_child() {
        let mut session = layered().ready(&focused(&env::var("FOCUS").unwrap()));
        session.backend = Box::new(Logging { fails_at: env::var("FAILS_AT").ok() });
        return assert_eq!(session.launch().is_err(), env::var("FAILS_AT").is_ok());
    }
    for (focus, expected) in [
        ("l.0", "submit 0 | profile true | submit 1 | profile false | submit 2"),
        ("l", "submit 0 | profile true | submit 1 | submit 2 | profile false"),
        ("*_add", "submit 0 | profile true | submit 1 | submit 2 | profile false"),
        ("gather", "profile true | submit 0 | profile false | submit 1 | submit 2"),
    ] {
        let log = log_of(&[KOKKOS], &[("FOCUS", focus), ("TOOL_ASKS_FOR_FENCES", "1")]);
        let calls = log.lines().filter_map(|line| line.strip_prefix("backend "));
        assert_eq!(Vec::from_iter(calls), lines(expected), "{focus}");
    }

    let log = log_of(&[NVTX], &[("FOCUS", "l"), ("FAILS_AT", "1")]);
    let expected =
        "backend submit 0 | backend profile true | range l | range l.0 | backend submit 1
        end range | range l.1_a_b_ | end range | end range | backend profile false
        range kernym::fence: end of run | end range";
    assert_eq!(lines(&log), lines(expected), "a failure closes all that is open");
}

fn lines(text: &str) -> Vec<&str> {
    text.trim().split(['\n', '|']).map(str::trim).collect()
}

/// Logs beside the tool, and runs nothing.
struct Logging {
    fails_at: Option<String>,
}

impl Logging {
    fn log(call: String) {
        // Written directly, as the harness takes what `eprintln` prints.
        std::io::Write::write_all(&mut std::io::stderr(), format!("backend {call}\n").as_bytes())
            .unwrap();
    }
}

impl Backend for Logging {
    fn submit(&mut self, step: usize) -> Result<()> {
        Self::log(format!("submit {step}"));
        if self.fails_at == Some(step.to_string()) { Err(Error::NoOutputs) } else { Ok(()) }
    }

    fn set_profiling(&mut self, on: bool) -> Result<()> {
        Self::log(format!("profile {on}"));
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn submit_all(&mut self, _: &mut dyn FnMut() -> bool) -> Result<()> {
        unreachable!("hooks launch kernel by kernel")
    }

    fn address(&self, _: Place) -> u64 {
        unreachable!("a launch copies nothing")
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<()> {
        unreachable!("a launch copies nothing")
    }

    fn read(&self, _: Place, _: &mut [u8]) -> Result<()> {
        unreachable!("a launch copies nothing")
    }

    unsafe fn copy(&mut self, _: u64, _: u64, _: usize) -> Result<()> {
        unreachable!("a launch copies nothing")
    }

    fn allocate_arena(&mut self, _: u64) -> Result<()> {
        unreachable!("the sizes do not change")
    }

    fn set_launch(&mut self, _: usize, _: usize, _: crate::manifest::Launch, _: &[u64]) {
        unreachable!("no port is bound to external memory")
    }

    fn commit_launches(&mut self, _: std::ops::Range<usize>) -> Result<()> {
        unreachable!("no launch changes")
    }

    fn start_recording(&mut self, _: crate::record::Scope, _: usize) -> Result<()> {
        unreachable!("nothing is traced")
    }

    fn now(&self) -> Result<Duration> {
        unreachable!("nothing is traced")
    }

    fn stop_recording(&mut self) -> Result<Recording> {
        unreachable!("nothing is traced")
    }
}
