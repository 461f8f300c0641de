//! Attention skips the keys that a mask hides, however the mask is written.

use kernym::{DType, Dimensions, Model, Stage, Target, Tensor};

use crate::support::*;
use crate::tilings::{check_candidates, check_candidates_like};

/// Halves round the weights by one part in 2^11.
pub const HALF_TOLERANCE: f64 = 0.5e-3 + F32_TOLERANCE;

/// Two heads. `masked` is the masked score, in terms of `score[h, i, j]` and each head's `length`.
pub fn attention(
    dtype: DType,
    [queries, keys, depth]: [usize; 3],
    masked: &str,
    lengths: [i64; 2],
) -> (Model, Tensors) {
    let text = format!(
        "task attention(q: {dtype}[2, {queries}, {depth}], k: {dtype}[2, {keys}, {depth}], v: {dtype}[2, {keys}, {depth}], length: i64[2]) -> out {{
            score[h, i, j] = sum[d](f32(q[h, i, d]) * f32(k[h, j, d])) * 0.25
            masked[h, i, j] = {masked}
            weight[h, i, j] = exp(masked[h, i, j] - max[l](masked[h, i, l]))
            total[h, i] = sum[j](weight[h, i, j])
            out[h, i, d] = sum[j](weight[h, i, j] * f32(v[h, j, d])) / total[h, i]
        }}"
    );
    let factor = |rows, seed| convert(&random(&[2, rows, depth], seed), dtype);
    let inputs = [
        ("q", factor(queries, 1)),
        ("k", factor(keys, 2)),
        ("v", factor(keys, 3)),
        ("length", Tensor::from_slice(&[2], &lengths).unwrap()),
    ];
    let model = Model::from_text("attention.kn", &text, &Dimensions::default()).unwrap();
    (model, inputs.map(|(name, tensor)| (name.into(), tensor)).into())
}

fn skips(model: &Model, target: Target) -> bool {
    model
        .plan(&tuned(target))
        .unwrap()
        .text(Stage::Schedule)
        .unwrap()
        .contains("skipping hidden keys")
}

pub const CAUSAL: &str = "if j <= i then score[h, i, j] else -inf";
const WINDOW: &str = "score[h, i, j] + (if j > i + 100 or i + 100 - j >= 70 then -inf else 0.0)";
const LENGTHS: &str = "if j < length[h] then tanh(score[h, i, j]) else -inf";

#[test]
fn masks_of_every_kind_are_right_on_every_target() {
    for (sizes, masked, lengths) in [
        ([70, 70, 8], CAUSAL, [0, 0]),
        ([41, 203, 8], WINDOW, [0, 0]),
        ([3, 203, 8], LENGTHS, [131, 1]),
        // A head that sees nothing gives NaN, and a length past the end hides nothing.
        ([3, 99, 8], LENGTHS, [-5, 1 << 40]),
        // With a finite mask, a row that sees nothing weighs all its keys alike.
        ([3, 203, 8], "if j < length[h] then score[h, i, j] else -1e30", [0, 7]),
        ([70, 70, 8], "score[h, i, j] + (if j <= i then 0.0 else -65504.0)", [0, 0]),
        ([70, 9, 8], "if not (j < i - 30) then score[h, i, j] else -inf", [0, 0]),
        ([9, 150, 8], "if j - i <= length[h] and j >= 66 then score[h, i, j] else -inf", [62, 90]),
    ] {
        let (model, inputs) = attention(DType::F32, sizes, masked, lengths);
        for target in targets() {
            assert!(skips(&model, target), "{masked}");
            check_with(&model, &inputs, &tuned(target), F32_TOLERANCE);
        }
    }
}

#[test]
fn threads_share_the_keys_of_few_queries() {
    for (sizes, masked, lengths) in [
        ([3, 1100, 20], "score[h, i, j] * 40.0", [0, 0]),
        // Most parts of the first head are empty, and the second sees nothing.
        ([8, 900, 8], LENGTHS, [17, 0]),
        ([1, 777, 8], "if j < length[h] then score[h, i, j] else -1e30", [0, 700]),
        ([2, 1300, 8], "if j >= length[h] + i then score[h, i, j] else -inf", [1000, 3]),
    ] {
        let (model, inputs) = attention(DType::F32, sizes, masked, lengths);
        for target in targets().into_iter().filter(|it| matches!(it, Target::Cpu(_))) {
            let schedule = model.plan(&tuned(target)).unwrap().text(Stage::Schedule).unwrap();
            assert!(schedule.contains("split among threads"), "{schedule}");
            check_with(&model, &inputs, &tuned(target), F32_TOLERANCE);
        }
    }
}

#[test]
fn what_is_not_a_range_of_hidden_keys_is_not_skipped() {
    for masked in [
        // Scores could make up for this.
        "if j <= i then score[h, i, j] else -1e5",
        // The visible keys of a head whose length is 7 are as low as the hidden ones.
        "if j <= i then score[h, i, j] - 1e30 * f32(length[h]) / 7.0 else -1e30",
        "if j <= i or j < 2 then score[h, i, j] else -inf",
        "if 2 * j <= i then score[h, i, j] else -inf",
        "(if j <= i then score[h, i, j] else -inf) * -0.0",
    ] {
        let (model, inputs) = attention(DType::F32, [40, 40, 8], masked, [0, 7]);
        assert!(!skips(&model, Target::default()), "{masked}");
        check_with(&model, &inputs, &tuned(Target::default()), F32_TOLERANCE);
    }
}

/// A NaN in a value would reach every row if its tile were read.
#[test]
fn hidden_tiles_are_never_read() {
    for (dtype, tolerance) in [(DType::F32, F32_TOLERANCE), (DType::F16, HALF_TOLERANCE)] {
        let (model, mut inputs) = attention(dtype, [5, 2100, 8], LENGTHS, [20, 20]);
        let expected = model.evaluate(&inputs).unwrap();
        let mut values = numbers(&inputs["v"]);
        values[2099 * 8] = f64::NAN;
        inputs["v"] = convert(&Tensor::from_slice(&[2, 2100, 8], &values).unwrap(), dtype);
        for result in targets().into_iter().flat_map(|target| run(&model, &inputs, &tuned(target)))
        {
            assert_close(&result.unwrap(), &expected, tolerance, "hidden");
        }
    }
}

#[test]
fn every_tiling_on_the_gpu_skips_rightly() {
    for (sizes, masked, lengths) in [
        ([200, 200, 24], CAUSAL, [0, 0]),
        ([70, 301, 8], WINDOW, [0, 0]),
        ([2, 1500, 8], LENGTHS, [700, 0]),
    ] {
        let build = || attention(DType::F16, sizes, masked, lengths);
        let tried = check_candidates(build, HOPPER, None, HALF_TOLERANCE);
        assert!(tried.contains("warps ["), "{tried}");
        check_candidates_like("64 x 64, warpgroups", build, HOPPER, None, HALF_TOLERANCE);
    }
}

#[test]
fn keys_and_heads_may_end_within_a_panel() {
    for depth in [40, 72] {
        let build = || attention(DType::F16, [150, 300, depth], CAUSAL, [0, 0]);
        check_candidates_like("x 112,", build, HOPPER, None, HALF_TOLERANCE);
    }
}

#[test]
fn wide_heads_are_one_kernel() {
    for depth in [128, 200, 256] {
        let (model, inputs) = attention(DType::F16, [40, 140, depth], "score[h, i, j]", [0, 0]);
        assert_template(&model, "attention");
        for target in [Target::default(), CUDA, HOPPER] {
            check_with(&model, &inputs, &tuned(target), HALF_TOLERANCE);
        }
    }
    let tried = check_candidates(
        || attention(DType::F16, [20, 130, 136], WINDOW, [0, 0]),
        HOPPER,
        None,
        HALF_TOLERANCE,
    );
    assert!(tried.contains("warpgroups"), "{tried}");
}
