"""A kernel's LLVM module as parts, which are cached one by one and compiled side by side.

1. Each large exported function is a part. Small ones share a part until that is large too, since
   every module costs LLVM a few milliseconds. Those that are marked `LIGHT` keep to themselves.
2. A part takes a copy of the internal functions and the data that it refers to, and declares the
   exported functions of other parts. The linker joins the parts again.
3. The cache is asked for each part by its text. The back end names functions after their content,
   so an edit to a program leaves the text of the loops that it does not touch as it was.
4. The missing parts go to LLVM's threads (`crew.py`). A function follows all that it refers to, so
   a large one can go there before the rest of its module is written.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from stridewise.limits import SMALLEST_PART
from stridewise.runtime import crew, machine
from stridewise.runtime.crew import Part

LIGHT = '"light"'  # the attribute of a function that should get only a few of LLVM's passes
_BETWEEN_DEFINITIONS = re.compile(r"\n(?=define |declare |attributes |[@!])")
_COMMENT = re.compile(r"\n;.*")
_NAME = re.compile(r"@[\w.]+")
_INTERNAL = re.compile(r"define internal |@\S+ = (internal|private) ")


class Splitter:
    """Cuts a module into parts, as its text arrives."""

    def __init__(self) -> None:
        self._named: dict[str, str] = {}
        self._shared: list[str] = []  # attributes and metadata
        self._small: dict[bool, list[str]] = collections.defaultdict(list)

    def add(self, text: str) -> list[Part]:
        """Take some whole definitions, and return the parts that they complete."""
        large = []
        for definition in _BETWEEN_DEFINITIONS.split(_COMMENT.sub("", f"\n{text}")):
            definition = f"{definition.rstrip()}\n"
            if definition.startswith(("attributes", "!")):
                self._shared.append(definition)
            elif definition.startswith(("define", "declare", "@")):
                header = definition[: definition.index("\n")]
                self._named[name := _NAME.findall(header)[0]] = definition
                if _is_exported(definition) and definition.count("\n") >= SMALLEST_PART:
                    large.append(([name], LIGHT in header))
                elif _is_exported(definition):
                    (small := self._small[LIGHT in header]).append(name)
                    if sum(self._named[x].count("\n") for x in small) >= SMALLEST_PART:
                        large.append((self._small.pop(LIGHT in header), LIGHT in header))
        return [self._part(*each) for each in large]

    def rest(self) -> list[Part]:
        return [self._part(names, is_light) for is_light, names in self._small.items()]

    def _part(self, own: Sequence[str], is_light: bool) -> Part:
        """The definitions of these names, and a definition or declaration of all that they need."""
        found: dict[str, str] = {}
        pending = [*own]
        while pending:
            if (name := pending.pop()) in found or name not in self._named:  # as for an intrinsic
                continue
            found[name] = definition = self._named[name]
            if _is_exported(definition) and name not in own:
                found[name] = f"declare{definition[len('define') : definition.index(' {')]}\n"
            else:
                pending += _NAME.findall(definition)
        return Part("".join([*found.values(), *self._shared]), is_light)


def _is_exported(definition: str) -> bool:
    return not (definition.startswith("declare") or _INTERNAL.match(definition))


def split(module: str) -> list[Part]:
    """The parts of a module. One with timers stays whole, as each part would get its own copy."""
    if module.count("\n") < SMALLEST_PART or " = internal global " in module:
        return [Part(module)]
    splitter = Splitter()
    return [*splitter.add(module), *splitter.rest()]


def start(parts: Sequence[Part]) -> None:
    """Have threads begin on some parts. They go on for as long as a crew is `at_work`."""
    with crew.at_work() as threads:
        threads.start([part for part in parts if part.is_large])


def objects(module: str) -> list[bytes]:
    """A module's machine code, as one object for each part."""
    parts = split(module)
    if len(parts) == 1 and not parts[0].is_large:  # The kernel's own entry in the cache holds this.
        return [machine.compile_object(*parts[0])]
    with crew.at_work() as threads:
        return threads.images(parts)
