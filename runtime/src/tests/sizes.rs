//! Sessions of a model with an open dimension, on the CPU, on a mock driver and on a GPU.

use std::ffi::c_long;

use super::allocations::allocations;
use super::context::rerun_with_mock_driver;
use super::cuda::{gpu, write_ptx};
use super::fixture::*;
use super::process::is_child;
use super::trace::trace;
use crate::manifest::*;
use crate::trace::SharedTracer;
use crate::{Address, DType, Error, Gpu, Lent, Session, SessionOptions, Tensor};

const HIGH: usize = 1 << 20;
/// On CUDA, the layers have a second body for more elements than this.
const SHORT: usize = 100;

/// Makes the fixture's length the dimension `n`, and adds an input of that length, `mask`, which is
/// also an output.
fn leave_open(mut fixture: Fixture) -> Fixture {
    let mut formulas = Vec::new();
    let mut step = |formula| {
        formulas.push(formula);
        SizeId(formulas.len() - 1)
    };
    let n = step(Formula::Dim(0));
    let [zero, one, four, eight, table, short] =
        [0, 1, 4, 8, 4 * ROWS, SHORT].map(|it| step(Formula::Number(it as i64)));
    let [floats, ids] = [four, eight].map(|bytes| step(Formula::Mul(n, bytes)));
    let [units, blocks, pairs] = [1, 32, 128].map(|each| {
        let [less, each] = [each - 1, each].map(|it| step(Formula::Number(it)));
        let padded = step(Formula::Add(n, less));
        let count = step(Formula::Div(padded, each));
        step(Formula::Max(count, one))
    });
    let (wide_blocks, by_length) =
        (step(Formula::Add(pairs, pairs)), step(Formula::IfAtMost(n, short, zero, one)));

    let manifest = &mut fixture.manifest;
    let is_cpu = matches!(manifest.machine, Machine::Cpu { .. });
    manifest.dims.insert("n".into(), LENGTH);
    manifest.buffers.push(buffer(4 * LENGTH));
    manifest.inputs.push(port("mask", DType::F32, &[LENGTH], 5));
    manifest.outputs.push(port("same", DType::F32, &[LENGTH], 5));
    let kernels = manifest.kernels.iter_mut().map(|kernel| {
        kernel.info.work.flops = LENGTH as u64;
        let mut bodies = vec![OpenBody {
            body: kernel.body,
            schedule: String::new(),
            launch: kernel.launch,
            count: if is_cpu { units } else { blocks },
            scratch_bytes: is_cpu.then_some(floats),
            sizes: vec![n],
            faults: kernel.faults.clone(),
        }];
        if !is_cpu && kernel.body == 0 {
            let launch = Launch::Cuda { blocks: 2, threads: 64, shared_bytes: 0 };
            let schedule = "wide".into();
            bodies.push(OpenBody {
                body: 2,
                schedule,
                launch,
                count: wide_blocks,
                ..bodies[0].clone()
            });
        }
        if is_cpu {
            kernel.launch = Launch::Cpu { units: LENGTH as u64, scratch_bytes: 4 * LENGTH as u64 };
        }
        let selection = if bodies.len() > 1 { by_length } else { zero };
        OpenKernel { bodies, selection, reads: vec![], writes: vec![], flops: n, bytes: zero }
    });
    let kernels = kernels.collect();
    manifest.open = Some(Open {
        found: Vec::new(),
        steps: Vec::new(),
        dims: vec![OpenDim { name: "n".into(), low: 0, high: HIGH, input: 0, axis: 0 }],
        conditions: vec![],
        assumptions: vec![],
        named: [("n".into(), n)].into(),
        inputs: vec![vec![n]; 2],
        outputs: vec![vec![n]; 2],
        buffers: vec![ids, table, floats, floats, floats, floats],
        kernels,
        formulas,
    });
    fixture
}

/// Its layers pass each element through the scratch memory, at that element's own position.
fn on_the_cpu() -> Fixture {
    let fixture = leave_open(Fixture::cpu());
    fixture.compile(
        "void embed_compute_gather(void **a, long begin, long end) {
            long *ids = a[0], n = (long)a[4]; float *table = a[1], *out = a[2]; unsigned *fault = a[3];
            for (long i = begin; i < end && i < n; i++)
                if ((unsigned long)ids[i] < 10) out[i] = table[ids[i]]; else *fault = 1;
        }
        #define LAYER(name) void name(float **a, long begin, long end, volatile float *scratch) { \\
            for (long i = begin; i < end && i < (long)a[3]; i++) \\
                scratch[i] = a[0][i], a[1][i] = 2 * scratch[i]; }
        LAYER(l_0_compute_add)
        LAYER(l_1_compute_add)",
    );
    fixture
}

const GATHER: &str = "
    .visible .entry ENTRY(.param .u64 ids, .param .u64 table, .param .u64 out, .param .u64 fault,
                          .param .u32 length) {
        PROLOGUE
        ld.param.u32 %t, [length]; setp.ge.u32 %bad, %i, %t; @%bad ret;
        ld.param.u64 %a, [ids]; mad.wide.u32 %a, %i, 8, %a; ld.global.u64 %b, [%a];
        setp.ge.u64 %bad, %b, 10;
        ld.param.u64 %a, [fault];
        @%bad st.global.u32 [%a], 1;
        @%bad ret;
        ld.param.u64 %a, [table]; mad.lo.u64 %a, %b, 4, %a; ld.global.f32 %x, [%a];
        ld.param.u64 %a, [out]; mad.wide.u32 %a, %i, 4, %a; st.global.f32 [%a], %x;
        ret;
    }";

/// `FACTOR` must put 2 in `%t`.
const LAYER: &str = "
    .visible .entry ENTRY(.param .u64 x, .param .u64 out, .param .u64 fault, .param .u32 length)
    DIRECTIVE {
        PROLOGUE
        WAIT
        ld.param.u32 %t, [length]; setp.ge.u32 %bad, %i, %t; @%bad ret;
        FACTOR
        ld.param.u64 %a, [x]; mad.wide.u32 %a, %i, 4, %a; ld.global.f32 %x, [%a];
        cvt.rn.f32.u32 %y, %t; mul.f32 %x, %x, %y;
        ld.param.u64 %a, [out]; mad.wide.u32 %a, %i, 4, %a; st.global.f32 [%a], %x;
        ret;
    }";

/// How the layers' second body differs from their first, beside the size of its blocks.
#[derive(Clone, Copy, PartialEq)]
enum Second {
    Plain,
    /// Both can start early, and each is right only if it runs in clusters of its own size.
    InClusters,
    StartsEarly,
}

fn on_cuda(second: Second) -> Fixture {
    let launch = Launch::Cuda { blocks: LENGTH as u32 / 32, threads: 32, shared_bytes: 0 };
    let mut fixture = leave_open(Fixture::new(Machine::Cuda { arch: "sm_80".into() }, launch));
    let layer = |directive, waits: bool, factor| {
        let wait = if waits { "griddepcontrol.wait;" } else { "" };
        LAYER.replace("DIRECTIVE", directive).replace("WAIT", wait).replace("FACTOR", factor)
    };
    let (two, cluster) = ("mov.u32 %t, 2;", "mov.u32 %t, %cluster_nctarank;");
    let twice_cluster = format!("{cluster} add.u32 %t, %t, %t;");
    let [first, other] = match second {
        Second::Plain => [layer("", false, two), layer("", false, two)],
        Second::StartsEarly => [layer("", false, two), layer("", true, two)],
        Second::InClusters => [
            layer("", true, &twice_cluster),
            layer(".explicitcluster .reqnctapercluster 2, 1, 1", true, cluster),
        ],
    };
    for (body, text) in [&first, GATHER, &other].into_iter().enumerate() {
        write_ptx(&fixture, body, text);
        let mut ptx = std::fs::read_to_string(fixture.dir.path().join(ptx_file(body))).unwrap();
        if second != Second::Plain {
            ptx = ptx.replace("7.0\n.target sm_80", "7.8\n.target sm_90");
            fixture.write(&ptx_file(body), &ptx);
        }
        fixture.manifest.digests.insert(ptx_file(body), blake3::hash(ptx.as_bytes()).to_string());
    }
    fixture
}

fn ids(n: usize) -> Tensor {
    vector(n, (0..).map(|i: i64| (i * 7 + n as i64) % ROWS as i64))
}

fn mask(n: usize) -> Tensor {
    vector(n, (n..).map(|i| i as f32))
}

fn run_at(session: &mut Session, n: usize) {
    let mut inputs = [("ids", ids(n)), ("mask", mask(n))];
    inputs.rotate_left(n % 2);
    inputs.iter().for_each(|(name, tensor)| drop(session.set_input(name, tensor).unwrap()));
    session.run().unwrap();
}

fn assert_computes_at(session: &mut Session, n: usize) {
    run_at(session, n);
    assert!(session.output("y").unwrap() == ids(n).map(|id: i64| 4.0 * id as f32), "n = {n}");
    assert!(session.output("same").unwrap() == mask(n), "n = {n}");
}

fn assert_runs_on_host_memory_at(session: &mut Session, n: usize) {
    assert_eq!(session.set_input_shapes(&[[n], [n]]).unwrap().outputs, [[n], [n]]);
    let (ids, mask) = (ids(n).to_vec::<i64>().unwrap(), mask(n).to_vec::<f32>().unwrap());
    let (mut y, mut same) = (vec![-1.0_f32; n], vec![-1.0_f32; n]);
    let host = |address: usize| Address::Host(address as u64);
    let inputs = [ids.as_ptr().expose_provenance(), mask.as_ptr().expose_provenance()].map(host);
    let outputs = [&mut y, &mut same].map(|it| host(it.as_mut_ptr().expose_provenance()));
    // SAFETY: the tensors have the shapes that were set, and with no stream the run ends here.
    let run = |session: &mut Session| unsafe {
        session.set_input_shapes(&[[n], [n]]).unwrap();
        session.run_on(Lent { inputs: &inputs, outputs: &outputs, stream: None }).unwrap();
    };
    run(session);
    assert_eq!(allocations(|| run(session)), 0);
    assert!(y.iter().copied().eq(ids.iter().map(|&id| 4.0 * id as f32)) && same == mask, "n = {n}");
}

fn assert_runs_at_any_size(session: &mut Session) {
    for n in [5, 0, 1, LENGTH, 101, 100, 70_000, 3, 4097, HIGH, 2] {
        assert_computes_at(session, n);
        assert_eq!(allocations(|| session.run().unwrap()), 0);
        assert_runs_on_host_memory_at(session, n + usize::from(n < HIGH));
    }
    session.set_input("ids", &vector(200, 0_i64..)).unwrap();
    session.set_input("mask", &mask(200)).unwrap();
    assert!(matches!(session.run(), Err(Error::Fault { .. })));
    assert_computes_at(session, 7);
}

#[test]
fn one_session_runs_at_any_size_and_a_repeat_allocates_nothing() {
    assert_runs_at_any_size(&mut on_the_cpu().load(&threads(3)).unwrap());
}

#[test]
fn inputs_keep_their_values_through_a_refusal_and_a_new_arena() {
    let mut session = on_the_cpu().load(&threads(1)).unwrap();
    assert_computes_at(&mut session, 4);
    session.set_input("mask", &mask(50_000)).unwrap();
    assert_eq!(
        session.run().unwrap_err().to_string(),
        r#"dimension `n` is 50000 in input "mask", but it must be n, which is 4 for n = 4"#
    );
    assert!(matches!(session.outputs(), Err(Error::NoOutputs)));
    let matrix = Tensor::from_slice(&[1, 1], &[0.0_f32]).unwrap();
    assert_eq!(
        session.set_input("mask", &matrix).unwrap_err().to_string(),
        r#"input "mask" has shape [1, 1], but the model was compiled for [n]"#
    );
    assert_eq!(
        session.set_input_shapes(&[[HIGH + 1]; 2]).unwrap_err().to_string(),
        r#"dimension `n` is 1048577 in input "ids", outside its range 0..1048576"#
    );
    session.set_input("ids", &ids(50_000)).unwrap();
    session.run().unwrap();
    assert!(session.output("same").unwrap() == mask(50_000));
}

#[test]
fn seeded_inputs_follow_the_given_ones_or_else_the_example() {
    let fixture = on_the_cpu();
    assert_eq!(fixture.ready(&threads(1)).sizes().unwrap().dims, [LENGTH]);
    let mut session = fixture.load(&threads(1)).unwrap();
    assert!(matches!(session.sizes(), Err(Error::MissingShapes)));
    session.set_input("mask", &mask(9)).unwrap();
    assert_eq!(session.seed_missing_inputs(0).unwrap(), ["ids"]);
    session.run().unwrap();
    assert_eq!(session.output("y").unwrap().shape(), [9]);
}

#[test]
fn memory_follows_the_sizes_in_use_and_seldom_moves() {
    let mut session = on_the_cpu().load(&threads(1)).unwrap();
    let mut arenas = std::collections::BTreeSet::new();
    for n in 1000..1200 {
        assert_computes_at(&mut session, n);
        arenas.insert(session.arena.bytes);
    }
    assert_eq!(arenas.len(), 1);
    assert!(session.arena.plan.arena_bytes < 2 * 24 * 1200);
}

fn assert_traces_each_size(session: &mut Session) -> Vec<String> {
    let tracer = SharedTracer::start();
    for n in [3, 500, 3] {
        assert_computes_at(session, n);
        tracer.record(session, Session::run).unwrap();
    }
    // On CUDA, the trace also has the runs that were not recorded.
    let mut launches = tracer.stop().unwrap().0.launches;
    if session.is_on_gpu() {
        launches = launches.chunks(3).step_by(2).flatten().cloned().collect();
    }
    let workloads = || launches.iter().map(|launch| launch.workload.as_ref().unwrap());
    assert!(workloads().map(|it| it.work.flops).eq([3, 3, 3, 500, 500, 500, 3, 3, 3]));

    assert_computes_at(session, 77);
    let alone = trace(session, 2);
    assert_eq!(alone.check(session.manifest()), Ok(()));
    assert!(alone.launches.iter().all(|it| it.workload.as_ref().unwrap().work.flops == 77));
    workloads().map(|it| it.schedule.clone()).collect()
}

#[test]
fn a_trace_has_the_work_of_each_launch() {
    assert_traces_each_size(&mut on_the_cpu().load(&threads(1)).unwrap());
}

/// One of the mock driver's variables.
fn mock_variable(name: &str) -> *mut c_long {
    // SAFETY: it is the mock, which is loaded already and stays so, and they are all `long`s.
    unsafe { *libloading::Library::new("libcuda.so.1").unwrap().get(name).unwrap() }
}

#[test]
fn a_new_size_updates_the_graph_or_else_keeps_a_second_one() {
    if !is_child() {
        return rerun_with_mock_driver();
    }
    for (second, refuses, graphs) in
        [(Second::Plain, false, 1), (Second::Plain, true, 2), (Second::StartsEarly, false, 2)]
    {
        let mut session = on_cuda(second).load(&SessionOptions::default()).unwrap();
        // SAFETY: no other thread is calling the driver.
        let swap = |name, value| unsafe { mock_variable(name).replace(value) };
        swap("refuses_other_functions", refuses.into());
        swap("instantiated", 0);
        assert_eq!(swap("functions_found", 0), 5);
        for (n, threads) in [(5, 96), (300, 1088), (40, 192), (101, 384), (0, 96), (300, 1088)] {
            run_at(&mut session, n);
            assert_eq!(swap("threads_launched", 0), threads, "n = {n}");
        }
        assert_eq!((swap("instantiated", 0), swap("functions_found", 0)), (graphs, 0));
    }
}

#[test]
fn a_gpu_runs_at_any_size_whatever_its_bodies_need() {
    let Some(_gpu) = gpu() else { return };
    let has_clusters = !Gpu::detect().unwrap().arch.starts_with("sm_8");
    for second in [Second::Plain, Second::InClusters, Second::StartsEarly] {
        if second != Second::Plain && !has_clusters {
            continue;
        }
        for (graph, streams) in [(true, 1), (false, 1), (true, 2), (false, 2)] {
            let streams = streams.try_into().unwrap();
            let options = SessionOptions { graph, streams, ..Default::default() };
            assert_runs_at_any_size(&mut on_cuda(second).load(&options).unwrap());
        }
    }
}

#[test]
fn a_trace_on_a_gpu_has_the_body_of_each_launch() {
    let Some(_gpu) = gpu() else { return };
    let mut session = on_cuda(Second::Plain).load(&SessionOptions::default()).unwrap();
    assert_eq!(assert_traces_each_size(&mut session)[..6], ["", "", "", "", "wide", "wide"]);
}
