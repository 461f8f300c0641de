//! Deterministic text for tasks and their expressions.

use std::fmt::{self, Display, Formatter};

use super::{Atom, BinaryOp, Expr, Guard, Index, Kind, MAX_RANK, Task, TensorId, TensorType, Var};
use super::{Order, Ordered, STEP, Scan, Scatter, Sort};

fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

impl Display for TensorType {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, join(&self.shape, ", "))
    }
}

impl Display for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match usize::from(self.id).checked_sub(MAX_RANK) {
            _ if self.id == STEP => write!(f, "t"),
            Some(reduced) => write!(f, "k{reduced}"),
            None => write!(f, "i{}", self.id),
        }
    }
}

impl Display for Index {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&Printer(None).index(self))
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&Printer(None).expr(self, 0))
    }
}

impl Display for Task {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let printer = Printer(Some(self));
        let declare = |id| format!("{}: {}", printer.name(id), self.tensor(id).ty);
        let inputs = join(self.inputs().map(declare), ", ");
        let outputs = join(self.outputs.iter().map(|&id| printer.name(id)), ", ");
        writeln!(f, "task {}({inputs}) -> {outputs} {{", self.name)?;
        for (id, scan) in self.ids().zip(self.enclosing_scans()) {
            f.write_str(if scan.is_some() { "  " } else { "" })?;
            let node = self.tensor(id);
            if let Some(body) = &node.body {
                let (name, axes) = (printer.name(id), ranges(&node.ty.axes()));
                writeln!(f, "  {name}[{axes}]: {} = {}", node.ty.dtype, printer.expr(body, 0))?;
            }
        }
        write!(f, "}}")
    }
}

fn ranges(vars: &[Var]) -> String {
    join(vars.iter().map(|var| format!("{var} < {}", var.extent)), ", ")
}

/// Prints tensors under their names in the task. With no task, it prints `t0`, `t1` and so on.
struct Printer<'a>(Option<&'a Task>);

impl Printer<'_> {
    fn name(&self, id: TensorId) -> String {
        let Some(task) = self.0 else { return format!("t{}", id.0) };
        let name = &task.tensor(id).name;
        match task.tensors[..id.0].iter().filter(|earlier| earlier.name == *name).count() {
            0 => name.clone(),
            earlier => format!("{name}'{}", earlier + 1),
        }
    }

    fn index(&self, index: &Index) -> String {
        let grouped = |inner: &Index| match inner.as_atom() {
            Some(Atom::Var(var)) => var.to_string(),
            _ => format!("({})", self.index(inner)),
        };
        let mut terms = Vec::new();
        for (atom, factor) in index.terms() {
            let atom = match atom {
                Atom::Var(var) => var.to_string(),
                Atom::Div(inner, divisor) => format!("{} / {}", grouped(inner), divisor.grouped()),
                Atom::Mod(inner, modulus) => format!("{} % {}", grouped(inner), modulus.grouped()),
                Atom::Data(value, _) => self.expr(value, u8::MAX),
            };
            terms.push(if *factor == 1 { atom } else { format!("{atom} * {}", factor.grouped()) });
        }
        if index.constant() != 0 || terms.is_empty() {
            terms.push(index.constant().to_string());
        }
        terms.join(" + ").replace("+ -", "- ")
    }

    fn guards(&self, guards: &[Guard]) -> String {
        join(guards.iter().map(|g| format!("0 <= {} < {}", self.index(&g.index), g.bound)), " and ")
    }

    fn ordered(&self, ordered: &Ordered) -> String {
        let along = |word: &str, axis: &usize, order: &Order, operand: &Expr| {
            let order = if *order == Order::Descending { ", descending" } else { "" };
            format!("{word}[i{axis}{order}]({})", self.expr(operand, 0))
        };
        match ordered {
            Ordered::Previous(initial) => format!("initially({})", self.expr(initial, 0)),
            Ordered::Scan(Scan { axis, order, next, .. }) => along("scan", axis, order, next),
            Ordered::Sort(Sort { axis, order, nan_first, key, .. }) => {
                along(if *nan_first { "sort_nan_first" } else { "sort" }, axis, order, key)
            }
            Ordered::Scatter(scatter @ Scatter { base, combine, target, update, .. }) => {
                let (base, update) = (self.expr(base, 0), self.expr(update, 0));
                let target = join(target.iter().map(|index| self.expr(index, 0)), ", ");
                let op = combine.map_or(String::new(), |op| op.to_string());
                format!(
                    "scatter({base}; [{target}] {op}= {update} for {})",
                    ranges(&scatter.axes())
                )
            }
        }
    }

    /// Puts the result in parentheses if its precedence is lower than `needed`.
    fn expr(&self, expr: &Expr, needed: u8) -> String {
        let call = |name: &dyn Display, operands: &[&Expr]| {
            (u8::MAX, format!("{name}({})", join(operands.iter().map(|e| self.expr(e, 0)), ", ")))
        };
        let (precedence, text) = match expr.kind() {
            Kind::Const(value) | Kind::Literal(value) => (u8::MAX, value.to_string()),
            Kind::Index(index) => (1, self.index(index)),
            Kind::Load(load) => {
                let index = join(load.index.iter().map(|index| self.index(index)), ", ");
                let element = format!("{}[{index}]", self.name(load.tensor));
                match &load.guards[..] {
                    [] => (u8::MAX, element),
                    guards => (0, format!("{element} if {}", self.guards(guards))),
                }
            }
            Kind::InBounds(guards) => (0, self.guards(guards)),
            Kind::Unary(op, a) => call(op, &[a]),
            Kind::Binary(op, a, b) => match infix(*op) {
                Some((operator, precedence)) => {
                    let (a, b) = (self.expr(a, precedence), self.expr(b, precedence + 1));
                    (precedence, format!("{a} {operator} {b}"))
                }
                None => call(op, &[a, b]),
            },
            Kind::Select(condition, a, b) => call(&"select", &[condition, a, b]),
            Kind::Cast(to, a) => call(to, &[a]),
            Kind::Bitcast { to, value, .. } => call(&format!("bitcast[{to}]"), &[value]),
            Kind::Checked { value, .. } => call(&"checked", &[value]),
            Kind::Reduce(reduce) => {
                call(&format!("{}[{}]", reduce.op, ranges(&reduce.vars)), &[&reduce.body])
            }
            Kind::Ordered(ordered) => (u8::MAX, self.ordered(ordered)),
            Kind::Hole(number) => (u8::MAX, format!("hole{number}")),
            Kind::Mistake(message) => (u8::MAX, format!("<{message}>")),
        };
        if precedence < needed { format!("({text})") } else { text }
    }
}

fn infix(op: BinaryOp) -> Option<(&'static str, u8)> {
    Some(match op {
        BinaryOp::Eq => ("==", 1),
        BinaryOp::Lt => ("<", 1),
        BinaryOp::Le => ("<=", 1),
        BinaryOp::Add => ("+", 2),
        BinaryOp::Sub => ("-", 2),
        BinaryOp::Mul => ("*", 3),
        BinaryOp::Div => ("/", 3),
        BinaryOp::Rem => ("%", 3),
        _ => return None,
    })
}
