"""Printing and assertions at run time."""

from __future__ import annotations

import re
from typing import Any

from stridewise import ir
from stridewise.frontend.tile import dtypes, strings
from stridewise.frontend.tile.conversions import as_tile, convert
from stridewise.frontend.tile.emitter import current
from stridewise.frontend.tile.errors import TileTypeError
from stridewise.frontend.tile.values import Tile, describe, expect
from stridewise.ir import ops

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(?:hh|h|ll|l|z|j|t|L)?(.?)", re.DOTALL)
_PYTHON_FORMAT = re.compile(r"([<>^]?)([-+ ]?#?0?\d*(?:\.\d+)?)([diuoxXeEfFgGaA]?)")


class _Printer:
    """Gathers text and scalars into as few `print` ops as it can."""

    def __init__(self) -> None:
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
        if (letter in "eEfFgGaA") != tile.dtype.is_float:
            raise TileTypeError(f"The format %{letter} is incompatible with {describe(tile)}")
        if tile.dtype.is_float:
            tile = convert(tile, dtypes.float64)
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


def print_(*args: Any, sep: Any = " ", end: Any = "\n") -> None:
    """Print tiles, scalars, tuples, dataclasses and f-strings when the block runs."""
    strings.pieces_of(sep)
    line = strings.concatenate((strings.join(sep, tuple(map(strings.str_, args))), end))
    printer, (first, *rest) = _Printer(), strings.pieces_of(line)
    printer.text(first)
    for (tile, format), text in zip(rest[::2], rest[1::2], strict=True):
        if not (match := _PYTHON_FORMAT.fullmatch(format)):
            raise TileTypeError(f"Unsupported format spec {format!r} for {describe(tile)}")
        printer.tile(tile, "-" * (match[1] == "<") + match[2], match[3])
        printer.text(text)
    printer.flush()


def printf(format: Any, *args: Any) -> None:
    """Print tiles by a format of C's, whose conversions apply to each element."""
    printer, tiles = _Printer(), list(map(as_tile, args))
    first, *rest = _CONVERSION.split(expect(format, str, "the format"))
    printer.text(first)
    for flags, letter, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if letter == "%":
            printer.text("%")
        elif not letter or letter not in "diuoxXeEfFgGaA":
            raise TileTypeError(f"The format {format!r} holds %{letter}, which is not supported")
        elif not tiles:
            raise TileTypeError(f"Not enough arguments for the format {format!r}")
        else:
            printer.tile(tiles.pop(0), flags, letter)
        printer.text(text)
    if tiles:
        raise TileTypeError(f"Too many arguments for the format {format!r}")
    printer.flush()


def assert_(cond: Any, /, message: Any = None) -> None:
    """Make the launch fail unless every element of `cond` is true."""
    b, holds = current(), as_tile(cond)
    if holds.dtype is not dtypes.bool_:
        raise TileTypeError(f"Expected booleans for the condition, not {describe(cond)}")
    detail = "" if message is None else f": {expect(message, str, 'the message')}"
    filename, _, line, *_ = b.locate()
    b.emit(ops.check, holds.value, message=f"{filename}:{line}: assertion failed{detail}")
