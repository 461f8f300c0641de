//! Instantiates a task for the argument types that it is called with.
//!
//! A term is first lowered with one variable for each axis in scope. When it becomes a node, the
//! node's own variables are substituted for those. So a reduction inside a larger term can become a
//! node that has only the axes that it depends on.

mod axes;
mod element;
mod ordered;
mod over;
mod subscript;
mod value;

use std::collections::HashSet;

use super::scope::{Binding, Scope};
use super::{Globals, TaskDefinition, signature};
use crate::dsl::{Expr, Index, Task, TaskBuilder, TensorRef, TensorType, Var};
use crate::parse::diagnostic::ParseResult;
use crate::parse::lower::bitcast::written_type;
use crate::parse::source::{SourceFile, Span};
use crate::parse::syntax::{Axis, Name, Node, TaskStatement, Term};
use crate::size::Size;

/// The time to schedule a task grows with the square of its number of nodes.
const MAX_NODES: usize = 1024;

/// What a name in a task stands for, if not a number.
#[derive(Clone)]
enum Item {
    Axis(Var),
    Tensor(TensorRef),
    /// The name of a scan, as seen from inside its step. Only the previous state can be read there.
    State {
        shape: Vec<Size>,
        axis: usize,
        previous: TensorRef,
    },
}

/// The state of the lowering at the current point of the task.
struct Context<'s> {
    file: &'s SourceFile,
    scope: Scope<'s, Item>,
    /// The variables of the axes in scope, except a scan's own axis. Each one's id is its position.
    vars: Vec<Var>,
    /// The conditions under which the current term's value is used. Its indices are bounds-checked
    /// only when they all hold.
    conditions: Vec<Expr>,
    /// The name of the current node. The nodes for its inner reductions are named after it.
    node: &'s str,
    node_names: HashSet<String>,
    /// Within a scan's step, the scan's own axis.
    step: Option<Var>,
}

struct TaskLowerer<'a, 's> {
    builder: &'a mut TaskBuilder,
    context: &'a mut Context<'s>,
}

pub(super) fn lower<'s>(
    globals: &Globals<'s>,
    definition: &TaskDefinition<'s>,
    types: &[TensorType],
) -> ParseResult<Task> {
    let mut builder = TaskBuilder::new(definition.name.text);
    let mut scope = globals.constants.numbers();
    signature::bind(&mut scope, &definition.inputs, types)?;
    for (input, ty) in definition.inputs.iter().zip(types) {
        let tensor = builder.input(input.name.text, ty.dtype, &ty.shape);
        scope.declare(input.name, Binding::Item(Item::Tensor(tensor)))?;
    }
    let written = definition.body.iter().flat_map(node_names);
    let node_names = written.chain(definition.inputs.iter().map(|input| input.name));
    let mut context = Context {
        file: globals.file,
        scope,
        vars: Vec::new(),
        conditions: Vec::new(),
        node: "",
        node_names: node_names.map(|name| name.text.into()).collect(),
        step: None,
    };
    let mut lowerer = TaskLowerer { builder: &mut builder, context: &mut context };
    definition.body.iter().try_for_each(|statement| lowerer.statement(statement))?;
    let outputs = lowerer.outputs(definition)?;
    let task = builder.finish_builtin(&outputs.iter().collect::<Vec<_>>());
    task.map_err(|error| definition.name.span.wrap(error))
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
fn substitute<'i>(expr: &Expr, vars: &[Var], indices: impl IntoIterator<Item = &'i Index>) -> Expr {
    expr.substitute(&vars.iter().copied().zip(indices.into_iter().cloned()).collect::<Vec<_>>())
}

fn lengths(vars: &[Var]) -> Vec<Size> {
    vars.iter().map(|var| var.extent).collect()
}

impl<'s> TaskLowerer<'_, 's> {
    fn statement(&mut self, statement: &TaskStatement<'s>) -> ParseResult<()> {
        match statement {
            TaskStatement::Let(constant) => self.context.scope.define(constant),
            TaskStatement::Node(node) => self.node(node),
            TaskStatement::Scan(scan) => self.scan(scan),
            TaskStatement::Scatter(scatter) => self.scatter(scatter),
        }
    }

    fn node(&mut self, Node { name, axes, value }: &Node<'s>) -> ParseResult<()> {
        self.context.node = name.text;
        if let Some(own) = axes::reads(value).find(|read| read.0.text == name.text)
            && !self.context.scope.has(name.text)
        {
            let error = own.0.span.error(format!("`{name}` is defined by itself"));
            return Err(error.help(format!("a recurrence is written `scan {name}[…] = … from …`")));
        }
        let shape = self.axis_lengths(axes, &[value], &[])?;
        let axes: Vec<_> = axes.iter().collect();
        let tensor =
            self.with_axes(&axes, &shape, |this, vars| this.store(name.text, vars, value))?;
        self.declare(*name, tensor)
    }

    /// Adds the node that holds `value` at each index of `vars`.
    fn store(&mut self, name: &str, vars: &[Var], value: &Term<'s>) -> ParseResult<TensorRef> {
        if let Some(node) = self.whole_node(name, vars, value)? {
            return Ok(node);
        }
        let element = self.element(value)?;
        let node = self.builder.map(name, &lengths(vars), |i| substitute(&element, vars, i));
        let node = self.builder.stored_as(node, written_type(value).unwrap_or(element.dtype()));
        self.finish_node(node, value.span)
    }

    /// Checks the limit on the number of nodes, and records the new node's source line.
    fn finish_node(&mut self, node: TensorRef, span: Span) -> ParseResult<TensorRef> {
        if node.id.0 >= MAX_NODES {
            let error = span.error(format!("the task is past the limit of {MAX_NODES} tensors"));
            return Err(error.help("split it, and call the parts from a graph"));
        }
        self.builder.locate(Some(self.context.file.line(span)));
        Ok(node)
    }

    fn declare(&mut self, name: Name<'s>, tensor: TensorRef) -> ParseResult<()> {
        self.context.scope.declare(name, Binding::Item(Item::Tensor(tensor)))
    }

    /// Generates a name for an anonymous node: `out_sum`, then `out_sum_2`.
    fn inner_name(&mut self, role: &str) -> String {
        let stem = format!("{}_{role}", self.context.node);
        let mut names = [stem.clone()].into_iter().chain((2..).map(|n| format!("{stem}_{n}")));
        names.find(|name| self.context.node_names.insert(name.clone())).expect("there is no last")
    }

    /// Calls `inner` with `axes` in scope.
    fn with_axes<T>(
        &mut self,
        axes: &[&Axis<'s>],
        shape: &[Size],
        inner: impl FnOnce(&mut Self, &[Var]) -> ParseResult<T>,
    ) -> ParseResult<T> {
        let (depth, first) = (self.context.scope.depth(), self.context.vars.len());
        let vars = Var::sequence(first, shape);
        for (axis, &var) in axes.iter().zip(&vars) {
            self.context.vars.push(var);
            axes::check_count(self.context.vars.len(), axis)?;
            self.context.scope.declare(axis.name, Binding::Item(Item::Axis(var)))?;
        }
        let result = inner(self, &vars);
        self.context.scope.leave(depth);
        self.context.vars.truncate(first);
        result
    }

    fn outputs(&self, definition: &TaskDefinition<'s>) -> ParseResult<Vec<TensorRef>> {
        let mut outputs: Vec<TensorRef> = Vec::new();
        for &name in &definition.outputs {
            match self.context.scope.get(name)? {
                Binding::Item(Item::Tensor(node)) if node.id.0 >= definition.inputs.len() => {
                    if outputs.iter().any(|earlier| earlier.id == node.id) {
                        return Err(name.span.error(format!("`{name}` is listed twice")));
                    }
                    outputs.push(node.clone());
                }
                _ => {
                    let error = name.span.error(format!("the output `{name}` is not a node"));
                    return Err(error.help("copy it into one, as in `out[i] = x[i]`"));
                }
            }
        }
        Ok(outputs)
    }
}
