//! Conversions of the narrow types, and bitcasts. `tests/python/test_narrow.py` compares them with
//! ml_dtypes.

use kernym::{DType, Model, Target, Tensor};

use crate::support::*;

const FLOATS: [DType; 6] = [
    DType::F8E4M3Fn,
    DType::F8E4M3Fnuz,
    DType::F8E5M2,
    DType::F8E5M2Fnuz,
    DType::F8E8M0,
    DType::F4E2M1,
];
const INTEGERS: [DType; 4] = [DType::I4, DType::U4, DType::I2, DType::U2];

/// Each target must give the reference's bits. On a GPU, a conversion may change a NaN's sign.
fn check_bits(model: &Model, inputs: &Tensors, is_conversion: bool) {
    let expected = model.evaluate(inputs).unwrap();
    for target in targets().into_iter().filter(|&it| it != HOPPER || runs_here(it)) {
        for (way, outputs) in run(model, inputs, &tuned(target)).into_iter().enumerate() {
            let (outputs, is_gpu) = (outputs.unwrap(), way == 1);
            if is_gpu && is_conversion {
                assert_close(&outputs, &expected, 0.0, "on the GPU");
                continue;
            }
            for (name, expected) in &expected {
                let size = expected.dtype().size();
                let [got, wanted] = [&outputs[name], expected].map(|it| it.bytes().chunks(size));
                let miss = got.zip(wanted).enumerate().find(|(_, (a, b))| a != b);
                assert_eq!(miss, None, "`{name}` on {target:?}");
            }
        }
    }
}

/// One output for each pair of an input and a type.
fn check_casts(inputs: Vec<Tensor>, types: &[DType]) {
    let (mut case, mut outputs) = (Case::new("casts"), Vec::new());
    for tensor in inputs {
        let x = case.input(&tensor.dtype().to_string(), tensor);
        for &to in types {
            let name = format!("{}_to_{to}", x.dtype());
            outputs.push(case.task.map(&name, x.shape(), |i| x.at(i).cast(to)));
        }
    }
    let (model, inputs) = case.finish(&Vec::from_iter(&outputs));
    check_bits(&model, &inputs, true);
}

fn every_byte(dtype: DType) -> Tensor {
    Tensor::from_bytes(dtype, &[256], Vec::from_iter(0..=u8::MAX)).unwrap()
}

#[test]
fn every_narrow_code_widens_exactly() {
    check_casts(FLOATS.iter().chain(&INTEGERS).map(|&it| every_byte(it)).collect(), &[DType::F32]);
    let inputs = [DType::F8E4M3Fn, DType::I4].map(every_byte).to_vec();
    check_casts(inputs, &[DType::F8E5M2, DType::U2, DType::I64, DType::Bool]);
}

#[test]
fn narrowing_rounds_once_at_every_tie() {
    // No narrow type has more than 3 bits of fraction, so these hold every value and every tie.
    let ties = (0..1 << 13).map(|top: u32| f32::from_bits(top << 19)).filter(|x| !x.is_nan());
    let is_near = |x: &f32| !(1e-37..1e-7).contains(&x.abs()) && !(1e6..1e37).contains(&x.abs());
    let ties = Vec::from_iter(ties.filter(is_near).chain([f32::NAN]));
    let singles = Vec::from_iter(ties.iter().flat_map(|&x| [x.next_down(), x, x.next_up()]));
    let doubles = ties.iter().map(|&x| f64::from(x)).flat_map(|x| [x.next_down(), x.next_up()]);
    let doubles = Vec::from_iter(doubles);
    let inputs = vec![
        Tensor::from_slice(&[singles.len()], &singles).unwrap(),
        Tensor::from_slice(&[doubles.len()], &doubles).unwrap(),
    ];
    check_casts(inputs, &[&FLOATS[..], &[DType::I4, DType::U2]].concat());
}

#[test]
fn narrow_floats_have_their_known_codes() {
    let numbers = Tensor::from_slice(&[5], &[1.0_f32, -0.0, 464.0, 465.0, -1e9]).unwrap();
    let codes = [
        [0x38, 0x80, 0x7e, 0x7f, 0xff],
        [0x40, 0x00, 0x80, 0x80, 0x80],
        [0x3c, 0x80, 0x5f, 0x5f, 0xfc],
        [0x40, 0x00, 0x63, 0x63, 0x80],
        [0x7f, 0x00, 0x88, 0x88, 0x9d],
        [0x02, 0x08, 0x07, 0x07, 0x0f],
    ];
    for (dtype, codes) in FLOATS.into_iter().zip(codes) {
        assert_eq!(convert(&numbers, dtype).bytes(), codes, "{dtype}");
    }
}

#[test]
fn a_bitcast_keeps_every_bit_of_a_narrow_or_wider_nan() {
    let (mut case, mut outputs) = (Case::new("bits"), Vec::new());
    let pairs = [
        (DType::U8, DType::F8E5M2),
        (DType::I16, DType::F16),
        (DType::U16, DType::Bf16),
        (DType::I32, DType::F32),
        (DType::U64, DType::F64),
    ];
    for (from, to) in pairs.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
        // The two highest bytes take many values, among them NaNs that signal.
        let element =
            |n: usize| [n as u8; 7].into_iter().take(from.size() - 1).chain([!(n / 5) as u8]);
        let bytes = Vec::from_iter((0..701).flat_map(element));
        let given = Tensor::from_bytes(from, &[701], bytes).unwrap();
        let x = case.input(&from.to_string(), given);
        outputs.push(case.task.map(&format!("of_{from}"), &[701], |i| x.at(i).bitcast(from, to)));
    }
    let (model, inputs) = case.finish(&Vec::from_iter(&outputs));
    for (given, got) in inputs.values().zip(model.evaluate(&inputs).unwrap().values()) {
        assert_eq!(given.bytes(), got.bytes(), "{}", given.dtype());
    }
    check_bits(&model, &inputs, false);
}

#[test]
fn a_narrow_input_takes_wider_numbers_only_if_it_holds_them() {
    let mut case = Case::new("widen");
    let x = case.input("x", Tensor::from_bytes(DType::F8E4M3Fn, &[2], vec![0; 2]).unwrap());
    let out = case.task.map("out", &[2], |i| x.at(i).cast(DType::F32));
    let (model, mut inputs) = case.finish(&[&out]);
    let mut given = |numbers: [f32; 2]| {
        inputs["x"] = Tensor::from_slice(&[2], &numbers).unwrap();
        run(&model, &inputs, &tuned(Target::default())).remove(0)
    };
    assert_eq!(numbers(&given([-448.0, 0.125]).unwrap()["out"]), [-448.0, 0.125]);
    let refusal = given([1.0, 0.3]).unwrap_err();
    assert_eq!(refusal, "input \"x\" cannot be converted: 0.3 is not a value of f8e4m3fn");
}
