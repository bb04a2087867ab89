"""Python's operators and built-in functions, on all the values of the language."""

from __future__ import annotations

import ast
import builtins
import contextlib
import enum
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from stridewise.frontend.tile import arithmetic, debugging, dtypes, reductions, shapes, views
from stridewise.frontend.tile.conversions import (
    as_tile,
    common_dtype,
    convert,
    integer_scalar,
    number,
)
from stridewise.frontend.tile.errors import TileTypeError, TileValueError
from stridewise.frontend.tile.values import (
    Array,
    ArrayList,
    Range,
    Tile,
    constant_integer,
    describe,
    expect,
    fields_of,
    is_constant,
    is_loose,
    is_number,
    is_record,
    plain,
)

# Each operator's name in `operator` and in the special methods of a class, and its function.
BINARY: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", arithmetic.add),
    ast.Sub: ("sub", arithmetic.sub),
    ast.Mult: ("mul", arithmetic.mul),
    ast.Div: ("truediv", arithmetic.truediv),
    ast.FloorDiv: ("floordiv", arithmetic.floordiv),
    ast.Mod: ("mod", arithmetic.mod),
    ast.Pow: ("pow", arithmetic.pow_),
    ast.MatMult: ("matmul", reductions.matmul),
    ast.BitAnd: ("and", arithmetic.bitwise_and),
    ast.BitOr: ("or", arithmetic.bitwise_or),
    ast.BitXor: ("xor", arithmetic.bitwise_xor),
    ast.LShift: ("lshift", arithmetic.bitwise_lshift),
    ast.RShift: ("rshift", arithmetic.bitwise_rshift),
    ast.Eq: ("eq", arithmetic.equal),
    ast.NotEq: ("ne", arithmetic.not_equal),
    ast.Lt: ("lt", arithmetic.less),
    ast.LtE: ("le", arithmetic.less_equal),
    ast.Gt: ("gt", arithmetic.greater),
    ast.GtE: ("ge", arithmetic.greater_equal),
}
UNARY: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.USub: ("neg", arithmetic.negative),
    ast.UAdd: ("pos", number),
    ast.Invert: ("invert", arithmetic.bitwise_not),
}


def truth(value: Any = False, /) -> Tile | bool:
    """A condition: a Python bool if it is known, otherwise a bool_ scalar."""
    if isinstance(value, tuple):
        return bool(value)
    if isinstance(value, Tile) and not value.shape and value.literal is None:
        return convert(value, dtypes.bool_)
    if is_constant(value):
        return bool(plain(value))
    advice = "; use item(), a reduction or where()" if isinstance(value, Tile) else ""
    raise TileTypeError(f"Expected a scalar for a condition, not {describe(value)}{advice}")


def negation(value: Any, /) -> Any:
    return arithmetic.bitwise_not(truth(value))


def _all(conditions: list[Any]) -> Any:
    result: Any = True
    for condition in map(truth, conditions):
        if condition is False:
            return False
        if condition is not True:
            result = condition if result is True else arithmetic.bitwise_and(result, condition)
    return result


def _equal(x: Any, y: Any) -> Any:
    if is_number(x) and is_number(y):
        return arithmetic.equal(x, y)
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and _all(list(map(_equal, x, y)))
    if is_record(x) and type(x) is type(y) and type(x).__module__ != Tile.__module__:
        return _equal(tuple(fields_of(x).values()), tuple(fields_of(y).values()))
    if is_constant(x) and is_constant(y):
        return bool(plain(x) == plain(y))
    if x is None or y is None:
        return False
    raise TileTypeError(f"Cannot compare {describe(x)} with {describe(y)}")


def binary(kind: type, x: Any, y: Any) -> Any:
    if kind in (ast.Is, ast.IsNot):
        if not any(side is None or isinstance(side, enum.Enum | dtypes.DType) for side in (x, y)):
            raise TileTypeError("One side of `is` must be None, a dtype or a member of an enum")
        return (x is y) == (kind is ast.Is)
    if kind in (ast.In, ast.NotIn):
        if not isinstance(y, tuple | dict):
            raise TileTypeError(f"Expected a tuple after `in`, not {describe(y)}")
        absent = _all([negation(_equal(x, member)) for member in y])
        return absent if kind is ast.NotIn else negation(absent)
    name, function = BINARY[kind]
    if is_number(x) and is_number(y):
        return function(x, y)
    if kind in (ast.Eq, ast.NotEq):
        return _equal(x, y) if kind is ast.Eq else negation(_equal(x, y))
    if kind is ast.Add and any(isinstance(x, t) and isinstance(y, t) for t in (tuple, str)):
        return x + y
    if kind is ast.Mult and (isinstance(x, tuple) or isinstance(y, tuple)):
        members, count = (x, y) if isinstance(x, tuple) else (y, x)
        return members * constant_integer(count, "the repetitions of a tuple")
    if name in ("lt", "le", "gt", "ge") and type(x) is type(y) and is_constant((x, y)):
        with contextlib.suppress(TypeError):
            return getattr(operator, name)(plain(x), plain(y))
    raise TileTypeError(f"Unsupported operands for `{name}`: {describe(x)} and {describe(y)}")


def subscript(value: Any, key: Any, /) -> Any:
    match value:
        case Tile():
            return shapes.subscript(value, key)
        case ArrayList():
            return views.list_member(value, key)
        case tuple() if isinstance(key, slice):
            bounds = key.start, key.stop, key.step
            start, stop, step = (x if x is None else constant_integer(x, "a slice") for x in bounds)
            if step == 0:
                raise TileValueError("The step of a slice cannot be zero")
            return value[start:stop:step]
        case tuple():
            if not -len(value) <= (index := constant_integer(key, "a tuple's index")) < len(value):
                raise TileTypeError(f"Index {index} is out of range for a tuple of {len(value)}")
            return value[index]
        case dict():
            if expect(key, str, "a key") not in value:
                raise TileTypeError(f"There is no keyword argument {key!r}")
            return value[key]
    advice = "; use load() or gather()" if isinstance(value, Array) else ""
    raise TileTypeError(f"Cannot subscript {describe(value)}{advice}")


def range_(*bounds: Any) -> Range:
    if not 1 <= len(bounds) <= 3:
        raise TileTypeError(f"range() takes 1 to 3 arguments, not {len(bounds)}")
    for bound in bounds:
        integer_scalar(bound, "a bound of range()")
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if is_constant(step) and plain(step) <= 0:
        raise TileTypeError(f"The step of range() must be positive, not {plain(step)}")
    dtype = common_dtype(*map(as_tile, (start, stop, step)))
    return Range(convert(start, dtype), convert(stop, dtype), convert(step, dtype))


def length(value: Any, /) -> Any:
    if isinstance(value, ArrayList):
        return value.table.shape[0]
    if not isinstance(value, tuple | str | dict):
        raise TileTypeError(f"len() takes a tuple or a list of arrays, not {describe(value)}")
    return len(value)


def tuple_(value: Any = (), /) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        raise TileTypeError(f"tuple() takes a tuple or a generator, not {describe(value)}")
    return tuple(value)


def on_constants(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of Python's that a kernel may call only on constants."""

    def fold(*arguments: Any) -> Any:
        if not all(is_loose(x) or isinstance(x, str) for x in plain(arguments)):
            raise TileTypeError(
                f"{function.__name__}() takes only constants in a kernel, not {describe(arguments)}"
            )
        try:
            return function(*plain(arguments))
        except (ArithmeticError, ValueError) as error:
            raise TileValueError(f"{function.__name__}(): {error}") from None
        except TypeError as error:
            raise TileTypeError(f"{function.__name__}(): {error}") from None

    return fold


def _as_function(kind: type) -> Callable[..., Any]:
    return lambda x, y, /: binary(kind, x, y)


BUILTINS: dict[Any, Callable[..., Any]] = {
    builtins.abs: arithmetic.abs_,
    builtins.bool: truth,
    builtins.divmod: arithmetic.divmod_,
    builtins.float: on_constants(float),
    builtins.int: on_constants(int),
    builtins.len: length,
    builtins.max: arithmetic.maximum,
    builtins.min: arithmetic.minimum,
    builtins.pow: arithmetic.pow_,
    builtins.print: debugging.print_,
    builtins.range: range_,
    builtins.slice: lambda *bounds: slice(*bounds),
    builtins.tuple: tuple_,
    operator.abs: arithmetic.abs_,
    operator.getitem: subscript,
    operator.not_: negation,
    **{getattr(operator, f"__{name}__"): _as_function(kind) for kind, (name, _) in BINARY.items()},
    **{getattr(operator, name): function for name, function in UNARY.values()},
    **{
        function: on_constants(function)
        for function in filter(inspect.isbuiltin, vars(math).values())
    },
}
