"""Writes nodes as the JSON that `compiler/src/aten/schema.rs` reads.

The compiler knows only dense, row-major tensors of real numbers. So a tensor with other strides is
a view of one, and a complex tensor has a last axis for its two parts.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._tensors import TYPES
from .formulas import SYMBOLIC, Formula, Unsupported, formula, hint
from .nodes import Node, Source, Value, mapped
from .util import names

_DTYPES = {getattr(torch, name): ours for ours, name in TYPES.items() if hasattr(torch, name)}
# These operators only move elements, so they work on pairs too, once their axes are renumbered.
_ON_PAIRS = names(
    """alias clone detach view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims expand
    permute t transpose.int slice.Tensor select.int cat flip index_select index.Tensor repeat
    _conj _neg_view view_as_real view_as_complex zeros zeros_like new_zeros
    empty.memory_format empty_like new_empty constant_pad_nd kernym.assign kernym.copy"""
)

# A source's layer, which call of that layer it is in, and its file and line.
Place = tuple[str, int, str | None, str | None]


def pair_shape(value: Value) -> list[Any]:
    return [*value.shape, 2] if value.dtype.is_complex else list(value.shape)


def type_name(dtype: torch.dtype) -> str:
    if dtype.to_real() not in _DTYPES or dtype == torch.complex32:
        raise Unsupported(f"kernym has no type for {dtype}")
    return _DTYPES[dtype.to_real()]


class Writer:
    """Builds one program. `number` turns each symbolic number into a formula or a plain one."""

    def __init__(self, place: Callable[[Source], Place], number: Callable[[Any], Any]) -> None:
        self._place, self._number = place, number
        self._numbers: dict[Value, int] = {}
        self._sources: dict[Source, int] = {}
        self._lists: dict[str, list[Any]] = {
            name: [] for name in ("inputs", "weights", "sources", "nodes", "outputs")
        }

    def input(self, name: str, value: Value) -> None:
        self._lists["inputs"].append({"name": name, "tensor": self._define(value)})

    def weight(self, value: Value) -> None:
        self._lists["weights"].append(self._define(value))

    def output(self, name: str, value: Value, updates: str | None = None) -> None:
        entry = {"name": name, "value": self._numbers[value], "updates": updates}
        self._lists["outputs"].append(entry)

    def node(self, node: Node) -> None:
        name, arguments = node.name, node.arguments
        if any(value.dtype.is_complex for value in (*node.operands, *node.results)):
            name, arguments = _for_pairs(node)
        self._lists["nodes"].append(
            {
                "op": name,
                "arguments": {key: mapped(x, self._argument) for key, x in arguments.items()},
                "results": [self._define(result) for result in node.results],
                "source": self._source(node.source),
            }
        )

    def text(self, dims: Mapping[str, Sequence[int]], on_gpu: bool, default: torch.dtype) -> str:
        settings = {"dims": dims, "on_gpu": on_gpu, "default_float": type_name(default)}
        return json.dumps(settings | self._lists)

    def _define(self, value: Value) -> dict[str, Any]:
        return {
            "value": self._numbers.setdefault(value, len(self._numbers)),
            "dtype": type_name(value.dtype),
            "shape": [self._argument(size) for size in pair_shape(value)],
        }

    def _source(self, source: Source) -> int:
        if source not in self._sources:
            self._sources[source] = len(self._sources)
            layer, call, location, function = self._place(source)
            entry = {"layer": layer, "call": call, "location": location, "function": function}
            self._lists["sources"].append({"name": source.node.name, "op": source.op} | entry)
        return self._sources[source]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return {"value": self._numbers[argument]}
        if isinstance(argument, (*SYMBOLIC, Formula)):
            argument = self._number(argument)
        if isinstance(argument, int | float | Formula):
            return _number(argument)
        if isinstance(argument, complex):
            raise Unsupported("it takes a complex number")
        # Types, devices and layouts show in the results.
        return argument if isinstance(argument, str) else None


def _number(number: Any) -> Any:
    if isinstance(number, Formula):
        if not number.operands:
            return {"dim": number.name}
        return {"apply": number.name, "to": [_number(operand) for operand in number.operands]}
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        raise Unsupported(f"{number} does not fit in 64 bits")
    return {"real": repr(float(number))} if isinstance(number, float) else number


def _for_pairs(node: Node) -> tuple[str, dict[str, Any]]:
    arguments, operands = dict(node.arguments), node.operands
    is_mixed = node.name in ("cat", "kernym.copy") and any(
        x.dtype != node.results[0].dtype for x in operands
    )
    if node.name not in _ON_PAIRS or is_mixed or arguments.get("value", 0) != 0:
        raise Unsupported(f"kernym has no definition of `{node.name}` for complex numbers")
    rank = max((len(operand.shape) for operand in operands), default=0)
    if rank == 0 and arguments.keys() & {"dim", "dims", "dim0"} and "squeeze" not in node.name:
        raise Unsupported("it takes an axis of a complex tensor that has none")
    for key in arguments.keys() & {"dim", "dims", "dim0", "dim1"}:
        arguments[key] = mapped(arguments[key], lambda axis: axis % max(rank, 1))
    last = {"repeats": 1, "starts": 0, "steps": 1} | (
        {"dims": rank} if node.name == "permute" else {}
    )
    for key in arguments.keys() & last:
        arguments[key] = [*arguments[key], last[key]]
    if "pad" in arguments:
        arguments["pad"] = [0, 0, *arguments["pad"]]
    if node.name == "t":
        return "transpose.int", arguments | {"dim0": 0, "dim1": max(rank - 1, 0)}
    return node.name, arguments


def refusal(node: Node) -> str | None:
    """Why the compiler cannot take `node` at the sizes that were traced, if it cannot."""
    if not _native.has_operator(node.name):
        return f"kernym has no definition of `{node.name}`"
    writer = Writer(lambda _: ("", 1, None, None), _checked_hint)
    try:
        for position, operand in enumerate(dict.fromkeys(node.operands)):
            writer.input(str(position), operand)
        # The source would keep equal nodes from sharing an answer.
        writer.node(Node(node.name, node.arguments, node.results, _anywhere()))
        on_gpu = any(result.device.type == "cuda" for result in node.results)
        return _refusal(writer.text({}, on_gpu, torch.get_default_dtype()))
    except Unsupported as error:
        return str(error)


def _checked_hint(number: Any) -> Any:
    """Raises if the number has no formula."""
    formula(number)
    return hint(number)


@functools.cache
def _anywhere() -> Source:
    return Source(torch.fx.Graph().placeholder("node"))


@functools.lru_cache(maxsize=4096)
def _refusal(text: str) -> str | None:
    return _native.refusal(text)


def capsule(tensor: torch.Tensor) -> object:
    """A weight's elements, in host memory and in row-major order."""
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return torch.utils.dlpack.to_dlpack(torch.view_as_real(dense) if dense.is_complex() else dense)
