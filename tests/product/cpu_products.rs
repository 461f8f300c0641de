//! What only the CPU's products have: Winograd's method, and dot products of narrow numbers.
//!
//! Every instruction set runs in the kernel IR's interpreter, and natively if this processor has it.

use kernym::dsl::Reduction::{Max, Sum};
use kernym::{DType, Isa, Model, Precision, Schedule, Stage, Target, Tensor};

use crate::integer_products::quantised;
use crate::support::*;
use crate::tilings::check_candidates;

const LEVELS: [Isa; 5] = [Isa::Portable, Isa::Avx2, Isa::Avx512, Isa::Avx512Vnni, Isa::Avx512Bf16];

/// Checks each level, whose schedule must mention what `expected` gives for it.
pub fn check_levels(
    (model, inputs): &(Model, Tensors),
    precision: Option<Precision>,
    expected: impl Fn(Isa) -> &'static str,
) {
    let reference = model.evaluate(inputs).unwrap();
    for isa in LEVELS {
        let mut options = options(Target::Cpu(isa), precision, Schedule::Tuned);
        options.winograd = true;
        let plan = model.plan(&options).unwrap();
        let schedule = format!("{isa:?}: {}", plan.text(Stage::Schedule).unwrap());
        assert!(schedule.contains(expected(isa)), "{schedule}");
        // Code is generated even for a level that cannot run here.
        plan.write(tempfile::tempdir().unwrap().path()).unwrap();
        let native = if isa.runs_here() { run(model, inputs, &options) } else { Vec::new() };
        for result in native.into_iter().chain([Ok(plan.interpret(inputs).unwrap())]) {
            assert_close(&result.unwrap(), &reference, F32_TOLERANCE, &schedule);
        }
    }
    if !Isa::Avx512Bf16.runs_here() {
        skip("this processor lacks some instruction sets, which were only interpreted");
    }
}

/// A convolution with channels last, and a residual and a ReLU after it.
fn conv(
    [images, height, width]: [usize; 3],
    [groups, depth, filters]: [usize; 3],
    [stride, dilation, padding]: [usize; 3],
) -> (Model, Tensors) {
    let mut case = Case::new("conv");
    let x = case.random("x", &[images, height, width, groups * depth]);
    let w = weights(&mut case, "w", DType::F32, &[groups * filters, depth, 3, 3]);
    let [tall, wide] = [height, width].map(|n| (n + 2 * padding - 2 * dilation - 1) / stride + 1);
    let shape = [images, tall, wide, groups * filters];
    let residual = case.random("residual", &shape);
    let sum = case.task.reduce("sum", &shape, Sum, &[depth, 3, 3], |i, k| {
        let place = |n: usize| &i[n] * stride as i64 + &k[n] * dilation as i64 - padding as i64;
        let channel = &i[3] / filters as i64 * depth as i64 + &k[0];
        x.at_or([&i[0], &place(1), &place(2), &channel], 0.0) * w.at([&i[3], &k[0], &k[1], &k[2]])
    });
    let out = case.task.map("out", &shape, |i| (sum.at(i) + residual.at(i)).max(0.0));
    case.finish(&[&out])
}

#[test]
fn winograd_is_not_even_a_candidate_unless_it_is_allowed() {
    let (model, _) = conv([1, 15, 11], [1, 48, 61], [1, 1, 1]);
    let plan = model.plan(&Default::default()).unwrap();
    let candidates = plan.decisions()[0].candidates.concat();
    assert!(candidates.contains("blocks of") && !candidates.contains("Winograd"), "{candidates}");
}

#[test]
fn the_width_of_a_panel_of_weights_does_not_depend_on_the_rows() {
    let width = |isa, rows: usize, columns| {
        let mut case = Case::new("linear");
        let (x, w) =
            (case.random("x", &[rows, 96]), weights(&mut case, "w", DType::F32, &[96, columns]));
        let out = case.task.reduce("out", &[rows, columns], Sum, &[96], |i, k| {
            x.at([&i[0], &k[0]]) * w.at([&k[0], &i[1]])
        });
        let schedule = case
            .finish(&[&out])
            .0
            .plan(&tuned(Target::Cpu(isa)))
            .unwrap()
            .text(Stage::Schedule)
            .unwrap();
        let tile = schedule.split_once("tiles of ").unwrap().1.split_once(',').unwrap().0;
        tile.split_once(" x ").unwrap().1.to_string()
    };
    for (isa, columns) in LEVELS.into_iter().flat_map(|isa| [(isa, 40), (isa, 384), (isa, 1000)]) {
        for rows in [1, 2, 4, 7, 16, 49] {
            assert_eq!(
                width(isa, rows, columns),
                width(isa, 512, columns),
                "{isa:?}, {rows} x {columns}"
            );
        }
    }
}

#[test]
fn winograd_says_why_it_cannot_be_used() {
    let mut options = tuned(Target::Cpu(Isa::Avx2));
    options.winograd = true;
    for (depth, stride, expected) in [
        (48, 1, None),
        (48, 2, Some("the window does not slide over an image one pixel at a time")),
        (12, 1, Some("12 channels are not a multiple of 8")),
    ] {
        let (model, _) = conv([1, 15, 11], [1, depth, 16], [stride, 1, 1]);
        let remarks = model.plan(&options).unwrap().kernels()[0].remarks.clone();
        let expected = expected.map(|cause| format!("Winograd's method is not used: {cause}"));
        assert_eq!(remarks, Vec::from_iter(expected));
    }
}

#[test]
fn winograd_at_odd_sizes() {
    for (image, channels, padding, patch) in [
        ([1, 15, 11], [1, 48, 61], 1, "patches of 4 x 4"),
        ([3, 17, 14], [1, 48, 48], 0, "patches of 4 x 4"),
        ([1, 9, 10], [2, 48, 48], 2, "patches of 4 x 4"),
        ([2, 6, 7], [1, 64, 64], 1, "patches of 2 x 4"),
        ([24, 2, 2], [1, 64, 64], 1, "patches of 2 x 2"),
    ] {
        let expected = |isa| if isa == Isa::Avx2 { patch } else { "Winograd" };
        check_levels(&conv(image, channels, [1, 1, padding]), None, expected);
    }
}

#[test]
fn winograd_keeps_what_is_not_finite_within_its_windows() {
    let (model, mut inputs) = conv([1, 15, 11], [1, 48, 61], [1, 1, 1]);
    let mut pixels: Vec<f32> = inputs["x"].to_vec().unwrap();
    for (pixel, value) in [(0, f32::NAN), (4 * 11 + 4, f32::INFINITY), (14 * 11 + 9, f32::NAN)] {
        pixels[pixel * 48 + 5] = value;
    }
    inputs["x"] = Tensor::from_slice(&[1, 15, 11, 48], &pixels).unwrap();
    check_levels(&(model, inputs), None, |_| "Winograd");
}

#[test]
fn winograd_gathers_channels_that_come_first() {
    let mut case = Case::new("conv");
    let x = case.random("x", &[32, 11, 12]);
    let w = weights(&mut case, "w", DType::F32, &[128, 32, 3, 3]);
    let out = case.task.reduce("out", &[128, 11, 12], Sum, &[32, 3, 3], |i, k| {
        x.at_or([&k[0], &(&i[1] + &k[1] - 1), &(&i[2] + &k[2] - 1)], 0.0)
            * w.at([&i[0], &k[0], &k[1], &k[2]])
    });
    check_levels(&case.finish(&[&out]), None, |_| "Winograd");
}

#[test]
fn whatever_tuning_may_choose_is_right() {
    for target in targets().into_iter().filter(|target| matches!(target, Target::Cpu(_))) {
        let build = || conv([1, 13, 9], [1, 64, 29], [1, 1, 1]);
        let tried = check_candidates(build, target, None, F32_TOLERANCE);
        for method in ["patches of 4 x 4", "patches of 2 x 4", "patches of 2 x 2", "blocks of"] {
            assert!(tried.contains(method), "{tried}");
        }
        check_candidates(
            || quantised([71, 1540, 21], [DType::U8, DType::I8], true),
            target,
            None,
            0.0,
        );
    }
}

#[test]
fn windows_that_skip_pixels_are_direct() {
    for window in [[2, 1, 1], [1, 2, 2]] {
        check_levels(&conv([1, 13, 12], [1, 48, 48], window), None, |_| "blocks of");
    }
}

#[test]
fn few_channels_have_an_interior_and_a_border() {
    check_levels(&conv([2, 9, 31], [1, 3, 21], [2, 1, 1]), None, |_| "blocks of");
    for (channels, window) in [(64, [1, 1, 1]), (48, [2, 1, 1]), (19, [1, 2, 3])] {
        check_levels(&conv([2, 7, 9], [channels, 1, 1], window), None, |_| "map");
    }
}

#[test]
fn a_pool_keeps_its_padding_out_of_the_border() {
    let mut case = Case::new("pool");
    let x = case.random("x", &[7, 6, 32]);
    let out = case.task.reduce("out", &[4, 3, 32], Max, &[3, 3], |i, k| {
        x.at_or([&(&i[0] * 2 + &k[0] - 1), &(&i[1] * 2 + &k[1] - 1), &i[2]], f64::NEG_INFINITY)
    });
    check_levels(&case.finish(&[&out]), None, |_| "map");
}

#[test]
fn a_concatenation_takes_each_vector_from_its_own_piece() {
    for (shape, axis) in [([3, 2, 64], 0), ([3, 2, 64], 1), ([3, 2, 16], 2), ([3, 5, 7], 2)] {
        let inputs: Tensors = ["a", "b", "c"]
            .into_iter()
            .zip(1..)
            .map(|(name, seed)| (name.into(), random(&shape, seed)))
            .collect();
        let ports = ["a", "b", "c"].map(|name| format!("{name}: f32{shape:?}")).join(", ");
        let text =
            format!("graph join({ports}) -> y {{ y = concat(a, b * 2.0, c, axis = {axis}) }}");
        let model = Model::from_text("join.kn", &text, &dimensions_of(&inputs)).unwrap();
        check_levels(&(model, inputs), None, |_| "map");
    }
}

pub fn integer_instruction(isa: Isa) -> &'static str {
    if matches!(isa, Isa::Avx512Vnni | Isa::Avx512Bf16) { "fours of bytes" } else { "pairs of i16" }
}

/// With inputs that bf16 holds exactly, only the order of the sum can differ.
#[test]
fn bf16_products_take_pairs() {
    let instruction = |isa| if isa == Isa::Avx512Bf16 { "pairs of bf16" } else { "blocks of" };
    for (depth, stored, has_weights) in
        [(66, DType::Bf16, true), (67, DType::Bf16, true), (35, DType::F32, false)]
    {
        let mut case = Case::new("matmul");
        let mut rounded = |name, shape: &[usize]| {
            case.input(name, convert(&convert(&random(shape, 1), DType::Bf16), stored))
        };
        let (a, b) = (rounded("a", &[13, depth]), rounded("b", &[depth, 37]));
        let b = if has_weights { weights(&mut case, "w", DType::F32, &[depth, 37]) } else { b };
        let out = case.task.reduce("out", &[13, 37], Sum, &[depth], |i, k| {
            a.at([&i[0], &k[0]]) * b.at([&k[0], &i[1]])
        });
        check_levels(&case.finish(&[&out]), Some(Precision::Bf16), instruction);
    }

    let mut case = Case::new("conv");
    let x = case.input("x", convert(&random(&[5, 7, 6], 1), DType::Bf16));
    let w = weights(&mut case, "w", DType::F32, &[21, 6, 3, 3]);
    let out = case.task.reduce("out", &[5, 7, 21], Sum, &[6, 3, 3], |i, k| {
        x.at_or([&(&i[0] + &k[1] - 1), &(&i[1] + &k[2] - 1), &k[0]], 0.0)
            * w.at([&i[2], &k[0], &k[1], &k[2]])
    });
    check_levels(&case.finish(&[&out]), Some(Precision::Bf16), instruction);
}

/// A strided convolution of an image of three channels, whose numbers bf16 holds exactly.
fn stem(dtype: DType, channels_last: bool, [tall, wide]: [usize; 2]) -> (Model, Tensors) {
    let mut case = Case::new("stem");
    let shape = if channels_last { [13, 29, 3] } else { [3, 13, 29] };
    let (image, summed, stored) = match dtype {
        DType::F32 => (convert(&convert(&random(&shape, 1), DType::Bf16), dtype), dtype, dtype),
        _ => (bytes(&shape, dtype, 1), DType::I32, DType::I8),
    };
    let x = case.input("x", image);
    let w = weights(&mut case, "w", stored, &[21, 3, tall, wide]);
    let out = case.task.reduce("out", &[7, 15, 21], Sum, &[3, tall, wide], |i, k| {
        let mut place = [k[0].clone(), &i[0] * 2 + &k[1] - 2, &i[1] * 2 + &k[2] - 3];
        place.rotate_left(channels_last.into());
        x.at_or(place, 0).cast(summed) * w.at([&i[2], &k[0], &k[1], &k[2]]).cast(summed)
    });
    case.finish(&[&out])
}

#[test]
fn an_image_is_packed_a_run_of_taps_at_a_time() {
    for (channels_last, taps) in
        [(false, [7, 7]), (false, [3, 15]), (false, [1, 19]), (true, [5, 3])]
    {
        for precision in [None, Some(Precision::Bf16)] {
            check_levels(&stem(DType::F32, channels_last, taps), precision, |_| "blocks of");
        }
        check_levels(&stem(DType::U8, channels_last, taps), None, integer_instruction);
    }
}

#[test]
fn weights_that_are_inputs_are_read_in_pytorchs_layout() {
    for [rows, columns, depth] in [[1, 37, 512], [2, 37, 100], [30, 70, 2400], [9, 5, 17]] {
        let mut case = Case::new("linear");
        let (x, w) = (case.random("x", &[rows, depth]), case.random("w", &[columns, depth]));
        let out = case.task.reduce("out", &[rows, columns], Sum, &[depth], |i, k| {
            x.at([&i[0], &k[0]]) * w.at([&i[1], &k[0]])
        });
        check_levels(&case.finish(&[&out]), None, |_| if rows == 1 { "rows" } else { "tiles of" });
    }
    let mut case = Case::new("conv");
    let (x, w) = (case.random("x", &[5, 6, 19]), case.random("w", &[21, 19, 3, 3]));
    let out = case.task.reduce("out", &[5, 6, 21], Sum, &[19, 3, 3], |i, k| {
        let pixel = [&i[0] + &k[1] - 1, &i[1] + &k[2] - 1, k[0].clone()];
        x.at_or(pixel, 0.0) * w.at([&i[2], &k[0], &k[1], &k[2]])
    });
    check_levels(&case.finish(&[&out]), None, |_| "tiles of");
}

/// One running sum of so many positive terms would be off by about 4e-6.
#[test]
fn a_deep_sum_rounds_little() {
    let (mut case, [rows, depth, columns]) = (Case::new("product"), [8, 8192, 32]);
    let mut positive =
        |name, shape: &[usize], seed| case.input(name, random(shape, seed).map(f32::abs));
    let [a, b] = [positive("a", &[rows, depth], 1), positive("b", &[depth, columns], 2)];
    let sum = case.task.reduce("sum", &[rows, columns], Sum, &[depth], |i, k| {
        a.at([&i[0], &k[0]]) * b.at([&k[0], &i[1]])
    });
    let (model, inputs) = case.finish(&[&sum]);
    for target in targets().into_iter().filter(|it| matches!(it, Target::Cpu(_))) {
        check_with(&model, &inputs, &tuned(target), 6e-7);
    }
}
