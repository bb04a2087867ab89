"""Compile-time evaluation by Python itself, and the functions that exist only for a GPU."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from stridewise.frontend.tile.conversions import integer_scalar
from stridewise.frontend.tile.emitter import current
from stridewise.frontend.tile.errors import (
    StaticException,
    TileError,
    TileStaticAssertionError,
    TileStaticEvalError,
    TileSyntaxError,
    TileTypeError,
    TileUnsupportedFeatureError,
)
from stridewise.frontend.tile.functions import Frame
from stridewise.frontend.tile.joins import Unusable
from stridewise.frontend.tile.values import constant_integer, describe, is_constant, plain

MOST_ITERATIONS = 1000


def evaluate(node: ast.expr, frame: Frame, finish: Callable[[Any], Any] = lambda x: x) -> Any:
    """Run an expression, then `finish` on its value. Tiles and arrays stand for themselves."""
    host = frame.function.host
    names = host.__globals__ | frame.outer_names()
    for part in ast.walk(node):
        if isinstance(part, ast.NamedExpr):
            raise TileSyntaxError("An expression evaluated at compile time cannot assign variables")
        if isinstance(part, ast.Name) and (owner := frame.owner(part.id)):
            names[part.id] = owner.variables.get(part.id, Unusable(""))
            if isinstance(names[part.id], Unusable):
                del names[part.id]
    b = current()
    b.evaluating_statically = True
    try:
        return finish(eval(compile(ast.Expression(node), host.__code__.co_filename, "eval"), names))
    except TileError:
        raise
    except Exception as error:
        raise wrapped(error) from error
    finally:
        b.evaluating_statically = False


def wrapped(error: BaseException) -> StaticException:
    return StaticException(
        f"Exception was raised at compile time ({type(error).__name__}: {error})"
    )


def items(iterable: Any) -> tuple[Any, ...]:
    if not isinstance(iterable, Iterable):
        raise TileTypeError(f"static_iter() takes an iterable, not {describe(iterable)}")
    found = tuple(itertools.islice(iterable, MOST_ITERATIONS + 1))
    if len(found) > MOST_ITERATIONS:
        raise TileStaticEvalError(
            f"Maximum number of iterations ({MOST_ITERATIONS}) exceeded in static_iter()"
        )
    return found


def _misplaced(name: str, place: str) -> NoReturn:
    current().require_run_time(f"A nested {name}()")
    raise TileSyntaxError(f"{name}() must be called by its name, {place}")


def static_eval(expr: Any, /) -> Any:
    """The value of an expression, evaluated by Python when the kernel is compiled."""
    _misplaced("static_eval", "with one expression")


def static_assert(condition: Any, message: Any = None, /) -> None:
    """Refuse to compile unless the condition, evaluated as by `static_eval`, holds."""
    _misplaced("static_assert", "with a condition and perhaps a message")


def static_iter(iterable: Any) -> Any:
    """Unroll a `for` over an iterable, which is evaluated as by `static_eval`."""
    _misplaced("static_iter", "as the iterable of a `for`")


def static_exception(exc: Any, /) -> BaseException:
    """`raise static_exception(e)` refuses to compile if the statement is reached."""
    _misplaced("static_exception", "right after `raise`")


def ensure_constant(value: Any, /) -> Any:
    """The value, which must be known at compile time."""
    if not is_constant(value):
        raise TileStaticAssertionError(
            f"Argument of ensure_constant() is not a compile-time constant, but {describe(value)}"
        )
    return value


def assume_divisible_by(x: Any, divisor: Any) -> Any:
    """x itself. The promise is of no use on the CPU."""
    integer_scalar(x, "x", signed=False)
    if (divisor := constant_integer(divisor, "the divisor")) <= 0:
        raise TileTypeError(f"The divisor must be a positive integer, not {divisor}")
    if is_constant(x) and plain(x) % divisor:
        raise TileTypeError(f"The constant {plain(x)} is not divisible by {divisor}")
    return x


def grid_dependency_control_wait() -> None:
    """Nothing: an earlier launch has always finished."""


def grid_dependency_control_launch_dependents() -> None:
    """Nothing: a later launch always waits for this one."""


def unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        """This needs an NVIDIA GPU."""
        raise TileUnsupportedFeatureError(f"{name} is not supported on the CPU")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse
