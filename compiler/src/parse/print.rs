//! Prints a syntax tree in the standard layout, which parses back to the same tree.

use std::fmt::{self, Display, Formatter};

use super::syntax::{
    Axis, Branch, Constant, Definition, GraphStatement, Input, Name, Node, Operator, Precedence,
    Program, Repeat, Scan, Scatter, TaskStatement, Term, TermKind, UPDATES,
};
use crate::dsl::Scalar;

fn commas<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `[items]`, or nothing for a scalar.
fn subscript<T: Display>(items: &[T]) -> String {
    if items.is_empty() { String::new() } else { format!("[{}]", commas(items)) }
}

fn block<T: Display>(statements: &[T]) -> String {
    let text: String = statements.iter().map(|statement| format!("{statement}\n")).collect();
    format!("{{\n{}}}", text.lines().map(|line| format!("    {line}\n")).collect::<String>())
}

impl Display for Program<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let constants = self.constants.iter().map(|constant| format!("{constant}\n"));
        let tasks = self.tasks.iter().map(|task| format!("task {task}\n"));
        let graph = self.graph.iter().map(|graph| format!("graph {graph}\n"));
        f.write_str(&constants.chain(tasks).chain(graph).collect::<Vec<_>>().join("\n"))
    }
}

impl Display for Name<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.text)
    }
}

impl Display for Constant<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "let {} = {}", self.name, self.value)
    }
}

impl<S: Display> Display for Definition<'_, S> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { name, inputs, outputs, body } = self;
        write!(f, "{name}({}) -> {} {}", commas(inputs), commas(outputs), block(body))
    }
}

impl Display for Input<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{}", self.name, self.dtype, subscript(&self.sizes))
    }
}

impl Display for TaskStatement<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Let(constant) => constant.fmt(f),
            Self::Node(node) => node.fmt(f),
            Self::Scan(Scan { state, initial, locals }) => {
                write!(f, "scan {state} from {initial}")?;
                if locals.is_empty() { Ok(()) } else { write!(f, " where {}", block(locals)) }
            }
            Self::Scatter(Scatter { name, target, combine, update, axes, base }) => {
                let spelling =
                    UPDATES.iter().find(|update| update.1 == *combine).ok_or(fmt::Error)?.0;
                write!(f, "scatter {name}{} {spelling} {update}", subscript(target))?;
                if !axes.is_empty() {
                    write!(f, " for {}", commas(axes))?;
                }
                write!(f, " from {base}")
            }
        }
    }
}

impl Display for Node<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} = {}", self.name, subscript(&self.axes), self.value)
    }
}

impl Display for Axis<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.length {
            Some(length) => write!(f, "{} < {}", self.name, length.parenthesized(Precedence::Sum)),
            None => self.name.fmt(f),
        }
    }
}

impl Display for GraphStatement<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Let(constant) => constant.fmt(f),
            Self::Assign(names, value) => write!(f, "{} = {value}", commas(names)),
            Self::Layer(path, body) => write!(f, "layer {path} {}", block(body)),
            Self::Size(Constant { name, value }) => write!(f, "size {name} = {value}"),
            Self::If(Branch { condition, results, sides: [then, otherwise] }) => {
                write!(
                    f,
                    "if {condition} -> {} {} else {}",
                    commas(results),
                    block(then),
                    block(otherwise)
                )
            }
            Self::Loop(Repeat { round, carried, body, next, stacked, until }) => {
                let clause = |word: &str, list: &[Constant]| match list {
                    [] => String::new(),
                    _ => format!(
                        " {word} {}",
                        commas(list.iter().map(|it| format!("{} = {}", it.name, it.value)))
                    ),
                };
                write!(f, "loop {round}{} {}", clause("with", carried), block(body))?;
                write!(f, "{}{}", clause("next", next), clause("stack", stacked))?;
                until.iter().try_for_each(|done| write!(f, " until {done}"))
            }
        }
    }
}

impl Term<'_> {
    /// Its text, in parentheses if its precedence is lower than `needed`.
    fn parenthesized(&self, needed: Precedence) -> String {
        let precedence = match &*self.kind {
            TermKind::Operation(operator, _) => operator.precedence(),
            TermKind::Element { fill: Some(_), .. } => Precedence::Negation,
            _ => Precedence::Atom,
        };
        if precedence < needed { format!("({self})") } else { self.to_string() }
    }
}

impl Display for Term<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &*self.kind {
            TermKind::Number(Scalar::Int(value)) => value.fmt(f),
            TermKind::Number(Scalar::Float(value)) => write!(f, "{value:?}"),
            TermKind::Bool(value) => value.fmt(f),
            TermKind::Name(name) => name.fmt(f),
            TermKind::List(items) => write!(f, "[{}]", commas(items)),
            TermKind::Element { tensor, indices, fill } => {
                write!(f, "{tensor}[{}]", commas(indices))?;
                fill.iter().try_for_each(|fill| {
                    write!(f, " ?? {}", fill.parenthesized(Precedence::Negation))
                })
            }
            TermKind::Call { function, operands, options } => {
                let options = options.iter().map(|(name, value)| format!("{name} = {value}"));
                let operands = operands.iter().map(Term::to_string);
                write!(f, "{function}({})", commas(operands.chain(options)))
            }
            TermKind::Over { function, axes, term } => {
                write!(f, "{function}[{}]({term})", commas(axes))
            }
            TermKind::Operation(operator, operands) => {
                let (spelling, [left, right]) =
                    (operator.spelling(), operator.operand_precedences());
                match &operands[..] {
                    [a] if *operator == Operator::Not => {
                        write!(f, "not {}", a.parenthesized(right))
                    }
                    [a] => write!(f, "{spelling}{}", a.parenthesized(right)),
                    [a, b] => {
                        write!(f, "{} {spelling} {}", a.parenthesized(left), b.parenthesized(right))
                    }
                    [condition, a, b] => write!(f, "if {condition} then {a} else {b}"),
                    _ => unreachable!("an operator has one to three operands"),
                }
            }
        }
    }
}
