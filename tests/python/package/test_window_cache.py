"""GroupQueryAttention's cache of the latest positions, against ONNX Runtime."""

import kernym
import numpy as np
import onnx
import pytest
import sessions
from decoders import SHARED, WIDTH, WORDS, windowed_model
from onnx_harness import assert_agree

WINDOW = 5
PRESENTS = {
    "past_k": "present_k",
    "past_v": "present_v",
    "window_k": "next_k",
    "window_v": "next_v",
}
# The lengths of the prompts, and the tokens of each later step.
SCRIPTS = [([3], [1, 1, 1, 4, 1, 1, 13, 1, 1]), ([12], [1] * 6), ([11, 2, 7], [1] * 7)]


def steps(prompts, later, rows):
    """Each step's tokens, its caches, and ONNX Runtime's results."""
    file, dice, lengths = windowed_model(WINDOW), np.random.default_rng(0), np.array(prompts)
    if len(prompts) > 1:
        # ONNX Runtime refuses a padded prompt with such a cache, so it gets a whole one.
        file, rows = windowed_model(WINDOW, is_windowed=False), 0
    theirs = sessions.reference(file)
    past = {
        name: np.zeros((len(prompts), SHARED, rows * ("window" in name), WIDTH), np.float32)
        for name in PRESENTS
    }
    for tokens, added in [(max(prompts), 0), *zip(later, later, strict=True)]:
        lengths += added
        mask = (np.arange(max(lengths)) < lengths[:, None]).astype(np.int64)
        inputs = {"ids": dice.integers(0, WORDS, (len(prompts), tokens)), "mask": mask}
        expected = sessions.results(theirs, inputs | past)
        yield inputs, past, expected
        past = {name: expected[present] for name, present in PRESENTS.items()}


def assert_tokens_agree(z, inputs, expected):
    is_real = inputs["mask"][:, : z.shape[1]] > 0
    assert_agree({"z": z[is_real]}, {"z": expected["z"][is_real]})


def resident(length, rows):
    while length > rows:
        length -= rows - WINDOW + 1
    return length


@pytest.mark.parametrize("rows", [WINDOW, WINDOW + 3])
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_plain_loop_keeps_onnx_runtimes_layout(script, rows, device):
    ours = kernym.compile(windowed_model(WINDOW), target=device)
    empty = np.full((len(script[0]), SHARED, rows, WIDTH), np.nan, np.float32)
    own = {"window_k": empty, "window_v": empty}
    for inputs, past, expected in steps(*script, rows):
        got = dict(zip(ours.outputs, ours(inputs | past | own), strict=True))
        own = {name: got[PRESENTS[name]] for name in own}
        assert_tokens_agree(got["z"], inputs, expected)
        for name in ("next_k", "next_v"):
            assert got[name].shape == empty.shape
            for at, length in enumerate(inputs["mask"].sum(1)):
                count = resident(length, rows)
                end = length if len(script[0]) > 1 else count
                kept = expected[name][at, :, end - count : end]
                np.testing.assert_array_equal(got[name][at, :, :count], kept)
    assert len(ours._variants.loaded) == 1


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_decoder_holds_it_and_can_go_back_past_the_window(script, device):
    ours = kernym.Decoder(windowed_model(WINDOW), 40, target=device)
    assert ours.inputs == ["ids", "mask"]
    prompt, *later = steps(*script, WINDOW)
    for inputs, _, expected in [prompt, *later]:
        assert_tokens_agree(ours.step(**inputs)[1], inputs, expected)
    ours.truncate(max(script[0]))
    inputs, _, expected = later[0]
    assert_tokens_agree(ours.step(**inputs)[1], inputs, expected)


@pytest.mark.parametrize(("rows", "cached"), [(WINDOW, None), ("recent", ["past_k", "past_v"])])
def test_a_decoder_leaves_it_to_the_caller_if_the_file_or_the_caller_asks(rows, cached):
    ours = kernym.Decoder(windowed_model(WINDOW, rows), 40, cached=cached)
    for inputs, past, expected in steps(*SCRIPTS[0], WINDOW):
        windows = {name: past[name] for name in ("window_k", "window_v")}
        assert_tokens_agree(ours.step(**inputs, **windows)[1], inputs, expected)


def test_refusals():
    with pytest.raises(kernym.Error, match="4 positions cannot hold its window of 5"):
        kernym.compile(windowed_model(WINDOW, 4))
    with pytest.raises(kernym.Error, match="needs a `local_window_size`"):
        kernym.compile(windowed_model(-1))


def test_a_decoder_does_not_hold_a_past_that_has_no_present():
    file = onnx.load_from_string(windowed_model(WINDOW))
    file.graph.output.pop()
    ours = kernym.Decoder(file, 400)
    for inputs, past, expected in steps(*SCRIPTS[1], WINDOW):
        windows = {name: past[name] for name in ("window_k", "window_v")}
        assert_tokens_agree(ours.step(**inputs, **windows)[1], inputs, expected)
