//! Scaled dot-product attention.

use super::{Function, Op};
use crate::dsl::{BinaryOp, Scalar, TaskBuilder, TensorRef};
use crate::error::Result;

/// `softmax(query · keys × scale + mask) · values`, with the keys already transposed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub scale: Scalar,
    /// Whether a row with every key masked out gives zeros, as in PyTorch, rather than NaN.
    pub zero_masked_rows: bool,
}

impl Attention {
    pub(super) fn build(
        &self,
        task: &mut TaskBuilder,
        [query, keys, values]: [&TensorRef; 3],
        mask: Option<&TensorRef>,
    ) -> Result<TensorRef> {
        let product = Op::MatMul.build(task, &[query.clone(), keys.clone()])?;
        let mut scores =
            task.map("scores", product.shape(), |i| product.at(i) * self.scale.float());
        if let Some(mask) = mask {
            let add = Op::Elementwise(Function::Binary(BinaryOp::Add));
            scores = add.build(task, &[scores, mask.clone()])?;
        }
        let last = scores.ty.rank().saturating_sub(1);
        let mut weights = Op::Softmax(vec![last]).build(task, &[scores])?;
        if self.zero_masked_rows {
            weights = task.map("weights", weights.shape(), |i| {
                weights.at(i).is_nan().select(0.0, weights.at(i))
            });
        }
        let mixed = Op::MatMul.build(task, &[weights, values.clone()])?;
        Ok(task.stored_as(mixed, values.dtype()))
    }
}
