"""Models from transformers and timm, unchanged and with no fallback."""

import kernym
import networks
import pytest
import torch
from test_backend import inference, launched  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::kernym.FallbackWarning")

NAMES = ["llama", "qwen", "bert", "vit", "whisper", "convnext"]


@pytest.mark.parametrize("name", NAMES)
def test_symbols(name, kernym_snapshot):
    model, inputs = networks.build(name, "cpu")
    kernym_snapshot(launched(model, **inputs))


@pytest.mark.parametrize("name", NAMES)
def test_frozen_weights_give_pytorchs_results(name, device):
    model, inputs = networks.build(name, device)
    assert launched(model, freeze=True, **inputs)


@pytest.mark.parametrize("route", ["torch.export", "onnx"])
def test_an_export_of_a_decoder_names_its_rotations_for_their_layers(route):
    model, inputs = networks.build("llama", "cpu")
    inputs["use_cache"] = False
    if route == "onnx":
        exported = torch.onnx.export(model, kwargs=inputs, dynamo=True, verbose=False)
    else:
        exported = torch.export.export(model, (), inputs)
    symbols = kernym.compile(exported).names
    assert [symbol for symbol in symbols if "rotary_" in symbol.split("_compute_")[1]] == [
        f"model_layers_{layer}_self_attn_compute_rotary_{role}" for layer in (0, 1) for role in "qk"
    ]
    assert not [symbol for symbol in symbols if "_call" in symbol]


@pytest.mark.parametrize("cache, most_compiles", [("dynamic", 3), ("static", 2)])
def test_generate_gives_eagers_tokens(cache, most_compiles, device, compiles):
    model, inputs = networks.build("llama", device)
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "pad_token_id": 0}
    settings |= {"cache_implementation": cache, "disable_compile": True}
    expected = model.generate(**inputs, **settings)
    model.forward = torch.compile(model.forward, backend="kernym", fullgraph=True)
    with kernym.trace() as trace:
        assert torch.equal(model.generate(**inputs, **settings), expected)
    assert len(compiles) <= most_compiles
    assert len(expected[0, -12:].unique()) > 6
    words = {"dynamic": "rotary_k_concat", "static": "rotary_q_rotary_k_scatter_scatter"}[cache]
    trace.assert_ran(f"model_layers_1_self_attn_compute_{words}")


def _decode_boxes(deltas, boxes):
    sizes = boxes * 0.5 - deltas
    return (deltas.exp() * sizes + boxes).abs().sqrt() / (sizes * sizes + 1)


class Decode(torch.nn.Module):
    def forward(self, deltas, boxes):
        return _decode_boxes(deltas, boxes).tanh()


@pytest.mark.parametrize("route", ["torch.export", "onnx"])
def test_a_long_run_of_arithmetic_is_named_for_its_function(route):
    exported = torch.export.export(Decode(), (torch.rand(9, 4), torch.rand(9, 4)), strict=True)
    exported = torch.onnx.export(exported) if route == "onnx" else exported
    assert kernym.compile(exported).names == ["model_compute_decode_boxes_tanh"]
