//! Lowers a syntax tree to a graph.
//!
//! The sizes of the program's inputs are found in the same way as an ONNX model's. Each task is
//! instantiated for every set of shapes that it is called with.

mod bitcast;
mod graph;
mod literal;
mod number;
mod operation;
mod scope;
mod signature;
mod task;

use indexmap::IndexMap;

use super::diagnostic::{Diagnostic, ParseResult};
use super::source::{SourceFile, Span};
use super::syntax::{Definition, Input, Name, Program, TaskStatement};
use crate::dsl::{Task, TensorType};
use crate::error::Result;
use crate::graph::Host;
use crate::import::{Dimensions, Imported, import_with_sizes};
use graph::GraphLowerer;
use scope::Scope;

type TaskDefinition<'s> = Definition<'s, TaskStatement<'s>>;

/// What every task and the graph can see.
struct Globals<'s> {
    file: &'s SourceFile,
    constants: Scope<'s, ()>,
    tasks: IndexMap<&'s str, &'s TaskDefinition<'s>>,
}

pub(super) fn lower<'s>(
    program: &'s Program<'s>,
    file: &'s SourceFile,
    dimensions: &Dimensions,
) -> Result<Imported> {
    let located = |error: Diagnostic| error.into_error(file);
    let globals = Globals::new(program, file).map_err(located)?;
    let (name, inputs) = entry(program).map_err(located)?;
    let signature =
        signature::entry(name, inputs, &globals.constants, dimensions).map_err(located)?;
    import_with_sizes(&signature, dimensions, &mut |types, found| {
        let host = Host::new(Some(found), &dimensions.inputs);
        let lowered =
            GraphLowerer::new(&globals, name, inputs, types, host).and_then(
                |lowerer| match &program.graph {
                    Some(graph) => lowerer.graph(graph),
                    None => lowerer.single_task(&program.tasks[0]),
                },
            );
        lowered.map_err(located)
    })
}

pub(super) fn lower_task<'s>(
    program: &'s Program<'s>,
    file: &'s SourceFile,
    types: &[TensorType],
) -> ParseResult<Task> {
    if let Some(graph) = &program.graph {
        return Err(graph.name.span.error("an operator must be a single task, with no graph"));
    }
    let (name, inputs) = entry(program)?;
    if inputs.len() != types.len() {
        return Err(name.span.error(format!("`{name}` takes {} inputs", inputs.len())));
    }
    task::lower(&Globals::new(program, file)?, &program.tasks[0], types)
}

impl<'s> Globals<'s> {
    fn new(program: &'s Program<'s>, file: &'s SourceFile) -> ParseResult<Self> {
        let mut globals = Self { file, constants: Scope::predefined(), tasks: IndexMap::new() };
        program.constants.iter().try_for_each(|constant| globals.constants.define(constant))?;
        for task in &program.tasks {
            if let Some(first) = globals.tasks.insert(task.name.text, task) {
                let error =
                    task.name.span.error(format!("there are two tasks named `{}`", task.name));
                return Err(error.label(first.name.span, "the first is here"));
            }
        }
        Ok(globals)
    }
}

/// The name and the inputs of the program's graph, or else of its only task.
fn entry<'s>(program: &'s Program<'s>) -> ParseResult<(Name<'s>, &'s [Input<'s>])> {
    match (&program.graph, &program.tasks[..]) {
        (Some(graph), _) => Ok((graph.name, &graph.inputs)),
        (None, [task]) => Ok((task.name, &task.inputs)),
        (None, []) => Err(Span::default()
            .error("the program has no task and no graph")
            .help("start with `task double(x: f32[n]) -> out { out[i] = 2 * x[i] }`")),
        (None, [_, second, ..]) => Err((second.name.span)
            .error("a program of several tasks needs a graph to call them")
            .help("add `graph model(x: f32[n]) -> y { y = second(first(x)) }`")),
    }
}
