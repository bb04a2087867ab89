"""`tune=True`: timing the cost model's best few schedules and plain XLA, and keeping the winner."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jaxlib

from stridewise.errors import InputError
from stridewise.pipeline import cpu
from stridewise.pipeline.bids import OURS, XLAS, Bid
from stridewise.pipeline.exclusion import exclusive
from stridewise.pipeline.options import PLAIN_XLA, Options
from stridewise.pipeline.progress import say
from stridewise.pipeline.regions import Candidate, in_time
from stridewise.runtime import bridge, cache
from stridewise.schedule import data
from stridewise.schedule.cost import CostModel
from stridewise.schedule.planner import schedule_of
from stridewise.transform.partition import Region
from stridewise.xla import constants, effects, internals
from stridewise.xla.cpu_calls import KernelMaker, name_schedules
from stridewise.xla.lowering import unwatched
from stridewise.xla.platforms import on_platforms

# The time limit for tuning. Nothing starts that should end later, except that the default schedule
# and plain XLA may each run once.
SECONDS = 30.0
MOST_RIVALS = 6
TRIAL, FINAL = 0.1, 1.0  # seconds of timing: for each entrant, and for the best side by side
FINAL_ROUNDS = 5  # the fewest rounds of the final, if there is time
CLOSE = 2  # an entrant is in the final if its trial took at most this many times the best
MARGIN = 0.97  # of the default's time, which another must beat so that noise does not choose
HOPELESS = 6  # XLA is sure to lose if its estimate is this many times ours

Schedules = Mapping[str, str] | None  # as `name_schedules` takes them; None is plain XLA
_verdicts: dict[str, bytes] = {}  # for when the cache on disk cannot be used


class _UntimeableError(Exception):
    """The program cannot be run just to time it, because extra runs would be observable."""


@dataclass(frozen=True)
class Call:
    """The first call with some types and shapes."""

    name: str
    trace: Callable[[Options], Any]  # gives JAX's `Traced`
    arguments: Sequence[Any]  # the leaves that are not static


@dataclass
class _Entrant:
    name: str
    schedules: Schedules
    compiled: Any
    seconds: float = math.inf


@contextlib.contextmanager
def winner(call: Call, options: Options) -> Iterator[Options]:
    """The options that were fastest. Within the block, the kernels that were timed stay loaded."""
    contest = _Contest(call, options)
    traced = call.trace(_options_for(None, options))
    lowered = traced.lower()
    platforms = internals.platforms_of(lowered)
    if not on_platforms(options, platforms):
        # XLA would only race itself, and that verdict would outlast a later pass of `doctor`.
        yield _options_for({}, options)
        return
    machine = repr(cpu.host_target()), jaxlib.__version__, jax.devices()[0].device_kind, *platforms
    program = lowered.as_text(), *constants.digests(internals.constants_of(lowered))
    key = cache.key_of("tuned", *program, repr(options), *machine)
    try:
        if key not in _verdicts:
            _verdicts[key] = cache.cached(key, lambda: contest.run(traced, lowered))
    except _UntimeableError as cause:
        warnings.warn(f"{call.name} is not tuned, because {cause}", RuntimeWarning, stacklevel=4)
        _verdicts[key] = b"{}"
    yield _options_for(json.loads(_verdicts[key]), options)


def _options_for(schedules: Schedules, options: Options) -> Options:
    name = PLAIN_XLA if schedules is None else name_schedules(schedules) if schedules else ""
    return dataclasses.replace(options, tune=False, schedules=name)


class _Survey(KernelMaker):
    """Compiles as usual, and keeps the contested ops, and each region by its key."""

    def __init__(self) -> None:
        self.taken: dict[str, Candidate] = {}
        self.declined: dict[str, Candidate] = {}
        self.bids: list[Bid] = []

    def consider(self, bids: Iterable[Bid]) -> None:
        self.bids += bids

    def make(
        self, key: str, candidate: Candidate, region: Region, options: Options
    ) -> bridge.Order | None:
        if order := super().make(key, candidate, region, options):
            self.taken.setdefault(key, candidate)
        else:
            self.declined[key] = candidate
        return order


class _Contest:
    def __init__(self, call: Call, options: Options) -> None:
        self.call, self.options, self.survey = call, options, _Survey()
        self.start, self.entrants = time.monotonic(), list[_Entrant]()

    def run(self, traced: Any, xla: Any) -> bytes:
        """The winner's schedules, as JSON. `xla` is the program as JAX alone lowers it."""
        if jax.process_count() > 1:
            raise _UntimeableError("the processes might each time something else, and deadlock")
        if effects.uses_mutable_arrays(traced.jaxpr):
            raise _UntimeableError("it uses a mutable array")
        if needed := effects.silence(xla.compiler_ir()):
            raise _UntimeableError(f"it needs the result of {needed}, which must run only once")
        self._say(f"timing schedules, for about {SECONDS:.0f} s at most")
        with self.survey.in_force():
            default = self._enter("the default", {}, self._lowered({}))
        each = time.monotonic() - self.start
        if self.options.fallback and not self._is_hopeless(default):
            self._enter("plain XLA", None, xla)
        for name, schedules in itertools.chain(self._divisions(each), self._rivals(each)):
            if not self._has_time(each):
                break
            self._enter(name, schedules, self._lowered(schedules))
        best = self._final(default)
        self._say(f"keeping {best.name}, at {in_time(best.seconds)}")
        return json.dumps(best.schedules).encode()

    def _say(self, message: str) -> None:
        say(f"tuning {self.call.name}: {message}")

    def _has_time(self, seconds: float) -> bool:
        return time.monotonic() + seconds < self.start + SECONDS

    def _lowered(self, schedules: Schedules) -> Any:
        with unwatched():
            lowered = self.call.trace(_options_for(schedules, self.options)).lower()
        effects.silence(lowered.compiler_ir())
        return lowered

    def _is_hopeless(self, default: _Entrant) -> bool:
        """Whether XLA is sure to lose, and too slow to time. A run cannot be stopped once begun."""
        if self._has_time(10 * HOPELESS * default.seconds) or not self.survey.taken:
            return False
        with exclusive():
            estimates = [candidate.estimates for candidate in self.survey.taken.values()]
        ours, xla = sum(x.ours for x in estimates), sum(x.xla for x in estimates)
        return xla > HOPELESS * ours and not self._has_time(xla / ours * default.seconds)

    def _enter(self, name: str, schedules: Schedules, lowered: Any) -> _Entrant:
        self.entrants.append(entrant := _Entrant(name, schedules, lowered.compile()))
        until = time.monotonic() + TRIAL
        times = [self._timed(entrant)]  # the first run also pays for its pages
        while self._has_time(times[-1]) and (len(times) < 2 or time.monotonic() < until):
            times.append(self._timed(entrant))
        entrant.seconds = min(times)
        self._say(f"{name} takes {in_time(entrant.seconds)}")
        return entrant

    def _timed(self, entrant: _Entrant) -> float:
        """Time one run. A donated argument is copied first, so the caller's stays as it is."""
        compiled = entrant.compiled
        pairs = zip(self.call.arguments, jax.tree.leaves(compiled.args_info), strict=True)
        leaves = [jax.numpy.copy(x) if info.donated else x for x, info in pairs]
        args, kwargs = compiled.in_tree.unflatten(jax.block_until_ready(leaves))
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args, **kwargs))
        return time.perf_counter() - start

    def _divisions(self, each: float) -> Iterator[tuple[str, Schedules]]:
        """The other ways to divide the program between our code and XLA. One try takes `each`."""
        losers = self.survey.bids
        # Our dense products can be many times slower than their estimates.
        slowdown = HOPELESS * max((bid.ours / bid.xla for bid in losers), default=0)
        survey, ours = self.survey, dict[str, str]()
        is_split = not all(bid.is_ours for bid in losers)
        if is_split and self._has_time(each + slowdown * self.entrants[0].seconds):
            ours = {bid.key: OURS for bid in losers}
            with (survey := _Survey()).in_force():
                self._lowered(ours)
        with exclusive():
            for key, candidate in survey.declined.items():
                if self._has_time(SECONDS / 2 + each) and not candidate.estimates.overrun:
                    ours[key] = data.to_text(schedule_of(candidate.plan))
        if ours:
            yield "all as our code", ours
        if any(bid.is_ours for bid in losers):
            yield "a split with XLA", {bid.key: XLAS for bid in losers}

    def _rivals(self, each: float) -> Iterator[tuple[str, Schedules]]:
        """The best schedules by the cost model. Planning them may take half of all the time."""
        rivals: dict[str, dict[str, str]] = {}
        losses: dict[str, float] = {}  # estimated seconds, beside the default
        with exclusive():
            for name, key, text, loss in self._other_schedules(SECONDS / 2 + each):
                rivals.setdefault(name, {})[key] = text
                losses[name] = losses.get(name, 0) + loss
        distinct = {json.dumps(rivals[name]): name for name in reversed(rivals)}.values()
        best = sorted(distinct, key=losses.__getitem__)[:MOST_RIVALS]
        yield from ((name, rivals[name]) for name in best)

    def _other_schedules(self, spared: float) -> Iterator[tuple[str, str, str, float]]:
        """Yield the name of each schedule's kind, its region's key, its text and its loss."""
        for key, candidate in self.survey.taken.items():
            if not self._has_time(spared):
                return
            model, chosen = CostModel(candidate.target), candidate.plan
            for name, planned in candidate.rivals().items():
                with contextlib.suppress(InputError):  # it is not legal for this region
                    plan = planned() if self._has_time(spared) else chosen
                    if (schedule := schedule_of(plan)) != schedule_of(chosen):
                        loss = model.seconds(plan) - model.seconds(chosen)
                        yield name, key, data.to_text(schedule), loss

    def _final(self, default: _Entrant) -> _Entrant:
        """Time the defaults and the best rivals alternately, as the machine's speed drifts."""
        ranked = sorted(self.entrants, key=lambda entrant: entrant.seconds)
        close = [entrant for entrant in ranked if entrant.seconds <= CLOSE * ranked[0].seconds]
        finalists = [x for k, x in enumerate(close) if k < 2 or not x.schedules]
        each, until = sum(entrant.seconds for entrant in finalists), time.monotonic() + FINAL
        rounds: list[list[float]] = []
        while finalists[1:] and self._has_time(each):
            rounds.append([self._timed(entrant) for entrant in finalists])
            if len(rounds) >= FINAL_ROUNDS and time.monotonic() > until:
                break
        for entrant, times in zip(finalists, zip(*rounds, strict=True), strict=False):
            entrant.seconds = statistics.median(times)
        return min(finalists, key=lambda x: x.seconds * (MARGIN if x is default else 1))
