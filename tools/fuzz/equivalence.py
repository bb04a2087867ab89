"""Whether two pieces of IR give the same results on the interpreter."""

import contextlib
import enum
import functools

import ml_dtypes
import numpy as np

from fuzz.samples import NoValueError
from stridewise.errors import Error
from stridewise.ir import BF16, F16, F32, F64, Block, Builder, Literal, TileType, ops

WIDER = {F16: F64, BF16: F64, F32: F64, np.dtype(np.complex64): np.dtype(np.complex128)}
WORSE = 4  # how many times the reference's error ours may be


class Liberty(enum.IntEnum):
    """What a rewrite may change. Each includes those before it."""

    NONE = 0  # only the signs of zero and of NaN
    ROUNDING = 1
    NAN = 2  # any element at which an operand or the old result is not finite, or has underflowed


def is_inexact(array):
    return "float" in array.dtype.name or array.dtype.kind == "c"


def differing(got, want):
    return (got != want) & ((got == got) | (want == want))


def described(k, wrong, got, want):
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"result {k} differs in {wrong.sum()} of {wrong.size} elements: "
        f"at {at} it is {got[at]}, and not {want[at]}"
    )


def _limits(array):
    return ml_dtypes.finfo(array.dtype)


def _largest(array):
    return abs(array[np.isfinite(array)]).max(initial=0)


def inaccurate(got, want, truth=None, *, scale=None, roundings=64):
    """Where `got` is neither near `want`, nor about as near the `truth` as that is.

    Near is so many `roundings` of `scale`, which by default is the largest of the numbers. For
    16-bit floats it is two, as they are computed in float32.
    """
    limits, wide = _limits(got), np.complex128 if got.dtype.kind == "c" else float
    got, want = got.astype(wide), want.astype(wide)
    scale = _largest(want) if scale is None else scale
    slack = (2 if limits.bits == 16 else roundings) * float(limits.eps) * scale + float(limits.tiny)
    # One rounding can turn the largest number into infinity.
    held = np.clip(got, float(limits.min), float(limits.max)) if wide is float else got
    with np.errstate(all="ignore"):
        wrong = differing(got, want) & ~((abs(held - want) <= slack) & np.isfinite(want))
        if truth is not None:
            wrong &= differing(got, truth.astype(limits.dtype if wide is float else wide))
            wrong &= ~(abs(held - truth) <= WORSE * _largest(want - truth) + slack)
    return wrong


class _Widening(Builder):
    def emit(self, kind, *operands, **attributes):
        if "dtype" in attributes:
            attributes["dtype"] = WIDER.get(attributes["dtype"], attributes["dtype"])
        if kind is ops.constant:
            array = attributes["value"].array
            attributes["value"] = Literal(array.astype(WIDER.get(array.dtype, array.dtype)))
        return super().emit(kind, *operands, **attributes)

    def region(self, arguments=()):
        return super().region(map(_wider, arguments))


def _wider(type):
    return (
        TileType(type.shape, WIDER.get(type.dtype, type.dtype))
        if isinstance(type, TileType)
        else type
    )


def _in_float64(sample, block):
    """None where that has no meaning, as when the bits of floats are looked at."""
    given = [*block.arguments, *block.captures()]
    b = _Widening(_wider(x.type) for x in given)
    if all(op.pure and op.kind is not ops.bitcast for op in block.walk()):
        with contextlib.suppress(Error):
            wide = b.finish(b.inline(Block(given, block.ops, block.results), b.block.arguments))
            return sample.run(wide, like=block)
    return None


def _widened(array):
    return array.astype(WIDER.get(array.dtype, array.dtype))


def _is_ordinary(sample, result, operands):
    """Where the result and the operands of its shape are finite, and no power has underflowed."""
    holds = np.isfinite(result)
    for value in operands:
        if is_inexact(x := sample[value]) and x.shape == result.shape:
            is_power = value.op and value.op.kind in (ops.exponential, ops.power)
            holds = holds & np.isfinite(x) & (abs(x) >= (_limits(x).tiny if is_power else 0))
    return holds


def _is_specified(sample, before, wanted, result):
    """For each matrix of a solve or a factorization, whether there is one right result."""
    op = before.ops[0] if len(before.ops) == 1 else None
    match op and op.kind:
        case ops.cholesky | ops.tridiagonal_solve if result is not wanted[-1]:
            holds = wanted[-1] == 0  # It has reported no failure.
        case ops.triangular_solve if not op["unit"]:  # Rounding decides between 0 / 0 and x / 0.
            holds = np.diagonal(sample[op.operands[0]], 0, -2, -1).all(-1)
        case ops.lu:  # Each library has its own way to choose a pivot among NaNs.
            holds = np.isfinite(sample[op.operands[0]]).all((-2, -1))
        case _:
            return True
    return np.expand_dims(holds, tuple(range(np.ndim(holds), result.ndim)))


def difference(sample, before, after, liberty):
    """How their results differ, or an empty text. It raises `NoValueError` if none can tell."""
    try:
        wanted = sample.run(before)
    except Error as error:  # such as a kernel's failed assertion
        raise NoValueError from error
    for old, new in zip(before.arguments, after.arguments, strict=True):
        sample.values[new] = sample[old]
    results = sample.run(after)
    sample.values.update(zip(after.results, results, strict=False))
    truths = functools.cache(lambda: _in_float64(sample, before))
    is_one_op = len(before.ops) == 1 and before.ops[0].kind.elementwise
    for k, (got, want) in enumerate(zip(results, wanted, strict=False)):
        is_tile = k >= len(before.results) or isinstance(before.results[k].type, TileType)
        if not is_tile or not (wrong := differing(got, want)).any():
            continue
        wrong &= _is_specified(sample, before, wanted, want)
        operands = [x for x in before.captures() if isinstance(x.type, TileType)]
        floats = [_widened(x) for x in (want, *map(sample.__getitem__, operands)) if is_inexact(x)]
        if liberty >= Liberty.NAN:
            wrong &= _is_ordinary(sample, want, [*operands, *after.captures()])
        if liberty >= Liberty.ROUNDING and is_inexact(want):
            scale = abs(floats[0]) if is_one_op else max(map(_largest, floats))
            wrong &= inaccurate(got, want, scale=scale)
            if wrong.any() and truths():
                wrong &= inaccurate(got, want, truths()[k], scale=scale)
        if wrong.any():
            return described(k, wrong, got, want)
    return ""
