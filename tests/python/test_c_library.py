"""libkernym as it is installed. Programs are built outside the checkout, with AddressSanitizer."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import decoders
import numpy as np
import onnxruntime
import pytest
from command import KERNYM, ROOT, output_of
from onnx_harness import assert_agree

STORED = ROOT / "tests" / "formats" / "artifact-2"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-g", "-fsanitize=address,undefined"]
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """A copy of the installation, which shows that it can be moved."""
    installed = os.environ.get("KERNYM_TEST_C_LIBRARY", "")
    if not Path(installed, "include", "kernym.h").exists():
        pytest.skip("the C library is not installed; scripts/test does that")
    return shutil.copytree(installed, tmp_path_factory.mktemp("c") / "prefix", symlinks=True)


@pytest.fixture(scope="module")
def build(prefix):
    def build(source, flags=STRICT):
        shutil.copy(ROOT / "tests" / "c" / "expect.h", prefix.parent)
        copy = Path(shutil.copy(ROOT / source, prefix.parent))
        found = f"PKG_CONFIG_PATH={prefix}/lib/pkgconfig"
        needed = output_of("env", found, "pkg-config", "--cflags", "--libs", "kernym").split()
        compiler = ["nvcc"] if copy.suffix == ".cu" else ["cc", "-std=c11", "-pthread"]
        rpath = ["-Xlinker", f"-rpath={prefix}/lib"]
        output_of(*compiler, *flags, copy, *needed, *rpath, "-o", copy.with_suffix(""))
        return copy.with_suffix("")

    return build


@pytest.fixture(scope="module")
def example(build):
    return build("examples/c/run.c")


@pytest.fixture(autouse=True)
def sanitisers(request, monkeypatch):
    monkeypatch.setenv("UBSAN_OPTIONS", "halt_on_error=1")
    if request.node.get_closest_marker("gpu"):
        # The driver maps memory in the sanitiser's gap, and never frees all of its own.
        monkeypatch.setenv("ASAN_OPTIONS", "protect_shadow_gap=0:detect_leaks=0")


def test_the_library_is_versioned_and_exports_its_header_alone(prefix):
    library = prefix / "lib" / "libkernym.so"
    declared = re.findall(
        r"^\w.*?\b(kernym_\w+)\(", (prefix / "include/kernym.h").read_text(), re.M
    )
    assert output_of("nm", "-Dj", "--defined-only", library).split() == sorted(declared)
    headers = output_of("objdump", "-p", library)
    assert re.search(r"SONAME +libkernym\.so\.0\n", headers)
    assert not re.search(r"NEEDED.*(LLVM|stdc\+\+|cuda)", headers)


@pytest.mark.parametrize("target", TARGETS)
def test_the_c_example(example, tmp_path, target):
    program, artifact = tmp_path / "head.kn", tmp_path / "artifact"
    program.write_text("graph g(x: f32[rows, 8]) -> y { layer head { y = softmax(x) } }")
    output_of(KERNYM, "compile", program, "--dim=rows=1..9", "--target", target, "-o", artifact)
    first, timed = output_of(example, artifact, "7").splitlines()
    assert first.startswith("y [7, 8] ") and timed.endswith(" us  head")
    assert [float(it) for it in first.split()[3:]] == [0.125] * 4


def test_the_cpp_example(prefix, tmp_path):
    source, artifact = shutil.copytree(ROOT / "examples" / "cpp", tmp_path / "cpp"), tmp_path / "a"
    dims = ["--dim", "rows=1", "--dim", "columns=1..1000"]
    output_of(KERNYM, "compile", ROOT / "examples" / "softmax.kn", *dims, "-o", artifact)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}"]
    output_of("cmake", "-S", source, "-B", tmp_path / "build", *options)
    output_of("cmake", "--build", tmp_path / "build")
    assert output_of(tmp_path / "build" / "serve", artifact) == "100 rows add up to 100\n" * 4


def test_null_pointers_wrong_sizes_and_a_shared_session(build):
    version = output_of(KERNYM, "--version").split()[-1]
    assert output_of(build("tests/c/misuse.c"), STORED / "open-cpu", version) == ""


@pytest.mark.parametrize("name", ["manifest.json", "kernels.so", "weights.bin"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_artifact_is_refused(example, tmp_path, name, damage):
    file = shutil.copytree(STORED / "open-cpu", tmp_path / "artifact") / name
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink()
    if damage != "delete":
        file.write_bytes(data if damage == "flip" else data[: len(data) // 2])
    result = subprocess.run([example, file.parent], capture_output=True, text=True)
    assert result.returncode == 2 and name in result.stderr
    assert result.stderr.startswith(
        ("error 3: ", "error 4: ") if damage == "delete" else "error 4: "
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_decoder_keeps_its_state(build, tmp_path, target):
    model, artifact = tmp_path / "decoder.onnx", tmp_path / "artifact"
    model.write_bytes(decoders.model("GroupQueryAttention"))
    output_of(KERNYM, "compile", model, "--capacity", "8", "--target", target, "-o", artifact)
    steps = output_of(build("tests/c/decode.c"), artifact).splitlines()
    session = onnxruntime.InferenceSession(model)

    def whole(ids, new):
        ids = np.array(ids)
        past = np.zeros((len(ids), decoders.SHARED, 0, decoders.WIDTH), np.float32)
        inputs = {"ids": ids, "mask": np.ones_like(ids), "past_k": past, "past_v": past}
        return session.run(["y"], inputs)[0][:, -new:].ravel()

    expected = [
        whole([[1, 2, 3, 4, 5]], 5),
        whole([[1, 2, 3, 4, 5, 6]], 1),
        whole([[1, 2, 3, 7], [1, 2, 3, 8]], 1),
        whole([[9, 10]], 2),
    ]
    for line, y in zip(steps, expected, strict=True):
        assert_agree({"y": np.array(line.split(), np.float32)}, {"y": y})


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_whose_shapes_depend_on_data(build, tmp_path, target):
    program, artifact = tmp_path / "found.kn", tmp_path / "artifact"
    program.write_text("graph found(x: f32[4]) -> y { y = nonzero(x) }")
    output_of(KERNYM, "compile", program, "--target", target, "-o", artifact)
    assert output_of(build("tests/c/found.c"), artifact) == ""


@pytest.mark.gpu
def test_it_runs_in_order_on_the_callers_stream(build):
    program = build("tests/c/stream.cu", ["-arch=native"])
    assert output_of(program, STORED / "open-cpu", STORED / "open-cuda") == ""
