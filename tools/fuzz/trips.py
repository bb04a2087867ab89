"""Loops whose trips are independent or only add up, and loops that just fail to be."""

import random
from unittest import mock

from fuzz import paths
from fuzz.arrays import STEPS, aimed_program, along, changed
from stridewise.schedule.distribution import TripPrices
from stridewise.transform.batches import loop_batches
from stridewise.transform.loops import distribution


def _computed(w, row):
    """A value like the row, made from it by any steps at all."""
    own, w.steps = w.steps, w.random.choices([*STEPS], STEPS.values(), k=3)
    w.scope.append(row)
    w.grow(w.between(0, 2))
    w.steps = own
    return w.like(row, w.scope[-1])


def mapped(w, x):
    name = w.fresh("body")
    with w.nested(f"def {name}(_, {name}_0):"):
        row = x._replace(name=f"{name}_0", shape=x.shape[1:])
        own = w.assign(f"jnp.nan_to_num({row}.ravel()[0]).astype(jnp.int32)", "n")
        w.counters.append(own)
        w.line(f"return None, {_computed(w, row)}")
    w.let(f"lax.scan({name}, None, {x}, reverse={w.chance(0.3)})[1]", x, moved=True)


def _place(w, trip, extent, width):
    """Mostly an index that gives each trip a row of its own."""
    forms = 6 * ["{w} * {t}"] + 2 * ["{n} - {w} - {w} * {t}", "{w} * {t} + 1"]
    forms += "{w} * {t} - 1", "{t}", "{t} // 2", "2 * {w} * {t}", "{t} + offset", "{t} % 3"
    return w.pick(forms).format(t=trip, n=extent, w=width)


def in_rows(w, x):
    """Each trip reads and updates windows of the carry, perhaps in an inner loop or a branch."""
    name, trip, axis = w.fresh("body"), w.fresh("trip"), w.axis(x)
    extent = x.shape[axis]
    width = min(extent, w.pick((1, 1, 1, 2, 3)))
    with w.nested(f"def {name}({trip}, y):", f"jnp.int32({trip})"):
        at = _place(w, f"jnp.int32({trip})", extent, width)
        source = w.pick(("y", "y", x))
        other = at if w.chance(0.7) else _place(w, f"jnp.int32({trip})", extent, width)
        window = f"lax.dynamic_slice_in_dim({source}, {other}, {width}, {axis})"
        new = _computed(w, w.let(window, x, shape=changed(x.shape, axis, width), moved=True))
        one = f"{new}[{along(axis, 0)}]"
        forms = 3 * [f"lax.dynamic_update_slice_in_dim(y, {new}, {at}, {axis})"]
        forms += (f"y.at[{along(axis, at)}].{how}({one})" for how in ("set", "add", "max"))
        update = w.pick(forms)
        element = ", ".join(at if k == axis else "j" for k in range(len(x.shape)))
        before = ", ".join(at if k == axis else "j - 1" for k in range(len(x.shape)))
        before = before if w.chance(0.8) else "j, " * len(x.shape)
        along_row = f"lambda j, y: y.at[{element}].min(y[{before}])"
        forms = [update, update, f"lax.fori_loop(0, 14, {along_row}, {update})"]
        decider = w.pick((f"{new}.max()", "offset"))
        forms.append(f"lax.cond({decider} > 2, lambda: {update}, lambda: y)")
        w.line(f"return {w.pick(forms)}")
    count = extent // width + w.pick((0, 0, 0, -1, -1, 1))
    w.let(f"lax.fori_loop(0, {count}, {name}, {w.like(x)})", x, moved=True)


def totals(w, x):
    x, name, trip = w.summable(x), w.fresh("body"), w.fresh("trip")
    with w.nested(f"def {name}({trip}, y):", f"jnp.int32({trip})"):
        row = w.let(f"{x}[{_place(w, trip, x.shape[0], 1)}]", x, shape=x.shape[1:], moved=True)
        new = _computed(w, row)
        places = w.pick((f"{new}.astype(jnp.int32)", f"jnp.arange(len(y)) // 2 + {w.scalar()}"))
        forms = ["y + {}", "y - {}", "{} + y", "jnp.maximum(y, {})", "jnp.minimum({}, y)", "{} - y"]
        forms += ["y ^ {}", "y & {}", "y * {}"] if "int" in x.dtype else []
        forms += (f"y.at[{places}].{how}({{}})" for how in ("add", "add", "max"))
        form = w.pick(forms)
        for _ in range(w.between(1, 2)):
            step = (form if w.chance(0.8) else w.pick(forms)).format(w.pick((new, row)))
            around = "{}", "{}", "{}", f"jnp.where({row} > 0, {{}}, y)"
            around += (f"lax.cond({row}[0] > 0, lambda: y, lambda: {{}})",)
            around += (f"lax.fori_loop(0, {w.between(0, 14)}, lambda _, y: {{}}, y)",)
            w.line(f"y = {w.pick(around).format(step)}")
        w.line("return y")
    total = f"lax.fori_loop(0, {w.between(0, x.shape[0] + 1)}, {name}, {x}[-1])"
    w.let(f"jnp.broadcast_to({total}, {x}.shape)", x, moved=True)


def each_its_own_way(w, x):
    """The trips take different arms, or go round an inner loop a different number of times."""
    x = w.cast(x, "int32")
    step = w.pick(
        ("c // 2", "lax.switch(c % 5 - 1, [lambda: c - 9, lambda: c // 3, lambda: 0 * c])")
    )
    loop = f"lax.while_loop(lambda c: c > 3, lambda c: {step}, v % 500)"
    body = w.pick((loop, f"lax.while_loop(lambda v: v > 2, lambda v: {loop} + v // 9 - 3, v % 99)"))
    w.let(f"lax.map(lambda v: {body}, {x}[:, 0])[:, None] + {x}", x)


def recurrences(w, x):
    """Carries that feed each other in any pattern, with work before, between and after them."""
    x, name, count = w.summable(x), w.fresh("body"), w.between(1, 4)
    row = x._replace(name=f"{name}_x", shape=x.shape[1:])
    with w.nested(f"def {name}({name}_c, {row}):"):
        rows = [row, *(row._replace(name=f"{name}_c[{k}]") for k in range(count))]
        new = []
        for old in rows[1:]:
            rows.append(term := _computed(w, w.pick(rows)))
            forms = "{0} + {1}", "{0} + {1}", "{1} - {0}", "jnp.maximum({0}, {1})", "{1}"
            new.append(w.pick(forms).format(old, f"jnp.clip({term}, -9, 9)"))
        w.line(f"return [{', '.join(new)}], {_computed(w, w.pick(rows))}")
    scan = f"lax.scan({name}, {count} * [{x}[0]], {x}, reverse={w.chance(0.3)})"
    both = w.assign(scan, "s")
    w.let(f"jnp.concatenate([jnp.stack({both}[0]), {both}[1]])[:len({x})] + {both}[1]", x)


def outer_products(w, x):
    """A total of products of the state, as in the gradient of a recurrent network's weights."""
    x, name = w.summable(x), w.fresh("body")
    with w.nested(f"def {name}(c, row):"):
        w.line("h = jnp.clip(row - c[0], -9, 9)")
        product = (
            f"lax.dot_general(h, jnp.clip(row, -9, 9), (((), ()), ((), ()))){w.pick(('', '.T'))}"
        )
        w.line(f"return (h, c[1] {w.pick('++-')} {product}), h")
    first = f"({x}[0], jnp.zeros(2 * {x}[0].shape, {x}.dtype))"
    both = w.assign(f"lax.scan({name}, {first}, {x}, reverse={w.chance(0.3)})", "s")
    w.let(f"{both}[1] + {both}[0][1][-1]", x)


def many_stacks(w, x):
    """A chain of scalars, each of which is stacked, as the residuals of a gradient are."""
    x, name, count = w.summable(x), w.fresh("body"), w.pick((13, 14, 20, 70))
    with w.nested(f"def {name}(c, v):"):
        w.line("c = [v := jnp.clip(v - old, -9, 9) for old in c]")
        w.line("return c, c")
    scan = f"lax.scan({name}, {count} * [{x}[0, 0]], {x}[:, 0], reverse={w.chance(0.3)})"
    w.let(f"sum({scan}[1])[:, None] + {x}", x)


def shared_sums(w, x):
    """Multiply-adds and sums that are needed both on a recurrence and off it."""
    x, name = w.cast(w.summable(x), "float32"), w.fresh("body")
    with w.nested(f"def {name}(c, row):"):
        factor = f"({x}[0] * {x}[-1] + 1).clip(-3, 3)"
        w.line(f"u = {w.pick((*3 * ['3 * c + row'], 'row.sum() + c', f'{factor} * row'))}")
        w.line("top = jnp.clip(jnp.maximum(c - 1, u), -9, 9)")
        w.line("return top, jnp.floor(1.37 * jnp.sin(jnp.clip((top - u) * c, -9, 9)) + 0.171)")
    w.let(f"lax.scan({name}, {x}[0], {x})[1]", x)


def random_recurrences(seed):
    steps = [*6 * [recurrences], outer_products, many_stacks, shared_sums]
    return aimed_program(seed, steps, (2, 40), (1, 6), most_steps=1)


def random_trips(seed):
    steps = [mapped, mapped, in_rows, in_rows, totals, totals, each_its_own_way]
    return aimed_program(seed, steps, (2, 40), (1, 20), most_steps=1)


def _in_small_strips(path):
    """These arrays are too small to need strips, so half of the programs get a tiny limit."""

    def check(source, seed):
        limit = random.Random(seed).choice((200, 800, *2 * [loop_batches.LARGEST_STRIP]))
        with mock.patch.multiple(loop_batches, LARGEST_STRIP=limit, FEWEST_BATCHED=2):
            path(source, seed)

    return check


def _distributed(path):
    """Stacks are made all but free, so that most loops with any work to move are distributed."""

    def check(source, seed):
        limit = random.Random(seed).choice((100, 400, *2 * [distribution.LARGEST_STRIP]))
        stacking = random.Random(seed).choice((1e-12, 1e-10, 1e-9))
        prices = {"stacking": lambda *_: stacking, "repays": lambda _, saving, *__: saving > 0}
        with (
            mock.patch.multiple(distribution, LARGEST_STRIP=limit, FEWEST_BATCHED=2),
            mock.patch.multiple(TripPrices, **prices),
        ):
            path(source, seed)

    return check


distributed_through_passes = _distributed(paths.through_passes)
distributed_on_guarded_cpu = _distributed(paths.on_guarded_cpu)
through_passes = _in_small_strips(paths.through_passes)
on_guarded_cpu = _in_small_strips(paths.on_guarded_cpu)
