"""ONNX Runtime's fused operators give the same results in kernym as in ONNX Runtime."""

from functools import partial

import command
import models
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_harness import MICROSOFT, TARGETS, random, random_integers

BATCH, LENGTH, HEADS, WIDTH, PAST = 2, 7, 4, 16, 5
FEATURES = HEADS * WIDTH

pytestmark = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture
def check(harness):
    return partial(harness.check_node, domain=MICROSOFT)


def padding(kind, keys):
    flags = (np.arange(keys) < np.array([[keys], [keys - 3]])).astype(np.int32)
    return {
        "none": None,
        "ends": np.array([keys, keys - 3], np.int32),
        "spans": np.array([keys, keys - 1, 2, 0], np.int32),
        "keys": flags,
        "pairs": flags[:, None] * np.tri(LENGTH, keys, 2, np.int32),
    }[kind]


@pytest.mark.parametrize("mask", ["none", "ends", "spans", "keys", "pairs"])
def test_attention_with_each_kind_of_mask(check, mask):
    operands = {
        "x": random(BATCH, LENGTH, 24),
        "w": random(24, 2 * FEATURES + 32),
        "b": random(2 * FEATURES + 32),
        "mask": padding(mask, LENGTH),
        "past": None,
        "bias": random(1, HEADS, LENGTH, LENGTH),
    }
    sizes = [FEATURES, FEATURES, 32]
    check("Attention", operands, ["y"], ["w", "b"], num_heads=HEADS, qkv_hidden_sizes=sizes)


def test_unidirectional_attention_with_a_past(check):
    operands = {
        "x": random(BATCH, LENGTH, 24),
        "w": random(24, 3 * FEATURES),
        "b": random(3 * FEATURES),
        "mask": padding("keys", PAST + LENGTH),
        "past": random(2, BATCH, HEADS, PAST, WIDTH),
    }
    attributes = {"num_heads": HEADS, "unidirectional": 1, "scale": 0.1}
    check("Attention", operands, ["y", "present"], ["w", "b"], **attributes)


def test_quantised_attention(check):
    operands = {
        "x": random_integers(BATCH, LENGTH, 24),
        "w": random_integers(24, 3 * FEATURES),
        "b": random(3 * FEATURES),
        "x_scale": np.float32(0.01),
        "w_scale": (random(3 * FEATURES) + 2) / 500,
        "mask": padding("ends", LENGTH),
        "x_zero": np.uint8(120),
        "w_zero": random_integers(3 * FEATURES),
    }
    check("QAttention", operands, ["y"], ["w", "b", "w_scale", "w_zero"], num_heads=HEADS)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_past(check, unidirectional):
    query, keys, values = random(3, BATCH, LENGTH, FEATURES)
    past_keys, past_values = random(2, BATCH, HEADS, PAST, WIDTH)
    operands = {
        "query": query,
        "keys": keys,
        "values": values,
        "b": random(3 * FEATURES),
        "mask": padding("keys", PAST + LENGTH),
        "bias": random(BATCH, 1, LENGTH, PAST + LENGTH),
        "past_keys": past_keys,
        "past_values": past_values,
    }
    attributes = {"num_heads": HEADS, "unidirectional": unidirectional}
    check("MultiHeadAttention", operands, ["y", "all_keys", "all_values"], ["b"], **attributes)


@pytest.mark.parametrize("packed_count", [2, 3], ids=["keys and values", "all three"])
def test_multi_head_attention_with_packed_inputs(harness, packed_count):
    parts = random(3, BATCH, LENGTH, HEADS, WIDTH)
    separate = dict(zip("qkv", parts.reshape(3, BATCH, LENGTH, FEATURES), strict=True))
    packed = {"q": separate["q"]} if packed_count == 2 else {}
    packed["packed"] = np.stack(parts[-packed_count:], 3)
    attributes = {"domain": MICROSOFT, "num_heads": HEADS}
    harness.check_equivalent_node("MultiHeadAttention", packed, separate, ["y"], **attributes)


def test_cross_attention_to_a_cache(check):
    keys, values = random(2, BATCH, HEADS, 11, WIDTH)
    operands = {"query": random(BATCH, 1, FEATURES), "k": keys, "v": values, "b": None}
    check("MultiHeadAttention", operands, ["y"], num_heads=HEADS)


def angles(pairs):
    radians = np.outer(np.arange(32), 0.7 ** np.arange(pairs)).astype(np.float32)
    return {"cos": np.cos(radians), "sin": np.sin(radians)}


def decoder_operands(new_tokens, capacity, totals, packed=False):
    query, keys, values = (
        random(len(totals), new_tokens, heads * WIDTH) for heads in (HEADS, 2, 2)
    )
    values = values[..., ::-1].copy()
    if packed:
        query, keys, values = np.concatenate([query, keys, values], -1), None, None
    past_keys, past_values = random(2, len(totals), 2, capacity, WIDTH)
    return {
        "query": query,
        "keys": keys,
        "values": values,
        "past_keys": past_keys,
        "past_values": past_values,
        "last": np.array(totals, np.int32) - 1,
        "total": np.array(max(totals), np.int32),
        **angles(WIDTH // 2),
    }


def check_decoder(check, *operands, **attributes):
    outputs, constants = ["y", "all_keys", "all_values"], ["total", "cos", "sin"]
    attributes |= {"num_heads": HEADS, "kv_num_heads": 2, "do_rotary": 1}
    check("GroupQueryAttention", *operands, outputs, constants, **attributes)


@pytest.mark.parametrize(
    ("new_tokens", "capacity", "totals", "packed", "attributes"),
    [
        (LENGTH, 0, [LENGTH, LENGTH], False, {}),
        (LENGTH, 0, [LENGTH], True, {"local_window_size": 3, "rotary_interleaved": 1}),
        (1, PAST, [PAST + 1, PAST - 1], True, {"softcap": 0.5}),
        (3, PAST, [PAST + 3], False, {"scale": 0.4}),
        (1, 20, [9, 4], False, {"local_window_size": 5}),
    ],
    ids=["prompt", "window", "step", "second prompt", "spare capacity"],
)
def test_grouped_query_attention(check, new_tokens, capacity, totals, packed, attributes):
    check_decoder(check, decoder_operands(new_tokens, capacity, totals, packed), **attributes)


def test_layers_that_share_a_mask_keep_their_own_sources(harness):
    inputs = decoder_operands(1, PAST, [PAST + 1])
    constants = {name: inputs.pop(name) for name in ("total", "cos", "sin")}
    rest = ["keys", "values", "past_keys", "past_values", "last", "total"]
    nodes = [
        helper.make_node(
            "GroupQueryAttention",
            [query, *rest],
            [result],
            f"/{result}/GroupQueryAttention",
            domain=MICROSOFT,
            num_heads=HEADS,
            kv_num_heads=2,
        )
        for query, result in [("query", "first"), ("first", "second")]
    ]
    path = harness.save(nodes, inputs, ["second"], constants)
    found = command.kernym_json("explain", path, "second", "--target", harness.target)["kernels"]
    assert [kernel["layer"] for kernel in found if "attention" in kernel["node"]] == ["second"]


def test_attention_with_a_soft_cap_is_one_kernel(harness):
    inputs = decoder_operands(1, PAST, [PAST + 1])
    constants = {name: inputs.pop(name) for name in ("total", "cos", "sin")}
    operands = ["query", "keys", "values", "past_keys", "past_values", "last", "total"]
    attributes = {"num_heads": HEADS, "kv_num_heads": 2, "softcap": 0.5}
    node = helper.make_node("GroupQueryAttention", operands, ["y"], domain=MICROSOFT, **attributes)
    symbols = command.symbols(harness.save([node], inputs, ["y"], constants))
    assert sum(symbol.endswith("_compute_attention") for symbol in symbols) == 1
    assert not any("softmax" in symbol or "matmul" in symbol for symbol in symbols)


each_stage = pytest.mark.parametrize(
    ("new_tokens", "capacity", "totals"),
    [(LENGTH, 0, [LENGTH] * 2), (1, 0, [1, 1]), (1, PAST, [6, 4]), (3, PAST, [8]), (1, 20, [9, 4])],
    ids=["prompt", "prompt of one token", "step", "second prompt", "spare capacity"],
)


@each_stage
def test_grouped_query_attention_at_given_positions(check, new_tokens, capacity, totals):
    positions = random_integers(len(totals), new_tokens).astype(np.int64) % 20
    check_decoder(check, decoder_operands(new_tokens, capacity, totals) | {"positions": positions})


@each_stage
@pytest.mark.parametrize("softcap", [0.0, 0.5])
def test_grouped_query_attention_with_a_bias(check, new_tokens, capacity, totals, softcap):
    extra = {"positions": None, "bias": random(1, HEADS, new_tokens, max(totals)) * 3}
    check_decoder(check, decoder_operands(new_tokens, capacity, totals) | extra, softcap=softcap)


def normalise_heads(x, weights, epsilon):
    heads = x.reshape(-1, WIDTH)
    return (heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon) * weights).reshape(x.shape)


def test_grouped_query_attention_with_normalised_heads(harness):
    plain, (q_norm, k_norm) = decoder_operands(3, PAST, [8]), random(2, WIDTH) + 2
    skipped = dict.fromkeys(["positions", "bias", "sink", "k_scale", "v_scale"])
    operands = plain | skipped | {"q_norm": q_norm, "k_norm": k_norm}
    normalised = plain | {
        "query": normalise_heads(plain["query"], q_norm, 0.1),
        "keys": normalise_heads(plain["keys"], k_norm, 0.5),
    }
    check = partial(harness.check_equivalent_node, domain=MICROSOFT)
    epsilons = {"qk_norm_epsilon": 0.1, "k_norm_epsilon": 0.5}
    check_decoder(check, operands, normalised, kernym_attributes=epsilons)


def test_a_sequence_longer_than_its_cache_is_an_error(harness, target):
    inputs = decoder_operands(1, PAST, [PAST + 1]) | {"last": np.array([PAST + 1], np.int32)}
    heads = {"num_heads": HEADS, "kv_num_heads": 2}
    node = helper.make_node("GroupQueryAttention", list(inputs), ["y"], domain=MICROSOFT, **heads)
    path = harness.save([node], inputs, ["y"], {})
    with pytest.raises(Exception, match="the length of a sequence"):
        command.run(path, inputs, "--target", target)


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((BATCH, LENGTH, FEATURES), [3], 8, {}),
        ((BATCH, HEADS, 3, WIDTH), [[4, 0, 9], [1, 2, 31]], 8, {"interleaved": 1}),
        ((1, 2, FEATURES), [[5, 6]], 3, {"num_heads": HEADS, "rotary_embedding_dim": 6}),
    ],
    ids=["offset", "heads first", "partial"],
)
def test_rotary_embeddings(check, shape, positions, pairs, attributes):
    operands = {"x": random(*shape), "positions": np.array(positions), **angles(pairs)}
    check("RotaryEmbedding", operands, ["y"], ["cos", "sin"], **attributes)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, "none"), (4, "packed"), (4, "float"), (8, "packed"), (2, "none")]
)
def test_matmul_with_low_bit_weights(check, bits, zeros):
    depth, columns, blocks = 72, 19, 3
    operands = {
        "x": random(BATCH, 3, depth),
        "w": random_integers(columns, blocks, 32 * bits // 8),
        "scales": random(columns * blocks),
        "zeros": {
            "none": None,
            "packed": random_integers(columns * -(-blocks * bits // 8)),
            "float": random(columns * blocks) + 7,
        }[zeros],
        "groups": None,
        "b": random(columns),
    }
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    check("MatMulNBits", operands, ["y"], ["w", "scales", "zeros", "b"], **sizes)


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_gather_from_a_low_bit_table(check, bits, has_zeros):
    operands = {
        "table": random_integers(50, 64 * bits // 8),
        "ids": np.array([[3, 49, 0], [-1, 7, 7]]),
        "scales": random(50, 4),
        "zeros": random_integers(50, 4 * bits // 8) if has_zeros else None,
    }
    constants = ["table", "scales", "zeros"]
    check("GatherBlockQuantized", operands, ["y"], constants, bits=bits, block_size=16)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("Clip", [-0.5, 1.0]), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.3, 0.4])],
)
def test_a_convolution_with_its_activation(check, activation, parameters):
    operands = {"x": random(1, 3, 9, 9), "w": random(5, 3, 3, 3), "b": random(5)}
    operands["sum"] = random(1, 5, 7, 7)
    fused = {"activation": activation, "activation_params": parameters}
    check("FusedConv", operands, ["y"], ["w", "b"], **fused)


def test_fused_products(check):
    operands = {"a": random(5, 9), "b": random(7, 9), "c": random(7)}
    fused = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    check("FusedGemm", operands, ["y"], ["b"], transB=1, alpha=0.5, **fused)
    operands = {"a": random(5, 2, 3, 9), "b": random(2, 3, 7, 9)}
    check("FusedMatMul", operands, ["y"], transBatchA=1, transB=1, alpha=0.5)


@pytest.mark.parametrize("operator", ["Gelu", "QuickGelu"])
def test_activations(check, operator):
    check(operator, {"x": random(3, 19) * 4}, ["y"])


def test_skip_norms(check):
    x, skip = random(2, BATCH, LENGTH, 19)
    scale, shift, bias = random(3, 19)
    operands = {"x": x, "skip": skip, "scale": scale}
    check("SkipSimplifiedLayerNormalization", operands, ["y", "", "", "sum"], epsilon=1e-5)
    check("SkipLayerNormalization", operands | {"shift": shift, "bias": bias}, ["y"], epsilon=1e-5)


def test_embeddings_with_their_norm(check):
    ids = random_integers(BATCH, LENGTH).astype(np.int32)
    operands = {"ids": ids, "segments": ids % 2, "words": random(256, 19)}
    operands |= {"positions": random(9, 19), "kinds": random(2, 19), "scale": random(19)}
    operands |= {"shift": -random(19), "mask": padding("keys", LENGTH)}
    check("EmbedLayerNormalization", operands, ["y", "lengths", "sum"], epsilon=1e-5)


@pytest.mark.parametrize("operator", ["BiasGelu", "FastGelu"])
def test_activations_with_a_bias(check, operator):
    check(operator, {"x": random(3, 19) * 4, "b": random(19)}, ["y"])


@pytest.mark.parametrize("model", ["minilm-hub", "distilgpt2-short-legacy"], indirect=True)
def test_a_model_that_the_transformer_optimiser_fused(harness, model):
    from onnxruntime.transformers.optimizer import optimize_model

    kind = "gpt2" if "gpt2" in model.stem else "bert"
    path = harness.folder / "fused.onnx"
    optimize_model(str(model), kind, opt_level=0).save_model_to_file(str(path))
    assert any(node.domain == MICROSOFT for node in onnx.load(path).graph.node)
    harness.check_file(path, models.inputs(model.stem))


@pytest.mark.parametrize("model", ["minilm-hub", "mobilenetv3-legacy"], indirect=True)
def test_a_model_that_a_session_optimised(harness, model):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    path = harness.folder / "optimised.onnx"
    settings.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model, settings)
    assert any(node.domain == MICROSOFT for node in onnx.load(path).graph.node)
    harness.check_file(path, models.inputs(model.stem))
