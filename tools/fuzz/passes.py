"""The passes and staging transforms that are counted, and how each one shows that it has fired.

Rules need no entry here, as they are found in the tables that hold them.
"""

from collections.abc import Callable
from typing import NamedTuple

from stridewise.ir import Block, Builder, ops
from stridewise.limits import LARGEST_LOCAL


def _changed(result, function, *_):
    return [op.kind for op in result.walk()] != [op.kind for op in function.walk()]


def _always(*_):
    return True


def _gave_one(result, *_):
    return result is not None


def _other_stages(result, stages, *_):
    return result != stages


def _chose_some(result, *_):
    return result[1]


def _itself(result, _):
    return result


def _with_replacements(decisions, function):
    replacements = {x.op: x.replacement for x in decisions if x.replacement}

    class Replacing(Builder):
        def clone(self, op, values):
            if op in replacements:
                results = self.inline(replacements[op], [], values)
                values.update(zip(op.results, results, strict=True))
            else:
                super().clone(op, values)

    b = Replacing(x.type for x in function.arguments)
    return b.finish(b.inline(function, b.block.arguments))


def _sliced(kind):
    return lambda decisions, *_: any(x.replacement and x.op.kind is kind for x in decisions)


def _shared_by(method):
    return lambda _, graph, base, updates: updates.parts and updates.parts.method.name == method


class Pass(NamedTuple):
    """`fired` takes the function's result and then its positional arguments.

    `after` takes the result and the first argument, and gives IR that must equal that argument.
    """

    module: str
    function: str
    fired: Callable[..., object] = _changed
    after: Callable[[object, Block], Block] | None = None
    in_place: bool = False


PASSES = {
    "rerolling.reroll": Pass("transform.loops.rerolling", "reroll", after=_itself),
    "redundancy.share_loops": Pass("transform.loops.redundancy", "share_loops", after=_itself),
    "redundancy.drop_dead_carries": Pass(
        "transform.loops.redundancy", "drop_dead_carries", after=_itself, in_place=True
    ),
    "rings.split_rings": Pass("transform.loops.rings", "split_rings", after=_itself),
    "guarded_updates.branch_on_guards": Pass(
        "transform.updates.guarded_updates", "branch_on_guards", after=_itself
    ),
    "saved_masks.save_scalars": Pass(
        "transform.updates.saved_masks", "save_scalars", after=_itself
    ),
    "fixed_lists.prepare_lists": Pass("transform.fixed_lists", "prepare_lists", after=_itself),
    "contract.contract": Pass(
        "transform.floats.contract", "contract", after=_itself, in_place=True
    ),
    "legalize.legalize": Pass(
        "transform.legalize", "legalize"
    ),  # its rules and the next are checked
    "routines.as_routines": Pass(
        "transform.legalize.matrices.routines", "as_routines", after=_itself
    ),
    "complex_numbers.split_complex": Pass("transform.legalize.complex_numbers", "split_complex"),
    "batch_tiles.tile_batches": Pass(
        "transform.batches.batch_tiles",
        "tile_batches",
        lambda result, *_: result[1],
        lambda x, _: x[0],
    ),
    "line_tiles.tile_lines": Pass(
        "transform.batches.line_tiles", "tile_lines", lambda x, *_: x[1], lambda x, _: x[0]
    ),
    "loop_batches.batch_loops": Pass(
        "transform.batches.loop_batches", "batch_loops", after=_itself
    ),
    "loop_batches.strips": Pass(
        "transform.batches.loop_batches", "_strip_size", lambda size, *given: size < given[-1]
    ),
    "loop_batches.one dot": Pass("transform.batches.loop_batches", "_as_one_dot", _gave_one),
    "distribution.strips": Pass(
        "transform.loops.distribution", "_strip_size", lambda size, trips, _: size and size < trips
    ),
    "distribution.unrepeatable": Pass(
        "transform.loops.distribution", "_Body._unrepeatable", lambda values, *_: values
    ),
    "batch_lanes.turned": Pass("transform.batches.batch_lanes", "Turner.restored", _always),
    "decisions.decide(gather)": Pass(
        "transform.slicing.decisions", "decide", _sliced(ops.gather), _with_replacements
    ),
    "decisions.decide(scatter)": Pass(
        "transform.slicing.decisions", "decide", _sliced(ops.scatter), _with_replacements
    ),
    "logging_loops.split_logging_loops": Pass(
        "xla.logging_loops", "split_logging_loops", lambda result, _: result
    ),
    "interrupted_loops.interrupt_loops": Pass(
        "xla.interrupted_loops", "interrupt_loops", lambda result, *_: bool(result)
    ),
    "convolutions.put_channels_last": Pass(
        "xla.convolutions", "put_channels_last", lambda result, _: result
    ),
    "batching.batched": Pass("transform.tiles.batching", "batched", _always),
    "pipelining.pipeline_loops": Pass("lower.gpu.tiles.pipelining", "pipeline_loops"),
    "broadcasts.with_broadcasts": Pass(
        "transform.tiles.broadcasts", "with_broadcasts", lambda _, kernel, roots: roots
    ),
    # These work on terms, which have no interpreter. The program's results judge them.
    "stages: time blocks": Pass("stages.blocks", "_repeated", _always),
    "stages: bounds": Pass(
        "stages.bounds", "propagate_bounds", lambda _, stages: any(x.bounds for x in stages)
    ),
    "stages: alignment": Pass("stages.alignment", "_starts", lambda starts, *_: starts),
    "stages: coefficients": Pass("stages.coefficients", "shared_formulas", lambda found, *_: found),
    "stages: sources": Pass("stages.updates", "_would_split_a_pass", lambda pulls, *_: pulls),
    "stages: stacked axes": Pass("stages.reductions", "_is_stacked", lambda found, *_: found),
    "stages: merged reductions": Pass("stages.reductions", "_merged", _always),
    "stages: demanded boxes": Pass("stages.graph", "Graph._only_within", _gave_one),
    "stages: batched sources": Pass("stages.updates", "_invert_by_batch", _gave_one),
    "rows: rare guards": Pass("lower.cpu.versions", "rare_guards", _chose_some),
    "rows: prefetched margins": Pass("lower.cpu.prefetches", "margins", _always),
    "llvm: extremes": Pass("backend.llvm.extremes", "_both_ways", _always),
    "buffers: overwritten carries": Pass(
        "schedule.buffers.reuse", "overwrite_carries", lambda _, body: body.overwritten
    ),
    "stages: windows": Pass("stages.updates", "_within", _always),
    "stages: moving scatters": Pass("stages.updates", "_invert_moving", _gave_one),
    "stages: levels": Pass("stages.levels", "in_one_level", _gave_one),
    "stages: list updates": Pass("stages.list_updates", "by_target", _gave_one),
    "gathers: tables": Pass("lower.gathers", "_from_table", _always),
    "gathers: windows": Pass("lower.gathers", "_through_window", _always),
    "gathers: neighbours": Pass("lower.gathers", "_side_by_side", _always),
    "gathers: tabulated indices": Pass("lower.frame", "Frame.tabulated", _gave_one),
    "stages: prefetched stacks": Pass(
        "schedule.stacks", "rounds_of_prefetches", lambda rounds, *_: rounds
    ),
    "stages: formulas in loops": Pass("stages.graph", "_cheap_formula", _gave_one),
    "stages: many scalars in line": Pass(
        "lower.cpu.nests",
        "GroupEmitter.emit",
        lambda _, own, *__: own.group.is_tiny and len(own.group.rings) > LARGEST_LOCAL // 4,
    ),
    "stages: packing": Pass("stages.packing", "pack_gathers", _chose_some),
    "stages: rematerialization": Pass("stages.rematerialization", "rematerialize", _chose_some),
    "stages: fragments": Pass("stages.fields", "_parts", lambda parts, _: len(parts) > 1),
    "stages: merged axes": Pass("stages.conversions", "merge_last_axes", _other_stages),
    "stages: storage": Pass("stages.graph", "storage_of", _gave_one),
    "stages: copied sources": Pass("stages.conversions", "convert_sources", _other_stages),
    "stages: shared passes": Pass("stages.tables", "_join", _always),
    "stages: running totals": Pass("stages.running_totals", "_down_columns", _always),
    "stages: joined loops": Pass("lower.cpu.nests", "GroupEmitter._joined", _always),
    "shards: segments": Pass("transform.sharding.segments", "SegmentBuilder.segment", _always),
    "shards: collections": Pass("transform.sharding.localizer", "Localizer.combine", _always),
    "shards: deep halos": Pass("transform.sharding.deep_halos", "DeepLocalizer._round", _always),
    "shards: regions": Pass("xla.sharding", "_replace", _always),
    "stages: interleaved rows": Pass("stages.reductions", "_interleaved", _always),
    "stages: contractions": Pass("stages.contractions", "contract", _gave_one),
    "stages: reduced runs": Pass("stages.runs", "define_runs", _always),
    **{
        f"stages: scatter by {method.lower()}": Pass(
            "stages.scatters", "_push_records", _shared_by(method)
        )
        for method in ("COPIES", "RUNS", "RANGES")
    },
}
