"""Real exports agree with ONNX Runtime, and their launched names with the plan."""

import os
import subprocess

import command
import models
import numpy as np
import onnxruntime
import pytest
import torch

NAMES = ["minilm-hub", "minilm", "resnet18", "resnet18-legacy", "resnet50"]
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = [(1, 128), (3, 37)]

every_model = pytest.mark.parametrize("model", NAMES, indirect=True)


def reference(model, inputs):
    return onnxruntime.InferenceSession(model).run(None, inputs)[0]


def only_output(model, inputs, *options):
    (output,) = command.run(model, inputs, *options).values()
    return output


def assert_f32_accuracy(model, inputs, *options):
    got, expected = only_output(model, inputs, *options), reference(model, inputs)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    error = np.abs(got - expected).max() / np.abs(expected).max()
    print(f"{model.stem} {got.shape} {options}: error {error:.1e} of the largest output")
    assert error <= 1e-4


@every_model
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_f32(model, target, size):
    assert_f32_accuracy(model, models.inputs(model.stem, *size), "--target", target)


@pytest.mark.parametrize("model", ["minilm", "resnet18"], indirect=True)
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


@pytest.mark.parametrize("model", ["minilm-hub", "minilm"], indirect=True)
@pytest.mark.parametrize("target", TARGETS)
def test_a_text_that_is_all_padding(model, target):
    inputs = models.inputs(model.stem, 2, 9)
    inputs["attention_mask"][1] = 0
    assert_f32_accuracy(model, inputs, "--target", target)


def assert_half_accuracy(model, inputs, target, precision):
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16}[precision]
    tensors = [torch.from_numpy(array).to(target) for array in inputs.values()]
    tensors = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]
    with torch.no_grad():
        theirs = models.load(model).to(target, dtype)(*tensors).float().cpu().numpy()
    ours = only_output(model, inputs, "--target", target, "--precision", precision)
    expected = reference(model, inputs)
    ours, theirs = (np.linalg.norm(x - expected) / np.linalg.norm(expected) for x in (ours, theirs))
    print(f"{model.stem} {expected.shape} {precision}: error {ours:.1e}, PyTorch's {theirs:.1e}")
    # A peer with other weights would make any error pass.
    assert theirs < 20 * torch.finfo(dtype).eps
    assert ours <= 3 * theirs


@pytest.mark.gpu
@every_model
@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_half_precision_on_the_gpu(model, precision, size):
    assert_half_accuracy(model, models.inputs(model.stem, *size), "cuda", precision)


@pytest.mark.parametrize("model", ["minilm-hub", "resnet18"], indirect=True)
@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_half_precision_on_the_cpu(model, precision):
    assert_half_accuracy(model, models.inputs(model.stem, 1, 37), "cpu", precision)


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
def test_a_missing_cupti_is_a_clear_error():
    result = subprocess.run(
        [command.KERNYM, "trace", command.ROOT / "examples/tiny_encoder.onnx", "--target", "cuda"],
        env={**os.environ, "KERNYM_CUPTI": "/no/such/libcupti.so"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert "CUPTI" in result.stderr
