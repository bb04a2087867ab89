"""The register tiles of a contraction or an `mma`: parts of the result that stay in registers.

The result is cut into panels of columns, and each panel into register tiles of a few rows. With 16
registers, a tile of six rows and two vectors holds twelve accumulators. That leaves room for two
vectors of the right operand, and for an element of the left one.

All the tiles of a panel read the same vectors. If those are strided or computed, or would evict
each other from the cache, they are first packed into scratch memory.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from stridewise import index as ix
from stridewise.index import Expr, Shape
from stridewise.index.powers import floor_power_of_two
from stridewise.ir import ops
from stridewise.limits import CHAINS, FEW_TRIPS, LEAST_TURNED, TILE_ROWS, WIDEST_GAP, WIDEST_PANEL
from stridewise.schedule.work import Work
from stridewise.stages import terms
from stridewise.stages.stage import Routine, Stage
from stridewise.stages.storage import strided_scalars
from stridewise.stages.terms import REDUCTION_VARIABLE, Array, Contraction, Read, Term
from stridewise.target import FIRST_LEVEL, OPERATIONS, PAGE, Events, Target, TileLoads, miss_rate


class RegisterTile(NamedTuple):
    height: int
    vectors: int  # in each row
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def operations(self, each: TileLoads) -> float:
        """The time of one step. Its multiply-adds, its loads or their latency bound it.

        Each load also costs a little beside that bound. In a wide tile, the panel outgrows the
        nearest cache, so its vectors count twice.
        """
        loads = self.height * each.element + self.vectors * each.vector
        bound = max(self.height * self.vectors, loads, 2 * CHAINS)
        loads += self.vectors * each.vector * (self.vectors > WIDEST_PANEL)
        return OPERATIONS.product * (bound + loads / TILE_ROWS)

    def covering(self, rows: int, columns: int) -> int:
        """How many tiles cover a matrix. Those at its edges make some elements again."""
        return -(-rows // self.height) * -(-columns // self.width)


def register_tile(rows: int, columns: int, itemsize: int, target: Target) -> RegisterTile:
    lanes = target.vector_bytes // itemsize
    return _best_tile(rows, columns, lanes, target.registers, target.tile_loads)


@functools.lru_cache(maxsize=1024)
def _best_tile(
    rows: int, columns: int, lanes: int, registers: int, loads: TileLoads
) -> RegisterTile:
    """The tile that covers a matrix in the least time, of those that fit the registers."""
    lanes = min(lanes, columns)
    tiles = (
        RegisterTile(height, vectors, lanes)
        for height, vectors in itertools.product(range(1, 2 * CHAINS + 1), repeat=2)
        if (height + 1) * vectors < registers + (vectors == 3)
    )
    return min(
        tiles, key=lambda x: (x.covering(rows, columns) * x.operations(loads), x.height * x.vectors)
    )


def product_of(stage: Stage) -> Contraction:
    assert isinstance(stage.body, Contraction)
    return stage.body


def tile_of(stage: Stage, target: Target) -> RegisterTile:
    rows = stage.shape[product_of(stage).rows]
    return register_tile(rows, stage.shape[-1], stage.dtype.itemsize, target)


def _axes_of(factor: Term, stage: Stage) -> list[int]:
    return [axis for axis in range(len(stage.shape)) if ix.axis_name(axis) in factor.names]


def outer_axes(stage: Stage) -> list[int]:
    """The axes along which a panel's vectors or its length change. Their loops go around it."""
    product = product_of(stage)
    names = product.factors[1].names | product.count.names
    return [axis for axis in range(len(stage.shape) - 1) if ix.axis_name(axis) in names]


def turned_steps(stage: Stage, tile: RegisterTile) -> int:
    """The steps that are packed at once, by a transpose. That is 1 unless they lie side by side."""
    product, row = product_of(stage), ix.axis_name(len(stage.shape) - 1)
    length = product.digits[-1] if product.digits[1:] else product.count.lo
    for read in (x for x in terms.walk(product.factors[1]) if isinstance(x, Read)):
        address = ix.flatten(read.exprs, read.detail.shape)
        is_across = abs(ix.slope(address, row) or 0) > WIDEST_GAP and tile.lanes.bit_count() == 1
        if is_across and abs(_pitch(address)) == 1 and length >= LEAST_TURNED:
            return min(tile.lanes, floor_power_of_two(length))
    return 1


def _pitch(address: Expr) -> int:
    """How far an address moves from one step of the sum to the next."""
    first, second = (ix.substitute(address, {REDUCTION_VARIABLE: ix.const(k)}) for k in (0, 1))
    return (second - first).constant


def fewest_packed(stage: Stage, target: Target) -> float:
    """How many register tiles must share a panel, for packing it to pay."""
    product, tile = product_of(stage), tile_of(stage, target)
    vectors, row_bytes = product.factors[1], tile.width * stage.dtype.itemsize
    if product.count.hi * row_bytes > target.cache // 2:
        return math.inf
    if turned_steps(stage, tile) > 1:
        return 1
    address = ix.flatten(vectors.exprs, vectors.detail.shape) if isinstance(vectors, Read) else None
    # A vector of an odd number of lanes takes several loads, unless it is packed.
    is_whole = tile.lanes.bit_count() == 1
    if not (address and is_whole and ix.slope(address, ix.axis_name(len(stage.shape) - 1)) == 1):
        return 2
    pitch = abs(_pitch(address)) * stage.dtype.itemsize
    # Rows whose distance is a multiple of a power of two get only that share of the cache's sets.
    taken = product.count.hi * min(max(pitch & -pitch, row_bytes), PAGE)
    if pitch > row_bytes and taken > FIRST_LEVEL:
        return FEW_TRIPS
    # A vector that straddles two cache lines takes two loads.
    return FEW_TRIPS**2 if pitch % (tile.lanes * stage.dtype.itemsize) else math.inf


def fetches_ahead(stage: Stage, sharing: int, target: Target) -> bool:
    """Whether the register tiles that share a panel prefetch the next one.

    A panel takes a few cache lines from each row of an array, which hardware does not foresee. That
    matters if the array is large, and if each panel has too few tiles to repay the wait for it.
    """
    vectors, row = product_of(stage).factors[1], ix.axis_name(len(stage.shape) - 1)
    if not (isinstance(array := vectors.detail, Array) and array.nbytes > target.cache):
        return False
    is_plain = ix.slope(ix.flatten(vectors.exprs, array.shape), row) == 1
    return is_plain and sharing <= FEW_TRIPS**2 and tile_of(stage, target).width < stage.shape[-1]


def box_of(stage: Stage, tile: Shape, stride: int) -> Shape:
    """The part of a contraction that is made at one front of a group's tile."""
    return tuple(map(min, (min(tile[0], stride), *tile[1:]), stage.shape))


def tiles_a_panel(stage: Stage, box: Shape, tile: RegisterTile) -> int:
    rows, outer = product_of(stage).rows, outer_axes(stage)
    others = (n for axis, n in enumerate(box[:-1]) if axis != rows and axis not in outer)
    return math.prod(others) * -(-box[rows] // tile.height)


class Tiled:
    """A contraction's events under any tile of its group, but for its first pass over memory."""

    def __init__(self, stage: Stage, work: Work, target: Target) -> None:
        self.stage, self.target, product = stage, target, product_of(stage)
        self.tile, self.fewest = tile_of(stage, target), fewest_packed(stage, target)
        self.rows, self.depth, self.outer = product.rows, product.length, outer_axes(stage)
        # The events of making one vector, besides the multiply-add and the load that it hides.
        self.making = work.per_vector.copy()
        self.making.subtract({"arithmetic": 2, "access": 1})
        if turned_steps(stage, self.tile) > 1 and self.fewest < math.inf:
            turned = self.making.pop("lane", 0)
            self.making.update(access=2 * turned, shuffle=turned * 2 * self.tile.lanes.bit_length())
        self.making["lane"] *= self.tile.lanes
        # For each factor: its axes, and its bytes for each place along them. Windows overlap, so
        # that can be less than the length of the sum.
        self.factors = []
        for factor in product.factors:
            axes, read = _axes_of(factor, stage), {x.source for x in terms.accesses(factor)}
            each = sum(x.nbytes for x in read) / math.prod(stage.shape[k] for k in axes)
            self.factors.append((axes, min(each, self.depth * stage.dtype.itemsize)))
        # Scalars that go down a column take at least this much of a cache, as they share its sets.
        strided = (ix.flatten(at, source.shape) for source, at in strided_scalars(stage))
        pitches = [abs(_pitch(address)) * stage.dtype.itemsize for address in strided]
        self.column_bytes = self.depth * max((x & -x for x in pitches), default=0)
        self._events: dict[tuple[Shape, int], Events] = {}

    def events(self, tile: Shape, stride: int) -> Events:
        if (tile, stride) not in self._events:
            self._events[tile, stride] = self._counted(tile, stride)
        return self._events[tile, stride]

    def _counted(self, tile: Shape, stride: int) -> Events:
        shape, (height, vectors, _), cache = self.stage.shape, self.tile, self.target.cache
        box = box_of(self.stage, tile, stride)
        visits = [-(-n // size) for n, size in zip(shape, box, strict=True)]
        # Each tile has fronts of its own, and its last one may have only a few rows.
        visits[0] = shape[0] // tile[0] * -(-tile[0] // stride) + -(-(shape[0] % tile[0]) // stride)

        def pieces(axis: int, unit: int) -> int:
            whole, left = divmod(shape[axis], box[axis])
            return whole * -(-box[axis] // unit) + -(-left // unit)

        across = pieces(-1, self.tile.width)
        tiles = self.stage.volume // shape[self.rows] // shape[-1] * across
        tiles *= pieces(self.rows, height)
        panels = across * math.prod(
            shape[k] if k in self.outer else visits[k] for k in range(len(shape) - 1)
        )
        packs = tiles_a_panel(self.stage, box, self.tile) >= self.fewest
        made = (panels if packs else tiles) * self.depth * vectors
        counts: dict[str, float] = {name: made * max(0, each) for name, each in self.making.items()}
        counts["arithmetic"] += tiles * self.depth * self.tile.operations(self.target.tile_loads)
        counts["access"] += 2 * (tiles * height * vectors + packs * made)

        # Each panel reads the box's scalars again, and each front the tile's vectors.
        whole, in_box, in_tile = (
            [each * math.prod(sizes[k] for k in axes) for axes, each in self.factors]
            for sizes in (shape, box, tuple(map(min, tile, shape)))
        )
        fronts = panels / across / math.prod(shape[k] for k in self.outer)
        kept = sum(in_box) if 0 in self.outer else in_box[0] + in_tile[1]
        again = whole[0] * (across - visits[-1]), whole[1] * (fronts - 1)
        far = whole[0] * (visits[-1] - 1) * miss_rate(whole[0], cache)
        far += again[0] * miss_rate(max(in_box[0], self.column_bytes), cache)
        jumps = far / ops.CACHE_LINE if self.column_bytes else 0  # No prefetcher follows those.
        far += again[1] * miss_rate(kept, cache)
        own = sum(again) * miss_rate(kept, FIRST_LEVEL)
        return Events(**counts, row=2 * tiles + panels, own_byte=own, spilled_byte=far, jump=jumps)


class RegisterTiles(NamedTuple):
    width: int  # the columns of a panel
    strips: list[range]  # the rows at which tiles start, in runs of tiles with one height


def register_tiles(product: Routine, target: Target) -> RegisterTiles:
    (result,) = product.writes
    (rows, columns), lanes = result.shape[-2:], target.vector_bytes // result.dtype.itemsize
    # Each of a core's two multipliers needs its own chains of accumulators to stay busy.
    least, most = 2 * CHAINS, 3 * target.registers // 4
    width = min(columns & -columns, max(most // TILE_ROWS, least // rows) * lanes)
    vectors = max(2, width // lanes)
    return RegisterTiles(width, _strips(rows, most // vectors, least // vectors))


def _strips(rows: int, height: int, least: int) -> list[range]:
    """The first tile takes the rows that `height` leaves over.

    If those are fewer than `least`, the first two tiles share their rows evenly.
    """
    odd = (rows - 1) % height + 1
    cuts = [0, odd] if odd >= least or odd == rows else [0, (odd + height) // 2, odd + height]
    strips = [range(start, stop, stop - start) for start, stop in itertools.pairwise(cuts)]
    return [strip for strip in (*strips, range(cuts[-1], rows, height)) if strip]
