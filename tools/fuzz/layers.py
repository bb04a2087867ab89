"""Slabs of a grid, point sources, probes, solvers' loops, and reductions of short axes."""

from fuzz.arrays import aimed_program, along, interior_stencil, loop, periodic_stencil
from fuzz.little import condition
from fuzz.mutation import Choices
from fuzz.regions import place

_SLABS = "-3:", "-4:", ":3", "2:6", "-7:-2", "5:6", "1:", "2:-1", "-6::2"


def _slab(w, x):
    return ", ".join(w.pick(_SLABS) if w.chance(0.6) else ":" for _ in x.shape)


def _costly(w, x, a, b):
    """A value that is worth keeping as a stage."""
    mixed = w.mix(f"({w.mix(a, b, x.dtype)})", f"({w.mix(b, a, x.dtype)})", x.dtype)
    return w.assign(f"small({mixed})" if "float" in x.dtype else mixed)


def layer(w, x):
    x = w.summable(x)
    at, axis = _slab(w, x), w.axis(x)
    grid = _costly(w, x, x, w.pick((w.like(x), f"jnp.roll({x}, 1, {axis})")))
    part = _costly(w, x, f"{grid}[{at}]", f"{w.like(x)}[{at}]")
    moved = w.pick(("jnp.roll({}, 1, {})", "jnp.flip({}, {})", "{}.max({}, keepdims=True)", "{}"))
    other = _costly(w, x, part, moved.format(part, axis))
    forms = (
        f"{grid}.at[{at}].add({other} - {part})",
        f"{grid}.at[{at}].set({other}) + {x}.at[{at}].set({part})",
        f"{grid} + {w.fitted(other, f'{x}.shape')} - {w.fitted(part, f'{x}.shape')}",
        f"{grid}.at[{at}].add({part}) + {other}.max()",
    )
    w.let(w.pick(forms), x)


def source(w, x):
    """A few elements change between two formulas, at a place that may lie outside the grid."""
    x = w.summable(x)
    grid, listed = _costly(w, x, x, w.like(x)), f"{x}[{along(len(x.shape) - 1, 0)}]"
    at = [w.pick((place(w, x), f"{place(w, x)} - 2", str(w.between(1, 7)))) for _ in x.shape]
    if len(x.shape) > 2 and w.chance(0.6):  # Each member of a batch has a place of its own.
        at[0] = f"jnp.arange({x}.shape[0] + {w.pick((0, 0, -2, 1))})"
        at[w.pick((1, 2))] = f"{listed}[:, 1].astype(jnp.int32).take({at[0]}, mode='clip') * 3"
    how, mode = w.pick(("add", "set", "max", "multiply")), w.pick(("drop", "clip"))
    patch = f"{w.like(x)}[{', '.join(f':{w.between(1, 2)}' for _ in x.shape)}]"
    starts = ", ".join(f"jnp.int32({place(w, x)})" for _ in x.shape)
    forms = (
        *2 * [f"{grid}.at[{', '.join(at)}].{how}(2, mode={mode!r})"],
        f"lax.dynamic_update_slice({grid}, {patch}, [{starts}])",
    )
    new = w.assign(w.pick(forms))
    w.let(w.mix(new, f"jnp.roll({new}, 1, {w.axis(x)})", x.dtype), x)


def solver(w, x):
    """A loop whose arrays wait for a sum, with coefficients that are made of one array."""
    x = w.cast(x, "int32")
    k = w.pick((w.like(x), _costly(w, x, x, w.like(x))))
    forms = "{0} + jnp.roll({0}, 1, {1})", "{0} * 2 - 1", "{0}.at[{2}].set(3) - {0}", "{0}"
    east, south = (w.assign(w.pick(forms).format(k, w.axis(x), _slab(w, x))) for _ in range(2))
    read = w.pick(("s[1]", f"jnp.roll(s[1], 1, {w.axis(x)})", "s[0]"))
    rate = f"({east} * {read}).sum(dtype=jnp.int32) % 3"
    new = f"(s[0] + {rate} * s[1], {w.pick(('s[1]', read))} - {rate} * {south}, s[2] + 1)"
    start, trips = f"({x}, {w.pick((k, x, w.like(x)))}, 0)", f"({w.scalar()}) % 4"
    loops = (
        f"lax.fori_loop(0, {trips}, lambda _, s: {new}, {start})",
        f"lax.while_loop(lambda s: (s[2] < {trips}) & (s[0].max() != 7), lambda s: {new}, {start})",
    )
    ended = w.assign(w.pick(loops))
    w.let(w.pick((f"{ended}[0] ^ {ended}[1]", f"{ended}[0]", f"{ended}[1]")), x)


def stacked(w, x):
    x = w.summable(x)
    grid = _costly(w, x, x, w.like(x))
    taps = (
        f"jnp.roll({w.pick((grid, grid, x))}, {k}, {w.axis(x)})" for k in range(w.between(5, 9))
    )
    axis, how = w.pick((0, 0, -1)), w.pick(("max({})", "min({})", "argmax({})", "sum({})"))
    total = f"abs(jnp.stack([{', '.join(taps)}], {axis})).{how.format(axis)}"
    w.let(f"{total}.astype({x}.dtype)", x)


def short_axes(w, x):
    """A reduction over neighbouring axes, which may be taken as one row."""
    x = w.summable(x)
    grid, every = w.pick((x, _costly(w, x, x, w.like(x)))), tuple(range(len(x.shape)))
    axes = w.pick((every[-2:], every[:2], None))
    total = f"{grid}.{w.pick(('max', 'min'))}({axes}, keepdims=True)"
    w.let(f"{x} - {w.pick((total, total, f'{grid}.argmax()'))}.astype({x}.dtype)", x)


def halves(w, x):
    x = w.summable(x)
    axis, cut, grid = w.axis(x), w.between(1, 7), _costly(w, x, x, w.like(x))
    ends = (f"[{along(axis, end)}]" for end in (f":{cut}", f"{cut}:"))
    parts = [_costly(w, x, f"{grid}{end}", f"{x}{end}") for end in ends]
    joined = [f"jnp.concatenate([{', '.join(parts[::way])}], {axis})" for way in (1, -1)]
    w.let(f"{joined[0]} - jnp.roll({w.pick(joined)}, {w.between(0, 1)}, {axis})", x)


def probe(w, x):
    x = w.cast(x, "float32") if w.chance(0.7) else w.summable(x)  # Integers are stored whole.
    grid = _costly(w, x, x, w.like(x))
    seen = w.pick(("{0}[{1}]", "({0} * 2)[{1}]", "({0} - {3})[{1}][..., -1:]", "{0}[{2}]"))
    first, second = (seen.format(grid, _slab(w, x), _slab(w, x), x) for _ in range(2))
    total, other = (f"{text}.sum(dtype={x}.dtype)" for text in (first, second))
    trip = f"lambda t, s: s + jnp.where({first} > t, 1, 0).sum(dtype={x}.dtype)"
    forms = (
        f"lax.cond({condition(w, x)}, lambda: {total}, lambda: {w.pick((other, f'{x}.min()'))})",
        f"lax.fori_loop(0, ({w.scalar()}) % 5, {trip}, {x}.min())",
    )
    w.let(f"{w.pick((x, grid))} + {w.pick(forms)}", x)


STEPS = [
    loop,
    *4 * [layer],
    *3 * [source],
    halves,
    *2 * [stacked],
    short_axes,
    *2 * [solver],
    *2 * [probe],
    interior_stencil,
    periodic_stencil,
]
EXTENTS = [(40, 300)], [(20, 70), (20, 90)], [(40, 70), (8, 12)], [(8, 12), (8, 40), (8, 40)]


def random_sources(seed):
    """A source's rows get the general code only if they are few among many, so grids are tall."""
    extents = [(70, 140), (16, 40)], [(3, 6), (66, 90), (8, 20)]
    return aimed_program(seed, [*4 * [source], periodic_stencil, loop], *extents[seed % 2])


def _halos(seed):
    """Stencils on three axes, whose tiles read rows that no nest of theirs computes."""
    steps = [*3 * [interior_stencil], periodic_stencil, layer]
    return aimed_program(seed, steps, (6, 12), (20, 40), (16, 40), most_steps=3)


def random_solvers(seed):
    """Two carries start from an argument, which may be donated to either of their results."""
    rng = Choices(seed)
    rate = rng.choice(("x.sum() % 3", "x[3, 4]", "1"))
    reads = "r", "jnp.roll(r, 1, 0)", "r[::-1]", "r.at[2:-2].add(x[4:])"
    return f"""def program(a, b, offset):
    def step(_, state):
        x, r = state
        x = x * 3 + {rng.choice(("1", "b", "r"))}
        return x, {rng.choice(reads)} + {rate}
    start = {rng.choice(("a, a", "a, a", "a, b", "b, a", "a + b, a"))}
    return lax.fori_loop(0, {rng.choice(("offset % 4", "1", "2", "5"))}, step, start)
shape = {rng.randint(8, 40), rng.randint(9, 70)}
arrays = [data(shape, 'int32', 0, False), data(shape, 'int32', 1, False)]
offsets = [0, 1, 2, 3]
"""


def random_layers(seed):
    if seed % 7 == 6:
        return _halos(seed)
    return aimed_program(seed, STEPS, *EXTENTS[seed % len(EXTENTS)], most_steps=3)
