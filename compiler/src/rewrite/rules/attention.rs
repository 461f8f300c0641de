//! Recognises attention. Its scale factors move behind the first product, which changes rounding.

use egg::Id;

use super::{Match, New, Rule, binary};
use crate::dsl::{BinaryOp, Scalar};
use crate::ops::{Attention, Class, Op, ZeroedRows};
use crate::rewrite::term::{Record, Terms};

/// Enough for a soft cap, a bias and two masks. It bounds the search.
const MAX_ADJUSTMENTS: usize = 6;
/// How far before the product a scale is looked for, in views and factors.
const MAX_SCALE_DISTANCE: usize = 6;

pub(super) fn rules() -> Vec<Rule> {
    let weights = "(softmax ?axes ?scores)";
    let without_nan = format!("(where (is_nan {weights}) ?0 {weights})");
    let without_masked = format!("(where (equal (reduce_max ?over ?scores) ?-inf) ?0 {weights})");
    [weights, &without_nan, &without_masked]
        .map(|weights| Rule::new("attention", &format!("(matmul {weights} ?values)"), fuse))
        .into()
}

/// `views(value) * scale`, and the operators that did the scaling.
struct Scaled<'a> {
    value: Id,
    /// Outermost first.
    views: Vec<&'a Record>,
    scale: f64,
    records: Vec<&'a Record>,
}

impl<'a> Scaled<'a> {
    /// Peels off multiplications and divisions by a number, even from before the heads are split.
    fn peel(terms: &'a Terms, value: Id) -> Self {
        let mut scaled = Self { value, views: Vec::new(), scale: 1.0, records: Vec::new() };
        let (mut reached, mut passed) = (value, Vec::new());
        for _ in 0..MAX_SCALE_DISTANCE {
            if let Some((record, inner, factor)) = scaling(terms, reached) {
                (reached, scaled.value, scaled.scale) = (inner, inner, scaled.scale * factor);
                scaled.views.append(&mut passed);
                scaled.records.push(record);
                continue;
            }
            let view = terms.forms(reached).find(|(record, _)| record.op.class() == Class::View);
            let Some((view, &[inner])) = view else { break };
            passed.push(view);
            reached = inner;
        }
        scaled
    }

    fn unscaled(&self) -> New {
        self.views.iter().rfold(New::Class(self.value), |inner, view| {
            New::apply(view.op.clone(), [inner], view.origins.clone())
        })
    }
}

/// If `value` is a multiple of another value, the operator, that value and the factor.
fn scaling(terms: &Terms, value: Id) -> Option<(&Record, Id, f64)> {
    terms.forms(value).find_map(|(record, operands)| {
        let &[inner, number] = operands else { return None };
        let number = terms.number(number).filter(|number| number.is_normal())?;
        let factor = match &record.op {
            op if *op == binary(BinaryOp::Mul) => number,
            op if *op == binary(BinaryOp::Div) => number.recip(),
            _ => return None,
        };
        (terms.ty(inner) == &record.ty).then_some((record, inner, factor))
    })
}

/// Elementwise work on the scores, such as a mask, a bias or a soft cap.
struct Adjustment<'a> {
    record: &'a Record,
    /// Its operands but for the scores, which go in at `position`.
    others: Vec<Id>,
    position: usize,
}

/// `adjustments(query · keys × scale)`.
struct Scores<'a> {
    factors: [New; 2],
    /// The classes of the product's operands, which have the types of `factors`.
    classes: [Id; 2],
    scale: f64,
    adjustments: Vec<Adjustment<'a>>,
    records: Vec<&'a Record>,
}

impl<'a> Scores<'a> {
    /// Finds the product behind `scores`, past at most `budget` adjustments.
    fn find(terms: &'a Terms, scores: Id, budget: usize) -> Option<Self> {
        if let Some(plain) = Self::scaled_product(terms, scores) {
            return Some(plain);
        }
        let budget = budget.checked_sub(1)?;
        let (record, operands) =
            terms.forms(scores).find(|(record, _)| record.op.class() == Class::Elementwise)?;
        operands.iter().enumerate().find_map(|(position, &operand)| {
            let may_hold_scores = terms.is_private(operand) && terms.ty(operand).dtype.is_float();
            let mut found = may_hold_scores.then(|| Self::find(terms, operand, budget))??;
            let mut others = operands.to_vec();
            others.remove(position);
            found.adjustments.push(Adjustment { record, others, position });
            found.records.push(record);
            Some(found)
        })
    }

    /// Finds `query · keys × scale`, wherever the factors of the scale are.
    fn scaled_product(terms: &'a Terms, scores: Id) -> Option<Self> {
        let outer = Scaled::peel(terms, scores);
        let (product, &[query, keys]) =
            terms.forms(outer.value).find(|(record, _)| record.op == Op::MatMul)?
        else {
            return None;
        };
        // A product with weights is a layer of its own, such as a router, whatever follows it.
        if terms.is_constant(keys) || !terms.is_private(product.class) || !outer.views.is_empty() {
            return None;
        }
        let classes = [query, keys];
        let [query, keys] = classes.map(|class| Scaled::peel(terms, class));
        Some(Self {
            factors: [query.unscaled(), keys.unscaled()],
            classes,
            scale: outer.scale * query.scale * keys.scale,
            adjustments: Vec::new(),
            records: [query.records, keys.records, vec![product], outer.records].concat(),
        })
    }

    fn others(&self) -> impl Iterator<Item = Id> {
        self.adjustments.iter().flat_map(|adjustment| adjustment.others.iter().copied())
    }

    /// The operator that takes the query, the keys, `values` and the adjustments' own operands.
    fn attention(&self, terms: &Terms, values: Id, zeroed: Option<ZeroedRows>) -> Option<Op> {
        let attention = Attention { scale: Scalar::Float(self.scale), zeroed };
        let is_sum = |adjustment: &Adjustment| adjustment.record.op == binary(BinaryOp::Add);
        if self.adjustments.len() <= 1 && self.adjustments.iter().all(is_sum) {
            return Some(Op::Attention(attention));
        }
        let classes = self.classes.into_iter().chain([values]).chain(self.others());
        let types: Vec<_> = classes.map(|class| terms.ty(class)).collect();
        let defined = Op::defined("attention", Class::Product, &types, |task, x| {
            let mut scores = attention.scores(task, &x[0], &x[1])?;
            let mut given = x[3..].iter().cloned();
            for Adjustment { record, others, position } in &self.adjustments {
                let mut operands: Vec<_> = given.by_ref().take(others.len()).collect();
                operands.insert(*position, scores);
                scores = record.op.build(task, &operands)?;
            }
            attention.mix(task, &scores, &x[2])
        });
        defined.ok()
    }
}

fn fuse(m: &mut Match) -> Option<New> {
    let (terms, scores, values) = (m.terms, m.get("?scores")?, m.get("?values")?);
    let softmax = *m.records.iter().find(|record| matches!(record.op, Op::Softmax(_)))?;
    let axes = vec![softmax.ty.rank().checked_sub(1)?];
    let zeroed = match m.attributes("?over") {
        Some(Op::Reduce(max)) if max.axes == axes && max.keep_axes => Some(ZeroedRows::Masked),
        Some(_) => return None,
        None => m.get("?0").map(|_| ZeroedRows::Nan),
    };
    let over_keys = softmax.op == Op::Softmax(axes);
    let readers = 1 + usize::from(zeroed == Some(ZeroedRows::Nan));
    let shared = terms.readers(softmax.class).len() > readers;
    if !over_keys || shared || terms.is_output(softmax.class) {
        return None;
    }
    let scores = Scores::find(terms, scores, MAX_ADJUSTMENTS)?;
    if scores.classes.iter().chain([&values]).any(|&operand| terms.ty(operand).rank() < 2) {
        return None;
    }
    // The products say where attention is; a scale or a softmax may have a module of its own.
    let helpers = std::mem::take(&mut m.records);
    let (products, others): (Vec<_>, Vec<_>) =
        scores.records.iter().copied().chain(helpers).partition(|record| record.op == Op::MatMul);
    m.records = products;
    let mut origins = m.origins();
    others.iter().for_each(|record| origins.absorb(&record.origins));
    let rest = [values].into_iter().chain(scores.others()).map(New::Class);
    let operands = scores.factors.iter().cloned().chain(rest);
    Some(New::apply(scores.attention(terms, values, zeroed)?, operands, origins))
}
