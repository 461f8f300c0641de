//! Lowers `function[axes](term)`: a reduction, an argmax, an argmin or a sort. Each becomes a node.

use std::mem;

use super::axes::check_shape;
use super::{Item, TaskLowerer, lengths, substitute};
use crate::dsl::{Expr, Index, Order, Reduction, TensorRef, Var, VarSet};
use crate::parse::diagnostic::ParseResult;
use crate::parse::lower::scope::Binding;
use crate::parse::syntax::{Axis, Name, Term, TermKind};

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
    fn named(function: Name) -> ParseResult<Self> {
        let found = FUNCTIONS.into_iter().find(|entry| entry.0 == function.text);
        found.map(|entry| entry.1).ok_or_else(|| {
            let error = function.span.error(format!("`{function}` is not a reduction or a sort"));
            error.suggest(function.text, names())
        })
    }
}

impl<'s> TaskLowerer<'_, 's> {
    /// If the whole of `value` is such a function, adds it as the node `name` with the axes `vars`.
    pub(super) fn whole_node(
        &mut self,
        name: &str,
        vars: &[Var],
        value: &Term<'s>,
    ) -> ParseResult<Option<TensorRef>> {
        let TermKind::Over { function, axes, term } = &*value.kind else { return Ok(None) };
        if matches!(Over::named(*function)?, Over::Mean | Over::Sort(_)) {
            return Ok(None);
        }
        let applied = self.apply_over(*function, axes, term)?;
        self.add_over(name, vars, &applied).map(Some)
    }

    /// Lowers such a function inside a larger term. It becomes a node of its own, with only the
    /// axes that it depends on, and the result reads that node.
    pub(super) fn inner_node(
        &mut self,
        function: Name<'s>,
        axes: &[Axis<'s>],
        term: &Term<'s>,
    ) -> ParseResult<Expr> {
        let applied = self.apply_over(function, axes, term)?;
        let name = self.inner_name(match applied.over {
            Over::Mean => "sum",
            Over::Sort(_) => "order",
            _ => function.text,
        });
        // A reduction's variables are out of scope again here, but a sort's axis is still in scope.
        let used = applied.term.free().union(VarSet::of(&applied.vars));
        let outer: Vec<_> =
            self.context.vars.iter().copied().filter(|var| used.has(var.id)).collect();
        check_shape(&lengths(&outer), function)?;
        let element = self.add_over(&name, &outer, &applied)?.at(outer);
        Ok(match (applied.over, &applied.vars[..]) {
            (Over::Mean, vars) => element.per(lengths(vars).iter().product()),
            (Over::Sort(_), &[var]) => {
                let position =
                    element.into_checked_index(var.extent.nonzero(), "a sort's position");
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
    ) -> ParseResult<Applied<'s>> {
        let over = Over::named(function)?;
        if axes.len() != 1 && !matches!(over, Over::Reduce(_) | Over::Mean) {
            return Err(function.span.error(format!("`{function}` runs over exactly one axis")));
        }
        let (vars, lowered) = if matches!(over, Over::Sort(_) | Over::Argsort(_)) {
            let var = self.sorted_axis(function, &axes[0])?;
            // Every key affects the order, so keys are checked even where the result is not used.
            let conditions = mem::take(&mut self.context.conditions);
            let key = self.element(term)?;
            self.context.conditions = conditions;
            (vec![var], key)
        } else {
            let shape = self.axis_lengths(axes, &[term], &[])?;
            let axes: Vec<_> = axes.iter().collect();
            self.with_axes(&axes, &shape, |this, vars| Ok((vars.to_vec(), this.element(term)?)))?
        };
        let dtype = lowered.dtype();
        let is_defined = match over {
            _ if dtype.is_narrow() => false,
            Over::Reduce(op) => op.combiner().accepts(dtype),
            Over::Mean => dtype.is_float(),
            _ => true,
        };
        if !is_defined {
            let error = term.span.error(format!("there is no {function} of {dtype}"));
            return Err(error.help("cast it, as in `f32(x)`"));
        }
        if matches!(over, Over::Argmax | Over::Argmin)
            && !function.span.ask(vars[0].extent.at_least(1))?
        {
            return Err(axes[0].name.span.error(format!("an empty axis has no {function}")));
        }
        Ok(Applied { over, function, vars, term: lowered })
    }

    fn sorted_axis(&self, function: Name, axis: &Axis) -> ParseResult<Var> {
        if self.context.step.is_some() {
            return Err(function.span.error("a scan's step cannot sort"));
        }
        match (self.context.scope.get(axis.name), &axis.length) {
            (Ok(Binding::Item(Item::Axis(var))), None) => Ok(*var),
            _ => Err((axis.name.span.error("a sort runs along an axis of its node"))
                .help(format!("write `sorted[i, j] = {function}[j](x[i, j])`"))),
        }
    }

    fn add_over(&mut self, name: &str, outer: &[Var], applied: &Applied) -> ParseResult<TensorRef> {
        let Applied { over, function, vars, term } = applied;
        let (shape, extents, all) = (lengths(outer), lengths(vars), [outer, vars].concat());
        let over_many = |i: &[Index], k: &[Index]| substitute(term, &all, i.iter().chain(k));
        let over_one = |i: &[Index], k: &Index| substitute(term, &all, i.iter().chain([k]));
        let node = match *over {
            Over::Reduce(op) => self.builder.reduce(name, &shape, op, &extents, over_many),
            Over::Mean => self.builder.reduce(name, &shape, Reduction::Sum, &extents, over_many),
            Over::Argmax => self.builder.argmax(name, &shape, extents[0], over_one),
            Over::Argmin => self.builder.argmin(name, &shape, extents[0], over_one),
            Over::Argsort(order) | Over::Sort(order) => {
                let axis = outer.iter().position(|var| *var == vars[0]).expect("it is in scope");
                self.builder.sort(name, &shape, axis, order, |i| substitute(term, outer, i))
            }
        };
        // A reduction over an axis of length 1 simplifies to its term, which may be a cast. That
        // must not change the type that the node is stored in.
        let node = self.builder.stored_as(node, term.dtype());
        self.finish_node(node, function.span)
    }
}
