"""The narrow types, bit for bit against ONNX's reference and ml_dtypes."""

from pathlib import Path
from typing import Any

import command
import kernym
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

Arrays = dict[str, np.ndarray]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EIGHT_BITS = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
FEWER_BITS = {"FLOAT4E2M1": 4, "INT4": 4, "UINT4": 4, "INT2": 2, "UINT2": 2}
NARROW = [*EIGHT_BITS, "FLOAT8E8M0", *FEWER_BITS]
EVERY_HALF = np.arange(1 << 16).astype(np.uint16).view(np.float16)


def numpy_type(name: str) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))


def every_code(name: str) -> np.ndarray:
    return np.arange(1 << FEWER_BITS.get(name, 8)).astype(np.uint8).view(numpy_type(name))


def with_neighbours(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


def model(nodes: list[onnx.NodeProto], inputs: Arrays, stored: Arrays) -> onnx.ModelProto:
    """Its outputs are the results that no node reads."""
    read = {name for node in nodes for name in node.input}
    kind = helper.np_dtype_to_tensor_dtype
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, kind(x.dtype), x.shape) for name, x in inputs.items()],
        [
            helper.make_empty_tensor_value_info(n.output[0])
            for n in nodes
            if n.output[0] not in read
        ],
        [numpy_helper.from_array(x, name) for name, x in stored.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 26)])


def check(nodes: list[onnx.NodeProto], inputs: Arrays, stored: Arrays | None = None) -> None:
    proto = model(nodes, inputs, stored or {})
    compiled = kernym.compile(proto)
    expected: Any = ReferenceEvaluator(proto).run(None, inputs)
    results = compiled(inputs) if len(expected) > 1 else [compiled(inputs)]
    for name, got, wanted in zip(compiled.outputs, results, expected, strict=True):
        assert got.dtype == wanted.dtype, name
        bits = f"u{got.itemsize}"
        assert_array_equal(got.view(bits), wanted.view(bits), name, strict=True)


def cast(x: str, to: str, **attributes: Any) -> onnx.NodeProto:
    name = "_".join([x, to, *map(str, attributes.values())])
    return helper.make_node("Cast", [x], [name], to=getattr(TensorProto, to), **attributes)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_cast_to_a_narrow_type(dtype: str, is_constant: bool) -> None:
    x = EVERY_HALF
    if dtype != "float16":
        # These hold every value and every tie of every narrow type.
        ties = (np.arange(1 << 13, dtype=np.uint32) << 19).view(np.float32).astype(dtype)
        x = with_neighbours(np.concatenate([ties, np.array([2.0**128, 1e300, 1e-300], dtype)]))
    nodes = [cast("x", to) for to in NARROW] + [cast("x", to, saturate=0) for to in EIGHT_BITS]
    for mode in ["up", "down", "nearest"]:
        nodes += [cast("x", "FLOAT8E8M0", saturate=on, round_mode=mode) for on in (0, 1)]
    if is_constant:
        check([*nodes, cast("other", "INT4")], {"other": np.arange(-20, 20)}, {"x": x})
    else:
        check(nodes, {"x": x})


def test_a_cast_from_every_code() -> None:
    targets = ["FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE"]
    inputs = {name: every_code(name) for name in NARROW}
    check([cast(name, to) for name in NARROW for to in targets], inputs)


@pytest.mark.parametrize("name", [*EIGHT_BITS, *FEWER_BITS])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_quantising_and_dequantising(name: str, dtype: str) -> None:
    x = EVERY_HALF[np.abs(EVERY_HALF) < 9000].astype(dtype).reshape(-1, 2)
    zero = np.array([0, 0 if "FLOAT" in name else 1]).astype(numpy_type(name))
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["levels"]),
        helper.make_node("Transpose", ["levels"], ["moved"]),
        helper.make_node("DequantizeLinear", ["levels", "scale", "zero"], ["y"]),
    ]
    # An integer's quotient is exact, since kernym does not round it to a half first.
    scale = np.array([0.25, 3 if "FLOAT" in name else 2], dtype)
    check(nodes, {"x": x}, {"scale": scale, "zero": zero})


@pytest.mark.parametrize("name", NARROW)
def test_moves_keep_every_code(name: str) -> None:
    codes = every_code(name)
    nodes = [
        helper.make_node("Concat", ["x", "odd"], ["joined"], axis=0),
        helper.make_node("Pad", ["joined", "pads", "fill"], ["padded"]),
        helper.make_node("Gather", ["odd", "picks"], ["picked"]),
    ]
    stored = {"odd": codes[1:], "pads": np.array([2, 1]), "fill": codes[-1:].reshape(())}
    check(nodes, {"x": codes, "picks": np.array([2, 0, -1])}, stored)


def test_weights_of_four_bits_with_scales_of_eight() -> None:
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (3, 64)).astype(np.float32)
    scale = (2.0 ** rng.integers(-2, 2, (2, 24))).astype(ml_dtypes.float8_e8m0fnu)
    for name in ["FLOAT4E2M1", "INT4", "UINT2"]:
        nodes = [
            helper.make_node(
                "DequantizeLinear", ["w", "scale"], ["wide"], axis=0, block_size=32, output_dtype=1
            ),
            helper.make_node("MatMul", ["x", "wide"], ["y"]),
        ]
        check(nodes, {"x": x}, {"w": rng.choice(every_code(name), (64, 24)), "scale": scale})


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_pytorch_tensors_of_eight_bits(name: str, device: str) -> None:
    ours, dtype = "f8" + name.replace("m0fnu", "m0"), getattr(torch, f"float8_{name}")
    flip = kernym.compile(
        f"task t(x: {ours}[n]) -> flipped, wide {{\n"
        "flipped[i < n] = x[n - 1 - i]\n wide[i] = f32(x[i]) }"
    )
    codes = torch.arange(256).to(torch.uint8)
    flipped, wide = flip(codes.to(device).view(dtype))
    assert flipped.dtype == dtype and torch.equal(flipped.view(torch.uint8).cpu(), codes.flip(0))
    assert_array_equal(wide.cpu().numpy(), codes.view(dtype).float().numpy())


def test_what_cannot_be_passed_or_computed_is_named() -> None:
    negate = kernym.compile("task t(x: i4[n]) -> y { y[i] = i4(-i8(x[i])) }")
    assert negate([7, -3]).tolist() == [-7, 3]
    with pytest.raises(kernym.Error, match="has type i64, but the model takes i4"):
        negate([8, 0])
    with pytest.raises(kernym.Error, match="an output is i4, which PyTorch lacks"):
        kernym.compile("task t(x: f32[n]) -> y { y[i] = i4(x[i]) }")(torch.ones(2))
    mean = model([helper.make_node("ReduceMean", ["x"], ["y"])], {"x": every_code("INT4")}, {})
    with pytest.raises(kernym.Error, match="it does not take i4; cast or dequantise"):
        kernym.compile(mean)


def test_the_command_keeps_narrow_numbers_in_wider_arrays(tmp_path: Path) -> None:
    inputs = {"x": every_code("FLOAT8E5M2"), "w": every_code("INT2")}
    nodes = [helper.make_node("Concat", [x, x], [f"{x}{x}"], axis=0) for x in inputs]
    onnx.save(model(nodes, inputs, {}), path := tmp_path / "model.onnx")
    wide = {"x": inputs["x"].astype(np.float32), "w": inputs["w"].astype(np.int8)}
    outputs = command.run(path, wide)
    for name, x in wide.items():
        assert_array_equal(outputs[name * 2], np.tile(x, 2), strict=True)
    for name, x in inputs.items():
        with pytest.raises(RuntimeError, match="save it as float32, int8 or uint8"):
            command.run(path, wide | {name: x})


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E5M2FNUZ"])
@pytest.mark.parametrize(
    ("operator", "shapes", "attributes", "axis"),
    [
        ("MatMul", [(2, 35, 160), (160, 24)], {}, 1),
        ("Gemm", [(35, 160), (24, 160)], {"transB": 1}, 0),
        ("Conv", [(2, 16, 7, 6), (24, 16, 3, 3)], {"pads": [1] * 4}, 0),
    ],
)
def test_a_product_takes_the_levels(name, operator, shapes, attributes, axis, device):
    random = np.random.default_rng(0)
    x, w = (random.normal(0, 40, shape).astype(numpy_type(name)) for shape in shapes)
    stored = {"w": w, "zero": np.zeros((), x.dtype), "one": np.array(0.03, np.float32)}
    stored["each"] = random.random(24, np.float32)
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "one", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "each"], ["b"], axis=axis),
        helper.make_node(operator, ["a", "b"], ["y"], **attributes),
    ]
    proto = model(nodes, {"x": x}, stored)
    compiled = kernym.compile(proto, target=device)
    assert len(compiled.names) == 1
    expected: Any = ReferenceEvaluator(proto).run(None, {"x": x})
    # Hopper's tensor cores keep about 14 bits of each partial sum.
    tolerance = 2**-11 if device == "cuda" else 1e-4
    np.testing.assert_allclose(compiled(x), expected[0], 0, tolerance * abs(expected[0]).max())
