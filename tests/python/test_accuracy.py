"""Each element is accurate relative to its own value, and not only to the largest output."""

import math

import command
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node as node
from onnx_harness import MICROSOFT, TARGETS, random

pytestmark = pytest.mark.parametrize("target", TARGETS)


def test_a_convolutions_rounding_error_stays_within_its_window(harness):
    x = np.abs(random(1, 32, 24, 24))
    x[..., 3:10, 5:11], x[..., 17, 17] = 0, 1e6
    conv = node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    got, expected = harness.run_both([conv], {"x": x}, {"w": np.abs(random(32, 32, 3, 3))})
    assert (expected == 0).any()
    assert_allclose(got, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("mapping", ["asymmetric", "half_pixel", "half_pixel_symmetric"])
def test_nearest_resize_by_scales_that_f32_rounds(harness, mapping, rounding):
    scales = [1 / 3, 0.8, 1.2, 0.6, 0.7, 1.1, 2 / 3, 0.1, 2.4, 1 / 7]
    how = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
    nodes = [node("Resize", ["x", "", f"s{n}"], [f"r{n}"], **how) for n in range(len(scales))]
    nodes += [node("Concat", [resize.output[0] for resize in nodes], ["y"], axis=0)]
    constants = {f"s{n}": np.float32([scale]) for n, scale in enumerate(scales)}
    for length in (15, 211):
        assert_array_equal(*harness.run_both(nodes, {"x": np.float32(range(length))}, constants))


def test_nearest_resize_of_a_crop(harness):
    how = {"coordinate_transformation_mode": "tf_crop_and_resize", "nearest_mode": "floor"}
    resize = node("Resize", ["x", "region", "", "sizes"], ["y"], **how)
    constants = {"region": np.float32([0.1, 0.3, 0.7, 1]), "sizes": [7, 15]}
    assert_array_equal(*harness.run_both([resize], {"x": random(11, 21)}, constants))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_an_integer_mean_fits_where_its_sum_does_not(harness, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (40, 301), dtype, True)
    x[0], x[1], x[2], x[2, 0] = limits.max, limits.min, 0, limits.min + 1
    got = harness.run(
        [node("ReduceMean", ["x", "axes"], ["y"], keepdims=0)], {"x": x}, {"axes": [1]}
    )
    sums = [sum(row) for row in x.tolist()]
    assert got.tolist() == [abs(total) // 301 * (-1 if total < 0 else 1) for total in sums]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_norms_and_logarithms_fit_where_their_sums_do_not(harness, dtype):
    unit = int(np.iinfo(dtype).max ** 0.5)
    assert harness.run([node("ReduceL2", ["x"], ["y"])], {"x": dtype([3, -4]) * unit}) == 5 * unit
    x = np.full(100, np.iinfo(dtype).max, dtype)
    got = harness.run([node("ReduceLogSum", ["x"], ["y"])], {"x": x})
    assert got == int(math.log(100 * int(x[0])))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-5), (np.float64, 1e-11)])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_in_its_negative_tail(harness, approximate, dtype, tolerance):
    harness.opset = 20
    x = np.linspace(-9, 9, 1801).astype(dtype)
    wide = np.float64(x)
    gates = {
        "none": np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2,
        "tanh": 1 / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))),
    }
    gelu = [node("Gelu", ["x"], ["y"], approximate=approximate)]
    assert_allclose(harness.run(gelu, {"x": x}), wide * gates[approximate], tolerance)
    ends = dtype([-1e30, 1e30, np.inf, np.nan])
    assert_array_equal(harness.run(gelu, {"x": ends}), [0, *ends[1:]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("largest", "order"), [(1, [1, 4, 2, 0, 5]), (0, [3, 5, 0, 2, 1])])
def test_top_k_treats_nan_as_the_largest(harness, largest, order, dtype):
    x = dtype([1, np.nan, np.inf, -np.inf, -np.nan, 0])
    top = node("TopK", ["x", "k"], ["values", "y"], largest=largest)
    assert harness.run([top], {"x": x}, {"k": [5]}).tolist() == order


@pytest.mark.parametrize("causal", [0, 1])
def test_grouped_query_attention_ignores_padding_on_the_right(harness, causal):
    lengths = np.int32([7, 3, 1])
    inputs = {"q": random(3, 7, 32), "k": random(3, 7, 16), "v": -random(3, 7, 16)[::-1].copy()}
    attend = node(
        "GroupQueryAttention",
        [*inputs, "", "", "last", "total"],
        ["y", "keys", "values"],
        domain=MICROSOFT,
        num_heads=4,
        kv_num_heads=2,
        causal=causal,
    )
    got, expected = harness.run_both(
        [attend], {**inputs, "last": lengths - 1}, {"total": np.int32(7)}
    )
    assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("head", [16, 160])
def test_attention_zeroes_masked_rows_and_propagates_nan(harness, head):
    harness.opset = 23
    q, k, seen = random(1, 1, 5, head), random(1, 1, 6, head), np.ones((5, 6), bool)
    q[0, 0, 1, 0], seen[3] = np.nan, False
    inputs = {"q": q, "k": k, "v": k, "seen": seen}
    [[y]] = harness.run([node("Attention", [*inputs], ["y"], is_causal=1)], inputs)
    assert np.isnan(y).all(1).tolist() == [False, True, False, False, False]
    assert (y == 0).all(1).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("nodes", "index"),
    [
        ([node("Gather", ["one", "i"], ["y"])], 1),
        ([node("Expand", ["x", "shape"], ["same"]), node("Gather", ["same", "i"], ["y"])], 4),
        ([node("NegativeLogLikelihoodLoss", ["x", "i"], ["y"])], -1),
    ],
    ids=["a table of one number", "a broadcast table", "a negative label"],
)
def test_a_bad_index_is_an_error_even_where_any_element_would_do(harness, nodes, index):
    constants = {"one": np.float32([5]), "shape": [4, 3]}
    harness.run(nodes, {"x": random(1, 3), "i": np.int64([0])}, constants)
    with pytest.raises(RuntimeError, match="is out of range"):
        harness.run(nodes, {"x": random(1, 3), "i": np.int64([index])}, constants)


@pytest.mark.parametrize("result", ["f32", "f8e4m3fn"])
def test_verify_allows_for_the_short_sums_of_8_bit_floats(tmp_path, target, result):
    program = tmp_path / "product.kn"
    program.write_text(
        f"""task product(a: f8e4m3fn[256, 1024], b: f8e4m3fn[384, 1024]) -> out {{
            out[i, j] = {result}(sum[k](f32(a[i, k]) * f32(b[j, k])) * 0.01)
        }}"""
    )
    assert command.kernym_json("verify", program, "--target", target)["first_departure"] is None
