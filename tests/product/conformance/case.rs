//! Runs one node test on each target.

use std::path::Path;

use kernym::{Artifact, DType, Isa, Model, Plan, Session, SessionOptions, Target, Tensor};
use kernym_compiler::Error;
use kernym_runtime::numpy::read_npz;
use serde::Deserialize;

use crate::support::*;

type Verdict<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A case whose expected outputs we hold to be wrong. It is compared with the reference interpreter
/// here, and the same attributes with ONNX Runtime in `tests/python`.
const DISPUTED: &str =
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True";

/// The only cases that may miss their tolerance, by how their names start, and why.
/// `tests/python/test_node_tests.py` checks each reason.
const EXCUSED: [(&str, &str); 5] = [
    (DISPUTED, "does not count what `ceil_mode` adds as padding, and nor does ONNX Runtime"),
    (
        "test_logsoftmax_small_log_probability",
        "the spelled-out graph rounds its sum to 1, as it does in ONNX Runtime",
    ),
    ("test_dft_inverse", ROUNDED_EXPECTATION),
    ("test_attention_4d_fp16", ROUNDED_EXPECTATION),
    ("test_attention_4d_causal_fp16", ROUNDED_EXPECTATION),
];
const ROUNDED_EXPECTATION: &str = "the expected values are further from the exact ones than ours";

#[derive(Deserialize)]
pub struct Case {
    pub operator: String,
    rtol: f64,
    atol: f64,
}

pub enum Outcome {
    /// With the node part of each kernel's symbol.
    Passed(Vec<String>),
    /// It is not counted as passed, for this reason.
    Differs(&'static str),
    Refused(String),
}

impl Case {
    pub fn run(&self, folder: &Path) -> Verdict<Outcome> {
        let mut inputs = read_npz(folder.join("inputs.npz"))?;
        let dimensions = dimensions_of(&inputs);
        let model = match Model::open(folder.join("model.onnx"), &dimensions) {
            Err(Error::Invalid(reason)) => return Ok(Outcome::Refused(reason)),
            imported => imported?,
        };
        // One instruction set, so that a case at the edge of its tolerance ends the same anywhere.
        let isa = if Isa::Avx2.runs_here() { Isa::Avx2 } else { Isa::Portable };
        let cpu = model.plan(&tuned(Target::Cpu(isa)))?;
        let cuda = model.plan(&tuned(CUDA))?;
        let results = [natively(&cpu, &mut inputs)?, cuda.interpret(&inputs)?];
        let on_gpu = gpu_target().map(|gpu| natively(&model.plan(&tuned(gpu))?, &mut inputs));
        let on_gpu = on_gpu.transpose()?;

        if self.operator == "Bernoulli" {
            return check_draws(&model.evaluate(&inputs)?, results.iter().chain(&on_gpu));
        }
        let is_disputed = folder.ends_with(DISPUTED);
        let stated = read_npz(folder.join("expected.npz"))?;
        let expected = if is_disputed { &model.evaluate(&inputs)? } else { &stated };
        let targets = ["the CPU", "the CUDA interpreter", "the GPU"];
        for (target, outputs) in targets.into_iter().zip(results.iter().chain(&on_gpu)) {
            let allowed =
                |dtype, value, largest| self.tolerance(dtype, value).max(accuracy(dtype) * largest);
            compare(outputs, expected, allowed).map_err(|why| format!("on {target}, {why}"))?;
        }
        let allowed = |dtype, value, _| self.tolerance(dtype, value);
        let Some(miss) = results.iter().find_map(|got| compare(got, &stated, allowed).err()) else {
            let words = cpu.kernels().iter().map(|name| name.symbol.node().into());
            return Ok(Outcome::Passed(words.collect()));
        };
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let excuse = EXCUSED.iter().find(|(start, _)| name.starts_with(start));
        excuse.map(|(_, why)| Outcome::Differs(why)).ok_or(miss)
    }

    /// What ONNX's own runner allows around `value`.
    fn tolerance(&self, dtype: DType, value: f64) -> f64 {
        let rtol = if dtype == DType::Bf16 { self.rtol.max(accuracy(dtype)) } else { self.rtol };
        self.atol + rtol * value.abs()
    }
}

/// The expected outputs are one draw of NumPy's. Every target must make the reference's draw instead.
fn check_draws<'a>(
    reference: &Tensors,
    mut results: impl Iterator<Item = &'a Tensors>,
) -> Verdict<Outcome> {
    results.try_for_each(|outputs| compare(outputs, reference, |_, _, _| 0.0))?;
    Ok(Outcome::Differs("the expected outputs are NumPy's random numbers"))
}

/// The share of the largest output past which an error is a wrong answer. For halves it is two
/// units in the last place, since the expected values were themselves rounded at every step.
fn accuracy(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2.0 / 1024.0,
        DType::Bf16 => 2.0 / 128.0,
        DType::F64 => 1e-12,
        _ if dtype.is_narrow() => 0.0,
        _ => F32_TOLERANCE,
    }
}

/// `allowed` gives the error that a float may have, from its type, itself and the largest one.
fn compare(
    outputs: &Tensors,
    expected: &Tensors,
    allowed: impl Fn(DType, f64, f64) -> f64,
) -> Verdict {
    for (name, got) in outputs {
        let (dtype, expected) = (got.dtype(), as_stored(&expected[name], got.dtype()));
        if (dtype, got.shape()) != (expected.dtype(), expected.shape()) {
            return Err(format!("`{name}` is {dtype} {:?}", got.shape()).into());
        }
        if !dtype.is_float() && *got != expected {
            return Err(format!("`{name}` is {:?}", numbers(got)).into());
        }
        let expected = numbers(&expected);
        let largest =
            expected.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
        for (position, (a, &b)) in numbers(got).into_iter().zip(&expected).enumerate() {
            let close = b.is_finite() && (a - b).abs() <= allowed(dtype, b, largest);
            if !(close || a == b || (a.is_nan() && b.is_nan())) {
                return Err(format!("`{name}`[{position}] is {a}, not {b}").into());
            }
        }
    }
    Ok(())
}

/// Also gives each of `inputs` the type that the model takes.
fn natively(plan: &Plan, inputs: &mut Tensors) -> Verdict<Tensors> {
    let folder = tempfile::tempdir()?;
    plan.write(folder.path())?;
    let mut options = SessionOptions::default();
    options.threads = 1.try_into().ok();
    let mut session = Session::new(&Artifact::open(folder.path())?, &options)?;
    for port in session.manifest().inputs.clone() {
        let input = &mut inputs[&port.name];
        *input = as_stored(input, port.dtype);
        session.set_input(&port.name, input)?;
    }
    session.run()?;
    Ok(session.outputs()?)
}

/// A NumPy file holds `bf16` and the narrow types in wider ones.
fn as_stored(tensor: &Tensor, dtype: DType) -> Tensor {
    match dtype {
        DType::Bf16 => convert(tensor, dtype),
        _ if dtype != tensor.dtype() && dtype.is_narrow() => tensor.narrowed(dtype).unwrap(),
        _ => tensor.clone(),
    }
}
