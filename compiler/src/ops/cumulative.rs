//! Running sums and products, in blocks: `n√n` work, where one reduction would take `n²`.

use crate::dsl::{Expr, Index, Reduction, TaskBuilder, TensorRef};

#[derive(Clone, Copy)]
pub(crate) struct Cumulative {
    pub op: Reduction,
    pub axis: usize,
    /// Whether an element is left out of its own total.
    pub exclusive: bool,
    /// Whether totals run from the end.
    pub reverse: bool,
}

impl Cumulative {
    /// The total of each block of `x`.
    pub fn blocks(self, task: &mut TaskBuilder, x: &TensorRef) -> TensorRef {
        let (length, block) = (x.shape()[self.axis], self.block(x));
        let mut shape = x.shape().to_vec();
        shape[self.axis] = length.div_ceil(block);
        task.reduce("blocks", &shape, self.op, &[block], |i, k| {
            self.read(x, i, self.turned(x, &i[self.axis] * block as i64 + &k[0]))
        })
    }

    /// Combines the whole `blocks` before each element with the rest of its own block.
    pub fn totals(self, task: &mut TaskBuilder, x: &TensorRef, blocks: &TensorRef) -> TensorRef {
        let block = self.block(x);
        let totals = task.reduce("totals", x.shape(), self.op, &[block], |i, k| {
            let (position, k) = (self.turned(x, i[self.axis].clone()), &k[0]);
            let (whole, rest) = (&position / block as i64, &position % block as i64);
            let first = |count: Index, term: Expr| {
                Expr::from(k.clone()).less_than(count).select(term, self.identity(x))
            };
            let own = self.read(x, i, self.turned(x, &whole * block as i64 + k));
            let earlier = first(whole, self.read(blocks, i, k.clone()));
            earlier.binary(self.op.combiner(), first(rest + i64::from(!self.exclusive), own))
        });
        task.stored_as(totals, x.dtype())
    }

    /// The length of a block, which is also at least their number.
    fn block(self, x: &TensorRef) -> usize {
        x.shape()[self.axis].saturating_sub(1).isqrt() + 1
    }

    fn turned(self, x: &TensorRef, position: Index) -> Index {
        if self.reverse {
            Index::from(x.shape()[self.axis] as i64 - 1) - position
        } else {
            position
        }
    }

    fn read(self, x: &TensorRef, index: &[Index], position: Index) -> Expr {
        let mut index = index.to_vec();
        index[self.axis] = position;
        x.at_or(index, self.identity(x))
    }

    fn identity(self, x: &TensorRef) -> Expr {
        Expr::scalar(self.op.identity(x.dtype()), x.dtype())
    }
}
