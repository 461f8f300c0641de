//! The template for a transposed convolution with too few filters in a group to fill a vector, or
//! with few channels and a row-major result.
//!
//! Its lanes are the outputs of one phase along the last axis, which read consecutive pixels. That
//! axis's phases and taps are unrolled, and the phases' sums are interleaved before the epilogue.

use std::fmt;
use std::ops::Range;

use kernym_format::DType;

use crate::device::{Device, Features};
use crate::dsl::{Expr, Guard, Index, TensorId, Var, VarSet};
use crate::kir::{Val, Variable};
use crate::schedule::structure::space::{Assignment, DEPTH, ROW, Strip, fixed_stride, flatten};
use crate::schedule::structure::{Declined, Phases, Product, hole};
use crate::schedule::template::launch::{Launch, threads};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};
use crate::size::Size;

/// How many filters should share each load of the image.
const MIN_FILTERS: usize = 3;
const MAX_FILTERS: usize = 8;
/// With so few channels in a group, the product template spends too much of its time on turning a
/// row-major result's channels first.
const FEW_CHANNELS: usize = 64;
/// These bound the code that is unrolled for each filter.
const MAX_STRIDE: usize = 16;
const MAX_TERMS: usize = 64;

#[derive(Debug, PartialEq, Eq, Hash)]
struct FewFilters {
    row: Var,
    /// Along one phase, and along the result.
    pixels: Strip,
    outputs: Strip,
    /// The variables of the sum that are not unrolled. Guards depend only on the taps.
    taps: Vec<Var>,
    channels: Vec<Var>,
    /// Whether those taps reach the row, and whether the row exists.
    reaches: Expr,
    exists: Expr,
    /// They share the image's loads.
    filters: Vec<Filter>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Filter {
    /// For each phase, the pixels and the weight of each tap that reaches it.
    phases: Vec<Vec<[Expr; 2]>>,
    result: Assignment,
}

pub(super) fn build(request: &mut Request) -> Built {
    let (original, device) = (request.formula()?, request.device);
    let phases = Phases::find(original).filter(|_| device.has(Features::VECTOR_MASKS));
    Ok(Box::new(phases.and_then(|it| FewFilters::new(request, it)).ok_or(Declined::NoMatch)?))
}

/// The image and the weight of `sum`, if the image is contiguous along `pixel`.
fn factors(sum: &Expr, pixel: Var) -> Option<(&Expr, &Expr)> {
    let (a, b) = sum.as_product().filter(|_| sum.dtype() == DType::F32)?;
    let (image, weight) = if a.free().has(pixel.id) { (a, b) } else { (b, a) };
    let is_contiguous = fixed_stride(&image.as_load()?.index[0], pixel.id) == Some(1);
    (is_contiguous && !weight.free().has(pixel.id)).then_some((image, weight))
}

/// How many sums a thread can keep in registers.
fn most_sums(device: &Device) -> usize {
    device.vector_registers() * 3 / 4
}

/// How many neighbours along `axis` to compute together. They must read the same pixels.
fn filters_at_once(device: &Device, image: &Expr, axis: Var, stride: usize) -> usize {
    let shares_image = |&count: &usize| {
        let first = Index::from(Var::new(axis.id, axis.extent / count)) * count;
        let [first, last] = [0, count as i64 - 1].map(|n| image.substitute(&[(axis, &first + n)]));
        axis.extent.is_multiple_of(count) && first == last
    };
    let most = |vectors: usize| {
        (1..=MAX_FILTERS.min(most_sums(device) / (stride * vectors))).rfind(shares_image)
    };
    most(2).filter(|&count| count >= MIN_FILTERS).or_else(|| most(1)).unwrap_or(1)
}

impl FewFilters {
    fn new(request: &mut Request, Phases { formula, axes, exists, .. }: Phases) -> Option<Self> {
        let (original, device) = (request.formula?, request.device);
        let (phases, wholes) = formula.axes.split_at(axes.len());
        let ((&phase, phases), (&pixel, wholes)) = (phases.split_last()?, wholes.split_last()?);
        let ((axis, _), outer_axes) = axes.split_last().filter(|it| it.0.1.free().has(pixel.id))?;
        let sum = *formula.value.reductions().first()?;
        let (image, weight) = factors(sum, pixel)?;
        let fills_lanes = |length: usize| 8 * length >= 7 * length.next_multiple_of(device.lanes);
        let suits_many_filters = request.output.is_row_major
            && pixel.extent.known().is_some_and(fills_lanes)
            && 2 * MIN_FILTERS * phase.extent.get() <= most_sums(&device);
        let product_is_faster = |product: Product| {
            !(product.column.extent.is_at_most(device.lanes / 2)
                || (suits_many_filters && product.inner_depth.is_at_most(FEW_CHANNELS)))
        };
        if pixel.extent.is_less_than(device.lanes / 2)
            || Product::find(&formula, &|factor| factor == weight).is_ok_and(product_is_faster)
        {
            return None;
        }

        let last = VarSet::of(&[pixel, phase]);
        let (along, across): (Vec<Guard>, Vec<Guard>) = image
            .as_load()?
            .guards
            .iter()
            .cloned()
            .partition(|it| it.index.free().intersects(last));
        let is_in =
            |guards: &[Guard], var: &Var| guards.iter().any(|it| it.index.free().has(var.id));
        let (unrolled, rest): (Vec<Var>, Vec<Var>) =
            sum.as_reduce()?.vars.iter().partition(|it| is_in(&along, it));
        let (taps, channels) = rest.into_iter().partition(|it| is_in(&across, it));
        let (tap, by_tap) = flatten(&unrolled, DEPTH);
        let (stride, count) = (phase.extent.get(), tap.extent.known()?);
        let across =
            across.into_iter().filter(|it| !it.index.free().intersects(VarSet::of(&unrolled)));

        let filter = wholes.iter().copied().find(|axis| weight.free().has(axis.id));
        let filters = filter.map_or(1, |axis| filters_at_once(&device, image, axis, stride));
        let in_tiles = |axis: Var| Var::new(axis.id, axis.extent / filters);
        let of_filter = |number: usize| {
            Vec::from_iter(
                filter.map(|axis| (axis, Index::from(in_tiles(axis)) * filters + number as i64)),
            )
        };
        // The phases go innermost, since they read the same pixels.
        let rows = wholes
            .iter()
            .chain(phases)
            .map(|&it| if Some(it) == filter { in_tiles(it) } else { it });
        let rows: Vec<_> = rows.collect();
        let (row, by_row) = flatten(&rows, ROW);
        let is_double = 2 * filters * stride <= most_sums(&device)
            && pixel.extent.example() >= 2 * device.lanes;
        let pixels = Strip::new(pixel, device.lanes << usize::from(is_double));
        let outputs = Strip::new(*axis, device.lanes);

        let at = |var: Var, number: usize| (var, Index::from(number as i64));
        let terms = |own: &[(Var, Index)], number: usize| -> Vec<_> {
            let term = |n| {
                let fixed = [own, &[at(phase, number), at(tap, n)]].concat();
                [image, weight].map(|it| {
                    pixels.apply(&it.substitute(&by_tap).substitute(&fixed).substitute(&by_row))
                })
            };
            (0..count).map(term).filter(|[image, _]| image.as_const().is_none()).collect()
        };
        if stride > MAX_STRIDE
            || count > MAX_TERMS
            || (0..stride).map(|n| terms(&of_filter(0), n).len()).sum::<usize>() > MAX_TERMS
        {
            return None;
        }
        let whole = (*original.value.reductions().first()?).clone();
        let epilogue = original.value.replace(&mut [(whole, hole())].into());
        let result =
            Assignment { value: epilogue, ..request.result(original, &[]) }.substitute(outer_axes);
        let describe = |number: usize| {
            let own = of_filter(number);
            let result = result.substitute(&own).substitute(&by_row).map(|it| outputs.apply(it));
            Filter { phases: (0..stride).map(|n| terms(&own, n)).collect(), result }
        };
        let exists = exists.into_iter().filter(|it| !it.index.free().intersects(last));
        let [reaches, exists] =
            [across.collect(), exists.collect()].map(|it| Expr::inside(it).substitute(&by_row));
        let filters = (0..filters).map(describe).collect();
        Some(Self { row, pixels, outputs, taps, channels, reaches, exists, filters })
    }

    fn terms(&self) -> impl Iterator<Item = &[Expr; 2]> {
        self.filters.iter().flat_map(|filter| filter.phases.iter().flatten())
    }

    /// Computes the outputs of every phase for vector `step` of the pixels.
    fn compute<'b>(&self, row: &Scope<'b>, step: Val<'b>) {
        let (builder, pixels, lanes) = (step.builder, self.pixels, self.outputs.lanes);
        let zero = |_| builder.variable(builder.float(0.0, pixels.lanes));
        let sums: Vec<Vec<_>> =
            self.filters.iter().map(|it| it.phases.iter().map(zero).collect()).collect();
        row.at_vector(pixels, step, pixels.steps()).for_each(&self.taps, 0, &mut |mut scope| {
            builder.when(scope.value(&self.reaches), || {
                scope.for_each(&self.channels, 0, &mut |mut scope| {
                    let phases = self.filters.iter().flat_map(|filter| &filter.phases);
                    for (terms, sum) in phases.zip(sums.iter().flatten()) {
                        for [image, weight] in terms {
                            sum.set(scope.value(image).mul_add(scope.value(weight), sum.get()));
                        }
                    }
                });
            });
        });
        for (filter, sums) in self.filters.iter().zip(&sums) {
            let vectors = sums.len() * pixels.lanes / lanes;
            for vector in 0..vectors {
                let mut scope =
                    row.at_vector(self.outputs, step * vectors + vector, pixels.steps() * vectors);
                scope.finish(
                    &filter.result,
                    interleaved(sums, vector * lanes..(vector + 1) * lanes),
                );
            }
        }
    }
}

/// These `outputs` of the sequence that takes an element from each of the `phases` in turn.
fn interleaved<'b>(phases: &[Variable<'b>], outputs: Range<usize>) -> Val<'b> {
    let stride = phases.len();
    let spread = |phase: usize| phases[phase].get().shuffle(outputs.clone().map(|n| n / stride));
    (1..stride).fold(spread(0), |others, phase| {
        let is_own: Vec<_> =
            outputs.clone().map(|n| others.builder.boolean(n % stride == phase)).collect();
        others.builder.pack(&is_own).select(spread(phase), others)
    })
}

impl Template for FewFilters {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.terms().flatten().chain(self.filters.iter().map(|it| &it.result.value)))
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let builder = kernel.builder;
        let rounds: Size = self.taps.iter().chain(&self.channels).map(|var| var.extent).product();
        let work = (rounds.example() + 1) * self.terms().count();
        threads::for_each_row(
            builder,
            [self.row.extent, self.pixels.steps()],
            work,
            |row, first, end| {
                let mut scope = kernel.scope().with(self.row, row);
                builder.when(scope.value(&self.exists), || {
                    builder.for_range(first, end, |step| self.compute(&scope, step));
                });
            },
        )
    }
}

impl fmt::Display for FewFilters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (filters, lanes) = (self.filters.len(), self.pixels.lanes);
        write!(f, "convolution by phases, {filters} filters of {lanes} pixels at a time")
    }
}
