"""The tie from an op of ours to the MLIR op that it was read from."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

from stridewise.index import remembered

_FILE_AND_LINE = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|.)")


@dataclass(frozen=True, eq=False)
class Origin:
    """It does not keep the MLIR module alive. Only code that holds the module may look into it."""

    op: Any
    calls: tuple[Any, ...]  # the calls through which the op was reached, outermost first
    file: str  # what to call the text that the module was parsed from

    @property
    def outermost(self) -> Any:
        """The op itself, or the call in the top-level function through which it was reached."""
        return self.calls[0] if self.calls else self.op

    @property
    def name(self) -> str:
        if self.op.name == "stablehlo.custom_call":
            return f"stablehlo.custom_call @{self.op.attributes['call_target_name'].value}"
        return str(self.op.name)

    @property
    def is_callback(self) -> bool:
        """Whether it calls Python."""
        return bool(re.search(r"@.*python_[cg]pu_callback", self.name))

    @functools.cached_property
    def place(self) -> str:
        """`file:line`: in Python if JAX recorded that, else in the MLIR text."""
        for op in self.op, *reversed(self.calls):
            if found := _FILE_AND_LINE.search(str(op.location)):
                return f"{self.file if found[1] == '-' else _unescape(found[1])}:{found[2]}"
        return self.file


def has_place(op: Any) -> bool:
    return _names_a_line(op.location.attr)


@remembered
def _names_a_line(location: Any) -> bool:
    return bool(_FILE_AND_LINE.search(str(location)))


def _unescape(text: str) -> str:
    def character(found: re.Match[bytes]) -> bytes:
        return bytes.fromhex(found[1].decode()) if len(found[1]) == 2 else found[1]

    return _ESCAPE.sub(character, text.encode()).decode(errors="replace")
