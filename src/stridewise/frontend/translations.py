"""One translation for each StableHLO op that we model: its attributes and operands, as ours."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from stridewise.errors import VerificationError
from stridewise.index import Shape, remembered
from stridewise.ir import (
    BOOL,
    COMPLEX,
    DTYPES,
    F64,
    FLOATS,
    INTEGERS,
    KINDS,
    SUPPORTED,
    Block,
    Builder,
    Foreign,
    Literal,
    NDArray,
    OpKind,
    TileType,
    Type,
    Value,
    ops,
    part_type,
    unsigned,
)
from stridewise.ir.types import MOST_AXES, MOST_ELEMENTS


@remembered
def type_of(type: Any) -> Type:
    if isinstance(type, ir.RankedTensorType) and type.has_static_shape and type.encoding is None:
        dtype = DTYPES.get(str(type.element_type))
        shape = tuple(type.shape)
        if dtype is not None and len(shape) <= MOST_AXES and math.prod(shape) <= MOST_ELEMENTS:
            return TileType(shape, dtype)
    return Foreign(str(type))


class SourceOp:
    """An MLIR op whose types are all tiles, with its operands and regions already read."""

    def __init__(
        self, op: Any, operands: list[Value], regions: list[Block], types: list[TileType]
    ) -> None:
        self.op, self.operands, self.regions, self.types = op, operands, regions, types

    def __getitem__(self, name: str) -> Any:
        return self.op.attributes[name]

    def integers(self, name: str, default: Shape = ()) -> Shape:
        return tuple(map(int, self[name])) if name in self.op.attributes else default

    def word(self, name: str) -> str:
        """The value of an enumeration, such as `LT`."""
        found = re.search(r"(\w+)>$", str(self[name])) if name in self.op.attributes else None
        return found[1] if found else ""


Translation: TypeAlias = Callable[[Builder, SourceOp], Value | Sequence[Value]]
TRANSLATIONS: dict[str, Translation] = {}


def translates(name: str) -> Callable[[Translation], Translation]:
    """Register a translation for a StableHLO op, a `dialect.op`, or a custom call's `@target`."""
    key = name if "." in name or "@" in name else f"stablehlo.{name}"
    return lambda translation: TRANSLATIONS.setdefault(key, translation)


def translation_of(op: Any) -> Translation | None:
    if op.name == "stablehlo.custom_call":
        return TRANSLATIONS.get(f"@{op.attributes['call_target_name'].value}")
    return TRANSLATIONS.get(op.name)


def direct(
    name: str, kind: OpKind, attributes: Callable[[SourceOp], dict[str, Any]] = lambda _: {}
) -> None:
    """Register a translation to one op of ours, with the same operands and regions."""
    translates(name)(lambda b, s: b.emit(kind, *s.operands, regions=s.regions, **attributes(s)))


def _arithmetic(kind: OpKind) -> Translation:
    on_bools = {
        ops.add: ops.or_,
        ops.maximum: ops.or_,
        ops.multiply: ops.and_,
        ops.minimum: ops.and_,
    }
    return lambda b, s: b(
        on_bools.get(kind, kind) if s.types[0].dtype == BOOL else kind, *s.operands
    )


def _elements(attribute: Any, type: TileType) -> NDArray:
    """All elements of a constant, or only one if they are all the same."""
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise VerificationError("its data is held elsewhere")
    view = np.asarray(memoryview(attribute))
    return np.array(view[(0,) * view.ndim] if attribute.is_splat else view, type.dtype)


def _elements_from_text(op: Any, type: TileType) -> NDArray:
    """As `_elements`, for complex numbers and 16-bit floats, of which MLIR offers no view.

    The text has all their bytes, or else a list of numbers.
    """
    text = op.get_asm(use_local_scope=True, assume_verified=True)
    part = part_type(type.dtype) if type.dtype in COMPLEX else type.dtype
    if not (found := re.search(r'dense<(?:"0x(\w*)"|([^>]*))>', text)):
        raise VerificationError("its data is held elsewhere")
    if found[1]:
        parts = np.frombuffer(bytes.fromhex(found[1]), part)
    else:  # infinities and NaN are spelt as their bits
        words = re.findall(r"[\w.+-]+", found[2])
        parts = np.array(
            [
                np.array(int(x, 16), unsigned(part)).view(part) if "x" in x else float(x)
                for x in words
            ],
            part,
        )
    elements = parts.view(type.dtype)
    return elements.reshape(() if len(elements) == 1 else type.shape)


@translates("constant")
def _constant(b: Builder, site: SourceOp) -> Value:
    (type,) = site.types
    if type.dtype not in SUPPORTED:
        raise VerificationError("we do not compute with this type")
    if not type.size:
        return b.constant(0, type.dtype, type.shape)
    has_view = type.dtype not in (*COMPLEX, DTYPES["bf16"], DTYPES["f16"])
    elements = _elements(site["value"], type) if has_view else _elements_from_text(site.op, type)
    return b.splat(b(ops.constant, value=Literal(elements)), type.shape)


@translates("compare")
def _compare(b: Builder, site: SourceOp) -> Value:
    left, right = site.operands
    if site.word("compare_type") == "TOTALORDER" and left.dtype in FLOATS:
        left, right = b.ordered_bits(left), b.ordered_bits(right)
    direction = site.word("comparison_direction")
    if direction in ("GT", "GE"):
        left, right = right, left
    kinds = {"EQ": ops.equal, "NE": ops.not_equal, "LT": ops.less, "GT": ops.less}
    return b(kinds.get(direction, ops.less_equal), left, right)


@translates("select")
def _select(b: Builder, site: SourceOp) -> Value:
    return b(ops.select, *(b.splat(operand, site.types[0].shape) for operand in site.operands))


@translates("clamp")
def _clamp(b: Builder, site: SourceOp) -> Value:
    low, x, high = (b.splat(operand, site.types[0].shape) for operand in site.operands)
    return b(ops.minimum, b(ops.maximum, x, low), high)


@translates("bitcast_convert")
def _bitcast(b: Builder, site: SourceOp) -> Value:
    """Between widths, a bitcast shifts little-endian words, so no memory has two types."""
    (x,), ((shape, dtype),) = site.operands, site.types
    if x.dtype == dtype:
        return b(ops.reshape, x, shape=shape)
    if BOOL in (x.dtype, dtype) or "c" in (x.dtype.kind, dtype.kind):
        raise VerificationError("the layout of this type is not fixed")
    if x.dtype.itemsize == dtype.itemsize:
        return b.bitcast(x, dtype)
    bits = b.bitcast(x, unsigned(x.dtype))
    if x.dtype.itemsize > dtype.itemsize:
        words = b.broadcast(bits, shape, range(len(x.shape)))
        places = b(ops.iota, shape=shape, dtype=words.dtype, axis=len(x.shape))
        shifts = b(ops.multiply, places, b.like(8 * dtype.itemsize, places))
        return b.bitcast(
            b.convert(b(ops.shift_right_logical, words, shifts), unsigned(dtype)), dtype
        )
    word = b.constant(0, unsigned(dtype), shape)
    for k in range(x.shape[-1]):
        part = b.convert(b.reshape(b.slice(bits, len(shape), k, k + 1), shape), word.dtype)
        word = b(ops.or_, word, b(ops.shift_left, part, b.like(8 * k * x.dtype.itemsize, part)))
    return b.bitcast(word, dtype)


@translates("reduce_precision")
def _reduce_precision(b: Builder, site: SourceOp) -> Value:
    """Round the mantissa to even; then exponents out of range give infinity or zero."""
    (x,), exponent, mantissa = (
        site.operands,
        site["exponent_bits"].value,
        site["mantissa_bits"].value,
    )
    format = ml_dtypes.finfo(x.dtype)
    if exponent >= format.nexp and mantissa >= format.nmant:
        return b(ops.reshape, x, shape=x.shape)
    bits = b.bitcast(x, unsigned(x.dtype))

    def with_constant(kind: OpKind, value: Value, constant: int) -> Value:
        return b(kind, value, b.like(constant % (1 << format.bits), value))

    if (lost := format.nmant - mantissa) > 0:
        odd = with_constant(ops.and_, with_constant(ops.shift_right_logical, bits, lost), 1)
        bits = b(ops.add, bits, with_constant(ops.add, odd, (1 << lost - 1) - 1))
        bits = with_constant(ops.and_, bits, -1 << lost)
    if exponent < format.nexp:
        bias, reach = (1 << format.nexp - 1) - 1, (1 << exponent - 1) - 1
        mask = (1 << format.nexp) - 1 << format.nmant
        size, zero = (
            with_constant(ops.and_, bits, mask),
            with_constant(ops.and_, bits, 1 << format.bits - 1),
        )
        fits = with_constant(ops.less_equal, size, bias + reach << format.nmant)
        vanishes = with_constant(ops.less_equal, size, bias - reach << format.nmant)
        bits = b(
            ops.select,
            fits,
            b(ops.select, vanishes, zero, bits),
            with_constant(ops.or_, zero, mask),
        )
    return b(ops.select, b(ops.not_equal, x, x), x, b.bitcast(bits, x.dtype))


def _with_vector_axis(b: Builder, indices: Value, axis: int) -> Value:
    return b.reshape(indices, (*indices.shape, 1)) if axis == len(indices.shape) else indices


@translates("gather")
def _gather(b: Builder, site: SourceOp) -> Value:
    axes = stablehlo.GatherDimensionNumbers(site["dimension_numbers"])
    operand, indices = site.operands
    if not operand.tile.size or 0 in site.integers("slice_sizes"):
        return b.constant(0, *site.types[0][::-1])
    return b(
        ops.gather,
        operand,
        _with_vector_axis(b, indices, axes.index_vector_dim),
        sizes=site.integers("slice_sizes"),
        window_axes=tuple(axes.offset_dims),
        dropped_axes=tuple(axes.collapsed_slice_dims),
        batch_axes=tuple(axes.operand_batching_dims),
        index_batch_axes=tuple(axes.start_indices_batching_dims),
        start_axes=tuple(axes.start_index_map),
        vector_axis=axes.index_vector_dim,
    )


@translates("scatter")
def _scatter(b: Builder, site: SourceOp) -> Sequence[Value]:
    axes = stablehlo.ScatterDimensionNumbers(site["scatter_dimension_numbers"])
    operands, indices, updates = ops.scatter_parts(site.operands)
    is_sorted = "indices_are_sorted" in site.op.attributes and site["indices_are_sorted"].value
    return b.emit(
        ops.scatter,
        *operands,
        _with_vector_axis(b, indices, axes.index_vector_dim),
        *updates,
        regions=site.regions,
        unique="unique_indices" in site.op.attributes and site["unique_indices"].value,
        window_axes=tuple(axes.update_window_dims),
        dropped_axes=tuple(axes.inserted_window_dims),
        batch_axes=tuple(axes.input_batching_dims),
        index_batch_axes=tuple(axes.scatter_indices_batching_dims),
        start_axes=tuple(axes.scattered_dims_to_operand_dims),
        vector_axis=axes.index_vector_dim,
        **({"sorted": True} if is_sorted else {}),
    )


def _window(site: SourceOp) -> dict[str, Any]:
    ones = (1,) * len(site.operands[0].shape)
    padding = site.integers("padding", (0,) * 2 * len(ones))
    return {
        "sizes": site.integers("window_dimensions"),
        "steps": site.integers("window_strides", ones),
        "dilations": site.integers("window_dilations", ones),
        "lows": padding[::2],
        "highs": padding[1::2],
        "gaps": tuple(n - 1 for n in site.integers("base_dilations", ones)),
    }


@translates("convolution")
def _convolution(b: Builder, site: SourceOp) -> Value:
    """Groups get an axis of their own, and padding and reversal become ops of their own."""
    axes = stablehlo.ConvDimensionNumbers(site["dimension_numbers"])
    (x, taps), (result,) = site.operands, site.types
    if not (x.tile.size and taps.tile.size and result.size):
        return b.constant(0, result.dtype, result.shape)
    space, window = axes.input_spatial_dimensions, axes.kernel_spatial_dimensions
    x = b.transpose(x, (axes.input_batch_dimension, axes.input_feature_dimension, *space))
    taps = b.transpose(
        taps, (axes.kernel_input_feature_dimension, axes.kernel_output_feature_dimension, *window)
    )
    ones, inputs, outputs = (1,) * len(space), *taps.shape[:2]
    groups = site["feature_group_count"].value * site["batch_group_count"].value
    if site["batch_group_count"].value > 1:
        x = b.reshape(x, (groups, x.shape[0] // groups, *x.shape[1:]))
        x = b.transpose(x, (1, 0, *range(2, len(x.shape))))
    else:
        x = b.reshape(x, (x.shape[0], groups, inputs, *x.shape[2:]))
    taps = b.reshape(taps, (inputs, groups, outputs // groups, *taps.shape[2:]))
    taps = b.transpose(taps, (1, 0, *range(2, len(taps.shape))))
    if flipped := tuple(3 + k for k, flag in enumerate(site.integers("window_reversal")) if flag):
        taps = b(ops.reverse, taps, axes=flipped)
    padding = (0,) * 6 + site.integers("padding", (0, 0) * len(space))
    gaps = (0, 0, 0, *(n - 1 for n in site.integers("lhs_dilation", ones)))
    x = b(ops.pad, x, b.constant(0, x.dtype), lows=padding[::2], highs=padding[1::2], gaps=gaps)
    y = b(
        ops.convolution,
        x,
        taps,
        dtype=result.dtype,
        steps=site.integers("window_strides", ones),
        dilations=site.integers("rhs_dilation", ones),
    )
    places = (axes.output_batch_dimension, axes.output_feature_dimension)
    order = np.argsort((*places, *axes.output_spatial_dimensions)).tolist()
    return b.transpose(b.reshape(y, (y.shape[0], outputs, *y.shape[3:])), order)


@translates("fft")
def _fft(b: Builder, site: SourceOp) -> Value:
    (x,), (result,), lengths = site.operands, site.types, site.integers("fft_length")
    if not result.size:
        return b.constant(0, result.dtype, result.shape)
    kind, rank = site.word("fft_type"), len(x.shape)
    parts = b.emit(
        ops.fft,
        *([x] if kind == "RFFT" else [b(ops.real, x), b(ops.imag, x)]),
        axes=tuple(range(rank - len(lengths), rank)),
        inverse=kind.startswith("I"),
        real=lengths[-1] if lengths and kind.endswith("RFFT") else 0,
    )
    return parts[0] if kind == "IRFFT" else b(ops.complex_, *parts)


def _selecting_window(site: SourceOp) -> dict[str, Any]:
    window = _window(site)
    return {name: window[name] for name in ("sizes", "steps", "lows", "highs")}


def _dot_general(site: SourceOp) -> dict[str, Any]:
    if "algorithm" in site.op.attributes:
        raise VerificationError("it asks for an algorithm")
    axes = stablehlo.DotDimensionNumbers(site["dot_dimension_numbers"])
    return {
        "batch": (tuple(axes.lhs_batching_dimensions), tuple(axes.rhs_batching_dimensions)),
        "contracted": (
            tuple(axes.lhs_contracting_dimensions),
            tuple(axes.rhs_contracting_dimensions),
        ),
    }


def _sort_axis(site: SourceOp) -> dict[str, Any]:
    axis = site["dimension"].value if "dimension" in site.op.attributes else -1
    return {"axis": axis % len(site.operands[0].shape)}


def _behind_barrier(b: Builder, x: Value) -> Value:
    """Drop a barrier on integers, so that indices stay provable through a `jax.checkpoint`."""
    is_exact = x.dtype in INTEGERS
    return b(ops.reshape, x, shape=x.shape) if is_exact else b(ops.optimization_barrier, x)


def _dot(site: SourceOp) -> dict[str, Any]:
    last = len(site.operands[0].shape) - 1
    return {"batch": ((), ()), "contracted": ((last,), (0,))}


def _product(axes: Callable[[SourceOp], dict[str, Any]]) -> Translation:
    """Our dot converts its operands first. XLA converts the sum, if the operands need more room."""

    def translate(b: Builder, site: SourceOp) -> Value:
        given, wanted = site.operands[0].dtype, site.types[0].dtype
        loses_kind = any(given in x and wanted not in x for x in (COMPLEX, FLOATS + COMPLEX))
        loses_bits = part_type(given) == F64 != part_type(wanted)
        is_wider = (loses_kind or loses_bits) and given == site.operands[1].dtype
        total = b(ops.dot, *site.operands, dtype=given if is_wider else wanted, **axes(site))
        return b.convert(total, wanted)

    return translate


translates("dot")(_product(_dot))
translates("dot_general")(_product(_dot_general))
direct("reduce_window", ops.reduce_window, _window)
direct("select_and_scatter", ops.select_and_scatter, _selecting_window)
direct("sort", ops.sort, _sort_axis)
direct("chlo.top_k", ops.top_k, lambda s: {"k": s["k"].value})
for _platform in "cpu", "cu":  # JAX's own, from 0.12
    direct(f"@{_platform}_lgamma_ffi", ops.lgamma)
    direct(f"@{_platform}_digamma_ffi", ops.digamma)
direct("reduce", ops.reduce, lambda s: {"axes": tuple(sorted(s.integers("dimensions")))})
direct("convert", ops.convert, lambda s: {"dtype": s.types[0].dtype})
direct("iota", ops.iota, lambda s: {**s.types[0]._asdict(), "axis": s["iota_dimension"].value})
direct("reshape", ops.reshape, lambda s: {"shape": s.types[0].shape})
direct("transpose", ops.transpose, lambda s: {"order": s.integers("permutation")})
direct("reverse", ops.reverse, lambda s: {"axes": s.integers("dimensions")})
direct("concatenate", ops.concatenate, lambda s: {"axis": s["dimension"].value})
direct("dynamic_slice", ops.dynamic_slice, lambda s: {"sizes": s.types[0].shape})
direct("dynamic_update_slice", ops.dynamic_update_slice)
direct("fma", ops.multiply_add)
direct("while", ops.while_)
direct("case", ops.case)
direct(
    "broadcast_in_dim",
    ops.broadcast,
    lambda s: {"shape": s.types[0].shape, "axes": s.integers("broadcast_dimensions")},
)
direct(
    "slice",
    ops.slice_,
    lambda s: {
        "starts": s.integers("start_indices"),
        "stops": s.integers("limit_indices"),
        "steps": s.integers("strides"),
    },
)
direct(
    "pad",
    ops.pad,
    lambda s: {
        "lows": s.integers("edge_padding_low"),
        "highs": s.integers("edge_padding_high"),
        "gaps": s.integers("interior_padding"),
    },
)
direct("sdy.sharding_constraint", ops.reshape, lambda s: {"shape": s.types[0].shape})
translates("if")(lambda b, s: b.emit(ops.case, *s.operands, regions=s.regions[::-1]))
translates("optimization_barrier")(lambda b, s: [_behind_barrier(b, x) for x in s.operands])
for _kind in KINDS.values():
    if _kind.elementwise:
        translates(_kind.name)(_arithmetic(_kind))
