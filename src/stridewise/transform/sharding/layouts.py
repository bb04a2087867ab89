"""Meshes of devices, the layouts of arrays on them, and the boxes of an array that shards hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from stridewise.index import Shape
from stridewise.ir import Op, Value

# For each axis of an array: the mesh's axes along which it is cut, the slowest first.
Layout: TypeAlias = tuple[tuple[int, ...], ...]


class NotLocalError(Exception):
    """Shards cannot do some work from their own parts and halos.

    `op` is to blame, if one is, and `value` is the array that lies too far away, if one does.
    """

    def __init__(self, reason: str, op: Op | None = None, value: Value | None = None) -> None:
        self.reason, self.op, self.value = reason, op, value


class Window(NamedTuple):
    """`size` places from `start` on, along an axis. They go on at 0 if they pass its `extent`."""

    start: int
    size: int
    extent: int

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def is_whole(self) -> bool:
        return self.size == self.extent

    @property
    def runs(self) -> tuple[Window, ...]:
        """The window as one or two that do not wrap round."""
        start, size, extent = self
        if start + size <= extent:
            return (self,)
        return Window(start, extent - start, extent), Window(0, start + size - extent, extent)


Box: TypeAlias = tuple[Window, ...]


def whole(shape: Shape) -> Box:
    return tuple(Window(0, extent, extent) for extent in shape)


def shape_of(box: Box) -> Shape:
    return tuple(window.size for window in box)


def hull(boxes: Collection[Box]) -> Box:
    """The smallest box that holds all of these."""
    if len(boxes) == 1:
        return next(iter(boxes))
    return tuple(map(_cover, zip(*boxes, strict=True)))


def _cover(windows: Iterable[Window]) -> Window:
    """Everything but the longest gap between the windows."""
    first, *others = runs = sorted(run for window in windows for run in window.runs)
    extent, reached, gaps = first.extent, first.stop, []
    for run in others:
        gaps.append((run.start - reached, run.start))
        reached = max(reached, run.stop)
    outer = runs[0].start + extent - reached, runs[0].start
    gap, start = max([outer, *gaps], key=lambda each: each[0])
    return Window(start if gap else 0, extent - gap, extent)


def axes_of(layout: Layout) -> frozenset[int]:
    return frozenset(axis for axes in layout for axis in axes)


@dataclass(frozen=True)
class Mesh:
    """Devices in a grid. Shards are numbered through it in row-major order."""

    shape: Shape

    @property
    def shards(self) -> range:
        return range(math.prod(self.shape))

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def place(self, shard: int, axes: Iterable[int]) -> int:
        """A shard's number among those that differ from it only along these axes."""
        number = 0
        for axis in axes:
            pitch = math.prod(self.shape[axis + 1 :])
            number = number * self.shape[axis] + shard // pitch % self.shape[axis]
        return number

    def groups(self, axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """The sets of shards that differ only along these axes, each in the order of its places."""
        others = [axis for axis in range(len(self.shape)) if axis not in axes]
        ordered = sorted(self.shards, key=lambda shard: self.place(shard, (*others, *axes)))
        groups = itertools.groupby(ordered, lambda shard: self.place(shard, others))
        return tuple(tuple(group) for _, group in groups)

    def local_shape(self, shape: Shape, layout: Layout) -> Shape:
        """The shape of every shard. If an axis does not divide, its last shard ends in padding."""
        return tuple(-(-n // self.count(axes)) for n, axes in zip(shape, layout, strict=True))

    def owned(self, shard: int, shape: Shape, layout: Layout) -> Box:
        box = []
        for extent, size, axes in zip(shape, self.local_shape(shape, layout), layout, strict=True):
            start = size * self.place(shard, axes)
            box.append(Window(start, min(size, extent - start), extent))
        return tuple(box)

    def without_idle_axes(self, shape: Shape, layout: Layout) -> Layout:
        """The layout, but with no cuts that change nothing, or that would leave a shard empty."""
        found = []
        for extent, size, axes in zip(shape, self.local_shape(shape, layout), layout, strict=True):
            fills_all = size * (self.count(axes) - 1) < extent and 0 not in shape
            found.append(tuple(axis for axis in axes if self.shape[axis] > 1 and fills_all))
        return tuple(found)
