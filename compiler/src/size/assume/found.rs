//! Dimensions that a run finds, as an import asks for them.
//!
//! All of an attempt's sizes refer to one table of dimensions, so the table cannot grow during it.
//! An attempt that needs another dimension stops, and the next is offered that one too.

use std::collections::BTreeSet;

use super::{Assumptions, Variable, View};
use crate::size::{Dim, Question, Size};

/// Guides schedules, and which way a question is answered first.
const EXAMPLE: i64 = 128;

/// A dimension that an import asks for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wanted {
    /// Where it comes from, for messages. It also tells whether a later attempt wants the same.
    pub origin: String,
    pub low: i64,
    pub high: i64,
    /// Its value for the inputs that the user gave, if that is known.
    pub given: Option<i64>,
}

/// The found dimensions of one attempt, in the order that a run finds them.
#[derive(Default)]
pub(crate) struct FoundDims {
    offered: Vec<(Wanted, Size)>,
    taken: usize,
    missing: Vec<Wanted>,
    /// What attempts have found out about branches and loops. Each entry starts with a number that
    /// stands for one of those.
    pub learned: BTreeSet<[usize; 3]>,
}

impl FoundDims {
    /// The number and the size of each of the next dimensions.
    pub fn take(&mut self, wanted: Vec<Wanted>) -> Result<Vec<(usize, Size)>, Question> {
        let next = &self.offered[self.taken..];
        if !next.iter().map(|it| &it.0).take(wanted.len()).eq(&wanted) {
            self.missing = wanted;
            return Err(Question::Again);
        }
        let taken = (self.taken..).zip(next.iter().map(|it| it.1)).take(wanted.len()).collect();
        self.taken += wanted.len();
        Ok(taken)
    }

    pub fn has_spares(&self) -> bool {
        self.taken < self.offered.len()
    }
}

impl Assumptions {
    /// The variables that are not the inputs' dimensions. They come last.
    pub fn found(&self) -> impl Iterator<Item = (usize, &Wanted)> {
        self.variables.iter().enumerate().filter_map(|(at, it)| Some((at, it.wanted.as_ref()?)))
    }

    pub fn offer(&self, view: &View) -> FoundDims {
        let offered = self.found().map(|(at, wanted)| (wanted.clone(), view.sizes[at])).collect();
        FoundDims { offered, learned: self.learned.clone(), ..FoundDims::default() }
    }

    pub fn without_found(self) -> Self {
        let inputs = self.variables.len() - self.found().count();
        self.truncated(inputs)
    }

    fn truncated(mut self, kept: usize) -> Self {
        self.variables.truncate(kept);
        self.facts.retain(|(fact, _)| fact.dims().last().is_none_or(|&last| last < kept));
        self
    }

    /// Keeps the dimensions that an `attempt` took, and adds those that it lacked.
    pub fn with_found(mut self, attempt: FoundDims) -> Self {
        let kept = self.variables.len() - attempt.offered.len() + attempt.taken;
        self = Self { learned: attempt.learned, ..self.truncated(kept) };
        for (number, wanted) in (attempt.taken..).zip(attempt.missing) {
            let Wanted { low, high, given, .. } = wanted;
            let example = EXAMPLE.clamp(low, high);
            let dim = Dim {
                found: Some(number),
                ..Dim::new(format!("found{number}"), low, high, example)
            };
            let variable = Variable::new(dim, given.unwrap_or(example), given.is_some(), true);
            self.variables.push(Variable { wanted: Some(wanted), ..variable });
        }
        self
    }
}
