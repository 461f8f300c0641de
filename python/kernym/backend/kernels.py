"""Compiles a stretch of nodes, and calls it on PyTorch's own memory."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import RecompileWarning, _native, _progress, _tensors, _trace
from .._source import request
from .._variants import LOADED_VARIANTS
from .formulas import Formula, Numbers, Unsupported, evaluate, formula, substitute, symbols
from .nodes import Node, Source, Value, mapped
from .partition import Stretch
from .serialise import Place, Writer, capsule, pair_shape
from .tape import inverse
from .util import picker, user_stack_level

# A greater integer is compiled in, as a float or a negative integer is.
MAX_SIZE = 2**31 - 1
# Each value of such a number takes a compile, so one that has more is left to PyTorch.
MAX_NUMBER_VARIANTS = 8

# The tensors of one call, by each value's slot.
Memory = list[Any]


@dataclass
class Context:
    """What the stretches of one graph, in one layer, are compiled with."""

    title: str
    place: Callable[[Source], Place]
    options: Mapping[str, object]
    # The least value that dynamo's guards let each symbol have.
    least: Mapping[str, int]
    default_float: torch.dtype
    # The arguments that are compiled in.
    frozen: set[Value]
    # The symbols that the rest of the model has, and those that this graph has taken.
    taken: Callable[[], list[str]]
    symbols: list[str]
    own: list[str] = field(default_factory=list)
    has_warned: bool = False


class Port:
    """How the kernels see a tensor: as a dense one that it is a view of."""

    def __init__(self, value: Value, is_argument: bool) -> None:
        # The strides of an argument are known only as far as dynamo's guards hold them.
        known = (lambda a, b: statically_known_true(a == b)) if is_argument else None
        self.value, self.order = value, value.memory_order(known)
        if self.order is None and not is_argument:
            # It is a view that only PyTorch can take, and that is copied for the kernels.
            self.order = list(range(len(value.shape)))
        if self.order is None:
            pairs = zip(value.shape, value.strides, strict=True)
            self.dense = value.another([1 + sum((length - 1) * step for length, step in pairs)])
            if value.dtype.is_complex:
                raise Unsupported("it reads a complex tensor that has gaps")
        elif self.order == sorted(self.order):
            self.dense = value
        else:
            self.dense = value.another([value.shape[axis] for axis in self.order])
        self.shape = [formula(size) for size in pair_shape(self.dense)]

    def entering(self, source: Source) -> list[Node]:
        if self.order is None:
            arguments = {"input": self.dense, "stride": self.value.strides}
            return [Node("as_strided", arguments, [self.value], source)]
        arguments = {"input": self.dense, "dims": inverse(self.order)}
        return (
            [] if self.dense is self.value else [Node("permute", arguments, [self.value], source)]
        )

    def leaving(self, source: Source) -> list[Node]:
        arguments = {"input": self.value, "dims": self.order}
        return (
            [] if self.dense is self.value else [Node("permute", arguments, [self.dense], source)]
        )


def allocator(value: Value) -> Callable[[Numbers], Callable[[], torch.Tensor]]:
    shape, strides = mapped([value.shape, value.strides], formula)

    def at(numbers: Numbers) -> Callable[[], torch.Tensor]:
        layout = [[evaluate(size, numbers) for size in sizes] for sizes in (shape, strides)]
        return functools.partial(
            torch.empty_strided, *layout, dtype=value.dtype, device=value.device
        )

    return at


class Kernels:
    """A stretch's programs. One serves every size, unless the compiler had to assume something."""

    def __init__(self, stretch: Stretch, slots: Mapping[Value, int], context: Context) -> None:
        self._stretch, self._slots, self._context = stretch, slots, context
        self._gpu = stretch.device.index if stretch.device.type == "cuda" else None
        self._weights = [x for x in stretch.inputs if x.constant or x in context.frozen]
        inputs = [x for x in stretch.inputs if not (x.constant or x in context.frozen)]
        self._inputs = [Port(value, is_argument=value.node is None) for value in inputs]
        self._outputs = [Port(value, is_argument=False) for value in stretch.outputs]
        self._allocators = [allocator(value) for value in stretch.outputs]
        used: dict[str, None] = {}
        self._write(lambda x: used.update(dict.fromkeys(symbols(formula(x)))) or 1, [])
        self._symbols = list(used)
        # By the numbers that were compiled in.
        self._programs: dict[str, list[_native.Program]] = {}
        self._reserved: list[str] | None = None

    def at(self, numbers: Numbers, memory: Memory) -> Callable[[Memory], None]:
        """What runs it at these sizes. `memory` has the weights, in case it has to be compiled."""
        fixed = {it: numbers[it] for it in self._symbols if not _is_size(numbers[it])}
        # A size that is no input's length is that of an empty input of its own.
        lengths = {size.name for port in self._inputs for size in port.shape if _is_symbol(size)}
        extra = [it for it in self._symbols if it not in fixed and it not in lengths]
        shapes = [[evaluate(size, numbers) for size in port.shape] for port in self._inputs]
        shapes += [[numbers[name], 0] for name in extra]
        places = [port.value.device.type == "cuda" for port in self._inputs]
        places += [self._gpu is not None] * (len(extra) + len(self._outputs))

        # A number's key is its text, since 0.0 equals -0.0 and NaN equals nothing.
        if repr(fixed) not in self._programs and len(self._programs) >= MAX_NUMBER_VARIANTS:
            raise Unsupported("it reads a Python number that keeps changing; pass a tensor")
        programs, refusal = self._programs.setdefault(repr(fixed), []), None
        for program in programs:
            try:
                return self._bind(_native.Call(program, shapes, places), numbers, len(extra))
            except _native.SizeError as error:
                refusal = refusal or str(error)
        programs[:] = [self._compile(fixed, extra, shapes, memory), *programs][:LOADED_VARIANTS]
        if refusal is not None and not self._context.has_warned:
            self._context.has_warned = True
            message = f"kernym compiled {self._context.title} again, because {refusal}"
            warnings.warn(message, RecompileWarning, stacklevel=user_stack_level())
        return self._bind(_native.Call(programs[0], shapes, places), numbers, len(extra))

    def _bind(self, call: _native.Call, numbers: Numbers, extra: int) -> Callable[[Memory], None]:
        shapes = [[evaluate(size, numbers) for size in port.shape] for port in self._outputs]
        if call.output_shapes != shapes:
            raise _native.InternalError(f"kernels give {call.output_shapes}, and not {shapes}")
        inputs = [self._slots[port.value] for port in self._inputs]
        outputs = [self._slots[port.value] for port in self._outputs]
        overwritten = list(zip(outputs, self._allocators, call.overwritten, strict=True))
        new = [(slot, allocate(numbers)) for slot, allocate, old in overwritten if old is None]
        reused = [(slot, inputs[old]) for slot, _, old in overwritten if old is not None]
        read, nowhere = picker([*inputs, *outputs]), [0] * extra
        gpu, address = self._gpu, torch.Tensor.data_ptr

        def run(memory: Memory) -> None:
            for slot, allocate in new:
                memory[slot] = allocate()
            for slot, old in reused:
                memory[slot] = memory[old]
            addresses = list(map(address, read(memory)))
            addresses[len(inputs) : len(inputs)] = nowhere
            call.run(addresses, _tensors.stream_for_run(gpu), _trace.running)

        return run

    def _compile(
        self, fixed: Numbers, extra: Sequence[str], shapes: Sequence[Any], memory: Memory
    ) -> _native.Program:
        context, device = self._context, self._stretch.device
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(f"it has a tensor on {device}; kernym uses the CPU and CUDA")
        options = {"threads": torch.get_num_threads(), "target": device.type, "gpu": self._gpu}
        if self._reserved is None:
            self._reserved = [*context.taken(), *context.own]
        with _progress.shown(f"compiling {context.title}"):
            writer = self._write(lambda x: substitute(formula(x), fixed), extra)
            dims = {
                it: [context.least.get(it, 0), MAX_SIZE] for it in self._symbols if it not in fixed
            }
            text = writer.text(dims, device.type == "cuda", context.default_float)
            tensors = (
                x.constant() if x.constant else memory[self._slots[x]] for x in self._weights
            )
            source = _native.Source.from_aten(text, list(map(capsule, tensors)), None)
            names = [*map(_input_name, range(len(self._inputs))), *extra]
            program = request(
                source,
                {**options, "device_asserts": True, **context.options},
                examples=dict(zip(names, shapes, strict=True)),
                reserved_symbols=self._reserved,
                leaves_open=True,
            ).load()
        for known in (context.own, context.symbols):
            known += [name for name in program.describe().names if name not in known]
        return program

    def _write(self, number: Callable[[Any], Any], extra: Sequence[str]) -> Writer:
        writer, nodes = Writer(self._context.place, number), self._stretch.nodes
        names = {port.value: _input_name(at) for at, port in enumerate(self._inputs)}
        first_readers = {x: node.source for node in reversed(nodes) for x in node.operands}
        for port in self._inputs:
            writer.input(names[port.value], port.dense)
        for name in extra:
            writer.input(name, Value(torch.bool, (Formula(name), 0), (0, 0), self._stretch.device))
        for weight in self._weights:
            writer.weight(weight)
        entering = [it for port in self._inputs for it in port.entering(first_readers[port.value])]
        for node in [*entering, *nodes]:
            writer.node(node)
        plain = {port.value for port in self._inputs if port.dense is port.value}
        for position, port in enumerate(self._outputs):
            assert port.value.node is not None
            for node in port.leaving(port.value.node.source):
                writer.node(node)
            old = self._stretch.updates.get(port.value)
            writer.output(f"output_{position}", port.dense, names[old] if old in plain else None)
        return writer


def _input_name(position: int) -> str:
    return f"input_{position}"


def _is_size(number: int | float) -> bool:
    return type(number) is int and 0 <= number <= MAX_SIZE


def _is_symbol(size: Any) -> bool:
    return isinstance(size, Formula) and not size.operands
