"""The command line: run seeds until a budget is spent, and report each fault, shrunk."""

import argparse
import contextlib
import fnmatch
import itertools
import textwrap
import time
from collections import Counter, defaultdict
from pathlib import Path

from fuzz.plants import PLANTS, plant
from fuzz.routes import ROUTES, route_of
from fuzz.shrinking import shrink
from fuzz.worker import Case, Worker


def _options():
    parser = argparse.ArgumentParser("python tools/fuzz", description=__doc__)
    add = parser.add_argument
    add("routes", nargs="*", default=["*"], help=f"patterns for: {', '.join(ROUTES)}")
    add("--seed", type=int, default=0, help="the first seed")
    add("--count", type=int, help="stop after so many programs")
    add("--seconds", type=float, default=60, help="start no program after this time")
    add("--faults", type=int, help="stop after so many faults")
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
    print(f"{case.route} --seed {case.seed}: {verdict.symptom}", flush=True)
    source = worker.source_of(case)
    if seconds and verdict.is_fault and isinstance(source, str):

        def still_fails(variant):
            nonlocal verdict
            found = worker.judge(case._replace(source=variant))
            verdict = found if (same := found.symptom == verdict.symptom) else verdict
            return same

        source = shrink(source, still_fails, seconds)
        print(textwrap.indent(ascii(source)[1:-1].replace("\\n", "\n"), "    "))
    print(textwrap.indent(verdict.detail[-2000:], "  # "), flush=True)


def main():
    options, tally, spent = _options(), defaultdict(Counter), Counter()
    if options.plant:
        plant(options.plant)
    source, count = (options.file.read_text(), 1) if options.file else (None, options.count)
    faults = 0
    with contextlib.closing(Worker(options.patience)) as worker:
        for seed in itertools.islice(itertools.count(options.seed), count):
            if spent.total() > options.seconds or faults == options.faults:
                break
            case, start = Case(route_of(seed, options.routes), seed, source), time.monotonic()
            verdict = worker.judge(case)
            spent[case.route] += time.monotonic() - start
            tally[case.route]["faults" if verdict.is_fault else verdict.symptom] += 1
            faults += verdict.is_fault
            if verdict.symptom != "passed":
                _report(worker, case, verdict, options.shrink)
    print(f"{'route':20} {'passed':>8} {'invalid':>8} {'faults':>8} {'seconds':>8}")
    for name, row in sorted(tally.items()):
        counts = " ".join(f"{row[column]:8}" for column in ("passed", "invalid", "faults"))
        print(f"{name:20} {counts} {spent[name]:8.1f}")
    return int(faults > 0)
