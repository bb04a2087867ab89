"""Gathers by permutes, through windows and as neighbours, on every kind of index."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from planning import SERVER, plan_for, planned, run, shaped
from support import interpret_nests, noise, prepared

from stridewise.ir import ops
from stridewise.pipeline import cpu
from stridewise.runtime import machine

HOST = dataclasses.replace(cpu.host_target(), threads=1)
NARROW = dataclasses.replace(HOST, vector_bytes=32)
WIDE = dataclasses.replace(SERVER, permuted_bytes=64)  # Its code is only interpreted.


def kinds(fn, *args, target=WIDE):
    return {op.kind for op in cpu.nests(prepared(fn, *args), target).function.walk()}


def indices(size):
    """Runs that fit a window and that just do not, both ends and beyond them, and random places."""
    steps = np.arange(32)
    runs = [steps - 9, size - 20 + steps, size // 2 - steps, 2 * steps, 3 * steps, 0 * steps]
    edges = [size // 2 + gap * (steps == 3) for gap in (-17, -16, -9, -8, 7, 8, 15, 16)]
    scattered = np.random.default_rng(size).integers(-3, size + 3, 70)
    return np.concatenate([*runs, *edges, scattered]).astype(np.int32)


def check(fn, *args):
    """Exactly what XLA gives, in each kind of code that this machine can run or interpret."""
    want = jax.tree.leaves(jax.jit(fn)(*args))
    results = [run(fn, args, target) for target in {HOST, NARROW}]
    for got in *results, interpret_nests(prepared(fn, *args), WIDE, *args):
        for x, y in zip(got, want, strict=True):
            np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(5, "f4"), (32, "i4"), (33, "f4"), (150, "f4"), (700, "f4"), (20, "f8"), (700, "i8")],
)
def test_tables_and_windows_give_what_a_gather_gives(size, dtype):
    with jax.enable_x64(dtype.endswith("8")):
        check(lambda x, i: x[i], noise(size, dtype=np.dtype(dtype)), indices(size))


@pytest.mark.parametrize(
    ("shape", "offsets"), [((700,), (0, 1)), ((700,), (1, -1, 0, 2)), ((700, 2), (0, -1))]
)
def test_neighbours_give_what_gathers_give(shape, offsets):
    def fn(x, i):
        return sum((k + 2) * x[i + k] for k in offsets)

    args = noise(*shape, dtype=np.int32), indices(700)
    check(fn, *args)
    assert ops.any_lane in kinds(fn, *args, target=SERVER)


def test_unrelated_reads_of_one_array_are_gathered():
    i = indices(700)
    check(lambda x, i, j: x[i] - x[j], noise(700), i, i[::-1].copy())


def test_a_read_may_be_the_index_of_its_neighbour():
    parents = np.random.default_rng(0).integers(0, 700, 700, np.int32)
    check(lambda p, i: p[i] + p[p[i]], parents, indices(700))


@pytest.mark.parametrize(
    ("processor", "instructions"),
    [
        (machine.Processor("x86_64-linux-gnu", "x86-64"), []),
        (machine.Processor("x86_64-linux-gnu", "haswell", "+avx2,+fma"), ["vperm"]),
        (machine.Processor("x86_64-linux-gnu", "skx", "+avx2,+avx512f"), ["vperm", "vscalef"]),
        (machine.Processor("aarch64-linux-gnu", "neoverse-n1"), ["fmin"]),
    ],
    ids=["sse2", "avx2", "avx512", "neon"],
)
def test_each_processor_gets_only_its_own_instructions(monkeypatch, processor, instructions):
    def fn(small, large, wide, i):
        return jnp.minimum(jnp.exp(small[i]), large[i] - large[i + 1]), jnp.exp(wide[i])

    with jax.enable_x64(True):
        args = shaped(20), shaped(900), shaped(20, dtype="f8"), shaped(64, dtype="i4")
        function = prepared(fn, *args)
    monkeypatch.setattr(machine, "host", lambda: processor)
    text = cpu.llvm(function, cpu.host_target.__wrapped__())
    # LLVM ends the process if it meets an intrinsic that the processor lacks.
    assert ("llvm.x86." in text) == ("+avx2" in processor.features)
    assert ("llvm.x86.avx512" in text) == ("+avx512f" in processor.features)
    assembly = machine.compile_assembly(text, processor)
    assert [word for word in instructions if word not in assembly] == []


def test_each_row_may_be_a_table_of_its_own():
    def fn(x, i):
        return jnp.take_along_axis(x, i, 1, mode="clip")

    args = noise(7, 27), noise(7, 80, dtype=np.int32) % 29
    check(fn, *args)
    assert kinds(fn, *args) & {ops.permute, ops.load_each, ops.any_lane} == {ops.permute}


def test_a_large_array_is_tested_for_a_window_only_where_permutes_exist():
    args = lambda x, i: x[i], shaped(5000), shaped(999, dtype="int32")
    assert kinds(*args) >= {ops.permute, ops.load_each}
    assert ops.permute not in kinds(*args, target=SERVER)


def test_an_irregular_constant_index_is_loaded_from_a_table():
    order = np.random.default_rng(0).permutation(60)

    def fn(x):
        return lax.fori_loop(0, 60, lambda t, x: x.at[t].add(x[jnp.asarray(order)[t]] / 2), x)

    planned(fn, x := noise(60, 9), target=HOST)
    assert kinds(fn, x) & {ops.table, ops.less_equal} == {ops.table}


def test_a_batch_gathers_from_one_of_its_tables_at_a_time():
    def turned(image, slope):
        y, x = jnp.mgrid[:512, :512] - 255.5
        return jax.scipy.ndimage.map_coordinates(image, [y + slope * x, x - slope * y], 1)

    pair = dataclasses.replace(SERVER, threads=2)
    plan = plan_for(jax.vmap(turned), shaped(8, 512, 512), shaped(8), target=pair)
    (group,) = (group for group in plan.groups() if group.extents == (8, 512, 512))
    assert group.tile[0] == 1 or group.tile[1:] == (512, 512)


@pytest.mark.skipif(not HOST.scales_floats, reason="needs AVX-512")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scaling_gives_an_exponential_the_same_bits(dtype):
    limit = 1.1 * np.log(np.finfo(dtype).max)
    x = np.concatenate([np.linspace(-limit, limit, 4093), [np.inf, -np.inf, np.nan]]).astype(dtype)
    with jax.enable_x64(dtype is np.float64):
        targets = HOST, dataclasses.replace(HOST, scales_floats=False)
        assert "scalef" in cpu.llvm(prepared(jnp.exp, x), HOST)
        np.testing.assert_array_equal(*(run(jnp.exp, [x], target)[0] for target in targets))
