"""Quantised weights stay quantised, and QDQ pairs fold into integer products."""

import json
import math
from pathlib import Path

import command
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_harness import (
    MICROSOFT,
    TARGETS,
    Harness,
    assert_agree,
    random,
    random_integers,
    run_onnxruntime,
)

ROWS = [1, 3, 5, 43]


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def cpu(tmp_path):
    return Harness(tmp_path, "cpu", opset=21)


def compiled(path, *options):
    """The schedule of each kernel by its symbol, and the bytes of all the weights."""
    artifact = path.with_name("artifact")
    command.output_of(command.KERNYM, "compile", path, "-o", artifact, *options)
    manifest = json.loads((artifact / "manifest.json").read_text())
    weights = sum(it["bytes"] for it in manifest["buffers"] if "weight_offset" in it)
    return {kernel["symbol"]: kernel["schedule"] for kernel in manifest["kernels"]}, weights


def n_bits(name, bits, block, depth, columns, zeros):
    blocks = -(-depth // block)
    stored = {
        f"{name}.levels": random_integers(columns, blocks, block * bits // 8),
        f"{name}.scales": random(columns, blocks),
    }
    if zeros:
        stored[f"{name}.zeros"] = random_integers(columns, -(-blocks * bits // 8))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    node = helper.make_node(
        "MatMulNBits", ["x", *stored], [name], f"/attn/{name}/MatMul", domain=MICROSOFT, **sizes
    )
    return node, stored


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    "bits, block, depth", [(4, 32, 2880), (4, 128, 200), (8, 16, 96), (8, 256, 512), (2, 32, 64)]
)
def test_matmul_n_bits(harness, bits, block, depth, zeros):
    node, stored = n_bits("y", bits, block, depth, 150, zeros)
    for rows in ROWS:
        harness.check_graph([node], {"x": random(rows, depth)}, ["y"], stored)
    for target in ("cpu", "cuda"):
        schedules, _ = compiled(harness.folder / "model.onnx", "--target", target)
        stays = target == "cpu" or depth % 16 == 0
        assert (f"weights of {bits} bits" in schedules["attn_y_compute_matmul"]) == stays


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_one_compile_takes_any_number_of_rows_with_no_more_bytes_than_the_file(isa, cpu):
    node, stored = n_bits("y", 4, 32, 256, 192, zeros=False)
    path = leave_rows_open(cpu.save([node], {"x": random(1, 256)}, ["y"], stored))
    _, weights = compiled(path, "--dim", "rows=0..100", "--isa", isa)
    assert weights < 1.01 * sum(array.nbytes for array in stored.values())
    for rows in [*range(1, 14), 100]:
        inputs = {"x": random(rows, 256)}
        assert_agree(command.run(path.with_name("artifact"), inputs), run_onnxruntime(path, inputs))


def test_siblings_are_merged_and_stay_quantised(harness):
    parts = [n_bits(name, 4, 32, 64, width, name == "k") for name, width in (("q", 72), ("k", 20))]
    nodes = [node for node, _ in parts] + [helper.make_node("Concat", ["k", "q"], ["y"], axis=1)]
    harness.check_graph(nodes, {"x": random(2, 64)}, ["y"], parts[0][1] | parts[1][1])
    schedules, _ = compiled(harness.folder / "model.onnx")
    assert "weights of 4 bits" in schedules["attn_compute_matmul"]


def test_a_level_at_its_zero_point_adds_exactly_nothing(cpu):
    node, stored = n_bits("y", 4, 32, 64, 16, zeros=True)
    stored["y.levels"][:], stored["y.zeros"][:] = 0x33, 0x33
    assert not cpu.run([node], {"x": random(1, 64) * 1e30}, stored).any()


def nibbles(name, kind, values):
    return helper.make_tensor(name, kind, values.shape, values.flatten().tolist())


@pytest.mark.parametrize("block", [0, 16])
@pytest.mark.parametrize("kind", ["INT2", "UINT2", "INT4", "UINT4", "INT8", "UINT8"])
def test_dequantize_linear_before_a_product(harness, kind, block):
    bits, code = int(kind[-1]), getattr(TensorProto, kind)
    lowest = 0 if kind.startswith("U") else -(1 << bits - 1)
    scales = random(4, 75) if block else random(75)
    levels, zeros = (
        random_integers(*it).astype(int) % (1 << bits) + lowest for it in ((64, 75), scales.shape)
    )
    spread = {"axis": 0, "block_size": block} if block else {"axis": 1}
    nodes = [
        helper.make_node("DequantizeLinear", ["levels", "scales", "zeros"], ["w"], **spread),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    stored = {"levels": nibbles("levels", code, levels), "zeros": nibbles("zeros", code, zeros)}
    repeated = [np.repeat(it, block, 0) if block else it for it in (zeros, scales)]
    harness.opset = 21
    for rows in (1, 20):
        x = random(rows, 64)
        expected = x @ ((levels - repeated[0]) * repeated[1]).astype(np.float32)
        found = harness.run(nodes, {"x": x}, stored | {"scales": scales})
        assert_agree({"y": found}, {"y": expected})
    (schedule,) = compiled(harness.folder / "model.onnx")[0].values()
    assert f"weights of {bits} bits" in schedule


def test_four_bits_are_not_taken_for_eight(cpu):
    zero = nibbles("zero", TensorProto.INT4, np.array(0))
    node = helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["y"])
    x = np.array([-1, -0.03, 0.06, 1], np.float32)
    levels = cpu.run([node], {"x": x}, {"scale": np.float32(0.01), "zero": zero})
    assert levels.tolist() == [-8, -3, 6, 7]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "operator, shape, weights, axis, attributes",
    [
        ("Conv", (2, 8, 9, 7), (20, 8, 3, 3), 0, {"pads": [1, 1, 1, 1]}),
        ("Conv", (1, 8, 9, 7), (8, 1, 3, 3), 0, {"group": 8, "strides": [2, 2]}),
        ("Conv", (1, 8, 9, 7), (8, 8, 1, 1), None, {}),
        ("MatMul", (2, 24, 24), (24, 24), 1, {}),
        ("Gemm", (24, 24), (24, 24), 0, {"transB": 1}),
        ("Gemm", (24, 5), (24, 24), 1, {"transA": 1, "alpha": 0.5}),
    ],
)
def test_qdq_pairs_fold(harness, operator, shape, weights, axis, attributes, dtype):
    channels = () if axis is None else (weights[axis],)
    stored = {
        "w": random_integers(*weights, dtype=np.int8),
        "w_scale": np.asarray(0.002 + abs(random(*channels)) / 100, np.float32),
        "w_zero": random_integers(*channels, dtype=np.int8) // 16,
        "scale": np.float32(0.02),
        "zero": dtype(7),
        "bias": random(weights[axis or 0]),
    }
    bias = ["bias"] * (operator != "MatMul")
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "scale", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "w_scale", "w_zero"], ["b"], axis=axis or 0),
        helper.make_node(operator, ["a", "b", *bias], ["y"], **attributes),
    ]
    harness.check_graph(nodes, {"x": random_integers(*shape, dtype=dtype)}, ["y"], stored)
    (symbol,) = compiled(harness.folder / "model.onnx")[0]
    assert "_integer_dequantize" in symbol


@pytest.mark.parametrize("dtype, zero", [(np.uint8, 0), (np.uint8, 131), (np.int8, -9)])
@pytest.mark.parametrize(
    "weights, attributes",
    [
        ((70, 32, 3, 3), {"pads": [1, 2, 1, 0], "strides": [1, 2]}),
        ((20, 16, 2, 2), {"group": 2, "dilations": [2, 1], "pads": [1, 1, 1, 1]}),
        ((32, 1, 3, 3), {"group": 32, "pads": [1, 1, 1, 1]}),
    ],
)
def test_symmetric_weights_between_two_quantised_layers(harness, weights, attributes, dtype, zero):
    """The first layer puts the channels last, so that the second can read its bytes in place."""
    stored, nodes, x = {"scale": np.float32(0.013), "zero": dtype(zero)}, [], "x"
    for y, shape, own in [("h", (32, 12, 1, 1), {}), ("y", weights, attributes)]:
        stored[f"{y}.w"] = random_integers(*shape, dtype=np.int8) // 2
        stored[f"{y}.scale"] = (1 + abs(random(shape[0]))) / np.float32(90 * shape[1] ** 0.5)
        stored[f"{y}.zero"] = np.zeros(shape[0], np.int8)
        levels = [f"{y}.w", f"{y}.scale", f"{y}.zero"]
        nodes += [
            helper.make_node("DequantizeLinear", [x, "scale", "zero"], [f"{y}.a"]),
            helper.make_node("DequantizeLinear", levels, [f"{y}.b"], axis=0),
            helper.make_node("Conv", [f"{y}.a", f"{y}.b"], [f"{y}.c"], **own),
            helper.make_node("QuantizeLinear", [f"{y}.c", "scale", "zero"], [x := y]),
        ]
    inputs = {"x": random_integers(2, 12, 9, 11, dtype=dtype)}
    harness.check_graph(nodes, inputs, ["y"], stored, integer_atol=1)


def test_a_scale_along_the_depth_does_not_fold(harness):
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "scale"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "scales"], ["b"], axis=0),
        helper.make_node("MatMul", ["a", "b"], ["y"]),
    ]
    x, w, scales = random_integers(8, 8), random_integers(8, 8, dtype=np.int8), random(8)
    found = harness.run(nodes, {"x": x}, {"w": w, "scale": np.float32(0.5), "scales": scales})
    assert_agree({"y": found}, {"y": (x * np.float32(0.5)) @ (w * scales[:, None])})


def activations(rows, depth, group):
    """Floats that are near no tie, and the same as a kernel rounds them to 8 bits."""
    shape = rows, depth // group, group
    levels, noise = np.rint(random(*shape) * 126), random(rows, depth).reshape(shape) * 0.45
    levels[:, :, 3], noise[:, :, 3] = -127, 0
    # The extreme, at which a sum in 16 bits would overflow.
    levels[0], noise[0] = 127, 0
    scales = 2 ** (3 * random(*shape[:2], 1))
    return [
        (it * scales).astype(np.float32).reshape(rows, depth) for it in (levels + noise, levels)
    ]


def with_int8_activations(*arguments):
    """The node without and with the `accuracy_level` that allows them, and its weights."""
    exact, stored = n_bits(*arguments)
    node = onnx.NodeProto.FromString(exact.SerializeToString())
    node.attribute.append(helper.make_attribute("accuracy_level", 4))
    return exact, node, stored


def leave_rows_open(path):
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512", "avx512vnni"])
@pytest.mark.parametrize(
    "bits, block, depth, zeros",
    [
        (4, 32, 1472, False),
        (4, 128, 208, True),
        (8, 32, 96, True),
        (8, 256, 512, False),
        (2, 16, 64, True),
    ],
)
def test_int8_activations_are_exact_once_they_are_rounded(cpu, isa, bits, block, depth, zeros):
    if isa.replace("512vnni", "512_vnni") not in "portable " + Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this processor lacks {isa}")
    exact, node, stored = with_int8_activations("y", bits, block, depth, 75, zeros)
    stored["y.levels"][0], group = 255, math.gcd(block, depth, 32)
    x, rounded = activations(107, depth, group)
    expected = cpu.save([exact], {"x": x}, ["y"], stored)
    expected = run_onnxruntime(expected, {"x": rounded})["y"]
    path = leave_rows_open(cpu.save([node], {"x": x}, ["y"], stored))
    for sizes, counts in [("0..107", [1, 2, 3, 5, 8, 9, 107]), ("11", [11])]:
        (schedule,) = compiled(path, "--dim", f"rows={sizes}", "--isa", isa)[0].values()
        assert f"activations of 8 bits in groups of {group}" in schedule
        for rows in counts:
            found = command.run(path.with_name("artifact"), {"x": x[:rows]})
            assert_agree(found, {"y": expected[:rows]})


def test_int8_activations_keep_zeros_and_nans_in_their_own_rows(cpu):
    _, node, stored = with_int8_activations("y", 4, 32, 64, 40, True)
    x = random(5, 64)
    x[0], x[1, 7], x[2, 40], x[3] = 0, np.nan, np.inf, 1e-40
    y = cpu.run([node], {"x": x}, stored)
    assert not y[0].any() and np.isnan(y[1]).all() and not np.isfinite(y[2]).any()
    assert abs(y[3]).max() < 1e-35 and np.isfinite(y[4]).all()


def test_verify_does_not_blame_a_kernel_for_an_outlier(cpu):
    _, node, stored = with_int8_activations("y", 4, 32, 64, 40, False)
    x = random(3, 64)
    # The outlier meets weights of zero, and its neighbours lose most of their digits.
    x[:, 0], stored["y.levels"][:, 0, 0] = 200, 0x88
    found, expected = cpu.run_both([node], {"x": x}, stored)
    exact = cpu.run([node], {"x": x}, stored, "--precision", "f32")
    assert abs(found - exact).max() > abs(exact).max() / 32
    assert abs(found - exact).max() < 1.5 * abs(expected - exact).max()
    np.savez(inputs := cpu.folder / "inputs.npz", x=x)
    verified = command.kernym_json("verify", cpu.folder / "model.onnx", "--inputs", inputs)
    assert verified["comparisons"][0]["error"] < 1e-4


def test_int8_activations_need_every_sibling_to_allow_them_and_can_be_turned_off(cpu):
    (_, q, stored), (exact, k, more) = (
        with_int8_activations(name, 4, 32, 64, 32, False) for name in "qk"
    )
    joined = helper.make_node("Concat", ["k", "q"], ["y"], axis=1)
    for sibling, options, is_rounded in [
        (exact, [], False),
        (k, ["--precision", "f32"], False),
        (k, [], True),
    ]:
        path = cpu.save([q, sibling, joined], {"x": random(2, 64)}, ["y"], stored | more)
        assert ("activations" in compiled(path, *options)[0]["attn_compute_matmul"]) == is_rounded
        assert command.kernym_json("verify", path, *options)["first_departure"] is None


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("bits, most", [(4, 0.11), (8, 0.01)])
def test_float_weights_are_quantised_on_request(harness, bits, most, dtype):
    dice = np.random.default_rng(0)
    shapes = {"x": (9, 256), "up": (200, 256), "down": (200, 48)}
    x, up, down = (dice.standard_normal(it).astype(dtype) / 8 for it in shapes.values())
    up[5] = 0
    nodes = [
        helper.make_node("Gemm", ["x", "up"], ["h"], "/up/Gemm", transB=1),
        helper.make_node("MatMul", ["h", "down"], ["y"], "/down/MatMul"),
    ]
    path = harness.save(nodes, {"x": x}, ["h", "y"], {"up": up, "down": down})
    options = ["--quantize", f"int{bits}"]
    (plain, _), (schedules, size) = compiled(path), compiled(path, *options)
    assert list(schedules) == list(plain)
    assert [f"weights of {bits} bits" in it for it in schedules.values()] == [True, False]
    assert size < 1.2 * (up.size * (bits + 0.5) / 8 + down.size * 4)

    np.savez(inputs := path.with_name("inputs.npz"), x=x)
    options += ["--inputs", inputs, "--target", harness.target]
    verified = command.kernym_json("verify", path, *options)
    command.output_of(command.KERNYM, "run", path, *options, "--outputs", path.with_name("o.npz"))
    found, expected = np.load(path.with_name("o.npz"))["h"], x.astype(float) @ up.T.astype(float)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert 0 < error < most and not found[:, 5].any()
    assert verified["quantization"][0] == {"output": "h", "error": pytest.approx(error, rel=0.02)}
