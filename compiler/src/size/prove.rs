//! Proves that a polynomial is not negative. It is sound, but may fail on a true claim.
//!
//! Each step replaces a factor by one of its bounds, or subtracts a multiple of a fact, until only
//! plain dimensions are left. With each dimension counted from its lowest value, the claim then
//! holds if no coefficient is negative.

use std::cell::Cell;

use super::dims::{Dim, OpenDims};
use super::polynomial::{Factor, Polynomial};

/// The steps that one proof may take. It is a count and not a time, so that every machine gives up
/// on the same claims.
const MAX_STEPS: usize = 400;
/// Coefficients saturate, so a polynomial with one this large may not be what it should.
const MAX_COEFFICIENT: u64 = 1 << 62;
/// Bounds on quotients are too loose at small values, so this many are tried one by one.
const SMALL_VALUES: i64 = 128;

struct Prover<'a> {
    dims: &'a OpenDims,
    /// For each fact, its last dimension if that is a found one.
    last_found: &'a [Option<usize>],
    steps_left: Cell<usize>,
}

pub(super) fn is_nonnegative(claim: &Polynomial, dims: &OpenDims) -> bool {
    // Exporters write `i64::MAX` for "to the end". A lesser constant only makes the claim stronger.
    let excess = claim.constant().saturating_sub(MAX_COEFFICIENT as i64 / 2).max(0);
    let claim = &(claim - &excess.into());
    let last =
        |fact: &Polynomial| fact.dims().pop_last().filter(|&it| dims.dims[it].found.is_some());
    let last_found = &Vec::from_iter(dims.facts.iter().map(last));
    let proves =
        |dims| Prover { dims, last_found, steps_left: Cell::new(MAX_STEPS) }.holds(claim, 0);
    proves(dims) || without_small_values(claim, dims).as_ref().is_some_and(proves)
}

/// For a claim about quotients of one dimension that holds at its lowest values, the rest of them.
fn without_small_values(claim: &Polynomial, dims: &OpenDims) -> Option<OpenDims> {
    let [dim] = Vec::from_iter(claim.dims())[..] else { return None };
    let Dim { low, high, step, example, .. } = dims.dims[dim];
    let next = (low + SMALL_VALUES * step).min(high);
    let mut small = (low..next).step_by(step as usize);
    if claim.outermost_factor().is_none()
        || claim.at(&|_| high) < 0
        || small.any(|value| claim.at(&|_| value) < 0)
    {
        return None;
    }
    let mut rest = dims.clone();
    (rest.dims[dim].low, rest.dims[dim].example) = (next, example.max(next));
    Some(rest)
}

impl Prover<'_> {
    /// The facts before `first_fact` are not tried, so that each set of facts is tried once.
    fn holds(&self, claim: &Polynomial, first_fact: usize) -> bool {
        if let Some(constant) = claim.as_constant() {
            return constant >= 0;
        }
        if self.steps_left.get() == 0 || is_saturated(claim) || self.has_counterexample(claim) {
            return false;
        }
        self.steps_left.set(self.steps_left.get() - 1);
        self.interval(claim).is_some_and(|(low, _)| low >= 0)
            || self.holds_by_coefficients(claim)
            || (first_fact..self.dims.facts.len()).any(|fact| self.holds_by_fact(claim, fact))
            || match claim.outermost_factor() {
                Some(factor) => self.holds_by_bounds(claim, factor, first_fact),
                None => self.holds_by_range(claim),
            }
    }

    /// Most false claims fail at the example or at the lowest values, which saves the search.
    fn has_counterexample(&self, claim: &Polynomial) -> bool {
        let OpenDims { dims, facts } = self.dims;
        let points: [&dyn Fn(usize) -> i64; 2] = [&|dim| dims[dim].example, &|dim| dims[dim].low];
        points.iter().any(|at| claim.at(at) < 0 && facts.iter().all(|fact| fact.at(at) >= 0))
    }

    /// Bounds on its value, from bounds on each factor alone. There are none if they overflow.
    fn interval(&self, polynomial: &Polynomial) -> Option<(i128, i128)> {
        polynomial.terms().iter().try_fold((0i128, 0i128), |sum, (monomial, scale)| {
            let first = (i128::from(*scale), i128::from(*scale));
            let (low, high) = monomial.factors().iter().try_fold(first, |(a, b), factor| {
                let (c, d) = self.factor_interval(factor)?;
                let corners =
                    [a.checked_mul(c)?, a.checked_mul(d)?, b.checked_mul(c)?, b.checked_mul(d)?];
                Some((*corners.iter().min()?, *corners.iter().max()?))
            })?;
            Some((sum.0.checked_add(low)?, sum.1.checked_add(high)?))
        })
    }

    fn factor_interval(&self, factor: &Factor) -> Option<(i128, i128)> {
        let both = |a, b| self.interval(a).zip(self.interval(b));
        match factor {
            Factor::Dim(dim) => {
                Some((self.dims.dims[*dim].low.into(), self.dims.dims[*dim].high.into()))
            }
            Factor::Min(a, b) => both(a, b).map(|(a, b)| (a.0.min(b.0), a.1.min(b.1))),
            Factor::Max(a, b) => both(a, b).map(|(a, b)| (a.0.max(b.0), a.1.max(b.1))),
            Factor::Div(a, b) => {
                let ((low, high), (least, most)) =
                    both(a, b).filter(|(_, divisor)| divisor.0 > 0)?;
                Some((
                    low.div_euclid(least).min(low.div_euclid(most)),
                    high.div_euclid(least).max(high.div_euclid(most)),
                ))
            }
        }
    }

    fn holds_by_coefficients(&self, claim: &Polynomial) -> bool {
        // Each factor is counted from its lowest value, if that is known not to be negative.
        let shifted = claim.map(&|factor| {
            let low = self.factor_interval(factor).and_then(|(low, _)| i64::try_from(low).ok());
            let (low, alone) = (low.unwrap_or(0).max(0), Polynomial::from(factor.clone()));
            // A count of windows along one axis can be proved positive by itself.
            let is_positive = || {
                let is_part = factor.operands().is_some()
                    && alone.dims().len() == 1
                    && claim.dims().len() > 1;
                is_part
                    && is_nonnegative(
                        &(&alone - &1.into()),
                        &OpenDims { dims: self.dims.dims.clone(), facts: Vec::new() },
                    )
            };
            &alone + &low.max((low == 0 && is_positive()).into()).into()
        });
        !is_saturated(&shifted)
            && shifted.terms().iter().all(|term| term.1 > 0)
            && shifted.factors().all(|factor| self.is_nonnegative_factor(factor))
    }

    fn is_nonnegative_factor(&self, factor: &Factor) -> bool {
        match factor {
            Factor::Dim(dim) => self.dims.dims[*dim].low >= 0,
            Factor::Div(dividend, _) => self.holds(dividend, 0),
            Factor::Min(a, b) => self.holds(a, 0) && self.holds(b, 0),
            Factor::Max(a, b) => self.holds(a, 0) || self.holds(b, 0),
        }
    }

    /// With `claim = multiple * fact + rest`, it is enough that the other two are not negative.
    fn holds_by_fact(&self, claim: &Polynomial, fact: usize) -> bool {
        let Some(known) = self.dims.facts.get(fact).filter(|it| it.as_constant().is_none()) else {
            return false;
        };
        // A run checks such a fact only when it finds its last size, so earlier sizes must not rely on it.
        if let Some(last) = self.last_found[fact]
            && !claim.dims().contains(&last)
        {
            return false;
        }
        let (multiple, rest) = claim.div_rem(known);
        (multiple != 0.into() && self.holds(&multiple, fact + 1) && self.holds(&rest, fact + 1))
            || (multiple != 1.into()
                && known.factors().all(|factor| claim.factors().any(|own| own == factor))
                && self.holds(&(claim - known), fact + 1))
    }

    /// Replaces `factor` by its lower bound if it adds to the claim, and by its upper bound if it
    /// takes away.
    fn holds_by_bounds(&self, claim: &Polynomial, factor: &Factor, first_fact: usize) -> bool {
        let (scale, rest) = claim.split(factor);
        let holds = |claim: &Polynomial| self.holds(claim, first_fact);
        let with = |value: &Polynomial| holds(&(&(&scale * value) + &rest));
        let (adds, takes) = (|| self.holds(&scale, 0), || self.holds(&scale.scaled(-1), 0));
        match factor {
            // A minimum or a maximum is one of its operands.
            Factor::Min(a, b) | Factor::Max(a, b) => match (with(a), with(b)) {
                (true, true) => true,
                (false, false) => false,
                _ if matches!(factor, Factor::Min(..)) => takes(),
                _ => adds(),
            },
            Factor::Div(dividend, divisor) => match divisor.as_constant() {
                // `divisor * factor` is at most `dividend`, and less than `divisor` below it. The
                // claim is an integer, so `divisor` times the claim only has to exceed `-divisor`.
                Some(divisor) => {
                    let times = |bound: &Polynomial| {
                        holds(
                            &(&(&(&scale * bound) + &rest.scaled(divisor)) + &(divisor - 1).into()),
                        )
                    };
                    (adds() && times(&(dividend - &(divisor - 1).into())))
                        || (takes() && times(dividend))
                }
                None => {
                    self.holds(dividend, 0)
                        && ((adds() && with(&0.into())) || (takes() && with(dividend)))
                }
            },
            Factor::Dim(_) => false,
        }
    }

    /// A polynomial that is linear in a dimension is least at one end of that dimension's range.
    fn holds_by_range(&self, claim: &Polynomial) -> bool {
        let taken = claim.terms().iter().filter(|term| term.1 < 0).flat_map(|it| it.0.factors());
        let Some(factor @ Factor::Dim(dim)) = taken.into_iter().next() else { return false };
        let ((scale, rest), dim) = (claim.split(factor), &self.dims.dims[*dim]);
        let at = |value| self.holds(&(&scale.scaled(value) + &rest), self.dims.facts.len());
        at(dim.high) && at(dim.low)
    }
}

fn is_saturated(polynomial: &Polynomial) -> bool {
    polynomial.terms().iter().any(|term| term.1.unsigned_abs() >= MAX_COEFFICIENT)
}
