//! Sessions that run on another pool's threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use super::fixture::*;
use crate::{Session, SessionOptions};

type Task<'a> = &'a (dyn Fn() + Sync);

fn borrowing() -> Session {
    Fixture::cpu().ready(&SessionOptions { borrows_threads: true, ..threads(3) })
}

fn on_others(count: usize, task: Task, then: impl FnOnce()) {
    thread::scope(|scope| {
        (0..count).for_each(|_| _ = scope.spawn(task));
        then();
    });
}

#[test]
fn a_run_is_right_however_the_pool_deals_out_its_tasks() {
    let pools: [fn(usize, Task); 5] = [
        |count, task| on_others(count - 1, task, task),
        |count, task| on_others(2 * count, task, task),
        |count, task| on_others(count, task, || {}),
        |count, task| (0..count).for_each(|_| task()),
        |_, _| {},
    ];
    let (mut session, caller) = (borrowing(), thread::current().id());
    for pool in pools.iter().cycle().take(15) {
        let runner = session.with_threads(pool, |session| {
            (0..20).for_each(|_| assert_computes(session, 4.0));
            thread::current().id()
        });
        assert_eq!(runner, caller);
    }
}

#[test]
fn a_panic_frees_the_guests_and_is_raised_outside_the_pool() {
    let (mut session, mut has_returned) = (borrowing(), false);
    let pool = |count, task: Task| {
        on_others(count, task, task);
        has_returned = true;
    };
    let run = AssertUnwindSafe(|| session.with_threads(pool, |_| panic!("on purpose")));
    assert!(catch_unwind(run).is_err() && has_returned);
}
