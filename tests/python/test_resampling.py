"""The CPU's templates for transposed convolutions and resizes agree with ONNX Runtime."""

import command
import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx_harness import Harness, assert_agree, random, run_onnxruntime

pytestmark = pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])


def check(folder, nodes, shape, constants, is_open, template):
    """Runs with the widest vectors and with AVX2, and an open last axis at a small size too."""
    path = Harness(folder, "cpu").save(nodes, {"x": random(*shape)}, ["y"], constants)
    options, widths = [], [shape[-1]]
    if is_open:
        model = onnx.load(path)
        model.graph.input[0].type.tensor_type.shape.dim[-1].dim_param = "n"
        onnx.save(model, path)
        options, widths = ["--dim", "n=3..200"], [shape[-1], 3]
    emit = ["compile", path, *options, "--isa", "avx2", "--emit", "schedule"]
    assert template in command.output_of(command.KERNYM, *emit)
    for width, isa in [(width, []) for width in widths] + [(shape[-1], ["--isa", "avx2"])]:
        inputs = {"x": random(*shape[:-1], width)}
        assert_agree(command.run(path, inputs, *options, *isa), run_onnxruntime(path, inputs))


@pytest.mark.parametrize(
    ("shape", "weights", "attributes", "template"),
    [
        ((1, 8, 34), (8, 70, 7), {"strides": [3], "pads": [1, 0]}, "product of 3 x"),
        ((2, 9, 19), (9, 19, 5), {"strides": [2], "dilations": [3]}, "product of 1 x"),
        ((1, 72, 16, 32), (72, 19, 3, 3), {"strides": [2, 2], "pads": [1] * 4}, "product of 4 x"),
        (
            (1, 16, 4, 19),
            (16, 9, 3, 2),
            {"strides": [2, 4], "dilations": [2, 2], "group": 2},
            "product of 2 x",
        ),
        ((1, 6, 50), (6, 4, 3), {"strides": [2], "group": 3}, "by phases, 4 filters"),
        ((2, 5, 3, 37), (5, 3, 5, 5), {"strides": [2, 2], "pads": [2] * 4}, "by phases, 3 filters"),
        (
            (1, 6, 35),
            (6, 1, 4),
            {"strides": [3], "dilations": [2], "group": 6},
            "by phases, 1 filters",
        ),
    ],
    ids=str,
)
def test_an_uneven_or_dilated_transposed_convolution(
    tmp_path, is_open, shape, weights, attributes, template
):
    nodes = [
        make_node("ConvTranspose", ["x", "w", "b"], ["t"], **attributes),
        make_node("Relu", ["t"], ["y"]),
    ]
    constants = {"w": random(*weights), "b": random(weights[1] * attributes.get("group", 1))}
    check(tmp_path, nodes, shape, constants, is_open, template)


def test_a_transposed_convolution_between_others(tmp_path, is_open):
    nodes = [
        make_node("Conv", ["x", "u"], ["a"]),
        make_node("ConvTranspose", ["a", "w"], ["b"], strides=[2, 3], pads=[1, 0, 1, 0]),
        make_node("Conv", ["b", "v"], ["y"], pads=[1] * 4),
    ]
    constants = {"u": random(9, 8, 1, 1), "w": random(9, 17, 3, 4), "v": random(70, 17, 3, 3)}
    check(tmp_path, nodes, (2, 8, 5, 18), constants, is_open, "product of 6 x")


@pytest.mark.parametrize(
    ("scales", "attributes"),
    [
        ([2, 2], {"mode": "nearest"}),
        ([1, 0.75], {"mode": "nearest", "nearest_mode": "ceil"}),
        ([1.5, 3], {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        ([0.5, 0.375], {"mode": "linear"}),
        ([2, 1.5], {"mode": "cubic"}),
    ],
    ids=str,
)
def test_a_resize_along_the_last_axis(tmp_path, is_open, scales, attributes):
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["r"], **attributes),
        make_node("Relu", ["r"], ["y"]),
    ]
    constants = {"scales": np.array([1, 1, *scales], np.float32)}
    check(tmp_path, nodes, (2, 3, 6, 88), constants, is_open, "resampling")
