"""Calls a loaded program at one set of shapes."""

from collections.abc import Sequence

from . import _native, _tensors, _trace
from ._tensors import Array

Shapes = Sequence[Sequence[int]]


class Runner:
    """What each call needs is looked up once. `shapes`, the outputs', must suit every call."""

    def __init__(
        self, program: _native.Program, outputs_like: Sequence[Array], shapes: Shapes
    ) -> None:
        self.program = program
        self._inputs = [(name, dtype) for name, dtype, _, _ in program.inputs]
        outputs = program.outputs
        self._allocators = [
            _tensors.allocator(dtype, shape, like)
            for (_, dtype, _, _), shape, like in zip(outputs, shapes, outputs_like, strict=True)
        ]

    def __call__(self, inputs: Sequence[Array], gpu: int | None) -> list[Array]:
        """Takes the inputs in the program's order. `gpu` is the one that any of them is on."""
        pairs = zip(self._inputs, inputs, strict=True)
        read = [_tensors.capsule(name, array, dtype) for (name, dtype), array in pairs]
        outputs = [allocate() for allocate in self._allocators]
        written = [_tensors.capsule("", array) for array in outputs]
        self.program.run(read, written, _tensors.stream_for_run(gpu), _trace.running)
        return outputs
