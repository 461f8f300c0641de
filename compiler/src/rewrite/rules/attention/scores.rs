//! Finds the first product of attention, its scale, and the elementwise work on its scores.

use egg::Id;

use crate::dsl::{BinaryOp, Scalar};
use crate::ops::{Attention, Class, Op, ZeroedRows};
use crate::rewrite::term::{New, Record, Terms};
use crate::size::Size;

/// The most operators between the scaled product and the softmax. This bounds the
/// search, and is enough for a soft cap, a bias and two masks.
pub(super) const MAX_ADJUSTMENTS: usize = 6;
/// The most views and multiplications to look through in search of a scale.
const MAX_SCALE_DISTANCE: usize = 6;

/// `views(value) * scale`, and the operators that did the scaling.
struct Scaled<'a> {
    value: Id,
    /// Outermost first.
    views: Vec<&'a Record>,
    scale: f64,
    /// The further factors that depend on open sizes, which the kernel computes.
    open: Vec<Adjustment<'a>>,
    records: Vec<&'a Record>,
}

impl<'a> Scaled<'a> {
    /// Peels off multiplications and divisions by a number, even from before the heads are split.
    fn peel(terms: &'a Terms, value: Id) -> Self {
        let mut scaled =
            Self { value, views: Vec::new(), scale: 1.0, open: Vec::new(), records: Vec::new() };
        let (mut reached, mut passed) = (value, Vec::new());
        for _ in 0..MAX_SCALE_DISTANCE {
            if let Some((record, inner, number)) = scaling(terms, reached) {
                match terms.number(number) {
                    Some(known) if record.op == Op::binary(BinaryOp::Mul) => scaled.scale *= known,
                    Some(known) => scaled.scale *= known.recip(),
                    None => {
                        scaled.open.push(Adjustment { record, others: vec![number], position: 0 })
                    }
                }
                (reached, scaled.value) = (inner, inner);
                scaled.views.append(&mut passed);
                scaled.records.push(record);
                continue;
            }
            let view =
                terms.alternatives(reached).find(|(record, _)| record.op.class() == Class::View);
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

/// If `value` is another value times or over a number, the operator, that value and the number.
fn scaling(terms: &Terms, value: Id) -> Option<(&Record, Id, Id)> {
    terms.alternatives(value).find_map(|(record, operands)| {
        let &[inner, number] = operands else { return None };
        let is_number =
            || terms.is_open_number(number) || terms.number(number).is_some_and(f64::is_normal);
        let scales = [BinaryOp::Mul, BinaryOp::Div].map(Op::binary).contains(&record.op);
        (scales && is_number() && terms.ty(inner) == &record.ty).then_some((record, inner, number))
    })
}

/// Whether `record` is elementwise, or regroups the heads and the batch, as a mask for each window needs.
pub(super) fn is_adjustment(terms: &Terms, record: &Record) -> bool {
    let matrix = |shape: &[Size]| shape.last_chunk::<2>().copied();
    match (&record.op, terms.operands_of(record)) {
        (Op::Reshape(shape), &[x]) => matrix(shape) == matrix(&terms.ty(x).shape),
        (op, _) => op.class() == Class::Elementwise,
    }
}

/// Such work on the scores: a mask, a bias or a soft cap.
struct Adjustment<'a> {
    record: &'a Record,
    /// Its other operands. The scores are the operand at `position`.
    others: Vec<Id>,
    position: usize,
}

/// `adjustments(query · keys × scale)`.
pub(super) struct Scores<'a> {
    pub factors: [New; 2],
    /// The classes of the product's operands, which have the types of `factors`.
    pub classes: [Id; 2],
    scale: f64,
    adjustments: Vec<Adjustment<'a>>,
    pub records: Vec<&'a Record>,
}

impl<'a> Scores<'a> {
    /// Finds the product behind `scores`, past at most `budget` adjustments.
    pub fn find(terms: &'a Terms, scores: Id, budget: usize) -> Option<Self> {
        if let Some(plain) = Self::scaled_product(terms, scores) {
            return Some(plain);
        }
        let budget = budget.checked_sub(1)?;
        let (record, operands) =
            terms.alternatives(scores).find(|(record, _)| is_adjustment(terms, record))?;
        operands.iter().enumerate().find_map(|(position, &operand)| {
            let may_hold_scores =
                terms.has_single_use(operand) && terms.ty(operand).dtype.is_float();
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
            terms.alternatives(outer.value).find(|(record, _)| record.op == Op::MatMul)?
        else {
            return None;
        };
        // A product with weights is a layer of its own, such as a router, whatever follows it.
        if terms.is_constant(keys)
            || !terms.has_single_use(product.class)
            || !outer.views.is_empty()
        {
            return None;
        }
        let classes = [query, keys];
        let [query, keys] = classes.map(|class| Scaled::peel(terms, class));
        Some(Self {
            factors: [query.unscaled(), keys.unscaled()],
            classes,
            scale: outer.scale * query.scale * keys.scale,
            adjustments: [query.open, keys.open, outer.open].into_iter().flatten().collect(),
            records: [query.records, keys.records, vec![product], outer.records].concat(),
        })
    }

    /// The adjustments' operands other than the scores.
    pub fn others(&self) -> impl Iterator<Item = Id> {
        self.adjustments.iter().flat_map(|adjustment| adjustment.others.iter().copied())
    }

    /// The operator that takes the query, the keys, `values` and the adjustments' own operands.
    pub fn attention(&self, terms: &Terms, values: Id, zeroed: Option<ZeroedRows>) -> Option<Op> {
        let attention = Attention { scale: Scalar::Float(self.scale), zeroed };
        let is_sum = |adjustment: &Adjustment| adjustment.record.op == Op::binary(BinaryOp::Add);
        if self.adjustments.len() <= 1 && self.adjustments.iter().all(is_sum) {
            return Some(Op::Attention(attention));
        }
        let classes = self.classes.into_iter().chain([values]).chain(self.others());
        let types: Vec<_> = classes.map(|class| terms.ty(class)).collect();
        let defined = Op::Attention(attention.clone()).redefined(&types, |task, x| {
            let mut scores = attention.scores(task, &x[0], &x[1])?;
            let mut given = x[3..].iter().cloned();
            for Adjustment { record, others, position } in &self.adjustments {
                let mut operands: Vec<_> = given.by_ref().take(others.len()).collect();
                operands.insert(*position, scores);
                scores = record.op.build(task, &operands)?;
            }
            // The product that it replaces has the type of the scores, which may have been widened.
            let output = attention.weighted_values(task, &scores, &x[2])?;
            Ok(task.stored_as(output, scores.dtype()))
        });
        defined.ok()
    }
}
