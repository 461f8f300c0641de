//! Library functions, integer arithmetic, casts and indexing.

use kernym::dsl::{Expr, Index, TensorRef};
use kernym::{DType, Dimensions, Model, Tensor};

use crate::support::*;

type Unary = (&'static str, fn(&Expr) -> Expr);
type Binary = (&'static str, fn(&Expr, &Expr) -> Expr);

const SPECIAL: [f64; 17] = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    1.5,
    2.5,
    -2.0,
    3.0,
    88.0,
    -103.0,
    1e-40,
    1e6,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

fn vector(values: &[f64], dtype: DType) -> Tensor {
    convert(&Tensor::from_slice(&[values.len()], values).unwrap(), dtype)
}

/// Each element must be within `relative` of its own reference, or within `floor` of it.
fn check_each(case: Case, outputs: &[TensorRef], relative: f64, floor: f64) {
    let (model, inputs) = case.finish(&outputs.iter().collect::<Vec<_>>());
    check_elements(&model, &inputs, relative, floor);
}

fn check_elements(model: &Model, inputs: &Tensors, relative: f64, floor: f64) {
    let expected = model.evaluate(inputs).unwrap();
    for target in targets() {
        for got in run(model, inputs, &tuned(target)) {
            for (name, got) in got.unwrap() {
                for (position, (a, b)) in
                    numbers(&got).into_iter().zip(numbers(&expected[&name])).enumerate()
                {
                    let near = b.is_finite() && (a - b).abs() <= (relative * b.abs()).max(floor);
                    assert!(
                        a == b || near || (a.is_nan() && b.is_nan()),
                        "{name}[{position}] is {a:e}, not {b:e}, on {target:?}"
                    );
                }
            }
        }
    }
}

fn unary_case(functions: &[Unary], values: &[f64], dtype: DType, relative: f64, floor: f64) {
    let mut case = Case::new("unary");
    let x = case.input("x", vector(values, dtype));
    let outputs: Vec<_> =
        functions.iter().map(|(name, f)| case.task.map(name, x.shape(), |i| f(&x.at(i)))).collect();
    check_each(case, &outputs, relative, floor);
}

/// Every pair of `values`.
fn binary_case(functions: &[Binary], x: Tensor) -> (Case, Vec<TensorRef>) {
    let mut case = Case::new("binary");
    let (shape, x) = ([x.shape()[0]; 2], case.input("x", x));
    let pair =
        |(name, f): &Binary| case.task.map(name, &shape, |i| f(&x.at([&i[0]]), &x.at([&i[1]])));
    let outputs = functions.iter().map(pair).collect();
    (case, outputs)
}

#[test]
fn library_functions_are_accurate_over_their_range() {
    let sweep =
        (-1200..1200).map(|n| f64::from(n) / 97.0).chain((-80..30).map(|n| 1.37f64.powi(n)));
    let values: Vec<_> = sweep.chain(SPECIAL).collect();
    let functions: [Unary; 6] = [
        ("log", Expr::log),
        ("erf", Expr::erf),
        ("tanh", Expr::tanh),
        ("sin", Expr::sin),
        ("cos", Expr::cos),
        ("sqrt", Expr::sqrt),
    ];
    unary_case(&functions, &values, DType::F32, 6e-7, 2e-45);
    unary_case(&functions, &values, DType::F64, 1e-11, 0.0);
    // The GPU's exponential rounds x log2(e) first, and flushes subnormal results to zero.
    unary_case(&[("exp", Expr::exp)], &values, DType::F32, 5e-6, f32::MIN_POSITIVE.into());
    unary_case(&[("exp", Expr::exp)], &values, DType::F64, 1e-15, 0.0);
}

#[test]
fn sine_and_cosine_hold_for_every_exponent() {
    // The f32 and the f64 that lie nearest to a multiple of π/2.
    let hardest = [16_367_173.0 * 2f64.powi(72), 6_381_956_970_095_103.0 * 2f64.powi(797)];
    let mut random = fastrand::Rng::with_seed(1);
    // Small values lie between the large ones, so that a vector holds both.
    let sweep = (0..1024).flat_map(|n| {
        let large = (1.0 + random.f64()) * 2f64.powi(n);
        [large, -large, random.f64()]
    });
    let values: Vec<_> =
        sweep.chain(hardest).chain([f64::MAX, f32::MAX.into()]).chain(SPECIAL).collect();
    let functions: [Unary; 2] = [("sin", Expr::sin), ("cos", Expr::cos)];
    unary_case(&functions, &values, DType::F32, 6e-7, 2e-45);
    unary_case(&functions, &values, DType::F64, 1e-11, 0.0);
}

#[test]
fn logistic_functions_hold_out_to_their_limits() {
    let values: Vec<_> = (-400..400).map(|n| f64::from(n) / 4.3).chain(SPECIAL).collect();
    let functions: [Unary; 2] =
        [("sigmoid", |x| 1.0 / ((-x).exp() + 1.0)), ("silu", |x| x / (1.0 + (-x).exp()))];
    unary_case(&functions, &values, DType::F32, 1e-5, 1e-35);
    // The reciprocal of these divisors is subnormal, but the quotient is not.
    let scaled: Unary = ("scaled", |x| 1e38 / ((-x).exp() + 1.0));
    unary_case(&[scaled], &[-88.5, -87.5], DType::F32, 1e-5, 0.0);
}

#[test]
fn rounding_is_exact() {
    let values: Vec<_> =
        (-40..40).map(|n| f64::from(n) / 4.0).chain(SPECIAL).chain([8388607.5, 1e20]).collect();
    for dtype in [DType::F32, DType::F64] {
        unary_case(
            &[("floor", Expr::floor), ("ceil", Expr::ceil), ("round", Expr::round)],
            &values,
            dtype,
            0.0,
            0.0,
        );
    }
}

#[test]
fn float_operators_keep_nan_and_infinities() {
    let functions: [Binary; 5] = [
        ("max", |a, b| a.max(b)),
        ("min", |a, b| a.min(b)),
        ("pow", |a, b| a.pow(b)),
        ("rem", |a, b| a % b),
        ("div", |a, b| a / b),
    ];
    let (case, outputs) = binary_case(&functions, vector(&SPECIAL, DType::F32));
    check_each(case, &outputs, 2e-7, 2e-45);
}

#[test]
fn integer_operators_are_exact_and_never_trap() {
    let functions: [Binary; 8] = [
        ("div", |a, b| a / b),
        ("rem", |a, b| a % b),
        ("mul", |a, b| a * b),
        ("pow", |a, b| a.pow(b)),
        ("shl", |a, b| a << b),
        ("shr", |a, b| a >> b),
        ("max", |a, b| a.max(b).abs()),
        ("less", |a, b| a.less_than(b)),
    ];
    let values =
        Tensor::from_slice(&[11], &[0, 1, -1, 2, -7, 7, 31, 64, -128, i64::MIN, (1 << 53) + 1])
            .unwrap();
    for dtype in [DType::I8, DType::U8, DType::I32, DType::I64, DType::U64] {
        let (case, outputs) = binary_case(&functions, convert(&values, dtype));
        let (model, inputs) = case.finish(&outputs.iter().collect::<Vec<_>>());
        targets().into_iter().for_each(|target| check_with(&model, &inputs, &tuned(target), 0.0));
    }
}

#[test]
fn every_half_converts_exactly() {
    let bits: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for dtype in [DType::F16, DType::Bf16] {
        let mut case = Case::new("halves");
        let x = case.input("x", Tensor::from_bytes(dtype, &[1 << 16], bits.clone()).unwrap());
        let wide = case.task.map("wide", x.shape(), |i| x.at(i) + 0.0);
        // Half-way to the next, which is a tie.
        let tie = case.task.map("tie", x.shape(), |i| {
            (x.at(i) * 0.5 + x.at_or([&i[0] + 1], 0.0) * 0.5).cast(DType::F32)
        });
        let narrow = case.task.map("narrow", x.shape(), |i| tie.at(i).cast(dtype));
        check_each(case, &[wide, tie, narrow], 0.0, 0.0);
    }
}

#[test]
fn casts_saturate_and_test_for_zero() {
    let casts: [Unary; 4] = [
        ("i8", |x| x.cast(DType::I8)),
        ("u8", |x| x.cast(DType::U8)),
        ("i64", |x| x.cast(DType::I64)),
        ("bool", |x| x.cast(DType::Bool)),
    ];
    unary_case(&casts, &SPECIAL, DType::F32, 0.0, 0.0);
}

fn gather(indices: &[i64]) -> (kernym::Model, Tensors) {
    let mut case = Case::new("gather");
    let table = case.random("table", &[5, 19]);
    let ids = case.input("ids", Tensor::from_slice(&[indices.len()], indices).unwrap());
    let row = |i: &Index| ids.at([i]).as_index(5, "the id");
    let rows =
        case.task.map("rows", &[indices.len(), 19], |i| table.at([row(&i[0]), i[1].clone()]));
    let firsts = case.task.map("firsts", &[indices.len()], |i| table.at([row(&i[0]), 0.into()]));
    case.finish(&[&rows, &firsts])
}

#[test]
fn indices_from_data_count_from_either_end() {
    let (model, inputs) = gather(&[0, -1, 4, -5, 2]);
    check(&model, &inputs);
}

#[test]
fn an_index_out_of_range_is_an_error_that_names_the_kernel() {
    for bad in [5, -6, i64::MAX, 1 << 32] {
        let (model, inputs) = gather(&[0, bad, 2]);
        assert!(model.evaluate(&inputs).is_err());
        for result in targets().into_iter().flat_map(|target| run(&model, &inputs, &tuned(target)))
        {
            let error = result.unwrap_err();
            assert!(
                error.contains("gather_compute_rows") && error.contains("the id is out of range"),
                "{error}"
            );
        }
    }
}

#[test]
fn transposes_and_reversals() {
    let mut case = Case::new("layout");
    let x = case.random("x", &[7, 33]);
    let transposed = case.task.map("transposed", &[33, 7], |i| x.at([&i[1], &i[0]]));
    let reversed = case.task.map("reversed", &[7, 33], |i| x.at([i[0].clone(), &i[1] * -1 + 32]));
    let rolled = case.task.map("rolled", &[231], |i| x.at([&i[0] / 33, (&i[0] - 5) % 33]));
    let (model, inputs) = case.finish(&[&transposed, &reversed, &rolled]);
    check(&model, &inputs);
}

#[test]
fn gelu_of_every_half_is_within_a_unit_in_the_last_place() {
    let text = "task activation(x: f16[65536]) -> out { out[i] = f16(gelu(f32(x[i]))) }";
    let model = Model::from_text("test.kn", text, &Dimensions::default()).unwrap();
    let bytes = Vec::from_iter((0..=u16::MAX).flat_map(u16::to_le_bytes));
    let inputs = [("x".into(), Tensor::from_bytes(DType::F16, &[1 << 16], bytes).unwrap())].into();
    check_elements(&model, &inputs, 2f64.powi(-10), 2f64.powi(-24));
}
