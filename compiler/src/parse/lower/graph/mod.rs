//! Builds the graph. Each call and each operator is recorded as a source node of the layer that
//! encloses it.

mod builtin;
mod control;
mod options;
mod tensor;

use std::collections::HashMap;
use std::sync::Arc;

use kernym_naming::Source;

use super::scope::{Binding, Scope};
use super::signature;
use super::{Globals, TaskDefinition, task};
use crate::dsl::{Task, TensorType};
use crate::graph::{Graph, Host, Layer, Origins, ValueId};
use crate::import::{Imported, InputTypes, Note};
use crate::ops::Op;
use crate::parse::diagnostic::{ParseResult, pluralize};
use crate::parse::source::Span;
use crate::parse::syntax::{Definition, GraphStatement, Input, Name, Term};

pub(super) struct GraphLowerer<'g, 's> {
    globals: &'g Globals<'s>,

    graph: Graph,
    host: Host<'g>,
    scope: Scope<'s, ValueId>,
    /// The program's name. It is the layer of the operators that are outside every `layer` block.
    name: &'s str,
    layer: Option<Layer>,
    /// How often each layer has been entered.
    calls: HashMap<String, u32>,
    /// The name that the current statement assigns.
    assigned: &'s str,
    /// The instance of each task for each list of argument types.
    instances: HashMap<(&'s str, Vec<TensorType>), Arc<Task>>,
}

impl<'g, 's> GraphLowerer<'g, 's> {
    /// Starts the graph of the program `name`, whose `inputs` have these `types`.
    pub fn new(
        globals: &'g Globals<'s>,
        name: Name<'s>,
        inputs: &[Input<'s>],
        types: &InputTypes,
        host: Host<'g>,
    ) -> ParseResult<Self> {
        let types: Vec<_> = types.values().cloned().collect();
        let (mut graph, mut scope) = (Graph::default(), globals.constants.numbers());
        signature::bind(&mut scope, inputs, &types)?;
        for (input, ty) in inputs.iter().zip(&types) {
            let value = graph.add_input(input.name.text, ty.clone());
            let value = value.map_err(|error| input.name.span.wrap(error))?;
            scope.declare(input.name, Binding::Item(value))?;
        }
        let (name, calls, instances) = (name.text, HashMap::new(), HashMap::new());
        Ok(Self {
            globals,
            graph,
            host,
            scope,
            name,
            layer: None,
            calls,
            assigned: name,
            instances,
        })
    }

    /// Lowers a file that has one task and no graph.
    pub fn single_task(mut self, task: &'s TaskDefinition<'s>) -> ParseResult<Imported> {
        let inputs: Vec<_> = self.graph.inputs.values().copied().collect();
        let types: Vec<_> = self.graph.types(&inputs).into_iter().cloned().collect();
        let built = Arc::new(task::lower(self.globals, task, &types)?);
        let outputs = self.add_call(built, task.name, &inputs)?;
        self.graph.outputs =
            task.outputs.iter().map(|name| name.text.into()).zip(outputs).collect();
        Ok(self.graph.into())
    }

    pub fn graph(
        mut self,
        definition: &Definition<'s, GraphStatement<'s>>,
    ) -> ParseResult<Imported> {
        self.block(&definition.body)?;
        for &name in &definition.outputs {
            let value = match self.scope.get(name)? {
                Binding::Item(value) if !self.graph.inputs.contains_key(name.text) => *value,
                _ => {
                    let error = name.span.error(format!("the output `{name}` is not computed"));
                    return Err(error.help(format!("give it a name of its own: `out = {name}`")));
                }
            };
            if self.graph.outputs.insert(name.text.into(), value).is_some() {
                return Err(name.span.error(format!("`{name}` is listed twice")));
            }
        }
        let mut notes = Vec::new();
        for (&name, task) in &self.globals.tasks {
            if !self.instances.keys().any(|called| called.0 == name) {
                let location = self.globals.file.location(task.name.span);
                notes.push(Note::UncalledTask { name: name.into(), location });
            }
        }
        Ok(Imported { notes, ..self.graph.into() })
    }

    fn block(&mut self, block: &[GraphStatement<'s>]) -> ParseResult<()> {
        block.iter().try_for_each(|statement| match statement {
            GraphStatement::Let(constant) => self.scope.define(constant),
            GraphStatement::Assign(names, value) => self.assign(names, value),
            GraphStatement::Size(size) => self.size(size),
            GraphStatement::If(branch) => self.branch(branch),
            GraphStatement::Loop(repeat) => self.repeat(repeat),
            GraphStatement::Layer(path, body) => {
                let outer = self.layer.take();
                let path = outer.as_ref().map_or(path.clone(), |o| format!("{}.{path}", o.path));
                self.layer = Some(self.enter(path));
                self.block(body)?;
                self.layer = outer;
                Ok(())
            }
        })
    }

    /// Counts another call of the layer at `path`, and gives that call.
    fn enter(&mut self, path: String) -> Layer {
        let calls = self.calls.entry(path.clone()).or_default();
        *calls += 1;
        Layer { path, call: *calls }
    }

    fn assign(&mut self, names: &[Name<'s>], value: &Term<'s>) -> ParseResult<()> {
        self.assigned = names[0].text;
        let values = self.tensors(value)?;
        if values.len() != names.len() {
            let gives = pluralize(values.len(), "tensor", "tensors");
            let error = value.span.error(format!("this gives {gives}, not {}", names.len()));
            return Err(error.help("put one name for each on the left, with commas between"));
        }
        let declare = |(&name, value)| self.scope.declare(name, Binding::Item(value));
        names.iter().zip(values).try_for_each(declare)
    }

    /// Calls one of the program's own tasks, and gives all its outputs.
    fn call_task(
        &mut self,
        definition: &'s TaskDefinition<'s>,
        call: Name<'s>,
        operands: &[Term<'s>],
    ) -> ParseResult<Vec<ValueId>> {
        if operands.len() != definition.inputs.len() {
            let takes = pluralize(definition.inputs.len(), "input", "inputs");
            let error = call.span.error(format!("`{call}` takes {takes}, not {}", operands.len()));
            return Err(error.label(definition.name.span, "defined here"));
        }
        let inputs = operands.iter().zip(&definition.inputs);
        let inputs = inputs.map(|(operand, input)| self.tensor_or_scalar(operand, input.dtype));
        let inputs = inputs.collect::<ParseResult<Vec<_>>>()?;
        let key = (call.text, inputs.iter().map(|&input| self.graph[input].ty.clone()).collect());
        if !self.instances.contains_key(&key) {
            let task = task::lower(self.globals, definition, &key.1);
            let task = task.map_err(|error| error.label(call.span, "in this call"))?;
            self.instances.insert(key.clone(), Arc::new(task));
        }
        self.add_call(self.instances[&key].clone(), call, &inputs)
    }

    fn add_call(
        &mut self,
        task: Arc<Task>,
        call: Name,
        inputs: &[ValueId],
    ) -> ParseResult<Vec<ValueId>> {
        let layer = self.layer.clone().unwrap_or_else(|| self.enter(call.text.into()));
        let (origins, count) = (self.source_in(layer, call), task.outputs.len());
        let first = self.add(Op::Call(task), inputs, &origins, call.span)?;
        let others = (1..count).map(|n| self.add(Op::Result(n), &[first], &origins, call.span));
        [Ok(first)].into_iter().chain(others).collect()
    }

    /// Records a source node for the operator that is spelled `op`.
    fn source(&mut self, op: Name) -> Origins {
        self.source_in(self.layer.clone().unwrap_or_else(|| Layer::new(self.name)), op)
    }

    fn source_in(&mut self, layer: Layer, op: Name) -> Origins {
        let file = self.globals.file;
        let source = self.graph.add_source(Source {
            index: self.graph.sources.len(),
            name: self.assigned.into(),
            op: op.text.into(),
            layer: layer.path.clone(),
            location: Some(file.location(op.span)),
        });
        self.graph.lines.insert(source, file.line(op.span));
        Origins::new(layer, source)
    }

    fn add(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        origins: &Origins,
        span: Span,
    ) -> ParseResult<ValueId> {
        self.graph.add(op, inputs, origins.clone()).map_err(|error| span.wrap(error))
    }
}
