"""Speech models, detectors and a merged decoder agree with ONNX Runtime, from one compile."""

import os
from pathlib import Path

import control_models
import kernym
import numpy as np
import onnx
import pytest
import sessions

NAMES = [
    "piper",
    "ssdlite",
    "faster-rcnn-short",
    "mask-rcnn-short",
    "detr-short",
    "whisper-merged-short",
]
IS_FULL = bool(os.environ.get("KERNYM_TEST_FULL"))
# Kokoro's source of harmonics takes the sine of a phase of thousands, and then the angle of each
# bin of its spectrum. The last bit of the pitch decides those, so ONNX Runtime's own levels of
# optimisation disagree on them.
KOKORO_SPECTRUM = "/decoder/decoder/generator/Concat_3_output_0"


def path_of(name):
    return control_models.provide(name, Path(os.environ.get("KERNYM_TEST_MODELS", "models")))


def assert_agree(ours, inputs, expected):
    got = ours(inputs)
    for name, value in zip(ours.outputs, got if isinstance(got, tuple) else [got], strict=True):
        largest = np.abs(expected[name]).max(initial=0)
        np.testing.assert_allclose(
            value, expected[name], 0, 1e-4 * largest, err_msg=name, strict=True
        )


@pytest.mark.parametrize("name", NAMES)
def test_results_at_three_sizes(name, device):
    path = path_of(name)
    ours, theirs = kernym.compile(path, target=device), sessions.reference(path)
    for size in range(3):
        inputs = control_models.inputs(name, size)
        expected = sessions.results(theirs, inputs)
        assert all(value.size for value in expected.values())
        assert_agree(ours, inputs, expected)
    assert len(ours._variants.loaded) == 1


@pytest.mark.parametrize("name", [*NAMES, *["kokoro"] * IS_FULL])
def test_symbols(name, kernym_snapshot):
    kernym_snapshot(kernym.compile(path_of(name)).names)


@pytest.mark.skipif(not IS_FULL, reason="scripts/test --full runs it")
def test_kokoro_agrees_but_for_the_phases_of_its_harmonics(device):
    path = path_of("kokoro")
    whole, cut = kernym.compile(path, target=device), onnx.load(path)
    declared = onnx.helper.make_tensor_value_info(
        KOKORO_SPECTRUM, onnx.TensorProto.FLOAT, ["a", 22, "c"]
    )
    cut.graph.output.append(declared)
    theirs = sessions.reference(cut.SerializeToString())
    cut.graph.output.pop()
    cut.graph.input.append(declared)
    next(it for it in cut.graph.node if KOKORO_SPECTRUM in it.output).output[0] = "unused"
    ours = kernym.compile(cut, target=device)
    for size in range(3):
        inputs = control_models.inputs("kokoro", size)
        expected = sessions.results(theirs, inputs)
        assert_agree(ours, inputs | {KOKORO_SPECTRUM: expected[KOKORO_SPECTRUM]}, expected)
        assert whole(inputs).shape == expected[whole.outputs[0]].shape
    assert len(whole._variants.loaded) == 1
