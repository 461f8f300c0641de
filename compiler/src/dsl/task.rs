//! Tasks: inputs and named compute nodes.

use kernym_runtime::DType;

use super::{Expr, Var};
use crate::error::{Result, refuse};

/// The most axes that a tensor, or a reduction, may have.
pub(crate) const MAX_RANK: usize = 16;
/// Kernels on the GPU count elements in 32 bits, with room to step past the end.
const MAX_ELEMENTS: usize = (1 << 31) - (1 << 20);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorType {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl TensorType {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The variables that a node of this type is written in.
    pub fn axes(&self) -> Vec<Var> {
        Var::sequence(0, &self.shape)
    }

    /// Refuses a tensor that is past the limits, before anything is allocated for it.
    pub fn check(&self) -> Result<()> {
        if self.rank() > MAX_RANK {
            refuse!("a tensor of rank {} is past the limit of {MAX_RANK}", self.rank());
        }
        let elements = self.shape.iter().try_fold(1, |n: usize, &size| n.checked_mul(size.max(1)));
        if elements.is_none_or(|elements| elements > MAX_ELEMENTS) {
            refuse!("a tensor of {self} is past the limit of {MAX_ELEMENTS} elements");
        }
        Ok(())
    }
}

/// A tensor's position in its task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct TensorId(pub usize);

/// An input or a compute node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TaskTensor {
    pub name: String,
    pub ty: TensorType,
    /// An element in terms of [`TensorType::axes`] and earlier tensors; an input has none.
    pub body: Option<Expr>,
}

/// A named computation, made by a [`TaskBuilder`](super::TaskBuilder).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub(crate) name: String,
    pub(crate) tensors: Vec<TaskTensor>,
    pub(crate) outputs: Vec<TensorId>,
}

impl Task {
    /// The name that its kernels' symbols start with.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn tensor(&self, id: TensorId) -> &TaskTensor {
        &self.tensors[id.0]
    }

    pub(crate) fn ids(&self) -> impl DoubleEndedIterator<Item = TensorId> + use<> {
        (0..self.tensors.len()).map(TensorId)
    }

    pub(crate) fn inputs(&self) -> impl Iterator<Item = TensorId> {
        self.ids().filter(|&id| self.tensor(id).body.is_none())
    }

    pub(crate) fn output_type(&self, position: usize) -> &TensorType {
        &self.tensor(self.outputs[position]).ty
    }
}
