//! Hopper's attention lets a row's maximum lag. Real scores have peaks, which random ones lack.

use kernym::{DType, Model, Tensor};

use crate::masks::{self, HALF_TOLERANCE};
use crate::persistent::{check_persistent, small_hopper};
use crate::support::*;
use crate::tilings::check_candidates_like;

const ROWS: usize = 70;
const KEYS: usize = 400;
const DEPTH: usize = 16;
const PLAIN: &str = "score[h, i, j]";

/// A score is a quarter of its row's `gain` times its key's height, and some noise. The first head's
/// keys climb. The second's have a low peak, a high one, and a fall. Every product is exact in `f32`.
fn peaked(dtype: DType, masked: &str, gain: impl Fn(usize) -> f64) -> (Model, Tensors) {
    let height = |head: usize, key: usize| match (head, key) {
        (0, _) => (key / 4) as f64,
        (_, 150) => 45.0,
        (_, 290) => 700.0,
        (_, 300..) => -60.0,
        _ => 1.0,
    };
    let (model, mut inputs) = masks::attention(dtype, [ROWS, KEYS, DEPTH], masked, [0, 130]);
    let mut set = |name: &str, rows: usize, first: &dyn Fn(usize, usize) -> f64| {
        let values = numbers(&inputs[name]).into_iter().enumerate().map(|(n, noise)| {
            let row = n / DEPTH;
            if n % DEPTH == 0 { first(row / rows, row % rows) } else { (noise * 4.0).round() / 4.0 }
        });
        let tensor = Tensor::from_slice(&[2, rows, DEPTH], &Vec::from_iter(values)).unwrap();
        inputs[name] = convert(&tensor, dtype);
    };
    set("q", ROWS, &|_, row| gain(row));
    set("k", KEYS, &height);
    (model, inputs)
}

/// Each warp has 16 rows. Those of one are alike, and the fourth has every kind.
fn mixed(row: usize) -> f64 {
    let gains = [0.5, 1.0, -3.0, 0.0, 4000.0, -4000.0, 2.0];
    if row / 16 == 3 { gains[row % gains.len()] } else { gains[row / 16] }
}

#[test]
fn weights_never_overflow_or_vanish() {
    for masked in [PLAIN, "if j >= length[h] + 2 * i then score[h, i, j] - 2000.0 else -inf"] {
        let build = || peaked(DType::F16, masked, mixed);
        check_persistent(build, HALF_TOLERANCE);
        check_candidates_like("64 x 64, warpgroups", build, HOPPER, None, HALF_TOLERANCE);
    }
}

#[test]
fn values_of_bf16_may_be_huge_or_tiny() {
    for size in [3e35, 1e-35] {
        let build = || {
            let (model, mut inputs) = peaked(DType::Bf16, PLAIN, mixed);
            let values = Vec::from_iter(numbers(&inputs["v"]).iter().map(|it| it * size));
            let values = Tensor::from_slice(&[2, KEYS, DEPTH], &values).unwrap();
            inputs["v"] = convert(&values, DType::Bf16);
            (model, inputs)
        };
        let tolerance = 0.5f64.powi(8) + F32_TOLERANCE;
        check_candidates_like("64 x 64, warpgroups", build, HOPPER, None, tolerance);
    }
}

/// This holds only if a row is divided by the sum of the very weights that multiplied its values.
#[test]
fn equal_values_come_back_unchanged() {
    for dtype in [DType::F16, DType::Bf16] {
        let build = || {
            let (model, mut inputs) = peaked(dtype, PLAIN, mixed);
            let values = Vec::from_iter((0..2 * KEYS * DEPTH).map(|n| (n % DEPTH) as f64 - 4.5));
            inputs["v"] = convert(&Tensor::from_slice(&[2, KEYS, DEPTH], &values).unwrap(), dtype);
            (model, inputs)
        };
        check_persistent(build, F32_TOLERANCE);
        check_candidates_like("64 x 64, warpgroups", build, HOPPER, None, F32_TOLERANCE);
    }
}

#[test]
fn a_row_gets_the_same_bits_whatever_its_neighbours_hold() {
    let options = tuned(small_hopper());
    let decision =
        peaked(DType::F16, PLAIN, mixed).0.plan(&options).unwrap().decisions()[0].clone();
    let is_tried = |it: &&String| it.contains("x 64, warpgroups");
    assert_eq!(decision.candidates.iter().filter(is_tried).count(), 3);
    for candidate in decision.candidates.iter().filter(is_tried) {
        let even_rows = |other: f64| {
            let (mut model, inputs) =
                peaked(DType::F16, PLAIN, |row| if row % 2 == 0 { 0.5 } else { other });
            model.choose([(decision.problem.clone(), candidate.clone())].into());
            let results = run(&model, &inputs, &options).into_iter();
            let all = Vec::from_iter(results.flat_map(|it| numbers(&it.unwrap()["out"])));
            Vec::from_iter(all.chunks(DEPTH).step_by(2).flatten().copied())
        };
        assert!(even_rows(0.0) == even_rows(4000.0), "{candidate}");
    }
}

#[test]
fn the_lowest_number_stays_finite_in_a_row_that_sees_no_key() {
    let masked = format!("if j < length[h] then score[h, i, j] else {:e}", f64::from(f32::MIN));
    let build = || masks::attention(DType::F16, [ROWS, 150, DEPTH], &masked, [0, 70]);
    let expected = build().0.evaluate(&build().1).unwrap();
    assert!(numbers(&expected["out"]).iter().all(|it| it.is_finite()));
    let tried = check_candidates_like("64 x 64, warpg", build, HOPPER, None, HALF_TOLERANCE);
    assert!(tried.contains("skipping hidden keys"), "{tried}");
}
