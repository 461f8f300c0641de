//! Builds a task for the types that it is called on.
//!
//! A term is first lowered with a variable for each axis in sight. A node then takes the term with
//! its own variables put in their place, so a reduction inside a larger term can become a node of
//! just the axes that it depends on.

mod axes;
mod element;
mod ordered;
mod over;
mod subscript;

use std::collections::HashSet;

use super::scope::{Meaning, Scope};
use super::{Globals, TaskDefinition, signature};
use crate::dsl::{Expr, Index, Task, TaskBuilder, TensorRef, TensorType, Var};
use crate::parse::diagnostic::Checked;
use crate::parse::source::{SourceFile, Span};
use crate::parse::syntax::{Axis, Form, Name, Node, TaskStatement, Term, dtype_named};

/// Scheduling a task takes time that grows with the square of this.
const MAX_NODES: usize = 1024;

/// What a name in a task stands for, if not a number.
#[derive(Clone)]
enum Item {
    Axis(Var),
    Tensor(TensorRef),
    /// A scan's own name within its step, where only the previous state can be read.
    State {
        shape: Vec<usize>,
        axis: usize,
        previous: TensorRef,
    },
}

/// Where in a task the lowering is.
struct Place<'s> {
    file: &'s SourceFile,
    scope: Scope<'s, Item>,
    /// The variables of the axes in sight, a scan's own axis excepted. Each id is its position.
    vars: Vec<Var>,
    /// What must hold for the term at hand to be wanted. Its indices are checked only then.
    conditions: Vec<Expr>,
    /// The node at hand, which the nodes of its inner reductions are named after.
    node: &'s str,
    node_names: HashSet<String>,
    in_step: bool,
}

struct TaskLowerer<'a, 's> {
    builder: &'a mut TaskBuilder,
    place: &'a mut Place<'s>,
}

pub(super) fn lower<'s>(
    globals: &Globals<'s>,
    definition: &TaskDefinition<'s>,
    types: &[TensorType],
) -> Checked<Task> {
    let mut builder = TaskBuilder::new(definition.name.text);
    let mut scope = globals.constants.numbers();
    signature::bind(&mut scope, &definition.inputs, types)?;
    for (input, ty) in definition.inputs.iter().zip(types) {
        let tensor = builder.input(input.name.text, ty.dtype, &ty.shape);
        scope.declare(input.name, Meaning::Item(Item::Tensor(tensor)))?;
    }
    let written = definition.body.iter().flat_map(node_names);
    let node_names = written.chain(definition.inputs.iter().map(|input| input.name));
    let mut place = Place {
        file: globals.file,
        scope,
        vars: Vec::new(),
        conditions: Vec::new(),
        node: "",
        node_names: node_names.map(|name| name.text.into()).collect(),
        in_step: false,
    };
    let mut lowerer = TaskLowerer { builder: &mut builder, place: &mut place };
    definition.body.iter().try_for_each(|statement| lowerer.statement(statement))?;
    let outputs = lowerer.outputs(definition)?;
    let task = builder.finish_builtin(&outputs.iter().collect::<Vec<_>>());
    task.map_err(|error| definition.name.span.mistake(error))
}

fn node_names<'s>(statement: &TaskStatement<'s>) -> Vec<Name<'s>> {
    match statement {
        TaskStatement::Let(_) => Vec::new(),
        TaskStatement::Node(node) => vec![node.name],
        TaskStatement::Scan(scan) => {
            scan.locals.iter().chain([&scan.state]).map(|n| n.name).collect()
        }
        TaskStatement::Scatter(scatter) => vec![scatter.name],
    }
}

/// `expr` with `indices` in place of `vars`.
fn renamed<'i>(expr: &Expr, vars: &[Var], indices: impl IntoIterator<Item = &'i Index>) -> Expr {
    expr.substitute(&vars.iter().copied().zip(indices.into_iter().cloned()).collect::<Vec<_>>())
}

fn lengths(vars: &[Var]) -> Vec<usize> {
    vars.iter().map(|var| var.extent).collect()
}

impl<'s> TaskLowerer<'_, 's> {
    fn statement(&mut self, statement: &TaskStatement<'s>) -> Checked<()> {
        match statement {
            TaskStatement::Let(constant) => self.place.scope.define(constant),
            TaskStatement::Node(node) => self.node(node),
            TaskStatement::Scan(scan) => self.scan(scan),
            TaskStatement::Scatter(scatter) => self.scatter(scatter),
        }
    }

    fn node(&mut self, Node { name, axes, value }: &Node<'s>) -> Checked<()> {
        self.place.node = name.text;
        if let Some(own) = axes::reads(value).find(|read| read.0.text == name.text)
            && !self.place.scope.has(name.text)
        {
            let mistake = own.0.span.mistake(format!("`{name}` is defined by itself"));
            return Err(
                mistake.help(format!("a recurrence is written `scan {name}[…] = … from …`"))
            );
        }
        let shape = self.axis_lengths(axes, &[value], &[])?;
        let axes: Vec<_> = axes.iter().collect();
        let tensor =
            self.with_axes(&axes, &shape, |this, vars| this.store(name.text, vars, value))?;
        self.declare(*name, tensor)
    }

    /// Adds the node that holds `value` at each index of `vars`.
    fn store(&mut self, name: &str, vars: &[Var], value: &Term<'s>) -> Checked<TensorRef> {
        if let Some(node) = self.whole_node(name, vars, value)? {
            return Ok(node);
        }
        let element = self.element(value)?;
        let node = self.builder.map(name, &lengths(vars), |i| renamed(&element, vars, i));
        let cast = match &*value.form {
            Form::Call { function, .. } => dtype_named(function.text),
            _ => None,
        };
        let node = self.builder.stored_as(node, cast.unwrap_or(element.dtype()));
        self.added(node, value.span)
    }

    /// Checks a new node, and puts it on its line.
    fn added(&mut self, node: TensorRef, span: Span) -> Checked<TensorRef> {
        if node.id.0 >= MAX_NODES {
            let mistake =
                span.mistake(format!("the task is past the limit of {MAX_NODES} tensors"));
            return Err(mistake.help("split it, and call the parts from a graph"));
        }
        self.builder.locate(Some(self.place.file.line(span)));
        Ok(node)
    }

    fn declare(&mut self, name: Name<'s>, tensor: TensorRef) -> Checked<()> {
        self.place.scope.declare(name, Meaning::Item(Item::Tensor(tensor)))
    }

    /// A name for a node that the program gives none: `out_sum`, then `out_sum_2`.
    fn inner_name(&mut self, role: &str) -> String {
        let stem = format!("{}_{role}", self.place.node);
        let mut names = [stem.clone()].into_iter().chain((2..).map(|n| format!("{stem}_{n}")));
        names.find(|name| self.place.node_names.insert(name.clone())).expect("there is no last")
    }

    /// Runs `inner` with `axes` in sight.
    fn with_axes<T>(
        &mut self,
        axes: &[&Axis<'s>],
        shape: &[usize],
        inner: impl FnOnce(&mut Self, &[Var]) -> Checked<T>,
    ) -> Checked<T> {
        let (depth, first) = (self.place.scope.depth(), self.place.vars.len());
        let vars = Var::sequence(first, shape);
        for (axis, &var) in axes.iter().zip(&vars) {
            self.place.vars.push(var);
            axes::check_count(self.place.vars.len(), axis)?;
            self.place.scope.declare(axis.name, Meaning::Item(Item::Axis(var)))?;
        }
        let result = inner(self, &vars);
        self.place.scope.leave(depth);
        self.place.vars.truncate(first);
        result
    }

    fn outputs(&self, definition: &TaskDefinition<'s>) -> Checked<Vec<TensorRef>> {
        let mut outputs: Vec<TensorRef> = Vec::new();
        for &name in &definition.outputs {
            match self.place.scope.get(name)? {
                Meaning::Item(Item::Tensor(node)) if node.id.0 >= definition.inputs.len() => {
                    if outputs.iter().any(|earlier| earlier.id == node.id) {
                        return Err(name.span.mistake(format!("`{name}` is listed twice")));
                    }
                    outputs.push(node.clone());
                }
                _ => {
                    let mistake = name.span.mistake(format!("the output `{name}` is not a node"));
                    return Err(mistake.help("copy it into one, as in `out[i] = x[i]`"));
                }
            }
        }
        Ok(outputs)
    }
}
