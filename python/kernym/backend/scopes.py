"""Where in the user's model a graph is running.

After a graph break, dynamo's paths start from a local variable of whichever frame it resumed, and
every layer of the same class shares the graph. The stack knows the rest.
"""

import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx, nn
from torch._dynamo import eval_frame

from .nodes import Source
from .serialise import Place

_MODULE_CALL = nn.Module._call_impl.__code__
# The start of a source such as `L['self'].layers.0` or `G['models'][1].fc`.
_VARIABLE = re.compile(r"[LG]\['([^']*)'\]((?:\[[^]]*\])*)\.?")
_FRAME = re.compile(r'File "([^"]*)", line (\d+)(?:, in (\S+))?')


def running_module() -> nn.Module | None:
    """The innermost module that is being called. Every run asks, so this is kept quick."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _callers() -> Iterator[Any]:
    """The modules and the compiled functions that are being called, from the inside out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        elif frame.f_globals is vars(eval_frame) and "compile_wrapper" in frame.f_code.co_name:
            function = frame.f_locals["fn"]
            bound = getattr(function, "__self__", None)
            yield bound if isinstance(bound, nn.Module) else function
        frame = frame.f_back


def _unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


@dataclass
class Network:
    """What all the graphs of one model share."""

    # The symbols of each place that was compiled, in the order that they first ran.
    symbols: dict[Hashable, list[str]] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)

    def taken_before(self, place: Hashable) -> list[str]:
        """The symbols that `place` must avoid. Its own, from other shapes, it may use again."""
        return [s for other, symbols in self.symbols.items() if other != place for s in symbols]


_networks: WeakKeyDictionary[Any, Network] = WeakKeyDictionary()


class Position:
    """The running module, within the outermost one that holds it."""

    def __init__(self) -> None:
        callers = list(_callers())
        modules = [caller for caller in callers if isinstance(caller, nn.Module)]
        holders = [m for m in modules if any(inner is modules[0] for inner in m.modules())]
        root = holders[-1] if holders else nn.Module()
        self.paths = {id(module): _unwrapped(path) for path, module in root.named_modules()}
        self.path = self.paths[id(modules[0])] if modules else ""
        self.has_module = bool(modules)
        self.weight_names: dict[int, list[str]] = defaultdict(list)
        for named in (root.named_parameters, root.named_buffers):
            for name, weight in named(remove_duplicate=False):
                self.weight_names[id(weight)].append(_unwrapped(name))
        outermost = getattr(callers[-1], "_orig_mod", callers[-1]) if callers else None
        try:
            self.network = _networks.setdefault(outermost, Network())
        except TypeError:
            self.network = Network()


class Layers:
    """The module that each node is in, as dynamo first met the graph."""

    def __init__(self, graph: fx.Graph, weights: Sequence[Any]) -> None:
        here = Position()

        def known_path(key: str) -> str | None:
            identity = key.partition("@")[0]
            return here.paths.get(int(identity)) if identity.isdecimal() else None

        def innermost(stack: Mapping[str, Any]) -> tuple[str, str] | None:
            """A library may wrap a helper function in a module, which no model then holds."""
            entries = [(key, source) for key, (source, _) in stack.items()]
            for depth, (key, source) in reversed(list(enumerate(entries))):
                is_nested = depth > 0 or here.has_module
                is_child = depth > 0 and source.startswith(entries[0][1])
                if (
                    known_path(key) is not None
                    or is_child
                    or not (is_nested and source[:2] == "G[")
                ):
                    return key, source
            return None

        entries = {node: innermost(node.meta.get("nn_module_stack") or {}) for node in graph.nodes}
        found = (_VARIABLE.match(entry[1]) for entry in entries.values() if entry)
        has_one_root = len({match[0] for match in found if match}) <= 1

        def path(key: str, source: str) -> str:
            if (known := known_path(key)) is not None:
                return known
            # A function's module, or one that is no part of the running one.
            source = _VARIABLE.sub("" if has_one_root else r"\1\2.", source, count=1)
            return _unwrapped(".".join(re.findall(r"\w+", f"{here.path}.{source}")))

        self._owner = here.path
        keyed = {
            node: (path(*it), " ".join(it)) if it else (here.path, "")
            for node, it in entries.items()
        }
        self._places = numbered(keyed)
        self._first_weight = (
            next(iter(here.weight_names[id(weights[0])]), None) if weights else None
        )

    def at(self, here: Position, weights: Sequence[Any]) -> tuple[str, Callable[[Source], Place]]:
        """For a call that may be another layer's: that layer, and the place of each source."""
        old, new = self._owner, here.path
        names = here.weight_names[id(weights[0])] if weights else []
        if self._first_weight and names and _moved(self._first_weight, old, new) not in names:
            # The layer was entered by some method of its own, which the stack does not show.
            old, new = _heads(self._first_weight, names[0])
        moved = {
            node: (_moved(path, old, new), call) for node, (path, call) in self._places.items()
        }
        return new, functools.partial(place, moved)


def numbered(keyed: Mapping[fx.Node, tuple[str, str]]) -> dict[fx.Node, tuple[str, int]]:
    """Takes each node's module, with a key for the call that it is in. Gives the call's number."""
    calls: dict[str, dict[str, int]] = defaultdict(dict)
    for path, key in keyed.values():
        if key:
            calls[path].setdefault(key, len(calls[path]) + 1)
    return {node: (path, calls[path].get(key, 1)) for node, (path, key) in keyed.items()}


def place(layers: Mapping[fx.Node, tuple[str, int]], source: Source) -> Place:
    path, call = layers[source.node]
    frames = _FRAME.findall(source.node.meta.get("stack_trace") or "")[::-1]
    authors = [frame for frame in frames if "torch" not in frame[0].split(os.sep)]
    # Folders are dropped, so that the cache serves the same code wherever it is installed.
    places = ((f"{os.path.basename(file)}:{line}", name) for file, line, name in authors + frames)
    location, function = next(places, (None, None))
    return f"{path}.{source.inner}".strip("."), call, location, function


def _moved(path: str, old: str, new: str) -> str:
    if old and not f"{path}.".startswith(f"{old}."):
        return path
    return f"{new}.{path.removeprefix(old).lstrip('.')}".strip(".")


def _heads(first: str, second: str) -> tuple[str, str]:
    """Two paths, without the tail that they have in common."""
    a, b = first.split("."), second.split(".")
    while a and b and a[-1] == b[-1]:
        a.pop()
        b.pop()
    return ".".join(a), ".".join(b)
