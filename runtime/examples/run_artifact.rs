//! Runs an artifact in a program that has no compiler, and so no LLVM.
//!
//! `cargo run -p kernym-runtime --example run_artifact -- ARTIFACT [INPUTS.npz]`

use std::error::Error;

use kernym_runtime::{Artifact, Session, SessionOptions, Tracer, numpy};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let artifact = Artifact::open(arguments.next().ok_or("give an artifact's folder")?)?;
    let mut session = Session::new(&artifact, &SessionOptions::default())?;
    for (name, tensor) in arguments.next().map(numpy::read_npz).transpose()?.unwrap_or_default() {
        session.set_input(&name, &tensor)?;
    }
    session.seed_missing_inputs(0)?;

    let mut tracer = Tracer::start(&mut session)?;
    tracer.run()?;
    let trace = tracer.stop()?;
    trace.check(artifact.manifest())?;
    for kernel in trace.summary() {
        println!("{:>10.1?}  {}", kernel.total, kernel.name);
    }
    for (name, tensor) in session.outputs()? {
        println!("{name}: {}{:?}", tensor.dtype(), tensor.shape());
    }
    Ok(())
}
