//! The map template on the GPU: a thread for each element, or for each vector of four.

use std::fmt;

use crate::dsl::TensorId;
use crate::schedule::common::map::{Elements, Vectors};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::{Built, Emitter, Request, Template, launch};

/// Four `f32` are the widest access that one thread can make.
const LANES: usize = 4;
/// With fewer elements than this, the GPU has idle threads and gains nothing from vectors.
const MIN_VECTORISED: usize = 1 << 14;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Map(Vectors);

pub(super) fn build_scalar(request: &mut Request) -> Built {
    Ok(Box::new(Map(Vectors::scalar(request)?)))
}

pub(super) fn build(request: &mut Request) -> Built {
    let elements = Elements::of(request)?;
    let is_wide = !elements.count().is_less_than(MIN_VECTORISED)
        && elements.row_length().is_multiple_of(LANES);
    let lanes = if is_wide { LANES } else { 1 };
    let by_rows = !elements.is_contiguous(lanes);
    Ok(Box::new(Map(elements.vectorise(lanes, by_rows))))
}

impl Template for Map {
    fn reads(&self) -> Vec<TensorId> {
        self.0.reads()
    }

    fn can_share_launch(&self) -> bool {
        true
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let Vectors { assignment, row, strip, .. } = &self.0;
        let steps = strip.steps();
        launch::for_each(kernel.builder, row.extent * steps, 1, 0, |number, _| {
            let step = if row.extent == 1 { number } else { number % steps };
            let scope = kernel.scope().with(*row, number / steps);
            self.0.for_each(&scope, step, &assignment.value, &mut |mut scope| {
                scope.assign(assignment)
            });
        })
    }
}

impl fmt::Display for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
