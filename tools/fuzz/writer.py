"""What all generators share. A program is Python source, so that it can be read and shrunk."""

import contextlib
from typing import NamedTuple

from fuzz.mutation import Choices

NARROW_INTEGERS = "int8", "int16", "int32", "uint8", "uint16", "uint32"
NARROW_DTYPES = "bool_", *NARROW_INTEGERS, "float16", "bfloat16", "float32"
DTYPES = *NARROW_DTYPES, "int64", "uint64", "float64"

# Floats hold only whole numbers up to this, whose products are exact even in bfloat16. Neither
# contraction nor the order of a sum can then matter, and results are compared exactly.
LARGEST_FLOAT = 8


class Variable(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self):
        return self.name


class Writer:
    """Writes the body of a function. `counters` names the run-time integers that are in scope."""

    def __init__(self, seed, *counters):
        self.random = Choices(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.lines, self.depth = [], 0
        self.scope, self.counters = [], [*counters]

    def chance(self, probability):
        return self.random.random() < probability

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def fresh(self, letter):
        return f"{letter}{len(self.lines)}"

    def assign(self, text, letter="t"):
        self.line(f"{(name := self.fresh(letter))} = {text}")
        return name

    def declare(self, text, dtype, shape):
        self.scope.append(Variable(self.assign(text, "v"), dtype, tuple(shape)))
        return self.scope[-1]

    @contextlib.contextmanager
    def nested(self, head, *counters):
        outer = self.scope, self.counters
        self.line(head)
        self.scope, self.counters = [*self.scope], [*self.counters, *counters]
        self.depth += 1
        yield
        self.depth -= 1
        self.scope, self.counters = outer

    def function(self, head):
        return "\n    ".join((f"def {head}:", *self.lines)) + "\n"
