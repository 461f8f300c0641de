"""What is to be compiled, and with which options."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from . import _native, _tensors

T = TypeVar("T")

# What messages and origins call a model that has no file.
PROGRAM_NAME = "program.kn"
MODEL_NAME = "model.onnx"


class Source:
    """A path, a program's text, or an ONNX model in memory, which is kept in a temporary file."""

    def __init__(self, model: Any) -> None:
        self._text: str | None = None
        self._folder: str | None = None
        if isinstance(model, str) and "{" in model and not os.path.exists(model):
            self._path, self._text = PROGRAM_NAME, model
        elif isinstance(model, str | os.PathLike):
            self._path = os.path.abspath(model)
        elif isinstance(model, bytes):
            self._temporary().write_bytes(model)
        elif hasattr(model, "SerializeToString"):
            self._temporary().write_bytes(model.SerializeToString())
        elif hasattr(type(model), "model_proto"):
            model.save(self._temporary(), external_data=True)
        else:
            hint = '; for that, use torch.compile(model, backend="kernym")'
            raise TypeError(
                "the model must be a path, a program's text, an ONNX ModelProto or its bytes, or "
                f"an ONNXProgram, not {type(model).__name__}{hint * hasattr(model, 'forward')}"
            )
        self.files = _native.Files(self._path) if self._text is None else None

    def _temporary(self) -> Path:
        self._folder = tempfile.mkdtemp(prefix="kernym-")
        weakref.finalize(self, _remove, self._folder, os.getpid())
        self._path = os.path.join(self._folder, MODEL_NAME)
        return Path(self._path)

    def ask(
        self,
        question: Callable[[_native.Request], T],
        options: Mapping[str, object],
        inputs: Mapping[str, _tensors.Array],
        taken: Sequence[str] = (),
    ) -> T:
        """Describes or loads it for the shapes of `inputs`, with none of the symbols in `taken`."""
        self._check_unchanged()
        arrays = [(name, _tensors.capsule(name, _tensors.on_host(x))) for name, x in inputs.items()]
        words = [*arguments(options), self._path]
        try:
            answer = question(_native.Request(words, arrays, self._text, list(taken)))
        except _native.Error as error:
            message = str(error).replace(f"{self._folder}/", "") if self._folder else str(error)
            raise _native.Error(message) from None
        # They may have been saved over just before they were opened.
        self._check_unchanged()
        return answer

    def _check_unchanged(self) -> None:
        if self.files is not None:
            self.files.check_unchanged()


def _remove(folder: str, owner: int) -> None:
    # A child that was forked leaves its parent's files alone.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def arguments(options: Mapping[str, object]) -> list[str]:
    """Spells keywords as the command's options: `dim={"batch": 8}` is `--dim=batch=8`."""
    words = []
    for name, value in options.items():
        option = f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            words += [f"{option}={key}={entry}" for key, entry in value.items()]
        elif isinstance(value, list | tuple):
            words += [f"{option}={entry}" for entry in value]
        elif value is True:
            words.append(option)
        elif value is not None and value is not False:
            words.append(f"{option}={value}")
    return words
