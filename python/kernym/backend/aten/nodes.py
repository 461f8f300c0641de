"""Adds ONNX nodes to the graph that the exporter is building."""

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import ir
from torch.onnx._internal.exporter import _core, _tensors

HALVES = (torch.float16, torch.bfloat16)
PREDICATES = ("Equal", "Less", "Greater", "IsInf", "IsNaN")

# An ONNX value. Its `dtype` is always known; its `shape` is if an operator takes it as an argument.
Value = Any


def emit(kind: str, *inputs: Any, **attributes: Any) -> Value:
    """A number among the inputs gets the type of the first value, and a list is of int64."""
    values = [x for x in inputs[kind == "Where" :] if isinstance(x, ir.Value)]
    dtype = values[0].dtype if values else None

    def as_value(x: Any) -> Value:
        if isinstance(x, Sequence):
            return constant(list(x), torch.int64)
        return x if x is None or isinstance(x, ir.Value) else constant(x, torch_type(values[0]))

    tracer = _core.current_tracer
    assert tracer is not None
    result = _tensors.SymbolicTensor(tracer.opset)
    if dtype is not None:
        result.dtype = ir.DataType.BOOL if kind in PREDICATES else dtype
    named = ir.convenience.convert_attributes(
        {k: v for k, v in attributes.items() if v is not None}
    )
    tracer.nodes.append(ir.Node("", kind, list(map(as_value, inputs)), named, outputs=[result]))
    return result


def constant(data: Any, dtype: torch.dtype) -> Value:
    """A number, a list or a tensor. As in the exporter, a last axis holds a complex one's parts."""
    if not isinstance(data, torch.Tensor):
        data = torch.tensor(
            data, dtype=torch.float64 if type(data) is float else dtype, device="cpu"
        )
    data = data.to("cpu", dtype)
    tensor = _core.TorchTensor(torch.view_as_real(data) if dtype.is_complex else data)
    result = emit("Constant", value=tensor)
    result.dtype, result.shape = tensor.dtype, tensor.shape
    return result


def cast(x: Value, dtype: torch.dtype) -> Value:
    wanted = _core.torch_dtype_to_onnx_dtype(dtype)
    if x.dtype == wanted:
        return x
    result = emit("Cast", x, to=int(wanted))
    result.dtype, result.shape = wanted, x.shape
    return result


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if x.shape is not None and list(x.shape) == list(shape):
        return x
    result = emit("Reshape", x, shape, allowzero=1)
    result.shape = ir.Shape(shape)
    return result


def sizes(tensor: torch.Tensor) -> list[int]:
    """The shape that the tensor has in ONNX."""
    return [*tensor.shape, 2] if tensor.is_complex() else list(tensor.shape)


def torch_type(x: Value) -> torch.dtype:
    name = str(x.dtype.numpy())
    return getattr(torch, name)  # type: ignore[no-any-return]
