//! Folds the DequantizeLinear nodes before a product into it, so that it multiplies their levels:
//! integers, or floats of 8 bits.
//!
//! The QuantizeLinear after it then fuses into its epilogue, as any elementwise operator does.

use kernym_format::{DType, Minifloat};

use super::quantize::{self, Factor};
use crate::dsl::TensorRef;
use crate::error::Result;
use crate::graph::{Build, ValueId};
use crate::import::node::{Dequantised, Node};
use crate::ops::{Class, Op};
use crate::size::Size;

/// A longer sum of products of bytes could overflow an `i32`.
const MAX_DEPTH: usize = i32::MAX as usize / (255 * 255);

/// The dequantised factors of a product that can be computed on their levels.
pub(super) struct Factors([Dequantised; 2]);

impl Factors {
    /// The node's first two inputs, if both are bytes or both are floats of 8 bits. The first must have one
    /// scale, and the second one or else one for each position along the axis `columns`. Each sum has `depth` terms.
    pub fn of(node: &Node, columns: usize, depth: Size) -> Result<Option<Self>> {
        let found = [node.input(0)?, node.input(1)?].map(|it| node.builder.dequantised.get(&it));
        let [Some(&left), Some(&right)] = found else { return Ok(None) };
        let is_bytes = |it: &Dequantised| matches!(node.dtype(it.levels), DType::U8 | DType::I8);
        let are_bytes = is_bytes(&left)
            && is_bytes(&right)
            && node.dtype(node.input(0)?) == DType::F32
            && depth.is_at_most(MAX_DEPTH);
        let suits = (are_bytes || is_float8(node, left)? && is_float8(node, right)?)
            && [left, right].iter().all(|it| node.rank(it.levels) >= 2)
            && left.axis.is_none()
            && right.axis.is_none_or(|axis| axis == columns)
            && node.graph().constant(node.input(0)?).is_none();
        Ok(suits.then_some(Self([left, right])))
    }

    pub fn levels(&self) -> [ValueId; 2] {
        self.0.map(|it| it.levels)
    }

    /// Applies `op` to `levels`, which are the factors' own or views of them, and scales the result.
    /// The second factor's channels lie along the first of `axes`, and the result's along the other.
    pub fn multiply(
        self,
        node: &mut Node,
        op: &Op,
        levels: [ValueId; 2],
        axes: [usize; 2],
    ) -> Result<ValueId> {
        for position in 0..2 {
            let origins = node.graph()[node.input(position)?].origins.clone();
            node.origins.absorb(&origins);
        }
        let product = if node.dtype(levels[0]).is_float() {
            node.define(&op.word(), Class::Product, &levels, |task, x| {
                let widened =
                    |x: &TensorRef| task.map("widened", x.shape(), |i| x.at(i).cast(DType::F32));
                let factors = Vec::from_iter(x.iter().map(widened));
                op.build(task, &factors)
            })?
        } else {
            let factor = |side: usize| Factor { values: levels[side], zero: self.0[side].zero };
            quantize::integer_product(node, op, [0, 1].map(factor), [0, axes[0]])?
        };
        let scaled = quantize::rescale(node, product, self.0.map(|it| it.scale), [0, axes[1]])?;
        node.cast(scaled, node.dtype(node.input(0)?))
    }
}

/// Whether its levels are floats of 8 bits, and any zero points are zeros.
fn is_float8(node: &Node, factor: Dequantised) -> Result<bool> {
    let dtype = node.dtype(factor.levels);
    if Minifloat::of(dtype).is_none() || dtype.bits() != 8 {
        return Ok(false);
    }
    factor.zero.map_or(Ok(true), |zeros| quantize::is_all_zeros(node, zeros))
}
