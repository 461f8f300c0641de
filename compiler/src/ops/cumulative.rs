//! Running totals.

use crate::dsl::{Expr, Index, Order, TaskBuilder, TensorRef};

#[derive(Clone, Copy)]
pub(crate) struct Cumulative {
    pub combine: fn(Expr, Expr) -> Expr,
    /// The total of no elements.
    pub identity: f64,
    pub axis: usize,
    /// Whether an element is left out of its own total.
    pub exclusive: bool,
    pub order: Order,
}

impl Cumulative {
    pub fn build(self, task: &mut TaskBuilder, x: &TensorRef) -> TensorRef {
        let identity = Expr::constant(self.identity, x.dtype());
        let lag = i64::from(self.exclusive) * if self.order == Order::Ascending { 1 } else { -1 };
        let initial = |_: &[Index]| identity.clone();
        let totals =
            task.scan("totals", x.shape(), self.axis, self.order, initial, |task, t, total| {
                task.map("next", total.shape(), |i| {
                    let mut index = i.to_vec();
                    index.insert(self.axis, t - lag);
                    (self.combine)(total.at(i), x.at_or(index, &identity))
                })
            });
        task.stored_as(totals, x.dtype())
    }
}
