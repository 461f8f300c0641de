//! Traces on the CPU, and what the check makes of a run that departs from its plan.

use std::any::Any;
use std::panic::catch_unwind;
use std::time::Duration;

use super::fixture::*;
use crate::cpu::{CpuBackend, Step};
use crate::record::{Detail, Launched, Recording};
use crate::trace::Difference;
use crate::{Session, Trace, Tracer};

pub fn trace(session: &mut Session, runs: usize) -> Trace {
    let mut tracer = Tracer::start(session).unwrap();
    (0..runs).for_each(|_| tracer.run().unwrap());
    tracer.stop().unwrap()
}

/// What the check finds when the loaded steps are tampered with.
fn differences(tamper: impl FnOnce(&mut Vec<Step>)) -> Vec<Difference> {
    let fixture = Fixture::cpu();
    let mut session = fixture.ready(&threads(2));
    let backend: &mut dyn Any = &mut *session.backend;
    let backend = backend.downcast_mut::<CpuBackend>().unwrap();
    tamper(&mut backend.steps);
    backend.committed = 0..backend.steps.len();
    trace(&mut session, 1).check(&fixture.manifest).unwrap_err().differences
}

#[test]
fn a_trace_has_its_own_runs_and_no_others() {
    let mut session = Fixture::cpu().ready(&threads(2));
    Tracer::start(&mut session).unwrap().run().unwrap();
    session.run().unwrap();
    let trace = trace(&mut session, 2);
    assert_eq!(Vec::from_iter(trace.names()), SYMBOLS.repeat(2));
    assert_eq!(trace.check(session.manifest()), Ok(()));
    assert!(trace.launches.windows(2).all(|l| l[0].start + l[0].duration <= l[1].start));
}

#[test]
fn a_hundred_cycles_and_a_million_launches_lose_and_leak_nothing() {
    let mut session = Fixture::cpu().ready(&threads(1));
    for runs in (0..100).map(|cycle| cycle % 4).chain([333_334, 1]) {
        let trace = trace(&mut session, runs);
        assert_eq!((trace.launches.len(), trace.check(session.manifest())), (3 * runs, Ok(())));
        assert!(trace.launches.iter().map(|l| l.duration).sum::<Duration>() <= trace.run_time());
    }
}

#[test]
fn launches_beyond_the_limit_are_counted() {
    let mut session = Fixture::cpu().ready(&threads(1));
    let mut tracer = Tracer::start_with_limit(&mut session, 4).unwrap();
    (0..10).for_each(|_| tracer.run().unwrap());
    let trace = tracer.stop().unwrap();
    assert_eq!((trace.launches.len(), trace.dropped, trace.runs), (4, 26, 10));
}

#[test]
fn assertions_say_what_ran_and_fail_on_an_incomplete_trace() {
    let whole = trace(&mut Fixture::cpu().ready(&threads(1)), 1);
    whole.assert_ran("l_0_*");
    whole.assert_did_not_run("l_0");
    whole.assert_ran_in_order(["*_gather", "*_add", "*_add"]);

    let short = Trace { dropped: 1, ..whole.clone() };
    let failure = |trace: &Trace, assertion: fn(&Trace)| {
        *catch_unwind(|| assertion(trace)).unwrap_err().downcast::<String>().unwrap()
    };
    for (message, expected) in [
        (failure(&whole, |t| t.assert_ran("*_gelu")), "\"embed_compute_gather\","),
        (failure(&whole, |t| t.assert_did_not_run("l_*")), "l_0_compute_add ran"),
        (failure(&whole, |t| t.assert_ran_in_order(["l_1*", "l_0*"])), "after l_1_compute_add"),
        (failure(&short, |t| t.assert_did_not_run("*_gelu")), "records lost: 1"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn swapped_function_pointers_fail_the_check() {
    // The two have equal code, so the outputs would never show it.
    let found = differences(|steps| {
        (steps[1].function, steps[2].function) = (steps[2].function, steps[1].function);
    });
    let (planned, launched) = (SYMBOLS[1].into(), SYMBOLS[2].into());
    assert_eq!(found, [Difference::Order { position: 1, planned, launched }]);
}

#[test]
fn a_skipped_launch_fails_the_check() {
    let found = differences(|steps| drop(steps.remove(1)));
    assert_eq!(found, [Difference::Count { name: SYMBOLS[1].into(), planned: 1, launched: 0 }]);
}

#[test]
fn lost_records_and_unplanned_kernels_fail_the_check() {
    let mut session = Fixture::cpu().ready(&threads(1));
    let mut trace = Trace { dropped: 2, ..trace(&mut session, 1) };
    trace.launches[2].name = "sgemm".into();
    assert_eq!(
        trace.check(session.manifest()).unwrap_err().to_string(),
        "the kernels that ran differ from the plan:\n  records lost: 2\n  \
         l_1_compute_add: planned 1, launched 0\n  sgemm: planned 0, launched 1"
    );
}

#[test]
fn the_summary_has_count_total_and_median() {
    let launches = [("b", 9), ("a", 2), ("b", 1), ("a", 4), ("b", 2)].map(|(name, micros)| {
        Launched::new(name.into(), Duration::ZERO..Duration::from_micros(micros), 1, 0, Detail::Cpu)
    });
    let summary =
        Recording { launches: launches.into(), ..Default::default() }.into_trace().summary();
    let rows =
        summary.iter().map(|k| (&*k.name, k.count, k.total.as_micros(), k.median.as_micros()));
    assert_eq!(Vec::from_iter(rows), [("b", 3, 12, 2), ("a", 2, 6, 3)]);
}

#[test]
fn a_clock_that_steps_back_does_not_reorder_a_stream() {
    // A graph of two kernels and a plain launch, with another stream's kernel among them.
    let records = [("a", 7, 1, 1, 10), ("b", 7, 1, 2, 6), ("c", 7, 2, 0, 8), ("other", 9, 0, 0, 7)];
    let launch = |(name, stream, correlation, grid_id, start): (&str, _, _, _, _)| {
        let span = Duration::from_micros(start)..Duration::from_micros(start + 1);
        Launched { grid_id, ..Launched::new(name.into(), span, stream, correlation, Detail::Cpu) }
    };
    let recording = Recording { launches: records.map(launch).into(), ..Recording::default() };
    assert!(recording.into_trace().names().eq(["a", "other", "b", "c"]));
}
