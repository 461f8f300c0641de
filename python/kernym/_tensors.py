"""NumPy arrays and PyTorch tensors, as the kernels take them. PyTorch is never imported here."""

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
# NumPy makes these unasked, so the command converts them too.
CONVERTED = {"i64": "int32", "f32": "float64"}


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
        return partial(torch.empty, shape, dtype=getattr(torch, TYPES[dtype]), device=like.device)
    if dtype == "bf16":
        raise _native.Error("an output is bf16, which NumPy lacks; pass PyTorch tensors")
    return partial(_aligned, np.dtype(TYPES[dtype]), shape)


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
