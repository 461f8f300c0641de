//! What importers add nodes with. Every node that one source node becomes gets the same origins.

mod einsum;
mod fourier;
mod steer;

use kernym_format::DType;

pub(crate) use einsum::einsum;
pub(crate) use fourier::{MAX_TRANSFORM_LENGTH, fourier, fourier_basis};
pub(crate) use steer::Steer;

use super::{Graph, Origins, Removal, ValueId};
use crate::constant::Constant;
use crate::dsl::{BinaryOp, Expr, Scalar, TaskBuilder, TensorRef, TensorType};
use crate::error::Result;
use crate::ops::{Class, Function, Op, broadcast};
use crate::size::Size;

pub(crate) trait Build {
    fn graph(&self) -> &Graph;

    /// The graph, and the origins of the source node that is being imported.
    fn parts(&mut self) -> (&mut Graph, &Origins);

    fn shape(&self, value: ValueId) -> Vec<Size> {
        self.graph()[value].ty.shape.clone()
    }

    fn rank(&self, value: ValueId) -> usize {
        self.graph()[value].ty.rank()
    }

    fn dtype(&self, value: ValueId) -> DType {
        self.graph()[value].ty.dtype
    }

    fn add(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        let (graph, origins) = self.parts();
        graph.add(op, inputs, origins.clone())
    }

    fn apply(&mut self, function: Function, inputs: &[ValueId]) -> Result<ValueId> {
        self.add(Op::Elementwise(function), inputs)
    }

    fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.apply(Function::Binary(op), &[a, b])
    }

    fn reshape(&mut self, value: ValueId, shape: &[Size]) -> Result<ValueId> {
        self.add(Op::Reshape(shape.to_vec()), &[value])
    }

    fn cast(&mut self, value: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(value) == dtype {
            return Ok(value);
        }
        self.apply(Function::Cast(dtype), &[value])
    }

    /// Applies an operator that `body` defines.
    fn define(
        &mut self,
        word: &str,
        class: Class,
        inputs: &[ValueId],
        body: impl FnOnce(&mut TaskBuilder, &[TensorRef]) -> Result<TensorRef>,
    ) -> Result<ValueId> {
        let op = Op::defined(word, class, &self.graph().types(inputs), body)?;
        self.add(op, inputs)
    }

    /// Applies an elementwise function, with broadcasting. `word` stands for it in symbols.
    fn map<const N: usize>(
        &mut self,
        word: &str,
        inputs: [ValueId; N],
        element: impl FnOnce([Expr; N]) -> Expr,
    ) -> Result<ValueId> {
        self.define(word, Class::Elementwise, &inputs, |task, x| {
            let shape = broadcast(&x.iter().map(TensorRef::shape).collect::<Vec<_>>())?;
            Ok(task.map_as(word, x[0].dtype(), &shape, |i| {
                element(std::array::from_fn(|operand| x[operand].broadcast_at(i)))
            }))
        })
    }

    fn scalar(&mut self, value: f64, dtype: DType) -> ValueId {
        let ty = TensorType::scalar(dtype);
        self.parts().0.add_constant(Constant::from_scalars(&ty, [Scalar::number(value, dtype)]))
    }

    /// Adds `constant` as the node's result, and records that the node was folded.
    fn folded(&mut self, constant: impl Into<Constant>) -> ValueId {
        let (graph, origins) = self.parts();
        graph.remove(&origins.sources, Removal::Folded);
        graph.add_constant(constant)
    }

    /// Gives `value` as the node's result, and records that the node was removed as an identity.
    fn unchanged(&mut self, value: ValueId) -> ValueId {
        let (graph, origins) = self.parts();
        graph.remove(&origins.sources, Removal::Identity);
        value
    }
}
