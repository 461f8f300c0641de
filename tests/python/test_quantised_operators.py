"""The operators that ONNX Runtime's quantiser writes give what they give there."""

from functools import partial

import numpy as np
import pytest
from beside_runtime import MICROSOFT, TARGETS, levels, random

pytestmark = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture
def check(beside):
    # ONNX Runtime orders its float arithmetic otherwise, so a result at a tie may fall either way.
    return partial(beside.node, domain=MICROSOFT, steps=1)


def grid(name, scale, zero, dtype=np.uint8):
    return {f"{name}_scale": np.float32(scale), f"{name}_zero": dtype(zero)}


def tensor(name, shape, scale, zero, dtype=np.uint8):
    return {name: levels(*shape, dtype=dtype)} | grid(name, scale, zero, dtype)


def parameters(operands):
    return [name for name in operands if name.endswith(("_scale", "_zero"))]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
def test_arithmetic(check, operator, dtype):
    operands = tensor("a", (3, 7, 19), 0.0213, 100, dtype) | tensor("b", (7, 1), 0.0117, 9, dtype)
    operands |= grid("y", 0.0371, 60, dtype)
    check(operator, operands, ["y"], parameters(operands))


@pytest.mark.parametrize(
    ("operator", "scale", "attributes"),
    [
        ("QLinearSigmoid", 1 / 256, {}),
        ("QLinearLeakyRelu", 0.0213, {"alpha": 0.2}),
        ("QLinearSoftmax", 1 / 256, {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", 1 / 256, {"axis": 2, "opset": 11}),
        ("QLinearGlobalAveragePool", 0.0113, {}),
        ("QLinearGlobalAveragePool", 0.0113, {"channels_last": 1}),
        ("QLinearAveragePool", 0.0213, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearAveragePool", 0.0213, {"kernel_shape": [2, 2], "channels_last": 1}),
    ],
    ids=str,
)
def test_operators_of_one_tensor(check, operator, scale, attributes):
    zero = 0 if scale == 1 / 256 else 70
    operands = tensor("x", (2, 9, 7, 5), 0.0317, 120) | grid("y", scale, zero)
    check(operator, operands, ["y"], parameters(operands), **attributes)


def test_to_levels_and_back(check):
    check("QuantizeLinear", {"x": random(3, 19)} | grid("y", 0.0071, 120), ["y"])
    check("DequantizeLinear", tensor("x", (3, 19), 0.0071, -9, np.int8), ["y"])


def test_joins(check):
    a, b = tensor("a", (3, 19), 0.0213, 100), tensor("b", (1, 19), 0.0117, 9)
    operands = grid("y", 0.0171, 60) | a | b
    check("QLinearConcat", operands, ["y"], parameters(operands), axis=0)
    operands = {"which": random(3, 1) > 0} | a | b | grid("y", 0.0171, 60)
    check("QLinearWhere", operands, ["y"], parameters(operands))


@pytest.mark.parametrize("quantised", [False, True])
def test_gemm(check, quantised):
    operands = tensor("a", (5, 37), 0.0213, 100) | {
        "w": levels(19, 37),
        "w_scale": (random(19) + 2) / 300,
        "w_zero": levels(19),
        "b": levels(19).astype(np.int32) * 40,
    }
    operands |= grid("y", 0.371, 128) if quantised else {}
    check("QGemm", operands, ["y"], [*parameters(operands), "w", "b"], transB=1, alpha=0.75)


def test_products_that_give_floats(check):
    w, scale, zero, b = levels(37, 19), (random(19) + 2) / 300, levels(19), random(19)
    operands = {"a": random(2, 5, 37), "w": w, "w_scale": scale, "w_zero": zero, "b": b}
    check("DynamicQuantizeMatMul", operands, ["y"], ["w", "w_scale", "w_zero", "b"])
    operands = {"a": levels(2, 5, 37), "w": w, "a_scale": np.float32(0.02), "w_scale": scale}
    operands |= {"a_zero": np.uint8(100), "w_zero": zero, "b": b}
    check("MatMulIntegerToFloat", operands, ["y"], ["w", "w_scale", "w_zero", "b"])
