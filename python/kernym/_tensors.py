"""NumPy arrays and PyTorch tensors, as the kernels take them. PyTorch is never imported here."""

import importlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import _native

# A NumPy array or a PyTorch tensor.
Array = Any

# What both libraries call each of our types.
TYPES = {"bool": "bool", "bf16": "bfloat16"} | {
    f"{kind[0]}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
}
# What ml_dtypes calls the narrow types. PyTorch has those of 8 bits, by the same names.
NARROW = {
    "f8e4m3fn": "float8_e4m3fn",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2": "float8_e5m2",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
    "i2": "int2",
    "u2": "uint2",
}
ALL_TYPES = TYPES | NARROW
# NumPy has these only through ml_dtypes, and cannot export them.
_EXTENDED = {name: ours for ours, name in NARROW.items()} | {"bfloat16": "bf16"}
# NumPy makes these unasked, so the command converts them too.
CONVERTED = {"i64": "int32", "f32": "float64"}
# The `isbuiltin` of a type that a package adds to NumPy.
_USER_DEFINED = 2


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: object, wanted: str | None = None) -> Array:
    """Python's own numbers, alone or in lists, take the type `wanted` if it can hold them."""
    if type(value) is np.ndarray or is_torch(value):
        return value
    array = np.asarray(value)
    if wanted is None or type(value) not in (int, float, list, tuple, range):
        return array
    if wanted == "bf16" and array.dtype.kind in "iuf" and (torch := sys.modules.get("torch")):
        return torch.from_numpy(array).to(torch.bfloat16)
    if wanted in NARROW and array.dtype.kind in "iuf":
        converted = array.astype(_numpy_type(wanted))
        is_exact = np.array_equal(converted.astype(np.float64), array, equal_nan=True)
        return converted if is_exact else array
    if wanted.startswith("f") and array.dtype.kind in "iuf":
        return array.astype(TYPES[wanted])
    if wanted.startswith(("i", "u")) and array.dtype.kind in "iu":
        converted = array.astype(TYPES[wanted])
        return converted if np.array_equal(converted, array) else array
    return array


def is_on_gpu(array: Array) -> bool:
    return not isinstance(array, np.ndarray) and bool(array.is_cuda)


def capsule(name: str, array: Array, wanted: str | None = None) -> object:
    """The array's own memory, unless it is not contiguous or has to be converted to `wanted`."""
    try:
        if isinstance(array, np.ndarray):
            return _numpy_capsule(array, wanted)
        torch = sys.modules["torch"]
        if wanted in CONVERTED and array.dtype is getattr(torch, CONVERTED[wanted]):
            array = array.to(getattr(torch, TYPES[wanted]))
        return torch.utils.dlpack.to_dlpack(array.resolve_neg().contiguous())
    except (BufferError, RuntimeError) as error:
        raise _native.Error(f'input "{name}", of {array.dtype}, cannot be read: {error}') from None


def _numpy_capsule(array: Array, wanted: str | None) -> object:
    if not (array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if wanted in CONVERTED and array.dtype == CONVERTED[wanted]:
        array = array.astype(TYPES[wanted])
    if array.dtype.isbuiltin == _USER_DEFINED and array.dtype.name in _EXTENDED:
        bits = _numpy_capsule(array.view(f"u{array.itemsize}"), None)
        _native.retype(bits, _EXTENDED[array.dtype.name])
        return bits
    if array.flags.writeable:
        return array.__dlpack__()
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:
        # NumPy before 2.1 cannot share what is read-only.
        return array.copy().__dlpack__()


def on_host(array: Array) -> Array:
    return array.cpu() if is_on_gpu(array) else array


def contents(array: Array) -> tuple[object, ...]:
    return tuple(array.flatten().tolist())


def allocator(dtype: str, shape: Sequence[int], like: Array) -> Callable[[], Array]:
    """Makes outputs of the library, and on the device, that `like` has."""
    if is_torch(like):
        torch = sys.modules["torch"]
        name = ALL_TYPES[dtype]
        if dtype in NARROW and not (name.startswith("float8") and hasattr(torch, name)):
            raise _native.Error(f"an output is {dtype}, which PyTorch lacks; pass NumPy arrays")
        return partial(torch.empty, shape, dtype=getattr(torch, name), device=like.device)
    return partial(_aligned, _numpy_type(dtype), shape)


def _numpy_type(dtype: str) -> np.dtype[Any]:
    name = ALL_TYPES[dtype]
    if name not in _EXTENDED:
        return np.dtype(name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise _native.Error(
            f"the model has a tensor of {dtype}, which NumPy lacks; install or upgrade ml_dtypes"
        ) from None


def _aligned(dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """NumPy aligns to 16 bytes, which would cost a copy."""
    block = np.empty(math.prod(shape) * dtype.itemsize + _native.ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _native.ALIGNMENT)


def are_gradients_on() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def gpu_of(arrays: Iterable[Array]) -> int | None:
    """The number of the first GPU that any of them is on."""
    return next((array.device.index for array in arrays if is_on_gpu(array)), None)


def stream_for_run(gpu: int | None) -> int | None:
    """PyTorch's current stream there. It also tells the runtime whether torch.profiler is on."""
    if gpu is None:
        return None
    torch = sys.modules["torch"]
    _native.set_timed_by_other(torch.autograd.profiler._is_profiler_enabled)
    # The public way takes several microseconds.
    return int(torch._C._cuda_getCurrentRawStream(gpu))
