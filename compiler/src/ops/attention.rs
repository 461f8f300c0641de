//! Scaled dot-product attention.

use super::class::Class;
use super::elementwise::{self, Function};
use super::{norm, product};
use crate::dsl::{BinaryOp, Scalar, TaskBuilder, TensorRef};
use crate::error::Result;

/// `softmax(query · keys × scale + mask) · values`, with the keys already transposed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub scale: Scalar,
    pub zeroed: Option<ZeroedRows>,
}

/// The rows of attention that give zeros where a plain softmax gives NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ZeroedRows {
    /// The rows in which every key is masked out. A NaN among the scores still gives NaN.
    Masked,
    /// Every row that would be NaN. PyTorch's exporter writes attention this way.
    Nan,
}

impl Attention {
    /// Attention must cost less than the second of the two products that it replaces. When the
    /// most costly path runs through the values, that product is all that it is compared with.
    pub(super) const COST: u64 = Class::Product.cost() * 9 / 10;

    /// A soft `cap` bounds the scores before the mask is added.
    pub fn build(
        &self,
        task: &mut TaskBuilder,
        [query, keys, values]: [&TensorRef; 3],
        cap: Option<f64>,
        mask: Option<&TensorRef>,
    ) -> Result<TensorRef> {
        let mut scores = self.scores(task, query, keys)?;
        if let Some(cap) = cap {
            let capped = |i: &[_]| (scores.at(i) / cap).tanh() * cap;
            scores = task.map_as("capped", scores.dtype(), scores.shape(), capped);
        }
        if let Some(mask) = mask {
            let add = Function::Binary(BinaryOp::Add);
            scores = elementwise::apply(task, add, &[scores, mask.clone()])?;
        }
        self.weighted_values(task, &scores, values)
    }

    /// `query · keys × scale`.
    pub fn scores(
        &self,
        task: &mut TaskBuilder,
        query: &TensorRef,
        keys: &TensorRef,
    ) -> Result<TensorRef> {
        let product = product::matmul(task, query, keys)?;
        let scaled = |i: &[_]| product.at(i) * self.scale.float();
        Ok(task.map_as("scores", product.dtype(), product.shape(), scaled))
    }

    /// `softmax(scores) · values`.
    pub fn weighted_values(
        &self,
        task: &mut TaskBuilder,
        scores: &TensorRef,
        values: &TensorRef,
    ) -> Result<TensorRef> {
        let last = scores.ty.rank().saturating_sub(1);
        let [max, mut weights] = norm::softmax(task, scores, &[last])?;
        if let Some(zeroed) = self.zeroed {
            weights = task.map("weights", weights.shape(), |i| {
                let is_zeroed = match zeroed {
                    ZeroedRows::Masked => max.at(&i[..last]).equals(f64::NEG_INFINITY),
                    ZeroedRows::Nan => weights.at(i).is_nan(),
                };
                is_zeroed.select(0.0, weights.at(i))
            });
        }
        let weights = task.stored_as(weights, values.dtype());
        product::matmul(task, &weights, values)
    }
}
