//! Sizes that a run finds, branches, loops and random numbers.

use kernym::{Artifact, Session, SessionOptions, Target, Tracer};

use super::*;

const POSITIVES: &str = "task take(x: f32[n], at: i64[1, k]) -> out { out[i] = x[at[0, i]] }
graph positives(x: f32[n]) -> kept, total {
    layer pick { found = nonzero(relu(x)) }
    kept = take(x, found)
    total = sum(kept)
}";

const BRANCH: &str = "graph gate(x: f32[n], is_on: bool) -> y {
    if is_on -> y {
        layer on { y = concat(x, 2 * x, axis = 0) }
    } else {
        layer off { y = -x }
    }
}";

const HALVING: &str = "task is_small(x: f32[n]) -> out { out = max[i](x[i]) < 1.0 }
graph halving(start: f32[n]) -> x, sums {
    loop t with x = start {
        layer step { half = x / 2 }
    } next x = half stack sums = sum(half) until is_small(half)
}";

fn flag(value: bool) -> Tensor {
    Tensor::from_bytes(kernym::DType::Bool, &[], vec![value.into()]).unwrap()
}

/// A session on each target that can run here. The folder holds its artifact.
fn sessions(model: &Model, seed: u64) -> impl Iterator<Item = (Session, tempfile::TempDir)> {
    [Target::default()].into_iter().chain(gpu_target()).map(move |target| {
        let (folder, mut options) = (tempfile::tempdir().unwrap(), SessionOptions::default());
        model.plan(&tuned(target)).unwrap().write(folder.path()).unwrap();
        options.seed = seed;
        (Session::new(&Artifact::open(folder.path()).unwrap(), &options).unwrap(), folder)
    })
}

#[test]
fn later_kernels_take_a_size_that_a_kernel_found() {
    let inputs = tensors([("x", floats(&[5], &[3.0, -1.0, 0.0, 4.0, 2.0]))]);
    assert_outputs(POSITIVES, &inputs, &[("kept", &[3.0, 4.0, 2.0]), ("total", &[9.0])]);
    let scalar = tensors([("x", floats(&[], &[2.0]))]);
    assert_outputs("graph g(x: f32) -> y { y = nonzero(x) }", &scalar, &[("y", &[])]);
    let inputs = tensors([("x", floats(&[2], &[-1.0, 0.0]))]);
    assert_outputs(POSITIVES, &inputs, &[("kept", &[]), ("total", &[0.0])]);
}

#[test]
fn a_size_from_data_is_checked_before_it_is_used() {
    let text = "graph head(x: f32[6], count: i64) -> y {
        size k = count
        y = expand(sum(x), shape = [k, k])
    }";
    let inputs =
        |count| tensors([("x", floats(&[6], &[1.0; 6])), ("count", integers(&[], &[count]))]);
    assert_outputs(text, &inputs(2), &[("y", &[6.0; 4])]);
    for (mut session, _folder) in sessions(&program(text, &inputs(2)), 0) {
        for count in [-1, 1 << 20, 1 << 40] {
            inputs(count).iter().for_each(|(name, it)| drop(session.set_input(name, it).unwrap()));
            let error = session.run().unwrap_err().to_string();
            assert!(error.contains("test.kn:2") && error.contains(&count.to_string()), "{error}");
        }
    }
}

#[test]
fn a_branch_launches_only_the_side_that_it_takes() {
    let inputs = |is_on| tensors([("x", floats(&[2], &[1.0, 3.0])), ("is_on", flag(is_on))]);
    assert_outputs(BRANCH, &inputs(true), &[("y", &[1.0, 3.0, 2.0, 6.0])]);
    assert_outputs(BRANCH, &inputs(false), &[("y", &[-1.0, -3.0])]);
    // Only one tracer of a process can use CUPTI, so `tests/python` traces such models on the GPU.
    for (mut session, _folder) in sessions(&program(BRANCH, &inputs(true)), 0).take(1) {
        for (is_on, taken, skipped) in [(true, "on_*", "off_*"), (false, "off_*", "on_*")] {
            inputs(is_on).iter().for_each(|(name, it)| drop(session.set_input(name, it).unwrap()));
            let mut tracer = Tracer::start(&mut session).unwrap();
            (0..2).for_each(|_| tracer.run().unwrap());
            let mut trace = tracer.stop().unwrap();
            trace.assert_ran(taken);
            trace.assert_did_not_run(skipped);
            trace.check(session.manifest()).unwrap();
            trace.runs = 3;
            trace.check(session.manifest()).unwrap_err();
        }
    }
}

#[test]
fn a_kernel_in_a_loop_has_one_symbol_and_a_launch_for_each_round() {
    let inputs = tensors([("start", floats(&[2], &[6.0, 2.0]))]);
    assert_outputs(HALVING, &inputs, &[("x", &[0.75, 0.25]), ("sums", &[4.0, 2.0, 1.0])]);
    for (mut session, _folder) in sessions(&program(HALVING, &inputs), 0).take(1) {
        session.set_input("start", &inputs["start"]).unwrap();
        let mut tracer = Tracer::start(&mut session).unwrap();
        (0..2).for_each(|_| tracer.run().unwrap());
        let mut trace = tracer.stop().unwrap();
        trace.check(session.manifest()).unwrap();
        let step = trace.summary().into_iter().find(|it| it.name == "step_compute_div").unwrap();
        assert_eq!((step.count, step.per_run), (6, step.total / 2));
        trace.launches.remove(0);
        trace.check(session.manifest()).unwrap_err();
    }
}

#[test]
fn loops_nest_and_their_values_grow() {
    let text = "graph triangle(first: f32[1], rounds: i64) -> all {
        loop i < rounds with all = first {
            loop j < i + 1 with part = all {
                longer = concat(part, first * 2, axis = 0)
            } next part = longer
        } next all = part
    }";
    let inputs =
        |rounds| tensors([("first", floats(&[1], &[1.0])), ("rounds", integers(&[], &[rounds]))]);
    assert_outputs(text, &inputs(2), &[("all", &[1.0, 2.0, 2.0, 2.0])]);
    assert_outputs(text, &inputs(0), &[("all", &[1.0])]);
}

#[test]
fn random_numbers_are_new_in_each_run_and_repeat_with_their_seed() {
    let text = "graph noise() -> a, b, c {
        a = random_uniform(shape = [20000])
        b = random_uniform(shape = [20000])
        c = random_normal(shape = [20000])
    }";
    let model = program(text, &Tensors::new());
    check(&model, &Tensors::new());
    let series = |seed| {
        let (mut session, _folder) = sessions(&model, seed).last().unwrap();
        [(); 2].map(|()| session.run().and_then(|()| session.outputs()).unwrap())
    };
    let [first, second] = series(7);
    assert!(first["a"] != second["a"] && first["a"] != first["b"]);
    assert!(series(7) == [first.clone(), second] && series(8)[0] != first);
    for (name, mean, variance) in [("a", 0.5, 1.0 / 12.0), ("c", 0.0, 1.0_f64)] {
        let values = numbers(&first[name]);
        let average = |f: &dyn Fn(usize) -> f64| (1..values.len()).map(f).sum::<f64>() / 19999.0;
        let deviation = |at: usize| (values[at] - mean) / variance.sqrt();
        assert!(average(&deviation).abs() < 0.03, "the mean of {name}");
        assert!((average(&|at| deviation(at).powi(2)) - 1.0).abs() < 0.04, "its variance");
        assert!(average(&|at| deviation(at) * deviation(at - 1)).abs() < 0.03, "its neighbours");
    }
}

#[test]
fn mistakes_in_branches_and_loops_show_their_place() {
    for (body, expected) in [
        ("if x -> y { y = x } else { y = x }", "`if` takes one bool, not f32[3]"),
        ("if c -> y { y = x } else { z = x }", "`y`"),
        ("if c -> y { y = x } else { y = i64(x) }", "i64"),
        ("if c -> x { z = x } else { z = x }", "already in use"),
        ("loop t with y = x { z = y } next y = z", "this loop never ends"),
        ("loop t < 3 with y = x { z = y } next z = y", "`next` must list"),
        ("loop t < 3 with y = x { z = sum(y) } next y = z", "a round makes f32"),
        ("size n = x\n y = x", "`size` takes one integer"),
    ] {
        let text = format!("graph g(x: f32[3], c: bool) -> y {{\n    {body}\n}}");
        let error =
            read(&text, &Tensors::new()).err().unwrap_or_else(|| panic!("accepted: {body}"));
        assert!(error.contains(expected) && error.contains("test.kn:2"), "{error}");
    }
}
