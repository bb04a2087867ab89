"""Which updates can be made in place."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.loops.plan import Loop, Plan, Sweep
from stridewise.loops.terms import Array, Source


def find_reuses(plan: Plan, *, carried: bool) -> set[int]:
    """Let an update take over its base where nothing reads that afterwards.

    The arguments belong to the caller, except that in a loop's body, a chain of updates may lead
    from a carry to its own next value. Returns the carries for which one does.
    """
    uses: dict[Source, list[int]] = {array: [len(plan.steps)] for array in plan.results}
    for number, step in enumerate(plan.steps):
        for source in step.reads:
            uses.setdefault(source, []).append(number)
    own = {array for step in plan.steps for array in step.writes}
    for number, step in enumerate(plan.steps):
        for result, base in _updates(step):
            is_last = sum(use >= number for use in uses[base]) == 1
            if is_last and (base in own or base in plan.arguments):
                plan.reuses[result] = base
    in_place = set()
    successors = {base: result for result, base in plan.reuses.items()}
    for k, argument in enumerate(plan.arguments):
        end = argument
        while end in successors:
            end = successors[end]
        if carried and end is plan.results[k]:
            in_place.add(k)
        elif argument in successors:
            del plan.reuses[successors[argument]]
    return in_place


def _updates(step: object) -> Iterator[tuple[Array, Array]]:
    if isinstance(step, Sweep):
        stores = (stage.store for stage in step.stages if stage.store)
        yield from ((store.array, store.base) for store in stores if store.base)
    elif isinstance(step, Loop):
        yield from ((step.writes[k], base) for k in step.in_place if (base := step.initials[k]))
