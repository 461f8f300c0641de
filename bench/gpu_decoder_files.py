"""Writes a Llama in f16 with random weights, in the operators of onnxruntime-genai's model builder.

Every weight is a window into one file of random numbers, each at its own offset. So a model of
eight billion weights is written in a few seconds, and yet no two of its tensors are equal.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import command
import numpy as np
import onnx
from onnx import TensorProto, helper
from plain_models import DecoderSize

GROUP = 32
DATA = "weights.bin"
# The windows start this many bytes apart.
SHIFT = 4096
# How many steps follow each prompt, and how many prompts are timed.
STEPS, PROMPTS = 16, 4


class Writer:
    """`bits` is 16 for weights that are not quantised."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.data_bytes = 0
        # What one step reads of them.
        self.streamed_bytes = 0

    def weight(self, name: str, *shape: int, kind: int = TensorProto.FLOAT16) -> str:
        length = math.prod(shape) * (2 if kind == TensorProto.FLOAT16 else 1)
        place = {"location": DATA, "offset": len(self.weights) * SHIFT, "length": length}
        tensor = TensorProto(name=name, dims=shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data_bytes = max(self.data_bytes, len(self.weights) * SHIFT + length)
        self.weights.append(tensor)
        return name

    def constant(self, name: str, array: Any) -> str:
        self.weights.append(onnx.numpy_helper.from_array(array, name))
        return name

    def add(self, operator: str, layer: str, inputs: list[str], **attributes: Any) -> str:
        name = f"/{layer.replace('.', '/')}/{operator}"
        outputs = [name, *attributes.pop("more", [])]
        self.nodes.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        return name

    def linear(self, layer: str, x: str, depth: int, columns: int) -> str:
        self.streamed_bytes += depth * columns * self.bits // 8
        if self.bits == 16:
            return self.add("MatMul", layer, [x, self.weight(f"{layer}.weight", depth, columns)])
        groups = (columns, depth // GROUP)
        self.streamed_bytes += 2 * math.prod(groups)
        levels = self.weight(
            f"{layer}.levels", *groups, GROUP * self.bits // 8, kind=TensorProto.UINT8
        )
        operands = [x, levels, self.weight(f"{layer}.scales", *groups)]
        sizes = {"K": depth, "N": columns, "bits": self.bits, "block_size": GROUP}
        return self.add("MatMulNBits", layer, operands, domain="com.microsoft", **sizes)

    def norm(self, layer: str, x: str, width: int) -> str:
        operands = [x, self.constant(f"{layer}.weight", np.ones(width, np.float16))]
        return self.add("SimplifiedLayerNormalization", layer, operands, epsilon=1e-5)

    def layer(self, number: int, x: str, size: DecoderSize) -> str:
        name, width = f"layers.{number}", size.width
        normed = self.norm(f"{name}.input_layernorm", x, width)
        features = (size.heads + 2 * size.kv_heads) * size.head
        heads = self.linear(f"{name}.attn.qkv_proj", normed, width, features)
        past, present = (cache_names(it, number) for it in ("past", "present"))
        mixed = self.add(
            "GroupQueryAttention",
            f"{name}.attn",
            [heads, "", "", *past, "last", "total", "cos", "sin"],
            more=present,
            domain="com.microsoft",
            num_heads=size.heads,
            kv_num_heads=size.kv_heads,
            do_rotary=1,
        )
        x = self.add(
            "Add", f"{name}.attn", [x, self.linear(f"{name}.attn.o_proj", mixed, width, width)]
        )
        normed = self.norm(f"{name}.post_attention_layernorm", x, width)
        gate, up = (
            self.linear(f"{name}.mlp.{it}_proj", normed, width, size.hidden)
            for it in ("gate", "up")
        )
        silu = self.add(
            "Mul", f"{name}.mlp.act_fn", [gate, self.add("Sigmoid", f"{name}.mlp.act_fn", [gate])]
        )
        gated = self.add("Mul", f"{name}.mlp", [silu, up])
        return self.add(
            "Add",
            f"{name}.mlp",
            [x, self.linear(f"{name}.mlp.down_proj", gated, size.hidden, width)],
        )

    def lengths(self) -> None:
        """Makes GroupQueryAttention's two lengths from the mask."""
        for name, value in (("one", [1]), ("second", 1)):
            self.constant(name, np.array(value, np.int64))
        count = self.add("ReduceSum", "mask", ["attention_mask", "one"], keepdims=0)
        last = self.add("Sub", "mask", [count, "one"])
        total = self.add(
            "Gather", "mask", [self.add("Shape", "mask", ["attention_mask"]), "second"]
        )
        for wide, name in ((last, "last"), (total, "total")):
            self.nodes.append(helper.make_node("Cast", [wide], [name], to=TensorProto.INT32))


def cache_names(tense: str, layer: int) -> list[str]:
    return [f"{tense}.{layer}.key", f"{tense}.{layer}.value"]


def write(path: Path, size: DecoderSize, bits: int, capacity: int) -> int:
    """The model gives the last token's logits. Returns the bytes of its products' weights."""
    writer = Writer(bits)
    writer.lengths()
    for table in ("cos", "sin"):
        writer.weight(table, capacity, size.head // 2)
    table = writer.weight("embed_tokens.weight", size.vocabulary, size.width)
    x = writer.add("Gather", "embed_tokens", [table, "input_ids"])
    for number in range(size.layers):
        x = writer.layer(number, x, size)
    bounds = (("start", -1), ("end", 2**62))
    last = [writer.constant(name, np.array([at], np.int64)) for name, at in bounds]
    x = writer.add("Slice", "norm", [x, *last, "one"])
    logits = writer.linear(
        "lm_head", writer.norm("norm", x, size.width), size.width, size.vocabulary
    )

    def caches(tense: str, length: str) -> list[onnx.ValueInfoProto]:
        shape: list[str | int] = ["batch", size.kv_heads, length, size.head]
        names = (name for layer in range(size.layers) for name in cache_names(tense, layer))
        return [helper.make_tensor_value_info(it, TensorProto.FLOAT16, shape) for it in names]

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *caches("past", "past"),
    ]
    outputs = [
        helper.make_tensor_value_info(logits, TensorProto.FLOAT16, None),
        *caches("present", "total"),
    ]
    graph = helper.make_graph(writer.nodes, "llama", inputs, outputs, writer.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    path.write_bytes(
        helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    )
    # Halves of either sign from 2^-9 to 2^-7, with random fractions. As bytes they are levels.
    halves = np.frombuffer(np.random.default_rng(0).bytes(writer.data_bytes + 2 & ~1), np.uint16)
    (halves & 0x87FF | 0x1800).tofile(path.with_name(DATA))
    return writer.streamed_bytes


@dataclass(frozen=True)
class Step:
    """One token for each of `batch` sequences, which then have up to `context` positions."""

    size: DecoderSize
    batch: int
    context: int
    bits: int = 16

    def write(self, path: Path) -> int:
        """Returns the bytes that a step must read."""
        size, half = self.size, np.dtype(np.float16).itemsize
        cache = 2 * size.layers * self.batch * size.kv_heads * self.context * size.head * half
        return write(path, size, self.bits, self.context) + cache

    def median_us(self, path: Path) -> float:
        """Times the last steps of a real run, with the host's work for each new length."""
        counts = {"prompt": self.context - STEPS, "steps": STEPS, "runs": PROMPTS}
        options = [f"--{name}={count}" for name, count in counts.items()]
        options += ["--target=cuda", f"--dim=batch={self.batch}"]
        return float(command.kernym_json("bench", path, *options)["phases"][-1]["median_us"])
