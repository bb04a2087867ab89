"""Stridewise: a compiler for array programs that understands index arithmetic."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from stridewise.errors import Error

if TYPE_CHECKING:
    from stridewise.comparison import compare
    from stridewise.executables import compile
    from stridewise.explanation import explain
    from stridewise.jax_integration import jit
    from stridewise.optimizer import optimize

__all__ = ["Error", "compare", "compile", "explain", "jit", "optimize"]

# Importing JAX takes longer than most runs of `stridewise opt`, so each name loads on first use.
_HOMES = {
    "compare": "comparison",
    "compile": "executables",
    "explain": "explanation",
    "jit": "jax_integration",
    "optimize": "optimizer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stridewise' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"stridewise.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
