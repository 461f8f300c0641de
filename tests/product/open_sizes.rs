//! Every template takes run-time extents. Each program is compiled once, with its sizes open, and
//! compared at several sizes with the reference for those fixed sizes.

use std::collections::HashSet;

use kernym::{
    Artifact, DType, Dimensions, Model, Options, Schedule, Session, SessionOptions, Stage, Target,
    Tensor,
};
use rayon::prelude::*;

use crate::support::*;

/// Halves round attention's weights, and a result, by one part in 2^11.
const HALF_TOLERANCE: f64 = 1e-3 + F32_TOLERANCE;
/// Integers are below this, so that they can index a table of this length.
const TABLE_LENGTH: i64 = 7;

/// Random inputs for the last signature of `program`, whose named sizes have these values.
fn inputs<const N: usize>(program: &str, names: [&str; N], values: [usize; N]) -> Tensors {
    let signature = program.rsplit_once(") ->").unwrap().0.rsplit_once('(').unwrap().1;
    let input = |(seed, declared): (usize, &str)| {
        let (name, ty) = declared.trim_start_matches(',').split_once(':').unwrap();
        let (dtype, sizes) = ty.trim().split_once('[').unwrap();
        let size = |text: &str| {
            text.parse()
                .unwrap_or_else(|_| values[names.iter().position(|it| *it == text).unwrap()])
        };
        let shape: Vec<usize> = sizes.split(", ").map(size).collect();
        let (floats, seed) = (random(&shape, seed as u64), seed as u64);
        let tensor = match dtype {
            "f32" => floats,
            "f16" => convert(&floats, DType::F16),
            "i8" => bytes(&shape, DType::I8, seed),
            _ => {
                let index = |x: &f64| (x.abs() * TABLE_LENGTH as f64) as i64 % TABLE_LENGTH;
                Tensor::from_slice(&shape, &numbers(&floats).iter().map(index).collect::<Vec<_>>())
                    .unwrap()
            }
        };
        (name.trim().to_string(), tensor)
    };
    signature.split_terminator(']').enumerate().map(input).collect()
}

fn open(program: &str) -> Model {
    let mut dimensions = Dimensions::default();
    dimensions.open = true;
    Model::from_text("open.kn", program, &dimensions).unwrap()
}

/// Runs one compile of `program` at each of `sizes` on every target. Its tuned schedule must have
/// the `template`.
fn check_sizes<const N: usize>(
    program: &str,
    template: &str,
    names: [&str; N],
    sizes: &[[usize; N]],
) {
    let model = open(program);
    assert!(model.is_open() && model.notes().is_empty(), "{:?}", model.notes());
    let tolerance = if program.contains("f16") { HALF_TOLERANCE } else { F32_TOLERANCE };
    let case = |&values: &[usize; N]| {
        let inputs = inputs(program, names, values);
        let fixed = Model::from_text("fixed.kn", program, &dimensions_of(&inputs)).unwrap();
        (values, fixed.evaluate(&inputs).unwrap(), inputs)
    };
    let cases: Vec<_> = sizes.iter().map(case).collect();
    let generic = [Target::default(), CUDA].map(|target| options(target, None, Schedule::Generic));
    let all: Vec<Options> = targets().into_iter().map(tuned).chain(generic).collect();
    all.par_iter().for_each(|options| {
        let (plan, folder) = (model.plan(options).unwrap(), tempfile::tempdir().unwrap());
        let schedule = plan.text(Stage::Schedule).unwrap();
        assert!(options.schedule == Schedule::Generic || schedule.contains(template), "{schedule}");
        plan.write(folder.path()).unwrap();
        assemble(folder.path());
        let artifact = Artifact::open(folder.path()).unwrap();
        let mut session = runs_here(options.target)
            .then(|| Session::new(&artifact, &SessionOptions::default()).unwrap());
        for (values, expected, inputs) in &cases {
            let context = format!("{names:?} = {values:?}, {options:?}\n{schedule}");
            // The interpreter finds accesses out of range, which a native run may not show.
            if options.schedule == Schedule::Tuned || session.is_none() {
                let interpreted =
                    plan.interpret(inputs).unwrap_or_else(|error| panic!("{error}; {context}"));
                assert_close(&interpreted, expected, tolerance, &context);
            }
            if let Some(session) = &mut session {
                inputs
                    .iter()
                    .for_each(|(name, tensor)| drop(session.set_input(name, tensor).unwrap()));
                session.run().unwrap_or_else(|error| panic!("{error}; {context}"));
                assert_close(&session.outputs().unwrap(), expected, tolerance, &context);
            }
        }
    });
}

#[test]
fn maps_and_views() {
    let program = "graph maps(x: f32[b, m, n], y: f32[n, m], table: f32[7, 8], ids: i64[b, m]) -> sum, flat, rows {
        sum = relu(x + transpose(y, order = [1, 0]))
        flat = exp(reshape(transpose(x, order = [2, 0, 1]), shape = [n * b, m]))
        rows = gather(table, ids, axis = 0)
    }";
    check_sizes(
        program,
        "map",
        ["b", "m", "n"],
        &[[2, 3, 17], [1, 1, 1], [0, 4, 4], [3, 0, 2], [2, 5, 0], [1, 16, 32]],
    );
}

#[test]
fn a_cache_grows_from_empty() {
    let program = "graph append(past: f32[b, 2, p, 8], new: f32[b, 2, s, 8], a: f32[b, p], c: f32[b, s]) -> present, joined {
        present = concat(past, new, axis = 2)
        joined = concat(a, c, axis = 1)
    }";
    check_sizes(
        program,
        "map",
        ["b", "p", "s"],
        &[[1, 0, 5], [1, 5, 1], [2, 1, 1], [2, 3, 0], [1, 0, 0], [3, 19, 9]],
    );
}

#[test]
fn reductions_along_rows_and_across_them() {
    let program = "task reduce(x: f32[m, n]) -> out, columns, means {
        e[i, j] = exp(x[i, j] - max[k](x[i, k]))
        out[i, j] = e[i, j] / sum[k](e[i, k])
        columns[j] = sum[i](x[i, j] * x[i, j])
        means[i] = mean[j](abs(x[i, j]))
    }";
    check_sizes(program, "rows", ["m", "n"], &[[5, 37], [1, 1], [0, 3], [3, 0], [2, 300], [67, 8]]);
}

#[test]
fn a_long_reduction_is_split_into_pieces() {
    let program = "task totals(x: f32[40, m, n, 64]) -> most {
        most[c] = max[h, i, j](x[h, i, j, c] - 2.0)
    }";
    check_sizes(program, "partial", ["m", "n"], &[[3, 9], [1, 1], [0, 5], [2, 16]]);
}

#[test]
fn products_with_every_extent_open() {
    for dtype in ["f32", "f16"] {
        let program = format!(
            "task product(a: {dtype}[b, m, k], c: {dtype}[b, k, n]) -> out {{
            out[h, i, j] = sum[l](f32(a[h, i, l]) * f32(c[h, l, j]))
        }}"
        );
        let sizes = [
            [2, 13, 9, 21],
            [1, 1, 1, 1],
            [1, 3, 0, 5],
            [1, 0, 4, 4],
            [0, 2, 2, 2],
            [1, 5, 4, 0],
            [1, 7, 700, 3],
        ];
        check_sizes(&program, "product", ["b", "m", "k", "n"], &sizes);
    }
    let integers = "task product(a: i8[m, k], c: i8[k, n]) -> out {
        out[i, j] = sum[l](i32(a[i, l]) * i32(c[l, j]))
    }";
    check_sizes(integers, "product", ["m", "k", "n"], &[[9, 67, 18], [1, 1, 1], [2, 0, 3]]);
}

const DENSE: &str = "task dense(x: f16[b, s, 128], skip: f32[b, s, 40]) -> out {
    w[k < 128, j < 40] = f16(f32((k * 41 + j * 7) % 31) / 32.0 - 0.5)
    out[h, i, j] = sum[k](f32(x[h, i, k]) * f32(w[k, j])) + skip[h, i, j]
}";

#[test]
fn products_of_weights_take_any_number_of_rows() {
    let sizes: Vec<_> = (0..=9).chain([70, 131]).map(|rows| [1 + rows / 100, rows]).collect();
    check_sizes(DENSE, "product", ["b", "s"], &sizes);
    check_sizes(&DENSE.replace("f16", "f32"), "product", ["b", "s"], &sizes);
}

#[test]
fn all_the_bodies_of_a_product_share_its_quantised_weights() {
    let program = "task dense(x: f32[s, 128]) -> out {
        levels[j < 40, k < 128] = u8((k * 41 + j * 7) % 251)
        scales[j < 40, g < 4] = f32((g + j) % 5 + 1) / 64.0
        out[i, j] = sum[k](x[i, k] * (f32(i32(levels[j, k]) - 128) * scales[j, k // 32]))
    }";
    check_sizes(program, "weights of 8 bits", ["s"], &[[0], [1], [5], [19], [70]]);
}

#[test]
fn a_kernel_on_the_gpu_has_a_few_bodies_under_one_symbol() {
    let (model, options) = (open(DENSE), tuned(HOPPER));
    let schedule = model.plan(&options).unwrap().text(Stage::Schedule).unwrap();
    let named: HashSet<_> = schedule.lines().map(|line| line.split_once(':').unwrap().0).collect();
    assert!((2..=8).contains(&schedule.lines().count()), "{schedule}");
    assert_eq!(named, ["dense_compute_out"].into());
}

#[test]
fn convolutions_take_any_image() {
    let program = "graph net(image: f32[b, 3, h, w], first: f32[16, 3, 3, 3], second: f32[16, 16, 3, 3], third: f32[16, 1, 3, 3]) -> out, means {
        stem = relu(conv(image, first, stride = 2, padding = 1))
        wide = conv(stem, second, padding = 1) + stem
        out = conv(wide, third, padding = 1, groups = 16)
        means = sum(wide, axis = [2, 3])
    }";
    check_sizes(
        program,
        "product",
        ["b", "h", "w"],
        &[[2, 9, 14], [1, 1, 1], [0, 4, 4], [1, 2, 37]],
    );
}

fn attention(dtype: &str, masked: &str) -> String {
    format!("task attention(q: {dtype}[b, 2, m, 16], k: {dtype}[b, 2, n, 16], v: {dtype}[b, 2, n, 16], bias: f32[b, n]) -> out {{
        score[a, h, i, j] = sum[d](f32(q[a, h, i, d]) * f32(k[a, h, j, d])) * 0.25
        masked[a, h, i, j] = {masked}
        e[a, h, i, j] = exp(masked[a, h, i, j] - max[l](masked[a, h, i, l]))
        weight[a, h, i, j] = e[a, h, i, j] / sum[l](e[a, h, i, l])
        out[a, h, i, d] = sum[j](weight[a, h, i, j] * f32(v[a, h, j, d]))
    }}")
}

#[test]
fn attention_takes_any_queries_and_keys() {
    let sizes = [[2, 5, 37], [1, 1, 1], [1, 1, 700], [1, 70, 131], [1, 3, 0], [1, 0, 3], [0, 2, 2]];
    for (dtype, masked) in [
        ("f32", "score[a, h, i, j] + bias[a, j]"),
        ("f16", "if j <= i + n - m then score[a, h, i, j] else -inf"),
    ] {
        check_sizes(&attention(dtype, masked), "attention of", ["b", "m", "n"], &sizes);
    }
}

#[test]
fn self_attention_takes_any_length() {
    for masked in ["score[a, h, i, j] + bias[a, j]", "if j <= i then score[a, h, i, j] else -inf"] {
        let program = attention("f16", masked).replace(", m,", ", n,");
        check_sizes(&program, "attention of", ["b", "n"], &[[2, 19], [1, 1], [1, 0], [1, 129]]);
    }
}

#[test]
fn a_recurrent_layer() {
    let program = "task layer(x: f32[s, b, 20], w: f32[20, 20]) -> h {
        scan h[t, a, j] = tanh(x[t, a, j] + mixed[a, j]) from 0.0 where {
            mixed[a, j] = sum[k](h[t - 1, a, k] * w[k, j])
        }
    }";
    check_sizes(program, "recurrence", ["s", "b"], &[[3, 11], [1, 1], [0, 2], [2, 0]]);
}

#[test]
fn scans_scatters_and_sorts() {
    let program = "task ordered(x: f32[b, s, n], w: f32[n, n], ids: i64[b, s]) -> along, across, h, counts, order {
        scan across[a, t, j] = across[a, t - 1, j] + x[a, t, j] from 0.0
        scan along[a, t, j] = along[a, t, j + 1] + x[a, t, j] from 0.0
        scan h[a, t, j] = tanh(x[a, t, j] + mixed[a, j]) from 0.0 where {
            mixed[a, j] = sum[k](h[a, t - 1, k] * w[k, j]) * 0.1
        }
        zeros[a < b, bin < 7] = 0
        scatter counts[a, ids[a, t]] += 1 for a, t from zeros
        order[a, t, j] = argsort[j](x[a, t, j])
    }";
    check_sizes(
        program,
        "recurrence",
        ["b", "s", "n"],
        &[[2, 5, 37], [1, 1, 1], [0, 2, 2], [2, 0, 3], [1, 3, 0], [1, 2, 64]],
    );
}
