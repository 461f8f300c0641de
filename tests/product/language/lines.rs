//! Line tables: each kernel's instructions lead back to the program's text.

use std::collections::BTreeSet;
use std::path::{self, Path};
use std::process::Command;

use kernym::{Artifact, Target};
use kernym_runtime::manifest::CPU_LIBRARY_FILE;

use super::*;

/// The first two calls are one body under two symbols. The operators are equal but for their lines.
const TEXT: &str = "task scale(x: f32[m, n]) -> y {
    total[i] = sum[j](x[i, j])
    y[i, j] = x[i, j] / total[i]
        + exp(x[i, j])
}
graph g(x: f32[4, 64], w: f32[64, 64]) -> d {
    layer one { a = scale(x) }
    layer two { b = scale(a) }
    layer three { p = matmul(b, w)
        c = tanh(p) }
    layer four { d = tanh(matmul(c, w)) }
}";

fn compile(model: &Model, target: Target, folder: &Path) -> Artifact {
    model.plan(&tuned(target)).unwrap().write(folder).unwrap();
    Artifact::open(folder).unwrap()
}

/// The lines that `objdump`, which `perf annotate` runs, finds in a function of `library`.
fn lines_of(library: &Path, symbol: &str) -> Option<BTreeSet<u32>> {
    let mut objdump = Command::new("objdump");
    let output =
        objdump.args(["-l", &format!("--disassemble={symbol}")]).arg(library).output().ok()?;
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let file = format!("{}:", path::absolute("test.kn").unwrap().display());
    let text = String::from_utf8(output.stdout).unwrap();
    Some(text.lines().filter_map(|line| line.strip_prefix(&file)?.parse().ok()).collect())
}

#[test]
fn each_copy_in_the_library_has_its_own_lines() {
    let folder = tempfile::tempdir().unwrap();
    let artifact = compile(&program(TEXT, &Tensors::new()), Target::default(), folder.path());
    let kernels = &artifact.manifest().kernels;
    assert_eq!(kernels.iter().map(|kernel| kernel.body).collect::<Vec<_>>(), [0, 0, 1, 2]);
    for (kernel, expected) in kernels.iter().zip([&[2, 3, 4][..], &[2, 3, 4], &[9, 10], &[11]]) {
        let Some(lines) = lines_of(&folder.path().join(CPU_LIBRARY_FILE), &kernel.symbol) else {
            return skip("objdump is not installed");
        };
        assert_eq!(Vec::from_iter(lines), expected, "{}", kernel.symbol);
    }
}

#[test]
fn ptx_has_the_lines_and_is_still_optimised() {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::from_text("дом/\"a b\".kn", TEXT, &Dimensions::default()).unwrap();
    compile(&model, CUDA, folder.path());
    assemble(folder.path());
    let ptx =
        std::fs::read_to_string(folder.path().join(kernym_runtime::manifest::ptx_file(0))).unwrap();
    let located =
        ptx.lines().filter_map(|line| line.trim().strip_prefix(".loc\t1 ")?.split(' ').next());
    assert_eq!(
        Vec::from_iter(located.filter(|&line| line != "0").collect::<BTreeSet<_>>()),
        ["2", "3", "4"]
    );
    assert!(ptx.contains(".file\t1 \"/") && !ptx.contains("debug"), "{ptx}");
}

#[test]
fn an_onnx_model_has_no_line_tables() {
    let model = Model::open("examples/tiny_encoder.onnx", &Dimensions::default()).unwrap();
    assert!(!model.plan(&tuned(CUDA)).unwrap().text(Stage::Ptx).unwrap().contains(".loc\t"));
    let folder = tempfile::tempdir().unwrap();
    compile(&model, Target::default(), folder.path());
    let library = std::fs::read(folder.path().join(CPU_LIBRARY_FILE)).unwrap();
    assert!(!library.windows(7).any(|bytes| bytes == b".debug_"));
}
