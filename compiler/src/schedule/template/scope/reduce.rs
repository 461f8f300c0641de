//! Emits a reduction as plain loops, for templates that do not compute it themselves.

use super::Scope;
use crate::device::Features;
use crate::dsl::{BinaryOp, Expr, Reduce, Reduction};
use crate::kir::{Type, Val, Variable};
use crate::size::Size;

/// A reduction of at most this many terms, such as a 3 × 3 window, is unrolled.
const UNROLLED_TERMS: usize = 9;
/// An in-order core issues the loads of up to this many terms before it waits for the first.
const TERMS_IN_FLIGHT: usize = 16;
/// The same along an open axis, whose last few terms are then taken one at a time.
const OPEN_TERMS_IN_FLIGHT: usize = 4;
/// A term with more operations than this has enough work to hide the latency of its loads.
const SMALL_TERM: u32 = 32;

impl<'b> Scope<'b> {
    /// Combines `term` into a reduction's `total`.
    pub fn accumulate(&mut self, total: Variable<'b>, op: Reduction, term: &Expr) {
        total.set(match term.as_binary(BinaryOp::Mul) {
            Some((a, b)) if op == Reduction::Sum && term.dtype().is_float() => {
                self.value(a).mul_add(self.value(b), total.get())
            }
            _ => total.get().binary(op.combiner(), self.value(term)),
        });
    }

    /// Each lane has its own total if the reduction `varies` by lane.
    pub(super) fn reduce(&mut self, Reduce { op, vars, body }: &Reduce, varies: bool) -> Val<'b> {
        self.hoist(body, vars);
        let ty = Type::data(body.dtype(), if varies { self.lanes } else { 1 });
        let total = self
            .kernel
            .builder
            .variable(self.kernel.builder.constant(op.identity(body.dtype()), ty));
        let terms = vars.iter().map(|var| var.extent).product::<Size>().known();
        let unroll = terms
            .filter(|&terms| terms <= UNROLLED_TERMS && body.reductions().is_empty())
            .unwrap_or(0);
        let mut add = |mut scope: Self| scope.accumulate(total, *op, body);
        let builder = self.kernel.builder;
        let is_in_order = !self.kernel.has(Features::OUT_OF_ORDER);
        let is_small = body.reductions().is_empty() && !body.exceeds(SMALL_TERM, SMALL_TERM);
        match vars.split_last() {
            Some((&last, outer)) if is_in_order && unroll == 0 && is_small => {
                let divides = |&count: &usize| last.extent.is_multiple_of(count);
                let together = match last.extent.is_open() {
                    true => OPEN_TERMS_IN_FLIGHT,
                    false => (1..=TERMS_IN_FLIGHT).rfind(divides).unwrap_or(1),
                };
                let batches = last.extent / together;
                self.for_each(outer, 0, &mut |scope| {
                    builder.repeat(batches, 0, |batch| {
                        builder.repeat(together, together, |n| {
                            add(scope.with(last, batch * together + n));
                        });
                    });
                    builder.repeat(last.extent % together, 0, |n| {
                        add(scope.with(last, n + batches * together))
                    });
                });
            }
            _ => self.for_each(vars, unroll, &mut add),
        }
        total.get()
    }
}
