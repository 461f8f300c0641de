//! The template for a recurrent layer, which keeps its weights on the chip through all its steps.
//!
//! A cluster takes a few entries of the batch, and each of its blocks takes a range of the units.
//! A block's share of the weights is in its registers, and then in its shared memory. Every block
//! has the whole state: it writes its own units into all of them, and a cluster barrier follows.

mod stages;
mod tiling;

use std::fmt;

use kernym_format::DType;

use self::stages::{CHUNK, Map, Product, Stage, Stages};
use self::tiling::{Chunks, Tiling};
use crate::dsl::{Expr, STEP, TensorId, Var, VarSet};
use crate::kir::hopper::Hopper;
use crate::kir::{Builtin, Directives, Val, Variable};
use crate::schedule::common::scan::memory::Memory;
use crate::schedule::common::scan::step::{Step, Steps};
use crate::schedule::structure::Declined;
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::blocks::across_lanes;
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};

/// A batch that may be smaller than this is tiled for at most this size. Many entries to a cluster
/// would slow a small batch far more than they speed up a large one.
const SMALL_BATCH: usize = 16;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Persistent {
    entry: Var,
    steps: Steps,
    memory: Memory,
    stages: Stages,
    tiling: Tiling,
}

/// One thread's view of the kernel.
struct Thread<'t, 'b> {
    template: &'t Persistent,
    kernel: &'b Emitter<'b>,
    number: Val<'b>,
    first_entry: Val<'b>,
    first_unit: Val<'b>,
}

/// A thread's weights for one product.
struct Weights<'b> {
    chunks: Chunks,
    /// It binds the thread's unit.
    scope: Scope<'b>,
    /// By chunk, and then by gate.
    registers: Vec<Vec<Val<'b>>>,
    shared: Val<'b>,
}

/// An element of a map that the thread computes at every step.
struct Element<'t, 'b> {
    scope: Scope<'b>,
    /// The entry's position among those of the cluster.
    slot: Val<'b>,
    /// The loads that differ by step. They are issued a step early, to hide their latency.
    ahead: Vec<(&'t Expr, Variable<'b>)>,
}

enum Prepared<'t, 'b> {
    Product(&'t Product, Weights<'b>),
    Map(&'t Map, Vec<Element<'t, 'b>>),
}

pub(super) fn build(request: &mut Request) -> Built {
    let step = &Step::new(request)?;
    let (entry, memory) = (step.entries(&step.state).0, Memory::new(step));
    let stages = Stages::find(step).ok_or(Declined::NoMatch)?;
    let batch = match entry.extent.is_at_least(SMALL_BATCH) {
        true => entry.extent.example(),
        false => entry.extent.example().min(SMALL_BATCH),
    };
    let tiling = Tiling::choose(&request.device, &stages, batch, memory.bytes().get())
        .ok_or(Declined::NoMatch)?;
    Ok(Box::new(Persistent { entry, steps: step.steps, memory, stages, tiling }))
}

impl Template for Persistent {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.values()).into_iter().filter(|&id| !self.memory.holds(id)).collect()
    }

    fn values(&self) -> Vec<&Expr> {
        let maps = self.stages.maps().chain([&self.stages.start]).map(|map| &map.kept.value);
        self.stages.products().flat_map(|it| [&it.vector, &it.weight]).chain(maps).collect()
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, &Tiling { cluster, entries, units, threads, shared_bytes, .. }) =
            (kernel.builder, &self.tiling);
        builder.directives.set(Directives {
            cluster: (cluster > 1).then_some(cluster),
            resident: Some(1),
            ..builder.directives.get()
        });
        let block = builder.builtin(Builtin::Block);
        let thread = Thread {
            template: self,
            kernel,
            number: builder.builtin(Builtin::Thread),
            first_entry: block / cluster * entries,
            first_unit: block % cluster * units,
        };
        let prepared = thread.prepare();
        // A block's memory may be written only once that block has started.
        thread.barrier();
        // The initial state is the next state of a step before the first.
        let start = thread.elements(&self.stages.start);
        let start: Vec<_> = start.iter().map(|it| (it.scope.clone(), it.slot)).collect();
        thread.map(&self.stages.start, &start, builder.index(1));

        builder.repeat(self.steps.var.extent, 0, |count| {
            let of_stage = |stage: &Prepared<'_, 'b>| match stage {
                Prepared::Map(_, all) => all.iter().map(|it| thread.advance(it, count)).collect(),
                Prepared::Product(..) => Vec::new(),
            };
            let scopes: Vec<_> = prepared.iter().map(of_stage).collect();
            for (stage, scopes) in prepared.iter().zip(scopes) {
                match stage {
                    Prepared::Product(product, weights) => thread.multiply(product, weights, count),
                    Prepared::Map(map, _) => thread.map(map, &scopes, count),
                }
            }
        });
        Launch::Cuda {
            blocks: self.entry.extent.div_ceil(entries) * cluster,
            threads,
            shared_bytes,
        }
    }
}

impl<'t, 'b> Thread<'t, 'b> {
    /// Loads everything that is the same at every step.
    fn prepare(&self) -> Vec<Prepared<'t, 'b>> {
        let Persistent { stages, tiling, memory, .. } = self.template;
        let (mut chunks, mut used) = (tiling.chunks.iter(), tiling.entries * memory.bytes().get());
        let prepare = |stage: &'t Stage| match stage {
            Stage::Map(map) => Prepared::Map(map, self.elements(map)),
            Stage::Product(product) => {
                let chunks = *chunks.next().expect("each product has its chunks");
                let shared = self.kernel.builder.builtin(Builtin::Scratch).offset(used, DType::U8);
                let words = chunks.in_shared * product.gate.extent.get() * tiling.threads * CHUNK;
                used += words * size_of::<f32>();
                Prepared::Product(product, self.load_weights(product, chunks, shared))
            }
        };
        stages.step.iter().map(prepare).collect()
    }

    fn barrier(&self) {
        match self.template.tiling.cluster {
            1 => self.kernel.builder.barrier(),
            _ => self.kernel.builder.hopper(Hopper::ClusterBarrier),
        }
    }

    /// Points the kept tensors at those of the entry in `slot`, after `count` steps.
    fn bind(&self, slot: Val<'b>, count: Val<'b>) {
        let memory = &self.template.memory;
        let start = self.kernel.builder.builtin(Builtin::Scratch);
        memory.bind(self.kernel, start.offset(slot * memory.bytes(), DType::U8), count);
    }

    fn with_entry(&self, scope: &Scope<'b>, slot: Val<'b>) -> Scope<'b> {
        let Persistent { entry, tiling, .. } = self.template;
        let limit = entry.extent.next_multiple_of(tiling.entries);
        scope.with_clamped(*entry, self.first_entry + slot, limit)
    }

    /// Binds the unit at `position` among the block's own.
    fn with_unit(&self, position: Val<'b>) -> Scope<'b> {
        let Tiling { units, cluster, .. } = self.template.tiling;
        let (unit, limit) = (self.first_unit + position.min(units - 1), units * cluster);
        let scope = self.kernel.scope().only_if(position.lt(units));
        scope.with_clamped(self.template.stages.unit, unit, limit.into())
    }

    /// The thread's chunk of `factor` that has this number, with zeros past the end of the depth.
    fn chunk(
        &self,
        scope: &Scope<'b>,
        product: &Product,
        factor: &Expr,
        number: Val<'b>,
    ) -> Val<'b> {
        let split = self.template.tiling.split;
        let limit = product.depth.steps().next_multiple_of(split);
        scope.at_vector(product.depth, number * split + self.number % split, limit).padded(factor)
    }

    fn weights(&self, scope: &Scope<'b>, product: &Product, number: Val<'b>) -> Vec<Val<'b>> {
        let of_gate = |gate: usize| {
            let scope = scope.with(product.gate, number.like(gate));
            self.chunk(&scope, product, &product.weight, number)
        };
        (0..product.gate.extent.get()).map(of_gate).collect()
    }

    /// Where the thread has a chunk of a gate's weights in shared memory. No other thread reads it.
    fn place(&self, shared: Val<'b>, product: &Product, number: Val<'b>, gate: usize) -> Val<'b> {
        let row = number * product.gate.extent + gate;
        shared.offset((row * self.template.tiling.threads + self.number) * CHUNK, DType::F32)
    }

    fn load_weights(&self, product: &Product, chunks: Chunks, shared: Val<'b>) -> Weights<'b> {
        let builder = self.kernel.builder;
        let scope = self.with_unit(self.number / self.template.tiling.split);
        builder.repeat(chunks.in_shared, 0, |number| {
            let weights = self.weights(&scope, product, number + chunks.in_registers);
            for (gate, weight) in weights.into_iter().enumerate() {
                self.place(shared, product, number, gate).write(weight);
            }
        });
        let load = |number: usize| {
            let weights = self.weights(&scope, product, builder.index(number));
            // Or else LLVM may load them again at every step.
            weights.into_iter().map(Val::optimization_barrier).collect()
        };
        Weights { chunks, registers: (0..chunks.in_registers).map(load).collect(), shared, scope }
    }

    fn multiply(&self, product: &Product, weights: &Weights<'b>, count: Val<'b>) {
        let (builder, Persistent { steps, tiling, .. }) = (self.kernel.builder, self.template);
        let (gates, chunks) = (product.gate.extent.get(), weights.chunks);
        let zeros = |_| (0..gates).map(|_| builder.variable(builder.float(0.0, 1))).collect();
        let sums: Vec<Vec<_>> = (0..tiling.entries).map(zeros).collect();
        let at_step = self.kernel.scope().with(steps.var, steps.position(count));
        let add = |number: Val<'b>, of_gates: &[Val<'b>]| {
            for (slot, sums) in sums.iter().enumerate() {
                self.bind(builder.index(slot), count);
                let scope = self.with_entry(&at_step, builder.index(slot));
                let vector = self.chunk(&scope, product, &product.vector, number);
                for lane in 0..CHUNK {
                    for (sum, weight) in sums.iter().zip(of_gates) {
                        sum.set(vector.lane(lane).mul_add(weight.lane(lane), sum.get()));
                    }
                }
            }
        };
        weights
            .registers
            .iter()
            .enumerate()
            .for_each(|(n, of_gates)| add(builder.index(n), of_gates));
        builder.repeat(chunks.in_shared, 0, |number| {
            let read =
                |gate| self.place(weights.shared, product, number, gate).read(DType::F32, CHUNK);
            add(number + chunks.in_registers, &(0..gates).map(read).collect::<Vec<_>>());
        });
        builder.repeat(chunks.streamed, 0, |number| {
            // Odd steps go backwards, and so start with the weights that are still in the cache.
            let backwards = number.like(chunks.all() - 1) - number;
            let number =
                (count % 2).eq(0).select(number + (chunks.all() - chunks.streamed), backwards);
            add(number, &self.weights(&weights.scope, product, number));
        });

        let total = |sum: &Variable<'b>| across_lanes(sum.get(), tiling.split, |a, b| a + b);
        let totals: Vec<_> = sums.iter().flatten().map(total).collect();
        let scope = weights.scope.only_if((self.number % tiling.split).eq(0));
        for (n, total) in totals.into_iter().enumerate() {
            self.bind(builder.index(n / gates), count);
            scope.with(product.gate, builder.index(n % gates)).store(&product.place, total);
        }
        builder.barrier();
    }

    fn elements(&self, map: &'t Map) -> Vec<Element<'t, 'b>> {
        let (builder, Persistent { entry, steps, stages, tiling, memory }) =
            (self.kernel.builder, self.template);
        let per_entry = map.row.extent.get() * tiling.units;
        let bound = VarSet::of(&[*entry, steps.var, stages.unit, map.row]);
        let is_early = |part: &&Expr| {
            part.as_load().is_some()
                && part.free().without(bound) == VarSet::default()
                && !part.loads().any(|load| memory.holds(load.tensor))
        };
        let early = map.kept.value.parts().into_iter().filter(is_early);
        let (varying, invariant): (Vec<_>, Vec<_>) = early.partition(|load| load.free().has(STEP));
        let element = |round: usize| {
            let (item, items) = (self.number + round * tiling.threads, tiling.entries * per_entry);
            let slot = (item / per_entry).min(tiling.entries - 1);
            let scope = self.with_unit(item % tiling.units).only_if(item.lt(items));
            let mut scope =
                self.with_entry(&scope, slot).with(map.row, item % per_entry / tiling.units);
            for load in &invariant {
                scope.value(load);
            }
            let mut first = scope.with(steps.var, steps.position(builder.index(0)));
            let ahead = varying.iter().map(|&it| (it, builder.variable(first.value(it)))).collect();
            Element { scope, slot, ahead }
        };
        (0..(tiling.entries * per_entry).div_ceil(tiling.threads)).map(element).collect()
    }

    /// The element's scope and slot after `count` steps. It also issues the loads for the next step.
    fn advance(&self, element: &Element<'t, 'b>, count: Val<'b>) -> (Scope<'b>, Val<'b>) {
        let steps = self.template.steps;
        let at = |count| element.scope.with(steps.var, steps.position(count));
        let (mut now, mut next) = (at(count), at((count + 1).min(steps.var.extent - 1)));
        for &(load, value) in &element.ahead {
            now.define(load, value.get());
            value.set(next.value(load));
        }
        (now, element.slot)
    }

    fn map(&self, map: &Map, elements: &[(Scope<'b>, Val<'b>)], count: Val<'b>) {
        let builder = self.kernel.builder;
        let compute = |(scope, slot): &(Scope<'b>, Val<'b>)| {
            let (mut scope, kept) = (scope.clone(), builder.variable(builder.float(0.0, 1)));
            self.bind(*slot, count);
            builder.when(scope.is_live(), || {
                let value = scope.value(&map.kept.value);
                let place = scope.address(map.kept.place.as_load().expect("a place is a load")).0;
                match self.template.tiling.cluster {
                    1 => place.write(value),
                    _ => place.write_cluster(value),
                }
                kept.set(value);
            });
            kept
        };
        let values: Vec<_> = elements.iter().map(compute).collect();
        self.barrier();
        // A cluster barrier waits for earlier writes to global memory, so these come after it.
        if let Some(place) = &map.result {
            elements
                .iter()
                .zip(values)
                .for_each(|(it, value)| it.0.clone().store(place, value.get()));
        }
    }
}

impl fmt::Display for Persistent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tiling { cluster, entries, threads, chunks, .. } = &self.tiling;
        let count = |of: fn(&Chunks) -> usize| chunks.iter().map(of).sum::<usize>();
        let resident = 100 * count(|it| it.in_registers + it.in_shared) / count(|it| it.all());
        write!(
            f,
            "persistent recurrence, {entries} entries to {cluster} x {threads} threads, {resident}% of \
             weights on chip"
        )
    }
}
