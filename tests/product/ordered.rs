//! Positions of extremes, scans, scatters and sorts.

use kernym::dsl::Order::{self, Ascending, Descending};
use kernym::dsl::Reduction::{self, Max, Min, Product, Sum};
use kernym::dsl::{Expr, Index, TaskBuilder, TensorRef};
use kernym::{DType, Model, Schedule, Stage, Target, Tensor};

use crate::support::*;

const NAN: f32 = f32::NAN;

fn zero(_: &[Index]) -> Expr {
    0.0.into()
}

fn positions(shape: &[usize], range: std::ops::Range<i64>, seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let values: Vec<_> = (0..shape.iter().product()).map(|_| random.i64(range.clone())).collect();
    Tensor::from_slice(shape, &values).unwrap()
}

/// Checks every schedule against the reference, and the reference against `expected`.
fn check_values((model, inputs): (Model, Tensors), expected: &[&[f64]]) {
    let outputs = model.evaluate(&inputs).unwrap();
    assert_eq!(outputs.values().map(numbers).collect::<Vec<_>>(), expected);
    check(&model, &inputs);
}

fn assert_fault(model: &Model, inputs: &Tensors, fault: &str) {
    assert!(model.evaluate(inputs).unwrap_err().to_string().contains(fault));
    for result in targets().into_iter().flat_map(|target| run(model, inputs, &tuned(target))) {
        assert!(result.unwrap_err().contains(fault));
    }
}

fn gpu_schedule(model: &Model) -> String {
    model.plan(&tuned(CUDA)).unwrap().text(Stage::Schedule).unwrap()
}

#[test]
fn the_first_extreme_wins_and_nan_is_extreme() {
    let mut case = Case::new("pick");
    let rows = [1.0, 5.0, 5.0, 1.0, 2.0, NAN, 9.0, NAN];
    let x = case.input("x", Tensor::from_slice(&[2, 4], &rows).unwrap());
    let most = case.task.argmax("most", &[2], 4, |i, k| x.at([&i[0], k]));
    let least = case.task.argmin("least", &[2], 4, |i, k| x.at([&i[0], k]));
    check_values(case.finish(&[&most, &least]), &[&[1.0, 1.0], &[0.0, 1.0]]);
}

#[test]
fn an_argmax_is_one_kernel() {
    for (rows, length) in [(5, 1), (3, 37), (2, 2051)] {
        let mut case = Case::new("pick");
        let x = case.random("x", &[rows, length]);
        let best = case.task.argmax("best", &[rows], length, |i, k| (x.at([&i[0], k]) * 4).round());
        let (model, inputs) = case.finish(&[&best]);
        check(&model, &inputs);
        assert_eq!(symbols(&model, &tuned(CUDA)), ["pick_compute_best"]);
    }
}

fn running_sum(x: Tensor, axis: usize, order: Order) -> (Model, Tensors) {
    let mut case = Case::new("running");
    let x = case.input("x", x);
    let initial = |_: &[Index]| Expr::constant(0.0, x.dtype());
    let sums = case.task.scan("sums", x.shape(), axis, order, initial, |task, t, previous| {
        task.map("next", previous.shape(), |i| {
            previous.at(i) + x.at([&i[..axis], std::slice::from_ref(t), &i[axis..]].concat())
        })
    });
    case.finish(&[&sums])
}

#[test]
fn running_sums_along_any_axis_in_either_order() {
    let x = Tensor::from_slice(&[2, 3], &[1_i64, 2, 3, 4, 5, 6]).unwrap();
    check_values(running_sum(x.clone(), 1, Descending), &[&[6.0, 5.0, 3.0, 15.0, 11.0, 6.0]]);
    check_values(running_sum(x, 0, Ascending), &[&[1.0, 2.0, 3.0, 5.0, 7.0, 9.0]]);
    for (x, axis, order) in [
        (random(&[3, 7, 37], 0), 1, Ascending),
        (random(&[5, 101], 1), 1, Descending),
        (positions(&[70], -9..9, 2), 0, Ascending),
        (random(&[3, 1], 3), 1, Ascending),
        (random(&[3, 0], 4), 1, Ascending),
        (random(&[0, 3], 5), 1, Ascending),
    ] {
        let (model, inputs) = running_sum(x, axis, order);
        check(&model, &inputs);
    }
    assert!(gpu_schedule(&running_sum(random(&[5, 101], 0), 1, Ascending).0).contains("to a warp"));
}

#[test]
fn a_state_can_index_a_table_and_is_checked() {
    let automaton = |states: i64| {
        let mut case = Case::new("automaton");
        let table = case.input("table", positions(&[5, 3], 0..states, 0));
        let text = case.input("text", positions(&[9, 19], 0..3, 1));
        let start = |_: &[Index]| 0.into();
        let path = case.task.scan("path", &[9, 19], 0, Ascending, start, |task, t, state| {
            task.map("next", &[19], |i| {
                let letter = text.at([t, &i[0]]).as_index(3, "a letter");
                table.at([state.at(i).as_index(5, "the state"), letter])
            })
        });
        case.finish(&[&path])
    };
    let (model, inputs) = automaton(5);
    check(&model, &inputs);
    let (model, inputs) = automaton(50);
    assert_fault(&model, &inputs, "the state is out of range");
}

/// Two products in a row at each step, and a third, of the inputs, before the scan.
fn gated_layer(steps: usize, batch: usize, width: usize) -> (Model, Tensors) {
    let mut case = Case::new("layer");
    let (x, w) = (case.random("x", &[steps, batch, 6]), case.random("w", &[6, width]));
    let (r, first) = (case.random("r", &[width, width]), case.random("first", &[batch, width]));
    let (task, shape) = (&mut case.task, [steps, batch, width]);
    let projected = task.reduce("projected", &shape, Sum, &[6], |i, k| {
        x.at([&i[0], &i[1], &k[0]]) * w.at([&k[0], &i[2]])
    });
    let mix = |task: &mut TaskBuilder, name, vector: &TensorRef| {
        task.reduce(name, &shape[1..], Sum, &[width], |i, k| {
            vector.at([&i[0], &k[0]]) * r.at([&i[1], &k[0]]) / (width as f64).sqrt()
        })
    };
    let states = task.scan(
        "states",
        &shape,
        0,
        Ascending,
        |i| first.at(i),
        |task, t, previous| {
            let gate = mix(task, "gate", previous);
            let gated = task.map("gated", &shape[1..], |i| gate.at(i).tanh() * previous.at(i));
            let mixed = mix(task, "mixed", &gated);
            task.map("next", &shape[1..], |i| {
                (mixed.at(i) + projected.at([t, &i[0], &i[1]])).tanh()
            })
        },
    );
    case.finish(&[&states])
}

#[test]
fn a_step_can_reduce_over_the_state() {
    for (steps, batch, width) in [(5, 3, 37), (4, 1, 70), (1, 2, 3), (3, 2, 1), (3, 0, 4)] {
        let (model, inputs) = gated_layer(steps, batch, width);
        check(&model, &inputs);
    }
    let model = gated_layer(5, 3, 37).0;
    for schedule in [Schedule::Tuned, Schedule::Generic] {
        for target in [Target::default(), CUDA] {
            let expected = ["layer_compute_projected", "layer_compute_states"];
            assert_eq!(symbols(&model, &options(target, None, schedule)), expected);
        }
    }
}

/// No axis of its state is independent, and the larger one does not fit in shared memory.
#[test]
fn a_step_can_read_its_neighbours() {
    for (rows, columns) in [(5, 7), (3, 4999)] {
        let mut case = Case::new("diffuse");
        let (x, shape) = (case.random("x", &[rows, columns]), [rows, 3, columns]);
        let heat = case.task.scan(
            "heat",
            &shape,
            1,
            Descending,
            |i| x.at(i),
            |task, t, old| {
                task.map("next", old.shape(), |i| {
                    let around = old.at([(&i[0] + 1) % rows as i64, i[1].clone()]);
                    around + old.at_or([i[0].clone(), &i[1] - t], 0.5)
                })
            },
        );
        let (model, inputs) = case.finish(&[&heat]);
        check(&model, &inputs);
    }
}

#[test]
fn a_scans_mistakes_are_named() {
    let mistake = |build: &dyn Fn(&mut TaskBuilder) -> TensorRef| {
        let mut task = TaskBuilder::new("demo");
        let out = build(&mut task);
        task.finish(&[&out]).unwrap_err().to_string()
    };
    let reshaped = mistake(&|task| {
        task.scan("s", &[4, 3], 0, Ascending, zero, |task, _, _| task.map("next", &[2], zero))
    });
    assert_eq!(reshaped, "task `demo`, `s`: its state is f32[3], but its step gives f32[2]");
    let leaked = mistake(&|task| {
        let mut inner = None;
        task.scan("s", &[4, 3], 0, Ascending, zero, |task, _, _| {
            inner.insert(task.map("next", &[3], zero)).clone()
        });
        task.map("out", &[3], |i| inner.unwrap().at(i))
    });
    assert!(leaked.contains("`next`, which exists only within a step"));
    let nested = mistake(&|task| {
        task.scan("s", &[4, 3], 0, Ascending, zero, |task, _, previous| {
            task.scatter("next", previous, None, &[], |_| (vec![0.into()], 1.0.into()))
        })
    });
    assert!(nested.contains("only maps and reductions"));
    assert!(mistake(&|task| task.sort("s", &[4], 1, Ascending, zero)).contains("no axis 1"));
}

fn scatter_rows(
    base: Tensor,
    at: Tensor,
    updates: Tensor,
    combine: Option<Reduction>,
) -> (Model, Tensors) {
    let mut case = Case::new("write");
    let (base, at) = (case.input("base", base), case.input("at", at));
    let updates = case.input("updates", updates);
    let out = case.task.scatter("out", &base, combine, updates.shape(), |k| {
        let row = at.at([&k[0]]).as_index(base.shape()[0], "the row");
        ([&[row], &k[1..]].concat(), updates.at(k))
    });
    case.finish(&[&out])
}

#[test]
fn updates_apply_in_order() {
    let list = |values: &[f32]| Tensor::from_slice(&[values.len()], values).unwrap();
    for (combine, expected) in [
        (None, [4.0, 2.0, 5.0]),
        (Some(Sum), [5.0, 2.0, 15.0]),
        (Some(Product), [4.0, 2.0, 105.0]),
        (Some(Max), [4.0, 2.0, 7.0]),
        (Some(Min), [1.0, 2.0, 3.0]),
    ] {
        let at = Tensor::from_slice(&[3], &[2_i64, 0, -1]).unwrap();
        let case = scatter_rows(list(&[1.0, 2.0, 3.0]), at, list(&[7.0, 4.0, 5.0]), combine);
        check_values(case, &[&expected]);
    }
}

#[test]
fn rows_are_scattered_at_any_size() {
    for (rows, count, columns, combine) in
        [(301, 9, 37, None), (7, 50, 19, Some(Sum)), (5, 0, 3, None), (4, 3, 0, Some(Max))]
    {
        let at = positions(&[count], -(rows as i64)..rows as i64, 0);
        let (base, updates) = (random(&[rows, columns], 1), random(&[count, columns], 2));
        let (model, inputs) = scatter_rows(base, at, updates, combine);
        check(&model, &inputs);
    }
    let (base, at) = (convert(&random(&[3, 5], 0), DType::F16), positions(&[8], 0..3, 1));
    let updates = convert(
        &Tensor::from_slice(&[8, 5], &[[0.25, NAN, 2.0, -1.0, 0.5]; 8].concat()).unwrap(),
        DType::F16,
    );
    let (model, inputs) = scatter_rows(base, at, updates, Some(Max));
    check(&model, &inputs);
}

#[test]
fn elements_are_scattered_along_any_axis() {
    for (axis, shape) in [(0, [11, 5, 19]), (1, [3, 9, 17]), (2, [3, 4, 23])] {
        let mut case = Case::new("write");
        let (base, updates) = (case.random("base", &[3, 5, 19]), case.random("updates", &shape));
        let at = case.input("at", positions(&shape, 0..base.shape()[axis] as i64, 0));
        let doubled = case.task.map("doubled", base.shape(), |i| base.at(i) * 2);
        let out = case.task.scatter("out", &doubled, None, &shape, |k| {
            let mut index = k.to_vec();
            index[axis] = at.at(k).as_index(base.shape()[axis], "the position");
            (index, updates.at(k))
        });
        let (model, inputs) = case.finish(&[&out]);
        check(&model, &inputs);
        assert_template(&model, "scatter");
    }
}

#[test]
fn an_update_out_of_range_is_an_error() {
    for (rows, row) in [(4, 4), (4, -5), (4, i64::MAX), (1, 1)] {
        let at = Tensor::from_slice(&[2], &[0, row]).unwrap();
        let (model, inputs) = scatter_rows(random(&[rows, 5], 0), at, random(&[2, 5], 1), None);
        assert_fault(&model, &inputs, "the row is out of range");
    }
}

fn ranking(keys: Tensor, axis: usize) -> (Model, Tensors) {
    let mut case = Case::new("rank");
    let keys = case.input("keys", keys);
    let [up, down] = [("up", Ascending), ("down", Descending)]
        .map(|(name, order)| case.task.sort(name, keys.shape(), axis, order, |i| keys.at(i)));
    case.finish(&[&up, &down])
}

#[test]
fn a_sort_is_stable_and_puts_nan_last() {
    let keys = [0.0, NAN, f32::INFINITY, -0.0, -2.0, -NAN, f32::NEG_INFINITY, 0.0];
    let up = [6.0, 4.0, 0.0, 3.0, 7.0, 2.0, 1.0, 5.0];
    let down = [2.0, 0.0, 3.0, 7.0, 4.0, 6.0, 1.0, 5.0];
    for dtype in [DType::F32, DType::F64, DType::F16] {
        let keys = convert(&Tensor::from_slice(&[8], &keys).unwrap(), dtype);
        check_values(ranking(keys, 0), &[&up, &down]);
    }
}

#[test]
fn keys_of_every_type_are_sorted() {
    for dtype in [DType::Bool, DType::I8, DType::U8, DType::I32, DType::U32, DType::I64, DType::U64]
    {
        let (model, inputs) = ranking(convert(&positions(&[2, 45], -9..9, 0), dtype), 1);
        check(&model, &inputs);
    }
}

#[test]
fn rows_of_any_length_are_sorted() {
    for (shape, axis) in [([3, 1, 2], 1), ([2, 37, 3], 1), ([1, 2, 1100], 2), ([2, 0, 3], 1)] {
        let (model, inputs) = ranking(random(&shape, 0), axis);
        check(&model, &inputs);
    }
}

#[test]
fn a_row_too_long_for_shared_memory_is_sorted() {
    let mut case = Case::new("rank");
    let keys = case.input("keys", positions(&[2, 6401], -999..999, 0));
    let order = case.task.sort("order", keys.shape(), 1, Descending, |i| keys.at(i));
    let (model, inputs) = case.finish(&[&order]);
    for target in [Target::default(), CUDA] {
        check_with(&model, &inputs, &tuned(target), 0.0);
    }
}

fn first_ranks(keys: Tensor, axis: usize, count: usize) -> (Model, Tensors) {
    let mut case = Case::new("rank");
    let keys = case.input("keys", keys);
    let [least, most] = [("least", Ascending), ("most", Descending)].map(|(name, order)| {
        case.task.top_k(name, keys.shape(), axis, count, order, |i| keys.at(i))
    });
    case.finish(&[&least, &most])
}

#[test]
fn top_k_is_stable_and_takes_nan_for_the_greatest() {
    let keys = [0.0, NAN, f32::INFINITY, -0.0, -2.0, -NAN, f32::NEG_INFINITY, 0.0];
    for dtype in [DType::F32, DType::F64, DType::F16] {
        let keys = convert(&Tensor::from_slice(&[8], &keys).unwrap(), dtype);
        check_values(first_ranks(keys, 0, 3), &[&[6.0, 4.0, 0.0], &[1.0, 5.0, 2.0]]);
    }
    let mut task = TaskBuilder::new("demo");
    let out = task.top_k("s", &[4], 0, 5, Ascending, zero);
    assert!(task.finish(&[&out]).unwrap_err().to_string().contains("a row of 4 has no 5 keys"));
}

#[test]
fn top_k_of_short_rows() {
    for (keys, axis, count) in [
        (random(&[2, 101, 3], 0), 1, 7),
        (random(&[3, 64], 1), 1, 1),
        (random(&[3, 9], 2), 1, 0),
        (positions(&[2, 77], -2..2, 3), 1, 30),
        (Tensor::from_slice(&[40], &[NAN; 40]).unwrap(), 0, 19),
    ] {
        let (model, inputs) = first_ranks(keys, axis, count);
        check(&model, &inputs);
    }
}

#[test]
fn top_k_of_long_rows() {
    // The greatest keys are in only half of the GPU's groups, so the candidates overflow shared memory.
    let bunched = |n: usize| if n % 1024 < 500 { (n * 7919 % 1009) as f32 } else { -1.0 };
    let bunched: Vec<_> = (0..9300).map(bunched).collect();
    for (keys, count) in [
        (random(&[2, 9001], 0), 10),
        (positions(&[1, 2500], -3..3, 1), 600),
        (Tensor::from_slice(&[1, 9300], &bunched).unwrap(), 510),
    ] {
        let mut case = Case::new("rank");
        let keys = case.input("keys", keys);
        let most = case.task.top_k("most", keys.shape(), 1, count, Descending, |i| keys.at(i));
        let (model, inputs) = case.finish(&[&most]);
        assert_template(&model, "top-k");
        for target in [Target::default(), HOPPER] {
            check_with(&model, &inputs, &tuned(target), 0.0);
        }
    }
}
