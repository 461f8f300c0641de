//! ONNX's backend node tests, through generated kernels. `tools/node_tests.py` writes them.
//!
//! A case passes, is refused by name, or misses ONNX's tolerance for a listed reason while it keeps
//! kernym's own accuracy. Anything else is a failure.

mod case;
mod table;

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs, panic};

use kernym::{Model, Target, Tensor};
use kernym_runtime::numpy::read_npz;
use rayon::prelude::*;
use serde::Deserialize;

use crate::support::*;
use case::{Case, Outcome};

#[derive(Deserialize)]
struct Listing {
    /// The version of the `onnx` package.
    onnx: String,
    cases: BTreeMap<String, Case>,
}

#[test]
fn onnx_node_tests_pass_or_are_refused() {
    let Some(folder) = provided("KERNYM_TEST_NODES") else { return };
    let listing = fs::read(folder.join("cases.json")).unwrap();
    let Listing { onnx, cases } = serde_json::from_slice(&listing).unwrap();

    let (mut outcomes, mut passed, mut failures) = (Vec::new(), String::new(), Vec::new());
    let attempt = |(name, case): (&String, &Case)| {
        let run = || case.run(&folder.join(name)).map_err(|failure| failure.to_string());
        panic::catch_unwind(run).unwrap_or(Err("panic".into()))
    };
    let results: Vec<_> = cases.par_iter().map(attempt).collect();
    for ((name, case), result) in cases.iter().zip(results) {
        match result {
            Ok(outcome) => {
                if matches!(outcome, Outcome::Passed(_)) {
                    passed += &format!("{name}\n");
                }
                outcomes.push((name.as_str(), case.operator.as_str(), outcome));
            }
            Err(failure) => failures.push(format!("{name}: {failure}")),
        }
    }
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
    snapshot("onnx_node_tests", &passed);

    let page = Path::new("docs/operators.md");
    let current = table::page(&onnx, &outcomes);
    if env::var_os("INSTA_UPDATE").is_some_and(|mode| mode == "always") {
        fs::write(page, &current).unwrap();
    }
    let is_current = fs::read_to_string(page).unwrap() == current;
    assert!(is_current, "docs/operators.md is out of date; run this test with INSTA_UPDATE=always");
}

#[test]
fn an_input_that_was_compiled_in_may_be_left_out_but_not_changed() {
    let Some(folder) = provided("KERNYM_TEST_NODES") else { return };
    let folder = folder.join("test_cumsum_2d_axis_0");
    let mut inputs = read_npz(folder.join("inputs.npz")).unwrap();
    let dimensions = dimensions_of(&inputs);
    let model = Model::open(folder.join("model.onnx"), &dimensions).unwrap();
    let expected = read_npz(folder.join("expected.npz")).unwrap();
    let results = |inputs: &Tensors| {
        [Target::default(), CUDA].map(|target| run(&model, inputs, &tuned(target))).concat()
    };

    inputs["axis"] = Tensor::from_slice(&[], &[1_i32]).unwrap();
    for result in results(&inputs) {
        assert!(result.unwrap_err().contains("differs from the values that were compiled in"));
    }
    inputs.shift_remove("axis");
    for result in results(&inputs) {
        assert_eq!(result.unwrap(), expected);
    }
}
