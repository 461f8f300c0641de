//! Widens quantised weights to floats.
//!
//! A tile of a few rows multiplies each vector as it is widened in registers. For more rows, a block
//! is widened once into scratch memory, where all the tiles read it.

use kernym_format::DType;

use crate::dsl::{Expr, TensorId, TensorType};
use crate::error::Result;
use crate::kir::Val;
use crate::schedule::cpu::product::levels::{Levels, Zeros};
use crate::schedule::cpu::tile::{Accumulators, Tile};
use crate::schedule::structure::{Product, Quantised};
use crate::schedule::template::{Emitter, Tensors};

/// A tile of at most this many rows widens the weights itself.
pub(super) const FEW_ROWS: usize = 4;
const HALF_WORD: usize = 16;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Widened {
    pub levels: Levels,
    /// For each place that a level can have in half a word, its mask and the bits of its bias. As
    /// literals these would be hoisted out of every loop, and take the registers of a tile's sums.
    places: TensorId,
}

/// The groups of one block of a panel.
#[derive(Clone, Copy)]
pub(super) struct Groups<'b, 'a> {
    pub weights: &'a Widened,
    pub kernel: &'b Emitter<'b>,
    /// Counted through all the panels.
    pub first: Val<'b>,
    pub segments: usize,
    /// In steps.
    pub segment: usize,
}

impl Widened {
    pub fn new(
        shape: &Product,
        quantised: &Quantised,
        tile: Tile,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let (levels, bits) = (Levels::new(shape, quantised, tile, tensors)?, quantised.bits);
        let places =
            tensors.add_weight(TensorType::new(DType::U32, &[HALF_WORD / bits, 2]), |i| {
                let low_bit = Expr::from(&i[0] * bits);
                let mask = Expr::constant(f64::from((1 << bits) - 1), DType::I64) << &low_bit;
                // The power of two under whose exponent that bit has the value 1.
                let fraction_bits = i64::from(f32::MANTISSA_DIGITS - 1);
                let exponent = -low_bit + (i64::from(f32::MAX_EXP - 1) + fraction_bits);
                Expr::from(i[1].clone())
                    .equals(0)
                    .select(mask, exponent << fraction_bits)
                    .cast(DType::U32)
            })?;
        Ok(Self { levels, places })
    }

    pub fn reads(&self) -> Vec<TensorId> {
        [self.levels.reads(), vec![self.places]].concat()
    }
}

impl<'b> Groups<'b, '_> {
    /// Writes the block as `[step][columns of a tile]` of `f32`.
    pub fn widen(self, tile: Tile, to: Val<'b>) {
        let (builder, length) = (to.builder, self.weights.levels.group);
        builder.repeat(self.segments * self.segment / length, 0, |number| {
            self.prefetch(number);
            builder.repeat(tile.vectors, 0, |vector| {
                let scale = self.parameter(self.weights.levels.scales, [number, vector]);
                self.for_each_step(tile, [number, vector], |step, _, centred| {
                    let place = (number * length + step) * tile.columns() + vector * tile.lanes;
                    to.offset(place, DType::F32).write(centred * scale);
                });
            });
        });
    }

    /// Adds the block's products to `sums`. `rows` gives where a segment starts in each row of the
    /// left factor, whose steps are `stride` bytes apart.
    pub fn multiply(
        self,
        sums: &Accumulators<'b>,
        (rows, stride): (impl Fn(Val<'b>) -> Vec<Val<'b>>, usize),
    ) {
        let (builder, tile, length) = (self.kernel.builder, sums.tile, self.weights.levels.group);
        // With so few sums, alternate steps go to separate ones, to hide a multiply-add's latency.
        let sets = (FEW_ROWS / tile.rows).max(1);
        builder.repeat(self.segments, 0, |segment| {
            let rows = rows(segment);
            builder.repeat(self.segment / length, 0, |within| {
                let number = segment * (self.segment / length) + within;
                self.prefetch(number);
                for vector in 0..tile.vectors {
                    let place = [number, builder.index(vector)];
                    let partial = |_| builder.variable(tile.zero(builder));
                    let partials: Vec<_> = (0..tile.rows * sets).map(partial).collect();
                    self.for_each_step(tile, place, |step, turn, centred| {
                        let offset = (within * length + step) * stride;
                        for (row, own) in rows.iter().zip(partials.chunks(sets)) {
                            let (left, sum) = (row.offset(offset, DType::U8), own[turn % sets]);
                            sum.set(
                                tile.read_left(left).splat(tile.lanes).mul_add(centred, sum.get()),
                            );
                        }
                    });
                    let scale = self.parameter(self.weights.levels.scales, place);
                    for (row, own) in partials.chunks(sets).enumerate() {
                        let total =
                            own[1..].iter().fold(own[0].get(), |total, it| total + it.get());
                        sums.add_scaled(row, vector, total, scale);
                    }
                }
            });
        });
    }

    /// Gives `body` each step of a group, its position in its word, and its levels less their zero.
    fn for_each_step(
        self,
        tile: Tile,
        place @ [number, vector]: [Val<'b>; 2],
        body: impl Fn(Val<'b>, usize, Val<'b>),
    ) {
        let (builder, bits) = (self.kernel.builder, self.weights.levels.bits);
        let per_word = u32::BITS as usize / bits;
        let zero = match self.weights.levels.zeros {
            Zeros::All(zero) => builder.float(zero as f64, tile.lanes),
            Zeros::Stored(zeros) => self.parameter(zeros, place),
        };
        let step = (self.first + number) * self.weights.levels.group;
        let words =
            self.weights.levels.words(self.kernel, step).offset(vector * tile.lanes, DType::U32);
        let entry = |at: usize| {
            let table = self.kernel.pointer(self.weights.places);
            table.offset(at, DType::U32).read(DType::U32, 1).splat(tile.lanes)
        };
        let place = |number: usize| {
            let (mask, bias) = (entry(2 * number), entry(2 * number + 1));
            (mask, bias, bias.bitcast(DType::F32) + zero)
        };
        let places: Vec<_> = (0..HALF_WORD / bits).map(place).collect();
        builder.repeat(self.weights.levels.group / per_word, 0, |position| {
            let word =
                words.offset(position * tile.columns(), DType::U32).read(DType::U32, tile.lanes);
            for turn in 0..per_word {
                // A level stays where it is in its half, and becomes a float's low digits.
                let (half, (mask, bias, offset)) =
                    (word >> (turn / places.len() * HALF_WORD), places[turn % places.len()]);
                let centred = ((half & mask) | bias).bitcast(DType::F32) - offset;
                body(position * per_word + turn, turn, centred);
            }
        });
    }

    fn prefetch(self, number: Val<'b>) {
        let levels = &self.weights.levels;
        levels.prefetch(self.kernel, (self.first + number) * levels.group, levels.group);
    }

    /// One vector of a group's scales or zero points, as `f32`.
    fn parameter(self, tensor: TensorId, [number, vector]: [Val<'b>; 2]) -> Val<'b> {
        let place = [self.first + number, vector];
        self.weights.levels.parameter(self.kernel, tensor, place).to(DType::F32)
    }
}
