//! Recognises rotary position embeddings, so that a symbol can say so in one word.

use super::{Match, New, Rule, binary};
use crate::dsl::BinaryOp;
use crate::ops::{Class, Op};

pub(super) fn rules() -> Vec<Rule> {
    let turned = "(concat ?axis (neg (slice ?upper ?x)) (slice ?lower ?x))";
    vec![Rule::new("rotary", &format!("(add (mul ?x ?cos) (mul {turned} ?sin))"), rotary)]
}

fn rotary(m: &mut Match) -> Option<New> {
    let classes = [m.get("?x")?, m.get("?cos")?, m.get("?sin")?];
    let [upper, lower, join] =
        [m.attributes("?upper")?, m.attributes("?lower")?, m.attributes("?axis")?];
    let negate = &m.records.iter().find(|record| record.op.word() == "neg")?.op;
    let types = classes.map(|class| m.terms.ty(class));
    let op = Op::defined("rotary", Class::Indexing, &types, |task, operands| {
        let (x, multiply) = (&operands[..1], binary(BinaryOp::Mul));
        let upper = upper.build(task, x)?;
        let halves = [negate.build(task, &[upper])?, lower.build(task, x)?];
        let turned = join.build(task, &halves)?;
        let terms = [
            multiply.build(task, &operands[..2])?,
            multiply.build(task, &[turned, operands[2].clone()])?,
        ];
        binary(BinaryOp::Add).build(task, &terms)
    });
    m.merged(op.ok()?, classes.map(New::Class))
}
