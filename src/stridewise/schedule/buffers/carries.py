"""How a loop gets each carry from one pass to the next: in place, copied or swapped."""

from __future__ import annotations

import math
from collections.abc import Sized
from dataclasses import dataclass

from stridewise.analysis.induction import expected_trips
from stridewise.limits import LARGEST_LOCAL
from stridewise.schedule.plan import Loop


@dataclass(frozen=True)
class Runner:
    """The kind of code that runs a loop, as far as that matters to the loop's buffers."""

    largest_copied: float  # a carry of more bytes than this is swapped
    swaps_pointers: bool  # whether a carry may be in another buffer at each trip

    def copies(self, nbytes: int) -> bool:
        return nbytes <= self.largest_copied

    def passes(self, swapped: Sized) -> int:
        """How many passes one trip makes, after which each carry is where the runner wants it."""
        return 2 if swapped and not self.swaps_pointers else 1


# A carry on the stack is mostly in registers, where a copy is free.
CPU_CODE = Runner(LARGEST_LOCAL, swaps_pointers=True)
# A resident kernel keeps its carries in registers and shared memory, which have no pointers.
GPU_KERNEL = Runner(math.inf, swaps_pointers=False)
# XLA runs a loop around our launches. Even the smallest copy would take a launch of its own.
GPU_LAUNCHES = Runner(-1, swaps_pointers=False)
# XLA runs a loop that holds work of its own. Under 64 kB, a copy costs less than a second body.
XLA_PROGRAM = Runner((64 << 10) - 1, swaps_pointers=False)


@dataclass(frozen=True)
class CarryPlan:
    """`in_place`, `copied` and `swapped` partition the numbers of a loop's carries."""

    in_place: tuple[int, ...]
    copied: tuple[int, ...]
    swapped: tuple[int, ...]
    # The swapped carries that have no spare. Each pass after the first writes where it reads.
    overwritten: frozenset[int]
    passes: int  # the passes in each of the runner's trips
    # Whether the first pass may write to the loop's results. Passes alternate between results and
    # spares, so an odd number of them should start there, to avoid a copy at the end. That is not
    # possible if a result is in the memory of its initial value, which the first pass reads.
    may_start_in_results: bool
    guessed_passes: int  # for a loop with a test, whose count is not known even when it starts
    needs_spares: bool  # a single pass that writes straight to the results needs none


def plan_carries(loop: Loop, runner: Runner) -> CarryPlan:
    moving = [k for k in range(len(loop.writes)) if k not in loop.in_place]
    copied = tuple(k for k in moving if runner.copies(loop.writes[k].nbytes))
    swapped = tuple(k for k in moving if k not in copied)
    is_one_pass = [each.depth for each in loop.time_blocks] == [loop.count]
    return CarryPlan(
        tuple(sorted(loop.in_place)),
        copied,
        swapped,
        frozenset(k for k in swapped if _needs_no_spare(loop, k)),
        runner.passes(swapped),
        may_start_in_results=not loop.overwrites,
        guessed_passes=expected_trips(loop.control.op) if loop.count is None else 0,
        needs_spares=loop.overwrites or not is_one_pass,
    )


def _needs_no_spare(loop: Loop, k: int) -> bool:
    """Whether every pass, the first included, may write a carry straight to the loop's result.

    That result may be in the memory of the carry's initial value. If another carry starts from the
    same value, as in `(b, b)`, then the first pass has to leave that memory intact.
    """
    is_shared = loop.overwrites and loop.initials.count(loop.initials[k]) > 1
    return not is_shared and all(k in each.body.overwritten for each in loop.time_blocks)
