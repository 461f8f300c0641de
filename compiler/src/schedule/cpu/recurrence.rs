//! The template for a recurrent layer: a scan whose step multiplies the state by weights.
//!
//! A thread takes a few entries of the batch through all their steps. They are the rows of a register
//! tile, so each weight is loaded once for all of them.

use std::fmt;

use kernym_format::DType;

use super::scratch::Scratch;
use super::tile::{Accumulators, Tile};
use crate::device::Device;
use crate::dsl::{Expr, Index, STEP, TensorId, TensorType, Var};
use crate::kir::Val;
use crate::schedule::common::scan::memory::Memory;
use crate::schedule::common::scan::step::{Kept, Step, Steps};
use crate::schedule::structure::Declined;
use crate::schedule::structure::space::{
    Assignment, BATCH, COLUMN, DEPTH, LANE, ROW, Strip, flatten,
};
use crate::schedule::template::launch::{Launch, threads};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, Tensors, tensors_of};
use crate::size::Size;

/// The heights of a tile, if the batch is open.
const HEIGHTS: [usize; 6] = [1, 2, 3, 4, 6, 8];
/// A tile has up to this many vectors, which is enough to hide the latency of a multiply-add.
const MAX_VECTORS: usize = 8;
/// A state of so few rows, such as an LSTM's output and cell, is unrolled so that they share their work.
const UNROLLED_ROWS: usize = 4;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Recurrence {
    entry: Var,
    /// How many entries a thread takes together.
    group: Size,
    /// The heights of tile that a group may need, in ascending order.
    heights: Vec<usize>,
    steps: Steps,
    memory: Memory,
    start: Map,
    stages: Vec<Stage>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Stage {
    Product(Product),
    Map(Map),
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Product {
    columns: Strip,
    depth: Var,
    vector: Expr,
    /// A vector of the packed weights, which are `[vector of columns][depth][lane]`. Any width of tile
    /// can read that layout.
    weights: Expr,
    place: Expr,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Map {
    row: Var,
    strip: Strip,
    assignments: Vec<Assignment>,
}

/// The entries that a thread is working on.
#[derive(Clone, Copy)]
struct Group<'b> {
    first: Val<'b>,
    count: Val<'b>,
    memory: Val<'b>,
}

pub(super) fn build(request: &mut Request) -> Built {
    let (step, device) = (&Step::new(request)?, request.device);
    let (state, next, memory) = (&step.state, Memory::next_place(step), Memory::new(step));
    let map = |kept, places: &[&Expr], value| Map::new(step, kept, places, value, device.lanes);
    let mut stages = Vec::new();
    for kept in &step.nodes {
        stages.push(match kept.value.as_reduce() {
            Some(_) => Stage::Product(Product::new(step, kept, device.lanes, request.tensors)?),
            None => Stage::Map(map(kept, &[&kept.place], &kept.value)),
        });
    }
    if stages.is_empty() {
        return Err(Declined::NoMatch);
    }
    stages.push(Stage::Map(map(state, &[&next, &step.place], &step.next)));

    // Even a small batch is divided between two threads.
    let (entry, tallest) =
        (step.entries(state).0, if tile(&device, 8).vectors > 1 { 8 } else { 6 });
    let group = entry.extent.div_ceil(entry.extent.div_ceil(tallest).max(2)).max(1);
    let heights = match (entry.extent.known(), group.known()) {
        (Some(all), Some(group)) => [all % group, group].into_iter().filter(|&it| it > 0).collect(),
        _ => HEIGHTS.into_iter().filter(|&height| height <= tallest).collect(),
    };
    let start = map(state, &[&next], &state.value);
    Ok(Box::new(Recurrence { entry, group, heights, steps: step.steps, memory, start, stages }))
}

/// The widest tile of this many rows that fits the registers.
fn tile(device: &Device, rows: usize) -> Tile {
    // A single row multiplies straight from memory.
    let needed = |vectors: usize| if rows == 1 { vectors + 1 } else { (rows + 1) * vectors + 1 };
    let mut widths = (0..=MAX_VECTORS.ilog2()).map(|bit| 1 << bit);
    let vectors = widths.rfind(|&it| needed(it) <= device.vector_registers()).unwrap_or(1);
    Tile { rows, vectors, lanes: device.lanes, dot: None }
}

impl Product {
    fn new(
        step: &Step,
        kept: &Kept,
        lanes: usize,
        tensors: &mut Tensors,
    ) -> Result<Self, Declined> {
        let (Some(sum), Some((a, b))) = (kept.value.as_reduce(), kept.value.as_product()) else {
            return Err(Declined::NoMatch);
        };
        let ((column, by_column), (depth, by_depth)) =
            (flatten(&kept.axes, COLUMN), flatten(&sum.vars, DEPTH));
        let bindings = [step.entries(kept).1, by_column, by_depth].concat();
        let ([a, b], memory) =
            ([a, b].map(|factor| factor.substitute(&bindings)), Memory::new(step));
        let is_factorisation = |(vector, weight): &(&Expr, &Expr)| {
            !vector.free().has(COLUMN)
                && ![BATCH, STEP].iter().any(|&id| weight.free().has(id))
                && !weight.loads().any(|load| memory.holds(load.tensor))
                && tensors.is_constant(weight)
        };
        let is_fixed =
            [column, depth].iter().all(|var| var.extent.known().is_some_and(|it| it > 1));
        let (vector, weight) = ([(&a, &b), (&b, &a)].into_iter().find(is_factorisation))
            .filter(|_| is_fixed && kept.value.dtype() == DType::F32)
            .ok_or(Declined::NoMatch)?;

        let columns = Strip::new(column, lanes);
        // An odd pitch keeps the vectors of a tile in different sets of the cache.
        let shape = [
            columns.steps().next_multiple_of(MAX_VECTORS),
            (depth.extent.get() | 1).into(),
            lanes.into(),
        ];
        let dtype = weight.as_load().map_or(DType::F32, |load| tensors.get(load.tensor).dtype);
        let packed = tensors.add_weight(TensorType::new(dtype, &shape), |i| {
            let own = (&i[0] * lanes + &i[2]) % column.extent;
            weight.substitute(&[(column, own), (depth, &i[1] % depth.extent)])
        })?;
        let index = [Var::new(COLUMN, shape[0]), depth, Var::new(LANE, lanes)].map(Index::from);
        let weights = Expr::load(packed, dtype, vec![Index::flatten(&index, &shape)], Vec::new());
        let place = columns.apply(&kept.place.substitute(&bindings));
        Ok(Self { columns, depth, vector: vector.clone(), weights, place })
    }
}

impl Map {
    fn new(step: &Step, kept: &Kept, places: &[&Expr], value: &Expr, lanes: usize) -> Self {
        let (outer, inner) = kept.axes.split_at(kept.axes.len().saturating_sub(1));
        let ((row, by_row), (column, by_column)) = (flatten(outer, ROW), flatten(inner, COLUMN));
        let (strip, bindings) =
            (Strip::new(column, lanes), [step.entries(kept).1, by_row, by_column].concat());
        let arrange = |&place: &&Expr| {
            Assignment { place: place.clone(), value: value.clone() }
                .map(|it| strip.apply(&it.substitute(&bindings)))
        };
        let assignments: Vec<_> = places.iter().map(arrange).collect();
        let Some(rows) = row.extent.known().filter(|&rows| rows <= UNROLLED_ROWS) else {
            return Self { row, strip, assignments };
        };
        let of_row =
            |n: usize| assignments.iter().map(move |it| it.substitute(&[(row, (n as i64).into())]));
        Self { row: Var::new(ROW, 1), strip, assignments: (0..rows).flat_map(of_row).collect() }
    }
}

impl Template for Recurrence {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.values()).into_iter().filter(|&id| !self.memory.holds(id)).collect()
    }

    fn values(&self) -> Vec<&Expr> {
        let mut values: Vec<_> = self.start.assignments.iter().map(|it| &it.value).collect();
        for stage in &self.stages {
            match stage {
                Stage::Product(product) => values.extend([&product.vector, &product.weights]),
                Stage::Map(map) => values.extend(map.assignments.iter().map(|it| &it.value)),
            }
        }
        values
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, batch) = (kernel.builder, self.entry.extent);
        let mut scratch = Scratch::new(builder);
        let memory = scratch.lanes(self.group * self.memory.bytes() / size_of::<u32>());
        let launch =
            threads::for_each_item(builder, batch.div_ceil(self.group), usize::MAX, |number| {
                let first = number * self.group;
                let group =
                    Group { first, count: (first.like(batch) - first).min(self.group), memory };
                self.map(kernel, &kernel.scope(), &self.start, group, builder.index(1));
                builder.repeat(self.steps.var.extent, 0, |count| {
                    let scope = kernel.scope().with(self.steps.var, self.steps.position(count));
                    for stage in &self.stages {
                        match stage {
                            Stage::Map(map) => self.map(kernel, &scope, map, group, count),
                            Stage::Product(product) => {
                                self.product(kernel, &scope, product, group, count)
                            }
                        }
                    }
                });
            });
        scratch.launch(launch.count())
    }
}

impl Recurrence {
    /// Moves to the entry at `slot` of `group`, after `count` steps.
    fn enter<'b>(
        &self,
        (kernel, scope): (&Emitter<'b>, &Scope<'b>),
        group: Group<'b>,
        slot: Val<'b>,
        count: Val<'b>,
    ) -> Scope<'b> {
        self.memory.bind(kernel, group.memory.offset(slot * self.memory.bytes(), DType::U8), count);
        scope.with(self.entry, group.first + slot)
    }

    fn map<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        map: &Map,
        group: Group<'b>,
        count: Val<'b>,
    ) {
        kernel.builder.for_range(count.like(0), group.count, |slot| {
            self.enter((kernel, scope), group, slot, count).for_each(&[map.row], 0, &mut |scope| {
                scope.for_each_vector(map.strip, &mut |mut scope, _| {
                    map.assignments.iter().for_each(|assignment| scope.assign(assignment));
                });
            });
        });
    }

    fn product<'b>(
        &self,
        kernel: &Emitter<'b>,
        scope: &Scope<'b>,
        product: &Product,
        group: Group<'b>,
        count: Val<'b>,
    ) {
        let (builder, columns, mut shorter) = (kernel.builder, product.columns, 0);
        // A tile that is too tall computes the last entry again.
        let enter = |scope: &Scope<'b>, row: usize| {
            self.enter((kernel, scope), group, (group.count - 1).min(row), count)
        };
        for &height in &self.heights {
            let tile = tile(&builder.device, height);
            let panels = tile.panels(columns.axis);
            let multiply = |number: Val<'b>| {
                // Odd steps go backwards, and so start with the weights that are still in the cache.
                let panel = (count % 2).eq(0).select(number, number.like(panels - 1) - number);
                let sums = Accumulators::zero(builder, tile);
                scope.for_each(&[product.depth], 0, &mut |scope| {
                    let weights = |vector: usize| {
                        let padded = Var::new(COLUMN, panels * tile.columns());
                        let strip = Strip::new(padded, tile.lanes);
                        scope
                            .at_whole_vector(strip, panel * tile.vectors + vector)
                            .value(&product.weights)
                    };
                    sums.add_products(|row| enter(&scope, row).value(&product.vector), weights);
                });
                for row in 0..height {
                    let scope = enter(scope, row);
                    for vector in 0..tile.vectors {
                        tile.vector(&scope, columns, panel, vector)
                            .store(&product.place, sums.get(row, vector));
                    }
                }
            };
            let fits = group.count.gt(shorter) & group.count.lt(height + 1);
            builder.when(fits, || builder.repeat(panels, 0, multiply));
            shorter = height;
        }
    }
}

impl fmt::Display for Recurrence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stages, entries) = (self.stages.len(), self.group.example());
        write!(f, "tiled recurrence of {stages} stages, {entries} entries to a thread")
    }
}
