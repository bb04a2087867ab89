"""Chains of arithmetic on any bits at all, where each op has only one right answer."""

from fuzz.indexing import BINARY
from fuzz.writer import DTYPES, Variable, Writer

# No product of floats, which a sum may be fused with, and no quotient by a constant.
ON_FLOATS = "add", "sub", "min", "max", "rem"
UNARY = {
    "float": ("neg", "abs", "sign", "floor", "ceil", "round", "sqrt"),
    "int": ("neg", "sign", "bitwise_not", "clz", "population_count"),
}


def _operand(w, dtype):
    if w.chance(0.3):
        return f"bits(9, {dtype!r}, {w.between(0, 999)})[0]"
    x = w.pick(w.scope)
    return x if x.dtype == dtype else _converted(w, x, dtype)


def _converted(w, x, dtype):
    """XLA and NumPy both round twice on the way to a 16-bit float, but not in the same places."""
    text = f"{x}.astype(jnp.float32)" if "float16" in dtype else x
    return w.declare(f"{text}.astype(jnp.{dtype})", dtype, ())


def _step(w, x):
    kind, y = "float" if "float" in x.dtype else "int", _operand(w, x.dtype)
    pair = w.pick((f"{x}, {y}", f"{y}, {x}"))
    test = f"lax.{w.pick(('lt', 'le', 'gt', 'eq', 'ne'))}({pair})"
    forms = [f"lax.select({test}, {x}, jnp.broadcast_to({_operand(w, x.dtype)}, {x}.shape))"]
    if x.dtype == "bool_":
        forms += test, f"lax.bitwise_xor({pair})", f"lax.max({pair})", f"lax.bitwise_not({x})"
    else:
        forms += [f"lax.{w.pick(ON_FLOATS if kind == 'float' else BINARY)}({pair})"] * 3
        forms += [f"lax.{w.pick(UNARY[kind])}({x})"] * 2
    if kind == "float":
        forms += (f"lax.reduce_precision({x}, {w.between(2, 11)}, {w.between(0, 24)})",)
        forms += f"lax.round({x}, lax.RoundingMethod.TO_NEAREST_EVEN)", f"jnp.fmax({pair})"
    w.declare(w.pick(forms), x.dtype, ())


def random_arithmetic(seed):
    w = Writer(seed)
    w.scope += (inputs := [Variable(name, w.pick(DTYPES), ()) for name in "ab"])
    for _ in range(w.between(1, 5)):
        if w.chance(0.3):
            _converted(w, w.scope[-1], w.pick(DTYPES))
        else:
            _step(w, w.scope[-1])
    w.line(f"return [{w.scope[-1]}]")
    arrays = ", ".join(f"bits(size, {x.dtype!r}, {seed + k})" for k, x in enumerate(inputs))
    settings = f"size = {w.pick((1, 37, 300))}\narrays = [{arrays}]\noffsets = [0]\n"
    return w.function("program(a, b, offset)") + settings
