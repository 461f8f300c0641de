"""Views, reductions, look-ups and layers that the exporter gets wrong for some arguments.

Each takes the fake result, and then the operator's arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..static import Unsupported
from .nodes import HALVES, Value, cast, constant, emit, reshape, sizes
from .pointwise import convert, scaled


def view(out: Tensor, x: Value, *_: Any) -> Value:
    return reshape(x, sizes(out))


def restride(out: Tensor, x: Value, *_: Any) -> Value:
    """A channels-last pool ends in this. It moves nothing, but its symbol says `gather`."""
    positions = torch.arange(out.numel(), device="cpu").view(out.shape)
    return emit("Gather", reshape(x, [out.numel()]), constant(positions, torch.int64))


def expand(out: Tensor, x: Value, *_: Any) -> Value:
    return x if list(x.shape) == sizes(out) else emit("Expand", x, sizes(out))


def broadcast(out: Tensor, x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    kept = dict(zip(axes, x.shape, strict=True))
    return expand(out, reshape(x, [kept.get(axis, 1) for axis in range(len(shape))]))


def copy(out: Tensor, _: Value, source: Value, *__: Any) -> Value:
    return expand(out, convert(out, source))


def filled(out: Tensor, number: complex) -> Value:
    return expand(out, constant(number, out.dtype))


def split(outs: Sequence[Tensor], x: Value, _: Any, axis: int) -> list[Value]:
    axis %= outs[0].dim()
    node = emit("Split", x, [out.shape[axis] for out in outs], axis=axis).producer()
    node.resize_outputs(len(outs))
    return list(node.outputs)


def diagonal(out: Tensor, x: Value, offset: int, first: int, second: int) -> Value:
    pair = [first % len(x.shape), second % len(x.shape)]
    rows, columns = (x.shape[axis] for axis in pair)
    moved = emit("Transpose", x, perm=[a for a in range(len(x.shape)) if a not in pair] + pair)
    start, step = max(offset, -offset * columns), columns + 1
    flat = reshape(moved, [*out.shape[:-1], rows * columns])
    return emit("Slice", flat, [start], [start + (out.shape[-1] - 1) * step + 1], [-1], [step])


def reduction(kind: str) -> Callable[..., Value]:
    def reduce(out: Tensor, x: Value, axes: Any = None, keep: Any = False, *_: Any) -> Value:
        # Without axes, the argument in their place is a type.
        axes = [axes] if isinstance(axes, int) else axes if isinstance(axes, list | tuple) else []
        return emit(kind, x, axes if len(x.shape) else [], keepdims=int(keep is True))

    return reduce


def _unsigned(indices: Value) -> Value:
    """ONNX counts a negative index from the end. This makes it out of range, as in PyTorch."""
    return cast(indices, torch.uint64)


def embedding(_: Tensor, table: Value, indices: Value, *__: Any) -> Value:
    return emit("Gather", table, _unsigned(indices))


def index_select(_: Tensor, x: Value, axis: int, indices: Value) -> Value:
    return emit("Gather", x, _unsigned(reshape(indices, [math.prod(indices.shape)])), axis=axis)


def gather(_: Tensor, x: Value, axis: int, indices: Value, *__: Any) -> Value:
    return emit("GatherElements", x, _unsigned(indices), axis=axis)


def one_hot(out: Tensor, indices: Value, _: int) -> Value:
    classes = constant(torch.arange(out.shape[-1], device="cpu"), torch.int64)
    checked = emit("Gather", classes, _unsigned(reshape(indices, [*indices.shape, 1])))
    return emit("Equal", checked, classes)


def scatter(
    out: Tensor,
    x: Value,
    axis: int,
    indices: Value,
    updates: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    shape, indices = list(indices.shape), _unsigned(indices)

    def uniform(number: float) -> Value:
        return emit("Expand", constant(number, out.dtype), shape)

    if isinstance(updates, int | float):
        updates = uniform(updates)
    elif list(updates.shape) != shape:
        updates = emit("Slice", updates, [0] * len(shape), shape)
    if not include_self:
        start = updates if reduce in ("amax", "amin") else uniform(int(reduce == "prod"))
        x = emit("ScatterElements", x, indices, start, axis=axis)
    kind = {None: None, "sum": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce]
    return emit("ScatterElements", x, indices, updates, axis=axis, reduction=kind)


def _put(out: Tensor, x: Value, axis: int, indices: Value, slices: Value, **how: str) -> Value:
    """Writes `slices` at `indices` along `axis`."""
    order = list(range(out.dim()))
    order[0], order[axis] = order[axis], 0
    x, slices = (emit("Transpose", v, perm=order) for v in (x, slices))
    indices = reshape(indices, [math.prod(indices.shape), 1])
    return emit("Transpose", emit("ScatterND", x, indices, slices, **how), perm=order)


def index_copy(out: Tensor, x: Value, axis: int, indices: Value, slices: Value) -> Value:
    return _put(out, x, axis, _unsigned(indices), slices)


def index_add(
    out: Tensor, x: Value, axis: int, indices: Value, terms: Value, alpha: float
) -> Value:
    return _put(out, x, axis, _unsigned(indices), scaled(terms, alpha), reduction="add")


def index_fill(out: Tensor, x: Value, axis: int, indices: Value, value: Value) -> Value:
    shape = list(out.shape)
    shape[axis] = math.prod(indices.shape)
    return _put(out, x, axis, indices, emit("Expand", value, shape))


def pad(out: Tensor, x: Value, amounts: Sequence[int], value: float | None) -> Value:
    amounts = [*amounts, *[0] * (2 * out.dim() - len(amounts))]
    before, after = amounts[-2::-2], amounts[-1::-2]
    result = emit("Pad", x, before + after, 0 if value is None else value)
    if not value and min(amounts) >= 0 and not any(before[:2] + after[:2]):
        result.meta["padding_of"] = x, before[2:] + after[2:]
    return result


def convolution(_: Tensor, x: Value, weights: Value, bias: Value, *geometry: Any) -> Value:
    strides, padding, dilations, is_transposed, output_padding, groups = geometry
    rank = len(weights.shape) - 2

    def each(given: Sequence[int]) -> list[int]:
        return list(given) * (rank // len(given))

    pads = 2 * each(padding)
    if "padding_of" in x.meta and not is_transposed:
        x, more = x.meta["padding_of"]
        pads = [own + added for own, added in zip(pads, more, strict=True)]
    return emit(
        "ConvTranspose" if is_transposed else "Conv",
        *[x, weights] if bias is None else [x, weights, bias],
        strides=each(strides),
        pads=pads,
        dilations=each(dilations),
        output_padding=each(output_padding) if is_transposed else None,
        group=groups,
    )


def attention(out: Tensor, query: Value, keys: Value, values: Value, *options: Any) -> Value:
    mask, _, is_causal, scale, shares_heads = options
    if shares_heads:
        keys, values = (_share_heads(x, query.shape[-3]) for x in (keys, values))
    rank, lengths = len(keys.shape), [query.shape[-2], keys.shape[-2]]
    keys = emit("Transpose", keys, perm=[*range(rank - 2), rank - 1, rank - 2])
    first, second = _factors(query.shape[-1] ** -0.5 if scale is None else scale, out.dtype)
    scores = emit("MatMul", emit("Mul", query, first), emit("Mul", keys, second))
    hidden = constant(-math.inf, out.dtype)
    if is_causal:
        scores = emit("Add", scores, emit("Trilu", emit("Expand", hidden, lengths), [1]))
    if mask is None:
        return emit("MatMul", emit("Softmax", scores, axis=-1), values)
    bias = mask if mask.dtype == query.dtype else emit("Where", mask, 0, hidden)
    scores = emit("Add", scores, bias)
    weights = emit("Softmax", scores, axis=-1)
    # A row in which every key is masked gives zeros.
    is_masked = emit("Equal", emit("ReduceMax", scores, [-1]), hidden)
    return emit("MatMul", emit("Where", is_masked, 0, weights), values)


def _share_heads(x: Value, heads: int) -> Value:
    *batch, own, length, width = x.shape
    if own == heads:
        return x
    single = reshape(x, [*batch, own, 1, length, width])
    return reshape(emit("Expand", single, [heads // own, 1, 1]), [*batch, heads, length, width])


def _factors(scale: float, dtype: torch.dtype) -> tuple[float, float]:
    """Two numbers of the type whose product is nearest to `scale`. One half alone is too coarse."""
    if dtype not in HALVES or scale == 0:
        return scale, 1
    firsts = torch.linspace(1, 2, 1024, dtype=torch.float64, device="cpu") * math.sqrt(abs(scale))
    firsts = firsts.to(dtype).double()
    seconds = (scale / firsts).to(dtype).double()
    best = (firsts * seconds - scale).abs().argmin()
    return float(firsts[best]), float(seconds[best])


def _resize(out: Tensor, x: Value, scales: Sequence[float] | None, **attributes: Any) -> Value:
    if scales is None:
        return emit("Resize", x, None, None, sizes(out), **attributes)
    return emit("Resize", x, None, constant([1, 1, *scales], torch.float32), **attributes)


def _sizes_follow(out: Tensor, x: Value, scales: Sequence[float]) -> bool:
    """ONNX works out sizes in f32, and PyTorch ignores the scale of an axis that keeps its size."""
    return all(
        int(torch.tensor(scale, dtype=torch.float32) * old) == new and (new != old or scale == 1)
        for old, new, scale in zip(x.shape[2:], out.shape[2:], scales, strict=True)
    )


def nearest(mode: str) -> Callable[..., Value]:
    """Which pixel is nearest depends on how PyTorch's kernel rounds, so it is asked."""

    def resize(out: Tensor, x: Value, size: Any, scales: Sequence[float] | None) -> Value:
        axes = range(2, out.dim())
        picks = [_picks(out, list(x.shape), axis, size, scales, mode) for axis in axes]

        def is_regular(axis: int, picked: Tensor) -> bool:
            scale = scales[axis - 2] if scales else out.shape[axis] / x.shape[axis]
            steps = torch.arange(len(picked), dtype=torch.float32, device="cpu")
            rounded, exact = steps / scale, steps.double() / scale + 1e-9
            return torch.equal(rounded.long(), picked) and torch.equal(exact.long(), picked)

        if all(map(is_regular, axes, picks)) and (not scales or _sizes_follow(out, x, scales)):
            mapping = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return _resize(out, x, scales, **mapping)
        for axis, picked in zip(axes, picks, strict=True):
            x = emit("Gather", x, constant(picked, torch.int64), axis=axis)
        return x

    return resize


def _picks(out: Tensor, shape: list[int], axis: int, size: Any, scales: Any, mode: str) -> Tensor:
    """The position along `axis` that PyTorch reads for each position of the result."""
    # The choice of kernel depends on the layout, and on whether there are more than 3 channels.
    shape[:2] = 1, min(shape[1], 4)
    dtype = torch.float64 if out.dtype == torch.float64 else torch.float32
    ramp = torch.empty(shape, dtype=dtype, device=out.device)
    if not out.is_contiguous():
        ramp = ramp.movedim(1, -1).contiguous().movedim(-1, 1)
    ramp.movedim(axis, -1).copy_(torch.arange(shape[axis], device=out.device))
    read = functional.interpolate(ramp, size, scales, mode).movedim(axis, -1)
    return read[(0,) * (read.dim() - 1)].long().cpu()


def interpolate(mode: str, antialias: bool = False) -> Callable[..., Value]:
    def resize(out: Tensor, x: Value, _: Any, align_corners: bool, scales: Any) -> Value:
        scales = None if align_corners else scales
        if (scales and not _sizes_follow(out, x, scales)) or (antialias and align_corners):
            raise Unsupported("ONNX has no Resize that samples where this one does")
        return _resize(
            out,
            x,
            scales,
            mode=mode,
            coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
            cubic_coeff_a=-0.5 if antialias else -0.75,
            antialias=int(antialias),
            exclude_outside=int(antialias),
        )

    return resize
