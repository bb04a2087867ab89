"""Gathers whose lanes read near each other, or nearly do."""

from fuzz.arrays import aimed_program


def _indices(w, x, size):
    """Integers like `x` that data decides, but that mostly follow a line along each row."""
    slope, spread = w.pick((0, 0.2, 1, 1, -1, 2, 2.1, 5)), w.pick((1, 1, 2, 3, 17, 1000))
    line = f"(jnp.arange({x.shape[-1]}) * {slope}).astype(jnp.int32)"
    start = w.pick((-5, 0, size // 2, size - 20))
    at = f"{line} + {start} + offset + jnp.nan_to_num({x}).astype(jnp.int32) % {spread}"
    return w.assign(w.pick(("{0}", "({0}) % {1}", "jnp.clip({0}, 0, {1})")).format(at, size), "i")


def looked_up(w, x):
    x = w.summable(x)
    size = w.pick((w.between(1, 70), w.between(1, 300), w.between(30, 1500)))
    shape = (*w.pick(((), (), (3,))), size, *w.pick(((), (), (2,), (3,))))
    table = w.assign(f"lax.optimization_barrier(jnp.resize({x}, {shape}) + 1)", "t")
    row = w.pick(("1, ", f"(jnp.arange({len(x.shape)})[0] + offset) % 3, ", "{i} % 3, "))
    at, other = (_indices(w, x, size) for _ in range(2))
    places = [f"{at} + {k}" for k in w.random.sample(range(-1, 3), w.between(1, 4))]
    places += [other] if w.chance(0.2) else []
    reads = []
    for weight, place in enumerate(places, 1):
        before = row.format(i=at) if shape[0] != size else ""
        after = f", {w.between(0, shape[-1] - 1)}" if len(shape) > 1 + bool(before) else ""
        reads.append(f"{weight} * {table}[{before}{place}{after}]")
    if w.chance(0.3):  # One read is the index of another, as in a forest of pointers.
        links = w.assign(f"jnp.nan_to_num({table}).astype(jnp.int32).ravel()", "t")
        reads.append(f"({links}[{at}] - {links}[{links}[{at}]]).astype({x}.dtype)")
    total = " + ".join(reads)
    w.let(w.pick(("{0}", "{0}", "({0}).max(-1, keepdims=True) + {1}")).format(total, x), x)


def permuted(w, x):
    """A constant list of indices, along either axis or as a loop's order."""
    x, axis = w.summable(x), w.between(0, 1)
    count = x.shape[axis]
    order = f"jnp.array({[w.between(0, count - 1) for _ in range(count)]})"
    trip = f"lambda t, y: y.at[{':, ' * axis}{order}[t]].max(y.take(t, {axis}))"
    read = f"lambda t, y: y.at[{':, ' * axis}t].max(y[{':, ' * axis}{order}[t]] - 1)"
    forms = (
        f"lax.fori_loop(0, {count}, {read}, {x})",
        f"jnp.take({x}, {order}, {axis}) + {x}",
        f"lax.fori_loop(0, {count}, {trip}, {x})",
    )
    w.let(w.pick(forms), x)


def random_lookups(seed):
    return aimed_program(seed, [*3 * [looked_up], permuted], (1, 24), (8, 100), most_steps=1)
