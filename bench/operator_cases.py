"""Models of one operator, or of a few around it, with random weights and inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    x: Array


def random(*shape: int, scale: float = 1.0) -> Array:
    values = np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)
    return values * np.float32(scale)


def case_of(
    nodes: Sequence[onnx.NodeProto],
    x: Array,
    weights: dict[str, Array],
    open_axes: Sequence[int] = (),
) -> Case:
    """The nodes read `x`, and the last one gives the outputs."""
    shape = [f"n{axis}" if axis in open_axes else n for axis, n in enumerate(x.shape)]
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return Case(onnx.shape_inference.infer_shapes(model), x)


def recurrent(
    op: str, steps: int, batch: int, width: int, directions: int = 1, is_open: bool = False
) -> Case:
    """The layer as PyTorch exports it. Its input is as wide as its state."""
    units = width * {"LSTM": 4, "GRU": 3}[op]
    attributes: dict[str, Any] = {"linear_before_reset": 1} if op == "GRU" else {}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    node = helper.make_node(op, ["x", "w", "r", "b"], ["y"], hidden_size=width, **attributes)
    w, r = random(2, directions, units, width, scale=width**-0.5)
    weights = {"w": w, "r": r, "b": random(directions, 2 * units, scale=0.1)}
    return case_of([node], random(steps, batch, width), weights, (0, 1) if is_open else ())


def conv_transpose(
    shape: Sequence[int],
    filters: int,
    kernel: int,
    stride: int,
    padding: int,
    dilation: int = 1,
    groups: int = 1,
    is_open: bool = False,
) -> Case:
    rank = len(shape) - 2
    node = helper.make_node(
        "ConvTranspose",
        ["x", "w", "b"],
        ["y"],
        strides=[stride] * rank,
        pads=[padding] * 2 * rank,
        dilations=[dilation] * rank,
        group=groups,
    )
    weights = {"w": random(shape[1], filters // groups, *[kernel] * rank), "b": random(filters)}
    return case_of([node], random(*shape), weights, range(2, len(shape)) if is_open else ())


def resize(
    mode: str, shape: Sequence[int], scale: float, is_between: bool = False, is_open: bool = False
) -> Case:
    """If it `is_between`, a 1 x 1 convolution comes before it and another after."""
    channels, rank = shape[1], len(shape) - 2
    weights = {"scales": np.array([1, 1] + [scale] * rank, np.float32)}
    source, result = ("wide", "resized") if is_between else ("x", "y")
    attributes: dict[str, Any] = {"mode": mode}
    if mode == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    nodes = [helper.make_node("Resize", [source, "", "scales"], [result], **attributes)]
    if is_between:
        weights |= {"w": random(channels, channels, *[1] * rank)}
        nodes.insert(0, helper.make_node("Conv", ["x", "w"], [source]))
        nodes.append(helper.make_node("Conv", [result, "w"], ["y"]))
    return case_of(nodes, random(*shape), weights, range(2, len(shape)) if is_open else ())


def top_k(count: int, rows: int, length: int, is_open: bool = False) -> Case:
    node = helper.make_node("TopK", ["x", "k"], ["values", "indices"])
    return case_of([node], random(rows, length), {"k": np.array([count])}, [1] if is_open else ())


def suppression(most: int, boxes: int, classes: int, share: float) -> Case:
    """`x` is the scores, of which a `share` passes the threshold. The boxes lie in 640 pixels."""
    places = np.random.default_rng(0).random((1, boxes, 4), np.float32)
    scores = random(1, classes, boxes)
    weights = {
        "boxes": (places * [640, 640, 100, 100] + [0, 0, 20, 20]).astype(np.float32),
        "most": np.array([most]),
        "overlap": np.array([0.5], np.float32),
        "least": np.quantile(scores, [1 - share]).astype(np.float32),
    }
    operands = ["boxes", "x", "most", "overlap", "least"]
    node = helper.make_node("NonMaxSuppression", operands, ["kept"], center_point_box=1)
    return case_of([node], scores, weights)


lstm, gru = partial(recurrent, "LSTM"), partial(recurrent, "GRU")
nearest, linear, cubic = (partial(resize, mode) for mode in ("nearest", "linear", "cubic"))

CASES: dict[str, Callable[[], Case]] = {
    "LSTM 256, batch 1": lambda: lstm(100, 1, 256),
    "LSTM 256, batch 16": lambda: lstm(100, 16, 256),
    "LSTM 256, batch 16, open": lambda: lstm(100, 16, 256, is_open=True),
    "LSTM 128, batch 64": lambda: lstm(50, 64, 128),
    "LSTM 512, batch 1": lambda: lstm(50, 1, 512),
    "LSTM 512, batch 16": lambda: lstm(50, 16, 512),
    "LSTM 256, batch 1, bidirectional": lambda: lstm(100, 1, 256, 2),
    "LSTM 200, batch 5, bidirectional": lambda: lstm(100, 5, 200, 2),
    "GRU 256, batch 1": lambda: gru(100, 1, 256),
    "GRU 256, batch 16": lambda: gru(100, 16, 256),
    "ConvTranspose 256 x 200, kernel 16, stride 8, open": lambda: conv_transpose(
        [1, 256, 200], 128, 16, 8, 4, is_open=True
    ),
    "ConvTranspose 256 x 400, kernel 11, stride 5": lambda: conv_transpose(
        [1, 256, 400], 128, 11, 5, 2
    ),
    "ConvTranspose 128 x 1,000, kernel 7, stride 3, open": lambda: conv_transpose(
        [1, 128, 1000], 64, 7, 3, 0, is_open=True
    ),
    "ConvTranspose 128 x 1,000, kernel 5, stride 2, dilation 3": lambda: conv_transpose(
        [1, 128, 1000], 128, 5, 2, 1, dilation=3
    ),
    "ConvTranspose 128 x 32 x 32, kernel 3, stride 2": lambda: conv_transpose(
        [1, 128, 32, 32], 64, 3, 2, 1
    ),
    "ConvTranspose 64 x 48 x 48, kernel 3, stride 2, dilation 2": lambda: conv_transpose(
        [1, 64, 48, 48], 64, 3, 2, 1, dilation=2
    ),
    "ConvTranspose 128 x 32 x 32, kernel 3, stride 2, 4 groups": lambda: conv_transpose(
        [1, 128, 32, 32], 128, 3, 2, 1, groups=4
    ),
    "ConvTranspose 512 x 300, kernel 3, stride 2, depthwise": lambda: conv_transpose(
        [1, 512, 300], 512, 3, 2, 1, groups=512
    ),
    "ConvTranspose 64 x 64 x 64, kernel 5, stride 2, 3 filters": lambda: conv_transpose(
        [1, 64, 64, 64], 3, 5, 2, 2
    ),
    "Resize 64 x 64 x 64 by 2, nearest": lambda: nearest([1, 64, 64, 64], 2),
    "Resize 64 x 64 x 64 by 2, nearest, open": lambda: nearest([1, 64, 64, 64], 2, is_open=True),
    "Resize 32 x 100 x 100 by 1.5, nearest": lambda: nearest([1, 32, 100, 100], 1.5),
    "Resize 64 x 64 x 64 by 2, linear": lambda: linear([1, 64, 64, 64], 2),
    "Resize 21 x 65 x 65 by 4, linear, open": lambda: linear([1, 21, 65, 65], 4, is_open=True),
    "Resize 3 x 720 x 1,280 by 0.375, linear": lambda: linear([1, 3, 720, 1280], 0.375),
    "Resize 3 x 224 x 224 by 2, cubic": lambda: cubic([1, 3, 224, 224], 2),
    "Resize 3 x 224 x 224 by 1.5, cubic, open": lambda: cubic([1, 3, 224, 224], 1.5, is_open=True),
    "Resize 64 x 64 x 64 by 2, nearest, between convolutions": lambda: nearest(
        [1, 64, 64, 64], 2, True
    ),
    "Resize 64 x 64 x 64 by 2, linear, between convolutions, open": lambda: linear(
        [1, 64, 64, 64], 2, True, True
    ),
    "TopK 10 of 50,000": lambda: top_k(10, 1, 50_000),
    "TopK 1,000 of 50,000": lambda: top_k(1000, 1, 50_000),
    "TopK 10 of 250,000": lambda: top_k(10, 1, 250_000),
    "TopK 1,000 of 250,000, open": lambda: top_k(1000, 1, 250_000, is_open=True),
    "TopK 50 of 50,000, 16 rows": lambda: top_k(50, 16, 50_000),
    "NMS 100 of 8,400, 80 classes, 0.3% pass": lambda: suppression(100, 8400, 80, 0.003),
    "NMS 100 of 8,400, 80 classes, 10% pass": lambda: suppression(100, 8400, 80, 0.1),
    "NMS 300 of 25,200": lambda: suppression(300, 25_200, 1, 1),
    "NMS all of 5,000": lambda: suppression(2**63 - 1, 5000, 1, 1),
}
