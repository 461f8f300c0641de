//! Any tiling that the GPU's product template offers may win under `--tune`, so each must be right.

use kernym::dsl::Reduction::Sum;
use kernym::{
    Artifact, DType, Dimensions, Model, Options, Precision, Schedule, Stage, Target, Tensor,
};
use kernym_compiler::Choices;
use rayon::prelude::*;

use crate::support::*;

/// The interpreter is slow, so it gets at most this many candidates, evenly spaced.
const INTERPRETED: usize = 10;

/// Checks the candidates of the model's first choice, and gives the text of those that it tried.
pub fn check_candidates(
    build: impl Fn() -> (Model, Tensors) + Sync,
    target: Target,
    precision: Option<Precision>,
    tolerance: f64,
) -> String {
    check_candidates_like("", build, target, precision, tolerance)
}

/// The same for those whose text has `part`.
pub fn check_candidates_like(
    part: &str,
    build: impl Fn() -> (Model, Tensors) + Sync,
    target: Target,
    precision: Option<Precision>,
    tolerance: f64,
) -> String {
    let mut options = options(target, precision, Schedule::Tuned);
    options.winograd = true;
    let decisions = build().0.plan(&options).unwrap().decisions().to_vec();
    let all = &decisions[0].candidates;
    let ranks: Vec<_> = (0..all.len()).filter(|&rank| all[rank].contains(part)).collect();
    assert!(!ranks.is_empty(), "none of {all:?} has `{part}`");
    let choices = ranks.iter().map(|&rank| {
        let pick = |all: &[String]| all[rank % all.len()].clone();
        let choices = decisions.iter().map(|it| (it.problem.clone(), pick(&it.candidates)));
        (choices.collect(), all[rank].clone())
    });
    check_choices(build, &options, choices.collect(), ranks.len().div_ceil(INTERPRETED), tolerance)
}

/// Runs every one of `choices` if this machine can, and interprets every `step`th. Each comes with a
/// text that its schedule must have. Gives the schedules that were checked.
pub fn check_choices(
    build: impl Fn() -> (Model, Tensors) + Sync,
    options: &Options,
    choices: Vec<(Choices, String)>,
    step: usize,
    tolerance: f64,
) -> String {
    let (model, inputs) = build();
    let expected = model.evaluate(&inputs).unwrap();
    let numbered = choices.into_par_iter().enumerate();
    let tried = numbered.filter(|(number, _)| number % step == 0 || runs_here(options.target));
    let check = |(number, (choices, text)): (usize, (Choices, String))| {
        let mut model = build().0;
        model.choose(choices);
        let plan = model.plan(options).unwrap();
        let schedule = plan.text(Stage::Schedule).unwrap();
        assert!(schedule.contains(&text), "{schedule}");
        let results = if number % step == 0 {
            run(&model, &inputs, options)
        } else {
            let folder = tempfile::tempdir().unwrap();
            plan.write(folder.path()).unwrap();
            vec![run_artifact(&Artifact::open(folder.path()).unwrap(), &inputs)]
        };
        for result in results {
            let got = result.unwrap_or_else(|error| panic!("{error}; {schedule}"));
            assert_close(&got, &expected, tolerance, &schedule);
        }
        schedule
    };
    tried.map(check).collect()
}

/// A product of stored halves with a bias and a residual. `b` is `[depth, columns]` if `transposed`.
pub fn product(
    [rows, depth, columns]: [usize; 3],
    dtype: DType,
    transposed: bool,
) -> (Model, Tensors) {
    let mut case = Case::new("product");
    let mut halves =
        |name, shape: &[usize], seed| case.input(name, convert(&random(shape, seed), dtype));
    let a = halves("a", &[rows, depth], 1);
    let b = halves("b", &if transposed { [depth, columns] } else { [columns, depth] }, 2);
    let residual = halves("residual", &[rows, columns], 3);
    let bias = case.random("bias", &[columns]);
    let sum = case.task.reduce("sum", &[rows, columns], Sum, &[depth], |i, k| {
        a.at([&i[0], &k[0]]) * b.at(if transposed { [&k[0], &i[1]] } else { [&i[1], &k[0]] })
    });
    let out =
        case.task.map("out", &[rows, columns], |i| sum.at(i) + bias.at([&i[1]]) + residual.at(i));
    case.finish(&[&out])
}

#[test]
fn a_deep_product_wraps_the_ring_or_is_split_over_a_cluster() {
    let tried = check_candidates(
        || product([70, 1528, 40], DType::F16, false),
        HOPPER,
        None,
        F32_TOLERANCE,
    );
    assert!(tried.contains("warpgroups") && tried.contains("split"), "{tried}");
}

#[test]
fn a_wide_product_fills_large_tiles() {
    for target in [CUDA, HOPPER] {
        check_candidates(
            || product([261, 72, 264], DType::Bf16, false),
            target,
            None,
            F32_TOLERANCE,
        );
    }
}

#[test]
fn a_right_factor_that_runs_along_its_columns() {
    let tried =
        check_candidates(|| product([33, 120, 136], DType::F16, true), HOPPER, None, F32_TOLERANCE);
    assert!(tried.contains("warpgroups"), "{tried}");
}

#[test]
fn floats_and_a_ragged_last_column() {
    check_candidates(|| product([21, 125, 43], DType::F32, false), HOPPER, None, F32_TOLERANCE);
}

/// Weights are fetched before the inputs are awaited, and activations are stored as halves.
#[test]
fn a_model_with_weights() {
    let build = || {
        let mut dimensions = Dimensions::default();
        dimensions.named = [("batch".into(), 1), ("tokens".into(), 19)].into();
        let model = Model::open("examples/tiny_encoder.onnx", &dimensions).unwrap();
        let inputs = [("ids", (0..19).collect()), ("mask", vec![1i64; 19])]
            .map(|(name, values)| (name.into(), Tensor::from_slice(&[1, 19], &values).unwrap()));
        (model, inputs.into())
    };
    // Half precision keeps 11 bits, and each of the two layers rounds several times.
    check_candidates(build, HOPPER, Some(Precision::F16), 4e-3);
}

#[test]
fn three_warpgroups_and_odd_widths() {
    for part in ["tiles of 192 x", "x 144 x"] {
        let build = || product([200, 136, 296], DType::F16, false);
        check_candidates_like(part, build, HOPPER, None, F32_TOLERANCE);
    }
}
