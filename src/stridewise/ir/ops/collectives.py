"""Ops by which the shards of a function talk to each other. XLA runs them, and moves the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from stridewise.errors import UnsupportedError
from stridewise.ir.core import OpKind
from stridewise.ir.types import I32, TileType


def _alone(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("the interpreter runs one shard alone")


def _infer_all_gather(part: TileType, groups: Sequence[Sequence[int]]) -> TileType:
    return TileType((len(groups[0]) * part.shape[0], *part.shape[1:]), part.dtype)


shard_number = OpKind("shard_number", lambda: TileType((), I32), _alone)
# For each of its `pairs`, the second shard gets the tile of the first.
exchange = OpKind("exchange", lambda tile, pairs: tile, _alone)
# Each shard of a group gets the tiles of all, in the group's order, joined along their first axis.
all_gather = OpKind("all_gather", _infer_all_gather, _alone)
# Each shard of a group gets the same tile: those of all, combined by the region in any order.
all_reduce = OpKind("all_reduce", lambda tile, groups, regions: tile, _alone)
