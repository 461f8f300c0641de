//! Checks that each rule applies where it should and nowhere else, and keeps the numbers.

mod remarks;

use kernym_format::{DType, Tensor};

use crate::dsl::BinaryOp::{Add, Div, Mul, Pow, Sub};
use crate::dsl::{Scalar, UnaryOp};
use crate::graph::{Removal, ValueId};
use crate::ops::{Function, Op, SliceAxis, Window, WindowAxis};
use crate::size::Size;
use crate::testing::Sketch;

/// An input whose first rows hold a NaN, the infinities and a negative zero.
fn special_input(sketch: &mut Sketch, shape: &[usize]) -> ValueId {
    let input = sketch.input(shape);
    let tensor = sketch.inputs.last_mut().unwrap().1;
    let mut values: Vec<f32> = tensor.to_vec().unwrap();
    let rows = values.chunks_mut(shape[shape.len() - 1]);
    rows.zip([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0])
        .for_each(|(row, special)| row[0] = special);
    *tensor = Tensor::from_slice(shape, &values).unwrap();
    input
}

fn root_mean_square(sketch: &mut Sketch, x: ValueId) -> ValueId {
    let square = sketch.with_number(Pow, x, 2.0);
    let mean = sketch.mean(square, 1);
    let padded = sketch.with_number(Add, mean, 1e-5);
    sketch.unary(UnaryOp::Sqrt, padded)
}

#[test]
fn a_layer_norm_is_recognised_only_if_both_means_take_the_same_axes() {
    for (first_axis, expected) in
        [(1, "layer_compute_layer_norm"), (0, "layer_compute_rms_norm_add")]
    {
        let mut s = Sketch::new(0);
        let (x, scale, bias) = (special_input(&mut s, &[6, 9]), s.weight(&[9]), s.weight(&[9]));
        let mean = s.mean(x, first_axis);
        let centred = s.binary(Sub, x, mean);
        let deviation = root_mean_square(&mut s, centred);
        let unit = s.binary(Div, centred, deviation);
        let scaled = s.binary(Mul, scale, unit);
        let out = s.binary(Add, bias, scaled);
        assert_eq!(s.check(&[out]).last().unwrap(), expected);
    }
}

#[test]
fn an_rms_norm_is_recognised_through_a_reciprocal() {
    let mut s = Sketch::new(0);
    let (x, one, scale) = (special_input(&mut s, &[6, 9]), s.number(1.0), s.weight(&[9]));
    let deviation = root_mean_square(&mut s, x);
    let inverse = s.binary(Div, one, deviation);
    let unit = s.binary(Mul, x, inverse);
    let out = s.binary(Mul, scale, unit);
    assert_eq!(s.check(&[out]), ["layer_compute_rms_norm"]);
}

#[test]
fn gelu_is_recognised_only_with_its_own_constants() {
    for (divisor, node) in [(2f64.sqrt(), "gelu"), (1.41, "div_erf_add_mul_mul")] {
        let mut s = Sketch::new(0);
        let x = special_input(&mut s, &[6, 9]);
        let scaled = s.with_number(Div, x, divisor);
        let erf = s.unary(UnaryOp::Erf, scaled);
        let gate = s.with_number(Add, erf, 1.0);
        let half = s.with_number(Mul, x, 0.5);
        let out = s.binary(Mul, gate, half);
        assert_eq!(s.check(&[out]), [format!("layer_compute_{node}")]);
    }
}

#[test]
fn tanh_gelu_and_silu_are_recognised() {
    let mut s = Sketch::new(0);
    let x = special_input(&mut s, &[6, 9]);
    let cube = s.with_number(Pow, x, 3.0);
    let small = s.with_number(Mul, cube, 0.044715);
    let sum = s.binary(Add, x, small);
    let scaled = s.with_number(Mul, sum, 0.7978845608);
    let tanh = s.unary(UnaryOp::Tanh, scaled);
    let gate = s.with_number(Add, tanh, 1.0);
    let half = s.with_number(Mul, gate, 0.5);
    let gelu = s.binary(Mul, x, half);
    let sigmoid = s.apply(Function::Sigmoid, &[gelu]);
    let out = s.binary(Mul, sigmoid, gelu);
    assert_eq!(s.check(&[out]), ["layer_compute_gelu_silu"]);
}

#[test]
fn attention_is_recognised_unless_its_weights_are_an_output() {
    for (keep_weights, expected) in
        [(false, &["attention"][..]), (true, &["matmul_add", "softmax", "matmul"])]
    {
        let mut s = Sketch::new(0);
        let [q, k, v] = [[2, 7, 8], [2, 8, 9], [2, 9, 5]].map(|shape| s.input(&shape));
        let mask = special_input(&mut s, &[7, 9]);
        let q = if keep_weights { q } else { s.with_number(Div, q, 3.0) };
        let product = s.op(Op::MatMul, &[q, k]);
        let scores = s.binary(Add, mask, product);
        let weights = s.op(Op::Softmax(vec![2]), &[scores]);
        let out = s.op(Op::MatMul, &[weights, v]);
        let symbols = s.check(&[out, weights][..1 + usize::from(keep_weights)]);
        assert_eq!(
            symbols,
            expected.iter().map(|node| format!("layer_compute_{node}")).collect::<Vec<_>>()
        );
    }
}

fn attend(s: &mut Sketch, scores: ValueId) -> ValueId {
    let weights = s.op(Op::Softmax(vec![2]), &[scores]);
    let values = s.input(&[2, 9, 5]);
    s.op(Op::MatMul, &[weights, values])
}

#[test]
fn attention_takes_a_soft_cap_and_a_mask_that_selects() {
    for fill in [f64::NEG_INFINITY, f32::MIN.into()] {
        let mut s = Sketch::new(0);
        let (q, k) = (special_input(&mut s, &[2, 7, 8]), s.input(&[2, 8, 9]));
        // Some rows keep no key at all.
        let (rows, keys, fill) = (s.weight(&[7, 1]), s.weight(&[9]), s.number(fill));
        let kept = s.apply(Function::Greater, &[rows, keys]);
        let product = s.op(Op::MatMul, &[q, k]);
        let scaled = s.with_number(Div, product, 3.0);
        let capped = s.unary(UnaryOp::Tanh, scaled);
        let scores = s.apply(Function::Where, &[kept, capped, fill]);
        let out = attend(&mut s, scores);
        assert_eq!(s.check(&[out]), ["layer_compute_attention"]);
    }
}

#[test]
fn attention_takes_a_mask_for_each_window() {
    let mut s = Sketch::new(0);
    let [q, k, v] = [[6, 7, 8], [6, 8, 9], [6, 9, 5]].map(|shape| s.input(&shape));
    let (product, mask) = (s.op(Op::MatMul, &[q, k]), s.weight(&[3, 7, 9]));
    let windows = s.op(Op::Reshape(Size::list(&[2, 3, 7, 9])), &[product]);
    let masked = s.binary(Add, windows, mask);
    let scores = s.op(Op::Reshape(Size::list(&[6, 7, 9])), &[masked]);
    let weights = s.op(Op::Softmax(vec![2]), &[scores]);
    let out = s.op(Op::MatMul, &[weights, v]);
    assert_eq!(s.check(&[out]), ["layer_compute_attention"]);
}

#[test]
fn a_gated_product_is_split_unless_something_else_needs_it_whole() {
    let split = ["fc_compute_matmul_add_silu", "fc_compute_matmul_add_mul"];
    let whole = ["fc_compute_matmul_add", "mlp_compute_silu_mul", "mlp_compute_neg"];
    for expected in [&split[..], &whole] {
        let mut s = Sketch::new(0);
        let x = special_input(&mut s, &[6, 9]);
        let (product, bias) = (s.linear("fc", x, 10), s.weight(&[10]));
        let both = s.binary(Add, product, bias);
        s.layer = "mlp";
        let [gate, values] = [0, 5].map(|start| {
            s.op(Op::Slice(SliceAxis::along(&Size::list(&[6, 10]), 1, start, 5)), &[both])
        });
        let sigmoid = s.apply(Function::Sigmoid, &[gate]);
        let silu = s.binary(Mul, gate, sigmoid);
        let outputs = [s.binary(Mul, values, silu), s.unary(UnaryOp::Neg, gate)];
        assert_eq!(s.check(&outputs[..expected.len() - 1]), expected);
    }
}

#[test]
fn attention_takes_a_scale_from_before_the_heads_were_split() {
    let mut s = Sketch::new(0);
    let (q, k) = (special_input(&mut s, &[7, 16]), s.input(&[2, 8, 9]));
    let scaled = s.with_number(Mul, q, 0.3);
    let split = s.op(Op::Reshape(Size::list(&[7, 2, 8])), &[scaled]);
    let heads = s.op(Op::Transpose(vec![1, 0, 2]), &[split]);
    let scores = s.op(Op::MatMul, &[heads, k]);
    let out = attend(&mut s, scores);
    assert_eq!(s.check(&[out]), ["layer_compute_attention"]);
}

/// The words of the operators in the rewritten graph of `output`, without inputs and weights.
/// Each result may have a relative error of `rounding`.
fn rewritten_words(mut s: Sketch, output: ValueId, rounding: f32) -> Vec<String> {
    s.graph.outputs.insert("y".into(), output);
    let rewritten = super::rewrite(&s.graph).unwrap();
    let inputs: Vec<_> = s.inputs.into_values().collect();
    let [got, expected] = [&rewritten, &s.graph]
        .map(|graph| graph.evaluate(&inputs).unwrap()[0].to_vec::<f32>().unwrap());
    for (a, b) in got.into_iter().zip(expected) {
        let is_near = (a - b).abs() <= rounding * b.abs() && b.is_finite() && b != 0.0;
        assert!(is_near || a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()), "{a}, {b}");
    }
    let computed = rewritten.values().filter(|&value| !rewritten[value].inputs.is_empty());
    computed.map(|value| rewritten[value].op.word()).collect()
}

#[test]
fn only_casts_to_f32_and_back_are_dropped_around_a_softmax_or_a_norm() {
    const F16_EPSILON: f32 = 1.0 / 1024.0;
    let (axes, epsilon) = (vec![1], Scalar::Float(1e-5));
    let norm = Op::RmsNorm { axes: axes.clone(), epsilon };
    for op in [Op::Softmax(axes.clone()), norm, Op::LayerNorm { axes, epsilon }] {
        for (back, casts) in [(DType::F16, 2), (DType::Bf16, 4)] {
            let mut s = Sketch::new(0);
            let x = special_input(&mut s, &[6, 9]);
            let cast = |s: &mut Sketch, x, dtype| s.apply(Function::Cast(dtype), &[x]);
            let wide = [DType::F16, DType::F32].into_iter().fold(x, |x, to| cast(&mut s, x, to));
            let result = s.op(op.clone(), &[wide]);
            let out = [back, DType::F32].into_iter().fold(result, |x, to| cast(&mut s, x, to));
            assert_eq!(rewritten_words(s, out, F16_EPSILON).len(), 1 + casts, "{op}");
        }
    }
}

#[test]
fn reshapes_join_and_a_transpose_that_moves_nothing_goes() {
    let mut s = Sketch::new(0);
    let x = special_input(&mut s, &[6, 4]);
    let same = s.op(Op::Transpose(vec![0, 1]), &[x]);
    let flat = s.op(Op::Reshape(Size::list(&[24])), &[same]);
    let out = s.op(Op::Reshape(Size::list(&[3, 8])), &[flat]);
    assert_eq!(rewritten_words(s, out, 0.0), ["reshape"]);
}

#[test]
fn a_rotary_embedding_is_recognised() {
    let mut s = Sketch::new(0);
    let (x, cos, sin) = (special_input(&mut s, &[2, 5, 6]), s.weight(&[5, 6]), s.weight(&[5, 6]));
    let [lower, upper] = [0, 3]
        .map(|start| s.op(Op::Slice(SliceAxis::along(&Size::list(&[2, 5, 6]), 2, start, 3)), &[x]));
    let negated = s.unary(UnaryOp::Neg, upper);
    let rotated = s.op(Op::Concat(2), &[negated, lower]);
    let terms = [s.binary(Mul, rotated, sin), s.binary(Mul, cos, x)];
    let out = s.binary(Add, terms[0], terms[1]);
    assert_eq!(s.check(&[out]), ["layer_compute_rotary"]);
}

#[test]
fn a_batch_norm_folds_into_a_convolution_that_nothing_else_reads() {
    let folded = ["conv2_compute_conv_relu"];
    for expected in [&folded[..], &["conv2_compute_conv", "act_compute_batch_norm_relu"]] {
        let mut s = Sketch::new(0);
        let (x, weights) = (s.input(&[2, 3, 6]), s.weight(&[4, 3, 3]));
        let [bias, scale, shift, mean, variance] = [(); 5].map(|()| s.weight(&[4]));
        let window = Window(vec![WindowAxis {
            padding: Size::ONE,
            ..WindowAxis::dense(3.into(), 6.into())
        }]);
        s.layer = "conv2";
        let conv = s.op(Op::Conv { window, groups: 1 }, &[x, weights, bias]);
        s.layer = "bn2";
        let normal = s.op(
            Op::BatchNorm { epsilon: Scalar::Float(1.5) },
            &[conv, scale, shift, mean, variance],
        );
        s.layer = "act";
        let out = s.apply(Function::Relu, &[normal]);
        assert_eq!(s.check(&[out, conv][..expected.len()]), expected);
    }
}

#[test]
fn sibling_products_merge_under_their_common_module() {
    let mut s = Sketch::new(0);
    let x = special_input(&mut s, &[6, 9]);
    let parts = [("a.self.query", 4), ("a.self.key", 5), ("a.self.value", 4), ("b.other", 4)].map(
        |(layer, columns)| {
            s.layer = layer;
            let (weights, bias) = (s.weight(&[9, columns]), s.weight(&[columns]));
            let product = s.op(Op::MatMul, &[x, weights]);
            if columns == 5 { product } else { s.binary(Add, product, bias) }
        },
    );
    s.layer = "join";
    let out = s.op(Op::Concat(1), &parts);
    assert_eq!(
        s.check(&[out]),
        ["a_self_compute_matmul_add", "b_other_compute_matmul_add", "join_compute_concat"]
    );
}

#[test]
fn transposes_sink_and_cancel_and_are_accounted_for() {
    let mut s = Sketch::new(0);
    let [a, b] = [(); 2].map(|()| {
        let x = special_input(&mut s, &[2, 3, 4]);
        s.op(Op::Transpose(vec![1, 2, 0]), &[x])
    });
    let sum = s.binary(Add, a, b);
    let relu = s.apply(Function::Relu, &[sum]);
    let out = s.op(Op::Transpose(vec![2, 0, 1]), &[relu]);
    s.apply(Function::Sigmoid, &[out]);
    s.graph.outputs.insert("y".into(), out);

    let rewritten = super::rewrite(&s.graph).unwrap();
    let words: Vec<_> = rewritten.values().map(|value| rewritten[value].op.word()).collect();
    assert_eq!(words, ["input", "input", "add", "relu"]);
    let removed: Vec<_> =
        rewritten.removals.iter().map(|(source, reason)| (source.0, *reason)).collect();
    assert!(
        matches!(removed[..], [(0, Removal::Rewritten(_)), (1, _), (4, _), (5, Removal::Unused)]),
        "{removed:?}"
    );
    assert_eq!(s.check(&[out]), ["layer_compute_add_relu"]);
}
