//! A mistake is an error that points at its place, and never a crash.

use std::panic;

use kernym::{Schedule, Target};

use super::*;

fn mistake(text: &str) -> String {
    read(text, &Tensors::new()).err().unwrap_or_else(|| panic!("accepted: {text}"))
}

fn in_task(body: &str) -> String {
    format!("task t(x: f32[4, 3], ids: i64[4]) -> out {{\n    {body}\n}}")
}

fn in_graph(body: &str) -> String {
    let task = "task twice(v: f32[n]) -> w { w[i] = 2 * v[i] }";
    format!("{task}\ngraph g(x: f32[4, 3]) -> out {{\n    {body}\n}}")
}

#[test]
fn each_mistake_shows_its_place_and_its_cure() {
    let files = [
        "",
        "taks t() -> out {}",
        "task t(x: float[n]) -> out {}",
        "task t(x: f32[n]) { out[i] = x[i] }",
        "task t(x: f32[n]) -> out {\n\tout[i] = x[i] # 合計\r\n",
        "task t(σ: f32[n]) -> out {\n\tout[i] = σ[i] × 2 }",
        "task t(x: f32[n]) -> out { out[n] = x[n] }",
        "task a(x: f32) -> y { y = x }\ntask b(x: f32) -> y { y = x }",
    ];
    let tasks = [
        "out[i, j] = x[i, j] ** 2",
        "out[i, j] = 2x[i, j]",
        "out[i, j] = exp(x[i, j]",
        "out[i, j] = x[i][j]",
        "out[i, j] += x[i, j]",
        "out[i, j] = sqtr(x[i, j])",
        "out[i] = idx[i]",
        "outt[i] = ids[i]",
        "out[i] = x[i]",
        "out[i] = sum(x[i, j])",
        "out[i] = summ[j](x[i, j])",
        "out[i] = x[i, i]",
        "out[i, j] = ids[i]",
        "out[i, j] = x[i, j] * ids[i]",
        "out[i] = ids[i] / 2",
        "out[i] = u8(ids[i]) < 300",
        "out[i] = if ids[i] then 1 else 0",
        "out[i] = 0 < ids[i] < 3",
        "out[i] = ids[x[i, 0]]",
        "out[i < 4] = ids[i + 1]",
        "out[i < 5 / 2] = ids[i]",
        "out[i] = out[i - 1] + ids[i]",
        "scna out[i] = out[i - 1] + ids[i] from 0",
        "scan out[i] = out[i - 2] + ids[i] from 0",
        "scan out[i] = out[i - 1] + x[i, 0] from 0",
        "scatter out[ids[i]] += x[i, 0] for i from ids",
        "out[i] = sort[j](x[i, j])",
    ];
    let graphs = [
        "out = twise(x)",
        "out = twice(x)",
        "out = matmul(x, x)",
        "out = softmax(x, axes = 0)",
        "out = softmax(x, axis = 2)",
        "out = reshape(x, [12])",
        "out = x[0, 0]",
        "out, other = relu(x)",
        "layr up { out = x }",
    ];
    let texts =
        files.map(String::from).into_iter().chain(tasks.map(in_task)).chain(graphs.map(in_graph));
    snapshot("language_mistakes", &texts.map(|text| mistake(&text) + "\n\n").collect::<String>());
}

#[test]
fn the_command_line_exits_with_2() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("slip.kn");
    std::fs::write(&path, in_task("out[i] = idx[i]")).unwrap();
    let output = kernym(&["names", path.to_str().unwrap()]);
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    assert!(message.starts_with("error: `idx` is not defined") && message.contains("slip.kn:2:14"));
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let wrapped = |open: &str, close: &str, depth| {
        in_task(&format!("out = {}x[0, 0]{}", open.repeat(depth), close.repeat(depth)))
    };
    let sums: String = (0..40).map(|n| format!("sum[k{n} < 2](")).collect();
    let nodes: String = (0..1100).map(|n| format!("n{n} = 1\n")).collect();
    for (text, limit) in [
        (wrapped("(", ")", 100_000), "64 levels"),
        (wrapped("-", "", 100_000), "64 levels"),
        (wrapped("2 ^ ", "", 100_000), "64 levels"),
        (wrapped("ids[", "]", 100_000), "64 levels"),
        (wrapped("if true then 1 else ", "", 10_000), "64 levels"),
        (in_graph(&"layer a { ".repeat(100_000)), "64 levels"),
        (wrapped("", " + 1", 100_000), "128 operations"),
        (wrapped("gelu(", ")", 50), "too large for one node"),
        (wrapped("", " ", 1 << 20), "1048576 bytes"),
        (in_task(&"x".repeat(300)), "256 characters"),
        (in_task(&format!("out = {sums}1{}", ")".repeat(40))), "32 axes"),
        (in_task(&nodes), "1024 tensors"),
        (in_task("out[i < 100000, j < 100000] = 1"), "2146435072 elements"),
        (in_task("out = 2 ^ 64"), "too large"),
    ] {
        let message = mistake(&text);
        assert!(message.contains(limit) && message.len() < 2000, "{message}");
    }
    assert!(read(&wrapped("abs(", ")", 60), &Tensors::new()).is_ok());
}

/// Cuts text where a word starts or ends.
fn pieces(text: &str) -> Vec<String> {
    let letters: Vec<char> = text.chars().collect();
    let is_word = |c: &char| c.is_alphanumeric() || *c == '_';
    letters.chunk_by(|a, b| is_word(a) && is_word(b)).map(String::from_iter).collect()
}

#[test]
fn mutated_programs_are_compiled_or_refused() {
    let reference = std::fs::read_to_string("docs/language.md").unwrap();
    let blocks =
        reference.split("```kn\n").skip(1).map(|block| block.split_once("```").unwrap().0.into());
    let texts = EXAMPLES.map(example).into_iter().chain(blocks);
    let printed = |text: String| printed(&read(&text, &Tensors::new()).unwrap());
    let programs: Vec<_> = texts.map(|text| pieces(&printed(text))).collect();
    let extras = ["0", "1", "-1", "2147483647", "9223372036854775807", "1e308", "nan", "true", "é"];
    let extras =
        extras.into_iter().chain(["i64", "u8", "bool", "f16", " // ", " % ", " ?? ", "\0"]);
    let pool: Vec<String> =
        programs.concat().into_iter().chain(extras.cycle().take(400).map(String::from)).collect();
    let kind = |piece: &str| piece.chars().all(|c| c.is_alphanumeric() || c == '_');

    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let mut text = random.choice(&programs).unwrap().clone();
        for _ in 0..random.usize(1..3) {
            let (at, own) = (random.usize(..text.len()), random.choice(&text).unwrap().clone());
            let other = if random.bool() { own } else { random.choice(&pool).unwrap().clone() };
            match random.u8(..8) {
                0 => drop(text.remove(at)),
                1 => text.insert(at, other),
                _ if kind(&text[at]) == kind(&other) => text[at] = other,
                _ => text[at] += random.choice([" + 1", " - 1", " * 0", " // 2", " < 0"]).unwrap(),
            }
        }
        let text = text.concat();
        let outcome = panic::catch_unwind(|| match read(&text, &Tensors::new()) {
            Ok(model) => {
                program(&text, &Tensors::new());
                let generic = options(Target::default(), None, Schedule::Generic);
                model.plan(&generic).and(model.plan(&tuned(CUDA))).unwrap();
                1
            }
            Err(message) => {
                assert!(message.contains("--> test.kn:") && !message.contains("bug"), "{message}");
                0
            }
        });
        accepted += outcome.unwrap_or_else(|_| panic!("this program crashed:\n{text}"));
    }
    assert!(accepted > 200, "only {accepted} mutants reached the later stages");
}
