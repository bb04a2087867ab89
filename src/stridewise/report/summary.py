"""A plan in words and numbers, for people."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.ir import ops
from stridewise.schedule.gpu.kernels import tiling_of, traffic_of
from stridewise.schedule.gpu.resident import Residence
from stridewise.schedule.plan import Branch, Group, Loop, Plan
from stridewise.stages.printer import StagePrinter
from stridewise.stages.stage import Routine


def bytes_moved(plan: Plan) -> int:
    """The bytes that a plan moves to and from memory. A loop of unknown count makes one pass."""
    moved = 0
    for step in plan.steps:
        moved += sum(2 * array.nbytes for array in plan.copies(step))
        match step:
            case Group():
                moved += _traffic(step)
            case Routine(ops.fft):
                moved += 2 * step.attributes["transform"].nbytes
            case Branch():
                moved += max(map(bytes_moved, step.arms))
            case Loop() if step.team:
                moved += Residence(step, step.team, step.batch_axes).traffic()
            case Loop():
                trips = step.count if isinstance(step.count, int) else step.time_blocks[0].depth
                for times, each in zip(step.passes(trips), step.time_blocks, strict=True):
                    moved += times * bytes_moved(each.body)
    return moved


def _traffic(group: Group) -> int:
    return traffic_of(group) if group.lags else group.traffic


def in_bytes(count: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.0f} TB"


def outline(plan: Plan) -> Iterator[str]:
    """One line for each group, indented under its loops and branches."""
    for step in plan.steps:
        match step:
            case Group():
                yield _group(step)
            case Routine(ops.fft | ops.matrix_routine | ops.radix_sort):
                yield title_of(step)
            case Branch():
                for number, arm in enumerate(step.arms):
                    yield f"branch {number}:"
                    yield from (f"  {line}" for line in outline(arm))
            case Loop() if step.control.is_parallel:
                yield f"each of {step.count} tiles of a batch, in parallel:"
                yield from (f"  {line}" for line in outline(step.plans[0]))
            case Loop() if step.team:
                yield f"loop in one kernel, {Residence(step, step.team, step.batch_axes)}:"
                yield from (f"  {line}" for line in outline(step.plans[0]))
            case Loop():
                trips = f" of {step.count} steps" if isinstance(step.count, int) else ""
                for number, each in enumerate(step.time_blocks):
                    yield f"{'the rest' if number else f'loop{trips}'}, {each.depth} a pass:"
                    yield from (f"  {line}" for line in outline(each.body))


def title_of(routine: Routine) -> str:
    if routine.kind is ops.fft:
        return f"fft: {routine.attributes['method']}"
    return str(routine.attributes.get("problem", routine.kind.name))


def _group(group: Group) -> str:
    def shape(extents: tuple[int, ...]) -> str:
        return " x ".join(map(str, extents)) or "1"

    parts = [f"{len(group.stages)} stages in {len(group.nests)} nests"]
    if tiling := tiling_of(group) if group.lags else None:
        parts.append(f"marches through tiles of {shape(group.tile)} with {tiling.threads} threads")
    elif group.tile != group.extents:
        parts.append(f"tiles of {shape(group.tile)}")
    if group.schedule.turned:
        parts.append("transposes through shared memory")
    if group.schedule.by_runs:
        parts.append("combines runs of updates within warps")
    if group.ring_bytes:
        parts.append(f"{in_bytes(group.ring_bytes)} of rings")
    if (overlap := tiling.overlap - 1 if tiling else group.overlap) >= 0.005:
        parts.append(f"{overlap:.0%} recomputed")
    if not group.schedule.specialize:
        is_minor = group.schedule.is_light
        cause = "as it takes little time" if is_minor else "to keep the budget for compile time"
        parts.append(f"plain code, {cause}")
    return (
        f"group over {shape(group.extents)}: {', '.join(parts)}, {in_bytes(_traffic(group))} moved"
    )


def stages_text(plan: Plan) -> str:
    """Every stage's formula, group by group."""
    printer, lines = StagePrinter(), []
    for group in plan.groups():
        lines.append(_group(group))
        lines += (f"  {line}" for stage in group.stages for line in printer.lines(stage))
    return "".join(f"{line}\n" for line in lines)
