"""The seconds that a file's programs take to compile: with XLA, with us, and with our cache warm.

    python benchmarks/compile_times.py FILE.py [NAME ...]

Each time covers tracing, lowering and compiling, by the clock, so the machine should be idle.
Nothing runs. The kernel cache starts empty, in a folder of its own.
"""

import argparse
import gc
import importlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
from catalogue import programs_in

import stridewise as sw


def seconds(jit, program):
    gc.collect()
    start = time.perf_counter()
    jit(lambda *args: program.fn(*args)).lower(*program.args).compile()
    return time.perf_counter() - start


def times_of(program):
    jax.eval_shape(lambda *args: program.fn(*args), *program.args)  # JAX keeps inner traces.
    return [seconds(jit, program) for jit in (jax.jit, sw.jit, sw.jit)]


def report(programs):
    print(f"{'program':22}{'XLA':>8}{'ours':>8}{'warm':>8}")
    rows = []
    for name, program in programs:
        rows.append(times_of(program))
        print(f"{name:22}", *(f"{x:7.2f}" for x in rows[-1]), flush=True)
    cold, warm = (statistics.geometric_mean(row[k] / row[0] for row in rows) for k in (1, 2))
    print(f"in the geometric mean, {cold:.2f} times XLA's time, and {warm:.2f} times when warm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="a module of programs")
    parser.add_argument("names", nargs="*", help="default: all")
    options = parser.parse_args()
    sys.path.insert(0, str(options.file.resolve().parent))
    with tempfile.TemporaryDirectory() as os.environ["STRIDEWISE_CACHE_DIR"]:
        report(programs_in(importlib.import_module(options.file.stem), options.names))
