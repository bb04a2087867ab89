"""A plan in words and numbers, for people."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.loops.plan import Branch, Loop, Plan, Routine, Sweep


def sweeps_of(plan: Plan) -> Iterator[Sweep]:
    for step in plan.steps:
        if isinstance(step, Sweep):
            yield step
        elif not isinstance(step, Routine):
            inner = step.arms if isinstance(step, Branch) else [each.body for each in step.passes]
            yield from (sweep for part in inner for sweep in sweeps_of(part))


def bytes_moved(plan: Plan) -> int:
    """To and from memory. A loop whose count is not known is taken to make one pass."""
    moved = 0
    for step in plan.steps:
        match step:
            case Sweep():
                moved += step.traffic
            case Branch():
                moved += max(map(bytes_moved, step.arms))
            case Loop():
                left = step.count if isinstance(step.count, int) else step.passes[0].depth
                for each in step.passes:
                    times, left = divmod(left, each.depth)
                    moved += times * bytes_moved(each.body)
    return moved


def in_bytes(count: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.0f} TB"


def outline(plan: Plan) -> Iterator[str]:
    """One line for each sweep, indented under its loops and branches."""
    for step in plan.steps:
        match step:
            case Sweep():
                yield _sweep(step)
            case Branch():
                for number, arm in enumerate(step.arms):
                    yield f"branch {number}:"
                    yield from (f"  {line}" for line in outline(arm))
            case Loop():
                trips = f" of {step.count} steps" if isinstance(step.count, int) else ""
                for number, each in enumerate(step.passes):
                    yield f"{'the rest' if number else f'loop{trips}'}, {each.depth} a pass:"
                    yield from (f"  {line}" for line in outline(each.body))


def _sweep(sweep: Sweep) -> str:
    def shape(extents: tuple[int, ...]) -> str:
        return " x ".join(map(str, extents)) or "1"

    parts = [f"{len(sweep.stages)} stages in {len(sweep.nests)} nests"]
    if sweep.tile != sweep.extents:
        parts.append(f"tiles of {shape(sweep.tile)}")
    if sweep.ring_bytes:
        parts.append(f"{in_bytes(sweep.ring_bytes)} of rings")
    if sweep.overlap >= 0.005:
        parts.append(f"{sweep.overlap:.0%} recomputed")
    return f"sweep over {shape(sweep.extents)}: {', '.join(parts)}, {in_bytes(sweep.traffic)} moved"
