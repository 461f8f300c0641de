//! Moves guessed values until every assumption holds at them.

use super::Assumptions;
use crate::size::Polynomial;

/// Enough to halve or double a value across its whole range, and then to walk a short way.
const MAX_LEAPS: usize = 64;
const MAX_MOVES: usize = 1024;

impl Assumptions {
    /// The default guesses, moved into the assumptions. They do not depend on the user's values,
    /// unless no other point is found.
    pub(super) fn examples(&self) -> Vec<i64> {
        let guesses = self.variables.iter().map(|variable| variable.dim.example).collect();
        self.moved(guesses, &|_| true).unwrap_or_else(|| self.values())
    }

    pub(super) fn with_values_moved(mut self) -> Option<Self> {
        let values = self.variables.iter().map(|variable| variable.value).collect();
        let moved = self.moved(values, &|variable| !self.variables[variable].is_given)?;
        self.variables.iter_mut().zip(moved).for_each(|(variable, value)| variable.value = value);
        Some(self)
    }

    /// All the dimensions of a broken fact move together, so that none is pushed to an extreme.
    fn moved(&self, mut point: Vec<i64>, may_move: &dyn Fn(usize) -> bool) -> Option<Vec<i64>> {
        for (position, variable) in self.variables.iter().enumerate() {
            let nearest = variable.dim.nearest(point[position]);
            if variable.definition.is_none() && nearest != point[position] {
                point[position] = may_move(position).then_some(nearest)?;
            }
        }
        // Moving one value at a time does not solve an equation. Only a run can, for what it finds.
        let is_equation = |fact: &Polynomial| {
            fact.dims().last().is_some_and(|&last| self.variables[last].wanted.is_some())
                && self.facts.iter().any(|other| &other.0 + fact == 0.into())
        };
        let facts: Vec<_> = self.facts.iter().filter(|fact| !is_equation(&fact.0)).collect();
        for round in 0..MAX_MOVES {
            let value = |fact, point: &[i64]| self.evaluate(fact, &|variable| point[variable]);
            let Some((fact, _)) = facts.iter().find(|fact| value(&fact.0, &point) < 0) else {
                return Some(point);
            };
            let before = point.clone();
            for variable in fact.dims().into_iter().filter(|&it| may_move(it)) {
                let (dim, own) = (&self.variables[variable].dim, point[variable]);
                let leaps = [own / 2, (own * 2).max(own + dim.step)]
                    .into_iter()
                    .filter(|_| round < MAX_LEAPS);
                let mut trial = point.clone();
                let improves = |&next: &i64| {
                    trial[variable] = next;
                    value(fact, &trial) > value(fact, &point)
                };
                let next = leaps
                    .chain([own - dim.step, own + dim.step])
                    .map(|it| dim.nearest(it))
                    .find(improves);
                point[variable] = next.unwrap_or(own);
            }
            if point == before {
                return None;
            }
        }
        None
    }
}
