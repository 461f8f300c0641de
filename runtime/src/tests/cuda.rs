//! Sessions and traces on a GPU. With none, each test says that it was skipped.

use std::io::Write;
use std::sync::{Barrier, Mutex, MutexGuard, PoisonError, mpsc};
use std::{fs, io, thread};

use super::allocations::allocations;
use super::binding::assert_runs_on_host_memory;
use super::fixture::*;
use super::process::{in_process_with, is_child, rerun};
use super::trace::trace;
use crate::manifest::{Launch, Machine, PTX_ENTRY, ptx_file};
use crate::trace::SharedTracer;
use crate::{Error, Gpu, LoadedModel, Session, SessionOptions, Tracer};

const GATHER: &str = "
    .visible .entry ENTRY(.param .u64 ENTRY_param_0, .param .u64 ENTRY_param_1,
                          .param .u64 ENTRY_param_2, .param .u64 ENTRY_param_3) {
        PROLOGUE
        ld.param.u64 %a, [ENTRY_param_0]; mad.wide.u32 %a, %i, 8, %a; ld.global.u64 %b, [%a];
        setp.ge.u64 %bad, %b, 10;
        ld.param.u64 %a, [ENTRY_param_3];
        @%bad st.global.u32 [%a], 1;
        @%bad ret;
        ld.param.u64 %a, [ENTRY_param_1]; mad.lo.u64 %a, %b, 4, %a; ld.global.f32 %x, [%a];
        ld.param.u64 %a, [ENTRY_param_2]; mad.wide.u32 %a, %i, 4, %a; st.global.f32 [%a], %x;
        ret;
    }";

/// Doubles its input. The value passes through the end of 64 KB of shared memory, and through an
/// exact division, for which the assembler adds a subroutine that is named after the entry.
const LAYER: &str = "
    .extern .shared .align 16 .b8 tile[];
    .visible .entry ENTRY(.param .u64 ENTRY_param_0, .param .u64 ENTRY_param_1,
                          .param .u64 ENTRY_param_2) {
        PROLOGUE
        ld.param.u64 %a, [ENTRY_param_0]; mad.wide.u32 %a, %i, 4, %a; ld.global.f32 %x, [%a];
        mov.u64 %b, tile; mad.wide.u32 %b, %t, 4, %b;
        st.volatile.shared.f32 [%b+65000], %x;
        ld.volatile.shared.f32 %x, [%b+65000];
        cvt.rn.f32.u32 %y, %n; mul.f32 %x, %x, 64.0; div.rn.f32 %x, %x, %y;
        ld.param.u64 %a, [ENTRY_param_1]; mad.wide.u32 %a, %i, 4, %a; st.global.f32 [%a], %x;
        ret;
    }";

const PROLOGUE: &str = "
    .reg .pred %bad; .reg .u32 %i, %t, %n; .reg .u64 %a, %b; .reg .f32 %x, %y;
    mov.u32 %t, %tid.x; mov.u32 %n, %ntid.x; mov.u32 %i, %ctaid.x; mad.lo.u32 %i, %i, %n, %t;";

/// More shared memory than any GPU has.
const OVERSIZED_LAUNCH: Launch = Launch::Cuda { blocks: 1, threads: 1, shared_bytes: 1 << 20 };

pub fn model() -> Fixture {
    let launch = Launch::Cuda { blocks: LENGTH as u32 / 32, threads: 32, shared_bytes: 64 << 10 };
    let fixture = Fixture::new(Machine::Cuda { arch: "sm_80".into() }, launch);
    write_ptx(&fixture, 0, LAYER);
    write_ptx(&fixture, 1, GATHER);
    fixture
}

pub fn write_ptx(fixture: &Fixture, body: usize, text: &str) {
    let text = text.replace("PROLOGUE", PROLOGUE).replace("ENTRY", PTX_ENTRY);
    fixture.write(&ptx_file(body), format!(".version 7.0\n.target sm_80\n.address_size 64{text}"));
}

/// The GPU, for one test at a time, since a tracer sees the kernels of the whole process.
pub fn gpu() -> Option<MutexGuard<'static, ()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    if let Err(error) = Gpu::detect() {
        // Written directly, as the harness hides what a passing test prints.
        let test = thread::current();
        writeln!(io::stderr(), "skipped {}: {error}", test.name().unwrap_or_default()).unwrap();
        return None;
    }
    Some(LOCK.lock().unwrap_or_else(PoisonError::into_inner))
}

fn with_and_without_graph() -> [SessionOptions; 2] {
    [true, false].map(|graph| SessionOptions { graph, ..Default::default() })
}

#[test]
fn having_no_gpu_is_a_clear_error() {
    if in_process_with("CUDA_VISIBLE_DEVICES", "-1") {
        assert!(matches!(Gpu::detect(), Err(Error::NoDriver { .. })));
        assert!(matches!(model().load(&Default::default()), Err(Error::NoDriver { .. })));
    }
}

#[test]
fn runs_are_right_survive_faults_and_do_not_allocate() {
    let Some(_gpu) = gpu() else { return };
    for options in with_and_without_graph() {
        let mut session = model().ready(&options);
        // cudarc allocates as it looks each driver function up, once in a process.
        session.run().unwrap();
        assert_eq!(allocations(|| session.run().unwrap()), 0);
        assert_recovers_from_faults(&mut session);
        thread::spawn(move || assert_computes(&mut session, 4.0)).join().unwrap();
    }
}

#[test]
fn host_tensors_are_copied_and_many_sessions_share_a_trace() {
    let Some(_gpu) = gpu() else { return };
    let mut sessions = with_and_without_graph().map(|options| model().ready(&options));
    sessions.iter_mut().for_each(assert_runs_on_host_memory);
    let tracer = SharedTracer::start();
    for session in &mut sessions {
        session.seed_missing_inputs(0).unwrap();
        tracer.record(session, Session::run).unwrap();
    }
    assert_eq!(Vec::from_iter(tracer.stop().unwrap().0.names()), SYMBOLS.repeat(2));
}

#[test]
fn a_warm_cache_serves_a_model_with_other_names() {
    let Some(_gpu) = gpu() else { return };
    let cache = tempfile::tempdir().unwrap();
    let options = SessionOptions { cache_dir: Some(cache.path().into()), ..Default::default() };
    let mut fixture = model();
    assert_computes(&mut fixture.ready(&options), 4.0);
    fixture.manifest.kernels[1].info.origin.symbol =
        format!("{}_compute_add", "x".repeat(87)).parse().unwrap();
    let mut session = fixture.ready(&options);
    assert_computes(&mut session, 4.0);
    assert_eq!(fs::read_dir(cache.path().join("cubins")).unwrap().count(), 2);
    assert_eq!(trace(&mut session, 1).check(&fixture.manifest), Ok(()));
}

#[test]
fn a_model_does_not_inherit_the_names_of_one_that_was_unloaded() {
    let Some(_gpu) = gpu() else { return };
    for round in 0..12 {
        let mut fixture = model();
        let layer = fixture.manifest.kernels.pop().unwrap();
        fixture.manifest.kernels.extend((0..50).map(|n| {
            let symbol = format!("round_{round}_layer_{n}_compute_add");
            kernel(&symbol, &layer.reads, &layer.writes, layer.launch)
        }));
        let options = &with_and_without_graph()[round / 6];
        assert_eq!(trace(&mut fixture.ready(options), 2).check(&fixture.manifest), Ok(()));
    }
}

#[test]
fn what_the_gpu_cannot_do_is_an_error_and_the_process_goes_on() {
    const MISNAMED: &str = ".version 7.0\n.target sm_80\n.address_size 64\n.entry other() { ret; }";
    let Some(_gpu) = gpu() else { return };
    let failure = |change: fn(&mut Fixture)| {
        let mut fixture = model();
        change(&mut fixture);
        fixture.load(&Default::default()).unwrap_err().to_string()
    };
    for (message, expected) in [
        (failure(|f| f.manifest.machine = Machine::Cuda { arch: "sm_990".into() }), "for sm_990"),
        (failure(|f| f.manifest.buffers[2].bytes = 1 << 42), "out of GPU memory"),
        (failure(|f| f.manifest.kernels[1].launch = OVERSIZED_LAUNCH), "bytes of shared memory"),
        (failure(|f| f.write(&ptx_file(1), ".version 7.0\n.target sm_80\nnonsense")), "nonsense"),
        (failure(|f| f.write(&ptx_file(1), MISNAMED)), "placeholder name"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
    assert_computes(&mut model().ready(&Default::default()), 4.0);
}

#[test]
fn cupti_gives_the_patched_names_and_nothing_leaks_between_traces() {
    let Some(_gpu) = gpu() else { return };
    for options in with_and_without_graph() {
        let mut session = model().ready(&options);
        for runs in (0..100).map(|cycle| cycle % 4) {
            let trace = trace(&mut session, runs);
            assert_eq!(trace.check(session.manifest()), Ok(()));
            assert!(trace.names().eq(SYMBOLS.repeat(runs)));
            assert!(trace.launches.iter().all(|launch| !launch.duration.is_zero()));
            Tracer::start(&mut session).unwrap().run().unwrap();
            assert_computes(&mut session, 4.0);
        }
    }
}

#[test]
fn a_million_launches_are_all_there_and_a_limit_is_kept() {
    let Some(_gpu) = gpu() else { return };
    for options in with_and_without_graph() {
        let mut session = model().ready(&options);
        assert_eq!(trace(&mut session, 333_334).check(session.manifest()), Ok(()));

        let mut tracer = Tracer::start_with_limit(&mut session, 100).unwrap();
        (0..1000).for_each(|_| tracer.run().unwrap());
        let trace = tracer.stop().unwrap();
        assert!(
            trace.launches.len() <= 100 && trace.launches.len() + trace.dropped as usize >= 3000
        );
    }
}

#[test]
fn ten_thousand_launches_from_eight_threads_set_each_kernel_up_once() {
    let Some(_gpu) = gpu() else { return };
    let [with_graph, plain] = with_and_without_graph();
    let shared = LoadedModel::load(&model().open().unwrap(), &plain).unwrap();
    let mut bystander = model().ready(&with_graph);
    let tracer = Tracer::start(&mut bystander).unwrap();
    let start = Barrier::new(8);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let mut session = shared.session().unwrap();
                start.wait();
                (0..417).for_each(|_| assert_computes(&mut session, 4.0));
            });
        }
    });
    // These are the driver's own counts.
    let trace = tracer.stop().unwrap();
    let calls = |name: &str| trace.calls.iter().filter(|call| *call.name == *name).count();
    let counts = ["cuLaunchKernel", "cuModuleGetFunction", "cuFuncSetAttribute"].map(calls);
    assert_eq!((counts, trace.launches.len(), trace.dropped), ([10_008, 3, 3], 10_008, 0));
}

#[test]
fn traces_start_and_stop_while_other_threads_launch() {
    let Some(_gpu) = gpu() else { return };
    let mut session = model().ready(&Default::default());
    thread::scope(|scope| {
        // Dropping a sender, as a panic also does, stops its thread.
        let _senders = with_and_without_graph().map(|options| {
            let (mut other, (sender, stop)) = (model().ready(&options), mpsc::channel::<()>());
            scope.spawn(move || {
                while stop.try_recv() == Err(mpsc::TryRecvError::Empty) {
                    assert_computes(&mut other, 4.0);
                }
            });
            sender
        });
        for _ in 0..20 {
            assert!(trace(&mut session, 2).launches.len() >= 2 * SYMBOLS.len());
        }
    });
}

#[test]
fn tracing_works_again_after_detaching() {
    if !is_child() {
        // In a process of its own, because other tests look for the GPU while they wait for it.
        let Some(_gpu) = gpu() else { return };
        rerun(&[]);
        return;
    }
    for options in with_and_without_graph() {
        let mut session = model().ready(&options);
        for _ in 0..3 {
            let mut tracer = Tracer::start(&mut session).unwrap();
            tracer.run().unwrap();
            // SAFETY: no other thread uses CUDA.
            assert!(unsafe { tracer.stop_and_detach() }.unwrap().names().eq(SYMBOLS));
            assert_computes(&mut session, 4.0);
        }
    }
}

#[test]
fn a_second_tracer_is_refused_and_the_first_sees_every_session() {
    let Some(_gpu) = gpu() else { return };
    let [mut first, mut second] = with_and_without_graph().map(|options| model().ready(&options));
    let tracer = Tracer::start(&mut first).unwrap();
    assert!(matches!(Tracer::start(&mut second), Err(Error::TracerBusy)));
    second.run().unwrap();
    assert!(tracer.stop().unwrap().names().eq(SYMBOLS));
}

#[test]
fn the_tracer_refuses_to_start_under_another_profiler() {
    let Some(_gpu) = gpu() else { return };
    if in_process_with("NSYS_PROFILING_SESSION_ID", "1") {
        let mut session = model().ready(&Default::default());
        assert!(matches!(Tracer::start(&mut session), Err(Error::OtherProfiler { tool: "nsys" })));
        assert_computes(&mut session, 4.0);
    }
}

#[test]
fn having_no_cupti_is_a_clear_error() {
    let Some(_gpu) = gpu() else { return };
    if in_process_with("KERNYM_CUPTI", "/nowhere/libcupti.so") {
        let error = Tracer::start(&mut model().ready(&Default::default())).unwrap_err();
        assert!(matches!(&error, Error::NoCupti { reason } if reason.contains("/nowhere")));
    }
}

#[test]
fn kernels_with_no_timestamps_are_traced_through_cupti_even_under_a_monitor() {
    let Some(_gpu) = gpu() else { return };
    let (mut session, monitor) = (model().ready(&Default::default()), crate::Monitor::start());
    let mut tracer = Tracer::start_alone(&mut session).unwrap();
    tracer.run().unwrap();
    assert!(tracer.stop().unwrap().names().eq(SYMBOLS));
    assert_computes(&mut session, 4.0);
    drop(monitor);
}

#[test]
#[ignore = "it needs two GPUs, or tests/gpu/two_gpus.c"]
fn two_gpus_each_have_their_own_code_and_weights() {
    let on = |gpu| model().ready(&SessionOptions { gpu, ..Default::default() });
    let mut sessions = [on(0), on(1)];
    let weights = sessions.each_ref().map(|it| it.model.0.code.weights_address(0));
    assert_ne!(weights[0], weights[1]);
    let tracer = SharedTracer::start();
    for session in &mut sessions {
        tracer.record(session, Session::run).unwrap();
        assert_recovers_from_faults(session);
    }
    assert!(tracer.stop().unwrap().0.launches.len() >= 2 * SYMBOLS.len());
    // The first GPU's context ends with its last session.
    let [first, mut second] = sessions;
    drop(first);
    assert_computes(&mut second, 4.0);
}

#[test]
#[ignore = "run it under nsys, ncu or compute-sanitizer, which should list all three kernels"]
fn the_tracer_refuses_to_start_under_a_real_profiler() {
    let mut session = model().ready(&Default::default());
    let error = Tracer::start(&mut session).unwrap_err();
    println!("{error}");
    assert!(matches!(error, Error::OtherProfiler { .. }));
    assert_computes(&mut session, 4.0);
}
