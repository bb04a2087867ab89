"""One gather or scatter with any dimension numbers, written in `lax` alone.

`jax.numpy` makes only a few of the layouts that StableHLO allows, and is slow to trace.
"""

from fuzz.indexing import converted, twisted, with_inputs
from fuzz.writer import NARROW_INTEGERS, Writer


def _moved(w, i, shape):
    """Index arithmetic must be followed through each op that moves elements."""
    axis = w.random.randrange(len(shape))
    n, shift, gap = shape[axis], w.between(-1, 1), w.pick((0, 0, 1))
    padding = [
        (shift, -shift - gap * (n - 1), gap) if k == axis else (0, 0, 0) for k in range(len(shape))
    ]
    twice = f"lax.concatenate([{i}, lax.add({i}, {i})], {axis})"
    start, extreme = w.between(0, n), w.pick(("min", "max"))
    forms = (
        f"lax.rev({i}, [{axis}])",
        f"lax.pad({i}, np.int32(2), {padding})",
        f"lax.reshape({i}, {shape}, {tuple(reversed(range(len(shape))))})",
        f"lax.slice_in_dim({twice}, {start}, {start + n}, 1, {axis})",
        f"lax.slice_in_dim({twice}, {start % 2}, None, 2, {axis})",
        f"lax.dynamic_slice_in_dim({twice}, offset, {n}, {axis})",
        f"lax.sub({i}, lax.expand_dims(lax.reduce_{extreme}({i}, [{axis}]), [{axis}]))",
    )
    return w.assign(w.pick(forms), "i")


def _starts(w, shape, integers):
    """One component of the index, with an axis of one element at the end."""
    axes = w.random.sample(range(len(shape)), w.between(1, len(shape)))
    i, stride = f"np.int32({w.between(-2, 3)})", w.pick((1, 1, 2, 3, -1))
    for axis in axes:
        iota = f"lax.broadcasted_iota(np.int32, {shape}, {axis})"
        i = w.assign(f"lax.add({i}, lax.mul({iota}, np.int32({stride})))", "i")
        stride = stride * shape[axis] + w.pick((0, 0, 1, -1))
    if w.chance(0.2):
        i = w.assign(f"lax.add({i}, offset)", "i")
    for _ in range(w.pick((0, 1, 1, 2))):
        if w.chance(0.3):
            i = _moved(w, converted(w, i, "int32"), shape)
        else:
            i = twisted(w, i, w.pick(integers))
    return i


def random_primitive(seed, *, ordered=True):
    """Only where updates are `ordered`, as on a CPU, may two of them set one element."""
    w = Writer(seed, "offset")
    integers = *NARROW_INTEGERS, "int32", *("int64", "uint64") * w.chance(0.3)
    domain = [w.between(1, longest) for longest in w.pick(((20,), (6, 5), (4, 6), (3, 2, 3)))]
    rank = w.pick((1, 1, 2, 2, 3))
    operand, axes = [w.between(1, (80, 20, 9)[rank - 1]) for _ in range(rank)], [*range(rank)]
    w.random.shuffle(axes)
    batch = (axes.pop(),) if rank > 1 and w.chance(0.3) else ()
    index_batch = tuple(w.random.randrange(len(domain)) for _ in batch)
    for axis, index_axis in zip(batch, index_batch, strict=True):
        operand[axis] = domain[index_axis]
    starts = tuple(axes[: w.between(1, 2)])
    dropped = tuple(sorted(axis for axis in axes if w.chance(0.6)))
    sizes = [1 if k in batch + dropped else w.between(1, min(n, 3)) for k, n in enumerate(operand)]
    window = [size for k, size in enumerate(sizes) if k not in batch + dropped]
    places = tuple(sorted(w.random.sample(range(len(domain + window)), len(window))))
    dtype = w.pick(("int32", w.pick(integers)))
    parts = [converted(w, _starts(w, (*domain, 1), integers), dtype) for _ in starts]
    indices = w.assign(f"lax.concatenate([{', '.join(parts)}], {len(domain)})", "i")
    numbers = f"DimensionNumbers{places, dropped, starts, batch, index_batch}"
    if w.chance(0.5):
        mode = w.pick(("clip", "clip", "clip", "fill"))
        gather = f"lax.gather(x, {indices}, lax.Gather{numbers}, {sizes}, mode={mode!r})"
        w.line(f"return [{gather}, {indices}]")
        return with_inputs(w, operand)
    extents = iter(domain), iter(window)
    updates = [next(extents[k in places]) for k in range(len(domain + window))]
    ordered &= all(sizes[axis] == 1 for axis in starts)  # windows that overlap have no order
    scatter = "lax.scatter" + w.pick(("_add", "_add", "_max", "_mul", "_sub", *["", ""] * ordered))
    mode = w.pick(("drop", "drop", "drop", "clip"))
    scatter += f"(x, {indices}, updates, lax.Scatter{numbers}, mode={mode!r})"
    w.line(f"return [{scatter}, {indices}]")
    return with_inputs(w, operand, updates)
