"""How a CPU runs tile kernels: split rows, streaming, transposes. Arrays end at guard pages."""

import dataclasses

import numpy as np
import pytest
from support import fenced, noise, scheduled_for
from tile_support import assert_same, interpret

import stridewise.tile as ct
from stridewise.ir import Buffer, ops
from stridewise.pipeline import cpu, tile_cpu

Int = ct.Constant[int]
STREAMING = dataclasses.replace(cpu.host_target(), streaming_from=0)


@pytest.fixture(autouse=True)
def on_the_cpu_with_every_output_streamed(monkeypatch):
    monkeypatch.delenv("STRIDEWISE_TARGET", raising=False)
    with scheduled_for(STREAMING):
        yield


def agrees(kernel, grid, *args):
    """The last array is the output. Gives the kinds of op in the kernel's loops."""
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    interpret(grid, kernel, tuple(copies))
    for at_end in False, True:
        given = [fenced(x, at_end=at_end) if isinstance(x, np.ndarray) else x for x in args]
        ct.launch(None, grid, kernel, tuple(given))
        for got, want in zip(given, copies, strict=True):
            assert_same(got, want)
    function = kernel.specialize(args)[0].function
    return {op.kind for op in tile_cpu.nests(function, STREAMING).function.walk()}


@ct.kernel
def shifted(x, shift, y):
    at = ct.bid(0) * 512 + ct.arange(512, dtype=ct.int32)
    total = ct.gather(x, at + shift, padding_value=3) + ct.gather(x, 700 - at)
    ct.scatter(y, at - 5, total)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.int32, np.float64])
def test_long_rows_are_split_wherever_their_bounds_fall(dtype):
    for length, shift in (1, 0), (517, 1), (1029, -7), (1300, 600), (1300, -2000), (640, 2**31 - 9):
        x, y = (noise(length, seed=k, dtype=np.int8).astype(dtype) for k in range(2))
        kinds = agrees(shifted, (4,), x, shift, y)
    assert ops.prefetch in kinds


@ct.kernel
def doubled(x, y):
    ct.store(y, (ct.bid(0), ct.bid(1)), 2 * ct.load(x, (ct.bid(0), ct.bid(1)), (1, 512)))


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_rows_at_any_alignment_may_be_streamed(dtype):
    x = noise(9, 1100 + 1, dtype=np.int8).astype(dtype)
    assert ops.stream_vector in agrees(doubled, (10, 3), x, np.zeros_like(x))


def test_an_array_that_is_read_is_not_streamed():
    x = noise(3, 600)
    function = doubled.specialize((x, x))[0].function
    nests = tile_cpu.nests(function, STREAMING).function
    assert ops.stream_vector not in {op.kind for op in nests.walk()}


def test_the_passes_over_one_row_share_a_group_and_so_hide_its_fetching():
    @ct.kernel
    def softmax(x, y):
        row = ct.load(x, (ct.bid(0), 0), (1, 1024), padding_mode=ct.PaddingMode.NEG_INF)
        powers = ct.exp(row - ct.max(row, axis=1, keepdims=True))
        ct.store(y, (ct.bid(0), 0), powers / ct.sum(powers, axis=1, keepdims=True))

    function = softmax.specialize((noise(3, 1000), noise(3, 1000)))[0].function
    _, plan = tile_cpu.plan(function, STREAMING)
    assert sum(group.extents[-1] == 1024 for group in plan.groups()) == 1


@ct.kernel
def permuted(x, y, ROWS: Int, COLUMNS: Int):
    tile = ct.load(x, (ct.bid(0), 0, ct.bid(1)), (ROWS, 2, COLUMNS))
    ct.store(y, (0, ct.bid(1), ct.bid(0)), ct.permute(tile, (1, 2, 0)))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
def test_tiles_are_transposed_by_shuffles(dtype):
    x = noise(45, 2, 70, dtype=np.int8).astype(dtype)
    kinds = agrees(permuted, (3, 3), x, np.zeros((2, 70, 45), dtype), 16, 32)
    assert ops.shuffle in kinds
    assert ops.load_each not in kinds


@pytest.mark.parametrize("shape", [(1, 64, 8), (2, 8, 128), (8, 32, 1), (8, 16, 2), (32, 8, 16)])
def test_products_of_every_shape(shape):
    rows, depth, columns = shape

    @ct.kernel
    def product(a, b, c):
        left, right = ct.load(a, (0, 0), (rows, depth)), ct.load(b, (0, 0), (depth, columns))
        ct.store(c, (0, 0), ct.mma(left, right, ct.load(c, (0, 0), (rows, columns))))

    shapes = (rows, depth), (depth, columns), (rows, columns)
    arrays = [noise(*s, seed=k, dtype=np.int8).astype(np.float32) for k, s in enumerate(shapes)]
    kinds = agrees(product, (1,), *arrays)
    assert ops.load_each not in kinds or columns == 2  # two fields, each read down its column


@pytest.mark.parametrize("tiles", [(64, 128, 8), (8, 16, 16), (2, 64, 32), (16, 16, 16)])
@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_a_product_reads_inner_tiles_in_place_and_copies_those_at_an_edge(tiles, vector_bytes):
    @ct.kernel
    def product(a, b, c, M: Int, N: Int, K: Int):
        i, j, accumulator = ct.bid(0), ct.bid(1), ct.zeros((M, N), c.dtype)
        for k in range(ct.cdiv(a.shape[1], K)):
            left = ct.load(a, (i, k), (M, K), padding_mode=ct.PaddingMode.ZERO)
            right = ct.load(b, (k, j), (K, N), padding_mode=ct.PaddingMode.ZERO)
            accumulator = ct.mma(left, right, accumulator)
        ct.store(c, (i, j), accumulator)

    m, n, k = (2 * size + 1 for size in tiles)
    a, b, c = (np.float32(noise(*s, seed=s[0], dtype=np.int8)) for s in ((m, k), (k, n), (m, n)))
    with scheduled_for(dataclasses.replace(STREAMING, vector_bytes=vector_bytes)):
        assert ops.prefetch in agrees(product, (3, 3), a, b, c, *tiles)
    nests = tile_cpu.nests(product.specialize((a, b, c, *tiles))[0].function, STREAMING).function
    chosen = [x for op in nests.walk() if op.kind is ops.case for x in op.results]
    assert sum(isinstance(x.type, Buffer) for x in chosen) == 2  # each operand's memory


def test_reductions_and_patterns_read_memory_directly():
    @ct.kernel
    def kernel(x, y):
        rows = ct.bid(0) * 64 + ct.arange(64, dtype=ct.int32)[:, None]
        pairs = ct.arange(32, dtype=ct.int32)[None, :] // 2 * 2 + ct.bid(1)
        ct.store(y, (ct.bid(0), ct.bid(1)), ct.sum(ct.gather(x, (rows, pairs)), 0, keepdims=True))

    agrees(kernel, (3, 4), noise(150, 33, dtype=np.int32), np.zeros((3, 128), np.int32))


@pytest.mark.parametrize("checked", [True, False])
def test_a_tile_that_is_part_of_another_is_loaded_only_where_it_lies(checked):
    @ct.kernel
    def kernel(x, y):
        part = ct.gather(x, ct.arange(64, dtype=ct.int32), check_bounds=checked)
        ct.store(y, 0, ct.cat((part, 2 * part), 0))

    agrees(kernel, (1,), noise(40 if checked else 64), np.zeros(128, np.float32))


def test_a_scan_may_use_a_number_from_memory():
    @ct.kernel
    def kernel(x, p, y):
        m = ct.gather(p, ())
        ct.store(y, (0, 0), ct.scan(ct.load(x, (0, 0), (4, 32)), -1, lambda a, b: (a + b) % m, 0))

    x = noise(4, 32, dtype=np.int32) % 5
    ct.launch(None, (1,), kernel, (x, np.array(5, np.int32), y := np.zeros_like(x)))
    assert_same(y, x.cumsum(-1) % 5)


def test_a_butterfly_network_is_not_unrolled_element_by_element():
    @ct.kernel
    def hadamard(x, y):
        t = ct.load(x, 0, 1024)
        for d in ct.static_iter(range(10)):
            u, half = t.reshape((512 >> d, 2, 1 << d)), (512 >> d, 1, 1 << d)
            a, b = u.extract((0, 0, 0), half), u.extract((0, 1, 0), half)
            t = ct.cat((a + b, a - b), 1).reshape((1024,))
        ct.store(y, 0, t)

    args = noise(1024, dtype=np.int32), np.zeros(1024, np.int32)
    agrees(hadamard, (1,), *args)
    nests = tile_cpu.nests(hadamard.specialize(args)[0].function, STREAMING).function
    assert sum(op.kind is ops.subtract for op in nests.walk()) < 1000
