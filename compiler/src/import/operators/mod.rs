//! The table of ONNX operators. An importer reads attributes; `ops` holds the mathematics.

mod constant;
mod elementwise;
mod gather;
mod layout;
mod norm;
mod pool;
mod product;
mod reduce;
mod window;

use super::node::Node;
use super::proto::{GraphProto, NodeProto, is_standard};
use crate::dsl::{BinaryOp, Reduction, UnaryOp};
use crate::error::Result;
use crate::graph::ValueId;
use crate::ops::{Function, ReduceKind};

#[derive(Clone, Copy)]
pub(super) enum Importer {
    /// Applies the function to the inputs.
    Function(Function),
    One(fn(&mut Node) -> Result<ValueId>),
    Many(fn(&mut Node) -> Result<Vec<ValueId>>),
    /// Chooses a subgraph, whose outputs are the node's.
    Branch(for<'m> fn(&mut Node<'_, 'm>) -> Result<&'m GraphProto>),
}

pub(super) fn find(node: &NodeProto) -> Option<Importer> {
    standard(&node.op_type).filter(|_| is_standard(&node.domain))
}

/// The importer of an operator of ONNX's own domain.
pub(super) fn standard(op_type: &str) -> Option<Importer> {
    use Importer::{Branch, Many, One};
    let function = Importer::Function;
    let unary = |op| function(Function::Unary(op));
    let binary = |op| function(Function::Binary(op));
    Some(match op_type {
        "Abs" => unary(UnaryOp::Abs),
        "Add" => binary(BinaryOp::Add),
        "And" | "BitwiseAnd" => binary(BinaryOp::And),
        "AveragePool" => One(pool::average),
        "BatchNormalization" => One(norm::batch),
        "Cast" => One(elementwise::cast),
        "CastLike" => One(elementwise::cast_like),
        "Ceil" => unary(UnaryOp::Ceil),
        "Concat" => One(layout::concat),
        "Constant" => One(constant::constant),
        "ConstantOfShape" => One(constant::of_shape),
        "Conv" => One(product::conv),
        "Cos" => unary(UnaryOp::Cos),
        "Div" => binary(BinaryOp::Div),
        "Dropout" => Many(elementwise::dropout),
        "Equal" => binary(BinaryOp::Eq),
        "Erf" => unary(UnaryOp::Erf),
        "Exp" => unary(UnaryOp::Exp),
        "Expand" => One(layout::expand),
        "Flatten" => One(layout::flatten),
        "Floor" => unary(UnaryOp::Floor),
        "Gather" => One(gather::gather),
        "GatherElements" => One(gather::elements),
        "GatherND" => One(gather::nd),
        "Gelu" => One(elementwise::gelu),
        "Gemm" => One(product::gemm),
        "GlobalAveragePool" => One(|node| pool::global(node, ReduceKind::Mean)),
        "GlobalMaxPool" => One(|node| pool::global(node, ReduceKind::Plain(Reduction::Max))),
        "Greater" => function(Function::Greater),
        "GreaterOrEqual" => function(Function::GreaterOrEqual),
        "Identity" => One(|node| Ok(node.unchanged(node.input(0)?))),
        "If" => Branch(constant::branch),
        "IsNaN" => function(Function::IsNan),
        "LayerNormalization" => Many(norm::layer),
        "Less" => binary(BinaryOp::Lt),
        "LessOrEqual" => binary(BinaryOp::Le),
        "Log" => unary(UnaryOp::Log),
        "MatMul" => One(product::matmul),
        "Max" => One(|node| elementwise::fold(node, BinaryOp::Max)),
        "MaxPool" => Many(pool::max),
        "Min" => One(|node| elementwise::fold(node, BinaryOp::Min)),
        "Mul" => binary(BinaryOp::Mul),
        "Neg" => unary(UnaryOp::Neg),
        "Not" | "BitwiseNot" => unary(UnaryOp::Not),
        "Or" | "BitwiseOr" => binary(BinaryOp::Or),
        "Pow" => One(elementwise::pow),
        "Range" => One(constant::range),
        "Reciprocal" => function(Function::Reciprocal),
        "ReduceMax" => One(|node| reduce::plain(node, Reduction::Max)),
        "ReduceMean" => One(reduce::mean),
        "ReduceMin" => One(|node| reduce::plain(node, Reduction::Min)),
        "ReduceProd" => One(|node| reduce::plain(node, Reduction::Product)),
        "ReduceSum" => One(|node| reduce::plain(node, Reduction::Sum)),
        "Relu" => function(Function::Relu),
        "Reshape" => One(layout::reshape),
        "Round" => unary(UnaryOp::Round),
        "Shape" => One(constant::shape),
        "Sigmoid" => function(Function::Sigmoid),
        "Sin" => unary(UnaryOp::Sin),
        "Size" => One(constant::element_count),
        "Slice" => One(layout::slice),
        "Softmax" => One(norm::softmax),
        "Split" => Many(layout::split),
        "Sqrt" => unary(UnaryOp::Sqrt),
        "Squeeze" => One(layout::squeeze),
        "Sub" => binary(BinaryOp::Sub),
        "Sum" => One(|node| elementwise::fold(node, BinaryOp::Add)),
        "Tanh" => unary(UnaryOp::Tanh),
        "Transpose" => One(layout::transpose),
        "Unsqueeze" => One(layout::unsqueeze),
        "Where" => function(Function::Where),
        "Xor" | "BitwiseXor" => binary(BinaryOp::Xor),
        _ => return None,
    })
}
