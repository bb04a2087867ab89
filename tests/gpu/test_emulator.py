"""The emulator itself, on PTX that `nvcc` makes from programs whose results are known."""

import math
import subprocess
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from gpu_support import agrees, emulate_ptx, needs_libdevice

import stridewise as sw
from stridewise.emulator.launches import Geometry, Program
from stridewise.errors import VerificationError
from stridewise.runtime import nvidia

SOURCE = Path(__file__).with_name("programs.cu")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not (nvcc := nvidia.find("bin/nvcc")):
        pytest.skip(nvidia.INSTALL)
    folder = tmp_path_factory.mktemp("nvcc")

    def compile(source):
        command = [nvcc, "-ptx", "-arch=sm_80", source, "-o", folder / "out.ptx"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    if (done := compile(SOURCE)).returncode:
        (headers := folder / "headers.cu").write_text(SOURCE.read_text().partition("#define")[0])
        if compile(headers).returncode:
            pytest.skip("nvcc lacks a C++ compiler or CUDA's headers")
        pytest.fail(done.stderr)
    text, programs = (folder / "out.ptx").read_text(), {}

    def launch(name, grid, block, *arguments, shared=0, **options):
        if name not in programs:
            programs[name] = Program(text, name)
        shapes = ((*np.atleast_1d(x).tolist(), 1, 1)[:3] for x in (grid, block))
        emulate_ptx(
            programs[name], Geometry(*shapes, shared), map(np.asarray, arguments), **options
        )

    return launch


def rows(run, name, arrays, count, dtype=None):
    out = np.zeros((len(arrays[0]), count), dtype or arrays[0].dtype)
    run(name, len(out) // 64 or 1, min(len(out), 64), *arrays, out)
    return out


def pairs(dtype):
    """Of the extremes, of numbers near zero, and at random."""
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 2, 33, 64, limits.max - 1], dtype)
    edges[6] = ~dtype(0)
    drawn = np.random.default_rng(0).integers(limits.min, limits.max, (2, 192), dtype)
    return np.concatenate([np.reshape(np.meshgrid(edges, edges), (2, 64)), drawn], 1)


def wrapped(table, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    return (np.array(table, object) % (1 << bits)).astype(f"u{bits // 8}").view(dtype)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integers(run, dtype):
    (x, y), bits = pairs(dtype), np.iinfo(dtype).bits

    def expected(a, b):
        divisor, n = 1 if b in (0, int(~dtype(0))) else b, b % bits
        quotient, seventh = (math.trunc(Fraction(a, d)) for d in (divisor, 7))
        return (
            *(a + b, a - b, a * b, a * b >> bits, quotient, a - quotient * divisor, seventh),
            *(min(a, b), a >> n, a << n, a >> 3 & 31, ~a ^ b, a - b >> bits, a + b >> bits),
        )

    want = wrapped(list(map(expected, x.tolist(), y.tolist())), dtype)
    np.testing.assert_array_equal(rows(run, dtype.__name__, (x, y), 14), want)


def test_bits(run):
    def signed(a, bits):
        return (a + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)

    def expected(a, b):
        both = b << 32 | a
        byte = both.to_bytes(8, "little")
        return (
            *(32 - a.bit_length(), a.bit_count(), int(f"{a:032b}"[::-1], 2), (a & -a).bit_length()),
            int.from_bytes([byte[2], byte[7], byte[4], byte[1]], "little"),
            *(both << b % 32 >> 32, both >> min(b % 40, 32), signed(signed(a, 32) >> b % 40, 6)),
            *(b % (1 << 28) | a << 28, signed(a, 9)),
            int.from_bytes(
                [byte[0], byte[0] // 128 * 255, byte[7] // 128 * 255, byte[4]], "little"
            ),
        )

    x, y = pairs(np.uint32)
    want = wrapped(list(map(expected, x.tolist(), y.tolist())), np.uint32)
    np.testing.assert_array_equal(rows(run, "bits", (x, y), 11), want)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_round_once_and_in_the_direction_asked(run, dtype):
    def exact(x):
        return Fraction(float(x))

    def neighbours(number):
        near = dtype(float(number))
        around = [np.nextafter(near, dtype(-np.inf)), near, np.nextafter(near, dtype(np.inf))]
        below = max(x for x in around if exact(x) <= number)
        return below, min(x for x in around if exact(x) >= number)

    def expected(x, y):
        a, b = exact(x), exact(y)
        return (
            *(x + y, neighbours(a + b)[0], neighbours(a * b)[1], min(neighbours(a / b), key=abs)),
            *(dtype(float(a * b - exact(x * y))), neighbours(a * a + b)[0]),
        )

    x, y = np.random.default_rng(0).standard_normal((2, 64)).astype(dtype)
    x[:4] *= np.finfo(dtype).tiny
    np.testing.assert_array_equal(rows(run, dtype.__name__, (x, y), 6), list(map(expected, x, y)))


def test_conversions_and_nans(run):
    nan, inf, top = np.nan, np.inf, 2.0**31
    known = {
        2.5: [2, 2, 2, 0, 2, 1, 0, 3.5, 3, 2.5],
        -3.5: [-4, 0, -3, -3.5, -2, 0, 1, -2.5, 3, -3.5],
        2049: [2049, 2049, 2049, 0, 2, 1, 0, 2048, 3, 2048],
        0.25: [0, 0, 0, 0, 2, 0.25, 1, 1.25, 3, 0.25],
        2.0**40: [top - 1, 2 * top - 1, 2.0**40, 0, 2, 1, 0, inf, 3, 2.0**40],
        -inf: [-top, 0, -(2.0**63), -inf, -2, 0, 1, -inf, 3, -inf],
        nan: [0, 0, -(2.0**63), 0, 2, 0, 1, nan, 3, nan],
    }
    got = rows(run, "special", [np.array(list(known), np.float32)], 10, np.float64)
    np.testing.assert_array_equal(got, list(known.values()))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice_is_as_accurate_as_it_promises(run, dtype):
    """The largest arguments take its longest paths, in multiword arithmetic."""
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(256) * 10.0 ** rng.integers(-6, 20, 256)).astype(dtype)
    a = x.astype(np.float64)
    size, small = abs(a), np.fmod(a, 30)
    want = np.sin(a), np.cos(a), np.tan(a), np.exp(small), np.expm1(small), np.log(size)
    want += np.log1p(size), np.tanh(a), size ** float(dtype(1.3)), np.cbrt(a), size**-0.5
    want += np.arctan2(a, 3), small
    got = rows(run, f"elementary{8 * x.itemsize}", [x], len(want))
    np.testing.assert_array_max_ulp(got, np.transpose(want).astype(dtype), 4)


def test_lanes_take_their_own_paths(run):
    def expected(k):
        walk = [k + 1]
        while (n := walk[-1]) > 1:
            walk.append(3 * n + 1 if n % 2 else n // 2)
        prime = [2, 3, 5, 7, 11, 13, 17, -19][k % 8]
        return len(walk) - 1, str(max(walk)).count(str(k % 10)), prime, 10 << k % 3

    run("paths", 3, 50, out := np.zeros((150, 4), np.int32), 140)
    np.testing.assert_array_equal(out, [*map(expected, range(140)), *[(0, 0, 0, 0)] * 10])


def test_warps_are_cut_from_a_block_in_the_order_of_its_threads(run):
    run("places", (2, 3, 2), (8, 6, 2), out := np.zeros((12, 96), np.int32))
    np.testing.assert_array_equal(out, np.add.outer(range(12), np.arange(96) | 31))


def test_shuffles_and_votes(run):
    x = np.random.default_rng(0).integers(0, 200, 256, np.uint32)
    k, warps = np.arange(256), x.reshape(-1, 32).repeat(32, 0)
    odd = (warps[:, 16:] & 1) @ (1 << np.arange(16, 32))
    want = x[k - 3 * (k % 8 >= 3)], x[k + 3 * (k % 16 < 13)], x[k - k % 4 + x % 4], x[k ^ 17]
    want += np.where(k % 32 < 16, x[k ^ 5], odd), (warps > 3).all(1), (warps < 3).any(1)
    assert 0 < want[-1].mean() < 1 and 0 < want[-2].mean() < 1
    np.testing.assert_array_equal(rows(run, "lanes", [x], 7).T, want)


@pytest.mark.parametrize("threads", [40, 1024])
def test_a_scan_through_shared_memory(run, threads):
    x = np.random.default_rng(0).integers(-9, 9, (3, threads), np.int32)
    run("scan", 3, threads, x, out := 0 * x, shared=4 * threads)
    np.testing.assert_array_equal(out, x.cumsum(1))
    with pytest.raises(VerificationError, match="writes 4 bytes outside the shared memory"):
        run("scan", 3, threads, x, out, shared=4 * threads - 4)


def test_atomics_lose_no_update(run):
    x = np.random.default_rng(0).integers(-50, 50, 640, np.int32)
    counts, greatest = np.zeros((2, 8), np.int32)
    run("histogram", 5, 128, x, counts, sums := np.zeros(8, "f"), greatest, products := np.ones(8))
    bins = [x[x % 8 == k] for k in range(8)]
    want = [(len(part), part.sum(), part.max(), 2.0 ** len(part)) for part in bins]
    np.testing.assert_array_equal(np.transpose([counts, sums, greatest, products]), want)


def test_the_seed_decides_the_order_of_warps(run):
    def order(seed):
        run("tickets", 1, 128, np.zeros(1, np.uint32), out := np.zeros(128, np.int32), seed=seed)
        assert sorted(out) == list(range(128))
        return tuple(out[::32] // 32)

    orders = list(map(order, range(12)))
    assert len({*orders}) > 5 and order(0) == orders[0]


def test_blocks_wait_for_those_that_start_later(run):
    run("wait_for_the_next", 11, 1, flags := np.zeros(12, np.int32))
    assert flags.tolist() == list(range(11, -1, -1))


@pytest.mark.parametrize(
    ("type", "dtype"), [(0, np.float16), (1, ml_dtypes.bfloat16), (2, np.float32)]
)
def test_tensor_cores(run, type, dtype):
    rng, depth = np.random.default_rng(0), 32 // np.dtype(dtype).itemsize
    a, b = rng.integers(-9, 9, (32, depth)), rng.integers(-9, 9, (depth, 8))
    # What tf32 cannot hold is cut off.
    left, right = (a * (1 + 2.0**-12)).astype(dtype), (b.T if type == 2 else b).astype(dtype, "C")
    run("product", 1, 64, left, right, out := np.zeros((32, 8), np.float32), type)
    np.testing.assert_array_equal(out, a @ b + 1)


@pytest.mark.parametrize("pending", [0, 1])
def test_a_copy_lands_when_its_group_is_waited_for(run, pending):
    x = np.arange(64, dtype=np.float32).reshape(32, 2)
    run("copies", 1, 32, x, out := np.zeros((2, 32, 2), np.float32), pending)
    np.testing.assert_array_equal(out, [x, x * (np.nan if pending else [1, 0])])


def test_printf_and_assert(run, capsys):
    run("speak", 2, 40, 80)
    assert capsys.readouterr().out == "".join(f"block {k}  0.50 10000000000%\n" for k in (0, -1))
    with pytest.raises(VerificationError, match=r"programs.cu:\d+: assertion failed: here\(\) <"):
        run("speak", 2, 40, 79)


def test_shared_memory_starts_as_garbage(run):
    run("unwritten", 2, 32, out := np.zeros(64, np.float32), 32)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("name", "grid", "right", "wrong", "message"),
    [
        ("exchange", 2, 64, 0, r"threads \d+ and \d+ meet in shared memory with no barrier"),
        ("exchange", 2, 64, 32, "some of a block's threads miss its barrier"),
        ("unwritten", 1, 0, 1, "thread 63 of block 0 reads 4 bytes outside the shared memory"),
        ("shift", 2, 128, 129, "thread 63 of block 1 reads .* at byte 1024 of an array of 1024"),
        ("shift", 1, 64, -1, "thread 0 of block 0 reads .* at byte -4 of"),
        ("shift", 1, 64, 63, "threads 0 and 63 meet in global memory"),
        ("shift", 2, 128, 64, "blocks 0 and 1 meet in global memory"),
        ("peek", 2, 0, 1, r"blocks \d and \d meet in global memory, in `ld\..*` and `st\."),
        ("collide", 2, 64, 63, "meet in global memory with no barrier between them, in `"),
        ("cached", 1, 64, 0, "writes memory that it loads as read-only"),
    ],
)
def test_faults(run, name, grid, right, wrong, message):
    run(name, grid, 64, np.zeros(256, np.int32), right, independent=True)
    with pytest.raises(VerificationError, match=message):
        run(name, grid, 64, np.zeros(256, np.int32), wrong, independent=True)


def test_a_load_that_races_to_no_effect_leaves_the_results_of_one_run(run):
    run("peek", 2, 64, x := np.arange(128, dtype=np.int32), 0, independent=True)
    assert x.tolist() == list(range(1, 129))


def test_bad_addresses_and_launches_fault(run):
    x, frozen = np.zeros(33, np.int32), np.frombuffer(bytes(128), np.int32)
    run("copy", 1, 32, frozen, x, 0)
    for arguments, message in [
        ((1, 32, x, x, 2), "reads 4 bytes that are misaligned, in `ld.global"),
        ((1, 32, x, frozen, 0), "writes .* at byte 0 of a read-only array"),
        ((1, 32, 0, x, 0), "reads 4 bytes outside the global memory"),
        ((1, 32, x, x), "takes 3 arguments, not 2"),
        (((1, 1 << 16), 32, x, x, 0), "no GPU launches"),
    ]:
        with pytest.raises(VerificationError, match=message):
            run("copy", *arguments)


def test_an_unknown_modifier_is_not_ignored():
    text = ".entry k() { .reg .b32 r; add.sat.s32 r, r, r; }"
    with pytest.raises(sw.Error, match=r"does not know the PTX instruction add\.sat\.s32"):
        Program(text, "k").launch(Geometry((1, 1, 1), (1, 1, 1)), [], [])


@pytest.mark.parametrize("has_libdevice", [pytest.param(True, marks=needs_libdevice), False])
def test_elementary_functions_run_with_libdevice_or_without(monkeypatch, has_libdevice):
    def fn(x, y):
        unary = jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.sin, jnp.cos, jnp.tan, jnp.tanh
        binary = jnp.arctan2, jnp.power, jnp.fmod
        return [f(x) for f in (*unary, jnp.cbrt, jax.lax.rsqrt)] + [f(x, y) for f in binary]

    if not has_libdevice:
        monkeypatch.setattr(nvidia, "find", lambda _: None)
        monkeypatch.setattr(nvidia, "libdevice_digest", str)
    x, y = np.random.default_rng(0).uniform(0.1, 9, (2, 51))
    agrees(fn, x.astype(np.float32), y.astype(np.float32), target="emulator", tolerance=1e-6)


def test_subnormal_numbers_are_kept_though_xla_flushes_them():
    x = np.full(8, 2.0**-140, np.float32)
    assert (
        np.asarray(sw.jit(lambda x: x * 3, target="emulator", fallback=False)(x)) == 3 * x
    ).all()
