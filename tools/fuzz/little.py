"""Steps that change or read a small part of a large array, under guards and moving masks."""

from fuzz.arrays import along, arithmetic, branch, loop, number, periodic_stencil


def updated(w, x):
    """The text of `x` with a small part changed."""
    at = ", ".join(w.pick((w.scalar(), w.scalar(), "1", "2:5", ":9:3", ":")) for _ in x.shape)
    if all(part == ":" for part in at.split(", ")):
        at = w.scalar()
    y, how = w.like(x), w.pick(("set", "set", "max" if x.dtype == "bool_" else "add"))
    part = w.mix(*(f"{z}.at[{at}].get(mode='clip')" for z in (x, y)), x.dtype)
    return f"{x}.at[{at}].{how}({'small' * ('float' in x.dtype)}({part}))"


def condition(w, x):
    forms = f"({w.scalar()}) > 2", f"({w.scalar()}) % 2 == 0", f"{x}.ravel()[3] > 0"
    return w.assign(w.pick(forms), "p")


def small_update(w, x):
    w.let(updated(w, x), x, moved=True)


def guarded_update(w, x):
    p, arms = condition(w, x), [x, x]
    for _ in range(w.between(1, 3)):
        side = w.between(0, 1)
        arms[side] = w.let(updated(w, arms[side]), x, moved=True)
    w.let(f"jnp.where({p}, {arms[0]}, {arms[1]})", x, moved=True)


def split_cotangent(w, x):
    """What the gradient of a guarded update looks like."""
    x, p = w.summable(x), condition(w, x)
    zeros = w.let(f"jnp.zeros_like({x})", x, moved=True)
    taken, left = (
        w.let(f"jnp.where({p}, {a}, {b})", x, moved=True) for a, b in [(x, zeros), (zeros, x)]
    )
    w.let(f"{left} + {w.let(updated(w, taken), x, moved=True)}", x)


def sparse_sum(w, x):
    x = w.summable(x)
    sparse = w.let(f"jnp.zeros_like({x})", x, moved=True)
    for _ in range(w.between(1, 2)):
        at = along(w.axis(x), w.pick((w.scalar(), "2:4", "jnp.array([1, 0, 1])")))
        how = "add" if "array" in at else w.pick(("set", "add"))
        sparse = w.let(f"{sparse}.at[{at}].{how}({x}.at[{at}].get(mode='clip'))", x, moved=True)
    w.let(f"{x} + {sparse}", x, moved=w.chance(0.5) and "float" not in x.dtype)


def periodic_branch(w, x):
    due = f"{w.counters[-1]} % {w.between(4, 6)} == {w.between(0, 3)}"
    w.let(f"lax.cond({due}, lambda: {updated(w, x)}, lambda: {x})", x, moved=True)


def time_levels(w, x):
    """A ring of levels, whose turn follows from the trip, from a carry, or from neither."""
    count, axis = w.between(2, 4), w.pick((0, -1))
    part = w.pick((":", ":", "1:", ":-1", "::2"))

    def at(level):
        return f"{level}, {part}" if axis == 0 else f"{part}, ..., {level}"

    ring = w.assign(f"jnp.stack([{', '.join(str(w.like(x)) for _ in range(count))}], {axis})")
    now = w.pick((f"t % {count}", "s[1]", "s[1]", f"t + {w.scalar()}"))
    old = f"s[0].at[{at(now)}].get(mode='clip')"
    new = f"s[0].at[{at(f'({now} + 1) % {count}')}].set(jnp.roll({old}, 1, {w.axis(x)}))"
    new += w.pick(("", f".at[{at(now)}].max({x}[{part}])"))
    turn = w.pick((f"(s[1] + 1) % {count}", "1 - s[1]", "s[1] + 1"))
    stop = w.pick((w.between(1, 11), f"({w.scalar()}) % 12"))
    trips = f"jnp.int32(0), jnp.int32({stop}), lambda t, s: ({new}, {turn})"
    ring = w.assign(f"lax.fori_loop({trips}, ({ring}, jnp.int32(0)))[0]")
    w.let(f"jnp.take({ring}, {w.scalar()}, {axis}, mode='clip')", x, moved=True)


def moving_mask(w, x):
    def bound():
        at = f"lax.broadcasted_iota(jnp.int32, {x}.shape, {w.axis(x)})"
        return f"({at} {w.pick(('<', '<=', '>', '>=', '=='))} {w.pick((1, 1, 7))} * ({w.scalar()}))"

    return w.assign(" & ".join(bound() for _ in range(w.between(1, 3))), "m")


def masked_update(w, x):
    mask, y = moving_mask(w, x), w.like(x)
    if w.chance(0.5):
        periodic_stencil(w, y)
        y = w.like(x, w.scope[-1])
    forms = [f"jnp.where({mask}, {y}, {x})", f"jnp.where({mask}, {x}, {y})"]
    forms += [f"{x} + jnp.where({mask}, {y}, 0)"] * ("int" in x.dtype)
    w.let(w.pick(forms), x, moved=True)


def masked_reduction(w, x):
    x = w.summable(x)
    mask, y, axis = moving_mask(w, x), w.like(x), w.pick((None, w.axis(x), w.axis(x)))
    forms = "jnp.where({0}, {1}, 0)", "jnp.where({0}, {1}, 0) * jnp.where({0}, {2}, 0)"
    masked = w.pick((*forms, "jnp.where({0}, {1}, 0) * {2}")).format(mask, x, y)
    w.let(f"{x} + ({masked}).sum({axis}, dtype=jnp.{x.dtype}, keepdims=True)", x)


LITTLE = {arithmetic: 1, number: 1, periodic_stencil: 1, branch: 2, loop: 6} | dict.fromkeys(
    (
        *(small_update, guarded_update, split_cotangent, sparse_sum),
        *(periodic_branch, time_levels, masked_update, masked_reduction),
    ),
    3,
)
