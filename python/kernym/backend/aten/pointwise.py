"""Functions of single elements that the exporter gets wrong at the edges, or with extra steps.

Each takes the fake result, and then the operator's arguments. Its operands have one type.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .nodes import Value, cast, constant, emit, torch_type


def function(kind: str) -> Callable[..., Value]:
    return lambda _, *operands: emit(kind, *operands)


def rounding(kind: str) -> Callable[..., Value]:
    return lambda out, x: emit(kind, x) if out.is_floating_point() else x


def test(kind: str) -> Callable[..., Value]:
    """For NaN or infinity, which an integer never is."""
    return lambda _, x: emit(kind, x if torch_type(x).is_floating_point else cast(x, torch.float32))


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else emit("Mul", x, factor)


def add(out: Tensor, a: Value, b: Value, alpha: float = 1) -> Value:
    return emit("Or" if out.dtype == torch.bool else "Add", a, scaled(b, alpha))


def sub(_: Tensor, a: Value, b: Value, alpha: float = 1) -> Value:
    return emit("Sub", a, scaled(b, alpha))


def mul(out: Tensor, a: Value, b: Value) -> Value:
    return emit("And" if out.dtype == torch.bool else "Mul", a, b)


def trunc(out: Tensor, x: Value) -> Value:
    if not out.is_floating_point():
        return x
    return emit("Mul", emit("Floor", emit("Abs", x)), emit("Sign", x))


def _divisor(out: Tensor, b: Value) -> Value:
    """On the CPU, PyTorch refuses to divide an integer by zero. So does a look-up past an end."""
    if out.is_floating_point() or out.device.type != "cpu":
        return b
    position = emit("Where", emit("Equal", b, 0), constant(2, torch.int64), 0)
    return emit("Add", b, emit("Gather", constant([0, 0], out.dtype), position))


def _opposes(remainder: Value, b: Value) -> Value:
    """Whether a quotient that was truncated lies above the exact one."""
    signs_differ = emit("Xor", emit("Less", remainder, 0), emit("Less", b, 0))
    return emit("And", signs_differ, emit("Not", emit("Equal", remainder, 0)))


def fmod(out: Tensor, a: Value, b: Value) -> Value:
    return emit("Mod", a, _divisor(out, b), fmod=1)


def remainder(out: Tensor, a: Value, b: Value) -> Value:
    if not out.is_floating_point():
        return emit("Mod", a, _divisor(out, b))
    rest = fmod(out, a, b)
    return emit("Where", _opposes(rest, b), emit("Add", rest, b), rest)


def divide(out: Tensor, a: Value, b: Value, mode: str | None = None) -> Value:
    b = _divisor(out, b)
    if mode is None:
        return emit("Div", a, b)
    if mode == "trunc" or not out.dtype.is_signed:
        return trunc(out, emit("Div", a, b))
    if not out.is_floating_point():
        differ = emit("Equal", emit("Less", a, 0), emit("Greater", b, 0))
        is_above = emit("And", differ, cast(emit("Mod", a, b), torch.bool))
        return emit("Sub", emit("Div", a, b), cast(is_above, out.dtype))
    # The quotient may round up to a whole number, so Python and PyTorch start from the remainder.
    quotient, rest = emit("Div", a, b), fmod(out, a, b)
    near = emit("Sub", emit("Div", emit("Sub", a, rest), b), cast(_opposes(rest, b), out.dtype))
    whole = emit("Floor", near)
    whole = emit("Add", whole, cast(emit("Greater", emit("Sub", near, whole), 0.5), out.dtype))
    whole = emit("Where", emit("Equal", near, 0), emit("Mul", quotient, 0), whole)
    return emit("Where", emit("Equal", b, 0), quotient, whole)


def power(out: Tensor, x: Value, exponent: float) -> Value:
    """PyTorch takes a root for a half, which differs from a power at -0 and -inf."""
    if abs(exponent) != 0.5 or (out.dtype, out.device.type) == (torch.float16, "cpu"):
        return emit("Pow", x, exponent)
    return emit("Sqrt", x) if exponent > 0 else emit("Reciprocal", emit("Sqrt", x))


def logarithm(base: float) -> Callable[..., Value]:
    """In f32, the quotient would miss the whole number that a power of the base must give."""
    return lambda _, x: emit("Div", emit("Log", cast(x, torch.float64)), math.log(base))


def sign(out: Tensor, x: Value) -> Value:
    if out.is_floating_point():
        return emit("Where", emit("Greater", emit("Abs", x), 0), emit("Sign", x), 0)
    return x if out.dtype == torch.bool else emit("Sign", x)


def atan2(_: Tensor, y: Value, x: Value) -> Value:
    def unit(v: Value) -> Value:
        """1 or -1, by the sign that even a zero has."""
        return emit("Sign", emit("Add", v, emit("Reciprocal", v)))

    rise, run = emit("Abs", y), emit("Abs", x)
    # Two zeros have the slope 0, and two infinities the slope 1.
    slope = emit("Where", emit("Equal", rise, run), emit("Sign", rise), emit("Div", rise, run))
    angle = emit("Atan", slope)
    angle = emit("Where", emit("Less", unit(x), 0), emit("Sub", math.pi, angle), angle)
    return emit("Mul", angle, unit(y))


def round_to(_: Tensor, x: Value, decimals: int) -> Value:
    there, back = ("Mul", "Div") if decimals >= 0 else ("Div", "Mul")
    scale = 10.0 ** abs(decimals)
    return emit(back, emit("Round", emit(there, x, scale)), scale)


def elu(out: Tensor, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1 and (alpha == 1 or out.dtype != torch.float64):
        return scaled(emit("Elu", x, alpha=float(alpha)), scale)
    negative = scaled(emit("Expm1", scaled(x, input_scale)), alpha)
    return scaled(emit("Where", emit("Greater", x, 0), x, negative), scale)


def softplus(_: Tensor, x: Value, beta: float, threshold: float) -> Value:
    steep = scaled(x, beta)
    smooth = emit("Softplus", steep)
    smooth = smooth if beta == 1 else emit("Div", smooth, beta)
    return emit("Where", emit("Greater", steep, threshold), x, smooth)


def log_sigmoid(_: Tensor, x: Value) -> Value:
    return emit("Neg", emit("Softplus", emit("Neg", x)))


def convert(out: Tensor, x: Value, *_: Any) -> Value:
    """On the way to a short integer, PyTorch wraps a float where a cast would saturate."""
    if torch_type(x).is_floating_point and out.dtype in (torch.uint8, torch.int8, torch.int16):
        x = cast(x, torch.int64)
    return cast(x, out.dtype)
