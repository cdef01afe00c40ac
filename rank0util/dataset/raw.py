"""Arrays and tensors of plain numbers as a code for their type, a shape and their bytes."""

import ctypes
import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

DTYPES = {code: np.dtype(code) for code in "?bBhHiIlLqQefdgFDG"}
_CODES = {id(dtype): code for code, dtype in DTYPES.items()}
_LARGE_BYTES = 1 << 15
"""From here on, copying an array costs more than exporting its buffer."""
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0))
"""The address space. A slice of it is copied while its tensor is held."""

Raw = tuple[str, tuple[int, ...], Any]


def raw_array(array: Any) -> Raw | None:
    dtype = array.dtype
    code = _CODES.get(id(dtype)) or (dtype.isnative and not dtype.metadata and dtype.char)
    if code not in DTYPES:
        return None
    if array.nbytes < _LARGE_BYTES or not array.flags.c_contiguous:
        return code, array.shape, array.tobytes()
    return code, array.shape, pickle.PickleBuffer(array)


def raw_tensor(tensor: Any) -> Raw | None:
    """Its memory is read directly: `numpy()` is slower, and would forbid the generator to resize it."""
    code = _tensor_codes().get(tensor.dtype)
    if not code or not tensor.is_cpu or tensor.requires_grad or tensor.is_neg() or tensor.__dict__:
        return None
    try:
        shape, start, size = tuple(tensor.shape), tensor.data_ptr(), tensor.nbytes
    except RuntimeError:  # It is sparse or nested.
        return None
    if 0 < start <= sys.maxsize - size and tensor.is_contiguous():
        return code, shape, _MEMORY[start : start + size]
    return code, shape, tensor.clone().numpy().tobytes()


def array_of(code: str, shape: tuple[int, ...], data: bytes | bytearray | memoryview) -> Any:
    return np.ndarray(shape, DTYPES[code], data if type(data) is bytearray else bytearray(data))


@functools.cache
def from_numpy() -> Callable[[Any], Any]:
    import torch

    return torch.from_numpy


@functools.cache
def _tensor_codes() -> dict[Any, str]:
    """A complex tensor may be the conjugate of its memory."""
    return {from_numpy()(np.empty(0, code)).dtype: code for code in "?bBhiqefd"}
