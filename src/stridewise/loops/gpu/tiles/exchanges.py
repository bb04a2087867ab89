"""Changing a tile's layout: within each thread, by shuffles, or else through shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.ir import Value, ops
from stridewise.loops.gpu.tiles.banks import Staged, arrange
from stridewise.loops.gpu.tiles.barriers import Scratch
from stridewise.loops.gpu.tiles.layouts import LANE_BITS, Held, Layout, bits, subsets, union
from stridewise.loops.gpu.tiles.thread import Thread

FEW_SHUFFLES = 8
MOST_STAGED = 32 << 10  # bytes, beyond which a tile passes through shared memory in parts


def exchange(b: Thread, held: Held, old: Layout, new: Layout, *, leaders: bool = False) -> Held:
    """With `leaders`, only the first of the threads that should hold an element does."""
    moving = [
        k
        for k, (mask, wanted) in enumerate(zip(old.threads, new.threads, strict=True))
        if (mask != wanted or mask & new.origin if mask else leaders)
    ]
    # A lane cannot name another's register, so all that it might want are sent.
    choices = [k for k, mask in enumerate(new.threads) if mask & old.registers]
    cheap = len(choices) <= 1 or len(new.all_keys()) << len(choices) <= FEW_SHUFFLES
    if moving and (moving[-1] >= LANE_BITS or new.order or not cheap):
        return _through_memory(b, held, old, new)

    lanes = list(enumerate(old.threads[:LANE_BITS]))
    sources = [
        union(1 << k for k, mask in lanes if (mask == wanted if mask else k == own and not leaders))
        for own, wanted in enumerate(new.threads)
    ]

    def fetch(key: int, undecided: Sequence[int]) -> Value:
        if undecided:
            k, *rest = undecided
            arms = fetch(key ^ new.threads[k], rest), fetch(key, rest)
            return b(ops.select, b.has(1 << k, 1 << k), *arms)
        value = held(key & old.registers)
        if not moving:
            return value
        lane = b.with_constant(
            ops.xor, b.flips(sources), union(1 << k for k, x in lanes if x & key)
        )
        return b.once((ops.lane_read, value, lane), lambda: b.shuffle(ops.lane_read, value, lane))

    return {key: fetch(key, choices) for key in new.all_keys()}.__getitem__


def stage(b: Thread, held: Held, old: Layout, reader: Layout) -> Staged:
    """Write the elements that a layout covers to shared memory."""
    dtype = held(old.origin).dtype
    arrangement = arrange(old.registers | union(old.threads), old, reader, dtype)
    staged = Staged(b, arrangement, Scratch(arrangement.size))
    staged.write(old, held)
    return staged


def _through_memory(b: Thread, held: Held, old: Layout, new: Layout) -> Held:
    wanted = old.registers & (new.registers | union(new.threads))
    old = Layout(old.threads, wanted, new.origin & old.registers & ~wanted)
    if new.order:
        return stage(b, held, old, new).read(new)
    size = held(old.origin).dtype.itemsize << (wanted | union(old.threads)).bit_count()
    parts = bits(wanted & new.registers)[::-1][: ((size - 1) // MOST_STAGED).bit_length()]
    result: dict[int, Value] = {}
    for part in subsets(parts):
        source, target = (
            Layout(x.threads, x.registers & ~union(parts), x.origin | part) for x in (old, new)
        )
        read = stage(b, held, source, target).read(target)
        result |= {key: read(key) for key in target.all_keys()}
    return result.__getitem__
