"""LLVM IR as text: types, constants, and the lines of one function."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from stridewise.ir import BOOL, F32, F64, DType, NDArray, Op, OpKind, TileType, Type, Value, signed

LIGHT = '"light"'  # marks a function for which `runtime/parts.py` runs few of LLVM's passes


def element_type(dtype: DType) -> str:
    """16-bit floats are only ever moved, so they are held as their bits."""
    return {BOOL: "i1", F32: "float", F64: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"


def lanes_type(element: str, like: TileType) -> str:
    return f"<{like.shape[0]} x {element}>" if like.shape else element


@functools.lru_cache(maxsize=256, typed=True)
def type_of(type: Type) -> str:
    return lanes_type(element_type(type.dtype), type) if isinstance(type, TileType) else "ptr"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype == BOOL else element_type(dtype)


def number(element: NDArray) -> str:
    if element.dtype == BOOL:
        return "true" if element else "false"
    bits = int(element.view(signed(element.dtype)))
    if element.dtype == F32:
        return f"bitcast (i32 {bits} to float)"
    return f"0x{bits % (1 << 64):016X}" if element.dtype == F64 else str(bits)


def constant(array: NDArray) -> str:
    if not array.shape:
        return number(array)
    return f"<{', '.join(f'{element_type(array.dtype)} {number(x)}' for x in array)}>"


def uniform(value: float, type: TileType) -> str:
    text = number(np.array(value).astype(type.dtype))
    return f"splat ({element_type(type.dtype)} {text})" if type.shape else text


def lane_mask(lanes: Iterable[int | None]) -> str:
    return _lane_mask(tuple(lanes))


@functools.lru_cache(maxsize=1024)
def _lane_mask(lanes: tuple[int | None, ...]) -> str:
    items = [f"i32 {'poison' if lane is None else lane}" for lane in lanes]
    return f"<{len(items)} x i32> <{', '.join(items)}>"


def name_by_content(prefix: str, content: bytes) -> str:
    """A global's name that does not depend on what else its module holds."""
    return f"@{prefix}_{hashlib.sha256(content).hexdigest()[:32]}"


# Writes an op's instructions, and gives the names of its results.
Emission: TypeAlias = Callable[["Function", Op], str | list[str] | None]


class Module:
    def __init__(
        self, emissions: Mapping[OpKind, Emission], added: Callable[[str], None] | None = None
    ) -> None:
        """`added` is told of each new definition."""
        self.emissions, self._added = emissions, added
        self.definitions: dict[str, None] = {}
        self.scratch = 0  # the most bytes that any task needs
        self.serials = itertools.count()

    def add(self, definition: str) -> None:
        if self._added and definition not in self.definitions:
            self._added(definition)
        self.definitions[definition] = None

    def text(self) -> str:
        return "\n".join(self.definitions) + "\n"


class Function:
    """Names are our own serial numbers or hashes: nothing from a user's program enters the text."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.names: dict[Value, str] = {}
        # Constants and globals, whose names serve in any function.
        self.literals: set[Value] = set()
        self.numbers: dict[object, int] = {}  # a number for each thing that a comment refers to
        # In a task: its thread's own memory, and the values that come from outside the task.
        self.scratch: Value | None = None
        self.outside: set[Value] = set()
        self.label = "entry"
        self._serials = itertools.count()
        self._allocations: list[str] = []
        self._lines: list[str] = []

    def fresh(self, prefix: str = "%v") -> str:
        is_global = prefix[0] in "@!"
        return f"{prefix}{next(self.module.serials if is_global else self._serials)}"

    def take_literals(self, outer: Function, captured: list[Value]) -> list[Value]:
        """Learn the names of the literals among another function's values, and return the rest."""
        self.literals = outer.literals.intersection(captured)
        self.names = {value: outer.names[value] for value in self.literals}
        return [value for value in captured if value not in self.literals]

    def typed(self, value: Value) -> str:
        return f"{type_of(value.type)} {self.names[value]}"

    def do(self, instruction: str) -> int:
        """Append an instruction with no result, and return its line's number."""
        self._lines.append(f"  {instruction}")
        return len(self._lines) - 1

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._serials)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def extend_line(self, line: int, text: str) -> None:
        self._lines[line] += text

    def call(self, type: str, function: str, *operands: str) -> str:
        return self.let(f"call {type} @{function}({', '.join(operands)})")

    def allocate(self, type: str) -> str:
        self._allocations.append(f"  {(name := self.fresh())} = alloca {type}, align 64")
        return name

    def start(self, label: str) -> None:
        self.label = label
        self._lines.append(f"{label}:")

    def finish(self, header: str) -> None:
        self.module.add(f"define {header} #0 {{\n{self._body()}\n}}")

    def finish_once(self, prefix: str, parameters: str, attributes: str = "") -> str:
        """The name of a function with this code. Equal ones are defined only once."""
        rest = f"({parameters}) {attributes} #0 {{\n{self._body()}\n}}"
        name = name_by_content(prefix, rest.encode())
        self.module.add(f"define void {name}{rest}")
        return name

    def _body(self) -> str:
        return "\n".join(["entry:", *self._allocations, *self._lines, "  ret void"])
