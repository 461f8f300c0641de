//! The memory that one entry of a scan works in: two buffers for the state, which swap at every
//! step, and then the nodes that it keeps.

use kernym_format::DType;

use super::step::Step;
use crate::dsl::{Expr, TensorId};
use crate::kir::Val;
use crate::schedule::template::launch::ALIGNMENT;
use crate::schedule::template::{Emitter, Operand};
use crate::size::Size;

/// Stands for the buffer that the next state is written to.
const NEXT: TensorId = TensorId(usize::MAX - 1);

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Memory {
    state: Operand,
    nodes: Vec<Operand>,
}

impl Memory {
    pub fn new(step: &Step) -> Self {
        Self { state: step.state.operand, nodes: step.nodes.iter().map(|it| it.operand).collect() }
    }

    /// Where a step writes an element of the next state.
    pub fn next_place(step: &Step) -> Expr {
        step.state.place.rename_tensors(&|_| NEXT)
    }

    pub fn holds(&self, tensor: TensorId) -> bool {
        self.nodes.iter().chain([&self.state]).any(|kept| kept.tensor == tensor)
    }

    pub fn bytes(&self) -> Size {
        self.nodes.iter().chain([&self.state; 2]).map(bytes).sum()
    }

    /// Lets expressions find the tensors at `start`, as they are after `count` steps. The initial
    /// state is written as the next state of any odd count.
    pub fn bind<'b>(&self, kernel: &Emitter<'b>, start: Val<'b>, count: Val<'b>) {
        let buffer = |count: Val<'b>| start.offset(count % 2 * bytes(&self.state), DType::U8);
        kernel.bind(self.state, buffer(count));
        kernel.bind(Operand { tensor: NEXT, ..self.state }, buffer(count + 1));
        let mut used = bytes(&self.state) * 2;
        for &kept in &self.nodes {
            kernel.bind(kept, start.offset(used, DType::U8));
            used += bytes(&kept);
        }
    }
}

fn bytes(kept: &Operand) -> Size {
    (kept.elements * kept.dtype.size()).next_multiple_of(ALIGNMENT)
}
