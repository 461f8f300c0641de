"""An ONNX decoder that keeps its key-value cache in place."""

import operator
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from . import _native, _tensors, _trace
from ._model import load, threads_per_worker
from ._source import request, source_of


class Decoder:
    """A model with the cache of one batch of sequences.

    Args:
        model: An ONNX model, in any form that `kernym.compile` takes.
        capacity: The most positions that the cache can hold, unless the model fixes that.
        cached: The inputs that the cache holds. By default, each one that some output extends.
        inputs: The values of inputs that decide a shape or a branch. The cache does not hold
            them, so each step takes them too.
        options: The keywords of `kernym.compile`, other than `dims`. With `target="cuda"`, the
            cache is in the GPU's memory.

    Raises:
        Error: The model or an option is refused, or the model has no cache.
    """

    def __init__(
        self,
        model: Any,
        capacity: int,
        *,
        cached: Iterable[str] | None = None,
        inputs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._source, self._options = source_of(model), {"threads": threads_per_worker(), **options}
        self._settings = _count(capacity, "the capacity"), None if cached is None else list(cached)
        self._cache, self._lock = _native.Cache(), threading.Lock()
        self._values = {name: _tensors.as_array(value) for name, value in (inputs or {}).items()}
        self._held: dict[str, Sequence[int]] = {}
        self._programs = [self._compile({})]
        self._types = {name: dtype for name, dtype, _, _ in self._programs[0].inputs}
        self._outputs = {name: dtype for name, dtype, _, _ in self._programs[0].outputs}

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs that `step` takes."""
        return [name for name in self._types if name not in self._held]

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs that `step` gives."""
        return list(self._outputs)

    @property
    def names(self) -> list[str]:
        """The kernels' symbols in launch order."""
        return self._programs[0].describe().names

    @property
    def length(self) -> int:
        """How many positions the cache holds."""
        with self._lock:
            return self._cache.length

    def explain(self, what: str | int | None = None) -> str:
        """Describes the kernels of a symbol, a layer or a source node; by default, all of them."""
        return self._programs[0].describe().explain(None if what is None else str(what))

    def step(self, /, **inputs: Any) -> Any:
        """Runs the model on new tokens, which join the cache. Gives its one output, or a tuple."""
        with self._lock:
            if inputs.keys() != set(names := self.inputs):
                raise _native.Error(f"a step takes the inputs {names}, not {list(inputs)}")
            given = {name: _tensors.as_array(inputs[name], self._types[name]) for name in names}
            read = [_tensors.capsule(name, x, self._types[name]) for name, x in given.items()]
            tensors = filter(_tensors.is_torch, given.values())
            like = max(tensors, key=_tensors.is_on_gpu, default=None)
            outputs: list[_tensors.Array] = []

            def allocate(shapes: Sequence[Sequence[int]]) -> list[Any]:
                types = zip(self._outputs.values(), shapes, strict=True)
                outputs.extend(_tensors.allocator(dtype, shape, like)() for dtype, shape in types)
                return [_tensors.capsule("", array) for array in outputs]

            stream = _tensors.stream_for_run(_tensors.gpu_of(given.values()))
            self._with_program(
                lambda program: self._cache.step(program, read, allocate, stream, _trace.running),
                given,
            )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def hold(self, /, **inputs: Any) -> None:
        """Keeps copies of these inputs until a reset, so that steps do not take them.

        It is for a cross-attention cache. They are reordered too, along their first axis.
        """
        if unknown := [name for name in inputs if name not in self._types]:
            raise _native.Error(f"the inputs are {list(self._types)}, and not {unknown}")
        with self._lock:
            for name, value in inputs.items():
                array = _tensors.as_array(value, self._types[name])
                capsule = _tensors.capsule(name, array, self._types[name])
                if _tensors.is_on_gpu(array):
                    sys.modules["torch"].cuda.current_stream(array.device).synchronize()
                self._cache.hold(self._programs[0], name, capsule)
                self._held[name] = array.shape

    def reset(self) -> None:
        """Empties the cache, and forgets the inputs that it holds. The batch may then change."""
        with self._lock:
            self._cache.reset()
            self._held.clear()

    def truncate(self, length: int) -> None:
        """Forgets the positions from `length` on."""
        with self._lock:
            self._cache.truncate(_count(length, "a length"))

    def reorder(self, sources: Iterable[int]) -> None:
        """Makes each sequence a copy of the one that `sources` names, as beam search needs."""
        numbers = [_count(source, "a sequence's number") for source in sources]
        with self._lock:
            self._cache.reorder(numbers)
            self._held = {name: (len(numbers), *shape[1:]) for name, shape in self._held.items()}

    def _with_program(
        self, step: Callable[[_native.Program], None], given: Mapping[str, _tensors.Array]
    ) -> None:
        """Calls `step` on the first program that suits the shapes, or else on a new one."""
        for program in self._programs:
            try:
                return step(program)
            except _native.SizeError as error:
                refusal = f"{error} (the cache holds {self._cache.length})"
        try:
            program = self._compile(self._held | {name: x.shape for name, x in given.items()})
        except _native.Error as error:
            cause = f"compiling for these shapes failed: {error}"
            raise _native.Error(f"{refusal}, and {cause}") from None
        try:
            step(program)
        except _native.SizeError:
            raise _native.Error(refusal) from None
        self._programs.append(program)

    def _compile(self, examples: Mapping[str, Sequence[int]]) -> _native.Program:
        asked = request(
            self._source, self._options, inputs=self._values, examples=examples, leaves_open=True
        )
        return load(asked.with_cache(*self._settings), self._options)


def _count(number: int, what: str) -> int:
    if operator.index(number) < 0:
        raise _native.Error(f"{what} cannot be {number}")
    return operator.index(number)
