//! Assumes an equation, in the weakest way that makes its two sides the same formula.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Assumptions;
use crate::size::polynomial::{Factor, Polynomial, gcd};

/// The most minima and maxima that are settled for one equation. Each has two sides to try.
const MAX_EXTREMES: usize = 5;
const MAX_STEP: i64 = 1 << 12;
/// The greatest step at which every residue is tried, and not only zero.
const MAX_RESIDUES: i64 = 128;
/// The greatest guess that is tried in search of a root.
const MAX_ROOT: i64 = 1 << 12;

/// The assumption that `gap` is zero.
#[derive(Clone, Copy)]
struct Equation<'a> {
    gap: &'a Polynomial,
    place: &'a str,
    /// Whether a dimension may become a formula of others.
    may_define: bool,
    extremes_left: usize,
}

impl Assumptions {
    /// Assumes that `gap` is zero, if that can hold at the values that the user gave.
    pub(super) fn equate(&self, gap: &Polynomial, place: &str) -> Option<Self> {
        self.solve(Equation { gap, place, may_define: true, extremes_left: MAX_EXTREMES })
    }

    /// The same without relating dimensions, for a size that only has to be some fixed number.
    pub(super) fn pin(&self, gap: &Polynomial, place: &str) -> Option<Self> {
        self.solve(Equation { gap, place, may_define: false, extremes_left: MAX_EXTREMES })
    }

    fn solve(&self, equation: Equation) -> Option<Self> {
        let gap = &self.simplify(equation.gap);
        let is_given = gap.dims().iter().all(|&variable| self.variables[variable].is_given);
        if is_given && self.value_of(gap) != 0 {
            return None;
        }
        if gap.as_constant().is_some() {
            return Some(self.clone());
        }
        let equation = Equation { gap, ..equation };
        if gap.dims().iter().any(|&variable| self.variables[variable].wanted.is_some()) {
            return self.exactly(equation);
        }
        (self.by_definition(equation))
            .or_else(|| self.by_extreme(equation))
            .or_else(|| self.by_multiples(equation))
            .or_else(|| self.by_fixing(equation))
    }

    /// Assumes no more than the equation itself. Anything stronger would be a guess at what a run finds.
    fn exactly(&self, Equation { gap, place, .. }: Equation) -> Option<Self> {
        let last = *gap.dims().last()?;
        let is_linear = gap.split(&Factor::Dim(last)).0.as_constant().is_some();
        let formula = root(gap, last).filter(|it| is_linear && it.as_constant().is_none());
        (formula.and_then(|formula| self.clone().define(last, &formula, place)))
            .or_else(|| self.clone().require(gap, place)?.require(&gap.scaled(-1), place))
    }

    /// Solves for one dimension, or else makes two of them the same, as in `a / 2 = b / 2`.
    fn by_definition(&self, Equation { gap, place, may_define, .. }: Equation) -> Option<Self> {
        let dims = if may_define { gap.dims() } else { BTreeSet::new() };
        let solved = dims.iter().filter_map(|&variable| Some((variable, root(gap, variable)?)));
        let mut formulas: Vec<_> = solved.filter(|it| it.1.as_constant().is_none()).collect();
        if formulas.is_empty() {
            let pairs = dims.iter().flat_map(|&a| dims.iter().map(move |&b| (a, b)));
            let cancels = |&(a, b): &(usize, usize)| {
                a != b
                    && self.simplify(&gap.renumbered(&|it| if it == a { b } else { it }))
                        == 0.into()
            };
            formulas = pairs.filter(cancels).map(|(a, b)| (a, Factor::Dim(b).into())).collect();
        }
        // A sum is better than a difference, which needs a fact to keep it from being negative.
        formulas.sort_by_key(|(variable, formula)| {
            let is_difference = formula.terms().iter().any(|term| term.1 < 0);
            (self.variables[*variable].stays_open, is_difference, Reverse(*variable))
        });
        formulas
            .iter()
            .find_map(|(variable, formula)| self.clone().define(*variable, formula, place))
    }

    /// Decides which operand a minimum or a maximum takes, and solves what is left.
    fn by_extreme(&self, equation: Equation) -> Option<Self> {
        let extremes_left = equation.extremes_left.checked_sub(1)?;
        let difference =
            equation.gap.nested_factors().into_iter().find_map(|factor| match factor {
                Factor::Min(a, b) | Factor::Max(a, b) => Some(a - b),
                _ => None,
            })?;
        let mut sides = [difference.scaled(-1), difference];
        sides.sort_by_key(|side| self.value_of(side) < 0);
        let solve = |side| {
            self.clone()
                .require(side, equation.place)?
                .solve(Equation { extremes_left, ..equation })
        };
        sides.iter().filter_map(solve).min_by_key(|solved| Reverse(solved.open_count()))
    }

    /// Gives dimensions a step, so that the divisions come out even. Each step is then made as
    /// small as it can be.
    fn by_multiples(&self, Equation { gap, place, .. }: Equation) -> Option<Self> {
        let step = Some(period(gap)).filter(|step| (2..=MAX_STEP).contains(step))?;
        let cancels = |stepped: &Self| stepped.simplify(gap) == 0.into();
        let dims = gap.dims();
        let with_guess = |guess: i64| {
            let residue = |it: usize| {
                if self.variables[it].is_given { self.variables[it].value } else { guess }
            };
            let mut steps: Vec<_> = dims.iter().map(|&it| (it, step, residue(it))).collect();
            // A dimension outside every division needs no step, and may not be able to have one.
            steps.retain(|it| {
                gap.factors()
                    .any(|factor| factor.operands().is_some_and(|[a, _]| a.dims().contains(&it.0)))
            });
            self.with_steps(&steps, place).filter(cancels).map(|_| steps)
        };
        let has_guess = dims.iter().any(|&variable| !self.variables[variable].is_given);
        let mut steps =
            (0..if has_guess && step <= MAX_RESIDUES { step } else { 1 }).find_map(with_guess)?;
        for position in 0..steps.len() {
            for smaller in (1..=step).filter(|smaller| step % smaller == 0) {
                steps[position].1 = smaller;
                if self.with_steps(&steps, place).is_some_and(|it| cancels(&it)) {
                    break;
                }
            }
        }
        self.with_steps(&steps, place)
    }

    /// Each entry is a variable, a step, and a value that it must be able to have.
    fn with_steps(&self, steps: &[(usize, i64, i64)], place: &str) -> Option<Self> {
        let mut stepped = self.clone();
        for &(variable, step, value) in steps {
            let variable = &mut stepped.variables[variable];
            let dim = &mut variable.dim;
            let (old, step) = (dim.step, lcm(dim.step, step));
            if (value - dim.residue) % old != 0 {
                return None;
            }
            if step != old {
                (dim.step, dim.residue, variable.step_cause) =
                    (step, value % step, Some(place.into()));
                dim.align();
            }
            if dim.low >= dim.high {
                variable.fixed_by = (dim.low == dim.high).then(|| Some(place.into()))?;
            }
        }
        stepped.with_values_moved()
    }

    /// Fixes one dimension at a root, and solves what is left. One that multiplies the whole
    /// equation, as a batch often does, comes last.
    fn by_fixing(&self, equation: Equation) -> Option<Self> {
        let gap = equation.gap;
        let mut dims: Vec<_> = gap.dims().into_iter().collect();
        let is_common = |variable: &usize| gap.split(&Factor::Dim(*variable)).1 == 0.into();
        if !dims.iter().all(is_common) {
            dims.retain(|variable| !is_common(variable));
        }
        let at_root =
            if self.value_of(gap) == 0 { self.clone() } else { self.at_root(gap, &dims)? };
        let chosen = dims.into_iter().max_by_key(|&it| (!self.variables[it].stays_open, it))?;
        at_root.fix(chosen, Some(equation.place))?.solve(equation)
    }

    /// Moves the guesses among `dims` to where `gap` is zero: all to one value, as an image's sides
    /// would be, or else just one. The roundest root is taken.
    fn at_root(&self, gap: &Polynomial, dims: &[usize]) -> Option<Self> {
        let guesses: Vec<_> =
            dims.iter().copied().filter(|&it| !self.variables[it].is_given).collect();
        let mut groups = [&guesses[..]].into_iter().chain(guesses.chunks(1));
        groups.find_map(|group| {
            let linear = root(gap, *group.first()?).map(|formula| self.value_of(&formula));
            let is_root = |&value: &i64| {
                group.iter().all(|&it| self.variables[it].dim.nearest(value) == value)
                    && gap.at(&|it| {
                        if group.contains(&it) { value } else { self.variables[it].value }
                    }) == 0
            };
            let roots = (0..=MAX_ROOT).chain(linear).filter(is_root);
            let value = roots.max_by_key(|&value| (value > 0, value.trailing_zeros()))?;
            let mut moved = self.clone();
            group.iter().for_each(|&it| moved.variables[it].value = value);
            Some(moved)
        })
    }
}

/// The formula of `variable` that makes `gap` zero, if it can be solved for by an exact division.
fn root(gap: &Polynomial, variable: usize) -> Option<Polynomial> {
    let (scale, rest) = gap.split(&Factor::Dim(variable));
    let (formula, left) = (scale != 0.into()).then(|| rest.scaled(-1).div_rem(&scale))?;
    let is_solved = left == 0.into()
        && !formula.dims().contains(&variable)
        && !scale.dims().contains(&variable);
    is_solved.then_some(formula)
}

/// A step in the dimensions that makes every division in `polynomial` come out even.
fn period(polynomial: &Polynomial) -> i64 {
    let of_factor = |factor: &Factor| match factor {
        Factor::Dim(_) => 1,
        Factor::Div(a, b) => period(a).saturating_mul(b.content()),
        Factor::Min(a, b) | Factor::Max(a, b) => lcm(period(a), period(b)),
    };
    polynomial.factors().map(of_factor).fold(1, lcm)
}

fn lcm(a: i64, b: i64) -> i64 {
    (a / gcd(a, b)).saturating_mul(b)
}
