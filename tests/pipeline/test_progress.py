"""A long compile says what it is doing, on a terminal and nowhere else."""

import io
import re
import sys
import threading

import jax.numpy as jnp
import pytest

import stridewise as sw
from stridewise.pipeline import progress
from stridewise.runtime import machine


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile(is_terminal, monkeypatch):
    told, compile_object = threading.Event(), machine.compile_object

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def flush(self):
            if "LLVM" in self.getvalue():
                told.set()

    def slowly(text, *rest):
        if "@descriptor = constant" in text:
            told.wait(60 if is_terminal else 0.1)
        return compile_object(text, *rest)

    def wave(u):
        return jnp.cos(u) * (3.25 + is_terminal)

    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    monkeypatch.setattr(machine, "compile_object", slowly)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    sw.jit(wave).lower(jnp.ones(77))
    doing = r"compiling wave, \d+ s so far: region 1 of 1, at \S+test_progress.py:\d+: LLVM is"
    assert re.search(f"(?s){doing}.*compiled wave in" if is_terminal else "^$", stream.getvalue())
