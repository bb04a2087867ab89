"""Interpreting expressions. Calls of the user's functions are inlined."""

from __future__ import annotations

import abc
import ast
import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stridewise.frontend.tile import operators, reductions, static, values
from stridewise.frontend.tile.branches import choose, usable
from stridewise.frontend.tile.conversions import as_tile
from stridewise.frontend.tile.dtypes import DType
from stridewise.frontend.tile.errors import (
    TileStaticAssertionError,
    TileSyntaxError,
    TileTypeError,
    TileValueError,
)
from stridewise.frontend.tile.functions import Frame, Function, assigned_names
from stridewise.frontend.tile.operators import truth
from stridewise.frontend.tile.values import Method, describe, is_constant, is_loose, lift, plain

_ATTRIBUTES = {  # beside the methods
    values.Tile: ("dtype", "shape", "ndim"),
    values.Array: ("dtype", "shape", "strides", "ndim"),
    values.TiledView: ("dtype", "tile_shape", "traversal_steps"),
    values.RawArrayMemory: ("dtype",),
    values.Slice: ("start", "length"),
    DType: ("name", "bitwidth"),
}


def is_ours(thing: Any) -> bool:
    """Whether a function or a class is part of the language, and so is run and not inlined."""
    if isinstance(thing, types.FunctionType):
        return thing.__globals__.get("__package__") == __package__
    return isinstance(thing, type) and thing.__module__.startswith(__package__)


def unsupported_syntax(node: ast.AST) -> TileSyntaxError:
    advice = {
        ast.List: "; use a tuple",
        ast.ListComp: "; use tuple(... for x in ct.static_iter(...))",
        ast.Assert: "; use ct.assert_() or ct.static_assert()",
    }
    return TileSyntaxError(f"Unsupported syntax: {type(node).__name__}{advice.get(type(node), '')}")


def bind(name: str, signature: inspect.Signature, *given: Any) -> inspect.BoundArguments:
    arguments, keywords = given
    try:
        return signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise TileTypeError(f"{name}(): {error}") from None


class Evaluator(abc.ABC):
    """After an error, `frames` is left as it was, and so tells where the error arose."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @abc.abstractmethod
    def inline(self, function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The result of a call of the user's code."""

    def evaluate(self, node: ast.expr) -> Any:
        frame = self.frame
        outer, frame.node = frame.node, node
        value = self._evaluate(node)
        frame.node = outer
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        evaluate = self.evaluate
        match node:
            case ast.Constant(value):
                return lift(value)
            case ast.Name(name):
                return self._variable(name)
            case ast.Tuple(members):
                return tuple(self._spread(members))
            case ast.Attribute(owner, name):
                return self.attribute(evaluate(owner), name)
            case ast.Subscript(owner, key):
                value, index = evaluate(owner), evaluate(key)
                if method := self._special(value, "getitem"):
                    return self.call(method, [index], {})
                return operators.subscript(value, index)
            case ast.Slice(start, stop, step):
                return slice(*(bound and evaluate(bound) for bound in (start, stop, step)))
            case ast.UnaryOp(ast.Not(), operand):
                return operators.negation(self.condition(operand))
            case ast.UnaryOp(op, operand):
                (name, function), value = operators.UNARY[type(op)], evaluate(operand)
                method = self._special(value, name)
                return self.call(method, [], {}) if method else function(value)
            case ast.BinOp(left, op, right):
                return self.binary(op, evaluate(left), evaluate(right))
            case ast.BoolOp(op, operands):
                return self._short_circuit(isinstance(op, ast.And), operands)
            case ast.Compare(left, comparisons, operands):
                return self._chain(evaluate(left), list(zip(comparisons, operands, strict=True)))
            case ast.IfExp(test, body, other):
                return choose(self.condition(test), lambda: evaluate(body), lambda: evaluate(other))
            case ast.Lambda():
                return Function.nested(node, self.frame, evaluate)
            case ast.JoinedStr(parts):
                return self._formatted(parts)
            case ast.Call():
                return self._call(node)
        raise unsupported_syntax(node)

    def condition(self, node: ast.expr) -> Any:
        outer, self.frame.node = self.frame.node, node
        value = self.evaluate(node)
        method = self._special(value, "bool")
        holds = truth(self.call(method, [], {}) if method else value)
        self.frame.node = outer
        return holds

    def _variable(self, name: str) -> Any:
        if (owner := self.frame.owner(name)) is None:
            return lift(self.frame.host_value(name))
        if name not in owner.variables:
            raise TileSyntaxError(f"Undefined variable `{name}`: it is read before it is set")
        return usable(owner.variables[name])

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.frame.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                if any(isinstance(member, ast.Starred) for member in targets):
                    raise TileSyntaxError("Unsupported syntax: a starred target; slice the tuple")
                if not isinstance(value, tuple):
                    raise TileTypeError(f"Expected a tuple to unpack, not {describe(value)}")
                if len(value) != len(targets):
                    amount = "many" if len(value) > len(targets) else "few"
                    raise TileValueError(
                        f"Too {amount} values to unpack (expected {len(targets)}, got {len(value)})"
                    )
                for member, part in zip(targets, value, strict=True):
                    self.assign(member, part)
            case _:
                raise TileTypeError(
                    "Only variables can be assigned: tiles, tuples and dataclasses are immutable, "
                    "and arrays are written with store() or scatter()"
                )

    def _spread(self, nodes: Sequence[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if not isinstance(node, ast.Starred):
                yield self.evaluate(node)
            elif isinstance(members := self.evaluate(node.value), tuple):
                yield from members
            else:
                raise TileTypeError(f"Expected a tuple after *, not {describe(members)}")

    def attribute(self, value: Any, name: str) -> Any:
        if is_loose(value):
            value = as_tile(value)
        declared = inspect.getattr_static(type(value), name, None)
        if is_ours(type(value)) and not isinstance(value, enum.Enum):
            known = _ATTRIBUTES.get(values.Tile if isinstance(value, values.Tile) else type(value))
            if isinstance(declared, Method) or name in (known or ()):
                return getattr(value, name)
        elif isinstance(declared, property) and values.is_record(value):
            return self.call(declared.fget, [value], {})
        elif hasattr(value, name):
            return lift(getattr(value, name))
        raise TileTypeError(f"No such attribute `{name}` on {describe(value)}")

    def _special(self, value: Any, name: str) -> Any:
        """A special method that the user wrote for a dataclass, bound to `value`."""
        method = getattr(type(value), f"__{name}__", None) if values.is_record(value) else None
        if not isinstance(method, types.FunctionType) or is_ours(type(value)):
            return None
        generated = inspect.unwrap(method).__code__.co_filename == "<string>"
        return None if generated else types.MethodType(method, value)

    def binary(self, op: ast.AST, x: Any, y: Any) -> Any:
        name = operators.BINARY.get(type(op), [""])[0]
        for owner, special, other in (x, name, y), (y, f"r{name}", x):
            if method := self._special(owner, special):
                return self.call(method, [other], {})
        return operators.binary(type(op), x, y)

    def _short_circuit(self, conjunction: bool, operands: Sequence[ast.expr]) -> Any:
        first = self.condition(operands[0])
        if len(operands) == 1:
            return first
        sides = [lambda: self._short_circuit(conjunction, operands[1:]), lambda: not conjunction]
        return choose(first, *sides[:: 1 if conjunction else -1])

    def _chain(self, left: Any, links: list[tuple[ast.cmpop, ast.expr]]) -> Any:
        (op, node), *rest = links
        holds = self.binary(op, left, right := self.evaluate(node))
        if not rest:
            return holds
        return choose(truth(holds), lambda: truth(self._chain(right, rest)), lambda: False)

    def _formatted(self, parts: Sequence[ast.expr]) -> Any:
        pieces = []
        for part in parts:
            if not isinstance(part, ast.FormattedValue):
                pieces.append((self.evaluate(part), ""))
                continue
            value = self.evaluate(part.value)
            if part.conversion != -1 and is_constant(value):
                value = {"s": str, "r": repr, "a": ascii}[chr(part.conversion)](plain(value))
            format = self.evaluate(part.format_spec) if part.format_spec else ""
            pieces.append((value, values.expect(format, str, "a format")))
        if all(type(value) in (str, int, DType) and not format for value, format in pieces):
            return "".join(str(value) for value, _ in pieces)
        return values.Formatted(tuple(pieces))

    def argument_of(self, node: ast.expr | None, marker: Callable[..., Any]) -> ast.expr | None:
        """The expression in `marker(expression)`, if that is what the node is."""
        match node:
            case ast.Call(ast.Name() | ast.Attribute() as callee, [argument], []):
                return argument if self.evaluate(callee) is marker else None
        return None

    def static_items(self, node: ast.expr) -> tuple[Any, ...] | None:
        """The items of `static_iter(...)`, if that is what the node is."""
        if (iterable := self.argument_of(node, static.static_iter)) is None:
            return None
        return tuple(map(lift, static.evaluate(iterable, self.frame, static.items)))

    def _comprehension(self, node: ast.GeneratorExp) -> tuple[Any, ...]:
        def generate(clauses: list[ast.comprehension]) -> Iterator[Any]:
            if not clauses:
                yield self.evaluate(node.elt)
                return
            if (items := self.static_items(clauses[0].iter)) is None:
                raise TileSyntaxError("A generator expression must iterate over ct.static_iter()")
            self.frame.names |= {*assigned_names(clauses[0].target)}
            for item in items:
                self.assign(clauses[0].target, item)
                tests = (values.expect(self.condition(x), bool, "a filter") for x in clauses[0].ifs)
                if all(tests):
                    yield from generate(clauses[1:])

        outer = self.frame
        self.frames[-1] = Frame(outer.function, outer, frozenset(), {}, node)
        members = tuple(generate(node.generators))
        self.frames[-1] = outer
        return members

    def _static_assert(self, condition: ast.expr, message: ast.expr | None = None) -> None:
        holds = plain(lift(static.evaluate(condition, self.frame)))
        if not values.expect(holds, bool, "the condition of static_assert()"):
            text = message and static.evaluate(message, self.frame)
            detail = "" if text is None or str(text) == "" else f": {text}"
            raise TileStaticAssertionError(f"Static assertion failed{detail}")

    def _call(self, node: ast.Call) -> Any:
        callee = self.evaluate(node.func)
        if not node.keywords and not any(isinstance(x, ast.Starred) for x in node.args):
            match node.args:
                case [expression] if callee is static.static_eval:
                    return lift(static.evaluate(expression, self.frame))
                case [_] | [_, _] if callee is static.static_assert:
                    return self._static_assert(*node.args)
                case [ast.GeneratorExp() as generator] if callee is tuple:
                    return self._comprehension(generator)
        arguments = list(self._spread(node.args))
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            more = {keyword.arg: value} if keyword.arg else value
            if not isinstance(more, dict):
                raise TileTypeError(f"Expected keyword arguments after **, not {describe(more)}")
            if repeated := more.keys() & keywords.keys():
                raise TileTypeError(f"Multiple values for the keyword argument {min(repeated)!r}")
            keywords |= more
        return self.call(callee, arguments, keywords)

    def call(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(callee, Function):
            return self.inline(callee, arguments, keywords)
        if isinstance(callee, types.MethodType):
            return self.call(callee.__func__, [callee.__self__, *arguments], keywords)
        if isinstance(callee, functools.partial):
            preset = {name: lift(value) for name, value in callee.keywords.items()}
            return self.call(callee.func, [*lift(callee.args), *arguments], preset | keywords)
        if method := self._special(callee, "call"):
            return self.call(method, arguments, keywords)
        if callee is dataclasses.replace and len(arguments) == 1 and values.is_record(arguments[0]):
            return self._construct(type(arguments[0]), [], values.fields_of(*arguments) | keywords)
        if callee is getattr and len(arguments) == 2:
            return self.attribute(arguments[0], values.expect(arguments[1], str, "the name"))
        if callee is len and len(arguments) == 1 and (method := self._special(arguments[0], "len")):
            return self.call(method, [], {})
        if isinstance(callee, types.BuiltinFunctionType | type) and callee in operators.BUILTINS:
            return self._run(callee.__name__, operators.BUILTINS[callee], arguments, keywords)
        if isinstance(callee, DType):
            return self._run(callee.name, callee, arguments, keywords)
        if isinstance(callee, type):
            return self._construct(callee, arguments, keywords)
        if not isinstance(callee, types.FunctionType):
            name = getattr(callee, "__name__", None) or describe(callee)
            raise TileTypeError(f"Cannot call {name} in a kernel")
        if not is_ours(callee):
            return self.inline(Function.of(callee), arguments, keywords)
        if not hasattr(callee, "callable_in_kernels"):
            return self._run(callee.__name__.rstrip("_"), callee, arguments, keywords)
        if not callee.callable_in_kernels:
            raise TileTypeError(f"{callee.__name__} is declared with tile=False")
        return self.call(inspect.getattr_static(callee, "__wrapped__"), arguments, keywords)

    def _run(
        self, name: str, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        """Call a function of the language."""
        if function in (reductions.reduce, reductions.scan):
            bound = bind(name, inspect.signature(function), arguments, keywords)
            combine = bound.arguments["func"]
            bound.arguments["func"] = lambda *elements: self.call(combine, elements, {})
            return function(*bound.args, **bound.kwargs)
        try:
            return function(*arguments, **keywords)
        except TypeError:
            bind(name, inspect.signature(function), arguments, keywords)
            raise

    def _construct(self, kind: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if issubclass(kind, enum.Enum):
            return operators.on_constants(kind)(*arguments)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return lift(self._run(kind.__name__, kind, arguments, keywords))
        if "__dataclass_params__" not in vars(kind):
            raise TileTypeError(f"Cannot call {kind.__name__} in a kernel")
        if not vars(kind)["__dataclass_params__"].frozen:
            raise TileTypeError(f"Only frozen dataclasses are supported, unlike {kind.__name__}")
        given = bind(kind.__name__, inspect.signature(kind), arguments, keywords).arguments
        fields = {}
        for field in dataclasses.fields(kind):
            if field.name in given:
                fields[field.name] = given[field.name]
            elif field.default is not dataclasses.MISSING:
                fields[field.name] = lift(field.default)
            elif field.default_factory is not dataclasses.MISSING:
                fields[field.name] = self.call(field.default_factory, [], {})
            else:
                raise TileTypeError(f"The field `{field.name}` of {kind.__name__} gets no value")
        record = values.make_record(kind, fields)
        if method := self._special(record, "post_init"):
            self.call(method, [], {})
        return record
