//! The map template on the CPU.

use std::fmt;

use kernym_format::DType;

use super::interior::Interior;
use super::requantise;
use crate::dsl::{Expr, Kind, TensorId, VarSet};
use crate::schedule::common::map::{Elements, Vectors};
use crate::schedule::structure::space::{Assignment, LANE, Strip, lanes_for};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::threads;
use crate::schedule::template::{Built, Emitter, Request, Scope, Template};

/// With more pieces in a concatenation, narrower vectors cost less than gathers.
const MAX_GATHERED_PIECES: usize = 16;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Map(Vectors);

pub(super) fn build_scalar(request: &mut Request) -> Built {
    Ok(Box::new(Map(Vectors::scalar(request)?)))
}

pub(super) fn build(request: &mut Request) -> Built {
    let mut elements = Elements::of(request)?;
    // A depthwise convolution is an integer product that no tile suits.
    if elements.assignment.value.reductions().iter().any(|sum| sum.dtype() == DType::I32) {
        elements.assignment.value = requantise::simplified(&elements.assignment.value);
    }
    let (value, length) = (&elements.assignment.value, elements.row_length());
    let lanes = lanes_for(elements.count(), request.device.lanes);
    let is_contiguous = elements.is_contiguous(lanes);
    let reduces = !value.reductions().is_empty()
        && elements.innermost().is_some_and(|axis| Strip::new(axis, lanes).is_contiguous(value));
    // Going by rows lets a window's addresses and padding tests be computed once for each pixel.
    let by_rows = (!is_contiguous || (reduces && length.is_multiple_of(lanes)))
        && length.example() >= lanes / 2;

    // Each step of a reduction waits for the one before, and a concatenation waits for its choice
    // of a piece. Taking several registers at a time hides that latency.
    let concatenates = is_contiguous && matches!(value.kind(), Kind::Select(..));
    let (flat, flat_value) = elements.flattened();
    let in_vectors = |lanes| Strip::new(flat, lanes).apply(&flat_value);
    let suits = |&wide: &usize| {
        (reduces || concatenates)
            && length.is_multiple_of(wide)
            && (!concatenates || last_piece(&in_vectors(wide)).is_some())
    };
    let mut lanes = [4 * lanes, 2 * lanes].into_iter().find(suits).unwrap_or(lanes);

    // A vector that may straddle two pieces has to gather from every piece.
    if piece_conditions(&flat_value).count() > MAX_GATHERED_PIECES && elements.serial.is_empty() {
        while lanes > 1 && piece_conditions(&in_vectors(lanes)).any(|test| test.free().has(LANE)) {
            lanes /= 2;
        }
        return Ok(Box::new(Map(elements.vectorise(lanes, false))));
    }
    Ok(Box::new(Map(elements.vectorise(lanes, by_rows))))
}

impl Template for Map {
    fn reads(&self) -> Vec<TensorId> {
        self.0.reads()
    }

    fn can_share_launch(&self) -> bool {
        true
    }

    /// Goes row by row, so that a row's addresses and its tests for padding are made once.
    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, Self(vectors)) = (kernel.builder, self);
        let Assignment { place, value } = &vectors.assignment;
        let repeats: usize = vectors.serial.iter().map(|axis| axis.extent.example()).product();
        let (size, work) = (
            [vectors.row.extent, vectors.strip.steps()],
            threads::work(value).saturating_mul(repeats),
        );
        threads::for_each_row(builder, size, work, |row, first, end| {
            let mut scope = kernel.scope().with(vectors.row, row);
            let interior = Interior::of(value, VarSet::of(&[vectors.row]));
            let is_interior = interior.as_ref().map(|interior| scope.value(&interior.holds));
            let sweep = |value: &Expr| {
                builder.for_range(first, end, |step| {
                    vectors.for_each(&scope, step, value, &mut |scope| assign(scope, place, value));
                });
            };
            let Some((interior, is_interior)) = interior.zip(is_interior) else {
                return sweep(value);
            };
            builder.when(is_interior, || sweep(&interior.value));
            builder.when(!is_interior, || sweep(value));
        })
    }
}

/// If `value` is a concatenation, the condition for each of its pieces.
fn piece_conditions(value: &Expr) -> impl Iterator<Item = &Expr> {
    let choices = value.parts_within(&|part| matches!(part.kind(), Kind::Select(..)));
    choices.into_iter().filter(|part| matches!(part.kind(), Kind::InBounds(_)))
}

/// Splits a concatenation whose vectors each lie within one piece. Gives the test for the last
/// piece, the value of that piece, and the value of the others.
fn last_piece(value: &Expr) -> Option<[&Expr; 3]> {
    let Kind::Select(condition, last, others) = value.kind() else { return None };
    let is_uniform = matches!(condition.kind(), Kind::InBounds(_)) && !condition.free().has(LANE);
    is_uniform.then_some([condition, last, others])
}

/// Stores `value`. For a concatenation, it branches so that only the wanted piece is computed.
fn assign(mut scope: Scope, place: &Expr, value: &Expr) {
    let Some([condition, last, others]) = last_piece(value) else {
        let value = scope.value(value);
        return scope.store(place, value);
    };
    let inside = scope.value(condition);
    for (holds, value) in [(inside, last), (!inside, others)] {
        inside.builder.when(holds, || assign(scope.clone(), place, value));
    }
}

impl fmt::Display for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
