//! Runs a model everywhere that it can run here, and compares it with the reference interpreter.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;
use std::{env, fs};

use indexmap::IndexMap;
use kernym::dsl::{Expr, Index, TaskBuilder, TensorRef};
use kernym::{
    Arch, Artifact, DType, Dimensions, Isa, Model, Options, Precision, Schedule, Session,
    SessionOptions, Stage, Target, Tensor,
};
use kernym_runtime::Gpu;

pub type Tensors = IndexMap<String, Tensor>;

/// The design's accuracy for f32, as a share of the largest output.
pub const F32_TOLERANCE: f64 = 1e-4;
pub const CUDA: Target = Target::Cuda(Arch::OLDEST);
pub const HOPPER: Target = Target::Cuda(Arch::HOPPER);

/// Says so even when the test's output is captured.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_string();
    std::io::stderr().write_all(format!("SKIPPED {test}: {why}\n").as_bytes()).unwrap();
}

pub fn has_gpu() -> bool {
    gpu_target().is_some()
}

/// What is best compiled for on this machine's GPU.
pub fn gpu_target() -> Option<Target> {
    static PRESENT: OnceLock<Option<Target>> = OnceLock::new();
    *PRESENT.get_or_init(|| Some(Target::Cuda(Gpu::detect().ok()?.arch.parse().unwrap())))
}

pub fn runs_here(target: Target) -> bool {
    matches!(target, Target::Cpu(_))
        || (has_gpu() && target == CUDA)
        || gpu_target().is_some_and(|present| present.machine() == target.machine())
}

/// What `scripts/test` provides, through the variable `name`.
pub fn provided(name: &str) -> Option<PathBuf> {
    let path = env::var_os(name).map(PathBuf::from);
    if path.is_none() {
        skip(&format!("{name} is not set; scripts/test sets it"));
    }
    path
}

/// Compares `text` with `snapshots/<name>.snap`.
pub fn snapshot(name: &str, text: &str) {
    insta::with_settings!({ snapshot_path => "../../snapshots", prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text);
    });
}

pub fn options(target: Target, precision: Option<Precision>, schedule: Schedule) -> Options {
    let mut options = Options::default();
    (options.target, options.precision, options.schedule) = (target, precision, schedule);
    options
}

pub fn dimensions_of(inputs: &Tensors) -> Dimensions {
    let mut dimensions = Dimensions::default();
    dimensions.inputs = inputs.clone();
    dimensions
}

pub fn tuned(target: Target) -> Options {
    options(target, None, Schedule::Tuned)
}

pub fn symbols(model: &Model, options: &Options) -> Vec<String> {
    model.plan(options).unwrap().kernels().iter().map(|kernel| kernel.symbol.to_string()).collect()
}

/// Each width of vector that this processor has, and CUDA with and without Hopper's instructions.
pub fn targets() -> Vec<Target> {
    // The levels above AVX-512 differ from it only in products, so the best stands for them.
    let mut levels = vec![Isa::Portable, Isa::Avx2, Isa::host()];
    levels.retain(|isa| isa.runs_here());
    levels.dedup();
    levels.into_iter().map(Target::Cpu).chain([CUDA, HOPPER]).collect()
}

/// Uniform in -1..1, and different for each `seed`.
pub fn random(shape: &[usize], seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| random.f32() * 2.0 - 1.0).collect();
    Tensor::from_slice(shape, &values).unwrap()
}

/// The elements as `f64`, converted by the reference interpreter.
pub fn numbers(tensor: &Tensor) -> Vec<f64> {
    convert(tensor, DType::F64).to_vec().unwrap()
}

pub fn convert(tensor: &Tensor, dtype: DType) -> Tensor {
    let mut task = TaskBuilder::new("convert");
    let x = task.input("x", tensor.dtype(), tensor.shape());
    let out = task.map("out", tensor.shape(), |i| x.at(i).cast(dtype));
    task.finish(&[&out]).unwrap().evaluate(std::slice::from_ref(tensor)).unwrap().remove(0)
}

/// The outputs from each way of running that this machine has, or the error of each.
///
/// CUDA kernels are assembled and run in the kernel IR's interpreter, and on the GPU if there is one.
pub fn run(model: &Model, inputs: &Tensors, options: &Options) -> Vec<Result<Tensors, String>> {
    let (plan, folder) = (model.plan(options).unwrap(), tempfile::tempdir().unwrap());
    plan.write(folder.path()).unwrap();
    let (artifact, mut results) = (Artifact::open(folder.path()).unwrap(), Vec::new());
    if matches!(options.target, Target::Cuda(_)) {
        assemble(folder.path());
        results.push(plan.interpret(inputs).map_err(|error| error.to_string()));
    }
    if runs_here(options.target) {
        results.push(run_artifact(&artifact, inputs));
    }
    results
}

pub fn run_artifact(artifact: &Artifact, inputs: &Tensors) -> Result<Tensors, String> {
    let run = || {
        let mut settings = SessionOptions::default();
        settings.threads = 3.try_into().ok();
        let mut session = Session::new(artifact, &settings)?;
        inputs.iter().try_for_each(|(name, tensor)| session.set_input(name, tensor).map(drop))?;
        session.run()?;
        session.outputs()
    };
    run().map_err(|error| error.to_string())
}

/// Has ptxas assemble every body of a CUDA artifact.
pub fn assemble(artifact: &Path) {
    static PTXAS: OnceLock<Option<PathBuf>> = OnceLock::new();
    let Some(ptxas) = PTXAS.get_or_init(|| provided("KERNYM_TEST_PTXAS")) else { return };
    let files = fs::read_dir(artifact).unwrap().map(|file| file.unwrap().path());
    for ptx in files.filter(|path| path.extension().is_some_and(|extension| extension == "ptx")) {
        let text = fs::read_to_string(&ptx).unwrap();
        let arch = text.lines().find_map(|line| line.strip_prefix(".target ")).unwrap();
        let output = Command::new(ptxas)
            .args(["-arch", arch.split(',').next().unwrap(), "-O1", "-o", "/dev/null"])
            .arg(&ptx)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Integers must be equal. Floats must be NaN or infinite in the same places, and elsewhere within
/// `tolerance` times the largest finite output.
pub fn assert_close(got: &Tensors, expected: &Tensors, tolerance: f64, context: &str) {
    for (name, expected) in expected {
        let got = &got[name];
        assert_eq!(
            (got.dtype(), got.shape()),
            (expected.dtype(), expected.shape()),
            "{name}, {context}"
        );
        if !expected.dtype().is_float() {
            assert_eq!(got, expected, "{name}, {context}");
            continue;
        }
        let (got, expected) = (numbers(got), numbers(expected));
        let largest =
            expected.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
        for (position, (a, b)) in got.iter().zip(&expected).enumerate() {
            let agree =
                a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * largest;
            assert!(agree, "{name}[{position}] is {a}, not {b}; {context}");
        }
    }
}

/// Compares every way of running under `options` with the reference.
pub fn check_with(model: &Model, inputs: &Tensors, options: &Options, tolerance: f64) {
    let expected = model.evaluate(inputs).unwrap();
    let context =
        format!("{options:?}\n{}", model.plan(options).unwrap().text(Stage::Schedule).unwrap());
    for result in run(model, inputs, options) {
        assert_close(
            &result.unwrap_or_else(|error| panic!("{error}; {context}")),
            &expected,
            tolerance,
            &context,
        );
    }
}

/// Checks the tuned schedule on every target, and the generic one on this processor and CUDA.
pub fn check(model: &Model, inputs: &Tensors) {
    let generic = [Target::default(), CUDA].map(|target| options(target, None, Schedule::Generic));
    for options in targets().into_iter().map(tuned).chain(generic) {
        check_with(model, inputs, &options, F32_TOLERANCE);
    }
}

/// Builds a task and its inputs together.
pub struct Case {
    pub task: TaskBuilder,
    inputs: Tensors,
}

impl Case {
    pub fn new(name: &str) -> Self {
        Self { task: TaskBuilder::new(name), inputs: Tensors::new() }
    }

    pub fn input(&mut self, name: &str, tensor: Tensor) -> TensorRef {
        let input = self.task.input(name, tensor.dtype(), tensor.shape());
        self.inputs.insert(name.into(), tensor);
        input
    }

    pub fn random(&mut self, name: &str, shape: &[usize]) -> TensorRef {
        self.input(name, random(shape, self.inputs.len() as u64))
    }

    pub fn finish(self, outputs: &[&TensorRef]) -> (Model, Tensors) {
        let task = self.task.finish(outputs).unwrap();
        (Model::from_task(task).unwrap(), self.inputs)
    }
}

/// Asserts that every target runs `model` as one kernel of the template called `template`.
pub fn assert_template(model: &Model, template: &str) {
    for target in targets() {
        let schedule = model.plan(&tuned(target)).unwrap().text(Stage::Schedule).unwrap();
        assert!(
            schedule.lines().count() == 1 && schedule.contains(&format!(", {template}")),
            "{schedule}"
        );
    }
}

pub fn program() -> PathBuf {
    env::var_os("KERNYM").unwrap_or(env!("CARGO_BIN_EXE_kernym").into()).into()
}

/// Runs the `kernym` command in the repository's root, with a cache of its own.
pub fn kernym(arguments: &[&str]) -> Output {
    let cache = tempfile::tempdir().unwrap();
    Command::new(program()).args(arguments).env("KERNYM_CACHE_DIR", cache.path()).output().unwrap()
}

/// A node of no inputs, which products take for weights. It has every value of an integer `dtype`.
pub fn weights(case: &mut Case, name: &str, dtype: DType, shape: &[usize]) -> TensorRef {
    case.task.map(name, shape, |i| {
        let place = i.iter().zip(shape).fold(Index::from(0), |at, (i, &n)| at * n as i64 + i);
        let scrambled = Expr::from((place * 7919 + 13) % 65521 % 256);
        match dtype {
            DType::F32 => (scrambled.cast(dtype) - 128.0) / 128.0,
            _ => scrambled.cast(dtype),
        }
    })
}

pub fn bytes(shape: &[usize], dtype: DType, seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let bytes: Vec<u8> = (0..shape.iter().product()).map(|_| random.u8(..)).collect();
    Tensor::from_bytes(dtype, shape, bytes).unwrap()
}
