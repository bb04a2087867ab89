"""From a region to machine code: the passes, in order."""

from __future__ import annotations

import dataclasses
import functools

import jaxlib

from stridewise.analysis.induction import LOOPS, has_loops
from stridewise.ir import Block, Rules, ops, rewrite, to_text
from stridewise.lower.cpu.plans import Nests, lower
from stridewise.pipeline.emission import emit
from stridewise.pipeline.tracing import Trace, untraced
from stridewise.runtime import cache, machine, system
from stridewise.schedule.data import BlockSchedule
from stridewise.schedule.distribution import TripPrices
from stridewise.schedule.fixed_lists import ListPrices
from stridewise.schedule.gpu.search import GpuSearch
from stridewise.schedule.matrices import rows_are_cheaper
from stridewise.schedule.plan import Plan
from stridewise.schedule.planner import Planner
from stridewise.schedule.scatters import bins_pay
from stridewise.schedule.search import Search
from stridewise.schedule.weights import turning_pays
from stridewise.schedule.xla_cost import xla_seconds
from stridewise.stages.blocks import Aliases, Stager
from stridewise.target import APPLE_RATES, NEON_RATES, NEON_TILE_LOADS, Target, Topology
from stridewise.transform.batches.loop_batches import batch_loops
from stridewise.transform.batches.masked_loops import MASKED_LOOPS
from stridewise.transform.bins import few_bins
from stridewise.transform.canonicalize import CANONICALIZE, SAME_BITS
from stridewise.transform.decompose import DECOMPOSE
from stridewise.transform.fixed_lists import prepare_lists
from stridewise.transform.floats.contract import contract
from stridewise.transform.floats.powers import POWERS
from stridewise.transform.legalize import legalize
from stridewise.transform.legalize.fourier import TRANSPOSED
from stridewise.transform.legalize.long_sorts import LONG_SORTS
from stridewise.transform.legalize.matrices.routines import arranging, as_routines
from stridewise.transform.legalize.products import SHORT_DOTS
from stridewise.transform.legalize.short_axes import SHORT_AXES
from stridewise.transform.legalize.variadic import RACING, VARIADIC
from stridewise.transform.loops.counted_loops import COUNT_AHEAD, COUNT_LOOPS
from stridewise.transform.loops.distribution import Prices, distribute_loops
from stridewise.transform.loops.invariants import INVARIANTS, STACKS
from stridewise.transform.loops.redundancy import drop_dead_carries, share_loops
from stridewise.transform.loops.rerolling import reroll
from stridewise.transform.loops.rings import split_rings
from stridewise.transform.loops.splitting import SPLIT_LOOPS
from stridewise.transform.loops.unrolling import CYCLES, INNER_LOOPS, SHORT_LOOPS
from stridewise.transform.loops.weights import WEIGHTS, turned_tables
from stridewise.transform.scatter_lists import RESHAPED_LISTS, SCATTER_LISTS
from stridewise.transform.updates.forwarding import FORWARDING
from stridewise.transform.updates.guarded_updates import branch_on_guards
from stridewise.transform.updates.masked_sums import MASKED_SUMS
from stridewise.transform.updates.saved_masks import save_scalars
from stridewise.transform.updates.sparse_sums import SPARSE_SUMS

NO_ALIASES: Aliases = {}


def simplify(
    function: Block,
    trace: Trace = untraced,
    *liberties: Rules,
    batches: bool = False,
    prices: Prices | None = None,
) -> Block:
    function = trace("legalize", legalize(function, has_register_tiles=batches))
    # Loops are counted as they are canonicalized: a step or a limit may be constant only then.
    rules = Rules(CANONICALIZE, COUNT_LOOPS, SHORT_LOOPS, INNER_LOOPS, STACKS, TRANSPOSED)
    rules = Rules(rules, SHORT_DOTS) if batches else rules
    function = trace("canonicalize", share_loops(rewrite(function, rules)))
    # A tile kernel passes no liberties. Its loops update only tiles, and need none of these passes.
    if liberties:
        rules = Rules(CANONICALIZE, SPARSE_SUMS, MASKED_LOOPS, INVARIANTS)
        function = trace("masks", save_scalars(function))
        function = trace("updates", branch_on_guards(rewrite(function, rules), rules))
        function = trace("rings", split_rings(function))
        liberties = *liberties, INVARIANTS, FORWARDING
    if batches:
        function = trace("batches", batch_loops(function))
        if prices and (parts := distribute_loops(function, prices)) is not function:
            function = trace("batches of parts", batch_loops(trace("distribute", parts)))
        if any(op.kind is ops.dot for op in function.walk()):
            function = trace("weights", rewrite(function, WEIGHTS))
    rules = Rules(CANONICALIZE, *liberties, CYCLES, VARIADIC, SHORT_AXES, POWERS, DECOMPOSE)
    function = trace("decompose", rewrite(function, rules))
    function = trace("contract", contract(function))
    return _copying_passes(function, trace, lists=batches) if liberties else function


def _copying_passes(function: Block, trace: Trace, *, lists: bool) -> Block:
    """The passes that copy arithmetic. They follow `contract`, so that all copies round alike.

    They restructure masked sums and `lists`, and split and count loops, for blocking in time.
    """
    rules = Rules(MASKED_SUMS, SCATTER_LISTS, RESHAPED_LISTS) if lists else MASKED_SUMS
    if not any(op.kind in rules.by_kind or op.kind in LOOPS for op in function.walk()):
        return function
    rules = Rules(SAME_BITS, rules, COUNT_LOOPS, INVARIANTS, INNER_LOOPS, SPLIT_LOOPS, COUNT_AHEAD)
    function = trace("runs", rewrite(function, rules))
    # A `while` that remains may count the trips of a new `for`, which may have rings or cycles.
    if any(op.kind is ops.while_ for op in function.walk()):
        function = trace("rounds", rewrite(split_rings(function), Rules(SAME_BITS, CYCLES)))
    return trace("dead carries", drop_dead_carries(function)) if has_loops(function) else function


def searching(
    function: Block, target: Target, trace: Trace = untraced, kind: type[Search] = Search
) -> Search:
    """A search for a region's schedule, ready to run."""
    function = trace("identities", rewrite(function, CANONICALIZE))
    simpler, bins = trace("reroll", reroll(function)), few_bins(functools.partial(bins_pay, target))
    if not target.gpu and any(op.kind is ops.scatter for op in simpler.walk()):
        simpler = trace("lists", rewrite(simpler, Rules(CANONICALIZE, SCATTER_LISTS)))
    if not target.gpu and any(op.kind in LONG_SORTS.by_kind for op in simpler.walk()):
        simpler = trace("long sorts", rewrite(simpler, LONG_SORTS))
    simpler = simpler if target.gpu else trace("routines", as_routines(simpler))
    tables = turned_tables(functools.partial(turning_pays, target.nominal))
    liberty, prices = RACING if target.gpu else Rules(bins, tables), TripPrices(target)
    simpler = simplify(simpler, trace, liberty, batches=not target.gpu, prices=prices)
    if any(op.kind is ops.matrix_routine for op in simpler.walk()):
        rules = arranging(functools.partial(rows_are_cheaper, target))
        simpler = trace("arrange", rewrite(simpler, rules))
    if not target.gpu:
        simpler = trace("fixed lists", prepare_lists(simpler, ListPrices(target)))
    stager = Stager(simpler, target)
    kind = GpuSearch if target.gpu and kind is Search else kind
    return kind(stager, xla_seconds(function, target))


def plan(
    function: Block,
    target: Target,
    trace: Trace = untraced,
    aliases: Aliases = NO_ALIASES,
    schedule: BlockSchedule | type[Search] = Search,
) -> Plan:
    """A region under a schedule, which is given or else found by a kind of search."""
    if not isinstance(schedule, BlockSchedule):
        return trace("schedule", searching(function, target, trace, schedule).run(aliases))
    stager = searching(function, target, trace).stager
    return trace("schedule", Planner(stager).apply(stager.top(aliases), schedule))


def nests(
    function: Block,
    target: Target,
    trace: Trace = untraced,
    aliases: Aliases = NO_ALIASES,
    schedule: BlockSchedule | type[Search] = Search,
) -> Nests:
    made = lower(plan(function, target, trace, aliases, schedule), target)
    trace("loops", made.function)
    return made


def llvm(
    function: Block,
    target: Target,
    trace: Trace = untraced,
    aliases: Aliases = NO_ALIASES,
    schedule: BlockSchedule | type[Search] = Search,
) -> str:
    return emit(plan(function, target, trace, aliases, schedule), target, trace)


def kernel_key(function: Block, target: Target, aliases: Aliases) -> str:
    return cache.key_of(to_text(function), repr(target), repr(aliases), jaxlib.__version__)


def target_for(processor: machine.Processor) -> Target:
    """What a processor's instructions settle of a target."""
    target = Target(
        vector_bytes=processor.vector_bytes,
        converts_f16=processor.converts_f16,
        has_fma=processor.has_fma,
        permuted_bytes=processor.permuted_bytes,
        has_extremes=processor.is_arm,
        scales_floats=processor.scales_floats,
    )
    if not processor.is_arm:
        return target
    rates = APPLE_RATES if processor.name.startswith("apple") else NEON_RATES
    return dataclasses.replace(target, rates=rates, tile_loads=NEON_TILE_LOADS)


@functools.cache
def host_target() -> Target:
    target, sizes = target_for(machine.host()), system.HOST.cache_sizes()
    return dataclasses.replace(
        target,
        threads=machine.cores(),
        topology=Topology.of(system.HOST.hardware_threads()),
        cache=sizes.own or target.cache,
        shared_cache=sizes.shared or target.shared_cache,
    )
