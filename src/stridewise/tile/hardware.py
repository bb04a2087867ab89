"""The names of cuTile that we lack. They can be imported, and refuse to be used."""

from __future__ import annotations

import types
from typing import Any

from stridewise.frontend.tile.errors import unsupported


class _Module(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return unsupported(f"{self.__name__}.{name}")


_FUNCTIONS = (
    "foreign_pointer_dtype",
    "MulticastArray",
    "multicast_array_from_torch_symmetric_memory",
    "multicast_store",
    *(f"multicast_atomic_store_{op}" for op in ("add", "max", "min", "and", "or", "xor")),
)
MODULES = {"compilation": _Module("compilation")}
REFUSED: dict[str, Any] = {name: unsupported(name) for name in _FUNCTIONS} | MODULES
