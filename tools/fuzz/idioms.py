"""Idioms that one rule or pass is written for, and that a web of random steps seldom spells.

Each is drawn with its near misses. One idiom makes a whole program, so that it is quick to check.
"""

from fuzz import carries, induction, lists, regions
from fuzz.arrays import aimed_program
from fuzz.carries import smoothed, with_numbers


def time_levels(w, x):
    """Updates of one level of a few, which only run time knows."""
    levels = w.assign(f"jnp.stack([{x}, -{x}, {x}[::-1]][:{w.between(2, 3)}], -1)")
    for _ in range(w.between(1, 2)):
        margin = f"{w.between(0, 1)}:, {w.between(0, 1)}:-1"
        old, new = (f"{levels}{at}[{margin}, {w.scalar()}]" for at in ("", ".at"))
        levels = w.assign(f"{new}.{w.pick(('add', 'add', 'max'))}({old} + 1)")
    w.let(f"folded({levels}, {x}.shape)", x, dtype="int32")


def column_totals(w, x):
    """Totals over many rows that are too short for vectors."""
    rows = w.fitted(x, (w.between(64, 300), w.between(5, 8)))
    w.let(w.fitted(f"{rows}.{w.pick(('sum', 'max', 'argmin'))}(0)", f"{x}.shape"), x, dtype="int32")


def largest_few(w, x):
    x = w.cast(x, "int32")
    found = f"lax.top_k({x}.T.T, {w.between(1, x.shape[1])})[{w.between(0, 1)}]"
    w.let(w.fitted(found, f"{x}.shape"), x)


def one_of_few(w, x):
    """Each row updates one of its few places, which may be outside it."""
    update = f"row[:4].at[jnp.int32(row[-1]) % 6 - 1].{w.pick(('set', 'add'))}(row[0])"
    w.let(w.fitted(f"jax.vmap(lambda row: {update})(jnp.nan_to_num({x}))", f"{x}.shape"), x)


def read_back(w, x):
    """Windows are stored at fixed places, and then a slice reads in them, across them or beside."""
    stack, rows = w.assign(f"jnp.stack([{x}] * 20)"), [w.between(0, 3) for _ in range(3)]
    for k, row in enumerate(rows):
        new, method = f"jnp.roll({x}, {k + 1})", w.pick(("set", "set", "max"))
        window = (
            f"lax.dynamic_update_slice({stack}, {new}[None, 1:], ({row}, {w.between(0, 2)}, 0))"
        )
        stack = w.assign(w.pick((f"{stack}.at[{row}].{method}({new})",) * 2 + (window,)))
    row = w.pick(rows)
    part = f"{stack}[{row}:{row + w.pick((1, 1, 2))}, {w.between(0, 1)}::{w.between(1, 2)}]"
    w.let(w.fitted(part, f"{x}.shape"), x)


def scalar_branch(w, x):
    """A branch between scalars, in a loop over large arrays."""
    x = w.cast(x, "int32")
    arms = [f"lambda: {w.pick(('k + 1', '2 * k', 't', 'k', '5 - k'))}" for _ in range(3)]
    branches = (
        f"lax.cond(t % {w.between(2, 4)} < k % 3, {arms[0]}, {arms[1]})",
        f"lax.switch(k % 5 - 1, [{', '.join(arms)}])",
    )
    with w.nested(f"def {(name := w.fresh('body'))}(t, state):"):
        w.line("t, (u, k) = jnp.int32(t), state")
        w.line(f"return k + {smoothed(w, x)}, {w.pick(branches)}")
    start = f"({x}, jnp.int32(offset))"
    end = w.assign(f"lax.fori_loop(0, {w.pick((9, 'offset % 8'))}, {name}, {start})")
    with_numbers(w, x, f"{end}[0]", [f"{end}[1]"])


def substeps(w, x):
    x = w.cast(x, "int32")
    inner = f"lax.fori_loop(0, {w.between(2, 5)}, lambda k, u: k + {smoothed(w, x)}, u)"
    w.let(f"lax.fori_loop(0, {w.pick((6, 'offset % 7'))}, lambda t, u: t + {inner}, {x})", x)


def guarded_row(w, x):
    update = f"u.at[t % {w.between(2, 9)}].{w.pick(('set', 'max'))}(u[{w.scalar()}])"
    arms = ", ".join(w.random.sample((update, "u"), 2))
    step = f"jnp.where({w.pick(('t % 3 > 0', 'u[1, t] > 0', 'offset > t'))}, {arms})"
    w.let(f"lax.fori_loop(0, {w.between(5, 9)}, lambda t, u: {step}, {x})", x)


def random_staged_idiom(seed):
    """For these, staging has a method of its own, so they have to be compiled."""
    steps = [time_levels, column_totals, column_totals, *2 * [lists.promised], lists.checkerboard]
    return aimed_program(seed, [*steps, lists.many_parts], (4, 20), (4, 24), most_steps=1)


def small_matrices(w, x):
    """Points times a batch of small matrices, with the result's axes in any order."""
    x = w.summable(x)
    points = w.assign(f"jnp.stack([{x}, jnp.roll({x}, 1)], {(axis := w.between(0, 2))})")
    matrices = f"{x}[:2, :4].reshape(2, 2, 2)"
    numbers = f"((({axis},), ({w.between(0, 2)},)), ((), ()))"
    order = w.pick(((2, 3, 0, 1), (2, 3, 0, 1), (3, 2, 0, 1), (2, 3, 1, 0)))
    product = f"lax.dot_general({points}, {matrices}, {numbers}).transpose({order})"
    w.let(w.fitted(f"{product}[1, 0]", f"{x}.shape"), x)


def random_idiom(seed):
    if seed % 3 == 0:  # Loops are rewritten only if their arrays exceed the nearest cache.
        steps = [scalar_branch, substeps, guarded_row, induction.ring, regions.saved_masks]
        steps.append(small_matrices)
        return aimed_program(seed, steps, (91, 94), (91, 94), most_steps=1)
    steps = [carries.twice, carries.unrolled, carries.each_to_its_end, largest_few, one_of_few]
    steps += read_back, lists.fields_first, lists.joined, *3 * [lists.complex_updates]
    return aimed_program(seed, steps, (4, 20), (4, 24), most_steps=1)
