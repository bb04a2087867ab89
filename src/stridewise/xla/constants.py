"""The arrays that a function closes over, which newer releases of JAX lower to hidden arguments.

Proofs need the elements of an index table or a mask. So such an array is a constant while we
compile, and whatever still reads it afterwards gets the argument back, unless its elements may have
gone into our code. A NumPy array can change later, and all its readers must then see one version.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from stridewise.ir import SUPPORTED, is_integral
from stridewise.limits import SMALL_ARRAY
from stridewise.transform.partition import is_uniform, may_embed
from stridewise.xla.platforms import is_on_gpu
from stridewise.xla.preparation import ARGUMENT


def _is_telling(array: Any) -> bool:
    """Whether knowing an array's elements might improve our code. Weights would only be copied."""
    if array.dtype not in SUPPORTED or not getattr(array, "is_fully_addressable", True):
        return False
    if is_integral(array.dtype) or array.nbytes <= SMALL_ARRAY:
        return True
    if is_on_gpu(array):
        return False
    elements = np.asarray(array)
    return 0 in elements.strides or is_uniform(elements)


def write_in(function: Any, arrays: Sequence[Any]) -> dict[int, Any]:
    """Have a function read constants in place of the arguments that JAX made of these arrays.

    The result has the arrays by the numbers of their arguments.
    """
    marks = function.attributes.get("arg_attrs", ())
    if not (hidden := [k for k, each in enumerate(marks) if "jax.const" in each]):
        return {}
    by_number = dict(zip(hidden, arrays, strict=True))
    entry = function.regions[0].blocks[0]
    with ir.InsertionPoint.at_block_begin(entry), function.location:
        for number, array in by_number.items():
            if _is_telling(array):
                constant = mlir.ir_constant(np.asarray(array))
                entry.arguments[number].replace_all_uses_with(constant)
                constant.owner.attributes[ARGUMENT] = ir.IntegerAttr.get(ir.IndexType.get(), number)
    return by_number


@contextlib.contextmanager
def known(function: Any, arrays: Sequence[Any]) -> Iterator[None]:
    by_number = write_in(function, arrays)
    yield
    entry = function.regions[0].blocks[0]
    for op in [op for op in entry.operations if ARGUMENT in op.attributes]:
        array = by_number[number := op.attributes[ARGUMENT].value]
        is_whole = op.operation.name == "stablehlo.constant"  # and not a broadcast of a part
        if is_whole and (isinstance(array, jax.Array) or not may_embed(np.asarray(array))):
            op.results[0].replace_all_uses_with(entry.arguments[number])
            op.erase()


def digests(arrays: Sequence[Any]) -> list[str]:
    """Hashes of the arrays that may shape our code, which tell apart programs of equal text."""
    telling = ((k, np.asarray(x)) for k, x in enumerate(arrays) if _is_telling(x))
    return [f"{k} {hashlib.sha256(x.tobytes()).hexdigest()}" for k, x in telling]
