"""The execution provider for ONNX Runtime 1.24 or later.

name = kernym.onnxruntime.get_ep_name()
onnxruntime.register_execution_provider_library(name, kernym.onnxruntime.get_library_path())
session = onnxruntime.InferenceSession("model.onnx", providers=[name])
"""

from . import _native


def get_library_path() -> str:
    """The provider's library. It also loads into a program that has no Python."""
    return _native.__file__


def get_ep_name() -> str:
    """The name by which ONNX Runtime lists the provider and its devices."""
    return _native.PROVIDER_NAME
