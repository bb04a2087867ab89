"""One object for each distinct expression or term, and the memory of pure functions of them.

1. A constructor looks its parts up in `interned`, and makes an object only if they are new.
2. Equal forms are thus one object, so a function of them can be `remembered` by their identity.
3. Both tables keep their objects alive. A compilation meets the same forms again and again, and
   weak references would cost more than making the objects does.
4. `forget_unused` ends a compilation. It empties the tables, and enters again what outlives that.
"""

from __future__ import annotations

import functools
import gc
import operator
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")
Form = TypeVar("Form", bound="Interned")

# A table with this many objects takes about 200 MB. It is then swept without waiting for the end.
CROWDED = 1 << 19

interned: dict[object, Any] = {}
_memories: list[Any] = []
_most_objects = CROWDED
_lasting = 0  # how many of the table's first objects outlived the last collection


class Interned:
    __slots__ = ("__weakref__", "_key")
    _key: object


def intern(key: object, new: Form) -> Form:
    """Enter an object that `interned` lacks, and return it."""
    if len(interned) >= _most_objects:
        forget_unused()
    new._key, interned[key] = key, new
    return new


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """Cache a pure function's answers until `forget_unused`. Callers must not change them."""
    _memories.append(cached := functools.cache(function))
    return cast(Callable[P, T], cached)


def forget_unused(*, collect: bool = False) -> None:
    """Empty the functions' memories, and free the objects that nothing else refers to.

    With `collect`, also free those that only dead cycles hold, if the collector has not run since
    these cycles were made.
    """
    global _lasting, _most_objects
    for memory in _memories:
        memory.cache_clear()
    references = [*map(weakref.ref, interned.values())]
    try:
        interned.clear()
        # Each collection resets a count, so needless ones could put off a full one for ever.
        if collect and any(map(operator.call, references[_lasting:])):
            references = [*filter(operator.call, references)]  # The collector would walk them all.
            gc.collect(0)
    finally:  # This runs after a Ctrl-C too, or there would be two of each surviving form.
        alive = [*filter(None, map(operator.call, references))]
        interned.update(zip(map(operator.attrgetter("_key"), alive), alive, strict=True))
    _lasting, _most_objects = collect * len(interned), max(CROWDED, 2 * len(interned))
