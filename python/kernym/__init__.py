"""A tensor compiler whose kernels are named for the layers that they compute.

    model = kernym.compile("model.onnx")
    with kernym.trace() as trace:
        model(x)
    print(trace)

For PyTorch, it is also `torch.compile(model, backend="kernym")`.
"""

import importlib as _importlib
from typing import TYPE_CHECKING

from . import onnxruntime
from ._monitor import LayerTimes, Monitor
from ._native import Error, InternalError, __version__
from ._trace import Trace, trace

if TYPE_CHECKING:
    from ._annotate import annotate as annotate
    from ._decoder import Decoder
    from ._model import Model, compile
    from ._operator import operator
else:

    def __getattr__(name: str) -> object:
        """Delays importing NumPy and PyTorch, which the command does not need."""
        modules = {
            "Decoder": "._decoder",
            "Model": "._model",
            "annotate": "._annotate",
            "compile": "._model",
            "operator": "._operator",
        }
        if name not in modules:
            raise AttributeError(f"module 'kernym' has no attribute {name!r}")
        return getattr(_importlib.import_module(modules[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Decoder",
    "Error",
    "FallbackWarning",
    "InternalError",
    "LayerTimes",
    "Model",
    "Monitor",
    "RecompileWarning",
    "Trace",
    "__version__",
    "compile",
    "onnxruntime",
    "operator",
    "trace",
]


class FallbackWarning(UserWarning):
    """A part of a model that was given to torch.compile runs in PyTorch."""


class RecompileWarning(UserWarning):
    """A call had sizes that the compiler had assumed away, so the model was compiled again."""
