"""The command line: run seeds until a budget is spent, and report each fault, shrunk."""

import argparse
import contextlib
import fnmatch
import itertools
import math
import textwrap
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import firings
from fuzz.plants import PLANTS, plant
from fuzz.routes import ROUTES, route_of
from fuzz.shrinking import shrink
from fuzz.steering import Coverage
from fuzz.worker import Case, Worker

MOST_SHRUNK = 2  # faults with one route and symptom. The others are only listed


def _options():
    parser = argparse.ArgumentParser("python tools/fuzz", description=__doc__)
    add = parser.add_argument
    add("routes", nargs="*", default=["*"], help=f"patterns for: {', '.join(ROUTES)}")
    add("--seed", type=int, default=0, help="the first seed")
    add("--mutations", type=int, nargs="+", default=(), help="check a variant of the program")
    add("--count", type=int, help="stop after so many programs")
    add("--seconds", type=float, default=60, help="start no program after this time")
    add("--faults", type=int, default=math.inf, help="stop after so many faults")
    add("--jobs", type=int, default=1, help="programs that are checked at once")
    add("--shrink", type=float, default=60, help="seconds for shrinking each fault")
    add("--patience", type=float, default=120, help="seconds after which a program has hung")
    add("--file", type=Path, help="check this program, and not the seed's own")
    add("--plant", choices=PLANTS, help="put this bug into the compiler")
    options = parser.parse_args()
    options.routes = [x for x in ROUTES if any(fnmatch.fnmatch(x, y) for y in options.routes)]
    if not options.routes:
        parser.error("no route matches")
    return options


def _report(worker, case, verdict, seconds):
    lines = [f"{case}: {verdict.symptom}"]
    if seconds and verdict.is_fault and isinstance(source := worker.source_of(case), str):

        def still_fails(variant):
            nonlocal verdict
            found = worker.judge(case._replace(source=variant))
            verdict = found if (same := found.symptom == verdict.symptom) else verdict
            return same

        source = shrink(source, still_fails, seconds)
        lines.append(textwrap.indent(ascii(source)[1:-1].replace("\\n", "\n"), "    "))
    fired = ", ".join(name for name, (count, _) in sorted(verdict.firings.items()) if count)
    notes = verdict.detail[-2000:].rstrip(), *textwrap.wrap(f"fired: {fired or 'nothing'}", 96)
    return "\n".join((*lines, textwrap.indent("\n".join(notes), "  # ")))


class Campaign:
    """Each of its threads hands programs to a worker, until the budget is spent."""

    def __init__(self, options):
        self.options, self.coverage, self.tally = options, Coverage(), defaultdict(Counter)
        self.faults = Counter()  # by route and symptom
        self._source = options.file.read_text() if options.file else None
        self._count = 1 if options.file or options.mutations else options.count
        self._seeds = itertools.islice(itertools.count(options.seed), self._count)
        self._lock, self._start = threading.Lock(), time.monotonic()
        self._seen = set()  # the hash of each route and program so far
        self.is_stopped = False

    def _next_case(self):
        """A run of so many programs is not steered, so that it is the same on every machine."""
        options, seed = self.options, next(self._seeds, None)
        is_late = time.monotonic() - self._start > options.seconds
        if seed is None or is_late or self.is_stopped or self.faults.total() >= options.faults:
            return None
        if not self._count:
            return self.coverage.steered_case(seed, options.routes)
        return Case(route_of(seed, options.routes), seed, self._source, (*options.mutations,))

    def _is_repeat(self, worker, case):
        """A mutation may change nothing. Such a variant is neither run nor counted."""
        if self._count or not isinstance(source := worker.source_of(case), str):
            return False
        is_repeat = (key := hash((case.route, source))) in self._seen
        self._seen.add(key)
        return is_repeat

    def work(self):
        with contextlib.closing(Worker(self.options.patience)) as worker:
            while True:
                with self._lock:
                    case = self._next_case()
                if not case:
                    return
                if self._is_repeat(worker, case):
                    continue
                verdict = worker.judge(case)
                with self._lock:
                    self.coverage.add(case, verdict)
                    self.tally[case.route]["faults" if verdict.is_fault else verdict.symptom] += 1
                    self.faults[case.route, verdict.symptom] += verdict.is_fault
                    is_news = self.faults[case.route, verdict.symptom] <= MOST_SHRUNK
                if verdict.symptom != "passed":
                    print(_report(worker, case, verdict, self.options.shrink * is_news), flush=True)

    def lines(self):
        yield f"{'route':20} {'passed':>8} {'invalid':>8} {'faults':>8} {'seconds':>8}"
        for name, row in sorted(self.tally.items()):
            counts = " ".join(f"{row[column]:8}" for column in ("passed", "invalid", "faults"))
            yield f"{name:20} {counts} {self.coverage.seconds[name]:8.1f}"
        if self._count != 1:
            yield from ("", *self.coverage.lines())


def main():
    campaign = Campaign(options := _options())
    if options.plant:
        plant(options.plant)
    firings.install()
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            for job in [pool.submit(campaign.work) for _ in range(options.jobs)]:
                job.result()
        except KeyboardInterrupt:
            pass  # The report then covers the programs so far.
        finally:
            campaign.is_stopped = True
    print(*campaign.lines(), sep="\n")
    return int(campaign.faults.total() > 0)
