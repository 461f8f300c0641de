//! Products of quantised factors, which are exact on every target.

use kernym::dsl::Expr;
use kernym::dsl::Reduction::Sum;
use kernym::{DType, Isa, Model, Stage, Tensor};

use crate::cpu_products::{check_levels, integer_instruction};
use crate::support::*;
use crate::tilings::{check_candidates, check_candidates_like};

fn check_exact(
    case: &(Model, Tensors),
    on_the_cpu: impl Fn(Isa) -> &'static str,
    on_the_gpu: &str,
) {
    check_levels(case, None, on_the_cpu);
    for options in [CUDA, HOPPER].map(tuned) {
        let schedule = case.0.plan(&options).unwrap().text(Stage::Schedule).unwrap();
        assert!(schedule.contains(on_the_gpu), "{schedule}");
        check_with(&case.0, &case.1, &options, 0.0);
    }
}

/// Has a zero point for each row, and for each column.
pub fn quantised(
    [rows, depth, columns]: [usize; 3],
    [left, right]: [DType; 2],
    has_weights: bool,
) -> (Model, Tensors) {
    let mut case = Case::new("quantised");
    let a = case.input("a", bytes(&[rows, depth], left, 1));
    let a_zero = case.input("a_zero", bytes(&[rows], left, 2));
    let [b, b_zero] = [("b", &[depth, columns][..]), ("b_zero", &[columns])].map(
        |(name, shape)| match has_weights {
            true => weights(&mut case, name, right, shape),
            false => case.input(name, bytes(shape, right, 3)),
        },
    );
    let centred = |x: Expr, zero: Expr| x.cast(DType::I32) - zero.cast(DType::I32);
    let out = case.task.reduce("out", &[rows, columns], Sum, &[depth], |i, k| {
        centred(a.at([&i[0], &k[0]]), a_zero.at([&i[0]]))
            * centred(b.at([&k[0], &i[1]]), b_zero.at([&i[1]]))
    });
    case.finish(&[&out])
}

#[test]
fn integer_products_are_exact() {
    use DType::{I8, U8};
    for (sizes, types) in [
        ([13, 67, 37], [U8, I8]),
        ([1, 5, 70], [I8, I8]),
        ([7, 130, 3], [U8, U8]),
        ([70, 6, 19], [I8, U8]),
        ([3, 4806, 70], [U8, I8]),
    ] {
        check_exact(&quantised(sizes, types, true), integer_instruction, "integer tiles");
        check_exact(&quantised(sizes, types, false), |_| "pairs of i16", "integer tiles");
    }
}

#[test]
fn an_integer_convolution_pads_with_its_zero_point() {
    let mut case = Case::new("conv");
    let x = case.input("x", bytes(&[6, 5, 7], DType::U8, 1));
    let zero = case.input("zero", bytes(&[1], DType::U8, 2));
    let w = weights(&mut case, "w", DType::I8, &[21, 7, 3, 3]);
    let centred = case
        .task
        .map("centred", &[6, 5, 7], |i| x.at(i).cast(DType::I32) - zero.at([0]).cast(DType::I32));
    let out = case.task.reduce("out", &[6, 5, 21], Sum, &[7, 3, 3], |i, k| {
        centred.at_or([&(&i[0] + &k[1] - 1), &(&i[1] + &k[2] - 1), &k[0]], 0)
            * w.at([&i[2], &k[0], &k[1], &k[2]]).cast(DType::I32)
    });
    check_exact(&case.finish(&[&out]), integer_instruction, "byte tiles");
}

/// The largest factors of both signs, with sums far past what `f32` holds exactly.
#[test]
fn no_tiling_on_the_gpu_rounds() {
    let build = || {
        let (model, mut inputs) = quantised([19, 1533, 40], [DType::U8, DType::U8], false);
        for (name, tensor) in &mut inputs {
            // Rows and columns take turns at being 255 above their zero point and 255 below it.
            let level = |n: usize| match name.as_str() {
                "a" => n / 1533 % 2,
                "b" => n % 2,
                _ => (n + 1) % 2,
            };
            let levels: Vec<_> = (0..tensor.bytes().len()).map(|n| 255 * level(n) as u8).collect();
            *tensor = Tensor::from_slice(tensor.shape(), &levels).unwrap();
        }
        let sums = model.evaluate(&inputs).unwrap()[0].to_vec::<i32>().unwrap();
        assert_eq!(sums[..2], [255 * 255 * 1533, -255 * 255 * 1533]);
        (model, inputs)
    };
    let tried = check_candidates(build, HOPPER, None, 0.0);
    assert!(tried.contains("split"), "{tried}");
    check_candidates(|| quantised([70, 200, 72], [DType::I8, DType::I8], true), HOPPER, None, 0.0);
}

#[test]
fn factors_that_a_half_would_round_take_plain_loops() {
    let mut case = Case::new("wide");
    let levels: Vec<_> = (0..60).map(|n: i16| 4001 - 131 * n).collect();
    let a = case.input("a", Tensor::from_slice(&[6, 10], &levels).unwrap());
    let b = case.input("b", bytes(&[10, 7], DType::I8, 1));
    let out = case.task.reduce("out", &[6, 7], Sum, &[10], |i, k| {
        a.at([&i[0], &k[0]]).cast(DType::I32) * b.at([&k[0], &i[1]]).cast(DType::I32)
    });
    let (model, inputs) = case.finish(&[&out]);
    check(&model, &inputs);
}

/// A 3 x 3 convolution of channels-last bytes, by weights with no zero point, as QDQ models have.
fn symmetric(channels: usize, dtype: DType) -> (Model, Tensors) {
    let (mut case, image) = (Case::new("conv"), [9, 8, channels]);
    let x = case.input("x", bytes(&image, dtype, 1));
    let zero = case.input("zero", bytes(&[1], dtype, 2));
    let w = weights(&mut case, "w", DType::I8, &[40, channels, 3, 3]);
    let centred = case
        .task
        .map("centred", &image, |i| x.at(i).cast(DType::I32) - zero.at([0]).cast(DType::I32));
    let out = case.task.reduce("out", &[9, 8, 40], Sum, &[channels, 3, 3], |i, k| {
        centred.at_or([&(&i[0] + &k[1] - 1), &(&i[1] + &k[2] - 1), &k[0]], 0)
            * w.at([&i[2], &k[0], &k[1], &k[2]]).cast(DType::I32)
    });
    case.finish(&[&out])
}

/// Whole chunks of channels are copied, and the others are gathered.
#[test]
fn the_gpu_multiplies_bytes_in_every_tiling() {
    for (channels, dtype, target, engine) in [
        (48, DType::U8, HOPPER, "warpgroups"),
        (16, DType::I8, HOPPER, "warpgroups"),
        (48, DType::I8, HOPPER, "warps"),
        (5, DType::U8, CUDA, "warps"),
    ] {
        let tried = check_candidates_like(engine, || symmetric(channels, dtype), target, None, 0.0);
        assert!(tried.contains("byte tiles"), "{tried}");
    }
}
