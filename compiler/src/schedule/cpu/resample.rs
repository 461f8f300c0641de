//! The template for a resize along the result's innermost axis.
//!
//! Each thread first puts that axis's positions and weights in a table. For a row, it mixes the rows
//! of the input into one in scratch memory. A vector of outputs then reads a short stretch of that
//! row, so it loads whole vectors and permutes their lanes, and needs no gathers.

use std::fmt;

use kernym_format::DType;

use super::scratch::Scratch;
use crate::device::Features;
use crate::dsl::{Expr, TensorId, Var};
use crate::kir::{Type, Val};
use crate::schedule::structure::space::{
    Assignment, COLUMN, LANE, ROW, Strip, fixed_stride, flatten,
};
use crate::schedule::structure::{Declined, Resampling, Rows};
use crate::schedule::template::launch::{Launch, threads};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};
use crate::size::Size;

/// Fewer rows than this do not repay the table.
const MIN_ROWS: usize = 4;
/// If an input row has more elements than this for each that is read, gathers cost less than its copy.
const MAX_SPARSITY: usize = 8;
const UNROLLED_TAPS: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Resample {
    row: Var,
    /// Along the result, and along the source.
    outputs: Strip,
    inputs: Strip,
    tap: Var,
    position: Expr,
    weight: Option<Expr>,
    source: Expr,
    /// If the source is a tensor of `f32` with contiguous rows, its number of elements.
    in_place: Option<Size>,
    result: Assignment,
}

/// Each has an entry for each tap of each vector of outputs.
#[derive(Clone, Copy)]
struct Tables<'b> {
    /// The least position that any lane reads.
    starts: Val<'b>,
    /// Each lane's position after that.
    distances: Val<'b>,
    weights: Val<'b>,
    /// A single number: the greatest distance.
    span: Val<'b>,
}

pub(super) fn build(request: &mut Request) -> Built {
    let (formula, lanes) = (request.formula()?, request.device.lanes);
    let order =
        if request.output.is_row_major { formula.axes.clone() } else { Rows::input_order(formula) };
    let axes: Vec<_> = order.iter().copied().filter(|axis| axis.extent != 1).collect();
    let (&axis, outer) = axes.split_last().ok_or(Declined::NoMatch)?;
    let is_weight = |part: &Expr| {
        part.as_load().is_some_and(|it| request.tensors.constant(it.tensor).is_some())
    };
    let Resampling { tap, position, weight, along, source, epilogue } =
        Resampling::find(formula, axis, &is_weight).ok_or(Declined::NoMatch)?;
    let ((row, by_row), (column, by_column)) = (flatten(outer, ROW), flatten(&[axis], COLUMN));
    let is_sparse = (column.extent * tap.extent * MAX_SPARSITY).is_less_than(along.extent);
    if !request.device.has(Features::PERMUTE)
        || row.extent.is_less_than(MIN_ROWS)
        || column.extent.is_less_than(lanes / 2)
        || is_sparse
    {
        return Err(Declined::NoMatch);
    }
    let (outputs, inputs) = (Strip::new(column, lanes), Strip::new(along, lanes));
    let bindings = [by_row, by_column].concat();
    let arrange = |expr: &Expr| outputs.apply(&expr.substitute(&bindings));
    let result = Assignment { value: epilogue, ..request.result(formula, &order) };
    let in_place = source.as_load().and_then(|load| {
        let (stored, stride) =
            (request.tensors.get(load.tensor), fixed_stride(&load.index[0], along.id));
        (stored.dtype == DType::F32 && load.guards.is_empty() && stride == Some(1))
            .then_some(stored.elements)
    });
    Ok(Box::new(Resample {
        in_place,
        position: arrange(&position),
        weight: weight.as_ref().map(arrange),
        source: inputs.apply(&source.substitute(&bindings)),
        result: result.map(arrange),
        row,
        outputs,
        inputs,
        tap,
    }))
}

impl Template for Resample {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(
            [&self.source, &self.position, &self.result.value].into_iter().chain(&self.weight),
        )
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, lanes) = (kernel.builder, self.outputs.lanes);
        let (mut scratch, entries) =
            (Scratch::new(builder), self.outputs.steps() * self.tap.extent);
        let tables = Tables {
            starts: scratch.lanes(entries),
            distances: scratch.lanes(entries * lanes),
            weights: scratch.lanes(entries * lanes * usize::from(self.weight.is_some())),
            span: scratch.lanes(1),
        };
        // Loads may run past the end of the row by the greatest distance, which is at most its length.
        let mixed = scratch.lanes((self.inputs.steps() * 2 + 1) * lanes);
        let work =
            threads::work(&self.source) * self.inputs.steps().example() + 4 * entries.example();
        let launch =
            threads::for_each_row(builder, [1.into(), self.row.extent], work, |_, first, end| {
                scratch.once(builder.index(0), || self.fill(&kernel.scope(), tables));
                let loads = read_index(tables.span) / lanes + 1;
                let rows = |loads| {
                    builder.for_range(first, end, |row| {
                        let scope = kernel.scope().with(self.row, row);
                        let source = self.source_row(&scope, mixed, loads);
                        self.interpolate(&scope, source, tables, loads);
                    });
                };
                // One load is enough unless the axis shrinks.
                builder.when(loads.eq(1), || rows(builder.index(1)));
                builder.when(loads.gt(1), || rows(loads));
            });
        scratch.launch(launch.count())
    }
}

impl Resample {
    fn fill<'b>(&self, scope: &Scope<'b>, tables: Tables<'b>) {
        let (builder, strip) = (tables.span.builder, self.outputs);
        let span = builder.variable(builder.index(0).to(DType::U32));
        builder.repeat(strip.steps(), 0, |step| {
            builder.repeat(self.tap.extent, 0, |tap| {
                let mut scope = scope.with(self.tap, tap).at_vector(strip, step, strip.steps());
                let entry = step * self.tap.extent + tap;
                let positions = scope.value(&self.position).to(DType::U32);
                let positions = scope.or_else(positions, positions.lane(0));
                let start = positions.fold_lanes(Val::min);
                tables.starts.offset(entry, DType::U32).write(start);
                tables.distances.offset(entry * strip.lanes, DType::U32).write(positions - start);
                span.set(span.get().max(positions.fold_lanes(Val::max) - start));
                if let Some(weight) = &self.weight {
                    tables
                        .weights
                        .offset(entry * strip.lanes, DType::F32)
                        .write(scope.padded(weight));
                }
            });
        });
        tables.span.write(span.get());
    }

    /// Where the scope's row of the source is, with room for `loads` vectors after it. It is computed
    /// into `mixed` unless it can be read in place.
    fn source_row<'b>(&self, scope: &Scope<'b>, mixed: Val<'b>, loads: Val<'b>) -> Val<'b> {
        let (builder, strip) = (mixed.builder, self.inputs);
        let (mut row, mut fits) = (mixed, builder.boolean(false));
        if let Some((load, elements)) = self.source.as_load().zip(self.in_place) {
            let mut first = scope.at_whole_vector(strip, builder.index(0));
            let end =
                first.index(&load.index[0].without(LANE)) + strip.axis.extent + loads * strip.lanes;
            fits = end.lt(elements);
            row = fits.select(first.address(load).0, mixed);
        }
        builder.when(!fits, || {
            scope.for_each_vector(strip, &mut |mut scope, step| {
                let values = scope.value(&self.source).splat(strip.lanes);
                mixed.offset(step * strip.lanes, DType::F32).write(values);
            });
        });
        row
    }

    /// Computes the scope's row of the result. A tap's lanes lie within this many `loads`.
    fn interpolate<'b>(
        &self,
        scope: &Scope<'b>,
        source: Val<'b>,
        tables: Tables<'b>,
        loads: Val<'b>,
    ) {
        let (builder, lanes) = (source.builder, self.outputs.lanes);
        let sample = |entry: Val<'b>| {
            let start =
                source.offset(read_index(tables.starts.offset(entry, DType::U32)), DType::F32);
            let distances =
                tables.distances.offset(entry * lanes, DType::U32).read(DType::U32, lanes);
            let from = |number: Val<'b>| {
                let place = start.offset(number * lanes, DType::F32);
                place
                    .load(Type::data(DType::F32, lanes), size_of::<f32>(), None, false)
                    .permute(distances)
            };
            let found = builder.variable(from(builder.index(0)));
            builder.for_range(builder.index(1), loads, |number| {
                let is_earlier = distances.lt((number * lanes).to(DType::U32));
                found.set(is_earlier.select(found.get(), from(number)));
            });
            found.get()
        };
        scope.for_each_vector(self.outputs, &mut |mut scope, step| {
            if self.weight.is_none() && self.tap.extent == 1 {
                return scope.finish(&self.result, sample(step));
            }
            let sum = builder.variable(builder.float(0.0, lanes));
            builder.repeat(self.tap.extent, UNROLLED_TAPS, |tap| {
                let entry = step * self.tap.extent + tap;
                let weight = match self.weight {
                    Some(_) => {
                        tables.weights.offset(entry * lanes, DType::F32).read(DType::F32, lanes)
                    }
                    None => builder.float(1.0, lanes),
                };
                sum.set(sample(entry).mul_add(weight, sum.get()));
            });
            scope.finish(&self.result, sum.get());
        });
    }
}

fn read_index(place: Val) -> Val {
    place.read(DType::U32, 1).cast(Type::INDEX.element)
}

impl fmt::Display for Resample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "resampling of {} taps, {} at a time", self.tap.extent, self.outputs.lanes)
    }
}
