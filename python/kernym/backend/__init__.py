"""The backend of `torch.compile(model, backend="kernym")`, for inference.

Dynamo hands over graphs whose weights are arguments, and one graph may serve many layers. So
nothing is compiled until a call shows which module is running, on what weights and shapes:

| `graph.py`     | keeps a compiled callable for each of those                                |
| `weights.py`   | notices that a weight has changed                                          |
| `scopes.py`    | finds the modules' paths, and keeps symbols unique across graph breaks     |
| `static.py`    | fixes the sizes, and learns what each node gives                           |
| `export.py`    | compiles through PyTorch's ONNX exporter, which is why the symbols agree   |
| `partition.py` | leaves to PyTorch the operators that were refused                          |
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from torch import fx

from .. import _native
from .._source import MODEL_NAME, arguments
from .graph import Graph


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `strict` and the command's. Inductor's modes change nothing."""
    if find_spec("onnxscript") is None:
        raise _native.Error("the backend needs onnxscript; pip install 'kernym[torch]' brings it")
    options = dict(options or {})
    strict = bool(options.pop("strict", False))
    # A misspelt option is a mistake, not a reason to run in PyTorch.
    _native.Request([*arguments(options), MODEL_NAME], [], None, [])
    return Graph(module, example_inputs, options, strict).run
