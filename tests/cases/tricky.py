"""Valid models that are easy to get wrong."""

import numpy as np
import onnx
from corpus import INF, INT64_MAX, INT64_MIN, NAN, case, f32, i64, linear, softmax, value_info
from onnx import TensorProto, helper, numpy_helper


@case
def onnx_softmax_opset11(c):
    """Before opset 13, Softmax by default normalises over axis 1 and every later axis together."""
    c.opsets[""] = 11
    x = c.random(2, 3, 4)
    c.output(c.op("Softmax", c.input("x", x)), softmax(x, (1, 2)))


@case
def onnx_softmax_opset13(c):
    """From opset 13, Softmax normalises over one axis, by default the last."""
    c.opsets[""] = 13
    x = c.random(2, 3, 4)
    c.output(c.op("Softmax", c.input("x", x), out="default"), softmax(x, -1))
    c.output(c.op("Softmax", "x", axis=1, out="middle"), softmax(x, 1))


@case
def onnx_empty_optional_inputs(c):
    """An empty input name skips that input; a bound of zero is still a bound."""
    x = c.random(3, 4)
    c.input("x", x)
    c.output(c.op("Clip", "x", "", c.const(f32(0)), out="at_most_zero"), np.minimum(x, 0))
    c.output(c.op("Clip", "x", c.const(f32(0)), "", out="at_least_zero"), np.maximum(x, 0))
    c.output(c.op("Slice", "x", c.ints(0), c.ints(3), "", c.ints(2), out="sliced"), x[::2])
    c.output(
        c.op("Pad", "x", c.ints(1, 2), "", c.ints(1), out="padded"), np.pad(x, [(0, 0), (1, 2)])
    )


@case
def onnx_zero_size(c):
    """Tensors with no elements as inputs, outputs, reduction axes and allowzero targets."""
    empty, full = c.input("empty", c.random(0, 3)), c.input("full", c.random(2, 3))
    c.output(c.op("Relu", empty, out="relu"))
    c.output(c.op("Concat", empty, full, axis=0, out="joined"))
    c.output(c.op("ReduceSum", empty, c.ints(0), keepdims=0, out="sum"), f32([0, 0, 0]))
    c.output(c.op("Reshape", empty, c.ints(3, 0), allowzero=1, out="literal_zero"), c.random(3, 0))
    c.output(c.op("Reshape", full, c.ints(0, -1, 1), out="copied_dim"))
    c.output(c.op("MatMul", "literal_zero", empty, out="product"), np.zeros((3, 3), np.float32))


@case
def onnx_external_data_offset(c):
    """Two weights in one external file, at nonzero offsets and in reverse order."""
    x, weight, bias = c.random(4, 8), c.random(8, 8), c.random(8)
    c.files["weights.bin"] = (
        b"\xff" * 100 + bias.tobytes() + b"\xff" * (4096 - 132) + weight.tobytes()
    )
    t = c.op("MatMul", c.input("x", x), c.external("weight", [8, 8], "weights.bin", offset=4096))
    c.output(c.op("Add", t, c.external("bias", [8], "weights.bin", offset=100)), x @ weight + bias)


@case
def onnx_scalars(c):
    """Rank-0 inputs and outputs; a rank-0 Gather index removes the axis."""
    s, x = c.input("s", f32(2.5)), c.input("x", c.random(3, 4))
    c.output(c.op("Mul", s, s, out="square"))
    c.output(c.op("Sub", s, x, out="broadcast"))
    c.output(c.op("ReduceSum", x, keepdims=0, out="total"))
    c.output(c.op("Gather", x, c.input("index", i64(1)), out="row"))


@case
def onnx_initializer_as_input(c):
    """An initializer also listed as the first graph input is a default and need not be fed."""
    c.graph.input.append(value_info("weight", np.float32, [8, 8]))
    linear(c, c.const(c.random(8, 8), "weight"))


@case
def onnx_passthrough_outputs(c):
    """Outputs that are a graph input, an initializer and a Constant node."""
    c.output(c.input("x", c.random(2, 3)))
    c.output(c.const(c.random(3), "stored"))
    c.output(c.op("Constant", value=numpy_helper.from_array(i64([7, 8])), out="literal"))
    c.output(c.op("Add", "x", "stored", out="sum"))


@case
def onnx_one_tensor_two_outputs(c):
    """Outputs that simplify to a single tensor must all still be written."""
    x = c.input("x", c.random(2, 3))
    c.output(c.op("Tanh", x, out="first"))
    c.output(c.op("Identity", "first", out="alias"))
    c.output(c.op("Tanh", x, out="recomputed"))


@case
def onnx_symbolic_dims(c):
    """One size goes by three symbolic names and is also left unnamed."""
    a = c.input("a", c.random(3, 4), dims=["batch", 4])
    b = c.input("b", c.random(3, 4), dims=["unk__12", 4])
    d = c.input("d", c.random(3, 4), dims=[None, 4])
    c.output(c.op("Mul", c.op("Add", a, b), d), dims=["unk__13", 4])


@case
def onnx_negative_axes_and_indices(c):
    """Negative axes and Gather indices count from the end."""
    x = c.input("x", c.random(2, 3, 5))
    c.output(c.op("Gather", x, c.input("indices", i64([-1, 0, -5, 4])), axis=-1, out="gathered"))
    c.output(c.op("Gather", x, c.ints(-2), axis=-2, out="constant_index"))
    c.output(c.op("ReduceMean", x, c.ints(-1, -3), out="mean"))
    c.output(c.op("Concat", x, x, axis=-2, out="joined"))
    c.output(c.op("Flatten", x, axis=-1, out="flat"))


@case
def onnx_slice_extremes(c):
    """Slice with negative steps and with bounds at the limits of int64."""
    x = c.input("x", c.random(2, 7))
    for out, start, end, step in [
        ("to_end", 2, INT64_MAX, 1),
        ("strided", INT64_MIN, INT64_MAX, 3),
        ("reversed", -1, INT64_MIN, -1),
        ("backwards", INT64_MAX, 1, -2),
        ("nothing", 5, 2, 1),
    ]:
        c.output(c.op("Slice", x, c.ints(start), c.ints(end), c.ints(-1), c.ints(step), out=out))


@case
def onnx_broadcast_both_sides(c):
    """Every operand is stretched along some axis, also in Where and in MatMul batches."""
    a, b = c.input("a", c.random(3, 1, 5)), c.input("b", c.random(4, 1))
    c.output(c.op("Sub", a, b, out="difference"))
    c.output(
        c.op(
            "Where",
            c.input("mask", np.array([True, False]).reshape(2, 1, 1, 1)),
            a,
            b,
            out="chosen",
        )
    )
    c.output(
        c.op(
            "MatMul",
            c.input("p", c.random(2, 1, 3, 4)),
            c.input("q", c.random(5, 4, 2)),
            out="product",
        )
    )


@case
def onnx_nan_inf_negative_zero(c):
    """As in numpy, NaN survives Relu, Max and Min, and negation flips the sign of zero."""
    x, y = f32([NAN, 1, INF, -INF, -0.0, 0, -2]), f32([1, NAN, -INF, -INF, 0, -0.0, INF])
    c.output(c.op("Relu", c.input("x", x), out="relu"), np.maximum(x, 0))
    c.output(c.op("Max", "x", c.input("y", y), out="max"), np.maximum(x, y))
    c.output(c.op("Min", "x", "y", out="min"), np.minimum(x, y))
    c.output(c.op("Div", c.const(f32(1)), c.op("Neg", "x"), out="reciprocal"), 1 / -x)


@case
def onnx_softmax_masked(c):
    """Softmax with -inf masks, huge logits, and a fully masked row that gives NaN."""
    x = f32(
        [
            [1, 2, 3, 4],
            [1, 2, 3, 4],
            [1000, 1001, 999, 0],
            [-1000, -1001, -999, -1002],
            [1, 2, 3, 4],
        ]
    )
    mask = np.zeros_like(x)
    mask[0, 2:] = mask[1, :3] = mask[4] = -INF
    c.output(c.op("Softmax", c.op("Add", c.input("x", x), c.const(mask))), softmax(x + mask, -1))


@case
def onnx_unsound_rewrites(c):
    """x*0, x-x, x/x and x==x are not constants when x may be NaN, infinite or zero."""
    x = c.input("x", f32([NAN, INF, -INF, 0, 3]))
    c.output(c.op("Mul", x, c.const(f32(0)), out="times_zero"))
    c.output(c.op("Sub", x, x, out="minus_self"))
    c.output(c.op("Div", x, x, out="over_self"))
    c.output(c.op("Equal", x, x, out="equals_self"))


@case
def onnx_integer_division(c):
    """Integer Div truncates; Mod takes the divisor's sign, or with fmod=1 the dividend's."""
    a, b = c.input("a", i64([7, -7, 7, -7, -6, -1])), c.input("b", i64([2, 2, -2, -2, 3, 4]))
    c.output(c.op("Div", a, b, out="quotient"), i64([3, -3, -3, 3, -2, 0]))
    c.output(c.op("Div", a, c.const(i64(4)), out="quarter"), i64([1, -1, 1, -1, -1, 0]))
    c.output(c.op("Mod", a, b, out="mod"), i64([1, 1, -1, -1, 0, 3]))
    floats = [c.op("Cast", t, to=TensorProto.FLOAT) for t in (a, b)]
    c.output(c.op("Mod", *floats, fmod=1, out="fmod"), f32([1, -1, 1, -1, 0, -1]))


@case
def onnx_int64_precision(c):
    """Integers beyond 2**53 must not pass through a double, at run time or when folded."""
    big = 2**53 + 1
    x = i64([big, big - 1, -big, 2**62 + 1])
    c.output(c.op("Add", c.input("x", x), c.const(i64(2)), out="sum"), x + 2)
    c.output(c.op("Equal", "x", c.const(i64(big)), out="equal"), x == big)
    c.output(c.op("Div", "x", c.const(i64(1)), out="quotient"), x)
    c.output(c.op("Mul", c.ints(big), c.ints(3), out="folded"), i64([3 * big]))


@case
def onnx_layernorm_large_mean(c):
    """With a mean of 1000, variance computed as E[x*x] - E[x]**2 in float32 is far off."""
    x, scale, bias = 1000 + c.random(4, 64), 1 + c.random(64) / 4, 4 + c.random(64)
    centred = x - x.mean(-1, keepdims=True, dtype=np.float64)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * scale + bias
    c.output(
        c.op("LayerNormalization", c.input("x", x), c.const(scale), c.const(bias)), f32(expected)
    )


@case
def onnx_prime_sizes(c):
    """Prime sizes leave a tail after every tile, vector and thread block."""
    a, row = c.input("a", c.random(67, 131)), c.input("row", c.random(3, 1031))
    c.output(c.op("MatMul", a, c.const(c.random(131, 37)), out="product"))
    c.output(c.op("Transpose", a, out="transposed"))
    c.output(c.op("ReduceSum", row, c.ints(1), out="sum"))
    c.output(c.op("ReduceMax", c.op("Sub", row, c.const(f32(2))), c.ints(1), out="negative_max"))


@case
def onnx_conv_variants(c):
    """Grouped, depthwise, dilated, unevenly padded and auto-padded convolutions."""
    x = c.input("x", c.random(2, 4, 8, 7))
    for out, kernel, attributes in [
        ("grouped", (6, 2, 3, 3), dict(group=2)),
        ("depthwise", (8, 1, 3, 3), dict(group=4, pads=[1, 1, 1, 1])),
        ("dilated", (3, 4, 3, 2), dict(dilations=[2, 3], pads=[0, 1, 2, 0])),
        ("same_upper", (3, 4, 3, 2), dict(auto_pad="SAME_UPPER", strides=[2, 2])),
        ("same_lower", (3, 4, 3, 2), dict(auto_pad="SAME_LOWER", strides=[2, 2])),
    ]:
        c.output(
            c.op(
                "Conv",
                x,
                c.const(c.random(*kernel)),
                c.const(c.random(kernel[0])),
                out=out,
                **attributes,
            )
        )


@case
def onnx_pool_ceil_mode(c):
    """ceil_mode adds a partial last window, which sees only real (here negative) elements."""
    x = c.random(1, 2, 6, 6) - 2
    c.input("x", x)
    for op, reduce in [("MaxPool", np.max), ("AveragePool", np.mean)]:
        cells = [
            [reduce(x[..., i : i + 3, j : j + 3], (2, 3)) for j in (0, 2, 4)] for i in (0, 2, 4)
        ]
        t = c.op(op, "x", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, out=op.lower())
        c.output(t, f32(cells).transpose(2, 3, 0, 1))


@case
def onnx_typed_data_fields(c):
    """Initializers stored in float_data, int64_data and int32_data instead of raw_data."""
    c.graph.initializer.extend(
        [
            helper.make_tensor("floats", TensorProto.FLOAT, [2, 3], c.random(6).tolist()),
            helper.make_tensor("shape", TensorProto.INT64, [2], [3, -1]),
            helper.make_tensor("rows", TensorProto.INT32, [2], [-1, 0]),
            helper.make_tensor("mask", TensorProto.BOOL, [2], [True, False]),
        ]
    )
    t = c.op(
        "Gather",
        c.op("Reshape", c.op("Add", c.input("x", c.random(2, 3)), "floats"), "shape"),
        "rows",
    )
    c.output(c.op("Where", "mask", t, c.op("Neg", t)))


@case
def onnx_local_functions(c):
    """A model-local function, called twice with other attributes, reusing the caller's names."""
    c.opsets["local"] = 1
    leaky = helper.make_node("LeakyRelu", ["x"], ["t0"], "activation")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    body = [leaky, helper.make_node("Add", ["t0", "x"], ["y"], "residual")]
    opsets = [helper.make_opsetid("", 18)]
    c.functions.append(
        helper.make_function("local", "Block", ["x"], ["y"], body, opsets, ["slope"])
    )
    x = c.random(3, 4)
    t = c.op("Block", c.input("x", x), domain="local", slope=0.5)
    c.output(
        c.op("Block", t, domain="local", slope=0.125, out="y"),
        np.where(x < 0, x * 1.5 * 1.125, x * 4),
    )


@case
def onnx_scale_deep_chain(c):
    """A 10,000-node chain overflows recursive walks and stalls quadratic passes."""
    t = x = c.input("x", f32([1, 2, 3, 4]))
    limit = c.const(f32(3))
    for _ in range(2500):
        t = c.op("Abs", c.op("Sub", limit, c.op("Add", c.op("Add", t, x), x)))
    c.output(t)


@case
def onnx_scale_add_transpose(c):
    """Commuting, regrouping and transposing a sum of 65 terms has too many forms to enumerate."""
    t = c.input("x", c.random(6, 6))
    for i in range(64):
        t = c.op("Transpose", c.op("Add", t, c.input(f"x{i}", c.random(6, 6))), perm=[1, 0])
    c.output(t)


@case
def onnx_suppression_past_the_best_boxes(c):
    """Each box has three copies that score just under it, so 50 results take 197 boxes."""
    left = np.arange(600) // 4 * 2
    boxes = f32([[[at, 0, at + 1, 1] for at in left]])
    order = c.rng.permutation(600)
    operands = c.input("boxes", boxes[:, order]), c.input("scores", f32([[-order]]))
    kept = c.op("NonMaxSuppression", *operands, c.ints(50), c.const(f32([0.5])))
    c.output(kept, i64([[0, 0, at] for at in np.argsort(order)[:200:4]]))
