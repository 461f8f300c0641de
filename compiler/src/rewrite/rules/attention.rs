//! Recognises attention. Its scale factors move behind the first product, which changes rounding.

use egg::Id;

use super::{Match, New, Rule, binary};
use crate::dsl::{BinaryOp, Scalar};
use crate::ops::{Attention, Op};
use crate::rewrite::term::{Record, Terms};

pub(super) fn rules() -> Vec<Rule> {
    let weights = "(softmax ?axes ?scores)";
    let zeroed = format!("(where (is_nan {weights}) ?0 {weights})");
    [weights, &zeroed]
        .map(|weights| Rule::new("attention", &format!("(matmul {weights} ?values)"), fuse))
        .into()
}

/// `value * scale`, and the operators that did the scaling.
struct Scaled<'a> {
    value: Id,
    scale: f64,
    records: Vec<&'a Record>,
}

/// Peels off up to two multiplications and divisions by a number.
fn unscale(terms: &Terms, value: Id) -> Scaled<'_> {
    let mut scaled = Scaled { value, scale: 1.0, records: Vec::new() };
    for _ in 0..2 {
        let step = terms.forms(scaled.value).find_map(|(record, operands)| {
            let &[inner, number] = operands else { return None };
            let number = terms.number(number).filter(|number| number.is_normal())?;
            match &record.op {
                op if *op == binary(BinaryOp::Mul) => Some((record, inner, number)),
                op if *op == binary(BinaryOp::Div) => Some((record, inner, number.recip())),
                _ => None,
            }
        });
        let Some((record, inner, factor)) = step else { break };
        (scaled.value, scaled.scale) = (inner, scaled.scale * factor);
        scaled.records.push(record);
    }
    scaled
}

/// Finds `query · keys × scale`, wherever the factors are. Gives the keys beside the rest.
fn scaled_product(terms: &Terms, scores: Id) -> Option<(Scaled<'_>, Id)> {
    let outer = unscale(terms, scores);
    let (product, operands) =
        terms.forms(outer.value).find(|(record, _)| record.op == Op::MatMul)?;
    let (query, keys) = (unscale(terms, operands[0]), unscale(terms, operands[1]));
    let scale = outer.scale * query.scale * keys.scale;
    let records = [query.records, keys.records, vec![product], outer.records].concat();
    // A product with weights is a layer of its own, such as a router, whatever follows it.
    let is_layer = terms.is_constant(keys.value) || !terms.is_private(product.class);
    (!is_layer).then_some((Scaled { value: query.value, scale, records }, keys.value))
}

fn fuse(m: &mut Match) -> Option<New> {
    let (terms, scores, values) = (m.terms, m.get("?scores")?, m.get("?values")?);
    let zero_masked_rows = m.get("?0").is_some();
    let softmax = m.records[0];
    let over_keys = softmax.op == Op::Softmax(vec![softmax.ty.rank().checked_sub(1)?]);
    let shared = terms.readers(softmax.class).len() > 1 + usize::from(zero_masked_rows);
    if !over_keys || shared || terms.is_output(softmax.class) {
        return None;
    }
    let masked = || {
        let mut sums = terms.forms(scores).filter(|(record, _)| record.op == binary(BinaryOp::Add));
        sums.find_map(|(add, operands)| {
            let (mut product, keys) = scaled_product(terms, operands[0])?;
            product.records.push(add);
            Some((product, keys, Some(operands[1])))
        })
    };
    let plain = scaled_product(terms, scores).map(|(product, keys)| (product, keys, None));
    let (product, keys, mask) = plain.or_else(masked)?;
    let operands = [product.value, keys, values];
    if operands.iter().any(|&operand| terms.ty(operand).rank() < 2) {
        return None;
    }
    // The products say where attention is; a scale or a softmax may have a module of its own.
    let helpers = std::mem::take(&mut m.records);
    let (products, others): (Vec<_>, Vec<_>) =
        product.records.into_iter().chain(helpers).partition(|record| record.op == Op::MatMul);
    m.records = products;
    let mut origins = m.origins();
    others.iter().for_each(|record| origins.absorb(&record.origins));
    let op = Op::Attention(Attention { scale: Scalar::Float(product.scale), zero_masked_rows });
    Some(New::apply(op, operands.into_iter().chain(mask).map(New::Class), origins))
}
