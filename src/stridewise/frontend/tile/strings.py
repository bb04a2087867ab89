"""Strings. One that holds run-time numbers is `Formatted`, and can only be printed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

from stridewise.frontend.tile import records
from stridewise.frontend.tile.conversions import as_tile
from stridewise.frontend.tile.errors import TileTypeError
from stridewise.frontend.tile.values import (
    Formatted,
    Tile,
    describe,
    is_constant,
    is_number,
    plain,
)

Text: TypeAlias = str | Formatted

_HOLE = "\N{OBJECT REPLACEMENT CHARACTER}"  # stands for a number while Python quotes a string


def pieces_of(text: Any) -> tuple[Any, ...]:
    if not isinstance(text, Text):
        raise TileTypeError(f"Expected a string, not {describe(text)}")
    return (text,) if isinstance(text, str) else text.pieces


def concatenate(texts: Iterable[Any]) -> Text:
    pieces = [""]
    for first, *rest in map(pieces_of, texts):
        pieces[-1:] = pieces[-1] + first, *rest
    return Formatted(tuple(pieces)) if len(pieces) > 1 else pieces[0]


def join(separator: Any, texts: Any, /) -> Text:
    if not isinstance(texts, tuple):
        raise TileTypeError(f"Expected a tuple of strings to join, not {describe(texts)}")
    return concatenate([x for text in texts for x in (separator, text)][1:])


def formatted(value: Any, format: str = "") -> Any:
    """One field of an f-string."""
    if is_number(value) and (format or type(value) is not int):
        return Formatted(("", (as_tile(value), format), ""))
    if format:
        raise TileTypeError(f"The format spec {format!r} cannot be applied to {describe(value)}")
    if records.special(value, "format"):
        raise TileTypeError(f"The custom __format__() of {type(value).__name__} is not supported")
    return str_(value)


def _by_method(value: Any, name: str) -> Any:
    text = records.call_special(value, name)
    if text is not NotImplemented and not isinstance(text, Text):
        raise TileTypeError(f"__{name}__() must return a string, not {describe(text)}")
    return text


def str_(value: Any = "", /) -> Any:
    if isinstance(value, Text):
        return value
    if (text := _by_method(value, "str")) is not NotImplemented:
        return text
    composite = isinstance(value, tuple) or records.is_users(value)
    return repr_(value) if composite or not is_constant(value) else str(plain(value))


def _listed(opening: str, members: Iterable[Text], closing: str) -> Text:
    return concatenate((opening, join(", ", tuple(members)), closing))


def repr_(value: Any, /) -> Any:
    if (text := _by_method(value, "repr")) is not NotImplemented:
        return text
    if isinstance(value, Formatted):
        pieces = [*value.pieces]
        pieces[::2] = repr(_HOLE.join(pieces[::2])).split(_HOLE)
        return Formatted(tuple(pieces))
    if isinstance(value, tuple):
        return _listed("(", map(repr_, value), ",)" if len(value) == 1 else ")")
    if records.is_users(value):
        name = type(value).__qualname__
        if not records.is_generated(type(value).__repr__):
            return f"<{name} object>"
        shown = (field.name for field in dataclasses.fields(value) if field.repr)
        fields = (concatenate((f"{x}=", repr_(getattr(value, x)))) for x in shown)
        return _listed(f"{name}(", fields, ")")
    if is_constant(value):
        return repr(plain(value))
    return formatted(value) if isinstance(value, Tile) else f"<{describe(value)}>"
