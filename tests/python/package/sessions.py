"""Makes ONNX Runtime sessions that use the provider."""

import functools

import kernym
import numpy as np
import onnxruntime
from onnx import helper
from onnx_harness import MICROSOFT, as_initializer

NAME = kernym.onnxruntime.get_ep_name()
KINDS = {
    "cpu": onnxruntime.OrtHardwareDeviceType.CPU,
    "cuda": onnxruntime.OrtHardwareDeviceType.GPU,
}


@functools.cache
def devices():
    onnxruntime.register_execution_provider_library(NAME, kernym.onnxruntime.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]


def session(model, device="cpu", settings=None, **options):
    settings = settings or onnxruntime.SessionOptions()
    chosen = next(it for it in devices() if it.device.type == KINDS[device])
    settings.add_provider_for_devices([chosen], options)
    return onnxruntime.InferenceSession(model, settings, enable_fallback=False)


def reference(model):
    """It runs the graph as written, without ONNX Runtime's own fusions."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def results(session, inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def graph(nodes, inputs, outputs, stored=None):
    """Each of `inputs` is a shape of floats, or a pair of a NumPy type and a shape."""

    def declared(name, it):
        dtype, shape = it if isinstance(it, tuple) else (np.float32, it)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, shape)

    return helper.make_graph(
        nodes,
        "g",
        [declared(*it) for it in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [as_initializer(*it) for it in (stored or {}).items()],
    )


def serialised(*arguments, functions=()):
    opsets = [helper.make_opsetid(*it) for it in [("", 21), (MICROSOFT, 1), ("local", 1)]]
    fields = {"opset_imports": opsets, "ir_version": 10, "functions": functions}
    return helper.make_model(graph(*arguments), **fields).SerializeToString()
