//! Checks that the text form loses nothing, here on the kernels that the templates emit.

use std::collections::HashMap;
use std::fmt::Write;

use kernym_format::manifest::Precision;

use crate::dsl::{Scalar, UnaryOp};
use crate::kir::text::parse;
use crate::kir::{Function, Op, Statement, verify};
use crate::{Arch, Dimensions, Isa, Model, Options, Stage, Target};

pub(super) fn check(function: &Function) -> Result<(), String> {
    let text = function.to_string();
    let again = parse(&text).map_err(|error| format!("{error}, in the printed text:\n{text}"))?;
    if structure(&again[0].function) != structure(function) {
        return Err(format!("the printed text parses to another kernel:\n{text}"));
    }
    Ok(())
}

/// All of a kernel but the numbering of its values. It is made from the derived `Debug`, so that a
/// field which the printer forgets still shows.
fn structure(function: &Function) -> String {
    let Function { arguments, sizes, launch, directives, values, locals, tensor_maps, body } =
        function;
    let debug = format!(
        "{arguments} {sizes:?} {launch:?} {directives:?} {locals:?} {tensor_maps:?} {body:?}"
    );
    let (mut pieces, mut numbers) = (debug.split("Value("), HashMap::new());
    let mut text = pieces.next().unwrap().to_string();
    for (id, rest) in pieces.map(|piece| piece.split_once(')').unwrap()) {
        let (info, next) = (&values[id.parse::<usize>().unwrap()], numbers.len());
        match info.constant {
            Some(Scalar::Float(number)) => write!(text, "float {:x}", number.to_bits()),
            Some(Scalar::Int(number)) => write!(text, "int {number}"),
            None => write!(text, "value {}", numbers.entry(id).or_insert(next)),
        }
        .and_then(|()| write!(text, " {:?}{rest}", info.ty))
        .unwrap();
    }
    text
}

const PRODUCT: &str = "task product(a: f32[300, 512], b: f32[512, 260]) -> out {
    out[i, j] = gelu(sum[k](a[i, k] * b[k, j]))
}";
const DEEP_PRODUCT: &str = "task product(a: f32[16, 4096], b: f32[4096, 64]) -> out {
    out[i, j] = sum[k](a[i, k] * b[k, j])
}";
const INTEGER_PRODUCT: &str = "task product(a: u8[13, 67]) -> out {
    weights[k < 67, j < 37] = i8(k * 7 + j)
    out[i, j] = sum[k](i32(a[i, k]) * i32(weights[k, j]))
}";
const CONVOLUTION: &str = "graph net(x: f32[1, 3, 9, 9], w: f32[8, 3, 3, 3]) -> y {
    y = max_pool(relu(conv(x, w, padding = 1)), size = 2)
}";
const FUNCTIONS: &str = "task functions(x: f64[5], y: f16[5], ids: i64[5]) -> out {
    out[i] = log(x[ids[i]]) + f64(tanh(y[i])) + sin(x[i]) ^ 0.3
}";
const SCANS_AND_SORTS: &str = "task ordered(x: f32[3, 40], ids: i64[40]) -> total, h, order {
    scan total[b, t] = total[b, t - 1] + x[b, t] from 0.0
    scan h[b, t] = tanh(h[b, t - 1] * x[b, t]) from 1.0
    zeros[bin < 10] = 0
    scatter counts[ids[t]] += 1 for t from zeros
    order[bin] = argsort[bin](counts[bin])
}";
const ATTENTION: &str = include_str!("../../../examples/attention.kn");
const SOFTMAX: &str = include_str!("../../../examples/softmax.kn");

#[test]
fn the_kernels_of_every_template_parse_back() {
    let (portable, avx512) = (Target::Cpu(Isa::Portable), Target::Cpu(Isa::Avx512Bf16));
    let (ampere, hopper) = (Target::Cuda(Arch::OLDEST), Target::Cuda(Arch::HOPPER));
    let (f16, bf16) = (Some(Precision::F16), Some(Precision::Bf16));
    // The last column has mnemonics which show that the intended template was chosen.
    for (program, target, precision, mnemonics) in [
        (PRODUCT, portable, None, "mul_add prefetch"),
        (PRODUCT, avx512, bf16, "dot_add.bf16"),
        (PRODUCT, ampere, f16, "ldmatrix mma"),
        (PRODUCT, ampere, Some(Precision::Tf32), "cp_async mma"),
        (PRODUCT, hopper, bf16, "wgmma wgmma_wait fence_proxy_async grid_dependency_wait"),
        (DEEP_PRODUCT, hopper, f16, "load_cluster cluster_barrier"),
        (INTEGER_PRODUCT, portable, None, "dot_add.i16"),
        (INTEGER_PRODUCT, avx512, None, "dot_add.u8.i8"),
        (INTEGER_PRODUCT, ampere, None, "mma"),
        (CONVOLUTION, avx512, None, "mul_add mask"),
        (CONVOLUTION, ampere, None, "max"),
        (ATTENTION, avx512, None, "mul_add scratch"),
        (ATTENTION, ampere, None, "optimization_barrier"),
        (ATTENTION, hopper, f16, "mma exp2_approx"),
        (SOFTMAX, portable, None, "shuffle"),
        (SOFTMAX, ampere, None, "shuffle_xor"),
        (FUNCTIONS, portable, None, "bitcast"),
        (FUNCTIONS, ampere, None, "rcp_approx"),
        (SCANS_AND_SORTS, portable, None, "scratch"),
        (SCANS_AND_SORTS, hopper, None, "barrier shuffle_xor"),
    ] {
        let model = Model::from_text("test.kn", program, &Dimensions::default()).unwrap();
        let plan = model.plan(&Options { target, precision, ..Options::default() }).unwrap();
        let (lowered, text) = (plan.lower().unwrap(), plan.text(Stage::Kernel).unwrap());
        for mnemonic in mnemonics.split(' ') {
            let is_used = text.split_whitespace().any(|word| word == mnemonic);
            assert!(is_used, "no `{mnemonic}` on {target:?} for {program}");
        }
        let parsed = parse(&text).unwrap();
        assert_eq!(parsed.len(), lowered.len());
        for (parsed, crate::schedule::Lowered { function, .. }) in parsed.iter().zip(lowered) {
            assert!(structure(&parsed.function) == structure(function), "{function}");
        }
    }
}

/// The text form cannot express this mistake, so no file can test it.
#[test]
fn the_verifier_quotes_an_operation_that_is_not_an_instruction() {
    let text = "kernel cpu arguments=1 units=1 scratch_bytes=0 {
        %x: f32 = neg 1.0:f32
        %y: f32 = neg %x
    }";
    let mut function = parse(text).unwrap().remove(0).function;
    let Statement::Let(_, Op::Unary(op, _)) = &mut function.body[1] else { panic!("{function}") };
    *op = UnaryOp::Exp;
    assert_eq!(
        verify(&function, &Target::Cpu(Isa::Portable).device()).unwrap_err().to_string(),
        "compiler bug in kernel IR: `exp` is not an instruction, at instruction 2: `%1: f32 = exp %0`"
    );
}
