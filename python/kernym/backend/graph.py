"""One of dynamo's graphs, compiled for each module, set of weights and shape that it meets."""

import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from .. import FallbackWarning, _native
from .._model import LOADED_SHAPES
from . import partition
from .export import Compiler, reason
from .scopes import Layers, Network, Position, running_module
from .static import Unsupported, is_number_in_a_tensor, specialize

# A weight that is new in this many calls in a row is an input in all but name.
RESTLESS_CALLS = 2
# Each value of a Python number takes a compile, so one that has more is left to PyTorch.
VALUES_OF_NUMBERS = 8
# Above `_fall_back`, `_compile`, `_admit`, `run` and dynamo's wrapper.
USERS_FRAME = 6

# The weights' stamp, the other tensors' shapes, and the numbers.
Key = tuple[Hashable, Hashable, Hashable]

_version = operator.attrgetter("_version")
# Neither the exporter nor the tables of symbols may be used by two threads at once.
_compiling = threading.RLock()


def _stamp(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Changes when a weight is replaced or written to."""
    try:
        return (*map(torch.Tensor.data_ptr, weights), *map(_version, weights))
    except RuntimeError:
        # Tensors that were made under inference mode count no versions.
        versions = (0 if weight.is_inference() else weight._version for weight in weights)
        return (*map(torch.Tensor.data_ptr, weights), *versions)


def _number(argument: Any) -> Hashable:
    return argument.item() if isinstance(argument, torch.Tensor) else argument


class Entry:
    """A compiled callable, and the weights that are in it."""

    def __init__(self, run: Callable[..., Any], weights: Mapping[int, torch.Tensor]) -> None:
        self.run, self.calls = run, 0
        # Holding the memory keeps another tensor from getting the same stamp.
        self._weights = {
            position: (weakref.ref(weight), _stamp([weight]), weight.untyped_storage())
            for position, weight in weights.items()
        }

    def changed(self) -> set[int]:
        """The positions of the weights that are gone, or are not what they were."""
        now = ((position, ref(), stamp) for position, (ref, stamp, _) in self._weights.items())
        return {at for at, weight, stamp in now if weight is None or _stamp([weight]) != stamp}


@dataclass
class Instance:
    """The graph's state for one module."""

    # The positions of the arguments that are compiled in.
    weights: list[int]
    entries: dict[Key, Entry] = field(default_factory=dict)
    restless_calls: int = 0


class Graph:
    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        options: Mapping[str, object],
        strict: bool,
    ) -> None:
        self._module, self._options, self._strict = module, options, strict
        self._weights: list[int] = []
        self._tensors: list[int] = []
        self._numbers: list[int] = []
        placeholders = module.graph.find_nodes(op="placeholder", sort=False)
        for position, (node, example) in enumerate(zip(placeholders, examples, strict=True)):
            if is_number_in_a_tensor(node) or isinstance(example, torch.SymInt | torch.SymFloat):
                self._numbers.append(position)
            elif type(example) is nn.Parameter or (
                type(example) is torch.Tensor and "_buffers_" in node.name
            ):
                self._weights.append(position)
            elif isinstance(example, torch.Tensor):
                self._tensors.append(position)
        self._layers = Layers(module.graph, [examples[position] for position in self._weights])
        # Dynamo makes a new graph of the same code for new shapes. That one keeps the symbols.
        code = InstructionTranslator.current_tx().f_code
        self._code = code.co_filename, code.co_name, code.co_firstlineno, code.co_code
        self._instances: weakref.WeakKeyDictionary[Any, Instance] = weakref.WeakKeyDictionary()

    def run(self, *arguments: Any) -> Any:
        module = running_module()
        owner = self if module is None else module
        instance = self._instances.get(owner)
        if instance is None:
            instance = self._instances[owner] = Instance(list(self._weights))
        entry = instance.entries.get(self._key(instance, arguments))
        if entry is None:
            with _compiling:
                entry = self._admit(instance, arguments)
        entry.calls += 1
        return entry.run(*arguments)

    def _key(self, instance: Instance, arguments: Sequence[Any]) -> Key:
        """Dynamo's guards have checked types, devices, strides and modes."""
        return (
            _stamp([arguments[position] for position in instance.weights]),
            tuple([arguments[position].shape for position in self._tensors]),
            tuple([_number(arguments[position]) for position in self._numbers]),
        )

    def _admit(self, instance: Instance, arguments: Sequence[Any]) -> Entry:
        entries = instance.entries
        if entry := entries.get(self._key(instance, arguments)):
            return entry
        stale = {key: changed for key, entry in entries.items() if (changed := entry.changed())}
        used_once = [changed for key, changed in stale.items() if entries.pop(key).calls == 1]
        instance.restless_calls = instance.restless_calls + 1 if used_once else 0
        if instance.restless_calls >= RESTLESS_CALLS:
            instance.weights = [at for at in instance.weights if at not in used_once[-1]]
            entries.clear()
        if len(entries) >= LOADED_SHAPES:
            del entries[next(iter(entries))]
        weights = {position: arguments[position] for position in instance.weights}
        key = self._key(instance, arguments)
        variants = sum(other[:2] == key[:2] for other in entries)
        entries[key] = Entry(self._compile(arguments, instance.weights, variants), weights)
        return entries[key]

    def _compile(
        self, arguments: Sequence[Any], weights: Sequence[int], variants: int
    ) -> Callable[..., Any]:
        """`variants` says for how many other numbers the same shapes have been compiled."""
        here = Position()
        path, layers = self._layers.at(here, [arguments[position] for position in self._weights])
        place = self._code, path
        compiler = Compiler(self._options, here.network.taken_before(place))
        whole = f"the graph of {path or 'the root module'}"
        try:
            if variants >= VALUES_OF_NUMBERS:
                raise Unsupported("it reads a Python number that keeps changing; pass a tensor")
            static = specialize(self._module, arguments, weights, layers)
        except Exception as error:
            self._fall_back(here.network, [f"{whole}: {reason(error)}"], error)
            return self._module.forward
        try:
            run = compiler.compile(static)
        except Exception as error:
            refused = partition.refused_operators(static, compiler)
            lines, run = partition.describe(refused), self._module.forward
            try:
                if not refused:
                    raise error
                if not self._strict:
                    run = partition.around(static, refused, compiler)
            except Exception as last:
                lines.append(f"{whole}: {reason(last)}")
            self._fall_back(here.network, lines, error)
        known = here.network.symbols[place]
        known += [symbol for symbol in compiler.symbols if symbol not in known]
        return run

    def _fall_back(self, network: Network, lines: Sequence[str], cause: Exception) -> None:
        """Each line is a place and a reason. A model is warned of each reason once."""
        if self._strict:
            raise _native.Error("kernym cannot compile " + "; ".join(lines)) from cause
        reasons = {line.partition(": ")[2] for line in lines}
        if not reasons <= network.warned:
            network.warned |= reasons
            message = "kernym leaves to PyTorch " + "; ".join(lines)
            warnings.warn(message, FallbackWarning, stacklevel=USERS_FRAME)
