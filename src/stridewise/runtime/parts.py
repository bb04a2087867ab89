"""A kernel's LLVM module as parts, which are cached one by one and compiled side by side.

1. Each large exported function is a part. The small ones share a part, or two if some are marked
   `LIGHT`, since every module costs LLVM a few milliseconds.
2. A part takes a copy of the internal functions and the data that it refers to, and declares the
   exported functions of other parts. The linker joins the parts again.
3. The cache is asked for each part by its text. The back end names functions after their content,
   so an edit to a program leaves the text of the loops that it does not touch as it was.
4. The missing parts go to LLVM, the largest first, on one thread for each core.

Threads serve as well as processes would, since LLVM needs neither Python's lock nor a lock of its
own. They start at once, import nothing, and have ended when `objects` returns.
"""

from __future__ import annotations

import collections
import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from stridewise.limits import SMALLEST_PART
from stridewise.runtime import cache, machine

T = TypeVar("T")

LIGHT = '"light"'  # the attribute of a function that should get only a few of LLVM's passes
_BETWEEN_DEFINITIONS = re.compile(r"^(?=define |declare |attributes |[@!])", re.MULTILINE)
_COMMENT = re.compile(r"^;.*\n", re.MULTILINE)
_NAME = re.compile(r"@[\w.]+")
_INTERNAL = re.compile(r"define internal |@\S+ = (internal|private) ")


class Part(NamedTuple):
    text: str
    is_light: bool

    @property
    def key(self) -> str:
        return cache.key_of("part", self.text)

    @property
    def lines(self) -> int:
        return self.text.count("\n")


def split(module: str) -> list[Part]:
    """The parts of a module. One with timers stays whole, as each part would get its own copy."""
    if module.count("\n") < SMALLEST_PART or " = internal global " in module:
        return [Part(module, is_light=False)]
    named: dict[str, str] = {}
    shared: list[str] = []
    for definition in _BETWEEN_DEFINITIONS.split(_COMMENT.sub("", module)):
        if definition.startswith(("define", "declare", "@")):
            named[_NAME.findall(definition.partition("\n")[0])[0]] = definition
        elif definition.startswith(("attributes", "!")):
            shared.append(definition)
    owners: dict[tuple[bool, str], list[str]] = collections.defaultdict(list)
    for name, definition in named.items():
        if _is_exported(definition):
            is_large = definition.count("\n") >= SMALLEST_PART
            owners[LIGHT in definition.partition("\n")[0], name if is_large else ""].append(name)
    return [
        Part("".join([*_with_all_needed(names, named), *shared]), is_light)
        for (is_light, _), names in owners.items()
    ]


def _is_exported(definition: str) -> bool:
    return not (definition.startswith("declare") or _INTERNAL.match(definition))


def _with_all_needed(own: Sequence[str], named: dict[str, str]) -> list[str]:
    """The definitions of these names, and a definition or declaration of all that they need."""
    found: dict[str, str] = {}
    pending = [*own]
    while pending:
        if (name := pending.pop()) in found or name not in named:  # Intrinsics need neither.
            continue
        found[name] = definition = named[name]
        if _is_exported(definition) and name not in own:
            found[name] = f"declare{definition[len('define') : definition.index(' {')]}\n"
        else:
            pending += _NAME.findall(definition)
    return [*found.values()]


def objects(module: str) -> list[bytes]:
    """A module's machine code, as one object for each part."""
    parts = split(module)
    if len(parts) == 1:  # The kernel's own entry in the cache holds this.
        return [machine.compile_object(*parts[0])]
    images = {part: cache.find(part.key) for part in parts}
    missing = sorted((x for x in parts if images[x] is None), key=lambda part: -part.lines)
    # A thread has to repay its start, so a small program gets none.
    threads = min(machine.cores(), sum(part.lines >= SMALLEST_PART for part in missing))
    made = _side_by_side(lambda part: machine.compile_object(*part), missing, threads)
    for part, image in made.items():
        cache.keep(part.key, image)
    return [images[part] or made[part] for part in parts]


def _side_by_side(work: Callable[[T], bytes], jobs: Sequence[T], threads: int) -> dict[T, bytes]:
    """Do the jobs on this thread and on others. After an error or a Ctrl-C, no new job starts."""
    waiting, done, errors = collections.deque(jobs), dict[T, bytes](), list[Exception]()

    def take_jobs() -> None:
        while not errors:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                done[job] = work(job)
            except Exception as error:
                errors.append(error)

    workers = [
        threading.Thread(target=take_jobs, name="stridewise LLVM") for _ in range(1, threads)
    ]
    try:
        with contextlib.suppress(RuntimeError):  # Python starts no thread once the main one ends.
            for worker in workers:
                worker.start()
        take_jobs()
    finally:
        waiting.clear()
        machine.release_lock()
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join()
    if errors:
        raise errors[0]
    return done
