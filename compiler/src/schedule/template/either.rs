//! A choice between the candidates of two templates for the same work.

use std::fmt;

use super::problem::Problem;
use crate::device::Device;
use crate::size::Size;

#[derive(Clone, PartialEq)]
pub(crate) enum Either<A, B> {
    First(A),
    Second(B),
}

/// The two must have the same extents, and the second may have no candidates.
impl<A: Problem, B: Problem> Problem for (A, B) {
    type Candidate = Either<A::Candidate, B::Candidate>;

    fn extents(&self) -> Vec<Size> {
        self.0.extents()
    }

    fn at(&self, value: &dyn Fn(Size) -> usize) -> Self {
        (self.0.at(value), self.1.at(value))
    }

    fn candidates(&self, device: &Device) -> Vec<Self::Candidate> {
        let first = self.0.candidates(device).into_iter().map(Either::First);
        first.chain(self.1.candidates(device).into_iter().map(Either::Second)).collect()
    }

    fn cost(&self, candidate: &Self::Candidate, device: &Device) -> f64 {
        match candidate {
            Either::First(candidate) => self.0.cost(candidate, device),
            Either::Second(candidate) => self.1.cost(candidate, device),
        }
    }

    fn needs_tuning(&self, candidate: &Self::Candidate, device: &Device) -> bool {
        match candidate {
            Either::First(candidate) => self.0.needs_tuning(candidate, device),
            Either::Second(candidate) => self.1.needs_tuning(candidate, device),
        }
    }
}

impl<A: fmt::Display, B: fmt::Display> fmt::Display for Either<A, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::First(candidate) => candidate.fmt(f),
            Self::Second(candidate) => candidate.fmt(f),
        }
    }
}
