//! Writes softmax in the compute DSL, runs it, and reads the kernels' names back.
//!
//! `cargo run --example softmax` uses the CPU; add `-- cuda` for the GPU.

use kernym::dsl::Reduction::{Max, Sum};
use kernym::dsl::TaskBuilder;
use kernym::{
    Arch, Cache, DType, Model, Options, Schedule, Session, SessionOptions, Target, Tracer,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (rows, columns) = (64, 1000);
    let mut task = TaskBuilder::new("softmax");
    let x = task.input("x", DType::F32, &[rows, columns]);
    let max = task.reduce("max_value", &[rows], Max, &[columns], |i, k| x.at([&i[0], &k[0]]));
    let exp = task.map("exp_value", x.shape(), |i| (x.at(i) - max.at([&i[0]])).exp());
    let sum = task.reduce("sum_value", &[rows], Sum, &[columns], |i, k| exp.at([&i[0], &k[0]]));
    let out = task.map("out", x.shape(), |i| exp.at(i) / sum.at([&i[0]]));
    let model = Model::from_task(task.finish(&[&out])?)?;

    let mut options = Options::default();
    if std::env::args().any(|argument| argument == "cuda") {
        options.target = Target::Cuda(Arch::OLDEST);
    }
    for schedule in [Schedule::Generic, Schedule::Tuned] {
        options.schedule = schedule;
        let artifact = Cache::default().compile(&model, &options)?;
        let mut session = Session::new(&artifact, &SessionOptions::default())?;
        session.seed_missing_inputs(0)?;
        let mut tracer = Tracer::start(&mut session)?;
        tracer.run()?;
        println!("{schedule:?}: {}", tracer.stop()?.names().collect::<Vec<_>>().join(", "));
    }
    Ok(())
}
