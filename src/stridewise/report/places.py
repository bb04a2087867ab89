"""Source lines, as reports show them."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from stridewise.ir import Op, ops
from stridewise.schedule.plan import Group, Plan
from stridewise.stages import terms
from stridewise.stages.stage import Stage
from stridewise.transform.legalize.limits import product_count

LONGEST_PLACE = 60  # characters
_MOVE = 0.25  # the cost of moving one element, in additions


def short(place: str) -> str:
    """A place relative to the working folder or to `site-packages`, cut short if it is long."""
    place = re.split(r"(?:site|dist)-packages[/\\]", place)[-1]
    with contextlib.suppress(OSError):  # The program may have removed its working folder.
        place = place.removeprefix(os.getcwd() + os.sep)
    return place if len(place) <= LONGEST_PLACE else f"...{place[3 - LONGEST_PLACE :]}"


def spans(places: Iterable[str]) -> list[str]:
    """For each file, its first and last line."""
    lines = defaultdict(list)
    for place in places:
        file, _, line = place.rpartition(":")
        if line.isdigit():
            lines[file].append(int(line))
    ends = ((file, min(found), max(found)) for file, found in lines.items())
    return [f"{file}:{a}" if a == b else f"{file}:{a}-{b}" for file, a, b in ends]


def fused_with(place: str, places: Iterable[str]) -> str:
    """A few words on the other lines whose work is in the same loops as this one's."""
    file = place.rpartition(":")[0]
    found = spans(other for other in places if other != place)
    if not found:
        return ""
    first = next((span for span in found if span.startswith(f"{file}:")), found[0])
    lines = first.removeprefix(f"{file}:")
    named = os.path.basename(first) if lines == first else f"line{'s' * ('-' in lines)} {lines}"
    return f"with {named}" + (f" and {counted(len(found) - 1, 'other file')}" if found[1:] else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def for_several(descriptions: Sequence[str]) -> str:
    """One description for a row that stands for several things. The first is the largest."""
    first, *others = descriptions
    if not others:
        return first
    is_uniform = set(others) == {first}
    return f"{len(descriptions):,} x {first}" if is_uniform else f"{first}; {len(others):,} smaller"


def work_by_line(members: Iterable[Op]) -> Counter[str]:
    """Roughly how much of these ops' work each line does. Every line that has an op appears."""
    work: Counter[str] = Counter()
    for op in members:
        if op.origin:
            work[op.origin.place] += 1 + _work(op)
    return work


def _work(op: Op) -> int:
    if op.kind in (ops.scatter, ops.dynamic_update_slice):
        return op.operands[-1 if op.kind is ops.scatter else 1].tile.size
    if op.kind is ops.dot:
        return product_count(op)
    if op.kind is ops.reduce:
        return op.operands[0].tile.size
    if op.kind in (ops.opaque, ops.constant, ops.broadcast, ops.reshape) or not op.results:
        return 0
    is_view = op.kind.sources and op.kind is not ops.gather
    return int((_MOVE if is_view else terms.weight(op.kind)) * op.results[0].tile.size)


def members_in(plan: Plan) -> Callable[[Iterable[Stage]], list[Op]]:
    """A function from some stages of one block to the ops that they keep or have inlined."""
    source = plan.block.source
    kept = {stage.op for step in plan.steps if isinstance(step, Group) for stage in step.stages}

    def members(stages: Iterable[Stage]) -> list[Op]:
        found = [*dict.fromkeys(stage.op for stage in stages if stage.op)]
        seen = set(found)
        for value in (value for op in found if op.kind not in ops.CONTROL for value in op.operands):
            term, op = source.graph.values.get(value), value.op
            is_free = term is None or isinstance(term, terms.Const | terms.Indexed)
            is_made_here = op and op.kind not in ops.CONTROL and value not in source.site.scope
            if op and is_made_here and not (is_free or op in kept or op in seen):
                seen.add(op)
                found.append(op)
        return found

    return members
