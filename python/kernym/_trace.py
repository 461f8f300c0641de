"""Reading back which kernels ran."""

import html
import os
from fnmatch import fnmatchcase
from pathlib import Path

from . import _native

# The process's tracer. Every call of a model passes it to the runtime.
running: _native.Tracer | None = None
# The files of the models that were called while it ran. Saving the trace must not overwrite them.
model_files: set[_native.Files] = set()


class Trace:
    """What `trace` returns. It can be read once its `with` block has ended."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *, alone: bool = False) -> None:
        self._is_alone = alone
        self._path = None if path is None else _destination(path)
        self._result: _native.Recorded | None = None
        self._model_files: set[_native.Files] = set()

    def __enter__(self) -> "Trace":
        global running
        if running is not None:
            raise _native.Error("another trace is running in this process")
        self._result, running = None, _native.Tracer(self._is_alone)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        global running
        tracer, running = running, None
        if tracer is not None:
            self._model_files = model_files.copy()
            model_files.clear()
            self._result = tracer.stop()
            if self._path is not None and failure is None:
                self.save(self._path)

    @property
    def _recorded(self) -> _native.Recorded:
        if self._result is None:
            raise _native.Error("a trace can be read only after its `with` block")
        return self._result

    @property
    def names(self) -> list[str]:
        """Each launch in order, by the name that the driver or the loader has for it."""
        return self._recorded.names

    @property
    def dropped(self) -> int:
        """How many records were lost. Unless it is 0, the trace is incomplete."""
        return self._recorded.dropped

    def table(
        self, *, depth: int | None = None, layer: str | None = None, top: int | None = None
    ) -> str:
        """Time by layer, as `kernym report` prints it with those options."""
        return self._recorded.table(depth, layer, top)

    def html(self) -> str:
        """The report as a page that needs no other file."""
        return self._recorded.html()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the timeline for `kernym report`, Perfetto and Holistic Trace Analysis.

        A path that does not end with `.json` is a folder, in which each worker of a job writes
        its own `rank-N.json`. Gives the file's path.
        """
        recorded, name = self._recorded, _destination(path)
        for files in self._model_files:
            files.protect_from_trace(name)
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        return recorded.save(name)

    def assert_ran(self, *patterns: str) -> None:
        """Fails unless kernels like these started, in this order. `*` stands for any text."""
        __tracebackhide__ = True
        names = self._complete_names()
        rest, after = iter(names), ""
        for pattern in patterns:
            found = next((name for name in rest if fnmatchcase(name, pattern)), None)
            if found is None:
                ran = "".join(f"\n  {name}" for name in dict.fromkeys(names)) or " none"
                raise AssertionError(f"nothing like {pattern} ran{after}; these did:{ran}")
            after = f" after {found}"

    def assert_did_not_run(self, pattern: str) -> None:
        """Fails if a kernel like `pattern` ran."""
        __tracebackhide__ = True
        for name in self._complete_names():
            if fnmatchcase(name, pattern):
                raise AssertionError(f"{name} ran, but nothing like {pattern} should have")

    def _complete_names(self) -> list[str]:
        if self.dropped:
            raise AssertionError(f"the trace is incomplete; records lost: {self.dropped}")
        return self.names

    def __repr__(self) -> str:
        if self._result is None:
            return "<kernym.Trace that has not ended>"
        return self.table() if self.names else "<kernym.Trace in which no kernel ran>"

    def _repr_html_(self) -> str | None:
        """The page is put in a frame, since it has a script and styles of its own."""
        if self._result is None or not self.names:
            return None
        style = "width: 100%; height: 640px; border: 0"
        return f'<iframe style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'


def _destination(path: str | os.PathLike[str]) -> str:
    """A file's name, or a folder's with a slash at its end."""
    name = os.fspath(path)
    if name.endswith((".gz", ".html")):
        raise _native.Error(f"cannot save {name}: a trace is a .json file, and .html() is its page")
    return name if name.endswith(".json") else os.path.join(name, "")


def trace(path: str | os.PathLike[str] | None = None, *, alone: bool = False) -> Trace:
    """Records the kernels that any model launches, on any thread, within a `with` block.

    From the first of our runs on a GPU, it sees PyTorch's kernels there too. With a `path`, it is
    saved at the end, as by `Trace.save`.

    With `alone=True` it sees only our kernels, which time themselves. That needs no CUPTI, so it
    works beside torch.profiler. Each call on a GPU then waits for its kernels.
    """
    return Trace(path, alone=alone)
