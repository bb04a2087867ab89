"""The tile language: machine code and the IR's interpreter must both agree with Python."""

import contextlib
import operator
import random

import ml_dtypes
import numpy as np
import pytest

import stridewise.tile as ct
from stridewise import grids


def check(kernel, inputs, expected, blocks=1):
    """The kernel's last argument is its output, which starts as zeros."""
    out = np.zeros_like(expected)
    specialization, binding = kernel.specialize((*inputs, out))
    grids.interpret_grid(specialization.function, (blocks, 1, 1), binding.words)
    np.testing.assert_array_equal(out, expected, "interpreted")
    out[...] = 0
    ct.launch(None, (blocks,), kernel, (*inputs, out))
    np.testing.assert_array_equal(out, expected, "compiled")


def jumps(n):
    total, pair = 0, (1, 2)
    for i in range(1, n, 2):
        if i % 3 == 0:
            continue
        j = 0
        while j < i:
            j += 1
            if j == 4:
                if n % 2:
                    break
                total += 100
            if total > 400 and n % 4 == 0:
                return -total
            total, pair = total + pair[0], (pair[1], j)
        if total > 600 or 20 < n < i + 9:
            break
    while True:
        last = total % 7
        if last == 0:
            break
        total += 1
    return total + last + pair[0]


def test_control_flow_is_pythons():
    @ct.kernel
    def kernel(out):
        ct.store(out, ct.bid(0), jumps(ct.bid(0)))

    check(kernel, (), np.array([jumps(n) for n in range(40)], np.int32), blocks=40)


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(seed):
    rng = random.Random(seed)
    choices = "add", "sub", "mul", "floordiv", "mod", "and_", "xor"
    steps = tuple(
        (getattr(operator, rng.choice(choices)), rng.randrange(k), rng.randrange(k))
        for k in range(2, 16)
    )

    @ct.kernel
    def kernel(x, out):
        rows = (ct.load(x, (0, 0), (1, 16)), ct.load(x, (1, 0), (1, 16)))
        for function, i, j in ct.static_iter(steps):
            rows += (function(rows[i], rows[j] | 1),)
        for k in ct.static_iter(range(16)):
            ct.store(out, (k, 0), rows[k])

    x = np.random.default_rng(seed).integers(-99, 99, (2, 16), np.int32)
    rows = list(x)
    for function, i, j in steps:
        rows.append(function(rows[i], rows[j] | 1))
    check(kernel, (x,), np.stack(rows))


def test_reductions_scans_and_views():
    @contextlib.contextmanager
    def doubled(tile):
        yield tile * 2

    @ct.kernel
    def kernel(x, out):
        t = ct.load(x, 0, 4)
        clean = ct.where(ct.isnan(t), 0, t)
        larger = ct.reduce(clean, 0, lambda a, b: a if a > b else b, float("-inf"))
        found = ct.max(t), ct.argmax(t), ct.argmin(t, propagate_nan=True), larger
        ct.store(out, (0, 0), ct.astile((found,), dtype=ct.float32))
        ct.store(out, (1, 0), ct.cumsum(clean, reverse=True)[None])
        ct.store(out, (2, 0), ct.unpack_from_bytes(ct.pack_to_bytes(clean), ct.float32)[None])
        with doubled(x.slice(0, 2, 9).tiled_view(2).load(0)) as part:
            ct.store(out, (3, 0), ct.insert(clean, 0, part)[None])
        out.tiled_view((1, 4)).atomic_store_add((4, 0), clean)
        out.get_raw_memory().store_offset(ct.arange(8, dtype=ct.int32, start=20), 9)

    expected = [[5, 2, 1, 5], [11, 10, 10, 5], [1, 0, 5, 5], [10, 10, 5, 5], [1, 0, 5, 5], [9] * 4]
    check(kernel, (np.float32([1, np.nan, 5, 5]),), np.float32(expected))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_rounds_to_nearest_even(dtype):
    @ct.kernel
    def kernel(x, out):
        ct.store(out, 0, ct.load(x, 0, 1024).astype(dtype).astype(ct.float32))

    x = np.float32(np.arange(-16, 16)[:, None] * 2.0 ** np.arange(-27, 5)).ravel()
    check(kernel, (x,), x.astype(dtype).astype(np.float32))


def test_a_lock_guards_plain_accesses():
    @ct.kernel
    def kernel(lock, out):
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) == 1:
            pass
        ct.store(out, 0, ct.load(out, 0, 2) + 1)
        ct.atomic_xchg(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE)

    check(kernel, (np.zeros(1, np.int32),), np.int32([200, 200]), blocks=200)


def test_a_carried_array_may_be_either_argument():
    @ct.kernel
    def kernel(a, out):
        source, target = a, out
        ct.store(source, 0, 1)
        for _ in range(3):
            ct.store(target, 0, ct.load(source, 0, ()) + 1)
            source, target = target, source

    args = np.zeros(1, np.int32), np.zeros(1, np.int32)
    assert "arrays=(1, 2)" in ct.code_structured(kernel, args)
    check(kernel, args[:1], np.int32([4]))


def test_one_rule_serves_a_block_index_and_a_matrix():
    @ct.kernel
    def kernel(x):
        ct.store(x, (ct.bid(0) * 1, 0), ct.load(x, (0, 0), (4, 4)) * 1)

    args = (np.zeros((8, 4), np.float32),)
    products = [x for x in ct.code_structured(kernel, args).splitlines() if "multiply" in x]
    assert [line.split(": ")[-1] for line in products] == ["i32[]", "f32[4,4]"]
    assert "multiply" not in ct.code_structured(kernel, args, optimized=True)
