"""Operators agree with ONNX Runtime on attributes and sizes that the node tests leave out."""

import command
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

STEPS, BATCH, DEPTH = 7, 3, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

pytestmark = pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def check(tmp_path, target):
    def check(operator, operands, outputs, constants=(), **attributes):
        inputs = {name: value for name, value in operands.items() if name not in constants}
        graph = helper.make_graph(
            [helper.make_node(operator, list(operands), outputs, **attributes)],
            operator,
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(operands[name], name) for name in constants],
        )
        path = tmp_path / "model.onnx"
        opsets = [helper.make_opsetid("", 19)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
        got = command.run(path, inputs, "--target", target)
        expected = onnxruntime.InferenceSession(path).run(outputs, inputs)
        for name, value in zip(outputs, expected, strict=True):
            tolerance = 1e-4 * np.abs(value).max() if value.dtype.kind == "f" else 0
            np.testing.assert_allclose(got[name], value, 0, tolerance, err_msg=name, strict=True)

    return check


def random(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("operator", "width", "attributes"),
    [
        ("RNN", 19, {"direction": "reverse"}),
        ("RNN", 3, {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "clip": 0.7}),
        ("GRU", 37, {"direction": "bidirectional"}),
        ("GRU", 70, {"linear_before_reset": 1, "clip": 0.9}),
        ("LSTM", 37, {"direction": "bidirectional", "clip": 0.8}),
        ("LSTM", 64, {"input_forget": 1}),
        (
            "LSTM",
            5,
            {
                "activations": ["HardSigmoid", "ScaledTanh", "Softsign"],
                "activation_alpha": [0.3, 1.5],
                "activation_beta": [0.4, 0.5],
            },
        ),
    ],
    ids=str,
)
def test_recurrent_layers(check, operator, width, attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    units = GATES[operator] * width
    operands = {
        "x": random(STEPS, BATCH, DEPTH),
        "w": random(directions, units, DEPTH),
        "r": random(directions, units, width) / np.float32(width**0.5),
        "b": random(directions, 2 * units),
        "lengths": np.array([STEPS, 1, 4], np.int32),
        "h": random(directions, BATCH, width),
    }
    outputs = ["y", "last_h"]
    if operator == "LSTM":
        operands |= {"c": -operands["h"], "p": random(directions, 3 * width)}
        outputs += ["last_c"]
    check(operator, operands, outputs, ["w", "r", "b"], hidden_size=width, **attributes)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties(check, largest):
    operands = {"x": np.round(random(3, 1001, 2) * 50), "k": np.array([17])}
    check("TopK", operands, ["values", "indices"], ["k"], axis=1, largest=largest)


@pytest.mark.parametrize("constants", [[], ["at"]], ids=str)
def test_scatters(check, constants):
    at = np.array([[[0, -1], [2, 3]], [[1, 0], [-1, 1]]])
    operands = {"x": random(3, 5, 19), "at": at, "updates": random(2, 2, 19)}
    check("ScatterND", operands, ["y"], constants)
    at = np.argsort(random(2, 5, 7), axis=1)[:, :3] - 5
    operands = {"x": random(3, 5, 19), "at": at, "updates": random(2, 3, 7)}
    check("ScatterElements", operands, ["y"], constants, axis=1)


def test_an_exclusive_running_sum_from_the_end(check):
    operands = {"x": random(3, 1001), "axis": np.array(-1)}
    check("CumSum", operands, ["y"], ["axis"], exclusive=1, reverse=1)


def test_what_ceil_mode_adds_is_not_counted_as_padding(check):
    window = {"kernel_shape": [5, 5, 5], "strides": [3, 3, 3], "dilations": [2, 2, 2]}
    operands = {"x": random(1, 1, 14, 14, 14)}
    check("AveragePool", operands, ["y"], count_include_pad=1, ceil_mode=1, **window)
