//! Exact products of quantised activations and weights, on the tensor cores for bytes.
//!
//! The activations are multiplied as they are stored, with their zero point in any padding. What
//! that added is taken off in the epilogue:
//!
//! ```text
//! Σ (level - zero) · weight = Σ level · weight - zero · Σ weight
//! ```

use kernym_format::{DType, Tensor};

use crate::dsl::{BinaryOp, Expr, Guard, Index, Kind, TensorId, TensorType};
use crate::error::Result;
use crate::schedule::cuda::stage::Source;
use crate::schedule::structure::{Product, hole_for, integer_range, unguarded};
use crate::schedule::template::Tensors;

/// A left factor that is `level - zero`, and zero in its padding.
pub(super) struct Bytes {
    /// The type of the levels.
    pub dtype: DType,
    /// With the guards of the padding.
    levels: Expr,
    /// An `i32` that does not depend on the depth.
    zero: Expr,
}

impl Bytes {
    /// Its left factor, if that is made of bytes and the right factor is a weight that fits an `i8`.
    pub fn find(shape: &Product, tensors: &Tensors) -> Option<Self> {
        if !shape.is_integer() || !shape.has_weights(|expr| tensors.is_constant(expr)) {
            return None;
        }
        let (low, high) = weight_range(&shape.right, tensors)?;
        let found = Self::of(&shape.left, &[])?;
        let (least, most) = integer_range(&found.zero)?;
        let (first, last) = integer_range(&found.levels)?;
        let suits = [low, high].iter().all(|&end| i8::try_from(end).is_ok())
            && first <= least
            && most <= last
            && !found.zero.free().has(shape.depth.id);
        suits.then_some(found)
    }

    fn of(factor: &Expr, guards: &[Guard]) -> Option<Self> {
        match factor.kind() {
            Kind::Select(condition, inside, padding) if integer_range(padding) == Some((0, 0)) => {
                let Kind::InBounds(more) = condition.kind() else { return None };
                Self::of(inside, &[guards, more].concat())
            }
            Kind::Binary(BinaryOp::Sub, levels, zero) => {
                let plain = Self::of(levels, guards)
                    .filter(|it| it.zero.as_const().is_some_and(|it| it.int() == 0))?;
                Some(Self { zero: unguarded(zero, guards), ..plain })
            }
            Kind::Cast(DType::I32, levels) if matches!(levels.dtype(), DType::U8 | DType::I8) => {
                let own = &levels.as_load()?.guards;
                let missing = guards.iter().filter(|guard| !own.contains(guard)).cloned().collect();
                // A level that has guards of its own reads as zero outside them, and not as the zero point.
                own.iter().all(|guard| guards.contains(guard)).then(|| Self {
                    dtype: levels.dtype(),
                    levels: levels.clone().guarded(missing),
                    zero: Expr::constant(0.0, DType::I32),
                })
            }
            _ => None,
        }
    }

    fn has_zero_point(&self) -> bool {
        self.zero.folded().is_none_or(|zero| zero.int() != 0)
    }

    pub fn source(&self, shape: &Product) -> Source {
        let source = Source::new(&self.levels, shape.row, shape.depth);
        let is_padded = self.levels.as_load().is_some_and(|load| !load.guards.is_empty());
        if is_padded && self.has_zero_point() {
            source.padded_with(self.zero.cast(self.dtype))
        } else {
            source
        }
    }

    /// The epilogue for a sum of levels. `weights` is the right factor as `[batch][column][depth]`.
    pub fn epilogue(
        &self,
        shape: &Product,
        weights: TensorId,
        tensors: &mut Tensors,
    ) -> Result<Expr> {
        if !self.has_zero_point() {
            return Ok(shape.epilogue.clone());
        }
        let axes = [shape.batch, shape.column];
        let ty = TensorType::new(DType::I32, &axes.map(|axis| axis.extent));
        let offset = Index::flatten(&axes.map(Index::from), &ty.shape);
        let sums = tensors.derive_weight(ty, weights, column_sums)?;
        let added = &self.zero * Expr::load(sums, DType::I32, vec![offset], Vec::new());
        let sum = hole_for(DType::I32);
        Ok(shape.epilogue.replace(&mut [(sum.clone(), sum - added)].into()))
    }
}

/// The range of a weight less its zero points. Those are few, and are read to find out whether they
/// leave the weight within a byte, as the zeros of a symmetric quantiser do.
fn weight_range(factor: &Expr, tensors: &Tensors) -> Option<(i64, i64)> {
    let Some((levels, zero)) = factor.as_binary(BinaryOp::Sub) else {
        return integer_range(factor);
    };
    let stored = || {
        let Kind::Cast(_, byte) = zero.kind() else { return None };
        let load = byte.as_load().filter(|load| load.guards.is_empty())?;
        let values = tensors.constant(load.tensor)?.scalars().ok()?;
        let values = || values.iter().map(|value| value.int());
        values().min().zip(values().max())
    };
    let zeros = zero.folded().map(|it| (it.int(), it.int())).or_else(stored)?;
    integer_range(levels).map(|(low, high)| (low - zeros.1, high - zeros.0))
}

fn column_sums(weights: &Tensor, _: &TensorType) -> Vec<u8> {
    let sum =
        |column: &[u8]| column.iter().fold(0i32, |sum, &it| sum.wrapping_add((it as i8).into()));
    weights
        .bytes()
        .chunks(weights.shape()[2])
        .flat_map(|column| sum(column).to_le_bytes())
        .collect()
}
