"""Whether a region runs as our code. Leaving it to XLA is a candidate like any schedule."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from typing import NamedTuple

from stridewise.errors import InputError
from stridewise.ir import Block
from stridewise.pipeline import cpu
from stridewise.runtime import cache
from stridewise.schedule import alternatives
from stridewise.schedule.data import BlockSchedule
from stridewise.schedule.plan import Plan
from stridewise.schedule.search import Search
from stridewise.stages.blocks import Aliases
from stridewise.target import Target
from stridewise.transform.partition import Region

# Our code runs a region if its estimate is at most this multiple of XLA's. XLA's estimate is often
# off by a factor of two, and a whole function is seldom slower as our code, so a region that is
# alone gets a wide margin. Beside XLA's ops a region must win clearly, as a call stops their
# fusion.
MOST_ALONE, MOST_BESIDE_XLA = 4.0, 0.8
MOST_ALONE_ON_A_GPU = 1.25  # there both estimates are mostly bytes and launches, which are known
CALL = 1e-6  # seconds for XLA to enter our code, with the copies of small operands that it makes


class Estimates(NamedTuple):
    """What the cost models say of a function. Nothing here depends on the number of threads."""

    ours: float  # seconds
    xla: float
    overrun: str  # why our code would take too long to compile, if it would
    is_plain: bool  # whether some loops lost their fast versions, to keep the budget for compiling

    @property
    def is_too_large(self) -> bool:
        return self.is_plain or bool(self.overrun)


class Candidate:
    """A region's function, planned on demand. A schedule that is given spares the search."""

    def __init__(
        self,
        function: Block,
        target: Target,
        aliases: Aliases,
        schedule: BlockSchedule | None = None,
    ) -> None:
        self.function, self.target, self.aliases = function, target, aliases
        self.schedule = schedule

    @functools.cached_property
    def key(self) -> str:
        return cpu.kernel_key(self.function, self.target, self.aliases)

    @functools.cached_property
    def _search(self) -> Search:
        return cpu.searching(self.function, self.target)

    @functools.cached_property
    def plan(self) -> Plan:
        if schedule := self.schedule:  # One that does not fit only costs a search.
            with contextlib.suppress(InputError):
                return cpu.plan(self.function, self.target, aliases=self.aliases, schedule=schedule)
        return self._search.run(self.aliases)

    @functools.cached_property
    def estimates(self) -> Estimates:
        """The estimates are cached beside the kernels, so that a later process need not plan."""
        return Estimates(*json.loads(cache.cached(cache.key_of(self.key, "times"), self._estimate)))

    def _estimate(self) -> bytes:
        search, _ = self._search, self.plan
        spent, allowed = search.budget.spent, search.budget.allowed
        reason = f"compiling it would take about {spent:.0f} s, and its budget is {allowed:.0f} s"
        overrun = reason if search.budget.is_overrun else ""
        is_plain = search.budget.has_cut_code
        return json.dumps([search.seconds, search.xla_seconds, overrun, is_plain]).encode()

    @functools.cached_property
    def most_seconds(self) -> float:
        """An upper bound on our estimate, for a small part of the planning. It is cached too."""

        def bound() -> bytes:
            return json.dumps(self._search.first_draft_seconds(self.aliases)).encode()

        return float(json.loads(cache.cached(cache.key_of(self.key, "bound"), bound)))

    def rivals(self) -> dict[str, Callable[[], Plan]]:
        return alternatives.rivals(self._search, self.plan, self.aliases)

    def seconds_as(self, region: Region) -> float:
        """The time of our code, with the call and the copies that it takes in a region's place."""
        # LAPACK takes columns. XLA would transpose within a loop that it runs anyway, but beside
        # a call of ours the transpose is a copy of its own.
        rates = self.target.xla_rates
        copies = 1e-9 * region.relaid * (rates.transposed / 4 + 2 * rates.memory_byte)
        return self.estimates.ours + copies + (0 if region.is_whole else CALL)

    def reason_to_decline(self, region: Region) -> str:
        """Why XLA should run the region, or nothing if our code should."""
        ours, (_, xla, overrun, _) = self.seconds_as(region), self.estimates
        most_alone = MOST_ALONE_ON_A_GPU if self.target.gpu else MOST_ALONE
        if not overrun and ours > (most_alone if region.is_whole else MOST_BESIDE_XLA) * xla:
            times = f"{in_time(xla)}, and our code {in_time(ours)}"
            return f"it would not pay for a call: XLA should take about {times}"
        return overrun


def in_time(seconds: float) -> str:
    for unit in "s", "ms", "us":
        if seconds >= 1:
            return f"{seconds:.3g} {unit}"
        seconds *= 1000
    return f"{seconds:.0f} ns"
