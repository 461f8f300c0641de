"""A `.kn` task as a PyTorch operator."""

import ast
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from operator import add, floordiv, mul, sub
from pathlib import Path
from typing import Any

from . import _model, _native
from ._source import is_program_text, request
from ._tensors import ALL_TYPES

# The path and the text of the task behind each operator.
TASKS: dict[Any, tuple[str, str]] = {}


def operator(task: str | os.PathLike[str]) -> Callable[..., Any]:
    """Registers a program of one task as a PyTorch operator, and gives that operator.

    It takes the task's inputs as tensors, and gives its one output or else a tuple. Under
    `torch.compile(backend="kernym")` the task is fused with the operators around it. Anywhere else
    it runs as kernels of its own. It has no gradient.

    Args:
        task: The path of a `.kn` file, or a program's text.

    Raises:
        Error: The program is refused, or is not a single task.
    """
    import torch

    path = "program.kn" if is_program_text(task) else Path(task).name
    source = (
        _native.Source.from_text(str(task))
        if is_program_text(task)
        else _native.Source.from_path(os.path.abspath(task))
    )
    opened = request(source, {}, leaves_open=True).open()
    name, text = opened.task
    for known, key in TASKS.items():
        if key == (path, text):
            return known  # type: ignore[no-any-return]

    model, count = _model.compile(text), len(opened.inputs)
    inputs, outputs = opened.port_types[:count], opened.port_types[count:]

    def run(*tensors: Any) -> Any:
        _check(name, opened.inputs, inputs, tensors)
        return model(*[tensor.detach() for tensor in tensors])

    def fake(*tensors: Any) -> Any:
        sizes = _check(name, opened.inputs, inputs, tensors)
        results = tuple(
            tensors[0].new_empty(
                [_size(it, sizes) for it in shape], dtype=getattr(torch, ALL_TYPES[dtype])
            )
            for dtype, shape in outputs
        )
        return results[0] if len(results) == 1 else results

    # The digest lets a notebook define a task again under the same name.
    digest = hashlib.sha256(f"{path}\n{text}".encode()).hexdigest()[:8]
    unique = f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}_{digest}"
    formals = ", ".join(f"Tensor x{position}" for position in range(count))
    results = ", ".join(["Tensor"] * len(outputs))
    schema = f"({formals}) -> {results if len(outputs) == 1 else f'({results})'}"
    torch.library.custom_op(f"kernym::{unique}", run, mutates_args=(), schema=schema).register_fake(
        fake
    )
    overload = getattr(torch.ops.kernym, unique).default
    TASKS[overload] = path, text
    return overload  # type: ignore[no-any-return]


def _check(task: str, names: Any, types: Any, tensors: Any) -> dict[str, Any]:
    """Gives the size of each dimension, after checking the tensors' types and ranks."""
    sizes: dict[str, Any] = {}
    for (name, _), (dtype, shape), tensor in zip(names, types, tensors, strict=True):
        if str(tensor.dtype) != f"torch.{ALL_TYPES[dtype]}" or tensor.dim() != len(shape):
            raise _native.Error(
                f"`{task}` takes {name}: {dtype} with {len(shape)} axes, "
                f"not {tensor.dtype} {list(tensor.shape)}"
            )
        for formula, size in zip(shape, tensor.shape, strict=True):
            sizes.setdefault(formula, size)
    return sizes


def _size(formula: str, sizes: Mapping[str, Any]) -> Any:
    """Evaluates one of the compiler's formulas, for sizes that may be symbolic."""
    import torch

    operations = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: floordiv}
    functions = {"min": torch.sym_min, "max": torch.sym_max}

    def value(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return operations[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.Call):
            return functions[ast.unparse(node.func)](*map(value, node.args))
        return sizes[node.id] if isinstance(node, ast.Name) else node.value

    return value(ast.parse(formula, mode="eval").body)
