"""Random index arithmetic, and programs that are one gather or scatter by such indices."""

import math
import re

import numpy as np

from fuzz.writer import NARROW_INTEGERS, Writer

OFFSETS = 0, 1, 2, 3, -1, -2, 5, 7, 40, 127, -300, 65535, 2**31 - 1, -(2**31)
LOGIC = "and", "or", "xor"
BINARY = "add", "add", "sub", "mul", "mul", "div", "rem", "min", "max", "shift_left"
BINARY += "shift_right_logical", "shift_right_arithmetic", *(f"bitwise_{name}" for name in LOGIC)


def wrapped(number, dtype):
    limits = np.iinfo(dtype)
    return (number - limits.min) % 2**limits.bits + limits.min


def converted(w, i, dtype):
    return w.assign(f"{i}.astype(jnp.{dtype})", "i")


def with_inputs(w, *shapes):
    """The whole source, for a function of `x`, and perhaps of `updates`."""
    names = ", ".join(("x", "updates")[: len(shapes)])
    arrays = ", ".join(f"data({shape}, 'int32', {k})" for k, shape in enumerate(shapes))
    offsets = w.random.sample(OFFSETS, 3 if re.search(r"\boffset\b", " ".join(w.lines)) else 1)
    return w.function(f"program({names}, offset)") + f"arrays = [{arrays}]\noffsets = {offsets}\n"


def hidden_iota(w, shape, axis, dtype):
    """The position along an axis, made in one of the ways that programs make it."""
    n, spread = shape[axis], tuple(-1 if k == axis else 1 for k in range(len(shape)))
    if w.chance(0.125):
        inner = math.prod(shape[axis + 1 :])
        return f"(jnp.arange({math.prod(shape)}).reshape({shape}) // {inner} % {n}).astype({dtype})"
    line = w.pick(
        (
            f"jnp.arange({n})",
            f"np.arange({n})",
            f"({n} - 1 - jnp.arange({n}))[::-1]",
            f"(jnp.arange(2 * {n} + 3)[3::2] // 2 - 1)",
            f"jnp.concatenate([jnp.arange({n} // 2), jnp.arange({n} // 2, {n})])",
            f"jnp.arange({n}, dtype=jnp.float32)",
            f"(jnp.cumsum(jnp.ones({n}, {dtype})) - 1)",
        )
    )
    return f"{line}.astype({dtype}).reshape({spread})"


def affine(w, shape, axes, dtype, nested):
    index = w.assign(f"jnp.full({shape}, {w.between(-3, 6)}).astype({dtype})", "i")
    stride = w.pick((1, 1, 1, 2, 3))
    for axis in axes:
        i = hidden_iota(w, shape, axis, dtype)
        i = f"({shape[axis] - 1} - {i})" if w.chance(0.2) else i
        index = w.assign(f"{index} + {min(stride, 127)} * {i}", "i")
        stride = stride * shape[axis] + w.pick((0, 0, 1, 3)) if nested else w.between(0, 6)
    return index


def bent(w, i, extent):
    """What programs do to indices."""
    period, offset = w.pick((2, 3, 4, 8)), w.pick(w.counters)
    forms = (
        f"{i} % {extent}",
        f"({i} + {w.between(-3, 3)}) % {extent}",
        f"jnp.clip({i} + {w.between(-3, 3)}, 0, {extent} - 1)",
        f"jnp.minimum({i}, {extent} - 2)",
        f"{extent} - 1 - {i}",
        f"{w.pick((1, 1, 2))} * {i} + {w.between(-3, 3)}",
        f"jnp.abs({i})",
        f"{i} // {period}",
        f"{i} % {period} * ({extent} // {period}) + {i} // {period}",
        f"jnp.where({i} < {extent}, {i}, 2 * {extent} - 2 - {i})",
        f"{i} + {offset}",
        f"{i} + {period} * {offset}",
        f"({i} + {offset}) % {extent}",
        f"{i} << 1 | 1",
        f"{i} ^ 1",
        f"{i} & 15",
        f"jnp.roll({i}, {w.between(1, 3)}, {w.pick((0, -1))})",
        f"jnp.repeat({i}, 2, -1)[..., : {i}.shape[-1]]",
        f"{i}.T.reshape({i}.shape)",
    )
    return w.assign(w.pick(forms), "i")


def twisted(w, i, dtype):
    """What they do by accident: overflow, mixed signs, division by zero, shifts too long."""
    limits = np.iinfo(dtype)
    i = before = converted(w, i, dtype)

    def operand():
        if w.chance(0.15):
            return converted(w, w.pick(w.counters), dtype)
        if w.chance(0.2):
            return w.pick((i, before))
        far = limits.max, limits.min, limits.max // 2 + 1, limits.max // 3, limits.bits, 100
        number = w.pick(far) + w.between(-3, 3) if w.chance(0.3) else w.between(-4, 9)
        return f"np.{dtype}({wrapped(number, dtype)})"

    for _ in range(w.between(1, 3)):
        x, y, z = i, operand(), operand()
        x, y = (y, x) if w.chance(0.15) else (x, y)
        test = f"lax.{w.pick(('lt', 'le', 'ge', 'eq', 'ne'))}({x}, {y})"
        test = f"lax.bitwise_{w.pick(LOGIC)}({test}, lax.gt({i}, {z}))" if w.chance(0.3) else test
        centred = f"lax.sub({i}, np.{dtype}({w.between(1, 9)}))"
        between = w.pick((*NARROW_INTEGERS, "bool_", "float32"))
        forms = (
            *(f"lax.{name}({x}, {y})" for name in BINARY),
            *(f"{x} {operator} {y}" for operator in ("//", "%")),
            *(f"lax.{name}({centred}, np.{dtype}({w.between(2, 5)}))" for name in ("div", "rem")),
            f"lax.{w.pick(('neg', 'bitwise_not', 'sign', 'abs')[: 4 if limits.min else 3])}({i})",
            f"lax.clamp({y}, {i}, {z})",
            f"lax.select({test}, {i}, lax.sub({z}, {i}))",
            f"lax.add({i}, {test}.astype(jnp.{dtype}))",
            f"{i}.astype(jnp.{between}).astype(jnp.{dtype})",
        )
        i = w.assign(w.pick(forms), "i")
    if w.chance(0.5):  # or most mistakes would be clamped away
        i = w.assign(f"lax.rem(lax.bitwise_and({i}, np.{dtype}(127)), np.{dtype}(7))", "i")
    return converted(w, i, "int32") if w.chance(0.7) else i


def distorted(w, i, extent, integers):
    """With no `integers` to overflow in, most results can be proved."""
    for _ in range(w.pick((0, 1, 1, 1, 2))):
        if integers and w.chance(0.6):
            i = twisted(w, i, w.pick(integers))
        else:
            i = bent(w, converted(w, i, "int32") if integers else i, extent)
    return i


def random_access(seed, integers=(*NARROW_INTEGERS, "int32", "int64", "uint64")):
    w = Writer(seed, "offset")
    rank = w.pick((1, 1, 2, 2, 3))
    operand = tuple(w.between(5, (200, 20, 8)[rank - 1]) for _ in range(rank))
    domain = tuple(w.between(2, longest) for longest in (11, 9, 3)[: w.pick((1, 2, 2, 3))])
    indexed = w.random.sample(range(rank), w.between(1, min(rank, 2)))
    kind, mode = w.pick(("get", "get", "get", "set", "add", "max")), w.pick(("clip", "fill", None))
    mode, dtype = mode or "promise_in_bounds", w.pick(("jnp.int32", "jnp.int16"))
    owners, at = [w.pick(indexed) for _ in domain], [":"] * rank
    for axis in indexed:
        axes = [k for k in w.random.sample(range(len(domain)), len(domain)) if owners[k] == axis]
        index = affine(w, domain, axes, dtype, kind != "get" or w.chance(0.6))
        at[axis] = distorted(w, index, f"x.shape[{axis}]", integers)
    place = w.assign(f"x.at[{', '.join(at)}]")
    if kind == "get":
        w.line(f"return [{place}.get(mode={mode!r})]")
    else:
        shape = w.assign(f"jax.eval_shape({place}.get).shape")
        updates = f"1000 + lax.iota(x.dtype, np.prod({shape})).reshape({shape})"
        w.line(f"return [{place}.{kind}({updates}, mode={mode.replace('fill', 'drop')!r})]")
    return with_inputs(w, operand)
