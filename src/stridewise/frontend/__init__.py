"""From StableHLO into the IR."""

from stridewise.frontend.calls import (
    callee_of,
    forward_invariants,
    inline_call,
    is_fully_manual,
    is_pure,
    mentioned_symbols,
    nested_ops,
)
from stridewise.frontend.origin import Origin
from stridewise.frontend.source import LARGEST_SOURCE, functions, is_public, parse_module
from stridewise.frontend.stablehlo import Program, inline_all, read
from stridewise.frontend.translations import type_of

__all__ = [
    "callee_of",
    "forward_invariants",
    "inline_call",
    "is_fully_manual",
    "is_pure",
    "mentioned_symbols",
    "nested_ops",
    "Origin",
    "LARGEST_SOURCE",
    "functions",
    "is_public",
    "parse_module",
    "Program",
    "inline_all",
    "read",
    "type_of",
]
