//! Checks which tasks a graph is fused into, and that they compute the same numbers.

mod cache_step;
mod remarks;

use crate::dsl::BinaryOp::{Add, Max, Mul, Sub};
use crate::dsl::{Reduction, Scalar, UnaryOp};
use crate::graph::ValueId;
use crate::ops::{Function, Op, Reduce, ReduceKind, SliceAxis, Window, WindowAxis};
use crate::size::Size;
use crate::testing::Sketch;

#[test]
fn the_earlier_product_takes_the_join_and_the_later_keeps_its_own_work() {
    let mut s = Sketch::new(0);
    let x = s.input(&[5, 6]);
    let main = s.linear("main", x, 8);
    let side = s.linear("side", x, 8);
    let side = s.unary(UnaryOp::Tanh, side);
    let sum = s.binary(Add, main, side);
    let out = s.apply(Function::Relu, &[sum]);
    assert_eq!(s.check(&[out]), ["side_compute_matmul_tanh", "main_compute_matmul_add_relu"]);
}

#[test]
fn an_epilogue_passes_through_layout_changes() {
    let mut s = Sketch::new(0);
    let (x, residual) = (s.input(&[6, 5]), s.input(&[2, 2, 3, 4]));
    let product = s.linear("dense", x, 8);
    let heads = s.op(Op::Reshape(Size::list(&[2, 3, 2, 4])), &[product]);
    let transposed = s.op(Op::Transpose(vec![0, 2, 1, 3]), &[heads]);
    let sum = s.binary(Add, transposed, residual);
    let out = s.op(Op::Reshape(Size::list(&[48])), &[sum]);
    assert_eq!(s.check(&[out]), ["dense_compute_matmul_add"]);
}

/// At batch 1 the product is as large as the sum; at any other it is broadcast.
#[test]
fn a_size_can_add_a_helper_but_renames_nothing() {
    let symbols = |batch| {
        let mut s = Sketch::new(0);
        let (x, other) = (s.input(&[1, 5, 6]), s.input(&[batch, 5, 8]));
        let product = s.linear("dense", x, 8);
        let out = s.binary(Add, product, other);
        s.check(&[out])
    };
    assert_eq!(symbols(1), ["dense_compute_matmul_add"]);
    assert_eq!(symbols(3), ["dense_compute_matmul_add_product", "dense_compute_matmul_add"]);
}

fn pooled(s: &mut Sketch, x: ValueId) -> ValueId {
    s.layer = "pool";
    s.mean(x, 1)
}

#[test]
fn a_squeeze_excitation_gate_is_applied_by_another_kernel() {
    for batch in [1, 3] {
        let mut s = Sketch::new(0);
        let x = s.input(&[batch, 37, 8]);
        let mean = pooled(&mut s, x);
        let product = s.linear("gate", mean, 8);
        let gate = s.apply(Function::Sigmoid, &[product]);
        let out = s.binary(Mul, x, gate);
        assert_eq!(
            s.check(&[out]),
            ["pool_compute_reduce_mean", "gate_compute_matmul_sigmoid", "gate_compute_mul"]
        );
    }
}

#[test]
fn an_epilogue_computes_a_combined_scale_itself() {
    let mut s = Sketch::new(0);
    let (x, per_column) = (s.input(&[5, 6]), s.weight(&[8]));
    let per_row = pooled(&mut s, x);
    let scale = s.binary(Mul, per_row, per_column);
    let product = s.linear("dense", x, 8);
    let out = s.binary(Mul, product, scale);
    assert_eq!(s.check(&[out, per_row])[1..], ["dense_compute_matmul_mul_mul"]);
}

#[test]
fn long_chains_of_views_and_of_shifted_reads_stay_bounded() {
    let mut s = Sketch::new(0);
    let mut x = s.input(&[90]);
    for length in (50..90).rev() {
        let [a, b] = [0, 1].map(|start| {
            s.op(Op::Slice(SliceAxis::along(&Size::list(&[length + 1]), 0, start, length)), &[x])
        });
        x = s.binary(Max, a, b);
    }
    for length in (10..50).rev() {
        x = s.op(Op::Slice(SliceAxis::along(&Size::list(&[length + 1]), 0, 1, length)), &[x]);
    }
    assert!(s.check(&[x]).len() < 10);
}

/// Applies a random operator to `x`, and perhaps to earlier values.
fn grow(s: &mut Sketch, x: ValueId, earlier: &[ValueId]) -> ValueId {
    let mut shape = s.shape(x);
    let (rank, mut random) = (shape.len(), s.random.fork());
    let axis = random.usize(..rank);
    match random.u8(..14) {
        0 => s.apply([Function::Relu, Function::Gelu, Function::Sigmoid][random.usize(..3)], &[x]),
        1 | 2 => {
            let fits = |other: &&ValueId| {
                crate::ops::broadcast(&[&s.graph[x].ty.shape, &s.graph[**other].ty.shape])
                    .is_ok_and(|joint| joint.iter().product::<Size>().get() < 3000)
            };
            let partners: Vec<_> = earlier.iter().filter(fits).copied().collect();
            s.binary(
                [Add, Sub, Mul, Max][random.usize(..4)],
                x,
                random.choice(partners).unwrap_or(x),
            )
        }
        3 => {
            let bias = s.weight(&shape[axis..]);
            s.binary(Add, bias, x)
        }
        4 => {
            let mut order: Vec<_> = (0..rank).collect();
            random.shuffle(&mut order);
            s.op(Op::Transpose(order), &[x])
        }
        5 => {
            random.shuffle(&mut shape);
            if rank > 2 {
                let merged = shape.remove(0);
                shape[axis % (rank - 1)] *= merged;
            } else if shape[axis].is_multiple_of(2) {
                shape[axis] /= 2;
                shape.insert(random.usize(..=rank), 2);
            }
            s.op(Op::Reshape(Size::list(&shape)), &[x])
        }
        6 => {
            let mut axes = SliceAxis::along(
                &Size::list(&shape),
                axis,
                shape[axis] - 1,
                shape[axis].div_ceil(2),
            );
            axes[axis].step = -random.i64(1..=2);
            s.op(Op::Slice(axes), &[x])
        }
        7 if shape.iter().product::<usize>() < 1000 => {
            shape[axis] = random.usize(1..4);
            let other = s.input(&shape);
            s.op(Op::Concat(axis), &[other, x])
        }
        8 => {
            let kind = [ReduceKind::Mean, ReduceKind::Plain(Reduction::Max)][random.usize(..2)];
            s.op(Op::Reduce(Reduce { kind, axes: vec![axis], keep_axes: true }), &[x])
        }
        9 => s.op(Op::Softmax(vec![axis]), &[x]),
        10 => {
            s.op(Op::LayerNorm { axes: (axis..rank).collect(), epsilon: Scalar::Float(0.1) }, &[x])
        }
        11 if rank > 2 => {
            let along = |&size: &usize| WindowAxis {
                size: 3.into(),
                stride: 2,
                dilation: 1,
                padding: Size::ONE,
                outputs: size.div_ceil(2).into(),
            };
            let window = Window(shape[2..].iter().map(along).collect());
            let groups = if shape[1].is_multiple_of(2) { random.usize(1..3) } else { 1 };
            let weights = s.weight(&[vec![8, shape[1] / groups], vec![3; rank - 2]].concat());
            s.op(Op::Conv { window, groups }, &[x, weights])
        }
        12 if rank > 1 => {
            let shape = [random.usize(1..10), shape[rank - 2]];
            let left = if random.bool() { s.weight(&shape) } else { s.input(&shape) };
            s.op(Op::MatMul, &[left, x])
        }
        _ => s.linear("dense", x, random.usize(1..20)),
    }
}

#[test]
fn random_graphs_agree_with_the_reference() {
    for seed in 0..300 {
        let mut s = Sketch::new(seed);
        let shape: Vec<_> = (0..s.random.usize(1..5)).map(|_| s.random.usize(1..8)).collect();
        let mut values = vec![s.input(&shape)];
        for _ in 0..8 {
            let x = values[values.len() - 1 - s.random.usize(..values.len().min(8)) / 6];
            let grown = grow(&mut s, x, &values);
            values.push(grown);
        }
        let other = values[s.random.usize(..values.len())];
        s.check(&[values[values.len() - 1], other]);
    }
}

#[test]
fn a_depthwise_convolution_follows_a_product_in_channels_last() {
    let mut s = Sketch::new(0);
    let window = |taps: usize| {
        Window(vec![WindowAxis {
            padding: (taps / 2).into(),
            ..WindowAxis::dense(taps.into(), 7.into())
        }])
    };
    let (x, pointwise, depthwise) =
        (s.input(&[2, 3, 7]), s.weight(&[20, 3, 1]), s.weight(&[20, 1, 3]));
    let wide = s.op(Op::Conv { window: window(1), groups: 1 }, &[x, pointwise]);
    let filtered = s.op(Op::Conv { window: window(3), groups: 20 }, &[wide, depthwise]);
    let out = s.op(Op::Softmax(vec![1]), &[filtered]);
    assert_eq!(
        s.check(&[out]),
        ["layer_compute_conv", "layer_compute_conv_2", "layer_compute_softmax"]
    );
}
