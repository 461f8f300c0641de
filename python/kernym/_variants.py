"""The programs that one model has been compiled to, and choosing one for a call."""

import itertools
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from . import RecompileWarning, _native, _tensors
from ._runner import Shapes
from ._tensors import Array

# Variants share their weights, but each has its own activations and threads. One that is unloaded
# is loaded again from the cache.
LOADED_VARIANTS = 16


@dataclass(eq=False)
class Variant:
    """A model, compiled under the assumptions that suited one call."""

    program: _native.Program
    gpu: int | None
    # The values of the inputs that decide a shape, and so are compiled in.
    values: dict[str, tuple[object, ...]]
    last_call: int = 0


class Variants:
    """`load` compiles the model with some inputs as its example, for the GPU that they are on."""

    def __init__(
        self, inputs: list[str], load: Callable[[Mapping[str, Array], int | None], _native.Program]
    ) -> None:
        self._inputs, self._load = inputs, load
        # It is replaced and never changed, so that a search needs no lock.
        self.loaded: tuple[Variant, ...] = ()
        self.clock = itertools.count()
        self.compiling = threading.Lock()
        self._has_warned = False

    def choose(
        self, given: Mapping[str, Array], gpu: int | None, refused: Mapping[Variant, str]
    ) -> tuple[Variant, Shapes]:
        """A variant that can run on `given`, and the shapes of its outputs.

        `refused` has those that have been run on it, each with the size that it could not take.
        """
        shapes = [given[name].shape for name in self._inputs]
        found = self._search(given, shapes, gpu, refused)
        if isinstance(found, tuple):
            return found
        with self.compiling:
            found = self._search(given, shapes, gpu, refused)
            return (
                found if isinstance(found, tuple) else self._add(given, shapes, gpu, found, refused)
            )

    def _search(
        self,
        given: Mapping[str, Array],
        shapes: Shapes,
        gpu: int | None,
        refused: Mapping[Variant, str],
    ) -> tuple[Variant, Shapes] | str | None:
        """Gives what `choose` does, or else why the first candidate refused these shapes."""
        refusal = next(iter(refused.values()), None)
        for variant in self.loaded:
            values = {name: _tensors.contents(given[name]) for name in variant.values}
            if (variant.gpu, variant.values) == (gpu, values) and variant not in refused:
                try:
                    return variant, variant.program.output_shapes(shapes)
                except _native.SizeError as error:
                    refusal = refusal or str(error)
        return refusal

    def _add(
        self,
        given: Mapping[str, Array],
        shapes: Shapes,
        gpu: int | None,
        refusal: str | None,
        refused: Mapping[Variant, str],
    ) -> tuple[Variant, Shapes]:
        try:
            program = self._load(given, gpu)
            output_shapes = program.output_shapes(shapes)
        except _native.Error as error:
            reasons = str(error)
            if refusal not in (None, reasons):
                reasons = f"{refusal}\nCompiling the model for these sizes failed too: {error}"
            raise _native.Error(reasons) from None
        if any(program.is_same_as(variant.program) for variant in refused):
            raise _native.Error(refusal)
        fixed = [name for name, _, _, is_fixed in program.inputs if is_fixed]
        values = {name: _tensors.contents(given[name]) for name in fixed}
        variant, kept = Variant(program, gpu, values, next(self.clock)), list(self.loaded)
        if len(kept) >= LOADED_VARIANTS:
            kept.remove(min(kept, key=lambda old: old.last_call))
        earlier, self.loaded = self.loaded, (*kept, variant)
        if refusal is not None and not self._has_warned:
            self._has_warned = True
            assumed = "".join(f"\n  {line}" for line in earlier[0].program.describe().assumptions)
            warnings.warn(
                f"kernym compiled the model again, because {refusal}. It will do so for other such "
                f"sizes too, with the same weights.{assumed and ' It had assumed:'}{assumed}",
                RecompileWarning,
                stacklevel=5,
            )
        return variant, output_shapes
