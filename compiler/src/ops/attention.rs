//! Scaled dot-product attention.

use super::{Function, Op, norm};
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
    /// Those with every key masked out. A NaN among the scores still shows.
    Masked,
    /// All of them, which is how PyTorch's exporter spells attention out.
    Nan,
}

impl Attention {
    pub(super) fn build(
        &self,
        task: &mut TaskBuilder,
        [query, keys, values]: [&TensorRef; 3],
        mask: Option<&TensorRef>,
    ) -> Result<TensorRef> {
        let mut scores = self.scores(task, query, keys)?;
        if let Some(mask) = mask {
            let add = Op::Elementwise(Function::Binary(BinaryOp::Add));
            scores = add.build(task, &[scores, mask.clone()])?;
        }
        self.mix(task, &scores, values)
    }

    /// `query · keys × scale`.
    pub fn scores(
        &self,
        task: &mut TaskBuilder,
        query: &TensorRef,
        keys: &TensorRef,
    ) -> Result<TensorRef> {
        let product = Op::MatMul.build(task, &[query.clone(), keys.clone()])?;
        let scaled = |i: &[_]| product.at(i) * self.scale.float();
        Ok(task.map_as("scores", product.dtype(), product.shape(), scaled))
    }

    /// `softmax(scores) · values`.
    pub fn mix(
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
        Op::MatMul.build(task, &[weights, values.clone()])
    }
}
