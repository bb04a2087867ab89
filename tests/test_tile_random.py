"""Random tile kernels: launches against the IR's interpreter, and control flow against Python."""

import random

import numpy as np
import pytest
from random_kernels import random_kernel
from tile_rules import define
from tile_support import assert_same, interpret

import stridewise.tile as ct


@pytest.mark.parametrize("seed", [*range(20), 170])  # the last has a mask that is never true
def test_a_launch_agrees_with_the_interpreter(seed):
    (source, grid, kernel, got), wanted = random_kernel(seed), random_kernel(seed).args
    interpret(grid, kernel, wanted)
    ct.launch(None, grid, kernel, got)
    for k, arrays in enumerate(zip(got, wanted, strict=True)):
        assert_same(*arrays, name=f"a{k} of\n{source}")


def random_statements(pick, depth, in_loop):
    """Lines that change the integers a, b and c. Each `while` counts its trips, and so ends."""

    def number():
        x, y = pick("abcn"), pick("abcn123")
        return pick((x, y, f"({x} + {y}) % 11", f"({x} * {y} - 5) // 3 % 7", f"min({x}, {y})"))

    def condition():
        simple = f"{number()} {pick(('<', '>=', '==', '!='))} {number()}"
        return pick((simple, simple, f"{simple} or not {number()}", f"{number()} and {simple}"))

    def body(in_loop):
        return ["    " + line for line in random_statements(pick, depth + 1, in_loop)]

    for _ in range(pick((1, 2, 3))):
        match pick(("set", "set", "swap") if depth > 2 else ("set", "if", "if", "for", "while")):
            case "set":
                yield f"{pick('abc')} = {number()} if {condition()} else {number()}"
            case "swap":
                yield f"a, (b, c) = {number()}, (c, {pick('a4')})"
            case "if":
                yield from (f"if {pick((condition(), condition(), 'True'))}:", *body(in_loop))
                yield from ("else:", *body(in_loop)) if pick((True, False)) else ()
            case "for":
                bounds = pick(("3", f"{number()} % 4", f"{number()} % 3, 5, 2"))
                yield from (f"for {pick('c_')} in range({bounds}):", *body(True))
            case "while":
                trips = f"trips{depth}"
                yield from (f"{trips} = 0", f"while {pick((condition(), 'True'))}:")
                yield from (f"    {trips} += 1", f"    if {trips} > 3:", "        break")
                yield from body(True)
    if depth and pick((True, False, False)):
        yield pick(("return c, b, 0", *("break", "continue") * 2 * in_loop))


@pytest.mark.parametrize("seed", range(40))
def test_random_control_flow_is_pythons(seed):
    lines = random_statements(random.Random(seed).choice, 0, False)
    source = "\n    ".join(("def f(n):", "a, b, c = n, 1, n % 3", *lines, "return a, b, c\n"))
    function = define(source, {})["f"]

    @ct.kernel
    def kernel(out):
        ct.store(out, (ct.bid(0), 0), ct.astile(((*function(ct.bid(0)), 0),), dtype=ct.int32))

    run = interpret if seed % 8 else lambda *launch: ct.launch(None, *launch)
    run((8,), kernel, (out := np.zeros((8, 3), np.int32),))
    assert_same(out, [function(n) for n in range(8)], name=source)
