"""kernym.Decoder keeps a cache in place, and gives what the plain loop gives in ONNX Runtime."""

import kernym
import numpy as np
import onnxruntime
import pytest
import torch
from decoders import CACHE, HEADS, SHARED, WIDTH, WORDS, model, scattering_model, serialised
from onnx import TensorProto, helper
from onnx_harness import assert_agree

DICE = np.random.default_rng(1)


def normal(*shape):
    return DICE.standard_normal(shape, np.float32)


class Both:
    """Does the same to a Decoder and to a loop that feeds each present back."""

    def __init__(self, form, device):
        self.ours = kernym.Decoder(model(form), 40, target=device)
        self.theirs, self.past = onnxruntime.InferenceSession(model(form)), None
        self.dice = np.random.default_rng(0)

    def inputs(self, batch, tokens):
        mask = np.ones((batch, self.ours.length + tokens), np.int64)
        return {"ids": self.dice.integers(0, WORDS, (batch, tokens)), "mask": mask}

    def step(self, batch, tokens):
        inputs = self.inputs(batch, tokens)
        past = self.past or [np.zeros((batch, SHARED, 0, WIDTH), np.float32)] * 2
        y, *self.past = self.theirs.run(None, inputs | {"past_k": past[0], "past_v": past[1]})
        assert_agree({"y": self.ours.step(**inputs)}, {"y": y})
        assert self.ours.length == self.past[0].shape[2]


@pytest.fixture(params=["Concat", "Attention", "GroupQueryAttention"])
def both(request, device):
    return Both(request.param, device)


def test_steps_truncation_beams_and_a_reset(both):
    for tokens in (7, 1, 1, 20):
        both.step(1, tokens)
    both.ours.truncate(8)
    both.past = [x[:, :, :8] for x in both.past]
    for sources in ([0, 0, 0], [2, 0, 0], [1, 2, 0], [1, 0, 2], [1, 2]):
        both.ours.reorder(sources)
        both.past = [x[sources] for x in both.past]
        both.step(len(sources), 1)
    both.ours.reset()
    both.past = None
    both.step(4, 3)
    assert (both.ours.inputs, both.ours.outputs) == (["ids", "mask"], ["y"])
    assert sum(symbol.count("append") for symbol in both.ours.names) == 2


def test_a_step_that_fails_loses_nothing(both):
    both.step(1, 38)
    for inputs, reason in [
        (both.inputs(1, 3), "the cache is full: it has 38 of its 40 positions"),
        (both.inputs(2, 1), "batch"),
        (both.inputs(1, 1) | {"ids": [[WORDS + 9]]}, "out of range"),
        ({"ids": [[1]]}, "a step takes the inputs"),
    ]:
        with pytest.raises(kernym.Error, match=reason):
            both.ours.step(**inputs)
    with pytest.raises(kernym.Error, match="there is no sequence 1 in a batch of 1"):
        both.ours.reorder([1])
    both.step(1, 2)


def test_a_step_moves_only_its_own_entries(both):
    both.step(1, 30)
    with kernym.trace() as trace:
        both.step(1, 1)
    assert not [symbol for symbol in trace.names if "concat" in symbol]
    trace.assert_ran("*append*append*", "*attention")


def test_the_user_may_name_the_cache():
    decoder = kernym.Decoder(model("Concat"), 8, cached=["past_v"])
    assert (decoder.inputs, decoder.outputs) == (["ids", "mask", "past_k"], ["y", "present_k"])
    with pytest.raises(kernym.Error, match="`ids` cannot be in the cache"):
        kernym.Decoder(model("Concat"), 8, cached=["ids"])
    with pytest.raises(kernym.Error, match="the model has no cache"):
        kernym.Decoder(model("Concat"), 8, cached=[])
    with pytest.raises(kernym.Error, match="capacity must be from 1"):
        kernym.Decoder(model("Concat"), 0)


def test_a_refused_compile_is_reported_with_the_sizes_that_asked_for_it(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model("Attention"))
    decoder = kernym.Decoder(path, 8)
    decoder.step(ids=[[1]], mask=[[1]])
    path.write_bytes(model("Concat"))
    with pytest.raises(
        kernym.Error, match=r"`batch` is .*compiling for these shapes failed: .*chang"
    ):
        decoder.step(ids=[[1], [2]], mask=[[1, 1], [1, 1]])


def test_tensors_stay_on_their_device(both, device):
    both.step(2, 5)
    inputs = both.inputs(2, 1)
    expected = both.ours.step(**inputs)
    both.ours.truncate(5)
    y = both.ours.step(**{name: torch.tensor(it, device=device) for name, it in inputs.items()})
    assert y.device.type == device
    np.testing.assert_array_equal(y.cpu(), expected)


def test_each_sequence_has_its_own_length(device):
    """A batch of prompts that are padded at their ends gives what each gives alone."""
    file, lengths = model("GroupQueryAttention"), [9, 2, 5]
    batch, *singles = (kernym.Decoder(file, 16, target=device) for _ in range(4))
    ids, mask = DICE.integers(0, WORDS, (3, 9)), np.arange(9) < np.array(lengths)[:, None]
    batch.step(ids=ids, mask=mask.astype(np.int64))
    for single, own, length in zip(singles, ids, lengths, strict=True):
        single.step(ids=own[None, :length], mask=[[1] * length])
    for order in ([0, 1, 2], [2, 0, 1], [1, 0, 2]):
        batch.reorder(order)
        singles, ids = [singles[it] for it in order], DICE.integers(0, WORDS, (3, 1))
        mask = np.pad(mask[order], [(0, 0), (0, 1)], constant_values=True)
        alone = [
            it.step(ids=own[None], mask=[[1] * (it.length + 1)])
            for it, own in zip(singles, ids, strict=True)
        ]
        together = batch.step(ids=ids, mask=mask.astype(np.int64))
        assert_agree({"y": together}, {"y": np.concatenate(alone)})


@pytest.mark.parametrize("form", ["Concat", "Attention", "GroupQueryAttention"])
def test_the_plain_loop_may_use_one_past_twice(form, device):
    ours, theirs = (
        kernym.compile(model(form), target=device),
        onnxruntime.InferenceSession(model(form)),
    )
    empty = np.zeros((1, SHARED, 0, WIDTH), np.float32)
    _, *past = ours(ids=[[3, 4, 5]], mask=[[1] * 3], past_k=empty, past_v=empty)
    shared = {"mask": np.ones((1, 4), np.int64), "past_k": past[0], "past_v": past[1]}
    before = {name: it.copy() for name, it in shared.items()}
    branches = {token: ours(ids=[[token]], **shared) for token in (6, 7)}
    for token, results in branches.items():
        expected = theirs.run(None, before | {"ids": np.array([[token]])})
        assert_agree(dict(enumerate(results)), dict(enumerate(expected)))


class Scattered:
    """As `Both`, for a cache of 12 positions."""

    def __init__(self, file, device, capacity=12):
        self.ours = kernym.Decoder(file, capacity, target=device)
        self.theirs = onnxruntime.InferenceSession(file)
        self.past = [np.zeros((2, SHARED, 12, WIDTH), np.float32)] * 2

    def inputs(self, starts, tokens):
        inputs = {it: normal(2, HEADS if it == "q" else SHARED, tokens, WIDTH) for it in "qkv"}
        return inputs | {
            "write_indices": np.array(starts),
            "nonpad_kv_seqlen": np.add(starts, tokens).clip(1, 12),
        }

    def step(self, starts, tokens):
        inputs = self.inputs(starts, tokens)
        past = dict(zip(["past_k", "past_v"], self.past, strict=True))
        y, *self.past = self.theirs.run(None, inputs | past)
        assert_agree({"y": self.ours.step(**inputs)}, {"y": y})


@pytest.mark.parametrize("room", [12, "room"])
def test_tensor_scatter(room, device):
    both = Scattered(scattering_model(room), device)
    both.step([0, 0], 6)
    both.step([6, 2], 1)
    both.ours.reorder([1, 0])
    both.past = [x[::-1] for x in both.past]
    for starts, tokens, reason in [([3, 7], 6, "the cache is full"), ([3, 12], 1, "out of range")]:
        with pytest.raises(kernym.Error, match=reason):
            both.ours.step(**both.inputs(starts, tokens))
    both.step([3, 7], 5)
    assert both.ours.length == 12
    assert both.ours.explain().count("scatter in place") == 2


def test_a_past_that_is_read_after_it_is_overwritten_must_stay_outside_the_cache():
    file = scattering_model(12, reads_past=True)
    with pytest.raises(kernym.Error, match="`past_v` cannot be written in place"):
        kernym.Decoder(file, 12)
    assert kernym.Decoder(file, 12, cached=["past_k"]).outputs == ["y", "present_v"]


def test_a_circular_cache_is_never_full(device):
    both = Scattered(scattering_model(12, "circular"), device, capacity=99)
    for start in range(0, 30, 5):
        both.step([start, start // 2], 5)


def test_a_cross_attention_cache_is_held_and_reordered(device):
    node, heads = helper.make_node, ["batch", SHARED]
    nodes = [
        node("Attention", ["x", "x", "x", "", "past_k", "past_v"], ["h", "present_k", "present_v"]),
        node("Attention", ["h", "cross_k", "cross_v"], ["y"]),
        node("Identity", ["cross_k"], ["same_k"]),
    ]
    inputs = {"x": [*heads, "new", WIDTH], "past_k": CACHE, "past_v": CACHE}
    inputs |= dict.fromkeys(["cross_k", "cross_v"], (*heads, "frames", WIDTH))
    file = serialised(nodes, inputs, ["y", "present_k", "present_v", "same_k"], {})
    ours, theirs = kernym.Decoder(file, 8, target=device), onnxruntime.InferenceSession(file)
    state = {name: normal(1, SHARED, 30 * ("cross" in name), WIDTH) for name in list(inputs)[1:]}
    ours.hold(cross_k=state["cross_k"], cross_v=torch.tensor(state["cross_v"], device=device))
    assert (ours.inputs, ours.outputs) == (["x"], ["y"])
    for sources in ([0, 0], [1, 0], [0, 1, 1]):
        ours.reorder(sources)
        state = {name: it[sources] for name, it in state.items()}
        x = normal(len(sources), SHARED, 1, WIDTH)
        y, state["past_k"], state["past_v"], _ = theirs.run(None, state | {"x": x})
        assert_agree({"y": ours.step(x=x)}, {"y": y})
        state["cross_v"] = normal(*state["cross_v"].shape)
        ours.hold(cross_v=state["cross_v"])
    with pytest.raises(kernym.Error, match="cross_k"):
        ours.hold(cross_k=normal(3, SHARED + 1, 30, WIDTH))
    ours.reset()
    assert ours.inputs == ["x", "cross_k", "cross_v"]


@pytest.mark.gpu
def test_a_step_cannot_be_captured():
    both = Both("Attention", "cuda")
    both.step(1, 3)
    inputs = {name: torch.tensor(it, device="cuda") for name, it in both.inputs(1, 1).items()}
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
        with pytest.raises(kernym.Error, match="cannot be captured"):
            both.ours.step(**inputs)
    both.step(1, 1)


def test_an_input_that_chooses_a_branch_is_compiled_in():
    """A merged export has the first step in one branch, and the steps with a cache in the other."""

    def branch(name, node):
        return helper.make_graph([node], name, [], [helper.make_empty_tensor_value_info(name)])

    node = helper.make_node
    branches = {
        "then_branch": branch("joined", node("Concat", ["past", "x"], ["joined"], axis=2)),
        "else_branch": branch("first", node("Identity", ["x"], ["first"])),
    }
    nodes = [
        node("Cast", ["use_cache"], ["flag"], to=TensorProto.BOOL),
        node("If", ["flag"], ["present"], **branches),
        node("Neg", ["present"], ["y"]),
    ]
    inputs = {"x": ["batch", SHARED, "new", WIDTH], "past": CACHE, "use_cache": [1]}
    file = serialised(nodes, inputs, ["y", "present"], {})
    decoder, x = kernym.Decoder(file, 8, inputs={"use_cache": [1]}), normal(1, SHARED, 3, WIDTH)
    decoder.step(x=x[:, :, :2], use_cache=[1])
    np.testing.assert_array_equal(decoder.step(x=x[:, :, 2:], use_cache=[1]), -x)
    with pytest.raises(kernym.Error, match="use_cache"):
        decoder.step(x=x, use_cache=[0])
