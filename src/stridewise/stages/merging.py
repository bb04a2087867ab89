"""Merging a short last axis with the one before it, so that rows are long enough for vectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from stridewise import index as ix
from stridewise.index import Index
from stridewise.stages import terms
from stridewise.stages.stage import Stage, spans_of
from stridewise.stages.terms import Source, Term


def merge_last_axes(stages: Sequence[Stage], longest: int) -> list[Stage]:
    """The same stages in the same order, where one over N x 6 has become one over 6N."""
    merged: dict[Source, Stage] = {}

    def fetch(source: Source, index: Index) -> Term:
        if source not in merged:
            return terms.read(source, index)
        flat = ix.flatten(index[-2:], source.shape[-2:])
        return terms.read(merged[source], (*index[:-2], flat))

    redirect, result = terms.Redirection(fetch), []
    for stage in stages:
        stage.transform(redirect)
        if can_merge(stage, longest):
            merged[stage] = _merged(stage)
            merged[stage].op = stage.op
        result.append(merged.get(stage, stage))
    return result


def can_merge(stage: Stage, longest: int) -> bool:
    return (
        len(stage.spans) > 1
        and stage.shape[-1] <= longest
        and stage.spans == spans_of(stage.shape)
        and not (stage.is_update or stage.reduces_row)
    )


def _merged(stage: Stage) -> Stage:
    *outer, rows, length = stage.shape
    shape = (*outer, rows * length)
    *here, flat = ix.position(shape)
    index = (*here, *ix.unflatten(flat, (rows, length)))
    store = stage.store and dataclasses.replace(
        stage.store, index=ix.compose(stage.store.index, index)
    )
    return Stage(spans_of(shape), terms.at(stage.body, index), store, stage.sequence)
