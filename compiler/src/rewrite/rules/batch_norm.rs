//! Folds a batch norm into the weights of the convolution before it. This changes rounding.

use super::{Match, New, Rule, fold_binary};
use crate::dsl::{BinaryOp, Scalar, TensorType, UnaryOp};
use crate::graph::Constant;
use crate::ops::{Function, Op};

pub(super) fn rules() -> Vec<Rule> {
    ["(conv ?window ?x ?weights)", "(conv ?window ?x ?weights ?bias)"]
        .map(|conv| format!("(batch_norm ?epsilon {conv} ?scale ?shift ?mean ?variance)"))
        .map(|pattern| Rule::new("fold-batch-norm", &pattern, fold))
        .into()
}

fn fold(m: &mut Match) -> Option<New> {
    let (conv, Op::BatchNorm { epsilon }) = (m.records[0], m.attributes("?epsilon")?) else {
        return None;
    };
    if !m.terms.is_private(conv.class) {
        return None;
    }
    let ty = m.terms.ty(m.get("?weights")?);
    let number = |value: Scalar| {
        New::constant(Constant::from_scalars(&TensorType::new(ty.dtype, &[]), [value]))
    };

    let variance = fold_binary(BinaryOp::Add, m.constant("?variance")?, number(*epsilon));
    let deviation = New::fold(Op::Elementwise(Function::Unary(UnaryOp::Sqrt)), [variance]);
    let factor = fold_binary(BinaryOp::Div, m.constant("?scale")?, deviation);

    let mut per_filter = vec![1; ty.rank()];
    per_filter[0] = ty.shape[0];
    let column = New::fold(Op::Reshape(per_filter), [factor.clone()]);
    let weights = fold_binary(BinaryOp::Mul, m.constant("?weights")?, column);

    let bias =
        if m.get("?bias").is_some() { m.constant("?bias")? } else { number(Scalar::Float(0.0)) };
    let centred = fold_binary(BinaryOp::Sub, bias, m.constant("?mean")?);
    let scaled = fold_binary(BinaryOp::Mul, centred, factor);
    let bias = fold_binary(BinaryOp::Add, scaled, m.constant("?shift")?);

    let mut origins = conv.origins.clone();
    origins.absorb(&m.root().origins);
    Some(New::apply(conv.op.clone(), [m.operand("?x")?, weights, bias], origins))
}
