"""Real exports agree with ONNX Runtime, and the kernels that they launch match the plan."""

import functools
import os
import subprocess
from pathlib import Path

import command
import models
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

LISTS = ["quick", "full"] if os.environ.get("KERNYM_TEST_FULL") else ["quick"]
NAMES = [
    name for part in LISTS for name in (command.ROOT / f"tests/zoo/{part}.txt").read_text().split()
]
INT8 = "minilm-quantized-hub"
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = [(1, 128), (3, 37)]


def each_of(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


every_model = each_of(*NAMES)
every_float_model = each_of(*(name for name in NAMES if name != INT8))


@functools.lru_cache(maxsize=2)
def session(model: Path):
    options = onnxruntime.SessionOptions()
    # The reference is the graph as written, without ONNX Runtime's own fusions.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def reference(model, inputs):
    names = [output.name for output in session(model).get_outputs()]
    return dict(zip(names, session(model).run(names, inputs), strict=True))


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def assert_f32_accuracy(model, inputs, *options):
    outputs, references = command.run(model, inputs, *options), reference(model, inputs)
    assert outputs.keys() == references.keys()
    for name, expected in references.items():
        got = outputs[name]
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        error = np.abs(got - expected).max() / np.abs(expected).max()
        print(f"{model.stem} {name} {got.shape} {options}: error {error:.1e} of the largest")
        assert error <= 1e-4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("size", SIZES, ids=str)
@every_float_model
def test_f32(model, target, size):
    assert_f32_accuracy(model, models.inputs(model.stem, *size), "--target", target)


@each_of(INT8)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_int8(model, target, size):
    inputs = models.inputs(model.stem, *size)
    (expected,) = reference(model.with_stem("minilm-hub"), inputs).values()
    (ours,) = command.run(model, inputs, "--target", target).values()
    (theirs,) = reference(model, inputs).values()
    ours, theirs = relative_error(ours, expected), relative_error(theirs, expected)
    print(f"{model.stem} {expected.shape}: error {ours:.1e}, ONNX Runtime's {theirs:.1e}")
    # If the two models had different weights, both errors would be huge and any result would pass.
    assert theirs < 0.5
    assert ours <= 1.5 * theirs


@each_of("minilm", "resnet18")
@pytest.mark.parametrize(
    "options",
    [
        "--isa portable --threads 1",
        "--isa avx2 --threads 5",
        "--schedule generic",
        pytest.param("--schedule generic --target cuda", marks=pytest.mark.gpu),
    ],
)
def test_other_schedules(model, options):
    assert_f32_accuracy(model, models.inputs(model.stem, 1, 37), *options.split())


@each_of("minilm-hub", "minilm", "smollm2-short", "decoder-step")
@pytest.mark.parametrize("target", TARGETS)
def test_a_text_that_is_all_padding(model, target):
    inputs = models.inputs(model.stem, 2, 9)
    inputs["attention_mask"][1] = 0
    assert_f32_accuracy(model, inputs, "--target", target)


def assert_rounded_accuracy(model, inputs, target, precision):
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32}[precision]
    tensors = [torch.from_numpy(array).to(target) for array in inputs.values()]
    tensors = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]
    with torch.no_grad():
        results = models.load(model).to(target, dtype)(*tensors)
    results = results if isinstance(results, tuple) else [results]
    outputs = command.run(model, inputs, "--target", target, "--precision", precision)
    for (name, expected), result in zip(reference(model, inputs).items(), results, strict=True):
        ours = relative_error(outputs[name], expected)
        theirs = relative_error(result.float().cpu().numpy(), expected)
        print(f"{model.stem} {name} {precision}: error {ours:.1e}, PyTorch's {theirs:.1e}")
        # If PyTorch had different weights, its error would be huge and any result would pass.
        assert theirs < 20 * torch.finfo(torch.float16 if precision == "tf32" else dtype).eps
        assert ours <= 3 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("size", SIZES, ids=str)
@every_float_model
def test_half_precision_on_the_gpu(model, precision, size):
    assert_rounded_accuracy(model, models.inputs(model.stem, *size), "cuda", precision)


@pytest.mark.gpu
@each_of("minilm", "resnet50", "vit-base-short-legacy", "smollm2-short", "unet-legacy")
def test_tf32(model, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert_rounded_accuracy(model, models.inputs(model.stem, 3, 37), "cuda", "tf32")


# PyTorch's own half precision is slow on a CPU, so only a full run tries every model.
@pytest.mark.parametrize("precision", ["f16", "bf16"])
@(
    every_float_model
    if "full" in LISTS
    else each_of("minilm-hub", "resnet18", "smollm2-short", "decoder-step", "detector")
)
def test_half_precision_on_the_cpu(model, precision):
    assert_rounded_accuracy(model, models.inputs(model.stem, 1, 37), "cpu", precision)


@every_model
@pytest.mark.parametrize(
    "options",
    [
        "--target cpu",
        pytest.param("--target cuda --precision f16", marks=pytest.mark.gpu),
        pytest.param("--target cuda --no-graph", marks=pytest.mark.gpu),
    ],
)
def test_trace_reads_back_the_planned_names(model, options):
    trace = command.kernym_json("trace", model, *options.split())
    assert (trace["launched"], trace["dropped"]) == (command.symbols(model), 0)


@pytest.mark.gpu
@each_of("minilm", "resnet18")
def test_tuning_is_remembered_and_keeps_names_and_results(model, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNYM_CACHE_DIR", str(tmp_path))
    options = ["--target", "cuda", "--tune"]
    names = [command.KERNYM, "names", model, *options]
    first, again = (subprocess.run(names, capture_output=True, text=True) for _ in range(2))
    assert "tuning: round 9 of 9" in first.stderr and "tuning" not in again.stderr
    assert first.stdout.split() == again.stdout.split() == command.symbols(model)
    assert_f32_accuracy(model, models.inputs(model.stem), *options)


@pytest.mark.gpu
def test_a_missing_cupti_is_a_clear_error_only_where_it_is_needed(monkeypatch):
    monkeypatch.setenv("KERNYM_CUPTI", "/no/such/libcupti.so")
    model = command.ROOT / "examples/tiny_encoder.onnx"
    trace = ["trace", model, "--target", "cuda"]
    assert command.kernym_json(*trace)["launched"] == command.symbols(model, "--target", "cuda")
    result = subprocess.run([command.KERNYM, *trace, "--no-graph"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "CUPTI" in result.stderr


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_with_no_kernels_is_traced_without_cupti(target, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNYM_CUPTI", "/no/such/libcupti.so")
    text = """<ir_version: 9, opset_import: ["": 20]>
        view (float[2, 3] x) => (float[2, 3] y) { y = Identity(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "view.onnx")
    trace = command.kernym_json("trace", tmp_path / "view.onnx", "--target", target, "--runs=3")
    assert (trace["launched"], trace["runs"], trace["dropped"]) == ([], 3, 0)
