//! The template for a window that slides over an image with its channels last, such as a depthwise
//! convolution's or a pool's.
//!
//! A thread computes a vector of channels for a run of neighbouring pixels. Their windows overlap, so
//! it loads each input once for all of them.

use std::collections::{HashMap, HashSet};
use std::fmt;

use crate::dsl::{Expr, Guard, Index, Kind, Reduce, TensorId, Var};
use crate::kir::Type;
use crate::schedule::common::map::Elements;
use crate::schedule::structure::Declined;
use crate::schedule::structure::space::{
    Assignment, LANE, ROW, SEGMENT, Strip, fixed_stride, flatten,
};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::{Built, Emitter, Request, Template, Tensors, launch, tensors_of};

const LANES: usize = 4;
const MAX_PIXELS: usize = 8;
/// The widest window. A row of it is unrolled for each pixel.
const MAX_TAPS: usize = 13;
/// A window of at most this many rows is unrolled whole.
const UNROLLED_ROWS: usize = 3;
/// With fewer threads for each multiprocessor, loads wait for longer than sharing them saves.
const MIN_THREADS: usize = 128;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Window {
    assignment: Assignment,
    row: Var,
    pixel: Var,
    /// Numbers the runs of pixels in a row.
    run: Var,
    strip: Strip,
    /// For each pixel of a run, its terms along one row of the window.
    terms: Vec<Vec<Expr>>,
}

pub(super) fn build(request: &mut Request) -> Built {
    let [sum] = request.formula()?.value.reductions()[..] else { return Err(Declined::NoMatch) };
    let is_checked = |part: &&Expr| matches!(part.kind(), Kind::Checked { .. });
    let taps = sum.as_reduce().and_then(|it| it.vars.last()?.extent.known());
    let taps = taps.filter(|&taps| taps <= MAX_TAPS && !sum.parts().iter().any(is_checked));
    let (taps, elements) = (taps.ok_or(Declined::NoMatch)?, Elements::of(request)?);
    let ([outer @ .., pixel, channel], []) = (&elements.axes[..], &elements.serial[..]) else {
        return Err(Declined::NoMatch);
    };
    let ((row, rows), pixel, strip) = (flatten(outer, ROW), *pixel, Strip::new(*channel, LANES));
    let assignment = elements.assignment.substitute(&rows).map(|expr| strip.apply(expr));
    let runs = |length: usize| pixel.extent.example().div_ceil(length);
    let fills_device = |&length: &usize| {
        (row.extent * strip.steps()).example() * runs(length) >= request.device.cores * MIN_THREADS
    };
    let length = (2..=MAX_PIXELS).filter(fills_device).min_by_key(|&it| runs(it) * (it + taps));
    let Some(length) = length.filter(|_| channel.extent.is_multiple_of(LANES)) else {
        return Err(Declined::NoMatch);
    };

    let Reduce { vars, body, .. } = reduction(&assignment).1;
    let (run, tap) = (Var::new(SEGMENT, pixel.extent.div_ceil(length)), vars[vars.len() - 1]);
    let term = |place: usize, step: usize| {
        let at = Index::from(run) * length + place as i64;
        let term = body.substitute(&[(pixel, at), (tap, Index::from(step as i64))]);
        if pixel.extent.is_multiple_of(length) { term } else { in_memory(&term, request.tensors) }
    };
    let terms = (0..length).map(|place| (0..taps).map(|step| term(place, step)).collect());
    let terms: Vec<Vec<_>> = terms.collect();
    let moving = terms.iter().flatten().flat_map(Expr::parts);
    let loads: HashSet<_> =
        moving.filter(|it| it.as_load().is_some() && it.free().has(run.id)).collect();
    let is_vector = |part: &&Expr| {
        part.as_load().is_some_and(|load| fixed_stride(&load.index[0], LANE) == Some(1))
    };
    if !(1..length * taps).contains(&loads.len()) || !loads.iter().all(is_vector) {
        return Err(Declined::NoMatch);
    }
    Ok(Box::new(Window { assignment, row, pixel, run, strip, terms }))
}

fn reduction(assignment: &Assignment) -> (&Expr, &Reduce) {
    let part = assignment.value.reductions()[0];
    (part, part.as_reduce().expect("it is a reduction"))
}

/// The last run of a row goes past its end. Those pixels are not stored, but they share loads with
/// the others, and so may read anything but what is outside a tensor.
fn in_memory(term: &Expr, tensors: &Tensors) -> Expr {
    let guarded = term.parts().into_iter().filter_map(|part| {
        let load = part.as_load().filter(|_| part.free().has(SEGMENT))?;
        let index = load.index[0].without(LANE);
        let guard = Guard { index, bound: tensors.get(load.tensor).elements };
        Some((part.clone(), part.clone().guarded(vec![guard])))
    });
    term.replace(&mut guarded.collect::<HashMap<_, _>>())
}

impl Template for Window {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of([&self.assignment.value])
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, &Self { ref assignment, row, pixel, run, strip, ref terms }) =
            (kernel.builder, self);
        let ((sum, Reduce { op, vars, .. }), steps) = (reduction(assignment), strip.steps());
        launch::for_each(builder, row.extent * run.extent * steps, 1, 0, |number, _| {
            let own = number / steps % run.extent;
            let scope = kernel.scope().with(row, number / steps / run.extent).with(run, own);
            let scope = scope.at_whole_vector(strip, number % steps);
            let identity =
                builder.constant(op.identity(sum.dtype()), Type::data(sum.dtype(), strip.lanes));
            let totals = Vec::from_iter(terms.iter().map(|_| builder.variable(identity)));
            scope.for_each(&vars[..vars.len() - 1], UNROLLED_ROWS, &mut |mut scope| {
                for (&total, terms) in totals.iter().zip(terms) {
                    terms.iter().for_each(|term| scope.accumulate(total, *op, term));
                }
            });
            for (place, total) in totals.iter().enumerate() {
                let at = own * terms.len() + place;
                let mut scope = scope.with_clamped(pixel, at, run.extent * terms.len());
                scope.define(sum, total.get());
                scope.assign(assignment);
            }
        })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "window, {} pixels of {} channels at a time", self.terms.len(), self.strip.lanes)
    }
}
