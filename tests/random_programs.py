"""Seeded random array programs, and targets that force every schedule onto their small shapes.

For a long campaign: python tests/random_programs.py FIRST_SEED COUNT
"""

import itertools
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import assert_close, interpret_nests, noise, read, scheduled_for, stablehlo

import stridewise as sw
from stridewise.ir import interpret
from stridewise.loops import Target

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend(weight * [function])
        return function

    return register


class Writer:
    """Traces a program. Floats meet only continuous functions, so that rounding cannot grow."""

    def __init__(self, seed, pool, shape, offsets, depth=0):
        self.rng, self.pool, self.shape = random.Random(seed), list(pool), shape
        self.offsets, self.depth = list(offsets), depth

    def any(self):
        return self.rng.choice(self.pool[-3:] if self.rng.random() < 0.7 else self.pool)

    def axis(self):
        return self.rng.randrange(len(self.shape))

    def fitted(self, x, shape=None):
        """Cut or pad to the program's shape."""
        for axis, extent in enumerate(shape or self.shape):
            if (extra := x.shape[axis] - extent) > 0:
                start = self.rng.choice([0, extra // 2, extra])
                x = lax.slice_in_dim(x, start, start + extent, axis=axis)
            elif extra:
                before = self.rng.choice([0, -extra // 2, -extra])
                widths = [(before, -extra - before) if k == axis else (0, 0) for k in range(x.ndim)]
                modes = ["constant", "edge", "wrap", "reflect"] if -extra < x.shape[axis] else []
                x = jnp.pad(x, widths, self.rng.choice(modes or ["constant"]))
        return x

    def window(self):
        steps = [self.rng.choice([1, 1, 1, 1, 2, 3]) for _ in self.shape]
        starts = [self.rng.randrange(min(3, n)) for n in self.shape]
        bounds = zip(starts, self.shape, steps, strict=True)
        return tuple(slice(a, max(a + 1, n - self.rng.randrange(3)), k) for a, n, k in bounds)

    def combined(self, a, b):
        floats = jnp.issubdtype(a.dtype, jnp.floating)
        mixes = [lambda: 0.5 * a - 0.25 * b, lambda: jnp.tanh(a) * b] if floats else []
        mixes = mixes or [lambda: a * 3 + b, lambda: a ^ b, lambda: a * b + 1]
        choices = [*mixes, lambda: a + b, lambda: a - b, lambda: jnp.where(a > b, a, b)]
        return self.rng.choice(choices)()

    def indices(self, extent):
        i, shift = jnp.arange(extent), self.rng.randint(-3, 3)
        return self.rng.choice(
            [
                lambda: (i + shift) % extent,
                lambda: jnp.clip(i + shift, 0, extent - 1),
                lambda: i + shift,
                lambda: i // 2,
                lambda: extent - 1 - i,
                lambda: 2 * i + shift,
                lambda: i ^ 1,
                lambda: (i + self.rng.choice(self.offsets)) % extent,
                lambda: i + self.rng.choice(self.offsets),
                lambda: np.array([self.rng.randrange(extent) for _ in range(extent)]),
            ]
        )()

    def grow(self, count):
        for _ in range(count):
            self.pool.append(self.rng.choice(STEPS)(self, self.any()).astype(self.pool[0].dtype))


def along(axis, index):
    return (*axis * [slice(None)], index)


@step(4)
def arithmetic(w, x):
    return w.combined(x, w.any())


@step(5)
def periodic_stencil(w, x):
    axis = w.axis()
    return w.combined(jnp.roll(x, w.rng.randint(-2, 2), axis), jnp.roll(x, 1, w.axis()))


@step(4)
def interior_stencil(w, x):
    if min(w.shape) < 3:
        return x[::-1]
    shifted = [
        x[tuple(slice(k, n - 2 + k) for n in w.shape for k in [w.rng.randrange(3)])] for _ in "ab"
    ]
    new, middle = w.combined(*shifted), tuple(slice(1, -1) for _ in w.shape)
    return w.fitted(new) if w.rng.random() < 0.3 else w.rng.choice([x, w.any()]).at[middle].set(new)


@step(2)
def window_update(w, x):
    window = w.window()
    new = w.fitted(w.any()[w.window()], x[window].shape)
    return getattr(x.at[window], w.rng.choice(["set", "add", "max"]))(new)


@step(2)
def ghost_copy(w, x):
    axis = w.axis()
    to, source = (w.rng.choice([0, -1, 1, -2]) % w.shape[axis] for _ in "ab")
    return x.at[along(axis, to)].set(x[along(axis, source)])


@step(3)
def gather(w, x):
    axis, mode = w.axis(), w.rng.choice(["clip", "fill"])
    return x.at[along(axis, w.indices(w.shape[axis]))].get(mode=mode, fill_value=7)


@step(3)
def scatter(w, x):
    axis = w.axis()
    target = w.any().at[along(axis, w.indices(w.shape[axis]))]
    return getattr(target, w.rng.choice(["add", "add", "min"]))(x, mode="drop")


@step(1)
def data_indices(w, x):
    at = (w.offsets[0] * jnp.arange(x.size) ** 2 % (x.size + 2) - 1).reshape(x.shape)
    flat = w.any().reshape(-1)
    if w.rng.random() < 0.5:
        return flat.at[at].get(mode="clip")
    return flat.at[at].add(x, mode="drop").reshape(x.shape)


@step(1)
def flat_tile(w, x):
    flat, pitch = x.reshape(-1), w.rng.choice([w.shape[-1], 5, 16])
    rows, width = max(1, x.size // pitch - 1), max(1, pitch - w.rng.randrange(3))
    tile = jnp.arange(width)[:, None] + pitch * jnp.arange(rows)
    new = w.combined(flat[tile], flat[tile + w.rng.randrange(pitch)])
    return flat.at[tile + w.rng.randrange(pitch)].set(new).reshape(x.shape)


@step(2)
def reduction(w, x):
    axes = w.rng.choice([None, w.axis(), -1, tuple({w.axis(), w.axis()})])
    kinds = [jnp.max, jnp.min, jnp.mean if jnp.issubdtype(x.dtype, jnp.floating) else jnp.sum]
    return w.combined(w.any(), w.rng.choice(kinds)(x, axes, keepdims=True).astype(x.dtype))


@step(1)
def running(w, x):
    if jnp.issubdtype(x.dtype, jnp.floating):
        return lax.cummax(x, w.axis(), reverse=w.rng.random() < 0.5)
    if w.rng.random() < 0.5:
        return x + jnp.argmax(x, w.axis(), keepdims=True).astype(x.dtype)
    return lax.cumsum(x, w.axis(), reverse=w.rng.random() < 0.5)


@step(1)
def pooling(w, x):
    sizes, steps = ([w.rng.randint(1, 3) for _ in w.shape] for _ in "ab")
    return w.fitted(lax.reduce_window(x, np.array(0, x.dtype), lax.add, sizes, steps, "SAME"))


@step(2)
def rearrange(w, x):
    axis = w.axis()
    return w.rng.choice(
        [
            lambda: w.fitted(x.transpose(w.rng.sample(range(x.ndim), x.ndim))),
            lambda: jnp.flip(x, axis),
            lambda: jnp.roll(x.reshape(-1), w.rng.randint(-20, 20)).reshape(x.shape),
            lambda: w.fitted(jnp.repeat(x, 2, axis)),
            lambda: w.fitted(x[w.window()]),
            lambda: w.fitted(jnp.concatenate([x[along(axis, slice(1, None))], w.any()], axis)),
            lambda: x.reshape(x.shape[::-1]).T,
        ]
    )()


@step(2)
def fields(w, x):
    axis = min(range(x.ndim), key=w.shape.__getitem__)
    if x.ndim == 1 or (count := w.shape[axis]) > 6:
        stacked = jnp.stack([x, w.any(), -x], w.rng.choice([0, -1]))
        return stacked.reshape(3, *x.shape)[w.rng.randrange(3)]
    if w.rng.random() < 0.5:
        table = np.array([[w.rng.randint(0, 1) for _ in range(count)] for _ in range(count)])
        return jnp.moveaxis(jnp.tensordot(table.astype(x.dtype), x, (1, axis)), 0, axis)
    parts = [jnp.roll(x[along(axis, k)], k - 1, w.rng.randrange(x.ndim - 1)) for k in range(count)]
    return jnp.stack(parts, axis)


@step(1)
def mask(w, x):
    grids = jnp.indices(w.shape, sparse=True)
    level = sum(w.rng.randint(0, 2) * grid for grid in grids)
    conditions = [level % 2 == 0, level < w.rng.randrange(sum(w.shape)), level > w.offsets[-1]]
    return jnp.where(w.rng.choice(conditions), x, w.any())


@step(2)
def moving_window(w, x):
    sizes = [w.rng.choice([1, n, w.rng.randint(1, n)]) for n in w.shape]
    source, to = ([w.rng.choice([0, *w.offsets]) for _ in w.shape] for _ in "ab")
    part = lax.dynamic_slice(w.any(), [jnp.int32(s) for s in source], sizes)
    return lax.dynamic_update_slice(x, part + 1, [jnp.int32(s) for s in to])


@step(1)
def branch(w, x):
    other = w.any()
    arms = [lambda: x, lambda: jnp.roll(x, 1, 0) + other, lambda: other.at[0].set(1)]
    return lax.switch(w.rng.choice(w.offsets) % 3, arms)


@step(3)
def loop(w, x):
    if w.depth > 1:
        return -x
    seed, count, length = w.rng.random(), w.rng.randint(0, 9), w.rng.randint(1, 4)
    state = (x, w.any())[: w.rng.randint(1, 2)]

    def body(trip, state):
        inner = Writer(seed, [w.pool[0], *state], w.shape, [*w.offsets, trip], w.depth + 1)
        inner.grow(length)
        new = tuple(inner.pool[-1 - k] for k in range(len(state)))
        return jax.tree.map(jnp.tanh, new) if jnp.issubdtype(x.dtype, jnp.floating) else new

    kind, zero = w.rng.randrange(4), jnp.int32(0)
    if kind == 0:
        state = lax.fori_loop(zero, jnp.int32(count), body, state)
    elif kind == 1:
        state = lax.fori_loop(zero, w.offsets[0] + count, body, state)
    elif kind == 2:
        state = lax.while_loop(
            lambda c: c[0] * c[0] < 3 * count, lambda c: (c[0] + 1, body(*c)), (zero, state)
        )[1]
    else:
        trips = jnp.arange(count + 1, dtype=jnp.int32)
        state, (kept, peaks) = lax.scan(
            lambda s, t: (body(t, s), (s[0], s[-1].max())), state, trips
        )
        w.pool.append(kept[count // 2] - peaks[-1] + kept.max(0))
    w.pool.extend(state[1:])
    return state[0]


def random_program(seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2, 3, 3])
    longest = {1: 300, 2: 45, 3: 19}[rank]
    shape = tuple(
        rng.choice([rng.randint(1, 5), *4 * [rng.randint(6, longest)]]) for _ in "x" * rank
    )
    dtype = rng.choice([np.int32, np.int32, np.int32, np.float32, np.float32, np.uint8, np.int16])
    length, looped = rng.randint(1, 7), rng.random() < 0.3

    def program(a, b, offset):
        writer = Writer(seed, [a, b], shape, [offset])
        if looped:
            writer.pool.append(loop(writer, a))
        writer.grow(length // 3 if looped else length)
        return list(itertools.islice(reversed(writer.pool), 1 + seed % 2))

    arrays = [noise(*shape, seed=seed + k, dtype=dtype) for k in range(2)]
    return program, (*arrays, np.int32(rng.randint(-3, 5)))


def random_target(seed):
    rng = random.Random(seed)
    return Target(
        vector_bytes=rng.choice([16, 32, 32, 64]),
        threads=rng.choice([1, 2, 3, 8]),
        cache=rng.choice([256, 2048, 1 << 20]),
        shared_cache=rng.choice([4096, 1 << 22]),
        small_sweep=rng.choice([0, 0, 0, 4096]),
        task_work=rng.choice([1, 50]),
        shortest_row=rng.choice([2, 8, 1024]),
        fold_block=rng.choice([4, 32, 4096]),
        blocking_from=rng.choice([0, 0, 1 << 30]),
        most_overlap=rng.choice([0.3, 100]),
        streaming_from=rng.choice([0, 1 << 30]),
        most_streams=rng.choice([2, 20]),
    )


def check_machine_code(seed):
    program, args = random_program(seed)
    with scheduled_for(random_target(seed)):
        donated = [(), (), (0,), (0, 1)][seed // 2 % 4][: 1 + seed % 2]
        got = sw.jit(program, fallback=False, donate_argnums=donated)(*map(jnp.array, args))
    try:
        assert_close(got, jax.jit(program)(*args), 1e-3)
    except AssertionError:
        # XLA's fused updates in place sometimes read what they have written. NumPy decides.
        assert_close(got, interpret(read(stablehlo(program, *args)), *args), 1e-3)


def check_loop_nests(seed):
    program, args = random_program(seed)
    function = read(stablehlo(program, *args))
    got = interpret_nests(function, random_target(seed), *args)
    assert_close(got, interpret(function, *args), 1e-3)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    failures = 0
    for seed in range(first, first + count):
        try:
            (check_loop_nests if seed % 5 == 0 else check_machine_code)(seed)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:230], flush=True)
        if seed % 50 == 0:
            jax.clear_caches()
    sys.exit(f"{failures} of {count} failed" if failures else 0)
