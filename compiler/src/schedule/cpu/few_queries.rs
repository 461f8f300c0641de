//! Attention's two products for a few queries, as in a decoder's step.
//!
//! Packing a head would take longer than so few rows take to multiply it. So each key and each value
//! is read once, where it is, for all the queries of the heads that share it.

use kernym_format::DType::F32;

use super::scratch::CACHE_LINE;
use crate::dsl::Expr;
use crate::kir::{Builder, Val};
use crate::schedule::structure::Attention;
use crate::schedule::structure::space::Strip;
use crate::schedule::template::Scope;
use crate::size::Size;

/// The most query heads that share a key in the usual models.
pub(super) const FEW_QUERIES: usize = 8;
/// How many keys ahead to fetch.
const PREFETCH_KEYS: usize = 16;
/// So many values stay in L1 while each row passes over them.
const BLOCK_KEYS: usize = 16;
/// How many vectors of a query's weighted sum are in registers at once.
const SUMS: usize = 8;

/// Rows of `f32` in scratch memory, and the distance between them.
pub(super) type Rows<'b> = (Val<'b>, Size);

pub(super) struct FewQueries<'a> {
    shape: &'a Attention,
    depths: Strip,
    columns: Strip,
}

impl<'a> FewQueries<'a> {
    /// None if there are always more queries, or if keys or values would have to be gathered.
    pub fn new(shape: &'a Attention, lanes: usize) -> Option<Self> {
        let [depths, columns] = [shape.depth, shape.column].map(|axis| Strip::new(axis, lanes));
        let suits = !shape.row.extent.is_at_least(FEW_QUERIES + 1)
            && !columns.axis.extent.is_open()
            && depths.is_contiguous(&shape.keys)
            && columns.is_contiguous(&shape.values);
        suits.then_some(Self { shape, depths, columns })
    }

    /// Writes the products of this many `rows` of `queries` with the keys `first..end`. Meanwhile it
    /// fetches those keys' values.
    pub fn scores<'b>(
        &self,
        scope: &Scope<'b>,
        (rows, [first, end]): (Val<'b>, [Val<'b>; 2]),
        (queries, query_pitch): Rows<'b>,
        (scores, score_pitch): Rows<'b>,
    ) {
        let (builder, Attention { key, keys, values, .. }) = (rows.builder, self.shape);
        let (factor, lanes) = (self.depths.apply(keys), self.depths.lanes);
        builder.for_range(first, end, |number| {
            let later = (number + PREFETCH_KEYS).min(key.extent - 1);
            prefetch(builder, &scope.with(*key, later), keys, self.depths);
            let scope = scope.with(*key, number);
            prefetch(builder, &scope, values, self.columns);
            let steps = self.depths.steps();
            let vector =
                |at| scope.at_vector(self.depths, builder.index(at), steps).padded(&factor);
            let vectors = Vec::from_iter((0..steps.get()).map(vector));
            builder.for_range(builder.index(0), rows, |row| {
                let query =
                    |at| queries.offset(row * query_pitch + at * lanes, F32).read(F32, lanes);
                let add = |sum, (at, &vector)| query(at).mul_add(vector, sum);
                let sum = vectors.iter().enumerate().fold(builder.float(0.0, lanes), add);
                scores.offset(row * score_pitch + number, F32).write(sum.fold_lanes(|a, b| a + b));
            });
        });
    }

    /// Writes, for each of `rows`, the sum of the values `first..end` times their `weights`.
    pub fn weighted_sums<'b>(
        &self,
        scope: &Scope<'b>,
        (rows, [first, end]): (Val<'b>, [Val<'b>; 2]),
        (weights, weight_pitch): Rows<'b>,
        (outputs, output_pitch): Rows<'b>,
    ) {
        let (builder, lanes, steps) = (rows.builder, self.columns.lanes, self.columns.steps());
        let (factor, zero) = (self.columns.apply(&self.shape.values), builder.float(0.0, lanes));
        builder.for_range(builder.index(0), rows * (output_pitch / lanes), |vector| {
            outputs.offset(vector * lanes, F32).write(zero);
        });
        let blocks = (end - first + (BLOCK_KEYS - 1)) / BLOCK_KEYS;
        builder.for_range(builder.index(0), blocks, |block| {
            let first = first + block * BLOCK_KEYS;
            builder.for_range(builder.index(0), rows, |row| {
                for vectors in Vec::from_iter(0..steps.get()).chunks(SUMS) {
                    let place = |at| outputs.offset(row * output_pitch + at * lanes, F32);
                    let sum = |&at| (at, builder.variable(place(at).read(F32, lanes)));
                    let sums = Vec::from_iter(vectors.iter().map(sum));
                    builder.for_range(first, end.min(first + BLOCK_KEYS), |key| {
                        let weight = weights.offset(row * weight_pitch + key, F32).read(F32, 1);
                        let scope = scope.with(self.shape.key, key);
                        for &(at, sum) in &sums {
                            let mut scope = scope.at_vector(self.columns, builder.index(at), steps);
                            sum.set(weight.mul_add(scope.padded(&factor), sum.get()));
                        }
                    });
                    sums.iter().for_each(|&(at, sum)| place(at).write(sum.get()));
                }
            });
        });
    }
}

/// Fetches what `factor` reads along `strip`.
fn prefetch<'b>(builder: &'b Builder, scope: &Scope<'b>, factor: &Expr, strip: Strip) {
    let factor = strip.apply(factor);
    let per_line = CACHE_LINE / (strip.lanes * F32.size());
    for load in factor.loads().filter(|load| !load.index[0].reads_data()) {
        for step in (0..strip.steps().get()).step_by(per_line) {
            let mut scope = scope.at_vector(strip, builder.index(step), strip.steps());
            scope.address(load).0.prefetch();
        }
    }
}
