"""Simple programs, called in every way: as pieces of JAX's control flow, transformed, under flags.

`program` takes the `jit` to use, so that the same source runs on Stridewise and on JAX alone.
"""

import contextlib
import functools
import random
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import stridewise as sw
from fuzz.paths import InvalidProgramError, WrongResultError, load, require_same
from fuzz.writer import Writer
from stridewise.backend.cpu import LARGE_RESULT
from stridewise.xla.cpu_calls import LONG_LOOP, LONG_PASS

WIDTH = 256
# Bytes of one array at which something changes: a region pays for a call; a call runs in the
# background; a result gets huge pages, or recycled ones; malloc maps each block afresh.
THRESHOLDS = 256 << 10, LONG_LOOP // 4, LARGE_RESULT, 2 * LARGE_RESULT, LONG_PASS // 4, 32 << 20

MIXES = (
    "{0} + jnp.roll({1}, 1, 0)",
    "{0}[::-1] - {1}",
    "2 * {0} - jnp.roll({0}, -1, 1)",
    "{0} * ({1} > 0)",
    "{0}.at[1].set({1}[0])",
    "jnp.where({0} > {1}, {0}, {1} + 1)",
    "lax.optimization_barrier({0}) + {1}",
)
FOREIGN = "{0} + jnp.roll({1}, 1, 1) + lax.sort(jnp.nan_to_num({0}[:1]))", "{0}"
CONTROLS = (
    "{step}(s)",
    "{step}({step}(s))",
    "jax.tree.map(jnp.add, {step}(s), {step}(s))",
    "lax.fori_loop(0, 3, lambda _, s: {step}(s), s)",
    "lax.scan(lambda s, _: ({step}(s), None), s, length=2, unroll={unroll})[0]",
    "lax.cond({test}(s), {step}, lambda s: s, s)",
    "lax.switch(s[{k}] % 3, [{step}, lambda s: s, {step}], s)",
    "jax.checkpoint({step})(s)",
)
LOOPS = (  # which reverse mode cannot take
    *3 * ["lax.while_loop({test}, {step}, s)"],
    "lax.while_loop({test}, lambda s: lax.while_loop({test}, {step}, s), s)",
    "lax.fori_loop(0, s[{k}] % 2 + 1, lambda _, s: {step}(s), s)",
)
AHEAD_OF_TIME = ".lower(a, b).compile()"  # which cannot be done inside a jit
TRANSFORMS = (
    "run(a, b)",
    "jax.jit(run)(a, b)",
    "jit(run)(a, b)",
    f"jit(run){AHEAD_OF_TIME}(a, b)",
    "jit(run, donate_argnums=(0, 1))(a + 0, b + 0)",
    "jax.vmap(run, (0, None))(jnp.stack([a, b]), b)",
    "jax.jvp(run, (a, b), (jnp.ones_like(a), -jnp.ones_like(b)))",
)
REVERSED = (
    "jax.vjp(run, a, b)[1]([jnp.ones_like(a), jnp.ones_like(b)])",
    "jax.jit(jax.grad(lambda a: jax.checkpoint(run)(a, b)[0][1, 1]))(a)",
)
FLAGS = (
    "jax.enable_x64(True)",
    "jax.check_tracer_leaks(True)",
    "jax.enable_checks(True)",
    "jax.default_device(jax.devices()[0])",
    "jax.default_matmul_precision('bfloat16')",
    "jax.numpy_rank_promotion('raise')",
    "jax.transfer_guard_device_to_host('disallow_explicit')",
)
FINITE_FLAGS = "jax.debug_nans(True)", "jax.debug_infs(True)"


def _piece(w, k, mixes, controls):
    """One jitted step on a state `s`, whose item `k` is a counter, inside some control flow."""
    arrays = [f"s[{n}]" for n in range(3) if n != k]
    mixed = iter(f"small({w.pick(mixes).format(*pair)})" for pair in (arrays, arrays[::-1]))
    items = ", ".join(f"s[{k}] + 1" if n == k else next(mixed) for n in range(3))
    step = w.assign(f"jit(lambda s: ({items}))", "step")
    test = w.assign(f"{w.pick(('jit', ''))}(lambda s: s[{k}] < {len(w.lines)})", "test")
    call = w.pick(controls).format(step=step, test=test, k=k, unroll=w.between(1, 2))
    w.line(f"s = {call}")


def random_calls(seed, *, large=False):
    w = Writer(seed)
    k, backwards, extreme = w.between(0, 2), w.chance(0.25), w.chance(0.4)
    mixes = MIXES + FOREIGN * w.chance(0.3)
    with w.nested("def run(a, b):"):
        state = ["a", "b"]
        state.insert(k, "jnp.int32(0)")
        w.line(f"s = ({', '.join(state)})")
        for _ in range(1 if large else w.between(1, 2)):
            _piece(w, k, mixes, CONTROLS if backwards else CONTROLS + LOOPS)
        w.line(f"return [{', '.join(f's[{n}]' for n in range(3) if n != k)}]")
    w.line(f"return {w.pick(REVERSED if backwards else TRANSFORMS)}")
    rows = w.pick(THRESHOLDS) // (4 * WIDTH) + w.between(-1, 1) if large else w.between(2, 9)
    flags = w.random.sample(FLAGS + FINITE_FLAGS * (not extreme), w.between(0, 2))
    arrays = ", ".join(f"data(({rows}, {WIDTH}), 'float32', {n}, {extreme})" for n in range(2))
    settings = f"arrays = [{arrays}]\nflags = lambda: [{', '.join(flags)}]\n"
    return w.function("program(jit, a, b)") + settings


def _run(names, jit):
    arrays = jax.device_put(names["arrays"])
    with contextlib.ExitStack() as stack:
        for flag in names["flags"]():
            stack.enter_context(flag)
        return jax.block_until_ready(jax.tree.leaves(names["program"](jit, *arrays)))


def _wanted(names):
    try:
        return _run(names, jax.jit)
    except Exception as error:
        raise InvalidProgramError(f"{type(error).__name__}: {error}") from error


def by_any_way_in(source, seed):
    """Without a sort nothing may fall back, so all that is jitted runs as our code."""
    names, fallback = load(source), "lax.sort" in source
    wanted, jit = _wanted(names), functools.partial(sw.jit, fallback=fallback)
    way = random.Random(seed).choice(("pieces", "pieces", "replaced", "installed"))
    with contextlib.ExitStack() as stack:
        if way == "installed":
            stack.enter_context(sw.install(fallback=fallback))
        elif way == "replaced":
            stack.enter_context(mock.patch.object(jax, "jit", jit))
        require_same(_run(names, jit if way == "pieces" else jax.jit), wanted)


def under_signals(source, seed):
    """Interrupts come at random moments. Each must arrive, and no answer may be a stale one."""
    names, rng, raised = load(source.replace(AHEAD_OF_TIME, "")), random.Random(seed), []
    outer, inner = rng.sample((sw.jit, jax.jit), 2)
    ours = outer(functools.partial(names["program"], inner))
    inputs = [[jnp.asarray(x) for x in names["arrays"][::step]] for step in (1, -1)]
    wanted = [jax.tree.leaves(names["program"](jax.jit, *pair)) for pair in inputs]
    ours(*inputs[0])

    def interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for call in range(12):
            raised.clear()
            results = None
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5, -0.5))
                results = [*map(np.asarray, jax.tree.leaves(ours(*inputs[call % 2])))]
                signal.setitimer(signal.ITIMER_REAL, 0)
                if raised:
                    raise WrongResultError(f"call {call} swallowed an interrupt")
            if results:
                require_same(results, wanted[call % 2])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
