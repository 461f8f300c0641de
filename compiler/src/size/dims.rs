//! The dimensions that a model leaves open, and what is assumed about them.

use super::polynomial::{Factor, Polynomial};
use super::{Size, intern};

/// The largest value of a dimension for which no range was given.
pub(crate) const MAX_DIM: i64 = i32::MAX as i64;

/// A dimension whose size is given with each call, or found during it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dim {
    pub name: String,
    /// The range, with both ends included. Only a found dimension can be negative.
    pub low: i64,
    pub high: i64,
    /// It is `residue` more than a multiple of `step`, and so are both ends of its range.
    pub step: i64,
    pub residue: i64,
    /// A typical value. It guides choices, and never decides a result.
    pub example: i64,
    /// If a run finds it, its number among those. They follow the inputs' dimensions, in that order.
    pub found: Option<usize>,
}

impl Dim {
    pub fn new(name: impl Into<String>, low: i64, high: i64, example: i64) -> Self {
        Self { name: name.into(), low, high, step: 1, residue: 0, example, found: None }
    }

    /// The nearest value that it may have, below `value` if there is one.
    pub(super) fn nearest(&self, value: i64) -> i64 {
        (value - (value - self.residue).rem_euclid(self.step)).min(self.high).max(self.low)
    }

    /// Moves the ends of its range inwards to values that it may have.
    pub(crate) fn align(&mut self) {
        self.low += (self.residue - self.low).rem_euclid(self.step);
        self.high -= (self.high - self.residue).rem_euclid(self.step);
    }
}

/// What every open [`Size`] of one model refers to. The runtime checks all of it at each call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct OpenDims {
    pub dims: Vec<Dim>,
    /// Each of these is assumed not to be negative.
    pub facts: Vec<Polynomial>,
}

impl OpenDims {
    /// The shared copy of it, which sizes can refer to.
    pub fn interned(self) -> &'static Self {
        static ALL: intern::Table<OpenDims> = intern::Table::new();
        ALL.get(self)
    }

    /// The dimension at `position` as the caller gives it, before it is known to be a multiple.
    pub fn plain(&'static self, position: usize) -> Size {
        Size::new(self, Factor::Dim(position).into())
    }

    /// The size of the dimension at `position`. A multiple of 8 is written `8 * (dim / 8)`.
    pub fn size(&'static self, position: usize) -> Size {
        match self.dims[position] {
            Dim { low, high, .. } if low == high => low.into(),
            Dim { step: 1, .. } => self.plain(position),
            Dim { step, residue, .. } => {
                Size::new(self, Factor::Div(Factor::Dim(position).into(), step.into()).into())
                    * step
                    + residue
            }
        }
    }
}
