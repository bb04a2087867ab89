"""From a launch's arguments to a signature and its words. This runs at every launch."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import struct
import sys
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise import ir
from stridewise.frontend.tile import dtypes
from stridewise.frontend.tile.declarations import (
    ArrayAnnotation,
    ConstantAnnotation,
    ListAnnotation,
    ScalarAnnotation,
)
from stridewise.frontend.tile.signatures import (
    ArrayParameter,
    ArrayType,
    ConstantParameter,
    GroupParameter,
    ListParameter,
    Parameter,
)
from stridewise.frontend.tile.values import fields_of, is_record
from stridewise.index import Shape
from stridewise.tile import buffers
from stridewise.tile.buffers import AbstractArray

_FLOAT32 = struct.Struct("<f")


@dataclasses.dataclass(frozen=True, eq=False)
class Marks:
    """What a parameter's annotation says. `members` are those of a `tuple[...]`."""

    constant: bool = False
    integer: dtypes.DType = dtypes.int32
    array: ArrayAnnotation = dataclasses.field(default_factory=ArrayAnnotation)
    members: tuple[Marks, ...] | None = None
    repeated: bool = False  # `tuple[member, ...]`

    @classmethod
    def of(cls, annotation: Any, names: dict[str, Any]) -> Marks:
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            try:
                return cls.of(eval(annotation, names), names)
            except (NameError, AttributeError, SyntaxError, TypeError):
                # Names that only a type checker or an enclosing function sees cannot be resolved.
                return cls(constant=annotation.partition("[")[0].endswith("Constant"))
        found: dict[str, Any] = {}
        for mark in getattr(annotation, "__metadata__", ()):
            match mark:
                case ConstantAnnotation():
                    found["constant"] = True
                case ScalarAnnotation(dtype):
                    found["integer"] = dtype
                case ArrayAnnotation():
                    found["array"] = mark
                case ListAnnotation():
                    found["array"] = mark.element
        if typing.get_origin(annotation) is typing.Annotated:
            annotation = annotation.__origin__
        members = typing.get_args(annotation)
        if typing.get_origin(annotation) is list and members:
            found.setdefault("array", cls.of(members[0], names).array)
        elif typing.get_origin(annotation) is tuple and not found:
            found["members"] = tuple(cls.of(x, names) for x in members if x is not ...)
            found["repeated"] = ... in members
        return cls(**found)

    def of_members(self, count: int) -> Sequence[Marks]:
        if self.members is None or self.repeated:
            return (self.members or (self,)) * count
        if len(self.members) != count:
            raise TypeError(f"it is a tuple of {count}, but is annotated with {len(self.members)}")
        return self.members


@functools.cache
def _marks_of_fields(kind: Any) -> list[Marks]:
    names = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
    return [Marks.of(field.type, names) for field in dataclasses.fields(kind)]


def marks_of_parameters(function: Any) -> dict[str, Marks]:
    names = function.__globals__
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    for name, parameter in parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            raise TypeError(f"A kernel's parameters must be positional, unlike `{name}`")
    return {name: Marks.of(parameter.annotation, names) for name, parameter in parameters.items()}


class _Layout(NamedTuple):
    type: ArrayType
    words: Shape  # all but the address
    itemsize: int
    span: int  # in bytes, from the start of the first element to the end of the last
    nested: bool  # each stride clears all the lesser ones, so that no two elements meet


def _static_axes(axes: Shape, rank: int) -> set[int]:
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"its annotation names the axes {axes}, but its rank is {rank}")
    return {axis % rank for axis in axes}


@functools.lru_cache(maxsize=4096)
def _layout(marks: Marks, numpy_dtype: ir.DType, shape: Shape, byte_strides: Shape) -> _Layout:
    if (dtype := dtypes.FROM_NUMPY.get(numpy_dtype)) is None:
        raise TypeError(f"its dtype {numpy_dtype} is not supported")
    annotation, itemsize, rank = marks.array, numpy_dtype.itemsize, len(shape)
    strides = [stride // itemsize for stride in byte_strides]
    for axis, stride in enumerate(byte_strides):
        if shape[axis] > 1 and 0 not in shape:
            if stride < 0 or stride % itemsize:
                problem = "negative" if stride < 0 else "not whole numbers of elements"
                raise ValueError(f"its strides {byte_strides} are {problem}")
        elif axis == rank - 1 or stride < 0:  # it is never used, so it may as well be the fast one
            strides[axis] = 1
    if not dtypes.fits(max((*shape, *strides), default=0), annotation.index_dtype):
        raise ValueError("its shape or strides exceed int32: annotate it with ct.IndexedWithInt64")

    fixed_extents = _static_axes(annotation.static_shape_dims, rank)
    fixed_strides = _static_axes(annotation.static_stride_dims, rank)
    known_shape = tuple(n if axis in fixed_extents else None for axis, n in enumerate(shape))
    known_strides = tuple(
        n if n == 1 or k in fixed_strides else None for k, n in enumerate(strides)
    )
    sizes = zip((*shape, *strides), (*known_shape, *known_strides), strict=True)
    words = tuple(size for size, known in sizes if known is None)

    span, nested = 1, True
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        nested &= extent <= 1 or stride >= span
        span += (extent - 1) * stride
    type = ArrayType(dtype, annotation.index_dtype, known_shape, known_strides)
    return _Layout(type, words, itemsize, 0 if 0 in shape else span * itemsize, nested)


def _float32_bits(value: float) -> int:
    try:
        return int.from_bytes(_FLOAT32.pack(value), "little")
    except OverflowError:
        return _float32_bits(np.inf if value > 0 else -np.inf)


def _constant(value: Any) -> ConstantParameter:
    if not (
        value is None
        or isinstance(value, int | float | str | enum.Enum | np.number | np.bool_)
        or dtypes.recognize(value)
        or inspect.isfunction(value)
    ):
        raise TypeError(f"a value of type {type(value).__name__} is not supported")
    # All NaNs become one object, or none would ever be found in the cache.
    return ConstantParameter(np.nan if value != value else value, repr(value))


class Binding:
    """The arguments of one launch, taken apart.

    In `words`, an `AbstractArray` stands for its own address, counted in elements.
    """

    __slots__ = ("_arrays", "_count", "_name", "_numbers", "_tables", "signature", "words")

    def __init__(self, parameters: dict[str, Marks], arguments: Sequence[Any]) -> None:
        self.words: list[Any] = []
        self._numbers: dict[object, int] = {}
        self._count = 0  # of the numbers in use
        # For each array in memory: its parameter's name, number, address in bytes and layout.
        self._arrays: list[tuple[str, int, int, _Layout, ir.NDArray]] = []
        self._tables: list[ir.NDArray] = []
        signature = []
        try:
            for (self._name, marks), argument in zip(parameters.items(), arguments, strict=True):
                signature.append(self._bind(argument, marks))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Invalid kernel argument `{self._name}`: {error}") from None
        self.signature = tuple(signature)

    def _bind(self, value: Any, marks: Marks) -> Parameter:
        kind: Any = type(value)
        if marks.constant:
            if kind is int:
                return ConstantParameter(value, int)
        elif kind is np.ndarray:
            return self._array(value, marks)
        if isinstance(value, tuple):
            return GroupParameter(kind, tuple(map(self._bind, value, marks.of_members(len(value)))))
        if kind is not AbstractArray and is_record(value):
            fields = fields_of(value)
            each = [marks] * len(fields) if marks.constant else _marks_of_fields(kind)
            return GroupParameter(kind, tuple(map(self._bind, fields.values(), each)), (*fields,))
        if marks.constant or isinstance(value, enum.Enum):
            return _constant(value)
        if isinstance(value, int | float | np.generic):
            return self._scalar(value, marks)
        if isinstance(value, list):
            return self._list(value, marks)
        if kind is AbstractArray or hasattr(kind, "__dlpack__"):
            return self._array(value, marks)
        return _constant(value)

    def _scalar(self, value: Any, marks: Marks) -> dtypes.DType:
        if isinstance(value, float):
            dtype, word = dtypes.float32, _float32_bits(value)
        elif isinstance(value, int):
            dtype, word = dtypes.bool_ if type(value) is bool else marks.integer, int(value)
            if not dtypes.fits(word, dtype):
                advice = ": annotate it with ct.ScalarInt64" if dtype is dtypes.int32 else ""
                raise ValueError(f"{value} does not fit in {dtype}{advice}")
        elif value.dtype in dtypes.FROM_NUMPY:
            dtype = dtypes.FROM_NUMPY[value.dtype]
            word = int.from_bytes(value.tobytes(), "little", signed=True)
        else:
            raise TypeError(f"its dtype {value.dtype} is not supported")
        self.words.append(word)
        return dtype

    def _number(self, identity: object) -> int:
        number = self._numbers.setdefault(identity, self._count)
        self._count += number == self._count
        return number

    def _array(self, array: Any, marks: Marks) -> ArrayParameter:
        if not isinstance(array, np.ndarray):
            if isinstance(array, AbstractArray):
                layout = _layout(marks, np.dtype(array.dtype), array.shape, array.byte_strides)
                self.words += (array, *layout.words)
                return ArrayParameter(layout.type, self._number(array))
            if not hasattr(type(array), "__dlpack__"):
                raise TypeError(f"a list may hold only arrays, not {type(array).__name__}")
            array = buffers.from_dlpack(array)
        shape, strides, address = array.shape, array.strides, array.ctypes.data
        layout = _layout(marks, array.dtype, shape, strides)
        place, misalignment = divmod(address, layout.itemsize)
        if misalignment and layout.span:
            raise ValueError(f"its address is not a multiple of {layout.itemsize} bytes")
        # The very same view, given twice, is one array to the kernel.
        number = self._number((address, layout.type.dtype, shape, strides))
        self.words += (place, *layout.words)
        self._arrays.append((self._name, number, address, layout, array))
        return ArrayParameter(layout.type, number)

    def _list(self, arrays: list[Any], marks: Marks) -> ListParameter:
        if not arrays:
            raise TypeError("an empty list has no dtype")
        if any(isinstance(array, AbstractArray) for array in arrays):
            raise TypeError("the arrays of a list must be in memory; use a tuple")
        words, first, shared = self.words, len(self._arrays), self._count
        self.words = []
        types, numbers = zip(*(self._array(array, marks) for array in arrays), strict=True)
        if len({(type.dtype, type.shape) for type in types}) > 1:
            raise TypeError("the arrays of a list must agree in dtype, rank and static extents")
        axes = zip(*(type.strides for type in types), strict=True)
        strides = tuple(known[0] if len({*known}) == 1 else None for known in axes)

        # The members that are new share a number, so the signature is the same at any length.
        self._count = shared + 1
        for key, number in self._numbers.items():
            self._numbers[key] = min(number, shared)
        rows, remaining = [], iter(self.words)
        for k, type in enumerate(types, first):
            name, number, *rest = self._arrays[k]
            self._arrays[k] = (name, min(number, shared), *rest)  # type: ignore[assignment]
            row = [next(remaining) for _ in range(1 + type.shape.count(None))]
            own = [next(remaining) if stride is None else stride for stride in type.strides]
            rows.append(row + [n for n, known in zip(own, strides, strict=True) if known is None])
        self._tables.append(table := np.array(rows, np.int64))
        self.words = [*words, table.ctypes.data // table.itemsize, len(rows)]
        aliases = tuple(sorted({min(number, shared) for number in numbers}))
        return ListParameter(types[0]._replace(strides=strides), aliases, -1)

    def check_writes(self, written: frozenset[int]) -> None:
        """Refuse arrays that the kernel may write but must not."""
        for name, number, start, layout, array in self._arrays:
            if number not in written or not layout.span:
                continue
            if not array.flags.writeable:
                raise ValueError(f"The kernel writes to `{name}`, which is read-only")
            if not layout.nested and buffers.overlaps_itself(array):
                raise ValueError(
                    f"The kernel writes to `{name}`, whose elements overlap each other"
                )
            stop = start + layout.span
            for other_name, other_number, other_start, other_layout, other in self._arrays:
                near = other_start < stop and start < other_start + other_layout.span
                if near and other_number != number and buffers.overlap(array, other):
                    raise ValueError(
                        f"The kernel writes to `{name}`, which overlaps `{other_name}`: "
                        "pass a copy, or exactly the same view for both"
                    )
