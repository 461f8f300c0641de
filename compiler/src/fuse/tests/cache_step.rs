//! The work before attention on a cache in place is one task.

use crate::dsl::{Scalar, UnaryOp};
use crate::graph::ValueId;
use crate::ops::{Attention, Class, Op};
use crate::testing::Sketch;

/// Writes `new` into `cache` from position 4 on.
fn append(s: &mut Sketch, cache: ValueId, new: ValueId) -> ValueId {
    let op = Op::defined("append", Class::Ordered, &s.graph.types(&[cache, new]), |task, x| {
        Ok(task.scatter("append", &x[0], None, x[1].shape(), |i| {
            (vec![i[0].clone(), &i[1] + 4, i[2].clone()], x[1].at(i))
        }))
    });
    s.op(op.unwrap(), &[cache, new])
}

/// Gives the queries, the two caches and attention's result.
fn step(s: &mut Sketch, is_in_place: bool) -> [ValueId; 4] {
    let caches = [s.input(&[3, 9, 70]), s.input(&[3, 9, 70])];
    let [q, k, v] = [(); 3].map(|()| s.input(&[3, 2, 70]));
    let (q, k) = (s.unary(UnaryOp::Tanh, q), s.unary(UnaryOp::Neg, k));
    let (keys, values) = (append(s, caches[0], k), append(s, caches[1], v));
    let transposed = s.op(Op::Transpose(vec![0, 2, 1]), &[keys]);
    let attention = Attention { scale: Scalar::Float(0.5), zeroed: None };
    if is_in_place {
        s.graph.updates = (0..2).map(|n| (format!("y{n}"), format!("x{n}"))).collect();
    }
    [q, keys, values, s.op(Op::Attention(attention), &[q, transposed, values])]
}

#[test]
fn queries_keys_and_values_share_a_launch() {
    let mut s = Sketch::new(0);
    let [_, keys, values, out] = step(&mut s, true);
    assert_eq!(
        s.check(&[keys, values, out]),
        ["layer_compute_tanh_neg_append_append", "layer_compute_attention"]
    );
}

#[test]
fn a_result_that_another_task_reads_stays_apart() {
    let mut s = Sketch::new(0);
    let [q, keys, values, out] = step(&mut s, true);
    let mean = s.mean(q, 2);
    let symbols = s.check(&[keys, values, out, mean]);
    assert_eq!(symbols[..2], ["layer_compute_tanh", "layer_compute_neg_append_append"]);
}

#[test]
fn a_cache_that_is_copied_joins_nothing() {
    let mut s = Sketch::new(0);
    let [_, keys, values, out] = step(&mut s, false);
    assert_eq!(s.check(&[keys, values, out]).len(), 4);
}
