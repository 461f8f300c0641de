//! What is assumed about a model's dimensions, and the weakest addition that settles a question.
//!
//! The polynomials here number the dimensions as [`Assumptions::variables`] does. A [`View`] gives
//! the same as sizes, over only the dimensions that are still free.

mod equate;
mod found;
mod point;
mod require;

use std::collections::BTreeSet;

pub(crate) use found::{FoundDims, Wanted};

use super::polynomial::{Factor, Polynomial};
use super::{Dim, OpenDims, Question, Size};

/// A dimension of the inputs, or one that a run finds. It is fixed if its range has one value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Variable {
    /// Its `example` is the default guess, whatever the user gave.
    pub dim: Dim,
    /// A value at which every assumption holds.
    pub value: i64,
    /// Whether the user gave that value. If not, it is a guess, and may move.
    pub is_given: bool,
    /// Whether it should end up open. If not, it is free only so that relations can be found.
    pub stays_open: bool,
    /// Its formula in other dimensions, and the place that needs that.
    pub definition: Option<(Polynomial, String)>,
    /// The places that set the two ends of its range, and its step.
    pub low_cause: Option<String>,
    pub high_cause: Option<String>,
    pub step_cause: Option<String>,
    /// The place that left it only one value.
    pub fixed_by: Option<String>,
    /// What the import asked for, if a run finds it.
    pub wanted: Option<Wanted>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Assumptions {
    pub variables: Vec<Variable>,
    /// Each is assumed not to be negative, because of the place that comes with it.
    facts: Vec<(Polynomial, String)>,
    /// See [`FoundDims::learned`].
    learned: BTreeSet<[usize; 3]>,
}

/// The sizes that one attempt at an import works with.
pub(crate) struct View {
    pub dims: &'static OpenDims,
    /// The variable behind each of `dims`.
    pub free: Vec<usize>,
    /// The size of each variable.
    pub sizes: Vec<Size>,
    /// The facts of `dims`, each with its place.
    pub facts: Vec<(Size, String)>,
}

impl Variable {
    pub fn new(dim: Dim, value: i64, is_given: bool, stays_open: bool) -> Self {
        let (low_cause, high_cause, step_cause, fixed_by) = Default::default();
        Self {
            dim,
            value,
            is_given,
            stays_open,
            definition: None,
            low_cause,
            high_cause,
            step_cause,
            fixed_by,
            wanted: None,
        }
    }

    pub fn is_free(&self) -> bool {
        self.definition.is_none() && self.dim.low < self.dim.high
    }
}

impl View {
    pub fn size(&self, polynomial: &Polynomial) -> Size {
        Size::from_polynomial(polynomial, &|variable| self.sizes[variable])
    }

    fn polynomial(&self, size: Size) -> Polynomial {
        size.polynomial().renumbered(&|dim| self.free[dim])
    }
}

impl Assumptions {
    pub fn new(variables: Vec<Variable>) -> Self {
        Self { variables, ..Self::default() }
    }

    pub fn view(&self) -> View {
        let free: Vec<_> =
            (0..self.variables.len()).filter(|&it| self.variables[it].is_free()).collect();
        let examples = self.examples();
        let (dims, places) = self.open_dims(&free, &|variable| examples[variable]);
        let sizes = (0..self.variables.len()).map(|it| self.size_of(it, dims, &free)).collect();
        let facts =
            dims.facts.iter().map(|fact| Size::new(dims, fact.clone())).zip(places).collect();
        View { dims, free, sizes, facts }
    }

    /// The `free` variables with every fact, and the place of each fact.
    fn open_dims(
        &self,
        free: &[usize],
        example: &dyn Fn(usize) -> i64,
    ) -> (&'static OpenDims, Vec<String>) {
        let dim = |&it: &usize| Dim { example: example(it), ..self.variables[it].dim.clone() };
        // A fact must not be simplified by assuming itself.
        let bare = OpenDims { dims: free.iter().map(dim).collect(), facts: Vec::new() }.interned();
        let sizes = self.facts.iter().map(|(fact, place)| {
            (Size::from_polynomial(fact, &|it| self.size_of(it, bare, free)), place)
        });
        let mut facts: Vec<_> = sizes
            .filter(|it| !it.0.is_at_least(0))
            .map(|(fact, place)| (fact.polynomial(), place.clone()))
            .collect();
        facts.sort();
        let (facts, places) = facts.into_iter().unzip();
        (OpenDims { dims: bare.dims.clone(), facts }.interned(), places)
    }

    fn size_of(&self, variable: usize, dims: &'static OpenDims, free: &[usize]) -> Size {
        match (&self.variables[variable].definition, free.binary_search(&variable)) {
            (Some((formula, _)), _) => {
                Size::from_polynomial(formula, &|it| self.size_of(it, dims, free))
            }
            (None, Ok(position)) => dims.size(position),
            (None, Err(_)) => self.variables[variable].dim.low.into(),
        }
    }

    /// The ways to settle a `question` that was asked at `place` about the sizes of `view`, best
    /// first. Each holds at the values that the user gave.
    pub fn answers(&self, view: &View, question: Question, place: &str) -> Vec<Self> {
        let gap = |a: Size, b: Size| view.polynomial(a - b);
        let at_least = |a: Size, b: Size| self.clone().require(&gap(a, b), place);
        let equal = |a: Size, b: Size| self.equate(&gap(a, b), place);
        let value = |size: Size| self.value_of(&view.polynomial(size));
        let (mut answers, a, b) = match question {
            // No value of the user's says what a run will find.
            Question::Value(size) if size.is_found() => return Vec::new(),
            Question::Again => return Vec::new(),
            Question::Value(size) => {
                (vec![self.pin(&gap(size, value(size).into()), place)], size, size)
            }
            Question::AtMost(a, b) if value(a) <= value(b) => {
                (vec![at_least(b, a), at_least(a, b + 1)], a, b)
            }
            Question::AtMost(a, b) => (vec![at_least(a, b + 1), at_least(b, a)], a, b),
            Question::Broadcast(a, b) => {
                (vec![equal(a, b), equal(a, Size::ONE), equal(b, Size::ONE)], a, b)
            }
            Question::Equal(a, b) => {
                let grows = gap(a, b).terms().first().is_some_and(|term| term.1 > 0);
                let (more, less) =
                    if (value(a), grows) > (value(b), false) { (a, b) } else { (b, a) };
                let (yes, no) = (equal(a, b), at_least(more, less + 1));
                // A test for 0 or 1 is usually a special case, and any other is a requirement.
                let is_special = [a, b].iter().any(|size| matches!(size.as_int(), Some(0 | 1)))
                    && yes.as_ref().is_some_and(|yes| yes.open_count() < self.open_count());
                (if is_special { vec![no, yes] } else { vec![yes, no] }, a, b)
            }
        };
        // Dimensions that will be fixed anyway keep their guesses if they can.
        let mut asked = [a, b].into_iter().flat_map(|size| view.polynomial(size).dims());
        if asked.all(|variable| !self.variables[variable].stays_open) {
            answers.sort_by_key(|answer| {
                answer.as_ref().is_none_or(|it| it.values() != self.values())
            });
        }
        // Nearly any model works on empty tensors, which is no reason to guess that they are.
        let is_vacuous = |answer: &Self| {
            let mut pairs = self.variables.iter().zip(&answer.variables);
            pairs.any(|(old, new)| old.is_free() && !old.is_given && new.dim.high == 0)
                && [a, b].iter().any(|&size| answer.value_of(&view.polynomial(size)) == 0)
        };
        let answers = answers.into_iter().flatten().filter_map(Self::restated);
        let (vacuous, mut answers): (Vec<_>, Vec<_>) =
            answers.filter(|answer| answer != self).partition(is_vacuous);
        // A found size may be a position, such as a loop's round, and 0 is the only one in an axis of 1.
        answers.extend(vacuous.into_iter().filter(|_| a.is_found() || b.is_found()));
        answers
    }

    /// Fixes a free dimension at its value.
    pub fn fix(mut self, variable: usize, place: Option<&str>) -> Option<Self> {
        let Variable { dim, value, fixed_by, .. } = &mut self.variables[variable];
        (dim.low, dim.high, *fixed_by) = (*value, *value, place.map(String::from));
        self.restated()
    }

    /// Fixes every free dimension of the inputs at its value, and forgets the found ones.
    pub fn all_fixed(&self) -> Self {
        let mut variables = self.clone().without_found().variables;
        for Variable { dim, value, .. } in variables.iter_mut().filter(|it| it.is_free()) {
            (dim.low, dim.high) = (*value, *value);
        }
        Self::new(variables)
    }

    /// Makes a free dimension follow `formula`, if the values that the user gave allow that.
    pub fn define(mut self, variable: usize, formula: &Polynomial, place: &str) -> Option<Self> {
        let (formula, old) = (self.simplify(formula), self.variables[variable].clone());
        if formula.dims().contains(&variable)
            || (old.is_given && self.value_of(&formula) != old.value)
        {
            return None;
        }
        formula.dims().into_iter().for_each(|it| self.variables[it].is_given |= old.is_given);
        self.variables[variable].definition = Some((formula.clone(), place.into()));
        self = self.restated()?.require(
            &(&formula - &old.dim.low.into()),
            old.low_cause.as_deref().unwrap_or(place),
        )?;
        match &old.high_cause {
            Some(cause) => self.require(&(&Polynomial::from(old.dim.high) - &formula), cause),
            None => Some(self),
        }
    }

    /// The value of each variable.
    pub fn values(&self) -> Vec<i64> {
        (0..self.variables.len()).map(|it| self.value_of(&Factor::Dim(it).into())).collect()
    }

    fn value_of(&self, polynomial: &Polynomial) -> i64 {
        self.evaluate(polynomial, &|variable| self.variables[variable].value)
    }

    /// `point` gives the value of each variable that has no definition.
    fn evaluate(&self, polynomial: &Polynomial, point: &dyn Fn(usize) -> i64) -> i64 {
        polynomial.at(&|variable| match &self.variables[variable].definition {
            Some((formula, _)) => self.evaluate(formula, point),
            None => point(variable),
        })
    }

    fn open_count(&self) -> usize {
        self.variables.iter().filter(|variable| variable.is_free()).count()
    }

    /// The same value, written in the free variables and in its normal form.
    fn simplify(&self, polynomial: &Polynomial) -> Polynomial {
        // Only the variables that matter take part, since a model may have hundreds.
        let facts = self.facts.iter().map(|fact| &fact.0);
        let mut pending: Vec<_> = facts.chain([polynomial]).flat_map(Polynomial::dims).collect();
        let mut free = BTreeSet::new();
        while let Some(variable) = pending.pop() {
            match &self.variables[variable] {
                Variable { definition: Some((formula, _)), .. } => pending.extend(formula.dims()),
                own => free.extend(own.is_free().then_some(variable)),
            }
        }
        let free = Vec::from_iter(free);
        let example = |it: usize| self.variables[it].dim.nearest(self.variables[it].dim.example);
        let (dims, _) = self.open_dims(&free, &example);
        let size = Size::from_polynomial(polynomial, &|it| self.size_of(it, dims, &free));
        size.polynomial().renumbered(&|dim| free[dim])
    }

    /// Assumes each fact again. One that has lost all its dimensions but one then becomes a range.
    fn restated(mut self) -> Option<Self> {
        let facts = std::mem::take(&mut self.facts);
        facts.iter().try_fold(self, |all, (fact, place)| all.require(fact, place))
    }
}
