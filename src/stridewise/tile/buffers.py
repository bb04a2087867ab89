"""Where the elements of an array argument lie: in NumPy's arrays, or behind DLPack."""

from __future__ import annotations

import ctypes
import math
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.frontend.tile import dtypes
from stridewise.index import Shape
from stridewise.ir import DType, NDArray

_CPU, _PINNED = 1, 3
_READ_ONLY = 1
_DLPACK_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool"}
_DLPACK_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_BY_NAME = {dtype.name: dtype for dtype in dtypes.FROM_NUMPY}


@dataclass(frozen=True, eq=False)
class AbstractArray:
    """An array that has no memory yet. It overlaps no other. Strides count elements."""

    dtype: DType
    shape: Shape
    strides: Shape | None = None  # row-major by default

    @property
    def byte_strides(self) -> Shape:
        strides = _row_major(self.shape) if self.strides is None else self.strides
        return tuple(stride * np.dtype(self.dtype).itemsize for stride in strides)


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(source: Any) -> NDArray:
    """A NumPy view of the same memory. NumPy's own import refuses bfloat16 and float8."""
    if getattr(source, "requires_grad", False):
        source = source.detach()
    try:
        try:
            capsule = source.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = source.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"it cannot be exported by DLPack: {error}") from None
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        tensor, read_only = managed.tensor, bool(managed.flags & _READ_ONLY)
    else:
        tensor, read_only = _Tensor.from_address(_capsule_pointer(capsule, name)), False
    # JAX's arrays are immutable, though their capsules do not say so.
    read_only |= type(source).__module__.startswith("jax")
    if tensor.device_type not in (_CPU, _PINNED):
        raise ValueError("it is not in the CPU's memory")
    dtype = _BY_NAME.get(_DLPACK_KINDS.get(tensor.code, "").format(tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise TypeError(f"its dtype {getattr(source, 'dtype', '')} is not supported")
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tensor.strides[: tensor.rank] if tensor.strides else _row_major(shape)
    interface = {
        "version": 3,
        "shape": shape,
        "strides": tuple(stride * dtype.itemsize for stride in strides),
        "typestr": f"<u{dtype.itemsize}",
        "data": (tensor.data + tensor.byte_offset, read_only),
    }
    # The capsule is left unconsumed, so that it releases the tensor when the view dies.
    owner = types.SimpleNamespace(__array_interface__=interface, capsule=capsule)
    return np.asarray(owner).view(dtype)


def overlap(a: NDArray, b: NDArray) -> bool:
    """Whether two arrays share an element. Where that is too hard to decide, they are said to."""
    try:
        return np.shares_memory(a, b, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: NDArray) -> bool:
    """Two indices that meet first differ along some axis, where one may as well be 0."""
    for axis in range(array.ndim if array.size else 0):
        rest = array[(0,) * axis]
        if overlap(rest[:1], rest[1:]):
            return True
    return False
