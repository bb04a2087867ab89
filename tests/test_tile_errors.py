"""Faulty kernels, and our types and errors beside those of cuTile's own compiler."""

import io
import itertools
import re

import pytest

import stridewise.tile as ct


def lopsided(size):
    return ct.zeros(size, ct.float32)


def test_an_error_shows_the_chain_of_calls():
    @ct.kernel
    def kernel():
        lopsided(3)

    chain = r"(?s)power of two.*in kernel:\s+lopsided\(3\).*in lopsided:\s+return ct.zeros"
    with pytest.raises(ct.TileTypeError, match=chain):
        ct.launch(None, (1,), kernel, ())


def test_endless_recursion_is_reported():
    def forever(n):
        return forever(n + 1)

    with pytest.raises(ct.TileRecursionError):
        ct.launch(None, (1,), ct.kernel(lambda: forever(0)), ())


def outcomes(module, translate, path, bodies):
    """For each body, the type of the `r` that it sets, or the class of its error."""
    for number, body in enumerate(bodies):
        source = path / f"{module.__name__}{number}.py"
        text = f"def f():\n {body}\n ct.static_assert(False, f'<<{{r.dtype}} {{r.shape}}>>')\n"
        source.write_text(text)
        names = {"ct": module}
        exec(compile(text, str(source), "exec"), names)
        with pytest.raises(module.TileError) as caught:
            translate(module.kernel(names["f"]))
        kinds = [x for x in ct.__all__ if type(caught.value) is getattr(module, x, None)]
        yield body, re.findall("<<(.*)>>", caught.value.message) or kinds


def test_types_and_errors_are_cutiles(tmp_path):
    real = pytest.importorskip("cuda.tile")
    kinds = "bool_", "int8", "uint8", "int64", "float16", "bfloat16"
    tiles = [f"ct.ones((2,), ct.{kind})" for kind in kinds]
    pairs = itertools.product(tiles, ("+", "/", "&", "<"), (*tiles, "300", "2.5"))
    bodies = [f"r = {x} {op} {y}" for x, op, y in pairs]
    bodies += [f"r = ct.{f}({x})" for f in ("sum", "exp", "argmax", "negative") for x in tiles]
    bodies += ["r = ct.int32(3) + ct.int64(1)", "r = ct.cdiv(ct.float32(ct.bid(0)), 2)"]
    bodies += ["r = [1]", "r = ct.bid(3)", "r = ct.bid(0)[0]", "r = 1 if ct.bid(0) else 2.0"]

    def theirs(kernel):
        convention = real.compilation.CallingConvention.cutile_python_v2()
        signatures = [real.compilation.KernelSignature([], convention)]
        options = {"gpu_code": "sm_90", "output_format": "cubin"}
        real.compilation.export_kernel(kernel, signatures, io.BytesIO(), **options)

    ours = dict(outcomes(ct, lambda kernel: ct.code_structured(kernel, ()), tmp_path, bodies))
    expected = dict(outcomes(real, theirs, tmp_path, bodies))
    assert [(body, ours[body], want) for body, want in expected.items() if ours[body] != want] == []
