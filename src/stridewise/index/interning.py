"""One object for each distinct expression or term, and the memory of pure functions of them.

1. A constructor looks its parts up in `interned`, and makes an object only if they are new.
2. Equal forms are thus one object, so a function of them can be `remembered` by their identity.
3. Both tables keep their objects alive. A compilation meets the same forms again and again, and
   weak references would cost more than making the objects does.
4. `forget_unused` ends a compilation. It drops all that only these tables still hold.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

MOST_ANSWERS = 1 << 16  # that one function remembers
# A table with this many objects takes about 200 MB. It is then swept without waiting for the end.
CROWDED = 1 << 19

interned: dict[object, Any] = {}  # Each object comes after those that it is made of.
_memories: list[Any] = []
_most_objects = CROWDED


def intern(key: object, new: T) -> T:
    """Enter an object that `interned` lacks, and return it."""
    if len(interned) >= _most_objects:
        forget_unused()
    interned[key] = new
    return new


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """Cache a pure function's answers until `forget_unused`. Callers must not change them."""
    _memories.append(cached := functools.lru_cache(MOST_ANSWERS)(function))
    return cast(Callable[P, T], cached)


def forget_unused() -> None:
    """Empty the functions' memories, and free the objects that nothing else refers to."""
    global _most_objects
    for memory in _memories:
        memory.cache_clear()
    keys, unused = [*interned], _references({None: object()}, None)
    while keys:  # The newest go first, as they may hold the last references to older ones.
        if _references(interned, key := keys.pop()) == unused:
            del interned[key]
    _most_objects = max(CROWDED, 2 * len(interned))


def _references(table: dict[object, Any], key: object) -> int:
    return sys.getrefcount(table[key])
