//! Products of quantised weights with activations that are rounded to 8 bits as the kernel runs.
//!
//! Each group of a row's activations gets a scale of its own, and its sum is exact in integers:
//!
//! ```text
//! Σ weight · x ≈ weight_scale · x_scale · (Σ level · q - zero · Σ q),  where q = round(x / x_scale)
//!
//! for each slab of rows                      quantised once by each thread that works on it
//!   for each panel of columns                a unit of work
//!     for each block of the depth            whose levels stay in L1
//!       for each tile of the slab
//!         for each group of the block        integer sums in registers, then totals in memory
//! ```
//!
//! A word of levels is taken apart by shifts and masks, which leave every other level, or every
//! fourth, in one lane. The activations are stored in the order that matches.

use std::fmt;

use kernym_format::DType;

use super::levels::{Levels, Zeros};
use crate::device::Device;
use crate::dsl::TensorId;
use crate::error::Result;
use crate::kir::{Dot, Val};
use crate::schedule::cpu::block::largest_divisor;
use crate::schedule::cpu::requantise::ROUNDER;
use crate::schedule::cpu::scratch::Scratch;
use crate::schedule::cpu::tile::{Accumulators, Tile};
use crate::schedule::structure::space::{Assignment, Strip};
use crate::schedule::structure::{Product, Quantised};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::threads::for_each_group;
use crate::schedule::template::{Emitter, Scope, Template, Tensors, tensors_of};
use crate::size::Size;

/// How many activations may share a scale. With levels of 4 bits, no longer sum fits an `i16`.
const GROUPS: [usize; 2] = [32, 16];
const LARGEST: f64 = 127.0;
/// The reciprocal of a smaller scale could overflow, so such a group counts as zeros.
const SMALLEST: f64 = 1e-36;
/// Short slabs give threads their own rows, so that few of them quantise the same ones.
const SLAB_ROWS: usize = 48;
const BLOCK_BYTES: usize = 20 << 10;
/// A tile of at most this many rows takes words apart itself. Others read them from scratch memory.
const FEW_ROWS: usize = 2;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Int8 {
    shape: Product,
    result: Assignment,
    levels: Levels,
    tile: Tile,
    dot: Dot,
    /// In tiles.
    slab: Size,
    group: usize,
}

/// A block of one panel's levels.
#[derive(Clone, Copy)]
struct Block<'b> {
    kernel: &'b Emitter<'b>,
    /// Its first group, counted through all the panels.
    first: Val<'b>,
    /// `[step][columns]`, if the slab has many rows and the words need taking apart.
    unpacked: Val<'b>,
}

/// The number of activations that share a scale, if these weights allow any.
pub(super) fn group_for(quantised: &Quantised) -> Option<usize> {
    GROUPS.into_iter().find(|&group| quantised.group.is_multiple_of(group))
}

impl Int8 {
    pub fn new(
        result: Assignment,
        shape: Product,
        (quantised, group): (&Quantised, usize),
        device: &Device,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let dot = match () {
            _ if device.has(Dot::ByteQuads.feature()) => Dot::ByteQuads,
            _ if device.has(Dot::BytePairs.feature()) && quantised.bits <= 4 => Dot::BytePairs,
            _ => Dot::ShortPairs,
        };
        // Half of the registers hold sums. Narrow panels give a single row more units of work.
        let (rows, lanes) = (device.vector_registers() / 4, device.lanes);
        let tile = Tile { rows, vectors: 2, lanes, dot: None };
        let levels = Levels::new(&shape, quantised, tile, tensors)?;
        let slab = tile.slab(shape.row.extent, SLAB_ROWS);
        Ok(Self { shape, result, levels, tile, dot, slab, group })
    }

    fn groups(&self) -> usize {
        self.shape.depth.extent.get() / self.group
    }

    /// How many dot products a group takes.
    fn steps(&self) -> usize {
        self.group / self.dot.group()
    }

    /// How many dot products a word of levels takes.
    fn fields(&self) -> usize {
        self.levels.per_word() / self.dot.group()
    }

    /// A group of one row is stored as a record of lanes: its steps, its scale, and what its integer
    /// sums start from. Records are in the order `[tile][group][row]`.
    fn record(&self) -> usize {
        self.steps() + 2
    }

    /// Quantises the `tiles` of a slab.
    fn quantise<'b>(&self, scope: &Scope<'b>, [first_tile, tiles]: [Val<'b>; 2], to: Val<'b>) {
        let (builder, height, axis) = (to.builder, self.tile.rows, self.shape.row);
        let strip = Strip::new(self.shape.depth, self.group);
        let left = strip.apply(&self.shape.left);
        let mut rows = (builder.index(axis.extent) - first_tile * height).min(tiles * height);
        if axis.extent.is_open() {
            rows = self.tile.rows_covering(rows);
        }
        builder.for_range(builder.index(0), rows, |row| {
            let scope = scope.with(axis, (first_tile * height + row).min(axis.extent - 1));
            builder.repeat(self.groups(), 0, |group| {
                let x = scope.at_whole_vector(strip, group).value(&left).splat(self.group);
                let number = (row / height * self.groups() + group) * height + row % height;
                self.write_record(x, to.offset(number * self.record(), DType::U32));
            });
        });
    }

    fn write_record<'b>(&self, x: Val<'b>, record: Val<'b>) {
        // Magnitudes are ordered as their bits are, with a NaN above all, which so reaches the scale.
        let bits = x.bitcast(DType::I32) & (i32::MAX as usize);
        let largest = bits.fold_lanes(Val::max).bitcast(DType::F32);
        let factor = largest.gt(SMALLEST).select(largest.like(LARGEST) / largest, 0.0);
        let rounded = x.mul_add(factor, f64::from(ROUNDER)).bitcast(DType::I32);
        let q = rounded - ROUNDER.to_bits() as usize;

        let (per_word, per_lane) = (self.levels.per_word(), self.dot.group());
        let source = |at: usize| {
            let within = at % per_word;
            at - within + within / per_lane + within % per_lane * self.fields()
        };
        let narrow = q.to(self.dot.types()[1]).shuffle((0..self.group).map(source));
        record.store(narrow, size_of::<u32>(), None);
        record.offset(self.steps(), DType::U32).write(largest * LARGEST.recip());
        let negated = -q.fold_lanes(|a, b| a + b);
        record.offset(self.steps() + 1, DType::U32).write(match self.levels.zeros {
            Zeros::All(zero) => negated * zero as f64,
            Zeros::Stored(_) => negated,
        });
    }

    /// The levels of `word` that one dot product takes.
    fn field<'b>(&self, word: Val<'b>, number: usize) -> Val<'b> {
        if self.fields() == 1 {
            return word;
        }
        let (bits, spacing) = (self.levels.bits, u32::BITS as usize / self.dot.group());
        let mask = (0..self.dot.group()).map(|at| ((1 << bits) - 1) << (at * spacing));
        (word >> (number * bits)) & mask.sum::<usize>()
    }

    /// One vector of a line of words, or of unpacked levels.
    fn vector<'b>(&self, start: Val<'b>, line: Val<'b>, vector: usize) -> Val<'b> {
        let Tile { lanes, .. } = self.tile;
        start
            .offset(line * self.tile.columns() + vector * lanes, DType::U32)
            .read(DType::U32, lanes)
    }

    fn unpack<'b>(&self, Block { kernel, first, unpacked }: Block<'b>, groups: usize) {
        let (builder, tile) = (kernel.builder, self.tile);
        builder.repeat(groups, 0, |group| {
            let step = (first + group) * self.group;
            self.levels.prefetch(kernel, step, self.group);
            builder.repeat(self.steps() / self.fields(), self.steps(), |line| {
                for vector in 0..tile.vectors {
                    let word = self.vector(self.levels.words(kernel, step), line, vector);
                    for number in 0..self.fields() {
                        let line = group * self.steps() + line * self.fields() + number;
                        let place = line * tile.columns() + vector * tile.lanes;
                        unpacked.offset(place, DType::U32).write(self.field(word, number));
                    }
                }
            });
        });
    }

    /// Adds the products of a block's `group` to the `totals` of a tile of this many `rows`, which is
    /// at `position` in its slab.
    fn multiply<'b>(
        &self,
        Block { kernel, first, unpacked }: Block<'b>,
        (rows, position): (usize, Val<'b>),
        group: Val<'b>,
        [records, totals]: [Val<'b>; 2],
    ) {
        let (builder, Tile { vectors, lanes, .. }) = (kernel.builder, self.tile);
        let step = (first + group) * self.group;
        let lane = |row: usize, at: Val<'b>, dtype| {
            records.offset(at + row * self.record(), DType::U32).read(dtype, 1).splat(lanes)
        };
        let parameter = |tensor, vector: usize| {
            let place = [step / self.levels.group, builder.index(vector)];
            self.levels.parameter(kernel, tensor, place)
        };
        let offset = |row, vector| {
            let offset = lane(row, builder.index(self.steps() + 1), DType::I32);
            match self.levels.zeros {
                Zeros::All(_) => offset,
                Zeros::Stored(zeros) => offset * parameter(zeros, vector).to(DType::I32),
            }
        };
        // Pairs of `i16` have no room for the offset, which then joins them as they are widened.
        let is_paired = self.dot == Dot::BytePairs;
        let zero = Tile { dot: Some(self.dot), ..self.tile }.zero(builder);
        let start = |n| if is_paired { zero } else { offset(n / vectors, n % vectors) };
        let sums = Vec::from_iter((0..rows * vectors).map(|n| builder.variable(start(n))));
        let add = |step: Val<'b>, levels: &[Val<'b>]| {
            for (row, sums) in sums.chunks(vectors).enumerate() {
                let q = lane(row, step, DType::U32);
                sums.iter()
                    .zip(levels)
                    .for_each(|(sum, it)| sum.set(it.dot_add(self.dot, q, sum.get())));
            }
        };

        // LLVM would reorder an unrolled sum of separate additions, and run out of registers.
        let unroll = if self.dot == Dot::ByteQuads || rows == 1 { self.steps() } else { 0 };
        let line_of =
            |start, line| Vec::from_iter((0..vectors).map(|it| self.vector(start, line, it)));
        if rows > FEW_ROWS && self.fields() > 1 {
            builder.repeat(self.steps(), unroll, |step| {
                add(step, &line_of(unpacked, group * self.steps() + step));
            });
        } else {
            builder.when(position.eq(0), || self.levels.prefetch(kernel, step, self.group));
            builder.repeat(self.steps() / self.fields(), unroll, |line| {
                let words = line_of(self.levels.words(kernel, step), line);
                for number in 0..self.fields() {
                    let levels = Vec::from_iter(words.iter().map(|&it| self.field(it, number)));
                    add(line * self.fields() + number, &levels);
                }
            });
        }

        let scale = |vector| parameter(self.levels.scales, vector).to(DType::F32);
        let scales = Vec::from_iter((0..vectors).map(scale));
        for (row, sums) in sums.chunks(vectors).enumerate() {
            let x_scale = lane(row, builder.index(self.steps()), DType::F32);
            for (vector, sum) in sums.iter().map(|sum| sum.get()).enumerate() {
                let ones = sum.like(0x1_0001);
                let sum = if is_paired {
                    sum.dot_add(Dot::ShortPairs, ones, offset(row, vector))
                } else {
                    sum
                };
                let total = totals.offset((row * vectors + vector) * lanes, DType::F32);
                let scaled = sum.to(DType::F32) * x_scale;
                total.write(scaled.mul_add(scales[vector], total.read(DType::F32, lanes)));
            }
        }
    }
}

impl Template for Int8 {
    fn reads(&self) -> Vec<TensorId> {
        [tensors_of([&self.shape.left, &self.result.value]), self.levels.reads()].concat()
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, tile, shape) = (kernel.builder, self.tile, &self.shape);
        let (all_tiles, panels) = (shape.row.extent.div_ceil(tile.rows), tile.panels(shape.column));
        let (slabs, groups) = (all_tiles.div_ceil(self.slab), self.groups());
        let group_lanes = self.steps() * tile.columns();
        let length = largest_divisor(groups, BLOCK_BYTES / (group_lanes * size_of::<u32>()));
        let records_of_group = tile.rows * self.record();
        let mut scratch = Scratch::new(builder);
        let unpacked = scratch.lanes(length * group_lanes);
        let totals = scratch.lanes(self.slab * tile.size());
        let records = scratch.lanes(self.slab * (groups * records_of_group));
        let columns = Strip::new(shape.column, tile.lanes);
        let result = self.result.map(|expr| columns.apply(expr));

        for_each_group(builder, panels, |slab, first, end| {
            let (batch, first_tile) = (slab / slabs, slab % slabs * self.slab);
            let tiles = (builder.index(all_tiles) - first_tile).min(self.slab);
            let scope = kernel.scope().with(shape.batch, batch);
            scratch.once(slab, || self.quantise(&scope, [first_tile, tiles], records));
            let rows = builder.index(shape.row.extent) - first_tile * tile.rows;
            let totals_of = |position| totals.offset(position * tile.size(), DType::F32);
            builder.for_range(first, end, |panel| {
                builder.repeat(groups / length, 0, |number| {
                    let first = (batch * panels + panel) * groups + number * length;
                    let block = Block { kernel, first, unpacked };
                    if self.fields() > 1 {
                        builder.when(rows.gt(FEW_ROWS), || self.unpack(block, length));
                    }
                    builder.for_range(builder.index(0), tiles, |position| {
                        let totals = totals_of(position);
                        tile.fitted(shape.row.extent, first_tile + position, |tile| {
                            let clear =
                                || Accumulators::zero(builder, tile).store(totals, tile.columns());
                            builder.when(number.eq(0), clear);
                            builder.repeat(length, 0, |group| {
                                let record = position * groups + number * length + group;
                                let own = records.offset(record * records_of_group, DType::U32);
                                self.multiply(block, (tile.rows, position), group, [own, totals]);
                            });
                        });
                    });
                });
                builder.for_range(builder.index(0), tiles, |position| {
                    let place = (shape.row, first_tile + position);
                    tile.finish(&scope, &result, place, (columns, panel), |_, row, vector| {
                        tile.read(totals_of(position), row, vector)
                    });
                });
            });
        });
        scratch.launch(shape.batch.extent * slabs * panels)
    }
}

impl fmt::Display for Int8 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tile, group) = (Tile { dot: Some(self.dot), ..self.tile }, self.group);
        let Self { shape, levels, .. } = self;
        write!(f, "{shape}, {tile}, activations of 8 bits in groups of {group}, {levels}")
    }
}
