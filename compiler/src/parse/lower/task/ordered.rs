//! Lowers scans and scatters.

use super::axes::reads;
use super::{Item, TaskLowerer, lengths, renamed};
use crate::dsl::{Expr, Index, Order, STEP, Scalar, TensorRef, Var, compute_type};
use crate::parse::diagnostic::Checked;
use crate::parse::lower::scope::Meaning;
use crate::parse::syntax::{Axis, Form, Name, Node, Operator, Scan, Scatter, Term};

/// The way that a scan runs, if `index` looks one step back or ahead along `axis`.
fn step_order(index: &Term, axis: Name) -> Option<Order> {
    let Form::Operation(operator, sides) = &*index.form else { return None };
    let [from, by] = &sides[..] else { return None };
    let is_step =
        from.as_name()?.text == axis.text && matches!(*by.form, Form::Number(Scalar::Int(1)));
    match operator {
        Operator::Subtract if is_step => Some(Order::Ascending),
        Operator::Add if is_step => Some(Order::Descending),
        _ => None,
    }
}

/// The one axis and direction along which every read of the state takes a step.
fn direction(state: &Node, step: &[&Term]) -> Checked<(usize, Order)> {
    let name = state.name;
    let help =
        format!("read `{name}` at `t - 1` to run forwards along `t`, or `t + 1` to run back");
    let mut shared: Option<Vec<(usize, Order)>> = None;
    for (read, indices) in
        step.iter().flat_map(|term| reads(term)).filter(|r| r.0.text == name.text)
    {
        let steps = (indices.iter().zip(&state.axes).enumerate())
            .filter_map(|(position, (index, axis))| Some((position, step_order(index, axis.name)?)))
            .filter(|step| shared.as_ref().is_none_or(|shared| shared.contains(step)));
        if shared.insert(steps.collect()).is_empty() {
            return Err(read.span.mistake("a scan can read only its previous step").help(help));
        }
    }
    match shared.as_deref() {
        Some(&[only]) => Ok(only),
        Some(_) => Err((name.span.mistake(format!("`{name}` could run along several axes")))
            .help("write the offset on the other axis another way, as in `-1 + j`")),
        None => {
            Err(name.span.mistake(format!("`{name}` never reads its previous step")).help(help))
        }
    }
}

impl<'s> TaskLowerer<'_, 's> {
    pub(super) fn scan(&mut self, scan: &Scan<'s>) -> Checked<()> {
        let (Node { name, axes, .. }, initial) = (&scan.state, &scan.initial);
        let nodes = || scan.locals.iter().chain([&scan.state]);
        let mut terms: Vec<_> = nodes().map(|node| &node.value).collect();
        let (axis, order) = direction(&scan.state, &terms)?;
        terms.push(initial);
        let pending: Vec<_> = nodes().map(|node| node.name.text).collect();
        let shape = self.axis_lengths(axes, &terms, &pending)?;
        let (mut state_axes, mut state_shape) = (axes.iter().collect::<Vec<_>>(), shape.clone());
        state_axes.remove(axis);
        state_shape.remove(axis);

        self.place.node = name.text;
        let first = self.with_axes(&state_axes, &state_shape, |this, _| this.element(initial))?;
        let first_at = |i: &[Index]| renamed(&first, &Var::sequence(0, &state_shape), i);
        let mut outcome = Ok(());
        let node =
            self.builder.scan(name.text, &shape, axis, order, first_at, |builder, _, previous| {
                let state = Item::State { shape: shape.clone(), axis, previous: previous.clone() };
                let position = (axes[axis].name, Var::new(STEP, shape[axis]));
                let mut step = TaskLowerer { builder, place: self.place };
                let next = step.step(scan, state, position, &state_axes, previous);
                next.unwrap_or_else(|mistake| {
                    outcome = Err(mistake);
                    previous.clone()
                })
            });
        outcome.map_err(|mistake| match first.dtype() {
            dtype if dtype.is_float() => mistake,
            dtype => {
                mistake.see(initial.span, format!("this makes `{name}` {dtype}; `0.0` is f32"))
            }
        })?;
        let node = self.added(node, name.span)?;
        self.declare(*name, node)
    }

    /// Adds the nodes of one step, and gives the next state.
    fn step(
        &mut self,
        Scan { state: Node { name, value, .. }, initial, locals }: &Scan<'s>,
        state: Item,
        position: (Name<'s>, Var),
        axes: &[&Axis<'s>],
        previous: &TensorRef,
    ) -> Checked<TensorRef> {
        self.added(previous.clone(), initial.span)?;
        let depth = self.place.scope.depth();
        self.place.scope.declare(*name, Meaning::Item(state))?;
        self.place.scope.declare(position.0, Meaning::Item(Item::Axis(position.1)))?;
        self.place.in_step = true;
        locals.iter().try_for_each(|local| self.node(local))?;
        self.place.node = name.text;
        let next = self.inner_name("next");
        let next =
            self.with_axes(axes, previous.shape(), |this, vars| this.store(&next, vars, value))?;
        self.place.in_step = false;
        self.place.scope.leave(depth);
        let (from, to) = (previous.dtype(), compute_type(next.dtype()));
        if from != to {
            let message = format!("the step gives {to}, but the state starts as {from}");
            return Err(value.span.mistake(message).help(format!("start it `from {to}(…)`")));
        }
        Ok(next)
    }

    pub(super) fn scatter(&mut self, scatter: &Scatter<'s>) -> Checked<()> {
        let Scatter { name, target, combine, update, axes, base: base_name } = scatter;
        self.place.node = name.text;
        let (base, _) = self.tensor(*base_name, target.len())?;
        let dtype = compute_type(base.dtype());
        if let Some(op) = combine.filter(|op| !op.combiner().accepts(dtype)) {
            return Err(base_name.span.mistake(format!("there is no {op} of {dtype}")));
        }
        let mut uses: Vec<_> = target.iter().chain([update]).flat_map(reads).collect();
        uses.push((*base_name, target));
        let shape = self.lengths_from(axes, &uses)?;
        let node = self.with_axes(&axes.iter().collect::<Vec<_>>(), &shape, |this, vars| {
            let index =
                this.checked_indices(*name, &target.iter().collect::<Vec<_>>(), base.shape())?;
            let value = this.value(update)?.beside(dtype, update.span)?;
            if value.dtype() != dtype {
                let message = format!("this is {}, but `{base_name}` is {dtype}", value.dtype());
                return Err(update
                    .span
                    .mistake(message)
                    .help(format!("cast it with `{dtype}(…)`")));
            }
            Ok(this.builder.scatter(name.text, &base, *combine, &lengths(vars), |i| {
                let moved = |index| renamed(&Expr::from(index), vars, i).to_index();
                (index.into_iter().map(moved).collect(), renamed(&value, vars, i))
            }))
        })?;
        let node = self.added(node, name.span)?;
        self.declare(*name, node)
    }
}
