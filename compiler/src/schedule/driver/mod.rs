//! Schedules the tasks one after another, by trying the target's templates on their nodes.

mod kernel;
mod remarks;
mod schedule;
mod split_reduction;
mod state;
mod task;
mod width;
mod work;

pub(crate) use schedule::{Kernel, Scheduled};

use super::template::{Choices, Chooser};
use super::{cpu, cuda};
use crate::device::Target;
use crate::error::Result;
use crate::fuse::TaskGraph;
use crate::options::Options;
use state::State;

pub(crate) fn schedule(
    tasks: &TaskGraph,
    options: Options,
    choices: &Choices,
) -> Result<Scheduled> {
    let templates = match options.target {
        Target::Cpu(_) => cpu::TEMPLATES,
        Target::Cuda(_) => cuda::TEMPLATES,
    };
    let (mut state, mut chooser) = (State::new(tasks, options), Chooser::new(choices));
    let inputs = tasks.graph.inputs.values().map(|&input| state.buffer(input)).collect();
    for index in tasks.in_launch_order() {
        task::schedule(&mut state, index, templates, &mut chooser)?;
    }
    Ok(state.finish(inputs))
}
