"""Printing and assertions at run time."""

from __future__ import annotations

import re
from typing import Any

from stridewise import ir
from stridewise.frontend.tile import dtypes
from stridewise.frontend.tile.conversions import as_tile, convert
from stridewise.frontend.tile.emitter import current
from stridewise.frontend.tile.errors import TileTypeError, TileUnsupportedFeatureError
from stridewise.frontend.tile.values import (
    Formatted,
    Tile,
    describe,
    expect,
    fields_of,
    is_constant,
    is_number,
    is_record,
)
from stridewise.ir import ops

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(?:hh|h|ll|l|z|j|t|L)?(.?)", re.DOTALL)
_PYTHON_FORMAT = re.compile(r"([<>]?)([-+ ]?#?0?\d*(?:\.\d+)?)([doxXeEfFgG]?)")


class _Printer:
    """Gathers text and scalars into as few `print` ops as it can."""

    def __init__(self) -> None:
        current().require_run_time("Printing")
        self.format = ""
        self.operands: list[ir.Value] = []

    def text(self, text: str) -> None:
        self.format += text.replace("%", "%%")

    def flush(self) -> None:
        if self.format:
            current().emit(ops.print_, *self.operands, format=self.format)
        self.format, self.operands = "", []

    def tile(self, tile: Tile, flags: str = "", letter: str = "") -> None:
        unsigned = tile.dtype.is_integer and not tile.dtype.is_signed
        letter = letter or ("f" if tile.dtype.is_float else "d")
        if letter in "eEfFgG":
            tile = convert(tile, dtypes.float64)
        elif tile.dtype.is_float:
            raise TileTypeError(f"The format %{letter} takes integers, not {describe(tile)}")
        elif unsigned or letter in "uoxX":
            bits = convert(tile, dtypes.FROM_NUMPY[ir.unsigned(tile.dtype.storage)])
            tile, letter = convert(bits, dtypes.uint64), "ll" + ("u" if letter in "di" else letter)
        else:
            tile, letter = convert(tile, dtypes.int64), "lld"
        self._elements(tile.value, [], f"%{flags}{letter}")

    def _elements(self, value: ir.Value, index: list[ir.Value], conversion: str) -> None:
        b, rank = current(), len(value.shape)
        if len(index) == rank:
            window = b(ops.dynamic_slice, value, *index, sizes=(1,) * rank) if rank else value
            self.format += conversion
            self.operands.append(b.reshape(window, ()))
            return
        self.text("[")
        self.flush()
        with b.loop(b.constant(0), b.constant(value.shape[len(index)])) as counter:
            with b.when(b(ops.less, b.constant(0), counter)):
                b.emit(ops.print_, format=", ")
            self._elements(value, [*index, counter], conversion)
            self.flush()
        self.text("]")

    def value(self, value: Any, format: str = "", *, quoted: bool = False) -> None:
        if isinstance(value, Formatted):
            for piece in value.pieces:
                self.value(*piece)
        elif is_number(value) and (format or isinstance(value, Tile | float)):
            if not (match := _PYTHON_FORMAT.fullmatch(format)):
                raise TileTypeError(f"Unsupported format {format!r} for {describe(value)}")
            self.tile(as_tile(value), "-" * (match[1] == "<") + match[2], match[3])
        elif format:
            raise TileTypeError(f"A format cannot be applied to {describe(value)}")
        elif isinstance(value, tuple):
            self._listed("(", [("", x) for x in value], ",)" if len(value) == 1 else ")")
        elif is_record(value) and not type(value).__module__.startswith(__package__):
            named = [(f"{name}=", x) for name, x in fields_of(value).items()]
            self._listed(f"{type(value).__name__}(", named, ")")
        elif is_constant(value):
            self.text(repr(value) if quoted and isinstance(value, str) else str(value))
        else:
            raise TileTypeError(f"Cannot print {describe(value)}")

    def _listed(self, opening: str, members: list[tuple[str, Any]], closing: str) -> None:
        self.text(opening)
        for position, (label, member) in enumerate(members):
            self.text(", " * bool(position) + label)
            self.value(member, quoted=True)
        self.text(closing)


def print_(*args: Any, sep: Any = " ", end: Any = "\n") -> None:
    """Print tiles, scalars, tuples and f-strings when the block runs."""
    printer = _Printer()
    for position, argument in enumerate(args):
        printer.text(expect(sep, str, "sep") if position else "")
        printer.value(argument)
    printer.text(expect(end, str, "end"))
    printer.flush()


def printf(format: Any, *args: Any) -> None:
    """Print tiles by a format of C's, whose conversions apply to each element."""
    printer, tiles = _Printer(), list(map(as_tile, args))
    first, *rest = _CONVERSION.split(expect(format, str, "the format"))
    printer.text(first)
    for flags, letter, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if letter == "%":
            printer.text("%")
        elif letter in ("a", "A"):
            raise TileUnsupportedFeatureError(f"The format %{letter} is not supported")
        elif not letter or letter not in "diuoxXeEfFgG":
            raise TileTypeError(f"Specifier %{letter} in {format!r} is not supported")
        elif not tiles:
            raise TileTypeError(f"Not enough arguments for the format {format!r}")
        elif letter in "eEfFgG" and not tiles[0].dtype.is_float:
            raise TileTypeError(f"The format %{letter} takes floats, not {describe(tiles[0])}")
        else:
            printer.tile(tiles.pop(0), flags, letter)
        printer.text(text)
    if tiles:
        raise TileTypeError(f"Too many arguments for the format {format!r}")
    printer.flush()


def assert_(cond: Any, /, message: Any = None) -> None:
    """Make the launch fail unless every element of `cond` is true."""
    b, holds = current(), as_tile(cond)
    b.require_run_time("assert_()")
    if holds.dtype is not dtypes.bool_:
        raise TileTypeError(f"Expected booleans for the condition, not {describe(cond)}")
    detail = "" if message is None else f": {expect(message, str, 'the message')}"
    filename, _, line, *_ = b.locate()
    b.emit(ops.check, holds.value, message=f"{filename}:{line}: assertion failed{detail}")
