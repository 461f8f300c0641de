"""Pack, Unpack and DequantizePacked, against ONNX's reference. ONNX Runtime lacks them."""

from typing import Any

import command
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_harness import MICROSOFT, TARGETS, Harness, random, random_integers

pytestmark = [
    pytest.mark.parametrize("target", TARGETS),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

# The elements and the bytes of a block.
FORMATS = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}


def check(
    harness: Harness, nodes: list[onnx.NodeProto], inputs: dict[str, Any], stored: dict[str, Any]
) -> None:
    harness.opset = onnx.defs.onnx_opset_version()
    names = [node.output[0] for node in nodes]
    path = harness.save(nodes, inputs, names, stored)
    got = command.run(path, inputs, "--target", harness.target)
    expected: Any = ReferenceEvaluator(str(path)).run(None, inputs)
    for name, wanted in zip(names, expected, strict=True):
        assert_array_equal(got[name], wanted, name, strict=True)


def dequantize(x: str, name: str, shape: list[int]) -> onnx.NodeProto:
    return helper.make_node(
        "DequantizePacked", [x], [f"of_{x}"], format=f"gguf:{name}", shape=shape, output_dtype=1
    )


def test_each_format_decodes_any_bytes(harness: Harness) -> None:
    inputs = {name: random_integers(600 * size) for name, (_, size) in FORMATS.items()}
    nodes = [dequantize(name, name, [300, 2 * length]) for name, (length, _) in FORMATS.items()]
    check(harness, nodes, inputs, {})


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        ("iq2_xs", [256], "the format `gguf:iq2_xs` is not supported"),
        ("q4_0", [2, 16], "are not whole blocks of 32"),
        ("q4_0", [64], "takes a list of 36 bytes"),
    ],
)
def test_bad_blocks_are_refused(
    harness: Harness, name: str, shape: list[int], problem: str
) -> None:
    with pytest.raises(RuntimeError, match=problem):
        check(harness, [dequantize("x", name, shape)], {"x": random_integers(18)}, {})


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
def test_codes_are_packed_and_unpacked(harness: Harness, word: int) -> None:
    nodes, inputs = [], {}
    for radix, group in [(2, 1), (8, 1), (128, 1), (256, 1), (3, 5), (5, 13), (3, 39), (256, 4)]:
        x, form = f"x_{radix}_{group}", {"radix": radix, "group_size": group, "axis": 1}
        inputs[x] = (random_integers(2, 83, 3, dtype=np.uint16) % radix).astype(np.uint8)
        nodes += [
            helper.make_node("Pack", [x], [f"{x}_packed"], output_type=word, **form),
            helper.make_node("Unpack", [f"{x}_packed", "count"], [f"{x}_again"], **form),
        ]
    check(harness, nodes, inputs, {"count": np.array(83)})


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_rows_of_a_table_of_four_bits(harness: Harness, kind: int, has_zeros: bool) -> None:
    def levels(*shape: int) -> np.ndarray:
        return (random_integers(*shape) % 16).view(helper.tensor_dtype_to_np_dtype(kind))

    stored = {"table": levels(50, 64), "scales": random(50, 4)}
    stored |= {"zeros": levels(50, 4)} if has_zeros else {}
    reads = ["table", "ids", *list(stored)[1:]]
    node = helper.make_node("GatherBlockQuantized", reads, ["y"], domain=MICROSOFT, block_size=16)
    harness.check_graph([node], {"ids": np.array([[3, 49], [0, 7]])}, ["y"], stored)
