"""A seeded minute of the fuzzer, and proof that it finds and shrinks bugs that are put there."""

import ast
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from fuzz.equivalence import inaccurate
from fuzz.mutation import Choices, mutated
from fuzz.shrinking import shrink
from fuzz.steering import GOAL, Coverage
from fuzz.worker import Case, Verdict

FUZZER = Path(__file__).parents[1] / "tools" / "fuzz"
SOURCE = Path(__file__).parents[1] / "src" / "stridewise"


def fuzz(*arguments):
    """In a process of its own, as it forks. No count depends on the machine's speed."""
    command = [sys.executable, FUZZER, "--seconds=inf", *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert not run.stderr.startswith("Traceback"), run.stderr
    passed = sum(map(int, re.findall(r"^\w+/\w+ +(\d+)", run.stdout, re.MULTILINE)))
    return run.returncode, passed, run.stdout


@pytest.mark.parametrize(
    ("routes", "count"),
    [
        ("*", 100),
        ("*/emulator", 12),
        ("*/jit", 8),
        ("text/parser", 300),
        ("calls/ways", 5),
        ("sizes/signals", 2),
        ("*/passes", 40),
        ("masks/*", 16),
    ],
)
def test_random_programs_have_no_fault(routes, count):
    status, passed, report = fuzz(routes, "--seed", 300, "--count", count, "--shrink", 0)
    assert (status, passed) == (0, count), report


@pytest.mark.parametrize(
    ("plant", "route", "seed", "symptom"),
    [
        ("algebra", "primitives/opt", 34, "wrong rewrite by decisions.decide"),
        ("transfer", "primitives/opt", 34, "wrong rewrite by decisions.decide"),
        ("canonicalize", "arrays/cpu", 66, "wrong rewrite by canonicalize.merge_slices"),
        ("contract", "arrays/passes", 89, "wrong rewrite by contract.contract"),
        ("logistic", "functions/cpu", 1, "wrong rewrite by elementary.expand(logistic)"),
        ("rings", "stencils/cpu", 26, "wrong result"),
        ("reuse", "updates/cpu", 1, "wrong result"),
        ("lanes", "arrays/cpu", 15, "crash"),
        ("hoisting", "calls/ways", 3, "hang"),
    ],
)
def test_a_planted_bug_is_found(plant, route, seed, symptom):
    """The seeds are the first that find each. `--seed 0 --faults 1` gives them anew."""
    options = "--count", 1, "--shrink", 0, *(("--patience", 5) if symptom == "hang" else ())
    status, _, report = fuzz(route, "--plant", plant, "--seed", seed, *options)
    assert status == 1
    assert report.startswith(f"{route} --seed {seed}: {symptom}")


def test_every_rule_is_counted_even_if_it_never_fires():
    _, _, report = fuzz("arithmetic/cpu", "--count", 20)
    rows = re.findall(r"^(\w+\.\w+)\S* +(\d+) +(\d+) +(\d+)$", report, re.MULTILINE)
    counts = {name: [*map(int, numbers)] for name, *numbers in rows}
    rules = {
        f"{path.parent.name if path.stem == '__init__' else path.stem}.{node.name}"
        for path in SOURCE.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if any(".on(" in ast.unparse(x) for x in getattr(node, "decorator_list", ()))
    }
    assert len(rules) > 50
    assert rules <= counts.keys()
    programs, firings, checked = counts["canonicalize.fold"]
    assert 0 < programs <= 20 and programs <= checked <= firings
    assert counts["sorts.sort_by_keys"] == [0, 0, 0]
    assert "\n  sorts.sort_by_keys: 0\n" in report


def test_a_campaign_varies_the_program_that_reaches_a_rare_rule():
    routes, coverage = ["primitives/opt", "large/jit"], Coverage()
    for seed in range(GOAL):
        firings = {"common": (1, 1), "rare": (0, 0)}
        coverage.add(Case(routes[0], seed), Verdict("passed", firings=firings, seconds=1))
    firings = {"common": (1, 1), "rare": (5, 5)}
    coverage.add(Case(routes[1], -7), Verdict("passed", firings=firings, seconds=1))
    cases = [coverage.steered_case(seed, routes) for seed in range(100)]
    assert Counter((x.route, x.seed) for x in cases if x.mutations)[routes[1], -7] > 50
    assert [*coverage.lines()][-2:] == ["\n1 of 2 fired fewer than 100 times", "  rare: 5"]


def test_a_mutation_changes_some_choices_and_keeps_the_rest():
    def drawn(rng):
        return [(rng.randint(0, 99), rng.choice("abcde"), rng.random()) for _ in range(200)]

    plain = drawn(random.Random(3))
    assert drawn(Choices(3)) == plain
    with mutated((8,)):
        variant, again = drawn(Choices(3)), drawn(Choices(3))
    assert variant == again
    assert 0 < sum(x != y for x, y in zip(plain, variant, strict=True)) < 150


def test_an_error_may_be_a_few_times_the_references():
    truth, want = np.full(5, 1000.0), np.full(5, 1010, np.float16)
    got = np.array([1000, 1030, 900, np.nan, np.inf], np.float16)
    assert inaccurate(got, want, truth).tolist() == [False, False, True, True, True]


def test_shrinking_keeps_what_fails_and_little_else():
    source = "def f(a):\n    b = a + 17\n    c = g(b, 300) * 2\n    d = c - b\n    return [d]\n"
    small = shrink(source, lambda variant: "g(" in variant and "return" in variant, float("inf"))
    assert small == "def f(a):\n    c = g(a, 0)\n    return [c]\n"


@pytest.mark.parametrize(("route", "seed"), [("updates/cpu", 70058), ("stencils/cpu", 70254)])
def test_plain_code_stores_where_the_step_is_not_constant(route, seed):
    status, passed, report = fuzz(route, "--seed", seed, "--count", 1, "--shrink", 0)
    assert (status, passed) == (0, 1), report
