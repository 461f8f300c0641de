//! Emits a task's own expressions inside a template's loops.
//!
//! A template binds variables in a [`Scope`] and asks it for values. A value that depends on the
//! lane comes out as a vector. Its loads are contiguous where the offset allows, and gathers elsewhere.

mod memory;
mod reduce;

use std::collections::HashMap;
use std::f64::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use kernym_format::DType;

use super::emitter::Emitter;
use crate::device::Features;
use crate::dsl::{Atom, BinaryOp, Expr, Guard, Index, Kind, UnaryOp, Var, VarSet};
use crate::kir::{Element, Type, Val, math};
use crate::schedule::structure::space::{Assignment, LANE, Strip};
use crate::schedule::structure::{hole, hole_for};
use crate::size::Size;

/// The values of some variables, and the expressions that have been computed under them.
///
/// A variable is always in range. When a tile runs past the end of an axis, the variable is clamped
/// to its last value and the scope is marked as not live. So lane 0 of any load is safe to read.
#[derive(Clone)]
pub(crate) struct Scope<'b> {
    kernel: &'b Emitter<'b>,
    vars: Vec<(u8, Val<'b>)>,
    known: HashMap<Expr, Val<'b>>,
    lanes: usize,
    live: Val<'b>,
    /// The lanes that are inside the axis, if its last vector is not full.
    tail_mask: Option<Val<'b>>,
}

impl<'b> Emitter<'b> {
    /// A scope with no variables.
    pub fn scope(&'b self) -> Scope<'b> {
        let (live, known) = (self.builder.boolean(true), HashMap::new());
        Scope { kernel: self, vars: Vec::new(), known, lanes: 1, live, tail_mask: None }
    }
}

impl<'b> Scope<'b> {
    pub fn with(&self, var: Var, value: Val<'b>) -> Self {
        let mut scope = self.clone();
        scope.known.retain(|expr, _| !expr.free().has(var.id));
        scope.vars.push((var.id, value));
        scope
    }

    /// Binds `var` to `value`, which is below `limit` but perhaps past the variable's extent.
    pub fn with_clamped(&self, var: Var, value: Val<'b>, limit: Size) -> Self {
        if limit.is_at_most(var.extent) {
            return self.with(var, value);
        }
        Self { live: self.live & value.lt(var.extent), ..self.with(var, value.min(var.extent - 1)) }
    }

    /// Stores nothing unless `condition` holds.
    pub fn only_if(&self, condition: Val<'b>) -> Self {
        Self { live: self.live & condition, ..self.clone() }
    }

    /// Moves to vector `step` of `strip`, for expressions that the strip was applied to. The step is
    /// below `limit`.
    pub fn at_vector(&self, strip: Strip, step: Val<'b>, limit: Size) -> Self {
        let Strip { axis, lanes } = strip;
        let mut scope = self.with_clamped(Var::new(axis.id, strip.steps()), step, limit);
        let numbers = self.kernel.builder.lane_numbers(lanes);
        let left = step.like(axis.extent) - scope.var(axis.id) * lanes;
        scope.tail_mask = (!axis.extent.is_multiple_of(lanes))
            .then(|| numbers.to(DType::I32).lt(left.to(DType::I32)));
        scope.lanes = lanes;
        scope.with(Var::new(LANE, lanes), numbers)
    }

    /// The same for a vector that is known to lie wholly inside the axis.
    pub fn at_whole_vector(&self, strip: Strip, step: Val<'b>) -> Self {
        Self { tail_mask: None, ..self.at_vector(strip, step, strip.steps()) }
    }

    /// Leaves a whole vector at most `count` lanes, which is at least one.
    pub fn first_lanes(&self, count: Val<'b>) -> Self {
        let tail_mask = self.var(LANE).to(DType::I32).lt(count.min(self.lanes).to(DType::I32));
        Self { tail_mask: Some(tail_mask), ..self.clone() }
    }

    /// Supplies the value of a reduction that the template computed itself.
    pub fn define(&mut self, expr: &Expr, value: Val<'b>) {
        self.known.insert(expr.clone(), value);
    }

    /// Evaluates `expr` with `value` in its hole.
    pub fn filled(&self, expr: &Expr, value: Val<'b>) -> Val<'b> {
        let mut scope = self.clone();
        scope.define(&hole_for(value.dtype()), value);
        scope.value(expr).splat(self.lanes)
    }

    /// Issues the loads of `expr` now, so that they overlap whatever comes before its use.
    pub fn preload(&mut self, expr: &Expr) {
        self.preload_from(expr, |_| true);
    }

    /// Issues those loads of `expr` that may come before [`Emitter::await_inputs`].
    pub fn preload_weights(&mut self, expr: &Expr) {
        let kernel = self.kernel;
        self.preload_from(expr, |part| match part.kind() {
            Kind::Load(load) => kernel.operand(load.tensor).is_weight,
            kind => !matches!(kind, Kind::Checked { .. }),
        });
    }

    /// Issues the loads that depend on no reduction, and whose parts are all `ready`.
    fn preload_from(&mut self, expr: &Expr, ready: impl Fn(&Expr) -> bool) {
        let is_ready = |part: &&Expr| **part != hole() && part.as_reduce().is_none() && ready(part);
        let bound = VarSet::of(&self.vars.iter().map(|var| Var::new(var.0, 1)).collect::<Vec<_>>());
        let is_bound = |part: &Expr| part.free().without(bound) == VarSet::default();
        let loads =
            expr.parts().into_iter().filter(|part| part.as_load().is_some() && is_bound(part));
        for load in loads.filter(|load| load.parts().iter().all(is_ready)).collect::<Vec<_>>() {
            self.value(load);
        }
    }

    /// `value` in the lanes that exist, and `filler` in the others.
    pub fn or_else(&self, value: Val<'b>, filler: Val<'b>) -> Val<'b> {
        self.wanted().select(value.splat(self.lanes), filler)
    }

    /// A full vector of `expr`, with zeros past the end.
    pub fn padded(&mut self, expr: &Expr) -> Val<'b> {
        let value = self.value(expr);
        self.or_else(value, value.like(0))
    }

    pub fn value(&mut self, expr: &Expr) -> Val<'b> {
        if let Some(&value) = self.known.get(expr) {
            return value;
        }
        let _line = self.kernel.builder.on_line(expr.line());
        let value = match expr.kind() {
            Kind::Const(value) => self.kernel.builder.constant(*value, Type::data(expr.dtype(), 1)),
            Kind::Index(index) => self.index(index).to(DType::I64),
            Kind::Load(load) => self.load(load),
            Kind::InBounds(guards) => self.inside(guards),
            Kind::Unary(op, a) => math::unary(*op, self.value(a)),
            Kind::Binary(BinaryOp::Div, a, b)
                if self.kernel.has(Features::FAST_RECIPROCAL) && is_logistic(a, b) =>
            {
                self.value(a) * math::reciprocal(self.value(b))
            }
            Kind::Binary(BinaryOp::Mul, a, b)
                if self.kernel.has(Features::FAST_EXP2)
                    && self.kernel.writes_halves()
                    && let Some(x) = gelu_operand(a, b) =>
            {
                math::gelu_for_half(self.value(x))
            }
            Kind::Binary(op, a, b) => math::binary(*op, self.value(a), self.value(b)),
            Kind::Select(condition, a, b) => {
                self.value(condition).select(self.value(a), self.value(b))
            }
            Kind::Cast(to, a) => self.value(a).round_to(*to),
            Kind::Bitcast { from, to, value } => self.value(value).reinterpret(*from, *to),
            Kind::Checked { value, bound, fault } => self.checked(value, *bound, fault),
            Kind::Reduce(reduce) => self.reduce(reduce, expr.free().has(LANE)),
            Kind::Literal(_) | Kind::Ordered(_) | Kind::Hole(_) | Kind::Mistake(_) => {
                unreachable!("{expr} has no value")
            }
        };
        self.known.insert(expr.clone(), value);
        value
    }

    pub fn assign(&mut self, assignment: &Assignment) {
        let value = self.value(&assignment.value);
        self.store(&assignment.place, value);
    }

    /// Stores a template's result, after its epilogue.
    pub fn finish(&mut self, result: &Assignment, value: Val<'b>) {
        self.store(&result.place, self.filled(&result.value, value));
    }

    pub fn is_live(&self) -> Val<'b> {
        self.live
    }

    /// Computes the reductions of `expr` that depend on none of `vars`, ahead of a loop over them.
    pub fn hoist(&mut self, expr: &Expr, vars: &[Var]) {
        for part in expr
            .outer_reductions()
            .into_iter()
            .filter(|part| !part.free().intersects(VarSet::of(vars)))
        {
            self.value(part);
        }
    }

    /// Runs `body` for each value of `vars`.
    pub fn for_each(&self, vars: &[Var], unroll: usize, body: &mut dyn FnMut(Self)) {
        match vars {
            [] => body(self.clone()),
            [var, inner @ ..] => self.kernel.builder.repeat(var.extent, unroll, |value| {
                self.with(*var, value).for_each(inner, unroll, body);
            }),
        }
    }

    /// Runs `body` for each vector of `strip`, with its step. Only the last may need a mask.
    pub fn for_each_vector(&self, strip: Strip, body: &mut dyn FnMut(Self, Val<'b>)) {
        let (builder, whole) = (self.kernel.builder, strip.axis.extent / strip.lanes);
        builder.repeat(whole, 0, |step| body(self.at_whole_vector(strip, step), step));
        let (last, is_cut) =
            (builder.index(whole), builder.index(strip.axis.extent % strip.lanes).gt(0));
        builder.when(is_cut, || body(self.at_vector(strip, last, strip.steps()), last));
    }

    fn wanted(&self) -> Val<'b> {
        self.tail_mask.map_or(self.live, |tail_mask| tail_mask & self.live)
    }

    fn var(&self, id: u8) -> Val<'b> {
        self.vars
            .iter()
            .rfind(|binding| binding.0 == id)
            .expect("the template binds every variable")
            .1
    }

    pub fn index(&mut self, index: &Index) -> Val<'b> {
        let (varying, uniform): (Vec<_>, Vec<_>) =
            index.terms().iter().partition(|term| term.0.free().has(LANE));
        let mut sum = self.kernel.builder.index(0);
        for (atom, factor) in uniform.into_iter().chain(varying) {
            sum = sum + self.atom(atom) * *factor;
        }
        sum + index.constant()
    }

    fn atom(&mut self, atom: &Atom) -> Val<'b> {
        match atom {
            Atom::Var(var) => self.var(var.id),
            Atom::Data(value, _) => self.value(value).cast(Element::Index),
            Atom::Div(inner, by) | Atom::Mod(inner, by) => {
                // The machine's division is unsigned, so the dividend is first made positive.
                let shift = -(inner.range().0.min(0) / by);
                let (dividend, by) = (self.index(&(inner + shift * by)), *by);
                if matches!(atom, Atom::Mod(..)) { dividend % by } else { dividend / by - shift }
            }
        }
    }

    fn inside(&mut self, guards: &[Guard]) -> Val<'b> {
        let all = self.kernel.builder.boolean(true);
        guards.iter().fold(all, |all, guard| all & self.index(&guard.index).lt(guard.bound))
    }

    fn checked(&mut self, value: &Expr, bound: Size, fault: &Arc<str>) -> Val<'b> {
        let value = self.value(value);
        let in_range = value.to(DType::U64).lt(bound);
        let wanted = if value.lanes() == 1 { self.live } else { self.wanted() };
        self.kernel.raise_if((wanted & !in_range).fold_lanes(|a, b| a | b), fault);
        in_range.select(value, 0)
    }
}

/// Whether the quotient is a sigmoid or a SiLU in `f32`. The divisor is then at least 1, and a
/// fast reciprocal flushes to zero only where the quotient is below 1e-35.
fn is_logistic(dividend: &Expr, divisor: &Expr) -> bool {
    let is_one = |expr: &Expr| expr.as_const().is_some_and(|value| value.float() == 1.0);
    let Some((a, b)) = divisor.as_binary(BinaryOp::Add) else { return false };
    divisor.dtype() == DType::F32
        && [(a, b), (b, a)].into_iter().any(|(power, one)| match power.kind() {
            Kind::Unary(UnaryOp::Exp, exponent) if is_one(one) => {
                is_one(dividend) || *exponent == -dividend
            }
            _ => false,
        })
}

/// The `x` of which the product of `half` and `gate` is the GELU, if that is in `f32`.
fn gelu_operand<'e>(half: &'e Expr, gate: &Expr) -> Option<&'e Expr> {
    let (x, _) = half.as_binary(BinaryOp::Mul).filter(|(x, _)| x.dtype() == DType::F32)?;
    (*half == x * 0.5 && *gate == (x * -FRAC_1_SQRT_2).unary(UnaryOp::Erfc)).then_some(x)
}
