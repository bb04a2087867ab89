"""Seeded random compositions of index arithmetic, before and after `opt`, on XLA.

For a long campaign: python tests/random_indexing.py FIRST_SEED COUNT
"""

import math
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import noise, stablehlo

import stridewise as sw
from stridewise.executables import Runnable
from stridewise.explanation import explain_module


def hidden_iota(rng, shape, axis, dtype):
    """The position along an axis, made in one of the ways that programs make it."""
    n, spread = shape[axis], [-1 if k == axis else 1 for k in range(len(shape))]
    inner = math.prod(shape[axis + 1 :])
    line = rng.choice(
        [
            lambda: jnp.arange(n, dtype=dtype),
            lambda: np.arange(n, dtype=dtype),
            lambda: (n - 1 - jnp.arange(n, dtype=dtype))[::-1],
            lambda: jnp.arange(2 * n + 3, dtype=dtype)[3::2] // 2 - 1,
            lambda: jnp.concatenate([jnp.arange(n // 2), n // 2 + jnp.arange(n - n // 2)]),
            lambda: jnp.arange(n, dtype=jnp.float32).astype(dtype),
            lambda: jnp.cumsum(jnp.ones(n, dtype)) - 1,
            lambda: None,
        ]
    )()
    if line is None:
        return jnp.arange(math.prod(shape), dtype=dtype).reshape(shape) // inner % n
    return jnp.broadcast_to(jnp.asarray(line, dtype).reshape(spread), shape)


def affine(rng, shape, axes, dtype, nested):
    index, stride = jnp.full(shape, rng.randint(-3, 6), dtype), rng.choice([1, 1, 1, 2, 3])
    for axis in axes:
        i = hidden_iota(rng, shape, axis, dtype)
        index += stride * (shape[axis] - 1 - i if rng.random() < 0.2 else i)
        stride = stride * shape[axis] + rng.choice([0, 0, 1, 3]) if nested else rng.randint(0, 6)
    return index


def bent(rng, index, extent, offset):
    period = rng.choice([2, 3, 4, 8])
    return rng.choice(
        [
            lambda: index % extent,
            lambda: jnp.clip(index, 0, extent - 1),
            lambda: jnp.minimum(index, extent - 2),
            lambda: jnp.abs(index),
            lambda: index // period,
            lambda: index % period * (extent // period) + index // period,
            lambda: jnp.where(index < extent, index, 2 * extent - 2 - index),
            lambda: index + offset,
            lambda: index + period * offset,
            lambda: (index + offset) % extent,
            lambda: (index << 1) | 1,
            lambda: index ^ 1,
            lambda: index & 15,
            lambda: jnp.roll(index, rng.randint(1, 3), rng.randrange(index.ndim)),
            lambda: jnp.repeat(index, 2, -1)[..., : index.shape[-1]],
            lambda: index.T.reshape(index.shape),
        ]
    )()


def random_access(seed):
    rng = random.Random(seed)
    operand = tuple(
        rng.randint(5, [200, 30, 12][rank - 1])
        for rank in [rng.choice([1, 1, 2, 2, 3])]
        for _ in range(rank)
    )
    domain = tuple(rng.randint(2, 11) for _ in range(rng.choice([1, 2, 2, 3])))
    indexed = sorted(rng.sample(range(len(operand)), rng.randint(1, min(len(operand), 2))))
    kind = rng.choice(["get", "get", "get", "set", "add", "max"])
    mode, dtype = (
        rng.choice(["clip", "fill", "promise_in_bounds"]),
        rng.choice([np.int32, np.int16]),
    )

    def program(x, offset):
        rng = random.Random(seed)
        owners = [rng.choice(indexed) for _ in domain]
        at = [slice(None)] * len(operand)
        for axis in indexed:
            axes = [k for k in rng.sample(range(len(domain)), len(domain)) if owners[k] == axis]
            at[axis] = affine(rng, domain, axes, dtype, kind != "get" or rng.random() < 0.6)
            for _ in range(rng.choice([0, 1, 1, 1, 2])):
                at[axis] = bent(rng, at[axis], operand[axis], offset)
        place = x.at[tuple(at)]
        if kind == "get":
            return place.get(mode=mode)
        shape = jax.eval_shape(place.get).shape
        updates = 1000 + lax.iota(x.dtype, math.prod(shape)).reshape(shape)
        return getattr(place, kind)(updates, mode="drop" if mode == "fill" else mode)

    return program, noise(*operand, seed=seed, dtype=np.int32)


def check_rewrite(seed):
    """Assert that `opt` changes no result, and return whether it left no gather or scatter."""
    program, x = random_access(seed)
    before = stablehlo(program, x, np.int32(0))
    after = sw.optimize(before)
    old, new = (Runnable(text, "fuzz", "main", ours=False) for text in (before, after))
    for offset in 0, 1, -2, 7, 40, -300, 2**31 - 1, -(2**31):
        arguments = x, np.int32(offset)
        np.testing.assert_array_equal(new(*arguments)[0], old(*arguments)[0], f"offset {offset}")
    return "stablehlo.gather" not in after and "stablehlo.scatter" not in after


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    kept = wrong = 0
    for seed in range(first, first + count):
        try:
            if not check_rewrite(seed):
                kept += 1
                text = stablehlo(*random_access(seed), np.int32(0))
                for access in explain_module(text, "fuzz").accesses:
                    if access.became is None:
                        print(seed, " ".join(" ".join(access.lines()).split())[:330], flush=True)
        except Exception as error:
            wrong += 1
            print(seed, "WRONG", repr(error)[:300], flush=True)
        if seed % 50 == 0:
            jax.clear_caches()
    print(f"of {count}: {wrong} wrong, {kept} kept")
    sys.exit(bool(wrong))
