//! Products and convolutions on the GPU.
//!
//! A block computes one tile of the result. With split-K, the blocks of a cluster each take a part
//! of that tile's depth. Tiles of both factors pass through a ring of stages in shared memory, and
//! are copied several steps before the warps multiply them. The first weights are fetched while the
//! previous kernel may still be running.
//!
//! Few rows, and [quantised weights](levels), use [`swapped`] operands.

mod bytes;
mod cost;
mod epilogue;
mod float8;
mod integers;
mod levels;
mod packing;
mod persistent;
mod streaming;
mod swapped;
mod tiling;
mod warpgroup;

use std::fmt;

use kernym_format::DType;

use super::stage::Source;
use super::tma;
use super::warp::{Accumulators, Arithmetic, Factor};
use crate::device::Features;
use crate::dsl::{Expr, Guard, Index, TensorId, TensorType, Var, compute_type};
use crate::error::Result;
use crate::kir::hopper::Hopper;
use crate::kir::{Builtin, CHUNK_BYTES, Directives, Val};
use crate::schedule::structure::space::Assignment;
use crate::schedule::structure::{self, Declined, decline};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::{
    Built, Either, Emitter, Request, Scope, Template, Tensors, is_positive_when, tensors_of,
};
use crate::size::Size;
use bytes::Bytes;
use cost::{EpilogueWork, ProductProblem};
use epilogue::Epilogue;
use integers::{IntegerAccumulators, is_exact_in_halves};
use levels::Levels;
use persistent::{Persistent, PersistentProblem};
use swapped::SwappedAccumulators;
use tiling::{Engine, Position, Tiling};
use warpgroup::GroupAccumulators;

/// Up to this many steps of a gathered factor are unrolled, so that their offsets are constants.
const UNROLLED_STEPS: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Product {
    shape: structure::Product,
    result: Assignment,
    left: Source,
    right: Right,
    has_weights: bool,
    tiling: Tiling,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Right {
    Plain(Source),
    Quantised(Levels),
}

/// The ring of stages of one block.
struct Pipeline<'a, 'b> {
    product: &'a Product,
    kernel: &'b Emitter<'b>,
    scope: &'a Scope<'b>,
    at: Position<'b>,
    steps: Size,
    prefetch_steps: usize,
}

pub(super) fn build(request: &mut Request) -> Built {
    let formula = request.formula()?;
    let mut shape = request.product(formula)?;
    if shape.is_integer() && !is_exact_in_halves(&shape) {
        decline!(
            "the product is not tiled: its integers are too large to multiply exactly as halves"
        );
    }
    let bytes =
        Bytes::find(&shape, request.tensors).filter(|_| request.device.has(Features::MMA_I8));
    let arithmetic = match (&bytes, float8::arithmetic(&mut shape, request)) {
        (Some(bytes), _) => Arithmetic::Bytes(bytes.dtype),
        (_, Some(arithmetic)) => arithmetic,
        _ => Arithmetic::new(&[&shape.left, &shape.right], shape.row.extent, request)?,
    };
    let mut result =
        request.product_result(formula, &shape.column_axes, &shape.axes, &shape.epilogue);
    let (dtype, has_weights) =
        (arithmetic.dtype(), shape.has_weights(|expr| request.tensors.is_constant(expr)));
    let plain = || Source::new(&shape.left, shape.row, shape.depth);
    let left = bytes.as_ref().map_or_else(plain, |bytes| bytes.source(&shape));
    let mut right = match Source::new(&shape.right, shape.column, shape.depth) {
        _ if has_weights => weights(&shape, arithmetic.right_type(), request)?,
        by_depth if by_depth.is_contiguous() => Right::Plain(by_depth),
        _ => Right::Plain(Source::new(&shape.right, shape.depth, shape.column)),
    };
    if let (Some(bytes), Right::Plain(weights)) = (&bytes, &right) {
        result.value = bytes.epilogue(&shape, weights.reads()[0], request.tensors)?;
    }
    let computes_left = !left.is_copied(dtype, |load| request.tensors.get(load.tensor).dtype);
    if computes_left && !shape.is_integer() {
        let cause = match shape.left.as_load().map(|load| request.tensors.get(load.tensor).dtype) {
            None => "it is computed from other tensors".into(),
            Some(stored) if stored != dtype => {
                format!("it is stored as {stored}, and multiplied as {dtype}")
            }
            Some(_) => format!(
                "its rows are not made of aligned groups of {} adjacent elements",
                CHUNK_BYTES / dtype.size()
            ),
        };
        request.remarks.push(format!("the left factor is not copied asynchronously: {cause}"));
    }
    let problem = ProductProblem {
        product: shape.clone(),
        sample: shape.extents_at(&Size::example),
        arithmetic,
        has_weights,
        transposed: matches!(&right, Right::Plain(source) if source.inner == shape.column),
        packing: if let Right::Quantised(levels) = &right { Some(levels.packing) } else { None },
        computes_left,
        result_lanes: CHUNK_BYTES / request.output.product_dtype.size().max(2),
        epilogue: EpilogueWork::of(&shape),
    };
    let has_depth = is_positive_when(shape.depth.extent, request.shape().iter().product());
    let factors = match &right {
        Right::Plain(right) if has_depth && !shape.is_integer() => {
            Some([left.clone(), right.clone()])
        }
        _ => None,
    };
    let factors = factors.filter(|[left, right]| {
        tma::is_stored_as(left, dtype, request.tensors)
            && tma::is_stored_as(right, arithmetic.right_type(), request.tensors)
    });
    let persistent = PersistentProblem { tiled: problem.clone(), factors: factors.clone() };
    Ok(match request.choose((problem, persistent)) {
        Either::First(tiling) => {
            if let Right::Plain(source) = right {
                right = Right::Plain(source.read_once(tiling.streams_right(&shape)));
            }
            Box::new(Product { shape, result, left, right, has_weights, tiling })
        }
        Either::Second(tiling) => {
            let factors = factors.expect("the tiling was offered");
            Box::new(Persistent { shape, result, factors, tiling })
        }
    })
}

/// Packs a constant right factor. It stays quantised if it can.
fn weights(shape: &structure::Product, dtype: DType, request: &mut Request) -> Result<Right> {
    match (!shape.is_integer() && !dtype.is_narrow()).then(|| Levels::find(shape, request.tensors))
    {
        Some(Ok(levels)) => return Ok(Right::Quantised(levels)),
        Some(Err(Declined::Failed(error))) => return Err(error),
        Some(Err(Declined::Because(sentence))) => request.remarks.push(sentence),
        _ => {}
    }
    pack_weights(shape, dtype, request.tensors).map(Right::Plain)
}

/// Lays constant weights out as `[batch][column][depth]`, with the depth padded to whole chunks.
fn pack_weights(shape: &structure::Product, dtype: DType, tensors: &mut Tensors) -> Result<Source> {
    let structure::Product { batch, column, depth, .. } = *shape;
    let padded = Var::new(depth.id, depth.extent.next_multiple_of(CHUNK_BYTES / dtype.size()));
    let ty = TensorType::new(dtype, &[batch.extent, column.extent, padded.extent]);
    let offset = Index::flatten(&[batch, column, padded].map(Index::from), &ty.shape);
    let weights = tensors.add_weight(ty, |i| {
        let element = shape.right.substitute(&[
            (batch, i[0].clone()),
            (column, i[1].clone()),
            (depth, &i[2] % depth.extent),
        ]);
        let number = if shape.is_integer() { element.cast(compute_type(dtype)) } else { element };
        number.guarded(vec![Guard { index: i[2].clone(), bound: depth.extent }])
    })?;
    Ok(Source::new(&Expr::load(weights, dtype, vec![offset], Vec::new()), column, padded))
}

impl<'b> Pipeline<'_, 'b> {
    /// The left and the right tile of the stage that `step` uses.
    fn factors(&self, step: Val<'b>) -> [Factor<'b>; 2] {
        let (tiling, shared) = (&self.product.tiling, step.builder.builtin(Builtin::Scratch));
        let stage = if self.steps.known().is_some_and(|steps| steps <= tiling.stages) {
            step
        } else {
            step % tiling.stages
        };
        let left = shared.offset(stage * tiling.stage_bytes(), DType::U8);
        let right = left.offset(tiling.left().bytes(), DType::U8);
        [
            Factor::new(left, tiling.left(), false),
            Factor::new(right, tiling.right(), tiling.transposed),
        ]
    }

    fn fetch_left(&self, step: Val<'b>) {
        let (Product { left, tiling, .. }, at) = (self.product, self.at);
        let ([to, _], position) = (self.factors(step), [at.down, at.part * self.steps + step]);
        left.stage(self.kernel, self.scope, to.tile, position, to.start, tiling.threads());
    }

    fn fetch_right(&self, step: Val<'b>) {
        let (Product { shape, right, tiling, .. }, at) = (self.product, self.at);
        let ([_, to], along) = (self.factors(step), at.part * self.steps + step);
        let position = if tiling.transposed { [along, at.across] } else { [at.across, along] };
        match right {
            Right::Plain(source) => {
                source.stage(self.kernel, self.scope, to.tile, position, to.start, tiling.threads())
            }
            Right::Quantised(levels) => {
                levels.stage(self.kernel, (shape, tiling, at), along, to.start)
            }
        }
    }

    /// Starts on the right factor before the inputs are awaited. Only weights may be copied then, but
    /// L2 can fetch any tensor.
    fn start_right(&self) {
        let (Product { right, tiling, has_weights, .. }, at) = (self.product, self.at);
        self.kernel.builder.repeat(self.prefetch_steps, 0, |step| match right {
            _ if *has_weights => self.fetch_right(step),
            Right::Plain(source) if tiling.swapped => {
                let position = [at.across, at.part * self.steps + step];
                source.prefetch(
                    self.kernel,
                    self.scope,
                    tiling.right(),
                    position,
                    tiling.threads(),
                );
            }
            _ => {}
        });
    }

    /// Fills the first stages with everything but the weights, which were fetched earlier.
    fn start_inputs(&self) {
        let builder = self.kernel.builder;
        let unroll = if self.product.left.is_contiguous() { 0 } else { UNROLLED_STEPS };
        builder.repeat(self.prefetch_steps, unroll, |step| {
            let exists =
                if self.steps.is_open() { step.lt(self.steps) } else { builder.boolean(true) };
            builder.when(exists, || {
                if !self.product.has_weights {
                    self.fetch_right(step);
                }
                self.fetch_left(step);
            });
            builder.commit_copies();
        });
    }

    fn refill(&self, step: Val<'b>) {
        let (builder, next) = (self.kernel.builder, step + self.prefetch_steps);
        if self.steps != self.prefetch_steps {
            builder.when(next.lt(self.steps), || {
                self.fetch_right(next);
                self.fetch_left(next);
            });
        }
        builder.commit_copies();
    }

    fn multiply_in_warps(&self) -> Vec<Vec<Val<'b>>> {
        let (builder, tiling, at) = (self.kernel.builder, &self.product.tiling, self.at);
        if tiling.swapped {
            let sums = SwappedAccumulators::zero(tiling, at);
            self.for_each_stage(|[left, right]| sums.add_product(left, right));
            return sums.values();
        }
        let [rows, columns, depth] = tiling.warp_share();
        let share = |factor: Factor<'b>, line| factor.moved(line, at.layer * depth);
        if tiling.arithmetic == Arithmetic::Integer {
            let sums = IntegerAccumulators::zero(builder, rows, columns);
            self.for_each_stage(|[a, b]| {
                sums.add_product(share(a, at.row), share(b, at.column), depth)
            });
            return sums.values();
        }
        let sums = Accumulators::zero(builder, rows, columns, tiling.arithmetic);
        self.for_each_stage(|[a, b]| {
            sums.add_product(share(a, at.row), share(b, at.column), depth)
        });
        sums.values()
    }

    /// Gives `multiply` the left and the right tile of each step, once they have arrived.
    fn for_each_stage(&self, multiply: impl Fn([Factor<'b>; 2])) {
        let builder = self.kernel.builder;
        builder.repeat(self.steps, 0, |step| {
            builder.wait_copies(self.prefetch_steps - 1);
            // After this barrier, every warp can read this step's tiles, and none reads the previous stage.
            builder.barrier();
            self.refill(step);
            multiply(self.factors(step));
        });
    }

    fn multiply_in_warpgroups(&self) -> Vec<Vec<Val<'b>>> {
        let (Product { shape, tiling, .. }, builder) = (self.product, self.kernel.builder);
        let ([rows, columns, _], in_flight) =
            (tiling.warp_share(), tiling.products_in_flight(shape));
        let lines = if tiling.swapped { [columns, rows] } else { [rows, columns] };
        let sums = GroupAccumulators::zero(builder, lines, tiling.arithmetic);
        builder.repeat(self.steps, 0, |step| {
            builder.wait_copies(self.prefetch_steps - 1);
            builder.hopper(Hopper::FenceProxyAsync);
            builder.barrier();
            // The next copies are issued while a product runs: the previous step's, or else this one's.
            if in_flight > 0 {
                self.refill(step);
            }
            let factors @ [left, right] = self.factors(step);
            match tiling.packing {
                Some(packing) => swapped::start_widened(&sums, (packing, tiling, self.at), factors),
                None => sums.start(left, right, self.at.row, self.at.column),
            }
            if in_flight == 0 {
                self.refill(step);
            }
            sums.wait(in_flight);
        });
        sums.finish()
    }
}

impl Template for Product {
    fn reads(&self) -> Vec<TensorId> {
        let right = match &self.right {
            Right::Plain(source) => source.reads(),
            Right::Quantised(levels) => levels.tensors.clone(),
        };
        [self.left.reads(), right, tensors_of([&self.result.value])].concat()
    }

    fn awaits_inputs_itself(&self) -> bool {
        true
    }

    fn head_start(&self) -> Option<Size> {
        Some(streaming::head_start(&self.shape, &self.tiling))
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, Self { shape, tiling, .. }) = (kernel.builder, self);
        let cluster = Some(tiling.split).filter(|&size| size > 1);
        builder.directives.set(Directives {
            cluster,
            resident: Some(tiling.resident),
            ..Default::default()
        });
        let at = tiling.locate(builder, shape);
        let scope = &kernel.scope().with(shape.batch, at.batch);
        let (steps, prefetch_steps) = (tiling.steps(shape), tiling.prefetch_steps(shape));
        let pipeline = Pipeline { product: self, kernel, scope, at, steps, prefetch_steps };
        let mut epilogue = Epilogue::new(shape, &self.result, tiling, at, scope);

        pipeline.start_right();
        epilogue.preload_weights();
        kernel.await_inputs();
        pipeline.start_inputs();
        epilogue.preload();
        let sums = match tiling.engine {
            Engine::Warps => pipeline.multiply_in_warps(),
            Engine::Warpgroups => pipeline.multiply_in_warpgroups(),
        };
        epilogue.finish(&sums);
        Launch::Cuda {
            blocks: tiling.blocks(shape),
            threads: tiling.threads(),
            shared_bytes: tiling.shared_bytes(),
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.shape, self.tiling)
    }
}
