"""Models that are called like functions."""

import contextlib
import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from . import _native, _progress, _tensors, _trace
from ._runner import Runner, Shapes
from ._source import Dims, request, source_of
from ._tensors import Array
from ._variants import Variant, Variants

# A call at shapes that are remembered is some microseconds quicker.
REMEMBERED_SHAPES = 64


@dataclass
class Sized:
    """A model at one set of shapes."""

    variant: Variant
    runner: Runner
    input_shapes: Shapes

    @cached_property
    def description(self) -> _native.Description:
        return self.variant.program.describe(self.input_shapes)


@dataclass
class NotCalled:
    """A model before its first call."""

    opened: _native.Opened

    @cached_property
    def description(self) -> _native.Description:
        return self.opened.describe()


class Model:
    """What `compile` returns. Any number of threads may call it at once."""

    def __init__(
        self,
        source: _native.Source,
        options: Mapping[str, object],
        dims: Dims | None,
        inputs: Mapping[str, Array],
    ) -> None:
        self._source = source
        first = _options_for(options, _tensors.gpu_of(inputs.values()))
        # Tuning waits until the model is called.
        first.update(tune=False)
        opened = request(source, first, dims=dims, inputs=inputs, leaves_open=True).open()
        self._types, self._outputs = dict(opened.inputs), opened.outputs
        self._inputs = list(self._types)
        # A size in `dims` is only for describing the model, but a range binds every call.
        ranges = _native.ranges_in(dims)
        self._variants = Variants(self._inputs, partial(_load, source, options, ranges))
        # The inputs whose values decide a shape, and so are compiled in.
        self._fixed: list[str] = []
        self._sized: dict[Hashable, Sized] = {}
        self._latest: Sized | NotCalled = NotCalled(opened)
        _models.add(self)

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs, in the order of positional arguments."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs, in the order of the results."""
        return list(self._outputs)

    @property
    def names(self) -> list[str]:
        """The kernels' symbols in launch order, for the shapes of the latest call."""
        return self._latest.description.names

    def explain(self, what: str | int | None = None) -> str:
        """Describes the kernels of a symbol, a layer or a source node; by default, all of them."""
        return self._latest.description.explain(None if what is None else str(what))

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        """Runs the model, compiling it first if no earlier call had sizes that suit it.

        Gives its one output, or else a tuple. They are PyTorch tensors if any input is one.
        It computes no gradients, so it refuses a tensor that requires them while they are on.
        """
        given = self._bind(arguments, named)
        tensors = [array for array in given.values() if _tensors.is_torch(array)]
        for tensor in tensors:
            if tensor.requires_grad:
                _check_no_gradients(given)
        if _trace.running is not None and self._source.files is not None:
            _trace.model_files.add(self._source.files)
        like = max(tensors, key=_tensors.is_on_gpu, default=None)
        gpu = like.device.index if like is not None and like.is_cuda else None
        sized = self._sized.get(self._key(given, like)) or self._resize(given, like, gpu, {})
        refused: dict[Variant, str] = {}
        while True:
            sized.variant.last_call, self._latest = next(self._variants.clock), sized
            try:
                outputs = sized.runner([given[name] for name in self._inputs], gpu)
                break
            except _native.SizeError as error:
                # The values of an input break what was assumed about the sizes that they give.
                refused[sized.variant] = str(error)
            sized = self._resize(given, like, gpu, refused)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.inputs), ", ".join(self.outputs)
        return f"<kernym.Model ({inputs}) -> ({outputs}), {len(self.names)} kernels>"

    def _bind(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Array]:
        if len(arguments) == 1 and isinstance(arguments[0], Mapping):
            return self._bind((), {**arguments[0], **named})
        if len(arguments) > len(self._inputs):
            raise _native.Error(f"{len(arguments)} inputs were given for {_quoted(self._inputs)}")
        given = dict(zip(self._inputs, arguments, strict=False))
        for name in named:
            if name in given:
                raise _native.Error(f'input "{name}" is given twice')
        given.update(named)
        types = self._types
        return {name: _tensors.as_array(value, types.get(name)) for name, value in given.items()}

    def _key(self, given: Mapping[str, Array], like: Array) -> Hashable:
        shapes = frozenset([(name, array.shape) for name, array in given.items()])
        values = [_tensors.contents(given[name]) for name in self._fixed if name in given]
        return shapes, None if like is None else like.device, *values

    def _resize(
        self,
        given: Mapping[str, Array],
        like: Array,
        gpu: int | None,
        refused: Mapping[Variant, str],
    ) -> Sized:
        if missing := [name for name in self._inputs if name not in given]:
            raise _native.Error(f"missing inputs: {_quoted(missing)}")
        for name in given.keys() - self._inputs:
            known = _quoted(self._inputs)
            raise _native.Error(f'the model has no input "{name}"; its inputs are {known}')
        before = self._variants.loaded
        variant, shapes = self._variants.choose(given, gpu, refused)
        runner = Runner(variant.program, [like] * len(shapes), shapes)
        sized = Sized(variant, runner, [given[name].shape for name in self._inputs])
        # Forgetting every shape also lets go of any variant that was unloaded.
        if self._variants.loaded is not before or len(self._sized) >= REMEMBERED_SHAPES:
            self._sized = {}
        self._fixed = list(dict.fromkeys([*self._fixed, *variant.values]))
        self._sized[self._key(given, like)] = sized
        return sized


def _options_for(options: Mapping[str, object], gpu: int | None) -> dict[str, object]:
    return {"target": None if gpu is None else "cuda", "gpu": gpu, **options}


def _load(
    source: _native.Source,
    options: Mapping[str, object],
    ranges: Dims,
    given: Mapping[str, Array],
    gpu: int | None,
) -> _native.Program:
    options = _options_for(options, gpu)
    return load(request(source, options, dims=ranges, inputs=given, leaves_open=True), options)


def load(asked: _native.Request, options: Mapping[str, object]) -> _native.Program:
    # Tuning reports its own rounds.
    with contextlib.nullcontext() if options.get("tune") else _progress.shown("compiling a model"):
        return asked.load()


_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _reset_after_fork() -> None:
    """A forked child has neither the threads that held locks nor the tracer's thread."""
    _trace.running = None
    for model in _models:
        model._variants.compiling = threading.Lock()


os.register_at_fork(after_in_child=_reset_after_fork)


def _check_no_gradients(given: Mapping[str, Array]) -> None:
    if _tensors.are_gradients_on():
        name = next(name for name, x in given.items() if _tensors.is_torch(x) and x.requires_grad)
        raise _native.Error(
            f'input "{name}" requires gradients, which kernym does not compute; call the model '
            "under torch.no_grad(), or pass the tensor's .detach()"
        )


def _quoted(names: Sequence[str]) -> str:
    return "[" + ", ".join(f'"{name}"' for name in names) + "]"


def threads_per_worker() -> int | None:
    """Under torchrun, the workers of a machine divide its cores."""
    workers = os.environ.get("LOCAL_WORLD_SIZE", "")
    if not workers.isdecimal() or int(workers) < 2:
        return None
    return max(len(os.sched_getaffinity(0)) // int(workers), 1)


def compile(
    model: Any,
    *,
    target: Literal["cpu", "cuda"] | None = None,
    precision: Literal["f32", "tf32", "f16", "bf16"] | None = None,
    threads: int | None = None,
    dims: Dims | None = None,
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Reads a model. The first call generates code for every size.

    Args:
        model: The path of an ONNX model, a `.pt2` file, a `.kn` program or an artifact; a
            program's text; an ONNX `ModelProto` or its bytes; or what `torch.onnx.export` or
            `torch.export.export` returns.
        target: Where kernels run. The default is the GPU for a call with a tensor on it.
        precision: Storage and the operands of products. The default is the model's own types.
        threads: How many run CPU kernels. The default is one for each core.
        dims: The sizes of open dimensions, for `names` and `explain` before the first call.
            A pair `(low, high)` is a range, outside which a call is refused.
        inputs: Examples, for `names` and `explain` too. Those that decide an axis must be given.
        options: The command's other options, such as `schedule="generic"`, `tune=True`,
            `streams=4` or `rename={r"^model\\.": ""}`.

    Raises:
        Error: The model or an option is refused.
        InternalError: kernym has a bug.
    """
    threads = threads_per_worker() if threads is None else threads
    options.update(target=target, precision=precision, threads=threads)
    options = {name: value for name, value in options.items() if value is not None}
    # Some options are first used by a call, but a mistake in one is reported now.
    _native.check_options(options)
    arrays = {name: _tensors.as_array(value) for name, value in (inputs or {}).items()}
    return Model(source_of(model), options, dims, arrays)
