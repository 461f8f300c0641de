//! The shipped examples, through the command line and however they are saved.

use std::fs;

use kernym::{Cache, Source};
use serde_json::{Value, json};

use super::*;

fn random_inputs(shapes: &[(&'static str, &[usize])]) -> Tensors {
    tensors(shapes.iter().zip(0..).map(|(&(name, shape), seed)| (name, random(shape, seed))))
}

/// Checks the example on every target, and against the same thing in built-in operators.
fn check_example(name: &str, inputs: &Tensors, in_operators: &str) -> Model {
    let model = program(&example(name), inputs);
    let declare = |(name, x): (&String, &Tensor)| format!("{name}: f32{:?}", x.shape());
    let declared = inputs.iter().map(declare).collect::<Vec<_>>().join(", ");
    let other = program(&format!("graph g({declared}) -> out {{ out = {in_operators} }}"), inputs);
    let [got, expected] = [&model, &other].map(|model| model.evaluate(inputs).unwrap());
    assert_close(&got, &expected, 1e-5, name);
    check(&model, inputs);
    model
}

#[test]
fn softmax_and_rms_norm_are_one_kernel_over_rows() {
    let inputs = random_inputs(&[("x", &[5, 40])]);
    assert_template(&check_example("softmax", &inputs, "softmax(x)"), "rows");
    let inputs = random_inputs(&[("x", &[5, 40]), ("weight", &[40])]);
    let model = check_example("rms_norm", &inputs, "rms_norm(x, weight, epsilon = 1e-6)");
    assert_template(&model, "rows");
}

#[test]
fn a_written_out_product_gets_the_tuned_template() {
    let inputs = random_inputs(&[("a", &[19, 24]), ("b", &[24, 33])]);
    assert_template(&check_example("matmul", &inputs, "matmul(a, b)"), "product");
}

#[test]
fn the_mlp_is_two_tuned_products_named_for_their_layers() {
    let inputs = random_inputs(&[
        ("x", &[2, 5, 8]),
        ("up_weight", &[8, 32]),
        ("up_bias", &[32]),
        ("down_weight", &[32, 8]),
        ("down_bias", &[8]),
    ]);
    let in_operators = "matmul(gelu(matmul(x, up_weight) + up_bias), down_weight) + down_bias + x";
    let model = check_example("mlp", &inputs, in_operators);
    for options in targets().into_iter().map(tuned) {
        let names = ["mlp_up_compute_hidden", "mlp_down_compute_matmul_add_add"];
        assert_eq!(symbols(&model, &options), names);
        let schedule = model.plan(&options).unwrap().text(Stage::Schedule).unwrap();
        assert!(schedule.lines().all(|line| line.contains(", product")), "{schedule}");
    }
}

#[test]
fn written_out_attention_gets_the_tuned_template() {
    let shape = &[1, 8, 5, 64][..];
    let mut inputs = random_inputs(&[("query", shape), ("key", shape), ("value", shape)]);
    let model = program(&example("attention"), &inputs);
    assert_template(&model, "attention");
    check(&model, &inputs);

    let got = model.evaluate(&inputs).unwrap();
    let mask: Vec<_> = (0..25).map(|n| if n % 5 <= n / 5 { 0.0 } else { f32::MIN }).collect();
    inputs.insert("mask".into(), floats(&[5, 5], &mask));
    let built_in = "graph g(query: f32[b, h, n, d], key: f32[b, h, n, d], value: f32[b, h, n, d],
        mask: f32[n, n]) -> out { out = attention(query, key, value, mask) }";
    assert_close(&got, &program(built_in, &inputs).evaluate(&inputs).unwrap(), 1e-5, "attention");
}

#[test]
fn trace_reads_back_a_kernel_for_each_node() {
    let output = kernym(&["trace", "examples/softmax.kn", "--schedule", "generic", "--json"]);
    let trace: Value = serde_json::from_slice(&output.stdout).unwrap();
    let nodes = ["max_value", "exp_value", "sum_value", "out"];
    assert_eq!(trace["launched"], json!(nodes.map(|node| format!("softmax_compute_{node}"))));
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(notes.contains("`rows` is open and was set to 1;"), "{notes}");
    assert!(notes.contains("`columns` is open and was set to 128;"), "{notes}");
}

#[test]
fn sizes_are_bound_as_a_models_are() {
    let graph = |options: &[&str]| {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().to_str().unwrap();
        let output = kernym(
            &[&["compile", "examples/mlp.kn", "-o", out, "--emit", "graph"], options].concat(),
        );
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    for options in [&["--shape", "x=2x3x8"][..], &["--dim", "width=8"]] {
        let (status, text) = graph(options);
        assert!(status == Some(0) && text.contains("f32[8, 32] = input \"up_weight\""), "{text}");
    }
    for (options, cause) in [
        (&["--dim", "widht=8"][..], "no open dimension `widht`"),
        (&["--dim", "width=8", "--shape", "up_bias=31"], "32, not 31"),
        (&["--shape", "x=8"], "must have the shape [batch, tokens, width]"),
    ] {
        let (status, text) = graph(options);
        assert!(status == Some(2) && text.contains(cause), "{text}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.KN");
    let open = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let model = Model::open(&path, &Dimensions::default()).unwrap();
        (printed(&model), model.plan(&Options::default()).unwrap().kernels().to_vec())
    };
    for text in EXAMPLES.map(example) {
        let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let variants = [
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
            text.replace('\n', "\r").into_bytes(),
            text.replace("    ", "\t").replace(' ', "\u{a0}").into_bytes(),
            text.replace('\n', " # 行列 مصفوفة матрица 🙂\n").into_bytes(),
            [text.as_bytes(), b"# caf\xe9"].concat(),
            utf16,
        ];
        let plain = open(text.as_bytes());
        variants.iter().for_each(|variant| assert_eq!(open(variant), plain));
    }
}

#[test]
fn the_cache_tells_texts_and_paths_apart() {
    let folder = tempfile::tempdir().unwrap();
    let compile = |path: &str, text: &str| {
        let model = Model::from_text(path, text, &Dimensions::default()).unwrap();
        let artifact = Cache::at(folder.path()).compile(&model, &Options::default()).unwrap();
        let Source { location, .. } = artifact.manifest().kernels[0].sources[0].clone();
        (artifact.dir().to_owned(), location.unwrap())
    };
    let text = "task t(x: f32[n]) -> y { y[i] = x[i] + 1 }";
    let first = compile("a.kn", text);
    assert_eq!(compile("a.kn", text), first);
    assert_eq!(compile("b.kn", text).1, "b.kn:1");
    assert_eq!(compile("a.kn", &format!("\n{text}")).1, "a.kn:2");
    assert_ne!(compile("a.kn", &text.replace("{ ", "{\n")).0, first.0);
}

#[test]
fn every_program_in_the_reference_compiles() {
    let reference = fs::read_to_string("docs/language.md").unwrap();
    let blocks: Vec<_> = reference.split("```kn\n").skip(1).collect();
    assert!(blocks.len() >= 3);
    for block in blocks {
        let model = program(block.split_once("```").unwrap().0, &Tensors::new());
        assert!(!symbols(&model, &Options::default()).is_empty());
    }
}
