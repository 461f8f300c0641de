//! The template for reductions along contiguous rows: softmax, the norms, sums and dot products.
//!
//! A team takes a row. It makes one pass for each reduction, and then one that writes the result.
//! Each target decides which rows suit it, and how large the team is.

use std::fmt;

use kernym_format::DType;

use crate::dsl::{BinaryOp, Expr, Reduce, TensorId, Var};
use crate::kir::{Builtin, Type, Val};
use crate::schedule::structure::space::{
    Assignment, COLUMN, DEPTH, LANE, ROW, Strip, fixed_stride, flatten, in_memory_order, lanes_for,
    main_offset,
};
use crate::schedule::structure::{self, Declined, decline};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::{self, blocks, threads};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};
use crate::size::Size;

/// A shorter row leaves most lanes or threads idle.
pub(crate) const MIN_LENGTH: usize = 8;
/// A team unrolls a pass of at most this many rounds, so that the passes share their loads.
pub(crate) const MAX_UNROLLED: usize = 12;

/// The sizes that a target decides by. For open sizes, these are the example's.
pub(crate) struct Extents {
    pub rows: usize,
    /// The terms of the longest reduction.
    pub length: usize,
}

/// How a target takes rows of some [`Extents`].
pub(crate) struct Mapping {
    /// How many threads share a row. More than a warp must be a whole block.
    pub team: usize,
    /// The most lanes that a pass may use. The fewest are a quarter of that.
    pub lanes: usize,
    /// Shorter rows are left to the map template.
    pub min_length: usize,
    /// Whether to take rows whose terms are not adjacent. Neighbouring rows then usually read
    /// neighbouring elements, which suits the map template.
    pub takes_strided: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Rows {
    assignment: Assignment,
    row: Var,
    column: Var,
    team: usize,
    lanes: usize,
    warp_size: usize,
}

/// The terms of a reduction, along one variable in memory order.
fn terms(reduce: &Reduce) -> (Var, Expr) {
    let (depth, bindings) =
        flatten(&in_memory_order(&reduce.vars, main_offset(&reduce.body, &reduce.vars)), DEPTH);
    (depth, reduce.body.substitute(&bindings))
}

/// Whether `term` reads adjacent elements along `depth`. In a product, neither factor may be strided.
fn is_contiguous(term: &Expr, depth: Var) -> bool {
    // A row that is read through a view may be made of several runs, so only each run is tested.
    let (term, lane) = (&Strip::new(depth, MIN_LENGTH).apply(term), Var::new(LANE, MIN_LENGTH));
    let factors = term.as_binary(BinaryOp::Mul).map_or([term; 2], |(a, b)| [a, b]);
    let strides =
        factors.map(|factor| main_offset(factor, &[lane]).map(|at| fixed_stride(at, LANE)));
    strides.contains(&Some(Some(1))) && strides.iter().flatten().all(|s| matches!(s, Some(0 | 1)))
}

pub(crate) fn build(request: &mut Request, mapping: impl FnOnce(Extents) -> Mapping) -> Built {
    let formula = request.formula()?;
    let axes = structure::Rows::find(formula)?;
    let passes = formula.value.reductions().into_iter().filter_map(Expr::as_reduce).map(terms);
    let (depth, longest) =
        passes.max_by_key(|(depth, _)| depth.extent.example()).ok_or(Declined::NoMatch)?;
    let ((row, by_row), length) = (flatten(&axes.rows, ROW), depth.extent.example());
    let Mapping { team, lanes, min_length, takes_strided } =
        mapping(Extents { rows: row.extent.example(), length });

    let obstacle = if depth.extent.is_less_than(min_length) {
        Some(format!("rows of {length} are shorter than {min_length}"))
    } else if !(axes.rows.is_empty() || takes_strided || is_contiguous(&longest, depth)) {
        Some("a row's elements are not adjacent in memory".into())
    } else {
        let repeats = axes.repeated_reductions(formula).next().is_some();
        repeats.then(|| "its reductions do not all have the same rows".into())
    };
    match obstacle {
        None => {}
        // A plain reduction, such as a pooling window, loses nothing in the map template.
        Some(_) if axes.columns.is_empty() => return Err(Declined::NoMatch),
        Some(obstacle) => decline!("the reduction is not parallel within a row: {obstacle}"),
    }

    let whole = request.result(formula, &structure::Rows::input_order(formula));
    let (column, by_column) =
        flatten(&in_memory_order(&axes.columns, Some(whole.offset())), COLUMN);
    let assignment = whole.substitute(&[by_row, by_column].concat());
    Ok(Box::new(Rows { assignment, row, column, team, lanes, warp_size: request.device.warp_size }))
}

impl Rows {
    /// The teams fill whole warps, since all of a warp's threads take part in a shuffle.
    fn teams(&self) -> Size {
        self.row.extent.next_multiple_of(self.warp_size.div_ceil(self.team))
    }

    fn strip(&self, axis: Var) -> Strip {
        let fills = |lanes: &usize| {
            axis.extent.is_multiple_of(*lanes) && axis.extent.example() >= lanes * self.team
        };
        let narrowest = lanes_for(axis.extent, self.lanes / 4);
        Strip::new(axis, [self.lanes, self.lanes / 2].into_iter().find(fills).unwrap_or(narrowest))
    }

    /// Runs `body` on this member's share of the vectors of `strip`.
    fn pass<'b>(
        &self,
        scope: &Scope<'b>,
        strip: Strip,
        member: Val<'b>,
        mut body: impl FnMut(Scope<'b>),
    ) {
        let rounds = strip.steps().div_ceil(self.team);
        member.builder.repeat(rounds, if self.team == 1 { 0 } else { MAX_UNROLLED }, |round| {
            body(scope.at_vector(strip, round * self.team + member, rounds * self.team));
        });
    }

    fn one_row<'b>(&self, kernel: &'b Emitter<'b>, row: Val<'b>, member: Val<'b>) {
        let builder = kernel.builder;
        let mut scope = kernel.scope().with_clamped(self.row, row, self.teams());
        let last_strip = self.strip(self.column);
        let assignment = self.assignment.map(|expr| last_strip.apply(expr));
        // A short last pass has its scopes set up now, so that its weights load during the reductions.
        let mut last_pass = Vec::new();
        if self.team > 1
            && last_strip.steps().known().is_some_and(|steps| steps <= MAX_UNROLLED * self.team)
        {
            self.pass(&scope, last_strip, member, |scope| last_pass.push(scope));
            last_pass.iter_mut().for_each(|scope| scope.preload_weights(&assignment.value));
        }
        kernel.await_inputs();
        for part in self.assignment.value.reductions() {
            let _line = builder.on_line(part.line());
            let reduce = part.as_reduce().expect("it is a reduction");
            let (depth, term) = terms(reduce);
            let (strip, op) = (self.strip(depth), reduce.op.combiner());
            let term = strip.apply(&term);
            let identity = builder
                .constant(reduce.op.identity(part.dtype()), Type::data(part.dtype(), strip.lanes));
            let total = builder.variable(identity);
            self.pass(&scope, strip, member, |mut scope| {
                let term = scope.value(&term);
                total.set(total.get().binary(op, scope.or_else(term, identity)));
            });
            let total =
                self.across_team(total.get().fold_lanes(|a, b| a.binary(op, b)), op, member);
            last_pass.iter_mut().chain([&mut scope]).for_each(|scope| scope.define(part, total));
        }
        if last_pass.is_empty() {
            return self.pass(&scope, last_strip, member, |mut scope| scope.assign(&assignment));
        }
        // All loads come before the first store, so that LLVM can reuse those of the earlier passes.
        last_pass.iter_mut().for_each(|scope| scope.preload(&assignment.value));
        last_pass.iter_mut().for_each(|scope| scope.assign(&assignment));
    }

    /// Combines a value from each member, and gives the result to all.
    fn across_team<'b>(&self, value: Val<'b>, op: BinaryOp, member: Val<'b>) -> Val<'b> {
        let value =
            blocks::across_lanes(value, self.team.min(self.warp_size), |a, b| a.binary(op, b));
        if self.team <= self.warp_size {
            return value;
        }
        let (builder, dtype) = (value.builder, value.dtype());
        let slot = |warp| builder.builtin(Builtin::Scratch).offset(warp, DType::U64);
        builder.when((member % self.warp_size).eq(0), || {
            slot(member / self.warp_size).write(value.encode(dtype))
        });
        builder.barrier();
        let warps = self.team / self.warp_size;
        let partial = slot(member % warps).read(builder.storage_type(dtype), 1).decode(dtype);
        builder.barrier();
        blocks::across_lanes(partial, warps, |a, b| a.binary(op, b))
    }
}

impl Template for Rows {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of([&self.assignment.value])
    }

    fn awaits_inputs_itself(&self) -> bool {
        true
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let work = threads::work(&self.assignment.value) / (self.lanes / 4);
        let mut launch =
            launch::for_each(kernel.builder, self.teams(), self.team, work, |row, member| {
                self.one_row(kernel, row, member)
            });
        if let Launch::Cuda { shared_bytes, .. } = &mut launch {
            *shared_bytes = self.team / self.warp_size * size_of::<u64>();
        }
        launch
    }
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let team = match self.team {
            1 => "thread",
            size if size < self.warp_size => return write!(f, "rows, one to {size} threads"),
            size if size == self.warp_size => "warp",
            _ => "block",
        };
        write!(f, "rows, one to a {team}")
    }
}
