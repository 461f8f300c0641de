"""Rewrites that change which kernels a model has leave its results as they were."""

import command
import numpy as np
import pytest
from onnx.helper import make_node as node
from onnx_harness import TARGETS, random

pytestmark = pytest.mark.parametrize("target", TARGETS)


def integers(**values):
    return {name: np.array(value, np.int64) for name, value in values.items()}


def check_both_precisions(harness, nodes, inputs, constants):
    """Gives the kernels' symbols."""
    harness.check_graph(nodes, inputs, ["y"], constants)
    got, expected = harness.run_both(nodes, inputs, constants, "--precision", "f16")
    assert np.linalg.norm(got - expected) <= 3e-3 * np.linalg.norm(expected)
    return command.symbols(harness.folder / "model.onnx")


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(("gate", "values"), [("low", "high"), ("high", "low")])
def test_a_gated_mlp_whose_halves_come_from_one_product(harness, rows, gate, values):
    nodes = [
        node("MatMul", ["x", "weights"], ["product"]),
        node("Add", ["product", "bias"], ["both"]),
        node("Slice", ["both", "start", "middle", "axis"], ["low"]),
        node("Slice", ["both", "middle", "end", "axis"], ["high"]),
        node("Sigmoid", [gate], ["logistic"]),
        node("Mul", [gate, "logistic"], ["silu"]),
        node("Mul", ["silu", values], ["y"]),
    ]
    constants = {"weights": random(96, 400) / 8, "bias": random(400)}
    constants |= integers(start=[0], middle=[200], end=[400], axis=[1])
    symbols = check_both_precisions(harness, nodes, {"x": random(rows, 96)}, constants)
    assert len(symbols) == 2
    assert all("matmul" in symbol for symbol in symbols)


def test_attention_in_shifted_windows(harness):
    images, windows, heads, tokens, width = 2, 4, 3, 49, 32
    nodes = [
        node("Transpose", ["k"], ["keys"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "keys"], ["product"]),
        node("Add", ["product", "bias"], ["biased"]),
        node("Reshape", ["biased", "by_window"], ["grouped"]),
        node("Add", ["grouped", "mask"], ["masked"]),
        node("Reshape", ["masked", "together"], ["scores"]),
        node("Softmax", ["scores"], ["weights"], axis=-1),
        node("MatMul", ["weights", "v"], ["y"]),
    ]
    q, k, v = random(3, images * windows, heads, tokens, width) / 2
    regions = np.arange(tokens) % np.arange(1, windows + 1)[:, None]
    is_apart = regions[:, None, :, None] != regions[:, None, None, :]
    constants = {"bias": random(heads, tokens, tokens), "mask": is_apart * np.float32(-100)}
    constants |= integers(
        by_window=[images, windows, heads, tokens, tokens], together=[-1, heads, tokens, tokens]
    )
    (symbol,) = check_both_precisions(harness, nodes, {"q": q, "k": k, "v": v}, constants)
    assert "attention" in symbol
