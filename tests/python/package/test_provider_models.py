"""The reference models and ONNX's node tests, through the execution provider.

Only a full run tries them all.
"""

import json
import os
from pathlib import Path

import command
import kernym
import models
import numpy as np
import onnxruntime
import pytest
from onnx_harness import assert_agree
from sessions import reference, results, session

IS_FULL = bool(os.environ.get("KERNYM_TEST_FULL"))
ZOO = (command.ROOT / "tests/zoo/quick.txt").read_text().split()
INT8 = "minilm-quantized-hub"
FLOATS = [name for name in ZOO if name != INT8] if IS_FULL else ["minilm", "resnet18", "detector"]
# tests/python/test_node_tests.py shows that these expect their own rounding errors.
INEXACT = ("test_dft_inverse", "test_attention_4d_fp16", "test_attention_4d_causal_fp16")


def layers(symbols):
    return {symbol.partition("_compute_")[0] for symbol in symbols}


@pytest.mark.parametrize("model", FLOATS, indirect=True)
def test_a_model_is_taken_whole_and_keeps_its_layers(model, device, capfd):
    ours, theirs = session(model, device), reference(model)
    for size in [(1, 128), (3, 37)]:
        inputs = models.inputs(model.stem, *size)
        with kernym.trace(alone=True) as trace:
            assert_agree(results(ours, inputs), results(theirs, inputs))
    assert layers(trace.names) == layers(command.symbols(model))
    assert "kernym leaves" not in capfd.readouterr().err


@pytest.mark.parametrize("model", [INT8] * IS_FULL, indirect=True)
def test_int8(model, device):
    inputs = models.inputs(model.stem, 3, 37)
    (exact,) = reference(model.with_stem("minilm-hub")).run(None, inputs)
    ours, theirs = (it.run(None, inputs)[0] for it in (session(model, device), reference(model)))
    assert np.linalg.norm(ours - exact) <= 1.5 * np.linalg.norm(theirs - exact)


def are_close(got, expected, case):
    return all(
        (got[name].shape, got[name].dtype) == (value.shape, value.dtype)
        and np.allclose(got[name], value, case["rtol"], case["atol"], equal_nan=True)
        for name, value in expected.items()
    )


def test_the_node_tests_that_onnx_runtime_runs(device):
    root = Path(os.environ.get("KERNYM_TEST_NODES") or pytest.skip("scripts/test makes them"))
    cases = json.loads((root / "cases.json").read_text())["cases"]
    onnxruntime.set_default_logger_severity(4)
    operators, ran, compiled, wrong = set(), 0, 0, []
    for name, case in cases.items():
        if case["operator"] in operators and not IS_FULL or name.startswith(INEXACT):
            continue
        model = root / name / "model.onnx"
        inputs, expected = (
            dict(np.load(root / name / it)) for it in ("inputs.npz", "expected.npz")
        )
        try:
            theirs = results(reference(model), inputs)
        except Exception:
            continue
        operators.add(case["operator"])
        try:
            with kernym.trace(alone=True) as trace:
                ours = results(session(model, device), inputs)
        except Exception as error:
            wrong.append(f"{name}: {error}")
            continue
        ran, compiled = ran + 1, compiled + bool(trace.names)
        theirs = {output: theirs[output] for output in expected}
        if not (are_close(ours, expected, case) or are_close(ours, theirs, case)):
            wrong.append(name)
    onnxruntime.set_default_logger_severity(2)
    print(f"{ran} of {len(cases)} cases ran, {compiled} of them with kernels of ours")
    assert not wrong
    assert compiled > ran / 2
