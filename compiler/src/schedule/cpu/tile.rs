//! The register tile that every product on the CPU is made of, and the packing that feeds it.
//!
//! Each step of the depth loads a row of the right factor as vectors, broadcasts one lane of each
//! row of the left, and adds their products to sums that never leave their registers. A lane is 32
//! bits: an `f32`, or the two or four narrow numbers of a dot product.

use std::fmt;

use kernym_format::DType;

use super::scratch::CACHE_LINE;
use crate::device::{CpuCosts, Device, Features};
use crate::dsl::{Expr, Index, Scalar, Var};
use crate::kir::{Builder, Dot, Type, Val, Variable};
use crate::schedule::structure::space::{Assignment, LANE, ROW, Strip};
use crate::schedule::template::Scope;
use crate::size::Size;

/// More row pointers than this would not stay in general registers.
const MAX_ROWS: usize = 8;
const MAX_VECTORS: usize = 4;
/// The heights that the last tile of an open number of rows may have, beside the full one.
const TAIL_ROWS: [usize; 3] = [1, 2, 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    pub rows: usize,
    pub vectors: usize,
    pub lanes: usize,
    pub dot: Option<Dot>,
}

/// A tile's sums, row by row.
pub(super) struct Accumulators<'b> {
    pub tile: Tile,
    sums: Vec<Variable<'b>>,
}

impl Tile {
    /// Every tile that fits the registers.
    pub fn all(device: &Device, dot: Option<Dot>) -> impl Iterator<Item = Self> {
        let (lanes, registers) = (device.lanes, device.vector_registers());
        // Unless one instruction multiplies and adds, the product needs a temporary register.
        let spare = if !device.has(Features::FMA) || dot == Some(Dot::ShortPairs) { 2 } else { 1 };
        (1..=MAX_ROWS)
            .flat_map(move |rows| {
                (1..=MAX_VECTORS).map(move |vectors| Self { rows, vectors, lanes, dot })
            })
            .filter(move |tile| (tile.rows + 1) * tile.vectors + spare <= registers)
    }

    /// The time of one step over `rows` by `columns`, in FMAs.
    pub fn cost(self, rows: usize, columns: usize, costs: &CpuCosts) -> f64 {
        let step = |rows: usize| {
            let (sums, loads) = (rows * self.vectors, rows + self.vectors);
            (sums.max(loads) as f64).max(costs.fma_latency)
                + rows as f64 * costs.broadcast
                + self.vectors as f64 * costs.vector_load
        };
        let last = Some(rows % self.rows).filter(|&rest| rest > 0).map_or(0.0, step);
        (step(self.rows) * (rows / self.rows) as f64 + last)
            * columns.div_ceil(self.columns()) as f64
    }

    /// Runs `body` with tile `number` of those that cover `rows`, the last of which may be shorter.
    /// If `rows` is open, the last tile is the shortest of a few that is tall enough, so it may
    /// reach past the end.
    pub fn fitted(self, rows: Size, number: Val<'_>, body: impl Fn(Self)) {
        let builder = number.builder;
        let Some(rows) = rows.known() else {
            let (left, mut shorter) = (builder.index(rows) - number * self.rows, 0);
            for rows in TAIL_ROWS.into_iter().filter(|&rows| rows < self.rows) {
                builder.when(left.gt(shorter) & left.lt(rows + 1), || body(Self { rows, ..self }));
                shorter = rows;
            }
            return builder.when(left.gt(shorter), || body(self));
        };
        let (whole, rest) = (rows / self.rows, rows % self.rows);
        if whole == 0 || rest == 0 {
            return body(Self { rows: self.rows.min(rows), ..self });
        }
        builder.when(number.lt(whole), || body(self));
        builder.when(number.eq(whole), || body(Self { rows: rest, ..self }));
    }

    /// How many rows [`fitted`](Self::fitted) tiles read, if there are these open `rows`.
    pub fn rows_covering(self, rows: Val<'_>) -> Val<'_> {
        let rest = rows % self.rows;
        let tails = [0].into_iter().chain(TAIL_ROWS).filter(|&tail| tail < self.rows).rev();
        let last = tails.fold(rest.like(self.rows), |taller, it| rest.gt(it).select(taller, it));
        rows - rest + last
    }

    pub fn columns(self) -> usize {
        self.vectors * self.lanes
    }

    pub fn size(self) -> usize {
        self.rows * self.columns()
    }

    pub fn panels(self, axis: Var) -> Size {
        axis.extent.div_ceil(self.columns())
    }

    /// How many tiles a slab has, if `rows` are divided evenly into slabs of at most about `longest` rows.
    /// A slab is the rows that pass over one block of the right factor while it is in cache.
    pub fn slab(self, rows: Size, longest: usize) -> Size {
        rows.div_ceil(self.rows).div_ceil(rows.div_ceil(longest))
    }

    /// How much of the depth a step takes.
    pub fn group(self) -> usize {
        self.dot.map_or(1, Dot::group)
    }

    pub fn left_type(self) -> DType {
        self.dot.map_or(DType::F32, |dot| dot.types()[0])
    }

    pub fn lane_type(self) -> DType {
        if self.dot.is_some() { DType::U32 } else { DType::F32 }
    }

    pub fn sum_type(self) -> DType {
        self.dot.map_or(DType::F32, |dot| dot.types()[2])
    }

    pub fn zero(self, builder: &Builder) -> Val<'_> {
        builder
            .constant(Scalar::number(0.0, self.sum_type()), Type::data(self.sum_type(), self.lanes))
    }

    /// Column `column` of a panel of weights. The last panel is filled up with the first columns
    /// again, and their sums are discarded.
    pub fn wrapped_column(self, axis: Var, panel: &Index, column: &Index) -> Index {
        (panel * self.columns() + column) % axis.extent
    }

    /// Vector `vector` of panel `panel` of `strip`.
    pub fn vector<'b>(
        self,
        scope: &Scope<'b>,
        strip: Strip,
        panel: Val<'b>,
        vector: usize,
    ) -> Scope<'b> {
        // Only the last vectors of the last panel can lie past the end.
        let limit = strip.steps().next_multiple_of(self.vectors) - self.vectors + vector + 1;
        scope.at_vector(strip, panel * self.vectors + vector, limit)
    }

    /// Copies one of the `steps` of one panel of the right `factor`, to which `strip` was applied.
    pub fn pack_step<'b>(
        self,
        scope: &Scope<'b>,
        factor: &Expr,
        (depth, step, steps): (Var, Val<'b>, Size),
        (strip, panel): (Strip, Val<'b>),
        to: Val<'b>,
    ) {
        let (group, limit) = (self.group(), steps * self.group());
        for vector in 0..self.vectors {
            let number = |n: usize| {
                let scope = scope.with_clamped(depth, step * group + n, limit);
                self.vector(&scope, strip, panel, vector).padded(factor)
            };
            let lanes = match self.dot.map(|dot| dot.types()[1]) {
                None => number(0),
                // Bytes on the right are always weights, so these are pairs.
                Some(dtype) => {
                    let bits = |n| number(n).encode(dtype).to(DType::U16).to(DType::U32);
                    bits(0) | (bits(1) << 16)
                }
            };
            to.offset(vector * self.lanes, DType::U32).write(lanes);
        }
    }

    /// Gives `body` the scope of each row of tile `number`, and the row's position in the tile.
    pub fn for_each_row<'b>(
        self,
        scope: &Scope<'b>,
        (axis, number): (Var, Val<'b>),
        body: impl FnOnce(Scope<'b>, Val<'b>),
    ) {
        let builder = number.builder;
        let rows = (builder.index(axis.extent) - number * self.rows).min(self.rows);
        builder.for_range(builder.index(0), rows, |row| {
            body(scope.with(axis, number * self.rows + row), row)
        });
    }

    /// Runs the epilogue on the tile at these rows and columns, given `sum(scope, row, vector)`.
    pub fn finish<'b>(
        self,
        scope: &Scope<'b>,
        result: &Assignment,
        (axis, number): (Var, Val<'b>),
        (strip, panel): (Strip, Val<'b>),
        sum: impl Fn(&mut Scope<'b>, Val<'b>, usize) -> Val<'b>,
    ) {
        self.for_each_row(scope, (axis, number), |scope, row| {
            for vector in 0..self.vectors {
                let mut scope = self.vector(&scope, strip, panel, vector);
                let sum = sum(&mut scope, row, vector);
                scope.finish(result, sum);
            }
        });
    }

    /// Prefetches the cache lines that the epilogue will read and write for the scope's row of a panel.
    pub fn prefetch_epilogue<'b>(
        self,
        scope: &Scope<'b>,
        result: &Assignment,
        (strip, panel): (Strip, Val<'b>),
    ) {
        let loads = result.place.loads().chain(result.value.loads());
        for load in loads.filter(|load| {
            let offset = &load.index[0];
            offset.free().has(ROW)
                && offset.stride(LANE) == Some(Size::ONE)
                && load.guards.is_empty()
                && !offset.reads_data()
        }) {
            // In a row that is not aligned, the previous panel has already touched the first line.
            let is_aligned = load.index[0].without(LANE).is_multiple_of(self.lanes);
            let skipped = if is_aligned { 0 } else { CACHE_LINE - 1 };
            for vector in (0..self.vectors).step_by(CACHE_LINE / (self.lanes * size_of::<f32>())) {
                let start = self.vector(scope, strip, panel, vector).address(load).0;
                start.offset(skipped, DType::U8).prefetch();
            }
        }
    }

    /// One lane of the left factor.
    pub fn read_left(self, place: Val<'_>) -> Val<'_> {
        place.load(Type::data(self.lane_type(), 1), self.left_type().size(), None, false)
    }

    /// A vector of a block of sums whose rows are as wide as the tile.
    pub fn read<'b>(self, block: Val<'b>, row: Val<'b>, vector: usize) -> Val<'b> {
        block
            .offset(row * self.columns() + vector * self.lanes, self.sum_type())
            .read(self.sum_type(), self.lanes)
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = match self.dot {
            None => "",
            Some(Dot::Bf16Pairs) => " on pairs of bf16",
            Some(Dot::ShortPairs) => " on pairs of i16",
            Some(Dot::BytePairs) => " on pairs of bytes",
            Some(Dot::ByteQuads) => " on fours of bytes",
        };
        write!(f, "tiles of {} x {}{numbers}", self.rows, self.columns())
    }
}

impl<'b> Accumulators<'b> {
    pub fn zero(builder: &'b Builder, tile: Tile) -> Self {
        let sums = (0..tile.rows * tile.vectors).map(|_| builder.variable(tile.zero(builder)));
        Self { tile, sums: sums.collect() }
    }

    /// One step of the depth.
    pub fn add_products(&self, left: impl Fn(usize) -> Val<'b>, right: impl Fn(usize) -> Val<'b>) {
        let right: Vec<_> = (0..self.tile.vectors).map(right).collect();
        for (row, sums) in self.sums.chunks(self.tile.vectors).enumerate() {
            let left = left(row).splat(self.tile.lanes);
            for (sum, &right) in sums.iter().zip(&right) {
                sum.set(match self.tile.dot {
                    None => left.mul_add(right, sum.get()),
                    Some(dot) => left.dot_add(dot, right, sum.get()),
                });
            }
        }
    }

    pub fn add_scaled(&self, row: usize, vector: usize, value: Val<'b>, scale: Val<'b>) {
        let sum = self.sums[row * self.tile.vectors + vector];
        sum.set(value.mul_add(scale, sum.get()));
    }

    pub fn get(&self, row: usize, vector: usize) -> Val<'b> {
        self.sums[row * self.tile.vectors + vector].get()
    }

    pub fn add(&self, other: &Self) {
        self.sums.iter().zip(&other.sums).for_each(|(sum, other)| sum.set(sum.get() + other.get()));
    }

    pub fn add_stored(&self, from: Val<'b>) {
        for (sum, place) in self.places(from, self.tile.columns().into()) {
            sum.set(sum.get() + place.read(self.tile.sum_type(), self.tile.lanes));
        }
    }

    /// Stores the rows `pitch` lanes apart.
    pub fn store(&self, to: Val<'b>, pitch: impl Into<Size>) {
        self.places(to, pitch.into()).for_each(|(sum, place)| place.write(sum.get()));
    }

    fn places(&self, start: Val<'b>, pitch: Size) -> impl Iterator<Item = (Variable<'b>, Val<'b>)> {
        let Tile { vectors, lanes, .. } = self.tile;
        let place =
            move |n: usize| start.offset(pitch * (n / vectors) + n % vectors * lanes, DType::U32);
        self.sums.iter().enumerate().map(move |(n, &sum)| (sum, place(n)))
    }
}
