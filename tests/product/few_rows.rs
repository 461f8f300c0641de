//! The GPU's products with swapped operands: those of few rows, and those of quantised weights.

use kernym::dsl::Reduction::Sum;
use kernym::dsl::{Expr, Index};
use kernym::{DType, Dimensions, Model, Precision, Schedule, Stage};

use crate::support::*;
use crate::tilings::check_candidates_like;

/// A product of halves with a bias and a residual, for each of two batches. Constant weights are
/// multiples of 1/128, which every half holds.
fn halves([rows, depth, columns]: [usize; 3], dtype: DType, has_weights: bool) -> (Model, Tensors) {
    let mut case = Case::new("product");
    let a = case.input("a", convert(&random(&[2, rows, depth], 1), dtype));
    let b = match has_weights {
        true => weights(&mut case, "b", DType::F32, &[2, columns, depth]),
        false => case.input("b", convert(&random(&[2, columns, depth], 2), dtype)),
    };
    let shape = [2, rows, columns];
    let (bias, residual) = (case.random("bias", &[columns]), case.random("residual", &shape));
    let sum = case.task.reduce("sum", &shape, Sum, &[depth], |i, k| {
        a.at([&i[0], &i[1], &k[0]]) * b.at([&i[0], &i[2], &k[0]])
    });
    let out = case.task.map("out", &shape, |i| sum.at(i) + bias.at([&i[2]]) + residual.at(i));
    case.finish(&[&out])
}

#[test]
fn a_wide_product_of_any_rows_has_a_body_for_few() {
    let text = "task up(x: f16[rows, 4096], w: f16[14336, 4096]) -> out {
        out[i, j] = f16(sum[k](f32(x[i, k]) * f32(w[j, k])))
    }";
    let mut dimensions = Dimensions::default();
    dimensions.ranges = [("rows".into(), 1..=1024)].into();
    let model = Model::from_text("test.kn", text, &dimensions).unwrap();
    let schedule = model.plan(&tuned(HOPPER)).unwrap().text(Stage::Schedule).unwrap();
    assert!(schedule.contains("swapped") && schedule.contains("persistent"), "{schedule}");
}

#[test]
fn halves_of_odd_sizes_in_every_tiling() {
    let mut tried = String::new();
    for (sizes, dtype, has_weights, target) in [
        ([1, 4104, 37], DType::F16, true, HOPPER),
        ([3, 203, 1100], DType::Bf16, true, CUDA),
        ([2, 520, 70], DType::Bf16, false, HOPPER),
        ([13, 1000, 50], DType::F16, false, HOPPER),
    ] {
        let precision = Some(if dtype == DType::F16 { Precision::F16 } else { Precision::Bf16 });
        let build = || halves(sizes, dtype, has_weights);
        tried += &check_candidates_like("swapped", build, target, precision, F32_TOLERANCE);
    }
    for part in ["tiles of 1 x", "tiles of 16 x", "split"] {
        assert!(tried.contains(part), "{tried}");
    }
}

#[test]
fn large_weights_stream_past_two_fragments_of_rows() {
    let options = options(HOPPER, Some(Precision::F16), Schedule::Tuned);
    let (model, inputs) = halves([19, 3080, 1030], DType::F16, false);
    let schedule = model.plan(&options).unwrap().text(Stage::Schedule).unwrap();
    assert!(schedule.contains("tiles of 32 x") && schedule.contains("swapped"), "{schedule}");
    check_with(&model, &inputs, &options, F32_TOLERANCE);
}

#[test]
fn a_single_row_is_streamed_by_default() {
    let options = options(HOPPER, Some(Precision::F16), Schedule::Tuned);
    let (model, _) = halves([1, 2048, 4096], DType::F16, false);
    let schedule = model.plan(&options).unwrap().text(Stage::Schedule).unwrap();
    assert!(schedule.contains("swapped"), "{schedule}");
}

#[derive(Clone, Copy)]
struct Levels {
    bits: usize,
    group: usize,
    has_zeros: bool,
}

/// Scales have three bits, so a weight is exact in `f16`, and also in `bf16` if its level has four.
fn quantised([rows, depth, columns]: [usize; 3], dtype: DType, form: Levels) -> (Model, Tensors) {
    let (mut case, groups) = (Case::new("quantised"), [columns, depth / form.group]);
    let a = case.input("a", convert(&random(&[rows, depth], 1), dtype));
    let levels = weights(&mut case, "levels", DType::U8, &[columns, depth]);
    let zeros = weights(&mut case, "zeros", DType::U8, &groups);
    let scales = case
        .task
        .map("scales", &groups, |i| Expr::from((&i[0] * 3 + &i[1]) % 7 + 1).cast(DType::F32) / 8.0);
    let field = |byte: Expr| byte.cast(DType::I32) & ((1 << form.bits) - 1);
    let out = case.task.reduce("out", &[rows, columns], Sum, &[depth], |i, k| {
        let group: [Index; 2] = [i[1].clone(), &k[0] / form.group];
        let zero = match form.has_zeros {
            true => field(zeros.at(&group)),
            false => Expr::constant(f64::from(1 << (form.bits - 1)), DType::I32),
        };
        let centred = field(levels.at([&i[1], &k[0]])) - zero;
        a.at([&i[0], &k[0]]) * (centred.cast(DType::F32) * scales.at(&group))
    });
    case.finish(&[&out])
}

fn check_levels(sizes: [usize; 3], dtype: DType, form: Levels, like: &str) -> String {
    let precision = match dtype {
        DType::F16 => Some(Precision::F16),
        DType::Bf16 => Some(Precision::Bf16),
        _ => None,
    };
    let build = || quantised(sizes, dtype, form);
    let tried = check_candidates_like(like, build, HOPPER, precision, F32_TOLERANCE);
    assert!(tried.contains(&format!("weights of {} bits", form.bits)), "{tried}");
    tried
}

#[test]
fn quantised_weights_meet_few_rows_of_every_type() {
    let form = |bits, group, has_zeros| Levels { bits, group, has_zeros };
    check_levels([1, 2080, 37], DType::F16, form(4, 32, false), "tiles of 1 x");
    check_levels([3, 336, 50], DType::Bf16, form(8, 16, true), "tiles of 4 x");
    check_levels([2, 768, 21], DType::F32, form(4, 768, true), "tiles of 2 x");
    check_levels([27, 320, 33], DType::F16, form(2, 64, true), "tiles of 32 x");
}

#[test]
fn quantised_weights_meet_many_rows() {
    let form = Levels { bits: 4, group: 32, has_zeros: true };
    check_levels([70, 416, 75], DType::F16, form, "warpgroups");
    check_levels([40, 256, 20], DType::Bf16, Levels { group: 128, ..form }, "warpgroups");
    check_levels([70, 160, 40], DType::F32, Levels { bits: 8, ..form }, "warps");
}

#[test]
fn an_infinity_passes_through_the_two_terms_of_a_float() {
    let (model, mut inputs) =
        quantised([2, 64, 16], DType::F32, Levels { bits: 4, group: 32, has_zeros: false });
    let mut a = inputs["a"].to_vec::<f32>().unwrap();
    a[5] = f32::INFINITY;
    inputs["a"] = kernym::Tensor::from_slice(&[2, 64], &a).unwrap();
    assert!(numbers(&model.evaluate(&inputs).unwrap()[0]).iter().any(|it| it.is_infinite()));
    check_with(&model, &inputs, &tuned(CUDA), F32_TOLERANCE);
}

#[test]
fn short_groups_are_expanded_with_a_remark() {
    let (model, inputs) =
        quantised([2, 64, 16], DType::F32, Levels { bits: 4, group: 8, has_zeros: false });
    let plan = model.plan(&tuned(CUDA)).unwrap();
    let remarks = &plan.kernels()[0].remarks;
    assert!(remarks.iter().any(|it| it.contains("groups of 8 are not a multiple")), "{remarks:?}");
    check_with(&model, &inputs, &tuned(CUDA), F32_TOLERANCE);
}
