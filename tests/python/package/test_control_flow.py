"""ONNX's branches, loops and sizes from data, against ONNX Runtime and from one compile."""

import _thread
import signal
import threading

import control_models
import kernym
import numpy as np
import onnx
import pytest
import sessions
import torch
from onnx_harness import random

HEADER = '<ir_version: 10, opset_import: ["": 21]>'


def parsed(text):
    return onnx.parser.parse_model(f"{HEADER} g {text}").SerializeToString()


def check(text, device, *calls):
    model = parsed(text)
    ours, theirs = kernym.compile(model, target=device), sessions.reference(model)
    for inputs in calls:
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        got = ours(inputs)
        got = got if isinstance(got, tuple) else (got,)
        for value, expected in zip(got, theirs.run(None, inputs), strict=True):
            np.testing.assert_allclose(value, expected, 1e-5, 1e-5, strict=True)
    assert len(ours._variants.loaded) == 1


def test_selections_feed_products(device):
    text = """(float[n, 8] x, float[8, 5] w) => (y, rows) {
        zero = Constant<value_float = 0.0>()
        one = Constant<value_ints = [1]>()
        sums = ReduceSum<keepdims = 0>(x, one)
        is_kept = Greater(sums, zero)
        rows = NonZero(is_kept)
        kept = Compress<axis = 0>(x, is_kept)
        product = MatMul(kept, w)
        y = Softmax(product)
    }"""
    cases = [random(700, 8), -abs(random(3, 8)), random(1, 8) + 2, random(9001, 8)]
    check(text, device, *({"x": x, "w": random(8, 5)} for x in cases))


@pytest.mark.parametrize(
    "attributes", ["sorted = 1", "sorted = 0", "axis = 0", "axis = 1, sorted = 0"]
)
def test_unique(attributes, device):
    text = f"(float[a, b] x) => (y, i, j, n) {{ y, i, j, n = Unique<{attributes}>(x) }}"
    check(text, device, *({"x": np.round(random(*it) * 1.2)} for it in [(40, 2), (1, 1), (2, 33)]))


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(centred, device):
    text = f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] overlap,
                float[1] least) => (y) {{
        y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, overlap, least)
    }}"""

    def call(batch, boxes, classes, most, overlap, least):
        limits = {"most": [most], "overlap": np.float32([overlap]), "least": np.float32([least])}
        return {
            "boxes": abs(random(batch, boxes, 4)),
            "scores": random(batch, classes, boxes),
        } | limits

    cases = [
        (2, 300, 3, 20, 0.3, -0.5),
        (1, 70, 1, 2**63 - 1, 0.5, 0),
        (1, 9, 2, 5, 0.5, 2),
        (1, 9, 2, 0, 0.5, 0),
    ]
    check(text, device, *(call(*it) for it in cases))


LIMITED = """(float[b, n, 4] boxes, float[b, c, n] scores) => (y) {{
    most = Constant<value_ints = [{most}]>()
    overlap = Constant<value_floats = [0.3]>()
    least = Constant<value_floats = [-1.0]>()
    y = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap{least})
}}"""


def detections(batch, classes, boxes, spread):
    """The less the boxes are `spread`, the fewer are kept. Many scores are equal."""
    places = np.concatenate([random(batch, boxes, 2) * spread, abs(random(batch, boxes, 2)) + 1], 2)
    return {"boxes": places, "scores": np.round(random(batch, classes, boxes), 2)}


@pytest.mark.parametrize("least", ["", ", least"])
@pytest.mark.parametrize("most", [1, 100, 700, 2**63 - 1])
def test_suppression_goes_on_until_each_class_has_its_limit(most, least, device):
    cases = [(2, 3, 2500, 2), (1, 1, 128, 50), (1, 2, 129, 50), (1, 2, 3000, 20), (1, 1, 513, 0.1)]
    check(LIMITED.format(most=most, least=least), device, *(detections(*it) for it in cases))


def test_suppression_compares_only_the_boxes_that_its_limit_needs(device):
    """All their pairs would take a terabyte."""
    check(LIMITED.format(most=300, least=""), device, detections(1, 1, 3_000_000, 100))


def test_an_input_that_a_side_ignores_may_be_empty(device):
    text = """(float[n] x, float[n] past, bool has_past) => (y) {
        y = If(has_past) <then_branch = a () => (float[n] sum) { sum = Add(x, past) },
                          else_branch = b () => (float[n] own) { own = Neg(x) }>
    }"""
    first = {"x": random(5), "past": random(0), "has_past": False}
    check(text, device, first, {"x": random(7), "past": random(7), "has_past": True})
    with pytest.raises(kernym.Error, match="Add"):
        kernym.compile(parsed(text), target=device)(first | {"has_past": True})


def test_inputs_decide_shapes_with_no_new_compile(device):
    text = """(float[n] x, int64[1] k, int64[2] shape, int64 limit) => (top, head, tiled, steps) {
        zero = Constant<value_ints = [0]>()
        start = Constant<value_int = 0>()
        step = Constant<value_int = 2>()
        top, positions = TopK(x, k)
        head = Slice(x, zero, k)
        first = ReduceMax(x)
        tiled = Expand(first, shape)
        steps = Range(start, limit, step)
    }"""
    cases = [(50, 3, [2, 4], 9), (7, 7, [3, 1], 0), (20, 1, [5, 6], 30)]
    check(
        text, device, *({"x": random(n), "k": [k], "shape": s, "limit": r} for n, k, s, r in cases)
    )


def test_a_size_past_the_limits_is_an_error_that_loses_nothing(device):
    text = """(float[n] x) => (y) {
        sum = ReduceSum(x)
        count = Cast<to = 7>(sum)
        shape = Concat<axis = 0>(count, count)
        [fill] y = ConstantOfShape(shape)
    }"""
    model = kernym.compile(parsed(text), target=device)
    for count in (1e6, -2, 1e15):
        with pytest.raises(kernym.Error, match=f"fill.* is {int(np.float32(count))}"):
            model(np.float32([count, 0]))
    assert model(np.float32([1, 2])).shape == (3, 3)


def test_a_loop_in_a_branch_in_a_loop(device):
    text = """(float[n, 4] x, int64 rounds, float[4, 4] w) => (y, sizes) {
        yes = Constant<value = bool {1}>()
        y, sizes = Loop(rounds, yes, x) <
          body = outer (int64 i, bool c, float[m, 4] state) => (bool go, next, size) {
            two = Constant<value_int = 2>()
            rest = Mod(i, two)
            is_odd = Cast<to = 9>(rest)
            next = If(is_odd) <
                then_branch = odd () => (turned) {
                    turned = Loop(i, yes, state) <
                      body = inner (int64 j, bool d, float[m, 4] old) => (bool on, new) {
                        product = MatMul(old, w)
                        new = Tanh(product)
                        on = Identity(d)
                    }>
                },
                else_branch = even () => (grown) { grown = Concat<axis = 0>(state, x) }>
            size = Size(next)
            limit = Constant<value_int = 100>()
            go = Less(size, limit)
        }>
    }"""
    cases = [(3, 4), (1, 1), (7, 50)]
    check(text, device, *({"x": random(n, 4), "rounds": r, "w": random(4, 4)} for n, r in cases))


def test_a_scan_runs_backwards_along_any_axis(device):
    text = """(float[b, t, 3] x, float[b, 3] first) => (last, all) {
        last, all = Scan(first, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [2], scan_output_directions = [1],
            body = step (float[b, 3] state, float[b, 3] row) => (next, out) {
                sum = Add(state, row)
                next = Tanh(sum)
                out = Mul(next, row)
            }>
    }"""
    check(
        text,
        device,
        *({"x": random(b, t, 3), "first": random(b, 3)} for b, t in [(2, 9), (5, 1), (1, 30)]),
    )


def test_what_one_side_requires_is_not_asked_of_the_other(device):
    text = """(float[n] x, float[m] other, bool adds) => (y) {
        y = If(adds) <then_branch = a () => (p) { p = MatMul(x, other) },
                      else_branch = b () => (q) { q = ReduceSum<keepdims = 0>(x) }>
    }"""
    cases = [(4, 4, True), (4, 0, False), (3, 9, False)]
    check(text, device, *({"x": random(n), "other": random(m), "adds": it} for n, m, it in cases))


def test_a_loop_that_never_ends_can_be_interrupted(device):
    text = """(float[2] x) => (y) {
        yes = Constant<value = bool {1}>()
        y = Loop("", yes, x) <body = b (int64 i, bool c, float[2] old) => (bool go, new) {
            new = Abs(old)
            least = ReduceMin<keepdims = 0>(new)
            go = Cast<to = 9>(least)
        }>
    }"""
    model = kernym.compile(parsed(text), target=device)
    assert model(np.float32([0, -1])).tolist() == [0, 1]
    # A shell starts a background job with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model(np.float32([1, 2]))
    signal.signal(signal.SIGINT, previous)
    assert model(np.float32([-3, 0])).tolist() == [3, 0]


def test_random_operators_follow_their_distributions_and_their_seed(device):
    text = """(float[n] chances, float[1, 3] logits) => (normal, uniform, flips, picks) {
        normal = RandomNormalLike<mean = 3.0, scale = 2.0>(chances)
        uniform = RandomUniform<low = -4.0, high = 2.0, shape = [40000]>()
        flips = Bernoulli(chances)
        picks = Multinomial<sample_size = 40000>(logits)
    }"""
    inputs = np.full(40000, 0.2, np.float32), np.log(np.float32([[0.1, 0.6, 0.3]]))
    models = [kernym.compile(parsed(text), target=device, seed=seed) for seed in (1, 1, 2)]
    first, same, other = (model(*inputs) for model in models)
    for drawn, *others in zip(first, same, other, models[0](*inputs), strict=True):
        assert [np.array_equal(drawn, it) for it in others] == [True, False, False]
    normal, uniform, flips, picks = first
    np.testing.assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.04)
    np.testing.assert_allclose(
        [uniform.min(), uniform.mean(), uniform.max()], [-4, -1, 2], atol=0.04
    )
    np.testing.assert_allclose(
        [flips.mean(), *np.bincount(picks[0]) / 40000], [0.2, 0.1, 0.6, 0.3], atol=0.01
    )


APPENDING = """(float[n, 3, 4] x, int64 count) => (y, length, last, state) {{
    zero = Constant<value_int = 0>()
    back = Constant<value_int = -1>()
    yes = Constant<value = bool {{1}}>()
    first = Gather(x, zero)
    start = {start}
    all, state = Loop(count, yes, start, first) <body = g
            (int64 i, bool on, seq(float) old, float[3, 4] s)
            => (bool more, seq(float) new, float[3, 4] next) {{
        more = Identity(on)
        row = Gather(x, i)
        next = Add(s, row)
        new = SequenceInsert(old, next)
    }}>
    longer = SequenceInsert(all, first)
    length = SequenceLength(longer)
    last = SequenceAt(all, back)
    y = ConcatFromSequence<{attributes}>(longer)
}}"""


@pytest.mark.parametrize(
    ("start", "attributes", "counts"),
    [
        ("SequenceEmpty()", "axis = 1", [1, 5, 3]),
        ("SequenceConstruct(first, first)", "axis = -1, new_axis = 1", [2, 0, 5]),
    ],
)
def test_a_loop_appends_to_a_sequence(start, attributes, counts, device):
    text = APPENDING.format(start=start, attributes=attributes)
    check(text, device, *({"x": random(5, 3, 4), "count": count} for count in counts))


SELECTING = """(float[n, m, 3] x, int64 count) => (y) {{
    zero = Constant<value_int = 0>()
    least = Constant<value_float = 0.0>()
    yes = Constant<value = bool {{1}}>()
    first = Gather(x, zero)
    parts = SplitToSequence<keepdims = 0>(x)
    start = {start}
    all = Loop(count, yes, start) <body = g (int64 i, bool on, seq(float) old)
            => (bool more, seq(float) new) {{
        more = Identity(on)
        part = SequenceAt(parts, i)
        other = Constant<value_ints = [{other}]>()
        sums = ReduceSum<keepdims = 0>(part, other)
        is_kept = Greater(sums, least)
        kept = Compress<axis = {axis}>(part, is_kept)
        new = SequenceInsert(old, kept)
    }}>
    longer = SequenceInsert(all, first)
    y = ConcatFromSequence<axis = {axis}>(longer)
}}"""


@pytest.mark.parametrize("start", ["SequenceEmpty()", "SequenceConstruct(first, first)"])
@pytest.mark.parametrize(("axis", "other"), [(0, 1), (-1, 0)])
def test_a_loop_concatenates_tensors_of_different_lengths(start, axis, other, device):
    calls = [(random(9, 5, 3), 9), (random(40, 2, 3), 31), (random(2, 7, 3), 0)]
    calls.append((-abs(random(3, 4, 3)), 3))
    text = SELECTING.format(start=start, axis=axis, other=other)
    check(text, device, *({"x": x, "count": count} for x, count in calls))


def test_tensors_of_different_lengths_cannot_be_stacked():
    text = SELECTING.format(start="SequenceEmpty()", axis=0, other=1)
    model = kernym.compile(parsed(text.replace("0>(longer)", "0, new_axis = 1>(all)")))
    x = np.ones((2, 2, 3), np.float32)
    x[1, 1] = -1
    with pytest.raises(kernym.Error, match="from round to round in the shape of a stacked result"):
        model(x=x, count=np.array(2))


@pytest.mark.parametrize("lengths", ["value_int = 2", "value_ints = [2, 2, 2]", "value_int = 1"])
def test_a_loop_reads_the_parts_of_a_split(lengths, device):
    text = f"""(float[n, 6] x) => (y) {{
        yes = Constant<value = bool {{1}}>()
        lengths = Constant<{lengths}>()
        parts = SplitToSequence<axis = 1>(x, lengths)
        count = SequenceLength(parts)
        y = Loop(count, yes) <body = g (int64 i, bool on) => (bool more, float[n, k] row) {{
            more = Identity(on)
            part = SequenceAt(parts, i)
            row = Softmax<axis = 0>(part)
        }}>
    }}"""
    check(text, device, {"x": random(3, 6)}, {"x": random(8, 6)})


def test_repeat_interleave_as_torchscript_exports_it(device):
    class Repeat(torch.nn.Module):
        def forward(self, x, repeats):
            return torch.repeat_interleave(x, repeats, dim=1)

    example = torch.ones(2, 3, 4), torch.tensor([1, 2, 3])
    axes = {"x": {1: "n"}, "repeats": {0: "n"}}
    file = control_models.export(Repeat(), example, input_names=list(axes), dynamic_axes=axes)
    assert "Loop" in [node.op_type for node in file.graph.node]
    model = kernym.compile(file, target=device)
    for repeats in [[3, 1, 2, 5], [2, 0, 0, 1, 7, 1, 0], [4, 4]]:
        x = random(2, len(repeats), 4)
        got = model(x=x, repeats=np.array(repeats))
        np.testing.assert_array_equal(got, x.repeat(repeats, 1), strict=True)
    assert len(model._variants.loaded) == 1


def test_a_position_in_a_sequence_may_be_data(device):
    text = """(float[3, n] x, int64 at) => (y) {
        rows = SplitToSequence(x)
        y = SequenceAt(rows, at)
    }"""
    check(text, device, *({"x": random(3, 4 + at), "at": at} for at in [0, 2, -2]))


def test_a_loop_that_does_more_than_append_is_refused():
    text = APPENDING.format(start="SequenceEmpty()", attributes="axis = 0")
    with pytest.raises(kernym.Error, match="can only append to a sequence that it carries"):
        kernym.compile(parsed(text.replace("SequenceInsert(old, next)", "SequenceErase(old)")))


def test_a_loop_may_index_an_axis_of_one(device):
    text = APPENDING.format(start="SequenceEmpty()", attributes="axis = 0").replace("[n,", "[1,")
    check(text, device, {"x": random(1, 3, 4), "count": 1})
