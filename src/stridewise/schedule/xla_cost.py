"""How long XLA takes for a function, in the same units as our own cost model.

XLA fuses each chain of elementwise ops and views into one loop. It stores a computed value that
has several users, and all that enters or leaves a reduction, a scatter, a dot, a loop or a branch.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict

from stridewise.analysis.combiners import commutative_kind
from stridewise.analysis.induction import constant_trips, likely_trips
from stridewise.ir import BF16, COMPLEX, Block, Op, Value, is_integral, ops
from stridewise.stages import terms
from stridewise.target import XLA_LIBRARY_PRODUCTS, XLA_SMALL_LOOP, Target, XlaEvents, miss_rate
from stridewise.transform.legalize.butterflies import largest_prime
from stridewise.transform.legalize.convolutions import has_large_window
from stridewise.transform.legalize.limits import product_count, reuses_elements
from stridewise.transform.legalize.products import is_tiled, product_sizes
from stridewise.transform.legalize.sorts import sorts_plain_integers

_MATRICES = (*ops.FACTORIZATIONS, ops.tridiagonal_solve)
_LIBRARY = (ops.dot, ops.convolution, ops.sort, ops.top_k, *_MATRICES)
_WINDOWS = (ops.reduce_window, ops.select_and_scatter)
_UNFUSED = (ops.reduce, ops.fft, *_WINDOWS, *_LIBRARY, *ops.UPDATES, *ops.CONTROL)
_FREE = (ops.constant, ops.broadcast, ops.reshape, ops.slice_, ops.dynamic_slice)


def xla_seconds(function: Block, target: Target) -> float:
    return sum(map(operator.mul, xla_events(function, target), target.xla_rates)) * 1e-9


def xla_seconds_of(op: Op, target: Target) -> float:
    """XLA's time for one op that reads its operands from memory and writes its results there."""
    return xla_seconds(Block([*dict.fromkeys(op.inputs())], [op], [*op.results]), target)


def xla_events(function: Block, target: Target) -> XlaEvents:
    events: dict[str, float] = defaultdict(float)
    _count(function, 1, events, target)
    return XlaEvents(**events)


def _count(block: Block, times: float, events: dict[str, float], target: Target) -> None:
    stored = _stored(block)
    values = [value for op in block.ops for value in op.results]
    is_tiny = times > 1 and not target.gpu
    is_tiny &= all(value.tile.nbytes <= XLA_SMALL_LOOP for value in values)
    far = miss_rate(sum(value.tile.nbytes for value in stored), target.shared_cache)
    # For each value, the stored ones that its fused loop reads, and how much of each.
    inputs: dict[Value, dict[Value, float]] = {}
    for op in block.ops:
        if op.kind in ops.CONTROL:
            for region, runs in zip(op.regions, _runs_of_regions(op), strict=True):
                _count(region, times * runs, events, target)
            continue
        own = _library_work(op, target) if op.kind in _LIBRARY else _work(op)
        size = op.results[0].tile.size
        operands = op.operands[1:] if op.kind in ops.UPDATES else op.operands
        limit = size if op.kind.sources and op.kind not in ops.UPDATES else math.inf
        read = {
            source: min(count, limit)
            for x in operands
            for source, count in inputs.get(x, {x: x.tile.size}).items()
        }
        if op.results[0] in stored:
            written = operands[-1] if op.kind is ops.scatter else (operands or op.results)[0]
            in_place = op.kind in ops.UPDATES and (times > 1 or op.operands[0].op)
            moved = sum(count * source.dtype.itemsize for source, count in read.items())
            moved += written.tile.nbytes if in_place else op.results[0].tile.nbytes
            own |= {
                "call": not is_tiny,
                "memory_byte": far * moved,
                "cached_byte": (1 - far) * moved,
            }
        else:
            inputs[op.results[0]] = read
        for name, count in own.items():
            events[name] += times * count


def _stored(block: Block) -> set[Value]:
    uses = Counter(value for op in block.ops for value in set(op.inputs()))
    stored = {*block.results, *(x for op in block.ops if op.kind in _UNFUSED for x in op.results)}
    for op in block.ops:
        if op.kind in (*_LIBRARY, ops.scatter, *_WINDOWS, *ops.CONTROL):
            stored.update(op.inputs())
        elif op.kind not in (*_FREE, ops.iota) and uses[op.results[0]] > 1:
            stored.update(op.results)
    return stored


def _runs_of_regions(op: Op) -> list[float]:
    """XLA does not run the test of a loop whose count it knows."""
    if op.kind is ops.while_ and (trips := constant_trips(op)) is not None:
        return [0, trips]
    return len(op.regions) * [1 / len(op.regions) if op.kind is ops.case else likely_trips(op)]


def _work(op: Op) -> dict[str, float]:
    """The events of an op that XLA writes its own loop for, apart from its traffic."""
    result, first = op.results[0].tile, (op.operands or op.results)[0].tile
    match op.kind:
        case ops.reduce:  # only plain sums and extremes are vectorized
            is_plain = commutative_kind(op.regions[0]) is not None
            return {"reduced" if is_plain else "gathered": first.size * len(op.results)}
        case ops.transpose if op["order"][-1] != len(op["order"]) - 1:
            return {"transposed": result.size}
        case ops.reduce_window:  # a long window becomes a tree of short ones
            return {"reduced": result.size * min(math.prod(op["sizes"]), 16)}
        case ops.fft:
            return _fourier_work(op)
        case ops.select_and_scatter:
            return {"scattered": 4 * op.operands[1].tile.size}
        case ops.gather:
            return {"gathered": result.size / math.prod(op["sizes"]), "moved": result.size}
        case ops.scatter:
            _, indices, updates = ops.scatter_parts(op.operands)
            return {
                "scattered": indices.tile.size / len(op["start_axes"] or [0]),
                "reduced": updates[0].tile.size,
            }
        case ops.dynamic_update_slice:
            return {"moved": op.operands[1].tile.size}
        case ops.pad | ops.concatenate | ops.reverse | ops.transpose:
            return {"moved": result.size}
    weight = 0 if op.kind in _FREE else terms.weight(op.kind)
    return {"arithmetic": weight * result.size * first.dtype.itemsize / 4}


def _library_work(op: Op, target: Target) -> dict[str, float]:
    """The events of an op that XLA hands to a library. The factors are from timings."""
    result, first, second = op.results[0].tile, op.operands[0].tile, op.operands[-1].tile
    # The rate of a product is that of f32 in vectors of 64 bytes. A complex one takes four.
    width = first.dtype.itemsize * (2 if first.dtype in COMPLEX else 1)
    product = max(1, width / 4) * (1 if target.gpu else 64 / target.vector_bytes)
    if is_tiled(op) and not target.gpu:
        return _tiled_work(op, product, target)
    if op.kind is ops.dot:
        products = product_count(op)
        matrices = math.prod(first.shape[k] for k in op["batch"][0])
        is_call = products >= XLA_LIBRARY_PRODUCTS and reuses_elements(op)
        return {
            "product": product * products,
            "gathered": 8 * matrices + math.prod(result.shape[:-1]),
            # A complex batch takes a library call for each matrix, and the threads share those
            # calls.
            "library": is_call * (max(1, matrices / 2) if first.dtype in COMPLEX else 1),
        }
    if op.kind is ops.convolution:  # each tap copies a run of channels, for a well-blocked product
        _, inputs, outputs, *window = second.shape
        taps = result.size / outputs * math.prod(window)
        product *= taps * inputs * max(outputs, 8)  # fewer output channels leave lanes idle
        # The gradient in the taps sums over the batch, so XLA first moves that axis to the end.
        moved = first.size + second.size if has_large_window(op) else 0
        return {"gathered": taps, "product": product, "transposed": moved, "library": 1}
    if op.kind in (ops.sort, ops.top_k):
        return {"scattered": _sorting_steps(op, target)}
    matrices, rows = math.prod(first.shape[:-2]), first.shape[-1]
    if op.kind is ops.triangular_solve:
        product *= rows * result.size
        return {"library": 1, "scattered": 400 * matrices, "moved": first.size, "product": product}
    if op.kind is ops.tridiagonal_solve:
        return {"library": 1, "scattered": 2 * first.size + 20 * matrices}
    pivots = min(first.shape[-2:])
    product *= pivots * first.size * {ops.cholesky: 0.5, ops.lu: 1}.get(op.kind, 2)
    steps = 20 + 120 * pivots
    if op.kind in (ops.eigh, ops.svd):  # Their sweeps rotate one pair of elements at a time.
        steps += (20 + 16 * op["vectors"]) * pivots**2
    return {"library": 1, "scattered": first.size + matrices * steps, "product": product}


def _tiled_work(op: Op, product: float, target: Target) -> dict[str, float]:
    """A product for which a CPU's library has register tiles too.

    The factors were fitted to the shapes of `benchmarks/programs/products.py`.
    """
    (batch, rows, depth, columns), (first, second) = product_sizes(op), op.operands
    lanes, is_complex = target.vector_bytes // max(4, first.dtype.itemsize), first.dtype in COMPLEX
    # It multiplies none of the zeros that a transposed convolution puts between its elements.
    if op.kind is ops.convolution and first.op and first.op.kind is ops.pad:
        depth = -(-depth // math.prod(gap + 1 for gap in first.op["gaps"]))
    products = batch * rows * depth * (columns + -columns % lanes)
    if first.dtype == BF16 and target.vector_bytes == 64:  # Most such processors multiply pairs.
        product /= 2
    packed = first.tile.size + second.tile.size
    return {
        "product": product * products * (1.4 if is_complex else 0.7),
        "moved": batch * depth * (rows + columns) / 4,
        "transposed": packed * (op.kind is ops.convolution and has_large_window(op)),
        "gathered": 8 * batch,
        # The larger a product, the more tasks it hands to threads.
        "library": min(products / XLA_LIBRARY_PRODUCTS, 1 + products / 100_000, 16)
        + is_complex * batch / 2,
    }


def _fourier_work(op: Op) -> dict[str, float]:
    """XLA's library has its lanes and threads across lines, so a lone line is far slower.

    A large prime factor takes sums of its own length, or else Bluestein's two longer transforms.
    """
    shape, steps = ops.signal_shape(op), 0.0
    for length in (shape[axis] for axis in op["axes"]):
        levels, prime = math.log2(length), largest_prime(length)
        steps += min(levels + prime / 4, 5 * levels) * (5 if length == math.prod(shape) else 1)
    points = math.prod(shape) * op.results[0].dtype.itemsize / (6 if op["real"] else 4)
    return {"library": 1, "arithmetic": points * steps}


def _sorting_steps(op: Op, target: Target) -> float:
    """The work of a sort or a `top_k`, in steps that each take as long as a scattered element."""
    tile = op.operands[0].tile
    depth = math.log2(1 + tile.shape[op["axis"] if op.kind is ops.sort else -1])
    if target.gpu:
        return tile.size * depth
    if op.kind is ops.top_k:  # one pass, and a heap of those that are wanted
        return tile.size + 12 * depth * op.results[0].tile.size
    if sorts_plain_integers(op):  # XLA sorts these with no comparator
        return 8 * tile.size
    return tile.size * depth * (2 if is_integral(tile.dtype) else 6)  # floats have NaNs to order
