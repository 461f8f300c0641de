//! Splits the product of a gated MLP whose gate and values are two slices of one result.
//!
//! Each part then has a product of its own, and the gating becomes the epilogue of one.

use crate::dsl::BinaryOp;
use crate::ops::{Op, SliceAxis};
use crate::rewrite::pattern::{Match, Rule};
use crate::rewrite::term::{New, Record};

pub(super) fn rules() -> Vec<Rule> {
    let mut rules = Vec::new();
    for whole in ["(matmul ?x ?weights)", "(add (matmul ?x ?weights) ?bias)"] {
        for activation in ["silu", "gelu ?kind", "relu", "sigmoid"] {
            let pattern =
                format!("(mul ({activation} (slice ?gate {whole})) (slice ?values {whole}))");
            rules.push(Rule::new("split-gated-product", &pattern, split));
        }
    }
    rules
}

fn split(m: &mut Match) -> Option<New> {
    let (terms, [x, weights]) = (m.terms, [m.get("?x")?, m.get("?weights")?]);
    // The product, and the addition of its bias, come before each slice.
    let (whole, rest) = m.records.split_at(1 + usize::from(m.get("?bias").is_some()));
    let (product, result) = (whole[0], whole[whole.len() - 1]);
    let &[gate, activation, .., values, gating] = rest else { return None };
    let is_activation =
        |it: &Record| it.origins.sources.iter().all(|it| activation.origins.sources.contains(it));
    // Otherwise the whole product would still be needed, or might be merged with a sibling.
    let is_replaced = terms.readers(result.class).len() == 2
        && [result, gate].iter().all(|it| !terms.is_output(it.class))
        && (whole.len() == 1 || terms.has_single_use(product.class))
        && [activation, values].iter().all(|it| terms.has_single_use(it.class))
        && terms.readers(gate.class).all(|(reader, _)| is_activation(reader))
        && terms.readers(x).filter(|(reader, _)| reader.op == Op::MatMul).count() == 1;
    let [_, columns] = terms.ty(weights).shape[..] else { return None };
    if !is_replaced || m.get("?bias").is_some_and(|bias| terms.ty(bias).shape != [columns]) {
        return None;
    }

    let part = |slice: &Record| {
        let (Op::Slice(axes), shape) = (&slice.op, &result.ty.shape) else { return None };
        let &SliceAxis { start, length, .. } = axes.last()?;
        let own = |shape: &[_]| Op::Slice(SliceAxis::along(shape, shape.len() - 1, start, length));
        let cut = |class| New::fold(own(&terms.ty(class).shape), [New::Class(class)]);
        let mut origins = product.origins.clone();
        origins.absorb(&slice.origins);
        let operands = vec![New::Class(x), cut(weights)];
        let half = New::Apply { op: Op::MatMul, operands, origins, shared_by: 2 };
        (own(shape) == slice.op).then(|| match m.get("?bias") {
            Some(bias) => {
                New::apply(Op::binary(BinaryOp::Add), [half, cut(bias)], result.origins.clone())
            }
            None => half,
        })
    };
    let gate = New::apply(activation.op.clone(), [part(gate)?], activation.origins.clone());
    Some(New::apply(gating.op.clone(), [gate, part(values)?], gating.origins.clone()))
}
