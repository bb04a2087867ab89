"""On a system that our tests have not run on, a small kernel is first tried in another process.

A fault in machine code, or a system's refusal to run it, kills a process outright. So a child takes
that risk, and runs `doctor/first_kernel.py`. If it succeeds the cache remembers that, and no later
process waits for it again. A failure is not remembered, as its cause may be mended.
"""

from __future__ import annotations

import functools
import os
import platform
import signal
import subprocess
import sys

import jaxlib.version

from stridewise.runtime import cache, system

VARIABLE = "STRIDEWISE_PROBE"  # 0 skips the trial, and 1 makes it on any system
PATIENCE = 120.0  # seconds; the child imports JAX, perhaps for the first time and from a slow disk
PASSED = "the kernel is right"

_CHILD = f"from stridewise.doctor.first_kernel import run; run(); print({PASSED!r})"
# The child gets no other setting of ours or of JAX's, which might keep the kernel from running.
_SETTINGS, _RECYCLE = ("JAX_", "XLA_", "STRIDEWISE_"), "STRIDEWISE_RECYCLE"
_INHERITED = "STRIDEWISE_CACHE_DIR", _RECYCLE


@functools.cache
def obstacle() -> str:
    """Why our machine code cannot run on this system, if so."""
    choice = os.environ.get(VARIABLE)
    if choice == "0" or (choice != "1" and system.HOST.is_tested()):
        return ""
    # macOS grants the right to make code to each executable by itself.
    versions = platform.version(), jaxlib.version.__version__
    key = cache.key_of("probe", sys.executable or "", *versions, os.environ.get(_RECYCLE, ""))
    if cache.find(key) is None:
        if failure := _try_in_a_child():
            return (
                f"Stridewise is not tested on this system, and a trial of its code {failure}"
                f" (`stridewise doctor` tells more, and {VARIABLE}=0 skips the trial)"
            )
        cache.keep(key, b"")
    return ""


def _try_in_a_child() -> str:
    """What went wrong, if anything."""
    if not sys.executable or getattr(sys, "frozen", False):  # It would start the whole application.
        return "could not be made, as there is no Python to start"
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED or not name.startswith(_SETTINGS)
    }
    environment |= {
        VARIABLE: "0",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path),
        "PYTHONIOENCODING": "utf-8",
    }
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD],
            input="",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=PATIENCE,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired:
        return f"did not end within {PATIENCE:.0f} s"
    except OSError as error:
        return f"could not be started: {error}"
    if child.returncode == 0 and PASSED in child.stdout:
        return ""
    if child.returncode == 1 and (lines := child.stderr.strip().splitlines()):
        return f"failed with {lines[-1][:200]}"
    return f"ended its process: {cause_of_exit(child.returncode)}"


def cause_of_exit(code: int) -> str:
    """Unix gives a signal as a negative status. Windows gives the code of an exception."""
    if -signal.NSIG < code < 0:
        return signal.strsignal(-code) or f"signal {-code}"
    return f"exit status {code if 0 <= code < 256 else hex(code % 2**32)}"
