"""`stridewise python`: running a program as Python would, under `sw.install()`."""

from __future__ import annotations

import atexit
import contextlib
import importlib.machinery
import itertools
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

import stridewise
from stridewise.cli.main_module import run_module, run_script
from stridewise.errors import InputError

_USAGE = (
    "expected `stridewise python [--explain] [--profile] SCRIPT [ARGS]`, "
    "or the same with `-m MODULE [ARGS]`"
)
_REPORTS = ("--explain", "--profile")
# The frames of these modules are left out of a traceback.
_LAUNCHERS = (__name__, run_script.__module__, "runpy", "importlib.util")


class _Session:
    """What the command does once JAX is there, and when the program has ended."""

    def __init__(self, reports: Collection[str]) -> None:
        self._reports, self._since = reports, time.perf_counter()
        self._report: Callable[[], str] = lambda: "stridewise: the program never imported JAX."

    def begin(self) -> None:
        stridewise.install()
        if self._reports:
            from stridewise.report.runs import Watch

            explain, profile = (flag in self._reports for flag in _REPORTS)
            (watch := Watch(explain=explain, profile=profile, since=self._since)).start()
            self._report = watch.report

    def end(self) -> None:
        if self._reports:
            with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
                sys.stdout.flush()
            print(f"\n{self._report()}", file=sys.stderr)


class _InstallAfterImport:
    """An import hook that calls `install` as soon as the program has imported JAX.

    Importing JAX for it would be too early: programs set JAX's environment variables first.
    """

    def __init__(self, install: Callable[[], None]) -> None:
        self._install = install
        # How many imports of JAX or of ours are under way; `install` must wait for them.
        self._importing = 0

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> Any:
        if name.partition(".")[0] not in ("jax", "stridewise"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module  # each module has a loader of its own
            vars(spec.loader)["exec_module"] = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Any, module: ModuleType) -> None:
        self._importing += 1
        try:
            execute(module)
        finally:
            self._importing -= 1
        if not self._importing and "jax" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._install()


def run(words: Sequence[str]) -> None:
    """Run a script or a module. Its exceptions and its exit status pass through as in Python."""
    reports = [*itertools.takewhile(_REPORTS.__contains__, words)]
    match words[len(reports) :]:
        case ["-m", module, *arguments]:
            start, name, folder = run_module, module, os.getcwd()
        case [script, *arguments] if not script.startswith("-"):
            if not os.path.exists(script):
                raise InputError(f"cannot read {script}: there is no such file")
            start, name, folder = run_script, script, os.path.dirname(os.path.realpath(script))
        case _:
            raise InputError(_USAGE)
    sys.argv = [name, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = folder
    session = _Session(reports)
    atexit.register(session.end)  # By then the program's threads and its own handlers have ended.
    if "jax" in sys.modules:
        session.begin()
    else:
        sys.meta_path.insert(0, _InstallAfterImport(session.begin))
    try:
        start(name)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in _LAUNCHERS:
            frames = frames.tb_next
        if not frames and isinstance(error, ImportError | OSError):  # it never began
            raise InputError(f"cannot run {name}: {error}") from None
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
