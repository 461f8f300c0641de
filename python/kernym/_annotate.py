"""Module paths as ranges in torch.profiler and NVTX, for a model that PyTorch runs eagerly.

The hooks are PyTorch's global ones. Hooks on the modules themselves would be copied and pickled
with them, and would turn off the fast path of nn.TransformerEncoderLayer.
"""

import contextlib
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from . import _provenance
from ._native import Error

# The attributes in which torch.compile, checkpointing and FSDP keep the module that they wrap.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_ROOT = "model"
# torch.compile guards on the hooks and their keys. With the new key that registering a hook takes,
# each `with` block would compile the model again. PyTorch's own keys count up from zero.
_HOOK_KEY = -1


class _Range:
    """A range that is open from its creation until `close`, which the same thread must call."""

    def __init__(self, name: str, has_nvtx: bool) -> None:
        self._has_nvtx = has_nvtx
        self._record: Any = None
        # This is also true under emit_nvtx, which makes an NVTX range of the record by itself.
        if torch.autograd._profiler_enabled():
            self._record = torch.profiler.record_function(name).__enter__()
        if has_nvtx:
            torch.cuda.nvtx.range_push(name)

    def close(self) -> None:
        if self._has_nvtx:
            torch.cuda.nvtx.range_pop()
        if self._record is not None:
            self._record.__exit__(None, None, None)


@dataclass
class _Calls(threading.local):
    """One thread's modules that are being called, outermost first."""

    stack: list[tuple[int, _Range]] = field(default_factory=list)
    # Autograd numbers its nodes in the order in which a thread makes them. The nodes from
    # `starts[i]` up to the next start were made by the module at `paths[i]`.
    starts: list[int] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)


class _Annotator:
    def __init__(self, root: nn.Module) -> None:
        # Holding the modules keeps their ids from being reused.
        self._modules = dict(root.named_modules())
        self._paths = {id(module): self._path(name) for name, module in self._modules.items()}
        self._has_nvtx = torch.version.cuda is not None
        self._calls = _Calls()
        self.is_active = True

    @property
    def paths(self) -> Iterable[str]:
        return self._paths.values()

    def _path(self, name: str) -> str:
        """The path without the parts that wrappers add."""
        parts = name.split(".")
        parallel = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        kept = [
            part
            for depth, part in enumerate(parts)
            if part not in _WRAPPED
            and not isinstance(self._modules.get(".".join(parts[:depth])), parallel)
        ]
        return ".".join(kept) or _ROOT

    def enter(self, module: nn.Module) -> None:
        if id(module) not in self._paths:
            return
        path = self._paths[id(module)]
        self._mark(path)
        self._calls.stack.append((id(module), _Range(f"module: {path}", self._has_nvtx)))

    def leave(self, module: nn.Module, output: object) -> None:
        if not self._is_open(module):
            return
        calls = self._calls
        # PyTorch skips this hook after a KeyboardInterrupt, so inner ranges may still be open.
        while True:
            key, range_ = calls.stack.pop()
            range_.close()
            if key == id(module):
                break
        if calls.stack:
            self._mark(self._paths[calls.stack[-1][0]])
        else:
            self._annotate_backward(output)
            calls.starts.clear()
            calls.paths.clear()

    def close(self) -> None:
        self.is_active = False
        while self._calls.stack:
            self._calls.stack.pop()[1].close()

    def _is_open(self, module: nn.Module) -> bool:
        return any(key == id(module) for key, _ in reversed(self._calls.stack))

    def _mark(self, path: str) -> None:
        self._calls.starts.append(torch.autograd._get_sequence_nr())
        self._calls.paths.append(path)

    def _annotate_backward(self, output: object) -> None:
        """Puts a range around each node that the outermost call has added to autograd's graph."""
        starts, paths = self._calls.starts, self._calls.paths
        made = range(starts[0], torch.autograd._get_sequence_nr())
        pending: list[Any] = [tensor.grad_fn for tensor in _tensors(output)] if made else []
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node._sequence_nr() in made:
                seen.add(node)
                self._annotate_node(node, paths[bisect_right(starts, node._sequence_nr()) - 1])
                pending.extend(source for source, _ in node.next_functions)

    def _annotate_node(self, node: Any, path: str) -> None:
        ranges: list[_Range] = []

        def before(*_: object) -> None:
            if self.is_active:
                ranges.append(_Range(f"backward: {path}", self._has_nvtx))

        def after(*_: object) -> None:
            while ranges:
                ranges.pop().close()

        node.register_prehook(before)
        node.register_hook(after)


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif is_dataclass(value):
        yield from _tensors([getattr(value, each.name, None) for each in fields(value)])


_annotators: list[_Annotator] = []
_annotators_lock = threading.Lock()


def _enter(module: nn.Module, _inputs: object) -> None:
    if not torch.compiler.is_compiling():
        for annotator in _annotators.copy():
            annotator.enter(module)


def _leave(module: nn.Module, _inputs: object, output: object) -> None:
    if not torch.compiler.is_compiling():
        for annotator in _annotators[::-1]:
            annotator.leave(module, output)


@contextlib.contextmanager
def _hooked(annotator: _Annotator) -> Iterator[None]:
    tables: list[tuple[dict[int, Any], object]] = [
        (hooks._global_forward_pre_hooks, _enter),
        (hooks._global_forward_hooks, _leave),
        (hooks._global_forward_hooks_always_called, True),
    ]
    with _annotators_lock:
        _annotators.append(annotator)
        for table, value in tables:
            table[_HOOK_KEY] = value
    try:
        yield
    finally:
        with _annotators_lock:
            _annotators.remove(annotator)
            if not _annotators:
                for table, _ in tables:
                    del table[_HOOK_KEY]
        annotator.close()


@contextlib.contextmanager
def annotate(module: nn.Module, *, inductor: bool = False) -> Iterator[None]:
    """Within the `with` block, each call of `module` or of a module inside it is a named range.

    The ranges are `module: PATH` in the forward pass and `backward: PATH` in the backward pass.
    They go to torch.profiler and to NVTX, and `kernym report` gives time by layer from them.
    Nothing is compiled, and the module is not changed.

    With `inductor=True`, the kernels of graphs that torch.compile compiles within the block get
    their layers too. Those graphs bypass Inductor's caches.
    """
    if not isinstance(module, nn.Module):
        raise Error(f"annotate takes a torch.nn.Module, not {type(module).__name__}")
    annotator = _Annotator(module)
    tracking = _provenance.tracking(annotator.paths) if inductor else contextlib.nullcontext()
    with tracking, _hooked(annotator):
        yield
