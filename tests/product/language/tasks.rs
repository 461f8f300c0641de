//! What a task's text means.

use kernym::{DType, Schedule, Target};

use super::*;

#[test]
fn operators_bind_and_round_as_in_mathematics() {
    let text = "task t(x: f32[n], k: i64[n], scale: f32) -> a, b, c, d, e, f, σ {
        let half = 1 / 2
        a[i] = -x[i] ^ 2 + 2 ^ -1 * (x[i] - (1 - x[i])) - 2 ^ 3 ^ 2 / 512
        b[i] = k[i] // 2 * 10 + k[i] % -3
        c[i < n] = (i - 2) // 2 * 10 + (i - 2) % 3 + -7 // 2
        d[i] = if not x[i] > 0 or k[i] == 3 and true then half else 2
        e[i] = i32(x[i] * scale) + i32(bit_and(k[i], 1))
        f[i] = x[i] // 2 + x[i] % 2
            + sqrt(n + 1)
        σ = (-2) ^ 2 * scale
    }";
    let inputs = tensors([
        ("x", floats(&[3], &[-1.0, 2.0, 3.0])),
        ("k", integers(&[3], &[-7, 3, 4])),
        ("scale", floats(&[], &[1.5])),
    ]);
    let expected: [(_, &[f64]); _] = [
        ("a", &[-3.5, -3.5, -7.5]),
        ("b", &[-41.0, 10.0, 18.0]),
        ("c", &[-13.0, -12.0, -4.0]),
        ("d", &[0.5, 0.5, 2.0]),
        ("e", &[0.0, 4.0, 4.0]),
        ("f", &[2.0, 3.0, 4.0]),
        ("σ", &[6.0]),
    ];
    assert_outputs(text, &inputs, &expected);
}

#[test]
fn every_reduction_gives_its_value() {
    let text = "task t(x: f32[m, n]) -> s, p, hi, lo, avg, first, last, nested {
        s = sum[i, j](x[i, j])
        p[i] = product[j](x[i, j])
        hi[j] = max[i](x[i, j])
        lo[i] = min[j < 2](x[i, j])
        avg[i] = mean[j](x[i, j])
        first[i] = argmax[j](x[i, j])
        last[i] = x[i, argmin[j](x[i, j])]
        nested = max[i](sum[j](x[i, j] - min[l](x[l, j])))
    }";
    let inputs = tensors([("x", floats(&[2, 3], &[1.0, 4.0, 4.0, 3.0, 2.0, -2.0]))]);
    let expected: [(_, &[f64]); _] = [
        ("s", &[12.0]),
        ("p", &[16.0, -12.0]),
        ("hi", &[3.0, 4.0, 4.0]),
        ("lo", &[1.0, 2.0]),
        ("avg", &[3.0, 1.0]),
        ("first", &[1.0, 0.0]),
        ("last", &[1.0, -2.0]),
        ("nested", &[8.0]),
    ];
    assert_outputs(text, &inputs, &expected);
}

#[test]
fn an_inner_reduction_is_a_node_named_for_its_place() {
    let text = "task t(x: f32[m, n]) -> out {
        out[i, j] = (x[i, j] - max[k](x[i, k])) / sum[k](x[i, k]) / sum[k](x[k, j])
    }";
    let generic = options(Target::default(), None, Schedule::Generic);
    for shape in [[1, 1], [3, 4]] {
        let model = program(text, &tensors([("x", random(&shape, 0))]));
        let nodes = ["out_max", "out_sum", "out_sum_2", "out"];
        assert_eq!(symbols(&model, &generic), nodes.map(|node| format!("t_compute_{node}")));
    }
}

#[test]
fn only_a_cast_stores_a_half() {
    let text = "task t(x: f16[n]) -> wide, narrow, zeros {
        wide[i] = x[i] * 2
        narrow[i] = f16(x[i] * 2)
        zeros[i < n] = bf16(0)
    }";
    let inputs = tensors([("x", convert(&random(&[4], 0), DType::F16))]);
    let outputs = program(text, &inputs).evaluate(&inputs).unwrap();
    let types: Vec<_> = outputs.values().map(Tensor::dtype).collect();
    assert_eq!(types, [DType::F32, DType::F16, DType::Bf16]);
}

#[test]
fn a_fill_or_a_condition_keeps_an_index_from_failing() {
    let text = "task t(x: f32[n], ids: i64[m]) -> window, shifted, chosen, filled, nested {
        window[i < n] = sum[k < 3](x[i + k - 1] ?? 0)
        shifted[i < n] = if i > 0 and x[i - 1] > 1 then x[i - 1] else x[i + 1] ?? -1
        chosen[i] = if ids[i] < 0 or ids[i] >= n then 0 else sum[k < 2](x[ids[i]])
        filled[i] = x[ids[i]] ?? 9
        nested[i < n] = x[i - 1] ?? x[i + 2]
    }";
    let inputs = tensors([
        ("x", floats(&[3], &[1.0, 2.0, 3.0])),
        ("ids", integers(&[3], &[2, -1, 1 << 40])),
    ]);
    let expected: [(_, &[f64]); _] = [
        ("window", &[3.0, 6.0, 5.0]),
        ("shifted", &[2.0, 3.0, 2.0]),
        ("chosen", &[6.0, 0.0, 0.0]),
        ("filled", &[3.0, 9.0, 9.0]),
        ("nested", &[3.0, 1.0, 2.0]),
    ];
    assert_outputs(text, &inputs, &expected);
}

#[test]
fn an_index_out_of_range_fails_the_run_and_names_its_line() {
    for (index, id) in [("ids[i]", 3), ("ids[i]", -1), ("i * i * 4", 0), ("i * 4294967296", 0)] {
        let text = format!("task t(x: f32[n], ids: i64[m]) -> y {{\n y[i < m] = x[{index}] }}");
        let inputs = tensors([("x", random(&[3], 0)), ("ids", integers(&[2], &[0, id]))]);
        let model = program(&text, &inputs);
        for result in targets().into_iter().flat_map(|target| run(&model, &inputs, &tuned(target)))
        {
            assert!(result.unwrap_err().contains("test.kn:2: an index into `x` is out of range"));
        }
    }
}

#[test]
fn a_padded_convolution_gets_the_product_template() {
    let text = "task t(x: f32[n, c], w: f32[3, c, f]) -> y {
        y[i < n, o] = sum[k, d]((x[i + k - 1, d] ?? 0) * w[k, d, o])
    }";
    let inputs = tensors([("x", random(&[9, 8], 0)), ("w", random(&[3, 8, 16], 1))]);
    assert_template(&program(text, &inputs), "product");
    check(&program(text, &inputs), &inputs);
}

#[test]
fn a_scan_runs_the_way_that_it_reads() {
    let text = "task t(x: f32[m, n], w: f32[m, m]) -> total, rest, h {
        scan total[i, t] = total[i, t - 1] + x[i, t] from 0.0
        scan rest[t, j] = max(rest[t + 1, j], x[t, j]) from -inf
        scan h[i, t] = mixed[i] + x[i, t] + sum[k](h[k, t - 1]) from x[i, 0] where {
            mixed[i] = sum[k](w[i, k] * h[k, t - 1]) * f32(t)
        }
    }";
    let inputs = tensors([
        ("x", floats(&[2, 2], &[1.0, 5.0, 3.0, 4.0])),
        ("w", floats(&[2, 2], &[0.0, 1.0, 2.0, 0.0])),
    ]);
    let expected: [(_, &[f64]); _] = [
        ("total", &[1.0, 6.0, 3.0, 7.0]),
        ("rest", &[3.0, 5.0, 3.0, 4.0]),
        ("h", &[5.0, 24.0, 7.0, 26.0]),
    ];
    assert_outputs(text, &inputs, &expected);
}

#[test]
fn a_scatter_replaces_or_combines() {
    let text = "task t(x: f32[n], ids: i64[n]) -> counts, last, greatest, scaled, one {
        zeros[b < 3] = 0
        scatter counts[ids[i]] += 1 for i from zeros
        scatter last[ids[i]] = x[i] for i from x
        scatter greatest[ids[i]] max= x[i] for i from x
        scatter scaled[i] *= 2 for i < 2 from x
        scatter one[n - 1] min= 0 from x
    }";
    let inputs = tensors([
        ("x", floats(&[4], &[4.0, 3.0, 2.0, 1.0])),
        ("ids", integers(&[4], &[2, 0, 2, 2])),
    ]);
    let expected: [(_, &[f64]); _] = [
        ("counts", &[1.0, 0.0, 3.0]),
        ("last", &[3.0, 3.0, 1.0, 1.0]),
        ("greatest", &[4.0, 3.0, 4.0, 1.0]),
        ("scaled", &[8.0, 6.0, 2.0, 1.0]),
        ("one", &[4.0, 3.0, 2.0, 0.0]),
    ];
    assert_outputs(text, &inputs, &expected);
}

#[test]
fn a_sort_gives_values_or_positions() {
    let text = "task t(x: f32[m, n]) -> order, top, columns {
        order[i, j] = argsort[j](x[i, j])
        down[i, j] = sort_descending[j](abs(x[i, j]))
        top[i, r < 2] = down[i, r]
        columns[i, j] = sort[i](x[i, j]) + 1
    }";
    let inputs = tensors([("x", floats(&[2, 3], &[2.0, -5.0, 2.0, 0.0, 3.0, 1.0]))]);
    let expected: [(_, &[f64]); _] = [
        ("order", &[1.0, 0.0, 2.0, 0.0, 2.0, 1.0]),
        ("top", &[5.0, 2.0, 3.0, 1.0]),
        ("columns", &[1.0, -4.0, 2.0, 3.0, 4.0, 3.0]),
    ];
    assert_outputs(text, &inputs, &expected);
}

#[test]
fn a_long_chain_of_long_nodes_compiles() {
    let node = |n: usize| format!("x{}[i] = x{n}[i]{}\n", n + 1, " + 1".repeat(125));
    let nodes: String = (0..40).map(node).collect();
    let text = format!("task t(x0: f32[n]) -> x40 {{\n{nodes}}}");
    let inputs = tensors([("x0", floats(&[2], &[0.0, 1.0]))]);
    for result in run(&program(&text, &inputs), &inputs, &Options::default()) {
        assert_eq!(numbers(&result.unwrap()["x40"]), [5000.0, 5001.0]);
    }
}
