"""Calls a loaded program at one set of shapes."""

from collections.abc import Callable, Sequence

from . import _native, _tensors, _trace
from ._tensors import Array

Shapes = Sequence[Sequence[int]]


class Runner:
    """What each call needs is looked up once. `shapes`, the outputs', must suit every call.

    If the model's run finds sizes of its own, the outputs are allocated for those instead.
    """

    def __init__(
        self, program: _native.Program, outputs_like: Sequence[Array], shapes: Shapes
    ) -> None:
        self.program = program
        self._inputs = [(name, dtype) for name, dtype, _, _ in program.inputs]
        types = [dtype for _, dtype, _, _ in program.outputs]
        self._outputs = list(zip(types, outputs_like, strict=True))
        self._allocators = None if program.has_steps else self._allocators_for(shapes)

    def _allocators_for(self, shapes: Shapes) -> list[Callable[[], Array]]:
        pairs = zip(self._outputs, shapes, strict=True)
        return [_tensors.allocator(dtype, shape, like) for (dtype, like), shape in pairs]

    def __call__(self, inputs: Sequence[Array], gpu: int | None) -> list[Array]:
        """Takes the inputs in the program's order. `gpu` is the one that any of them is on."""
        pairs = zip(self._inputs, inputs, strict=True)
        read = [_tensors.capsule(name, array, dtype) for (name, dtype), array in pairs]
        if self._allocators is None:
            return self._run_allocating(read, gpu)
        outputs = [allocate() for allocate in self._allocators]
        written = [_tensors.capsule("", array) for array in outputs]
        self.program.run(read, written, _tensors.stream_for_run(gpu), _trace.running)
        return outputs

    def _run_allocating(self, read: list[object], gpu: int | None) -> list[Array]:
        outputs: list[Array] = []

        def allocate(shapes: Shapes) -> list[object]:
            outputs.extend(allocate() for allocate in self._allocators_for(shapes))
            return [_tensors.capsule("", array) for array in outputs]

        self.program.run_allocating(read, allocate, _tensors.stream_for_run(gpu), _trace.running)
        return outputs
