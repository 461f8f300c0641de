//! Reductions along rows, across them and over windows.

use kernym::dsl::Index;
use kernym::dsl::Reduction::{Max, Min, Product, Sum};
use kernym::{DType, Model, Schedule, Target, Tensor, Tracer};

use crate::support::*;

pub fn softmax(rows: usize, columns: usize) -> (Model, Tensors) {
    let mut case = Case::new("softmax");
    let (x, task) = (case.random("x", &[rows, columns]), &mut case.task);
    let max = task.reduce("max_value", &[rows], Max, &[columns], |i, k| x.at([&i[0], &k[0]]));
    let exp = task.map("exp_value", &[rows, columns], |i| (x.at(i) - max.at([&i[0]])).exp());
    let sum = task.reduce("sum_value", &[rows], Sum, &[columns], |i, k| exp.at([&i[0], &k[0]]));
    let out = task.map("out", &[rows, columns], |i| exp.at(i) / sum.at([&i[0]]));
    case.finish(&[&out])
}

#[test]
fn softmax_of_any_length() {
    for (rows, columns) in [(1, 1), (5, 3), (7, 37), (3, 384), (2, 2051), (0, 4)] {
        let (model, inputs) = softmax(rows, columns);
        check(&model, &inputs);
    }
    assert_template(&softmax(7, 37).0, "rows");
}

#[test]
fn generic_softmax_launches_a_kernel_named_for_each_node() {
    let expected = ["max_value", "exp_value", "sum_value", "out"]
        .map(|node| format!("softmax_compute_{node}"));
    let model = softmax(4, 10).0;
    for target in [Target::default(), CUDA] {
        let options = options(target, None, Schedule::Generic);
        assert_eq!(symbols(&model, &options), expected);
        assert_eq!(symbols(&model, &tuned(target)), ["softmax_compute_out"]);
        if target == CUDA && !has_gpu() {
            return skip("no GPU, so CUDA kernels run only in the interpreter");
        }
        let folder = tempfile::tempdir().unwrap();
        let artifact = kernym::Cache::at(folder.path()).compile(&model, &options).unwrap();
        let mut session = kernym::Session::new(&artifact, &Default::default()).unwrap();
        session.seed_missing_inputs(0).unwrap();
        let mut tracer = Tracer::start(&mut session).unwrap();
        tracer.run().unwrap();
        assert_eq!(tracer.stop().unwrap().names().collect::<Vec<_>>(), expected);
    }
}

#[test]
fn every_reduction_along_every_axis() {
    let mut case = Case::new("reduce");
    let mut values: Vec<f32> = random(&[9 * 21], 0).to_vec().unwrap();
    values[30] = f32::NAN;
    let floats = case.input("floats", Tensor::from_slice(&[9, 21], &values).unwrap());
    let whole: Vec<i64> = (0..9 * 21).map(|n| n * 37 % 11 - 5).collect();
    let whole = Tensor::from_slice(&[9, 21], &whole).unwrap();
    let bytes = case.input("bytes", convert(&whole, DType::U8));
    let whole = case.input("whole", whole);
    let mut outputs = Vec::new();
    for (number, x) in [floats, whole, bytes].iter().enumerate() {
        for op in [Sum, Product, Max, Min] {
            outputs.push(
                case.task.reduce(&format!("row{number}{op}"), &[9], op, &[21], |i, k| {
                    x.at([&i[0], &k[0]])
                }),
            );
            outputs.push(case.task.reduce(
                &format!("column{number}{op}"),
                &[21],
                op,
                &[9],
                |i, k| x.at([&k[0], &i[0]]),
            ));
        }
    }
    let (model, inputs) = case.finish(&outputs.iter().collect::<Vec<_>>());
    check(&model, &inputs);
}

#[test]
fn a_norm_across_rows_is_one_kernel() {
    let mut case = Case::new("centre");
    let x = case.random("x", &[2, 11, 19]);
    let sum = case.task.reduce("sum", &[2, 19], Sum, &[11], |i, k| x.at([&i[0], &k[0], &i[1]]));
    let out = case.task.map("out", x.shape(), |i| x.at(i) - sum.at([&i[0], &i[2]]) / 11.0);
    let (model, inputs) = case.finish(&[&out]);
    assert_template(&model, "map");
    check(&model, &inputs);
}

#[test]
fn reductions_of_different_axes_are_not_computed_again_and_again() {
    let mut case = Case::new("balance");
    let x = case.random("x", &[10, 13]);
    let rows = case.task.reduce("rows", &[10], Sum, &[13], |i, k| x.at([&i[0], &k[0]]));
    let columns = case.task.reduce("columns", &[13], Max, &[10], |i, k| x.at([&k[0], &i[0]]));
    let out = case.task.map("out", x.shape(), |i| rows.at([&i[0]]) - columns.at([&i[1]]));
    let (model, inputs) = case.finish(&[&out]);
    assert_eq!(symbols(&model, &tuned(CUDA)), ["balance_compute_rows", "balance_compute_out"]);
    check(&model, &inputs);
}

#[test]
fn a_padded_window_sees_only_real_elements() {
    for channels_last in [false, true] {
        let mut case = Case::new("pool");
        let x = case.random("x", &[9, 9, 20]);
        let negative = case.task.map("negative", x.shape(), |i| x.at(i) - 2.0);
        let shape = if channels_last { [5, 5, 20] } else { [9, 5, 10] };
        let out = case.task.reduce("out", &shape, Max, &[3, 3], |i, k| {
            let slide = |axis: usize, tap: usize| &i[axis] * 2 + &k[tap] - 1;
            let index = if channels_last {
                [slide(0, 0), slide(1, 1), i[2].clone()]
            } else {
                [i[0].clone(), slide(1, 0), slide(2, 1)]
            };
            negative.at_or(index, f64::NEG_INFINITY)
        });
        let (model, inputs) = case.finish(&[&out]);
        check(&model, &inputs);
    }
}

/// A group norm's two passes over an image with channels last, through a view with them first.
fn group_norm([images, pixels, groups, members]: [usize; 4]) -> (Model, Tensors) {
    let mut case = Case::new("norm");
    let x = case.random("x", &[images, pixels, groups * members]);
    let (task, count) = (&mut case.task, members * pixels);
    let grouped = task.map("grouped", &[images, groups, count], |i| {
        let channel = &i[1] * members as i64 + &i[2] / pixels as i64;
        x.at([&i[0], &(&i[2] % pixels as i64), &channel]) + 3.0
    });
    let term = |i: &[Index], k: &[Index]| grouped.at([&i[0], &i[1], &k[0]]);
    let sum = task.reduce("sum", &[images, groups], Sum, &[count], term);
    let squares = task.reduce("squares", &[images, groups], Sum, &[count], |i, k| {
        (term(i, k) - sum.at(i) / count as f64).pow(2.0)
    });
    let out = task.map("out", x.shape(), |i| {
        let group = [i[0].clone(), &i[2] / members as i64];
        let centred = x.at(i) + 3.0 - sum.at(&group) / count as f64;
        centred / (squares.at(&group) / count as f64).sqrt()
    });
    case.finish(&[&out])
}

#[test]
fn a_long_or_scattered_reduction_is_cut_in_two() {
    let expected = ["sum_partial", "sum", "squares_partial", "squares", "out"]
        .map(|node| format!("norm_compute_{node}"));
    for sizes in [[2, 1110, 5, 12], [1, 2100, 1, 63], [1, 13_200, 20, 1], [1, 137 * 1999, 1, 1]] {
        let (model, inputs) = group_norm(sizes);
        for options in [Target::default(), CUDA].map(tuned) {
            assert_eq!(symbols(&model, &options), expected, "{sizes:?}");
            check_with(&model, &inputs, &options, F32_TOLERANCE);
        }
    }
    assert_eq!(symbols(&group_norm([1, 262_147, 1, 1]).0, &tuned(CUDA)), ["norm_compute_out"]);
}

#[test]
fn pieces_keep_each_reductions_meaning_and_its_work() {
    const LENGTH: usize = 5 << 15;
    let mut case = Case::new("reduce");
    let mut values: Vec<f32> = random(&[2 * LENGTH], 0).to_vec().unwrap();
    values[LENGTH + 9000] = f32::NAN;
    let floats = case.input("floats", Tensor::from_slice(&[2, LENGTH], &values).unwrap());
    let bytes = case.input("bytes", bytes(&[2, LENGTH], DType::I8, 1));
    let outputs = [(&floats, Max), (&floats, Sum), (&bytes, Min), (&bytes, Sum)].map(|(x, op)| {
        let name = format!("{op}_{}", x.dtype());
        case.task.reduce(&name, &[2], op, &[LENGTH], |i, k| x.at([&i[0], &k[0]]))
    });
    let (model, inputs) = case.finish(&outputs.each_ref());
    for options in [Target::default(), CUDA].map(tuned) {
        check_with(&model, &inputs, &options, F32_TOLERANCE);
        let plan = model.plan(&options).unwrap();
        let [partial, whole, ..] = plan.kernels() else { panic!("nothing was cut") };
        assert_eq!(partial.symbol.as_str(), format!("{}_partial", whole.symbol));
        assert_eq!(partial.work.flops, 2 * LENGTH as u64);
        assert_eq!(whole.work.reads, partial.work.writes);
    }
}
