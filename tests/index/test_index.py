"""The index algebra against brute force."""

import itertools
import random

import numpy as np
import pytest

from stridewise import index as ix


def random_condition(rng, shape, depth):
    (a, x), (b, y) = (random_expr(rng, shape, depth - 1) for _ in range(2))
    match rng.randrange(5 if depth > 1 else 3):
        case 0:
            return ix.less(a, b), x < y
        case 1:
            return ix.equal(a, b), x == y
        case 2:
            return 1 - ix.less(a, b), x >= y
    (c, p), (d, q) = (random_condition(rng, shape, depth - 1) for _ in range(2))
    return (ix.all_of([c, d]), p & q) if rng.random() < 0.5 else (ix.any_of([c, d]), p | q)


def random_expr(rng, shape, depth):
    """An expression, and its values computed by NumPy alone."""
    if depth <= 0:
        if rng.random() < 0.3:
            value = rng.randint(-8, 8)
            return ix.const(value), np.full(shape, value)
        axis = rng.randrange(len(shape))
        return ix.position(shape)[axis], np.indices(shape)[axis]
    (a, x), (b, y) = (random_expr(rng, shape, depth - rng.randint(1, 2)) for _ in range(2))
    k, d = rng.randint(-6, 6), rng.choice([1, 2, 3, 4, 6, 8, 12])
    match rng.randrange(10):
        case 0:
            return a + k, x + k
        case 1 | 2:
            return ix.recombine(a * k + b), x * k + y
        case 3:
            return ix.floordiv(a, d), x // d
        case 4:
            return ix.mod(a, d), x % d
        case 5:
            return ix.minimum(a, b), np.minimum(x, y)
        case 6:
            return ix.maximum(a, b), np.maximum(x, y)
        case 7:
            c, p = random_condition(rng, shape, depth - 1)
            return a + c * k, x + p * k
    c, p = random_condition(rng, shape, depth - 1)
    return ix.select(c, a, b), np.where(p, x, y)


def cases(seed, count, depth=4):
    rng = random.Random(seed)
    for _ in range(count):
        shape = tuple(rng.randint(1, 13) for _ in range(rng.randint(1, 3)))
        yield rng, shape, *random_expr(rng, shape, rng.randint(1, depth))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_bounds(seed):
    for _, shape, expr, values in cases(seed, 500):
        np.testing.assert_array_equal(ix.tabulate(expr, shape), values, str(expr))
        assert expr.lo <= values.min() and values.max() <= expr.hi, expr
        assert not expr.divisor or not (values % expr.divisor).any()


@pytest.mark.parametrize("seed", range(2))
def test_pieces_cover_the_domain_once_and_keep_values(seed):
    for _, shape, expr, values in cases(seed, 300):
        covered = np.zeros(shape, int)
        pieces = ix.split([expr], ix.whole(shape), 20)
        assert len(pieces) <= 20
        for piece in pieces:
            box = tuple(slice(span.start, span.stop) for span in piece.box.values())
            covered[box] += 1
            np.testing.assert_array_equal(ix.tabulate(piece.exprs[0], shape)[box], values[box])
        assert (covered == 1).all()


def test_slope_is_the_step_between_neighbours():
    found = 0
    for _, _, expr, values in cases(5, 500):
        if (slope := ix.slope(expr, "i0")) is not None:
            found += 1
            assert (np.diff(values, axis=0) == slope).all()
    assert found > 100


def test_layers_apply_each_update_once():
    inverted = 0
    for rng, shape, first, values in cases(6, 500, depth=3):
        second, others = random_expr(rng, shape, 1)
        target = (rng.randint(1, 30), rng.randint(1, 14))
        layers = ix.invert((first, second), shape, target, 16)
        if layers is None:
            continue
        inverted += 1
        applied = []
        for layer in layers:
            sources = [ix.tabulate(x, target) for x in layer.source]
            for at in map(tuple, np.argwhere(ix.tabulate(layer.written, target))):
                applied.append((tuple(source[at] for source in sources), at))
        landings = ((at, (values[at], others[at])) for at in np.ndindex(shape))
        wanted = [
            (at, to) for at, to in landings if 0 <= to[0] < target[0] and 0 <= to[1] < target[1]
        ]
        assert sorted(applied) == wanted, (first, second, shape, target)
    assert inverted > 200


def test_rotations_by_other_axes_invert_in_one_layer():
    rng, inverted = random.Random(7), 0
    for _ in range(150):
        shape = tuple(rng.randint(2, 6) for _ in range(3))
        q, i, j = ix.position(shape)
        rows, columns = shape[1] + rng.randint(0, 2), shape[2] + rng.randint(0, 2)
        shift, _ = random_expr(rng, shape[:1], 2)
        digits = [
            (q, shape[0]),
            (ix.mod(i + shift, rows), rows),
            (ix.mod(j + i + rng.randint(-3, 3) * q, columns), columns),
        ]
        rng.shuffle(digits)
        index, size = ix.flatten(*zip(*digits, strict=True)) + rng.randint(-9, 9), 200
        if not (layers := ix.invert((index,), shape, (size,), 1)):
            continue
        written, *sources = (
            ix.tabulate(x, (size,)) for x in (layers[0].written, *layers[0].source)
        )
        found = {(tuple(x[to] for x in sources), to) for to in np.flatnonzero(written)}
        landings = np.ndenumerate(ix.tabulate(index, shape))
        assert found == {(at, to) for at, to in landings if 0 <= to < size}, index
        inverted += 1
    assert inverted > 130


def test_a_tile_that_wraps_a_row_never_collides():
    i, j = ix.position((120, 18000))
    assert len(ix.invert((127 + i + 128 * j,), (120, 18000), (10**7,), 1)) == 1
    assert ix.invert((127 + i + 119 * j,), (120, 18000), (10**7,), 1) is None


def test_reshapes_there_and_back_cancel():
    shapes = [(360,), (6, 60), (6, 4, 15), (2, 3, 4, 15), (24, 1, 15)]
    for a, b in itertools.permutations(shapes, 2):
        there = ix.reshaped(ix.position(a), a, b)
        assert ix.reshaped(there, b, a) == ix.position(a), (a, b)


ROWS, COLUMNS = np.indices((90, 70))


@pytest.mark.parametrize(
    "table",
    [
        13 + 70 * ROWS + 3 * COLUMNS,
        (np.arange(900) + 37) % 900,
        np.arange(900) // 3,
        np.arange(900) * 7 % 900,
        np.tile([4, 0, 9, 2, 2], 200),
        np.clip(np.arange(-40, 900), 0, 800),
        np.abs(np.arange(-400, 500)),
        (ROWS + COLUMNS) % 70,
        np.clip(ROWS + COLUMNS - 3, 0, 99),
        np.stack([(ROWS + 1) % 90, COLUMNS], axis=-1),
        np.array([0, 3, 4, 1, 2, 7, 8, 5, 6]),
    ],
)
def test_tables_are_fitted(table):
    np.testing.assert_array_equal(ix.tabulate(ix.fit(table), table.shape), table)


def test_a_table_without_a_pattern_is_not_fitted():
    assert ix.fit(np.random.default_rng(0).permutation(500)) is None


def test_expressions_print_as_people_write_them():
    i, j = ix.variable("i", 0, 1), ix.variable("j", 0, 2)
    assert str(8 * j + 9 + i) == "9 + i + 8*j"
