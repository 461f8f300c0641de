//! Programs in the text form.

mod control;
mod examples;
mod graphs;
mod lines;
mod mistakes;
mod narrow;
mod tasks;

use kernym::{Dimensions, Model, Options, Stage, Tensor};

use crate::support::*;

const EXAMPLES: [&str; 5] = ["softmax", "rms_norm", "matmul", "mlp", "attention"];

fn example(name: &str) -> String {
    std::fs::read_to_string(format!("examples/{name}.kn")).unwrap()
}

fn tensors(all: impl IntoIterator<Item = (&'static str, Tensor)>) -> Tensors {
    all.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect()
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

fn integers(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

fn printed(model: &Model) -> String {
    model.plan(&Options::default()).unwrap().text(Stage::Program).unwrap()
}

fn read(text: &str, inputs: &Tensors) -> Result<Model, String> {
    let dimensions = dimensions_of(inputs);
    Model::from_text("test.kn", text, &dimensions).map_err(|error| error.to_string())
}

/// The program for the shapes of `inputs`. Its printed text must be the same program.
fn program(text: &str, inputs: &Tensors) -> Model {
    let read = |text: &str| read(text, inputs).unwrap_or_else(|error| panic!("{error}"));
    let tasks =
        |model: &Model| model.plan(&Options::default()).unwrap().text(Stage::Tasks).unwrap();
    let model = read(text);
    let again = read(&printed(&model));
    assert_eq!((printed(&again), tasks(&again)), (printed(&model), tasks(&model)));
    model
}

/// Checks the reference against `expected`, and every schedule against the reference.
fn assert_outputs(text: &str, inputs: &Tensors, expected: &[(&str, &[f64])]) {
    let model = program(text, inputs);
    let outputs = model.evaluate(inputs).unwrap();
    for (name, expected) in expected {
        let got = numbers(&outputs[*name]);
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-5;
        let agree = got.len() == expected.len() && got.iter().zip(*expected).all(is_close);
        assert!(agree, "`{name}` is {got:?}, not {expected:?}");
    }
    check(&model, inputs);
}
