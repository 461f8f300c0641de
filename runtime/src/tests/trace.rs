//! Traces on the CPU, and what the check makes of a run that departs from its plan.

use std::time::Duration;

use super::fixture::*;
use crate::cpu::{CpuBackend, Step};
use crate::plan::Plan;
use crate::trace::{Difference, Launched};
use crate::{Session, Trace, Tracer};

pub fn trace(session: &mut Session, runs: usize) -> Trace {
    let mut tracer = Tracer::start(session).unwrap();
    (0..runs).for_each(|_| tracer.run().unwrap());
    tracer.stop().unwrap()
}

/// What the check finds when the loaded steps are tampered with.
fn differences(tamper: impl FnOnce(&mut Vec<Step>)) -> Vec<Difference> {
    let fixture = Fixture::cpu();
    let plan = Plan::new(&fixture.manifest);
    let mut backend = CpuBackend::load(&fixture.open().unwrap(), &plan, &threads(2)).unwrap();
    tamper(&mut backend.steps);
    let mut session = fixture.load(&threads(1)).unwrap();
    session.backend = Box::new(backend);
    session.seed_missing_inputs(0).unwrap();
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
fn lost_records_and_strangers_fail_the_check() {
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
    let launches =
        [("b", 9), ("a", 2), ("b", 1), ("a", 4), ("b", 2)].map(|(name, micros)| Launched {
            name: name.into(),
            start: Duration::ZERO,
            duration: Duration::from_micros(micros),
        });
    let summary = Trace { launches: launches.into(), dropped: 0, runs: 1 }.summary();
    let rows =
        summary.iter().map(|k| (&*k.name, k.count, k.total.as_micros(), k.median.as_micros()));
    assert_eq!(Vec::from_iter(rows), [("b", 3, 12, 2), ("a", 2, 6, 3)]);
}
