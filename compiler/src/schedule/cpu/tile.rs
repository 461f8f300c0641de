//! The register tile that every product on the CPU is made of, and the packing that feeds it.
//!
//! Each step of the depth loads a row of the right factor as vectors, broadcasts one element of
//! each row of the left, and adds their products to sums that never leave their registers.

use kernym_runtime::DType;

use crate::dsl::{Expr, Var};
use crate::kir::{Builder, Val, Variable};
use crate::schedule::emit::Scope;
use crate::schedule::space::{Assignment, Strip};
use crate::target::Isa;

/// More row pointers than this would not stay in general registers.
const MAX_ROWS: usize = 8;
const MAX_VECTORS: usize = 4;
/// Two multiply-add units with a latency of four cycles need eight independent sums, and some slack.
const MIN_SUMS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    pub rows: usize,
    pub vectors: usize,
    pub lanes: usize,
}

/// A tile's sums, row by row.
pub(super) struct Sums<'b> {
    tile: Tile,
    sums: Vec<Variable<'b>>,
}

impl Tile {
    /// The tile that covers `rows` by `columns` in the fewest cycles, padding included.
    pub fn choose(rows: usize, columns: usize, isa: Isa) -> Self {
        let lanes = isa.lanes();
        let tiles = (1..=MAX_ROWS)
            .flat_map(|rows| (1..=MAX_VECTORS).map(move |vectors| Self { rows, vectors, lanes }));
        let cycles = |tile: &Self| {
            let (sums, loads) = (tile.rows * tile.vectors, tile.rows + tile.vectors);
            // Loads mostly hide behind the arithmetic; those of vectors, which come from L2, less so.
            let step = 4 * sums.max(loads).max(MIN_SUMS) + tile.rows + 3 * tile.vectors;
            step * rows.div_ceil(tile.rows) * columns.div_ceil(tile.columns())
        };
        // Without FMA, a product needs a register of its own on the way to its sum.
        let spare = if isa == Isa::Portable { 2 } else { 1 };
        let fitting =
            tiles.filter(|tile| (tile.rows + 1) * tile.vectors + spare <= isa.vector_registers());
        fitting.min_by_key(cycles).expect("a tile of one vector fits")
    }

    pub fn columns(self) -> usize {
        self.vectors * self.lanes
    }

    /// Row `row` of tile `number`, held within `axis`.
    pub fn row<'b>(self, scope: &Scope<'b>, axis: Var, number: Val<'b>, row: Val<'b>) -> Scope<'b> {
        scope.with_clamped(axis, number * self.rows + row, axis.extent.next_multiple_of(self.rows))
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

    /// Copies the scope's row of one panel of `factor`, to which `strip` was applied.
    pub fn pack_panel_row<'b>(
        self,
        scope: &Scope<'b>,
        factor: &Expr,
        strip: Strip,
        panel: Val<'b>,
        to: Val<'b>,
    ) {
        for vector in 0..self.vectors {
            let value = self.vector(scope, strip, panel, vector).padded(factor);
            to.offset(vector * self.lanes, DType::F32).write(value);
        }
    }

    /// Copies the scope's row of `factor`, to which `strip` was applied, in whole vectors.
    pub fn pack_row<'b>(scope: &Scope<'b>, factor: &Expr, strip: Strip, to: Val<'b>) {
        to.builder.repeat(strip.steps(), 2, |step| {
            let value = scope.at_vector(strip, step, strip.steps()).padded(factor);
            to.offset(step * strip.lanes, DType::F32).write(value);
        });
    }

    /// Runs the epilogue on the tile at these rows and columns, given `sum(row, vector)`.
    pub fn finish<'b>(
        self,
        scope: &Scope<'b>,
        result: &Assignment,
        (axis, number): (Var, Val<'b>),
        (strip, panel): (Strip, Val<'b>),
        sum: impl Fn(Val<'b>, usize) -> Val<'b>,
    ) {
        let builder = number.builder;
        let rows = (builder.index(axis.extent) - number * self.rows).min(self.rows);
        builder.for_range(builder.index(0), rows, |row| {
            let scope = scope.with(axis, number * self.rows + row);
            for vector in 0..self.vectors {
                self.vector(&scope, strip, panel, vector).finish(result, sum(row, vector));
            }
        });
    }

    /// A vector of a block of `f32` whose rows are as wide as the tile.
    pub fn read<'b>(self, block: Val<'b>, row: Val<'b>, vector: usize) -> Val<'b> {
        block
            .offset(row * self.columns() + vector * self.lanes, DType::F32)
            .read(DType::F32, self.lanes)
    }
}

impl<'b> Sums<'b> {
    pub fn zero(builder: &'b Builder, tile: Tile) -> Self {
        let sums =
            (0..tile.rows * tile.vectors).map(|_| builder.variable(builder.float(0.0, tile.lanes)));
        Self { tile, sums: sums.collect() }
    }

    /// One step of the depth.
    pub fn add_products(&self, left: impl Fn(usize) -> Val<'b>, right: impl Fn(usize) -> Val<'b>) {
        let right: Vec<_> = (0..self.tile.vectors).map(right).collect();
        for (row, sums) in self.sums.chunks(self.tile.vectors).enumerate() {
            let left = left(row).splat(self.tile.lanes);
            sums.iter()
                .zip(&right)
                .for_each(|(sum, &right)| sum.set(left.mul_add(right, sum.get())));
        }
    }

    pub fn load(&self, from: Val<'b>) {
        self.places(from, self.tile.columns())
            .for_each(|(sum, place)| sum.set(place.read(DType::F32, self.tile.lanes)));
    }

    /// Stores the rows `pitch` floats apart.
    pub fn store(&self, to: Val<'b>, pitch: usize) {
        self.places(to, pitch).for_each(|(sum, place)| place.write(sum.get()));
    }

    fn places(
        &self,
        start: Val<'b>,
        pitch: usize,
    ) -> impl Iterator<Item = (Variable<'b>, Val<'b>)> {
        let Tile { vectors, lanes, .. } = self.tile;
        let place =
            move |n: usize| start.offset(n / vectors * pitch + n % vectors * lanes, DType::F32);
        self.sums.iter().enumerate().map(move |(n, &sum)| (sum, place(n)))
    }
}
