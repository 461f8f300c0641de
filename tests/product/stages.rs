//! The text of each stage, for small programs.

use kernym::{Dimensions, Isa, Model, Precision, Schedule, Stage, Target};

use crate::reductions::softmax;
use crate::support::*;

/// The same on every machine.
const CPU: Target = Target::Cpu(Isa::Avx2);

#[test]
fn softmax_at_every_stage() {
    let model = softmax(4, 32).0;
    let text = |target, stage| model.plan(&tuned(target)).unwrap().text(stage).unwrap();
    snapshot("softmax_tasks", &text(CPU, Stage::Tasks));
    snapshot("softmax_kernel_cpu", &text(CPU, Stage::Kernel));
    snapshot("softmax_kernel_cuda", &text(CUDA, Stage::Kernel));
    snapshot("softmax_llvm_cuda", &text(CUDA, Stage::Llvm));
    snapshot("softmax_ptx", &text(CUDA, Stage::Ptx));
}

#[test]
fn the_tiny_encoder_at_every_stage_before_code() {
    let model = Model::open("examples/tiny_encoder.onnx", &Dimensions::default()).unwrap();
    let text = |options, stage| model.plan(&options).unwrap().text(stage).unwrap();
    snapshot("tiny_encoder_graph", &text(tuned(CPU), Stage::Graph));
    snapshot("tiny_encoder_rewrite", &text(tuned(CPU), Stage::Rewrite));
    snapshot("tiny_encoder_tasks", &text(tuned(CPU), Stage::Tasks));
    snapshot("tiny_encoder_schedule_cpu", &text(tuned(CPU), Stage::Schedule));
    snapshot(
        "tiny_encoder_schedule_cuda",
        &text(options(CUDA, Some(Precision::F16), Schedule::Tuned), Stage::Schedule),
    );
}
