//! Functions of single elements, applied with broadcasting.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use kernym_format::DType;

use super::narrow::Narrowing;
use crate::dsl::{BinaryOp, Expr, TaskBuilder, TensorRef, UnaryOp};
use crate::error::{Result, refuse};
use crate::size::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Function {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Cast(DType),
    /// ONNX's cast to a narrow type.
    Narrow(Narrowing),
    Bitcast {
        from: DType,
        to: DType,
    },
    Where,
    Greater,
    GreaterOrEqual,
    IsNan,
    Reciprocal,
    Relu,
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
}

impl Function {
    pub fn word(self) -> String {
        match self {
            Self::Binary(BinaryOp::Eq) => "equal",
            Self::Binary(BinaryOp::Lt) => "less",
            Self::Binary(BinaryOp::Le) => "less_or_equal",
            Self::Unary(op) => return op.to_string(),
            Self::Binary(op) => return op.to_string(),
            Self::Cast(_) | Self::Narrow(_) => "cast",
            Self::Bitcast { .. } => "bitcast",
            Self::Where => "where",
            Self::Greater => "greater",
            Self::GreaterOrEqual => "greater_or_equal",
            Self::IsNan => "is_nan",
            Self::Reciprocal => "reciprocal",
            Self::Relu => "relu",
            Self::Sigmoid => "sigmoid",
            Self::Silu => "silu",
            Self::Gelu | Self::GeluTanh => "gelu",
        }
        .into()
    }

    pub fn element(self, operands: &[Expr]) -> Expr {
        match (self, operands) {
            (Self::Unary(op), [x]) => x.unary(op),
            (Self::Binary(op), [a, b]) => a.binary(op, b.clone()),
            (Self::Cast(dtype), [x]) => x.cast(dtype),
            (Self::Narrow(narrowing), [x]) => narrowing.element(x),
            (Self::Bitcast { from, to }, [x]) => x.bitcast(from, to),
            (Self::Where, [condition, a, b]) => condition.select(a, b),
            (Self::Greater, [a, b]) => b.less_than(a),
            (Self::GreaterOrEqual, [a, b]) => b.at_most(a),
            (Self::IsNan, [x]) => x.is_nan(),
            (Self::Reciprocal, [x]) => 1.0 / x.clone(),
            (Self::Relu, [x]) => x.max(0),
            (Self::Sigmoid, [x]) => 1.0 / ((-x).exp() + 1.0),
            (Self::Silu, [x]) => x / ((-x).exp() + 1.0),
            // The usual `1 + erf` and `1 + tanh` cancel in the negative tail.
            (Self::Gelu, [x]) => x * 0.5 * (x * -FRAC_1_SQRT_2).unary(UnaryOp::Erfc),
            (Self::GeluTanh, [x]) => {
                let gate = (x + x.pow(3.0) * 0.044715) * (2.0 * FRAC_2_PI.sqrt());
                x * Self::Sigmoid.element(&[gate])
            }
            _ => {
                Expr::mistake(format!("`{}` cannot take {} operands", self.word(), operands.len()))
            }
        }
    }
}

/// The shape that NumPy's broadcasting gives to operands of these shapes.
pub(crate) fn broadcast(shapes: &[&[Size]]) -> Result<Vec<Size>> {
    let mut result = vec![Size::ONE; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (joint, &size) in result.iter_mut().rev().zip(shape.iter().rev()) {
            match joint.broadcast(size)? {
                Some(size) => *joint = size,
                None => refuse!("the shapes {shapes:?} do not broadcast together"),
            }
        }
    }
    Ok(result)
}

pub(super) fn apply(
    task: &mut TaskBuilder,
    function: Function,
    operands: &[TensorRef],
) -> Result<TensorRef> {
    let shape = broadcast(&operands.iter().map(TensorRef::shape).collect::<Vec<_>>())?;
    // An `f32` with no axes is a number that was kept exact. It does not widen a half.
    let is_number = |x: &&TensorRef| x.dtype() == DType::F32 && x.shape().is_empty();
    let values = &operands[usize::from(function == Function::Where).min(operands.len())..];
    let dtype = match (function, values.iter().rfind(|x| !is_number(x))) {
        (Function::Cast(dtype) | Function::Bitcast { to: dtype, .. }, _) => dtype,
        (_, last) => last.map_or(DType::F32, TensorRef::dtype),
    };
    Ok(task.map_as(&function.word(), dtype, &shape, |i| {
        function.element(&operands.iter().map(|x| x.broadcast_at(i)).collect::<Vec<_>>())
    }))
}
