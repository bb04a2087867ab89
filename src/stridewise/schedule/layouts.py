"""The layouts that the search tries for a block, each derived from a plan that it already has.

1. `alternatives` unroll longer axes, or merge short ones, or reduce fewer rows at once.
2. `refinements` adjust the best of those for the values that it suits badly. So a block can unroll
   the six fields of one array, and merge the short rows of another. A table of all pairs, such as
   `x[:, None] - x`, may be computed inside its reductions, and vectorized along its longest axis.
3. `copies` transpose the arrays that stages read many times with a stride.
4. `carries` and `invariants` transpose the arrays of a loop once, outside it.

Nothing is decided here. The cost model prices each candidate, conversions included.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from stridewise.index import Shape
from stridewise.ir import ops
from stridewise.limits import (
    LARGE,
    LARGEST_UNROLLED,
    LONGEST_UNROLLED,
    MOST_BESIDE_TILES,
    PRODUCT_BOUND,
    SHORT_ROW,
)
from stridewise.schedule.cost import CostModel
from stridewise.schedule.plan import Group, Loop, Plan
from stridewise.stages import terms
from stridewise.stages.blocks import StagedBlock
from stridewise.stages.graph import Graph
from stridewise.stages.layout import Layout, ShortAxes, Storage
from stridewise.stages.stage import Node, Routine, Stage
from stridewise.stages.storage import (
    in_planes,
    is_table,
    repeated_reads,
    strided_reads,
    with_long_rows,
)
from stridewise.stages.terms import SLOW, Func, Reduction, Source
from stridewise.target import FIRST_LEVEL, Target


def is_bound_by_products(draft: Plan, model: CostModel) -> bool:
    """Whether nearly all of a draft's time goes to register tiles, which no other layout speeds up.

    The rest of a group counts with its tiles, unless it takes far longer than they do.
    """
    groups = [step for step in draft.steps if isinstance(step, Group)]
    if not any(group.contractions for group in groups):
        return False
    around, target, total, bound = model.surroundings_of(draft), model.target, 0.0, 0.0
    for group in groups:
        total += (seconds := model.group_seconds(group, around))
        each = (x.events(group.tile, group.stride).arithmetic for x in model.load(group).products)
        tiles = 1e-9 * target.rates.arithmetic * sum(each) / target.threads
        bound += min(seconds, MOST_BESIDE_TILES * tiles)
    return bound > PRODUCT_BOUND * total


def alternatives(draft: Plan, layout: Layout, target: Target) -> Iterator[Layout]:
    site = draft.block.source.site
    used = [value.shape for op in site.block.ops for value in op.results]
    used += (way.axes for way in site.storage)
    extents = {n for shape in used for n in shape if layout.unroll < n <= LONGEST_UNROLLED}
    for longest in 2 * SHORT_ROW, LONGEST_UNROLLED:
        if any(longest // 4 < n <= longest for n in extents) and layout.unroll > 1:
            longer = dataclasses.replace(layout, unroll=max(n for n in extents if n <= longest))
            if layout != draft.block.source.graph.layout or _unrolls_more(
                draft.block, longer.unroll
            ):
                yield longer
    if target.gpu:
        return
    routines = (x for x in draft.steps if isinstance(x, Routine) and x.kind is ops.fft)
    if site.in_task and any(x.attributes["method"].turns_back for x in routines):
        yield dataclasses.replace(layout, lines_last=True)
    stages = _large_stages(draft.block)
    shapes = [stage.store.array.shape if stage.store else stage.shape for stage in stages]
    if short := max((n for shape in shapes for n in _short_rows(shape)[:1]), default=0):
        yield dataclasses.replace(layout, unroll=min(layout.unroll, short - 1), merge=short)
    across = [stage for stage in _reductions(draft.block) if not stage.reduces_row]
    if any(stage.visits * stage.dtype.itemsize > target.shared_cache for stage in across):
        yield dataclasses.replace(layout, reduced_rows=target.prefetched_streams - 1)


def refinements(draft: Plan, target: Target) -> Iterator[Layout]:
    block, graph = draft.block, draft.block.source.graph
    layout = base = dataclasses.replace(graph.layout, copies=())
    short = [n for stage in _large_stages(block) for n in _short_rows(stage.shape)]
    if short and (layout.merge > 1 or layout.unroll > SHORT_ROW):
        yield dataclasses.replace(layout, merge=max(layout.merge, *short))
    if _is_reduced_both_ways(block, target):
        yield dataclasses.replace(layout, running_totals=True, shares_passes=True)
    if _has_stage_only_reduced(block):
        layout = dataclasses.replace(layout, shares_passes=True)
    funcs = graph.funcs.values() if _reductions(block) else ()
    tables = {func for func in funcs if func.nbytes > target.cache and is_table(func)}
    # A table is computed and not loaded, so prefetchers do not limit the rows that are summed at
    # once. A lane that sums across them may take as many elements as it would along a row.
    for_tables = dataclasses.replace(layout, reduced_rows=target.lane_block) if tables else layout
    if not all(stage.reduces_row for stage in _reductions(block)):
        layout = for_tables
    if layout != base:
        yield layout
    if (tables or short or layout.merge > 1) and (values := _with_long_rows(graph, tables)):
        unroll = max(layout.unroll, SHORT_ROW)
        yield dataclasses.replace(for_tables, values=values, unroll=unroll, merge=1)


def _with_long_rows(graph: Graph, tables: Collection[Func]) -> tuple[Storage, ...]:
    """Orders that give longer rows: for the tables if there are any, else for all large values."""
    found: dict[Shape, Storage] = {}
    for value, term in graph.values.items():
        is_wanted = term.detail in tables if tables else value.tile.size >= LARGE
        if is_wanted and (way := with_long_rows(term, value.shape)):
            found.setdefault(way.shape, way)
    return tuple(found.values())


def _is_reduced_both_ways(block: StagedBlock, target: Target) -> bool:
    """Whether some value beyond a core's cache is reduced along its rows, and also across them."""
    read: dict[bool, set[Source]] = {False: set(), True: set()}
    for stage in _reductions(block):
        for source in (x for x in stage.reads if x.nbytes > target.cache):
            read[stage.reduces_row].update(source.writes if isinstance(source, Stage) else [source])
    return bool(read[False] & read[True])


def _has_stage_only_reduced(block: StagedBlock) -> bool:
    """Whether a large value is kept only because several reductions read it.

    A value with a slow function such as `exp` counts only if it goes through memory. Otherwise it
    runs faster in a loop of its own, which the cost model cannot see, as it counts the same
    operations either way.
    """
    large = [x for x in block.funcs if x.nbytes > FIRST_LEVEL and not x.is_reduction]
    large = [x for x in large if x.store or all(t.detail not in SLOW for t in terms.walk(x.body))]
    readers: dict[Source, list[Node]] = defaultdict(list)
    for node in block.nodes if large else ():
        for source in node.reads:
            readers[source].append(node)
    for stage in large:
        found = [node for source in (stage, *stage.writes) for node in readers[source]]
        if len(found) > 1 and all(isinstance(x, Stage) and x.is_reduction for x in found):
            return True
    return False


def _large_stages(block: StagedBlock) -> list[Stage]:
    stages = (node for node in block.nodes if isinstance(node, Stage))
    return [stage for stage in stages if stage.volume >= LARGE and not stage.is_update]


def _reductions(block: StagedBlock) -> list[Stage]:
    stages = (node for node in block.nodes if isinstance(node, Stage))
    return [stage for stage in stages if stage.is_reduction and not stage.is_contraction]


def _short_rows(shape: Shape) -> list[int]:
    """The length of a row, and what it becomes as more axes are merged, while it is short."""
    lengths = itertools.accumulate(shape[:0:-1], operator.mul)
    return [*itertools.takewhile(lambda length: 1 < length <= LONGEST_UNROLLED, lengths)]


def copies(block: StagedBlock) -> tuple[Storage, ...]:
    """The storage that stages want for the arrays that they read many times with a stride."""
    stages = (node for node in block.nodes if isinstance(node, Stage))
    return (*dict.fromkeys(way for stage in stages for way in repeated_reads(stage).values()),)


def carries(plan: Plan) -> tuple[Storage, ...]:
    """The storage in planes for each large carry of a plan's loops."""
    found: dict[Shape, Storage] = {}
    for loop in _loops_in_time(plan):
        body = loop.time_blocks[-1].body.block.source
        for carry, initial in zip(body.arguments, loop.initials, strict=True):
            if initial and (way := _in_planes(carry, body.graph)):
                found.setdefault(way.shape, way)
    return tuple(found.values())


def invariants(plan: Plan, carried: tuple[Storage, ...], model: CostModel) -> tuple[Storage, ...]:
    """Storage for arrays that a loop reads with a stride, or would with its carries converted."""
    found: dict[Shape, Storage] = {}
    visits = Counter[tuple[Source, Storage]]()
    for times, inner in itertools.islice(model.frequencies(plan), 1, None):
        for stage in (x for step in inner.steps if isinstance(step, Group) for x in step.stages):
            for (source, _), way in strided_reads(stage).items():
                visits[source, way] += math.ceil(times) * stage.visits
    rows = {way.stored_shape[-1] for way in carried if way.order[0]}
    for loop in _loops_in_time(plan):
        graph = loop.time_blocks[-1].body.block.source.graph
        captured = (x.source for term in loop.control.scope.values() for x in terms.accesses(term))
        for array in dict.fromkeys(x for x in captured if x.nbytes > FIRST_LEVEL):
            ways = [way for (x, way), n in visits.items() if x is array and n >= array.size]
            if rows and (planes := _in_planes(array, graph)) and planes.stored_shape[-1] in rows:
                ways.append(planes)
            found.update((way.shape, way) for way in ways[:1])
    return tuple(found.values())


def _loops_in_time(plan: Plan) -> list[Loop]:
    """A loop over tiles is left out. It reads each element once, so no conversion could pay."""
    return [x for x in plan.steps if isinstance(x, Loop) and not x.control.is_parallel]


def _in_planes(array: Source, graph: Graph) -> Storage | None:
    """An array's storage in planes, unless it is too small to repay planning its loop again."""
    if array.nbytes <= 2 * FIRST_LEVEL:
        return None
    return in_planes(array, [*graph.stored.values(), *(x.body for x in graph.funcs.values())])


def _unrolls_more(block: StagedBlock, longest: int) -> bool:
    """Whether unrolling axes up to this length would give a block other stages than it has."""
    graph = block.source.graph
    stages = [node for node in block.nodes if isinstance(node, Stage)]
    sums = (x for x in stages if not x.is_contraction or longest <= LARGEST_UNROLLED)
    counts = [x.body.count.hi for x in sums if isinstance(x.body, Reduction)]
    counts += (len(span) for x in stages if x.is_scatter for span in x.spans)
    if any(graph.layout.unroll < n <= longest for n in counts):
        return True
    now, then = ShortAxes(graph.layout.unroll), ShortAxes(longest)
    stored = (
        (term, graph.windows.get(x, ((), x.shape))[1]) for x, term in graph.stored.items() if x.size
    )
    return any(now.of_stored(*each) != then.of_stored(*each) for each in stored)
