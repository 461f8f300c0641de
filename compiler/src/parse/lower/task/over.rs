//! Lowers `function[axes](term)`: reductions, positions of extremes, and sorts. Each is a node.

use std::mem;

use super::axes::check_shape;
use super::{Item, TaskLowerer, lengths, renamed};
use crate::dsl::{Expr, Index, Order, Reduction, TensorRef, Var, VarSet};
use crate::parse::diagnostic::Checked;
use crate::parse::lower::scope::Meaning;
use crate::parse::syntax::{Axis, Form, Name, Term};

#[derive(Clone, Copy, PartialEq)]
enum Over {
    Reduce(Reduction),
    Mean,
    Argmax,
    Argmin,
    Argsort(Order),
    Sort(Order),
}

const FUNCTIONS: [(&str, Over); 11] = [
    ("sum", Over::Reduce(Reduction::Sum)),
    ("product", Over::Reduce(Reduction::Product)),
    ("max", Over::Reduce(Reduction::Max)),
    ("min", Over::Reduce(Reduction::Min)),
    ("mean", Over::Mean),
    ("argmax", Over::Argmax),
    ("argmin", Over::Argmin),
    ("sort", Over::Sort(Order::Ascending)),
    ("sort_descending", Over::Sort(Order::Descending)),
    ("argsort", Over::Argsort(Order::Ascending)),
    ("argsort_descending", Over::Argsort(Order::Descending)),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.into_iter().map(|function| function.0)
}

/// A `function[axes](term)` whose term has been lowered.
struct Applied<'s> {
    over: Over,
    function: Name<'s>,
    vars: Vec<Var>,
    term: Expr,
}

impl Over {
    fn named(function: Name) -> Checked<Self> {
        let found = FUNCTIONS.into_iter().find(|entry| entry.0 == function.text);
        found.map(|entry| entry.1).ok_or_else(|| {
            let mistake =
                function.span.mistake(format!("`{function}` is not a reduction or a sort"));
            mistake.suggest(function.text, names())
        })
    }
}

impl<'s> TaskLowerer<'_, 's> {
    /// Adds `value` as the node `name` of `vars`, if it is such a function and nothing more.
    pub(super) fn whole_node(
        &mut self,
        name: &str,
        vars: &[Var],
        value: &Term<'s>,
    ) -> Checked<Option<TensorRef>> {
        let Form::Over { function, axes, term } = &*value.form else { return Ok(None) };
        if matches!(Over::named(*function)?, Over::Mean | Over::Sort(_)) {
            return Ok(None);
        }
        let applied = self.apply_over(*function, axes, term)?;
        self.add_over(name, vars, &applied).map(Some)
    }

    /// Adds a node of the axes that the function depends on, and gives the function's value.
    pub(super) fn inner_node(
        &mut self,
        function: Name<'s>,
        axes: &[Axis<'s>],
        term: &Term<'s>,
    ) -> Checked<Expr> {
        let applied = self.apply_over(function, axes, term)?;
        let name = self.inner_name(match applied.over {
            Over::Mean => "sum",
            Over::Sort(_) => "order",
            _ => function.text,
        });
        // A reduction's own variables are out of sight again by now; a sort's is not.
        let used = applied.term.free().union(VarSet::of(&applied.vars));
        let outer: Vec<_> =
            self.place.vars.iter().copied().filter(|var| used.has(var.id)).collect();
        check_shape(&lengths(&outer), function)?;
        let element = self.add_over(&name, &outer, &applied)?.at(outer);
        Ok(match (applied.over, &applied.vars[..]) {
            (Over::Mean, vars) => element / lengths(vars).iter().product::<usize>() as f64,
            (Over::Sort(_), &[var]) => {
                let position = element.into_checked_index(var.extent.max(1), "a sort's position");
                applied.term.substitute(&[(var, position)])
            }
            _ => element,
        })
    }

    fn apply_over(
        &mut self,
        function: Name<'s>,
        axes: &[Axis<'s>],
        term: &Term<'s>,
    ) -> Checked<Applied<'s>> {
        let over = Over::named(function)?;
        if axes.len() != 1 && !matches!(over, Over::Reduce(_) | Over::Mean) {
            return Err(function.span.mistake(format!("`{function}` runs over exactly one axis")));
        }
        let (vars, lowered) = if matches!(over, Over::Sort(_) | Over::Argsort(_)) {
            let var = self.sorted_axis(function, &axes[0])?;
            // Every key counts, even where the sort's own result is not wanted.
            let conditions = mem::take(&mut self.place.conditions);
            let key = self.element(term)?;
            self.place.conditions = conditions;
            (vec![var], key)
        } else {
            let shape = self.axis_lengths(axes, &[term], &[])?;
            let axes: Vec<_> = axes.iter().collect();
            self.with_axes(&axes, &shape, |this, vars| Ok((vars.to_vec(), this.element(term)?)))?
        };
        let dtype = lowered.dtype();
        let is_defined = match over {
            Over::Reduce(op) => op.combiner().accepts(dtype),
            Over::Mean => dtype.is_float(),
            _ => true,
        };
        if !is_defined {
            let mistake = term.span.mistake(format!("there is no {function} of {dtype}"));
            return Err(mistake.help("cast it, as in `f32(x)`"));
        }
        if matches!(over, Over::Argmax | Over::Argmin) && vars[0].extent == 0 {
            return Err(axes[0].name.span.mistake(format!("an empty axis has no {function}")));
        }
        Ok(Applied { over, function, vars, term: lowered })
    }

    fn sorted_axis(&self, function: Name, axis: &Axis) -> Checked<Var> {
        if self.place.in_step {
            return Err(function.span.mistake("a scan's step cannot sort"));
        }
        match (self.place.scope.get(axis.name), &axis.length) {
            (Ok(Meaning::Item(Item::Axis(var))), None) => Ok(*var),
            _ => Err((axis.name.span.mistake("a sort runs along an axis of its node"))
                .help(format!("write `sorted[i, j] = {function}[j](x[i, j])`"))),
        }
    }

    fn add_over(&mut self, name: &str, outer: &[Var], applied: &Applied) -> Checked<TensorRef> {
        let Applied { over, function, vars, term } = applied;
        let (shape, extents, all) = (lengths(outer), lengths(vars), [outer, vars].concat());
        let over_many = |i: &[Index], k: &[Index]| renamed(term, &all, i.iter().chain(k));
        let over_one = |i: &[Index], k: &Index| renamed(term, &all, i.iter().chain([k]));
        let node = match *over {
            Over::Reduce(op) => self.builder.reduce(name, &shape, op, &extents, over_many),
            Over::Mean => self.builder.reduce(name, &shape, Reduction::Sum, &extents, over_many),
            Over::Argmax => self.builder.argmax(name, &shape, extents[0], over_one),
            Over::Argmin => self.builder.argmin(name, &shape, extents[0], over_one),
            Over::Argsort(order) | Over::Sort(order) => {
                let axis = outer.iter().position(|var| *var == vars[0]).expect("it is in sight");
                self.builder.sort(name, &shape, axis, order, |i| renamed(term, outer, i))
            }
        };
        // Its type must not hang on whether an axis of length 1 left only a cast to store.
        let node = self.builder.stored_as(node, term.dtype());
        self.added(node, function.span)
    }
}
