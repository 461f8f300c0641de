//! Writes `docs/operators.md` from the outcomes.

use std::collections::{BTreeMap, BTreeSet};

use super::case::Outcome;

/// An operator with more words than this is not simply stated.
const MAX_WORDS: usize = 3;

#[derive(Default)]
struct Row {
    passed: usize,
    total: usize,
    /// For each case of the operator alone, its kernels' words.
    words: BTreeSet<String>,
    /// How many cases did not pass, by reason.
    misses: BTreeMap<String, usize>,
}

/// Each outcome comes with its case's name and operator.
pub fn page(onnx: &str, outcomes: &[(&str, &str, Outcome)]) -> String {
    let mut rows: BTreeMap<&str, Row> = BTreeMap::new();
    for (name, operator, outcome) in outcomes {
        let row = rows.entry(operator).or_default();
        row.total += 1;
        match outcome {
            Outcome::Passed(words) => {
                row.passed += 1;
                if !name.contains("_expanded") {
                    row.words.extend(words.iter().map(|word| format!("`{word}`")));
                }
            }
            Outcome::Differs(why) => *row.misses.entry(why.to_string()).or_default() += 1,
            Outcome::Refused(why) => *row.misses.entry(cause(why, operator)).or_default() += 1,
        }
    }
    let (passed, total) = (rows.values().map(|row| row.passed).sum::<usize>(), outcomes.len());
    let is_refused = |case: &&(_, _, Outcome)| matches!(case.2, Outcome::Refused(_));
    let refused = outcomes.iter().filter(is_refused).count();
    let differing = total - passed - refused;
    let table: String = rows.iter().map(|(operator, row)| line(operator, row)).collect();
    format!(
        "# ONNX operators

kernym passes {passed} of the {total} backend node tests of `onnx` {onnx}. It refuses {refused} by name,
and {differing} run but differ from the expected outputs.

A case passes when the generated CPU kernels (AVX2), and the CUDA kernels in the kernel interpreter,
are both within the case's own tolerance. A small input that decides a shape or an axis is compiled in.
A case that differs for a reason of rounding misses that tolerance, but stays within 1e-4 of the largest
output (two units in its last place for halves). Where there is a GPU, every case must meet that bound there.

The words are what follows `_compute_` in the symbols of the operator's cases; they are left out
where there are more than {MAX_WORDS}. In a model, the words of fused operators are joined. An operator's
cases include those that spell it out with other operators.

This page is generated, and `scripts/test` checks it. To write it again:

```sh
python tools/node_tests.py target/node-tests
KERNYM_TEST_NODES=$PWD/target/node-tests INSTA_UPDATE=always cargo test --test product conformance
```

| Operator | Words in symbols | Passed | The others, and why |
|---|---|--:|---|
{table}
## Beyond the node tests

A nearest Resize with `scales` works out its coordinates in `f32`, as ONNX Runtime and PyTorch do. With `sizes` it uses
their exact ratio, as the specification does. TopK takes NaN for the largest number.

Of an opset before 7, only operators that have not changed since are imported, such as Conv, Relu and Not.
FlexAttention is one `attention` kernel if it has no `prob_mod`, and its `score_mod` is a chain of a few elementwise operators.
DequantizePacked takes GGUF's formats, except `iq1_*`, `iq2_*` and `iq3_*`.
[Types](types.md) says how float8 and the other narrow types are cast and passed.

[Branches, loops and sizes from data](control-flow.md) has the limits of If, Loop, Scan and sequences.
DFT and STFT are products with a constant matrix, of up to 8,192 points. LinearAttention stores its state after every token.

These operators of ONNX Runtime, in `com.microsoft`, are imported too, and tested against it:

| Written by | Operators | Limits |
|---|---|---|
| Its optimisers | Attention, MultiHeadAttention, EmbedLayerNormalization, SkipLayerNormalization and its simplified form, Gelu, BiasGelu, FastGelu, QuickGelu, FusedConv, FusedGemm, FusedMatMul | No buffer shared by past and present, and no beam search. Files in its NCHWc layout are refused. |
| Its builders of language models | GroupQueryAttention, RotaryEmbedding, MatMulNBits, GatherBlockQuantized | The cache's length is [open](sizes.md), and quantised weights [stay quantised](decoders.md#quantised-weights). MatMulNBits takes no `g_idx` and no prepacked weights. |
| Its quantiser | QAttention, QGemm, DynamicQuantizeMatMul, MatMulIntegerToFloat, QuantizeLinear, DequantizeLinear, and the QLinear forms of Add, Mul, Sigmoid, LeakyRelu, Softmax, Concat, Where and the average pools | A result at a tie may differ by one level. |
"
    )
}

fn line(operator: &str, row: &Row) -> String {
    let words: Vec<_> =
        row.words.iter().filter(|_| row.words.len() <= MAX_WORDS).cloned().collect();
    let misses: Vec<_> = row.misses.iter().map(|(why, n)| format!("{n}: {why}")).collect();
    let (words, misses) = (words.join(", "), misses.join("; "));
    format!("| {operator} | {words} | {} of {} | {misses} |\n", row.passed, row.total)
}

/// A refusal without the file, node or input where it was met.
fn cause(refusal: &str, operator: &str) -> String {
    let last = refusal.rsplit(": ").next().unwrap_or(refusal);
    if !refusal.contains("unsupported operators: ") {
        return last.split("; ").next().unwrap_or(last).into();
    }
    let names: Vec<_> = last.split(", ").filter_map(|entry| entry.split(' ').next()).collect();
    if names.contains(&operator) {
        "not supported".into()
    } else {
        format!("needs {}", names.join(", "))
    }
}
