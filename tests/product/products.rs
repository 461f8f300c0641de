//! Matrix products and convolutions, at sizes that leave a tail after every tile.

use kernym::dsl::Reduction::Sum;
use kernym::{DType, Model, Precision, Schedule, Target};

use crate::support::*;

fn matmul(batch: usize, rows: usize, depth: usize, columns: usize) -> (Model, Tensors) {
    let mut case = Case::new("matmul");
    let a = case.random("a", &[batch, rows, depth]);
    let b = case.random("b", &[batch, depth, columns]);
    let bias = case.random("bias", &[columns]);
    let shape = [batch, rows, columns];
    let product = case.task.reduce("product", &shape, Sum, &[depth], |i, k| {
        a.at([&i[0], &i[1], &k[0]]) * b.at([&i[0], &k[0], &i[2]])
    });
    let out = case.task.map("out", &shape, |i| (product.at(i) + bias.at([&i[2]])).max(0.0));
    case.finish(&[&out])
}

/// `x` is `[batch, height, width, channels]` if `channels_last`.
fn conv(channels_last: bool, channels: usize, groups: usize, stride: i64) -> (Model, Tensors) {
    let (mut case, filters, depth) = (Case::new("conv"), 24, channels / groups);
    let x =
        case.random("x", &if channels_last { [2, 7, 6, channels] } else { [2, channels, 7, 6] });
    let weights = case.random("weights", &[filters, depth, 3, 3]);
    let shape = [2, filters, 7 / stride as usize, 6 / stride as usize];
    let out = case.task.reduce("out", &shape, Sum, &[depth, 3, 3], |i, k| {
        let channel = &i[1] / (filters / groups) as i64 * depth as i64 + &k[0];
        let (y, x_) = (&i[2] * stride + &k[1] - 1, &i[3] * stride + &k[2] - 1);
        let index =
            if channels_last { [&i[0], &y, &x_, &channel] } else { [&i[0], &channel, &y, &x_] };
        x.at_or(index, 0.0) * weights.at([&i[1], &k[0], &k[1], &k[2]])
    });
    case.finish(&[&out])
}

#[test]
fn products_of_odd_sizes() {
    for (batch, rows, depth, columns) in
        [(1, 1, 5, 4), (1, 37, 131, 67), (3, 17, 16, 20), (1, 9, 1600, 64), (1, 300, 8, 5)]
    {
        let (model, inputs) = matmul(batch, rows, depth, columns);
        assert_template(&model, "product");
        check(&model, &inputs);
    }
}

#[test]
fn degenerate_products() {
    for (batch, rows, depth, columns) in
        [(2, 5, 33, 1), (1, 1, 1, 1), (1, 4, 0, 6), (1, 0, 8, 8), (2, 3, 1, 7)]
    {
        let (model, inputs) = matmul(batch, rows, depth, columns);
        check(&model, &inputs);
    }
}

#[test]
fn convolutions_are_products() {
    for (channels_last, channels, groups, stride) in
        [(true, 16, 1, 1), (false, 3, 1, 2), (true, 16, 2, 2), (false, 6, 3, 1)]
    {
        let (model, inputs) = conv(channels_last, channels, groups, stride);
        assert_template(&model, "product");
        check(&model, &inputs);
    }
}

#[test]
fn a_depthwise_convolution_is_right() {
    let (model, inputs) = conv(true, 24, 24, 1);
    check(&model, &inputs);
}

/// With inputs that half precision holds exactly, only the order of the sum can differ.
#[test]
fn half_precision_products_accumulate_in_f32() {
    for (precision, dtype) in [(Precision::F16, DType::F16), (Precision::Bf16, DType::Bf16)] {
        for (model, mut inputs) in
            [matmul(2, 37, 200, 72), matmul(1, 5, 13, 7), conv(true, 16, 1, 1)]
        {
            inputs
                .values_mut()
                .for_each(|input| *input = convert(&convert(input, dtype), DType::F32));
            for target in targets() {
                check_with(
                    &model,
                    &inputs,
                    &options(target, Some(precision), Schedule::Tuned),
                    F32_TOLERANCE,
                );
            }
        }
    }
}

/// Against inputs that were rounded beforehand, only the order of the sum can differ.
#[test]
fn tf32_rounds_both_factors_to_eleven_bits() {
    for (model, inputs) in [matmul(2, 37, 200, 72), conv(true, 16, 1, 1)] {
        let mut rounded = inputs.clone();
        // In -1..1, all but the smallest numbers have the same eleven bits as halves.
        for (_, factor) in rounded.iter_mut().filter(|(name, _)| *name != "bias") {
            *factor = convert(&convert(factor, DType::F16), DType::F32);
        }
        let expected = model.evaluate(&rounded).unwrap();
        for target in [CUDA, HOPPER] {
            for result in
                run(&model, &inputs, &options(target, Some(Precision::Tf32), Schedule::Tuned))
            {
                assert_close(&result.unwrap(), &expected, F32_TOLERANCE, "tf32");
            }
        }
    }
}

/// Stored halves are copied asynchronously. The sizes are large enough for several tilings and
/// for the ring of stages to wrap around.
#[test]
fn stored_halves_go_through_the_pipeline() {
    for (rows, depth, columns) in [(20, 1096, 24), (150, 136, 200), (1100, 72, 1032)] {
        let mut case = Case::new("pipeline");
        let a = case.input("a", convert(&random(&[rows, depth], 1), DType::F16));
        let b = case.input("b", convert(&random(&[columns, depth], 2), DType::F16));
        let out = case.task.reduce("out", &[rows, columns], Sum, &[depth], |i, k| {
            a.at([&i[0], &k[0]]) * b.at([&i[1], &k[0]])
        });
        let (model, inputs) = case.finish(&[&out]);
        let ptx = model.plan(&tuned(CUDA)).unwrap().text(kernym::Stage::Ptx).unwrap();
        assert!(ptx.contains("cp.async.cg") && ptx.contains("mma.sync"));
        check_with(&model, &inputs, &tuned(CUDA), F32_TOLERANCE);
    }
}

#[test]
fn a_chain_of_products_stores_what_lies_between() {
    let mut case = Case::new("mlp");
    let [x, up, down] = [("x", [9, 12]), ("up", [12, 20]), ("down", [20, 12])]
        .map(|(name, shape)| case.random(name, &shape));
    let wide = case.task.reduce("wide", &[9, 20], Sum, &[12], |i, k| {
        (x.at([&i[0], &k[0]]) * 0.5) * up.at([&k[0], &i[1]])
    });
    let hidden = case.task.map("hidden", &[9, 20], |i| wide.at(i).tanh());
    let out = case.task.reduce("out", &[9, 12], Sum, &[20], |i, k| {
        hidden.at([&i[0], &k[0]]) * down.at([&k[0], &i[1]])
    });
    let (model, inputs) = case.finish(&[&out]);
    assert_eq!(
        symbols(&model, &tuned(Target::default())),
        ["mlp_compute_hidden", "mlp_compute_out"]
    );
    check(&model, &inputs);
}
