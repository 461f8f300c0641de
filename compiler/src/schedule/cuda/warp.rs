//! The product that one warp computes from shared memory.
//!
//! The sums are laid out as tensor cores have them: in fragments of 16 × 8, of which thread `4g + t` has
//! columns `2t` and `2t + 1` of rows `g` and `g + 8`. Halves, bytes and `tf32` go through `mma`; `f32`
//! uses plain multiply-adds on the same layout, so the templates need not tell them apart.

use std::fmt;

use kernym_format::DType;
use kernym_format::manifest::Precision;

use super::stage::TileShape;
use crate::device::{Features, GpuCosts};
use crate::dsl::{Expr, Scalar};
use crate::kir::{Builder, Builtin, Type, Val, Variable, matrix_types};
use crate::schedule::structure::{Declined, decline};
use crate::schedule::template::Request;
use crate::size::Size;

/// The rows of a fragment, and the depth that one step covers.
pub(super) const FRAGMENT: usize = 16;
pub(super) const FRAGMENT_COLUMNS: usize = 8;

/// The depth that one step covers in `tf32`.
const TF32_DEPTH: usize = 8;

/// What a product rounds its operands to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Arithmetic {
    Half(DType),
    Tf32,
    F32,
    /// Small integers, which are staged as halves and never round.
    Integer,
    /// Bytes of this type, times weights of `i8`.
    Bytes(DType),
    /// The left and the right factor's floats of 8 bits. Only `wgmma` multiplies them.
    Float8([DType; 2]),
}

/// A factor in shared memory. Its lines are the rows of a left factor or the columns of a right.
#[derive(Clone, Copy)]
pub(super) struct Factor<'b> {
    pub start: Val<'b>,
    pub tile: TileShape,
    /// Whether the tile has a row for each step of the depth, rather than one for each line.
    pub transposed: bool,
    /// The row and the column of the tile that it has been moved to.
    origin: [Val<'b>; 2],
}

pub(super) struct Accumulators<'b> {
    /// By fragment row, then fragment column.
    fragments: Vec<Vec<Variable<'b>>>,
    lane: Val<'b>,
    arithmetic: Arithmetic,
}

impl Arithmetic {
    /// The arithmetic for a product of `factors` that has so many `rows`.
    pub fn new(factors: &[&Expr], rows: Size, request: &Request) -> Result<Self, Declined> {
        let allows_tf32 = request.options.precision == Some(Precision::Tf32);
        let arithmetic = match request.operand_type(factors) {
            _ if !factors[0].dtype().is_float() => Self::Integer,
            // With few rows, memory limits the speed, so rounding would gain nothing.
            DType::F32 if allows_tf32 && !rows.is_less_than(FRAGMENT) => Self::Tf32,
            DType::F32 => Self::F32,
            half => Self::Half(half),
        };
        let mma = Features::mma(arithmetic.dtype()).filter(|_| arithmetic != Self::F32);
        if !request.device.has(mma.unwrap_or(Features::FMA) | Features::ASYNC_COPY) {
            decline!(
                "the product is not tiled: this GPU lacks the instructions for {arithmetic} tiles"
            );
        }
        Ok(arithmetic)
    }

    /// The type of the left factor's tiles.
    pub fn dtype(self) -> DType {
        match self {
            Self::Half(dtype) | Self::Bytes(dtype) | Self::Float8([dtype, _]) => dtype,
            Self::Integer => DType::F16,
            Self::Tf32 | Self::F32 => DType::F32,
        }
    }

    pub fn right_type(self) -> DType {
        if let Self::Float8([_, dtype]) = self { dtype } else { matrix_types(self.dtype())[0] }
    }

    pub fn sum_type(self) -> DType {
        if self == Self::Integer { DType::I32 } else { matrix_types(self.dtype())[1] }
    }

    /// Whether a stage's sums are added to totals of their own, which doubles their registers.
    pub fn has_totals(self) -> bool {
        matches!(self, Self::Integer | Self::Float8(_))
    }

    /// About how many multiply-adds the warps of a multiprocessor do in a cycle.
    pub fn rate(self, costs: &GpuCosts) -> f64 {
        match self {
            Self::Half(_) => costs.mma_half_rate,
            Self::Bytes(_) | Self::Float8(_) => 2.0 * costs.mma_half_rate,
            Self::Integer => costs.mma_integer_rate,
            Self::Tf32 => costs.mma_tf32_rate,
            Self::F32 => costs.fma_rate,
        }
    }
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tf32 => f.write_str("tf32"),
            Self::Integer => f.write_str("integer"),
            Self::Bytes(_) => f.write_str("byte"),
            _ => self.dtype().fmt(f),
        }
    }
}

impl<'b> Factor<'b> {
    pub fn new(start: Val<'b>, tile: TileShape, transposed: bool) -> Self {
        Self { start, tile, transposed, origin: [start.builder.index(0); 2] }
    }

    pub fn moved(self, lines: Val<'b>, depth: Val<'b>) -> Self {
        let (row, column) = if self.transposed { (depth, lines) } else { (lines, depth) };
        Self { origin: [self.origin[0] + row, self.origin[1] + column], ..self }
    }

    /// The address at a constant distance from the origin. Unlike with [`moved`](Self::moved), the
    /// distance becomes an immediate operand. In a swizzled tile, both parts must be multiples of eight.
    pub fn at(self, line: usize, depth: usize) -> Val<'b> {
        let (Self { start, tile, origin: [row, column], .. }, pitch) = (self, self.tile.pitch());
        let (down, across) = if self.transposed { (depth, line) } else { (line, depth) };
        if tile.is_swizzled() {
            let chunk = column / tile.chunk() + across / tile.chunk();
            return tile.place(start, row, chunk).offset(down * pitch, tile.dtype);
        }
        start.offset(row * pitch + column, tile.dtype).offset(down * pitch + across, tile.dtype)
    }

    /// The four 8 × 8 matrices whose rows the warp's threads point at. Bytes are loaded in pairs.
    pub fn fragments(self, line: usize, depth: usize) -> Val<'b> {
        let (row, dtype) = (self.at(line, depth), self.tile.dtype);
        match dtype.size() {
            1 => row.load_fragments(DType::U16, self.transposed).bitcast(dtype),
            _ => row.load_fragments(dtype, self.transposed),
        }
    }

    fn float(self, line: usize, depth: usize) -> Val<'b> {
        self.at(line, depth).read(DType::F32, 1)
    }

    /// `lines` consecutive lines, each at `depths` consecutive steps: `[line][depth]`.
    fn floats(self, line: usize, lines: usize, depth: usize, depths: usize) -> Vec<Vec<Val<'b>>> {
        let read = |line, depth, lanes| self.at(line, depth).read(DType::F32, lanes);
        if self.transposed {
            let rows: Vec<_> = (0..depths).map(|step| read(line, depth + step, lines)).collect();
            (0..lines).map(|line| rows.iter().map(|row| row.lane(line)).collect()).collect()
        } else {
            let rows = (0..lines).map(|next| read(line + next, depth, depths));
            rows.map(|row| (0..depths).map(|step| row.lane(step)).collect()).collect()
        }
    }
}

impl<'b> Accumulators<'b> {
    pub fn zero(builder: &'b Builder, rows: usize, columns: usize, arithmetic: Arithmetic) -> Self {
        let dtype = matrix_types(arithmetic.dtype())[1];
        let zero = builder.constant(Scalar::number(0.0, dtype), Type::data(dtype, 4));
        let line = |_| (0..columns / FRAGMENT_COLUMNS).map(|_| builder.variable(zero)).collect();
        Self {
            fragments: (0..rows / FRAGMENT).map(line).collect(),
            lane: builder.builtin(Builtin::Thread) % builder.device.warp_size,
            arithmetic,
        }
    }

    /// This thread's first row in a fragment, and which of its four pairs of columns it has.
    pub fn place(&self) -> (Val<'b>, Val<'b>) {
        (self.lane / 4, self.lane % 4)
    }

    /// Each fragment, with its first row and column.
    pub fn each(&self) -> impl Iterator<Item = (usize, usize, Variable<'b>)> {
        let lines = self.fragments.iter().enumerate();
        lines.flat_map(|(i, line)| {
            line.iter().enumerate().map(move |(j, &sum)| (i * FRAGMENT, j * FRAGMENT_COLUMNS, sum))
        })
    }

    /// The fragments as they are now, by row and then column.
    pub fn values(&self) -> Vec<Vec<Val<'b>>> {
        self.fragments.iter().map(|line| line.iter().map(|sum| sum.get()).collect()).collect()
    }

    /// Adds `left · right` over `depth`, a multiple of [`FRAGMENT`].
    pub fn add_product(&self, left: Factor<'b>, right: Factor<'b>, depth: usize) {
        let (builder, lane) = (self.lane.builder, self.lane);
        if left.tile.dtype != DType::F32 {
            let left = left.moved(lane % 16, lane / 16 * left.tile.chunk());
            for step in (0..depth).step_by(2 * left.tile.chunk()) {
                let fragment = |i| left.fragments(i * FRAGMENT, step);
                self.add_fragments(
                    &(0..self.fragments.len()).map(fragment).collect::<Vec<_>>(),
                    right,
                    step,
                );
            }
            return;
        }
        let (group, pair) = self.place();
        if self.arithmetic == Arithmetic::Tf32 {
            let (left, right) = (left.moved(group, pair), right.moved(group, pair));
            for step in (0..depth).step_by(TF32_DEPTH) {
                let fragment = |i| {
                    let corners = [(0, 0), (8, 0), (0, 4), (8, 4)];
                    builder.pack(&corners.map(|(row, k)| left.float(i * FRAGMENT + row, step + k)))
                };
                let fragments: Vec<_> = (0..self.fragments.len()).map(fragment).collect();
                self.add_tf32(&fragments, right, [step, step + 4]);
            }
            return;
        }
        builder.repeat(depth / 4, 2, |step| {
            let (left, right) = (left.moved(group, step * 4), right.moved(pair * 2, step * 4));
            let rows = |i| [0, 8].map(|half| left.floats(i * FRAGMENT + half, 1, 0, 4).remove(0));
            self.add_floats(&(0..self.fragments.len()).map(rows).collect::<Vec<_>>(), right, 0);
        });
    }

    /// Adds `weights · right`, where the weights are a row of fragments that the warp holds.
    pub fn add_weighted(&self, weights: &[Val<'b>], right: Factor<'b>) {
        let builder = self.lane.builder;
        if right.tile.dtype != DType::F32 {
            // Two fragments of sums are laid out exactly as one of a left factor.
            for (n, pair) in weights.chunks(2).enumerate() {
                let lanes: Vec<_> = pair
                    .iter()
                    .flat_map(|fragment| (0..4).map(|lane| fragment.lane(lane)))
                    .collect();
                self.add_fragments(
                    &[builder.pack(&lanes).encode(right.tile.dtype)],
                    right,
                    n * FRAGMENT,
                );
            }
            return;
        }
        let (group, pair) = self.place();
        if self.arithmetic == Arithmetic::Tf32 {
            // The order of the depth is free, so each thread supplies the two steps that it holds.
            for (n, fragment) in weights.iter().enumerate() {
                let steps = [0, 1].map(|next| n * TF32_DEPTH + next);
                self.add_tf32(
                    &[fragment.shuffle([0, 2, 1, 3])],
                    right.moved(group, pair * 2),
                    steps,
                );
            }
            return;
        }
        for neighbour in 0..4 {
            let right = right.moved(pair * 2, (pair ^ neighbour) * 2);
            let borrow = |weight: Val<'b>| {
                if neighbour == 0 { weight } else { weight.shuffle_xor(neighbour) }
            };
            for (n, fragment) in weights.iter().enumerate() {
                let rows = [0, 2].map(|first| {
                    vec![borrow(fragment.lane(first)), borrow(fragment.lane(first + 1))]
                });
                self.add_floats(&[rows], right, n * FRAGMENT_COLUMNS);
            }
        }
        // Without this, LLVM sinks each sum down to its store, and keeps all of `right` in registers.
        self.each().for_each(|(.., sum)| sum.set(sum.get().optimization_barrier()));
    }

    fn add_fragments(&self, left: &[Val<'b>], right: Factor<'b>, depth: usize) {
        let lane = self.lane;
        let right = if right.transposed {
            right.moved(lane / 16 * 8, lane % 16)
        } else {
            right.moved(lane / 16 * 8 + lane % 8, lane / 8 % 2 * right.tile.chunk())
        };
        for j in (0..self.fragments[0].len()).step_by(2) {
            let both = right.fragments(j * FRAGMENT_COLUMNS, depth);
            let half = both.lanes() / 2;
            for (line, left) in self.fragments.iter().zip(left) {
                for (sum, lanes) in line[j..].iter().zip([0..half, half..2 * half]) {
                    sum.set(left.matrix_mul_add(both.shuffle(lanes), sum.get()));
                }
            }
        }
    }

    /// `right` has been moved to this thread's column, in which it supplies two `steps`.
    fn add_tf32(&self, left: &[Val<'b>], right: Factor<'b>, steps: [usize; 2]) {
        for j in 0..self.fragments[0].len() {
            let column =
                self.lane.builder.pack(&steps.map(|k| right.float(j * FRAGMENT_COLUMNS, k)));
            for (line, left) in self.fragments.iter().zip(left) {
                line[j].set(left.matrix_mul_add(column, line[j].get()));
            }
        }
    }

    /// `left` has, for each fragment row, this thread's two rows at some steps from `depth` on.
    fn add_floats(&self, left: &[[Vec<Val<'b>>; 2]], right: Factor<'b>, depth: usize) {
        let (builder, steps) = (self.lane.builder, left[0][0].len());
        for j in 0..self.fragments[0].len() {
            let columns = right.floats(j * FRAGMENT_COLUMNS, 2, depth, steps);
            for (line, rows) in self.fragments.iter().zip(left) {
                let element = |lane: usize| {
                    let terms = rows[lane / 2].iter().zip(&columns[lane % 2]);
                    terms.fold(line[j].get().lane(lane), |sum, (a, &b)| a.mul_add(b, sum))
                };
                line[j].set(builder.pack(&[0, 1, 2, 3].map(element)));
            }
        }
    }
}
