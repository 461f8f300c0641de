//! The narrow types and `bitcast` in programs.

use kernym::DType;

use super::*;

fn narrow(dtype: DType, shape: &[usize], values: &[f32]) -> Tensor {
    convert(&floats(shape, values), dtype)
}

#[test]
fn narrow_elements_are_moved_and_cast() {
    let text = "task t(x: f8e4m3fn[n], w: i4[n], at: i64[n]) -> padded, put, last, dot, half, one {
        padded[i < n + 2] = x[i - 1] ?? 1.5
        scatter put[at[i]] = w[i] for i from w
        scan last[i] = if f32(x[i]) > 0 then x[i] else last[i - 1] from f8e4m3fn(0)
        dot = sum[i](f32(x[i]) * f32(w[i]))
        half[i] = bitcast(f16(x[i]), u16)
        one = bitcast(u16(16256), bf16)
    }";
    let inputs = tensors([
        ("x", narrow(DType::F8E4M3Fn, &[3], &[2.0, -0.5, 448.0])),
        ("w", narrow(DType::I4, &[3], &[-8.0, 7.0, 1.0])),
        ("at", integers(&[3], &[2, 0, 1])),
    ]);
    let expected: [(_, &[f64]); 6] = [
        ("padded", &[1.5, 2.0, -0.5, 448.0, 1.5]),
        ("put", &[7.0, 1.0, -8.0]),
        ("last", &[2.0, 2.0, 448.0]),
        ("dot", &[428.5]),
        ("half", &[16384.0, 47104.0, 24320.0]),
        ("one", &[1.0]),
    ];
    assert_outputs(text, &inputs, &expected);
}

#[test]
fn a_product_reads_and_writes_narrow_floats() {
    let text = "graph g(a: f8e4m3fn[m, k], b: f8e5m2[n, k]) -> y, bits {
        y = f8e4m3fn(matmul(f32(a), transpose(f32(b))))
        bits = bitcast(concat(a, a, axis = 1), u8)
    }";
    // Small whole numbers, so that every order of the sum gives the same result.
    let whole =
        |shape: &[usize], dtype| convert(&convert(&bytes(shape, DType::I2, 1), DType::F32), dtype);
    let (a, b) = (whole(&[19, 40], DType::F8E4M3Fn), whole(&[21, 40], DType::F8E5M2));
    let inputs = tensors([("a", a), ("b", b)]);
    check(&program(text, &inputs), &inputs);
}

#[test]
fn mistakes_with_narrow_types_are_named() {
    for (body, message) in [
        ("x[i] + x[i]", "`+` is not defined on f8e5m2"),
        ("argsort[i](x[i])", "there is no argsort of f8e5m2"),
        ("bitcast(x[i], u16)", "cannot bitcast f8e5m2, of 8 bits, to u16, of 16"),
        ("bitcast(x[i], 8)", "`bitcast` takes a value and a type"),
    ] {
        let text = format!("task t(x: f8e5m2[4]) -> y {{ y[i] = {body} }}");
        let error = read(&text, &Tensors::new()).expect_err(body);
        assert!(error.contains(message), "{error}");
    }
}
