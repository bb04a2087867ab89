"""Checking programs in a process of their own, so that a crash or a hang is only a verdict."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fuzz import firings
from fuzz.mutation import mutated
from fuzz.paths import InvalidProgramError, WrongResultError
from fuzz.routes import ROUTES
from fuzz.shards import on_shards, on_xlas_shards

LIFETIME = 1000  # programs, which bounds the memory of JAX's caches
CLOSER_LOOK = 30  # times the usual steps of the interpreter, to find the rule behind a wrong result

_Process = multiprocessing.get_context("fork").Process
_FORKING = (
    threading.Lock()
)  # a worker that inherited the far end of another's pipe would hide its crash


class Case(NamedTuple):
    route: str
    seed: int
    source: str | None = None  # if it is not the seed's own
    mutations: tuple[int, ...] = ()

    def __str__(self):
        """The options that reproduce it."""
        variant = ["--mutations", *self.mutations] if self.mutations else []
        return " ".join(map(str, (self.route, "--seed", self.seed, *variant)))


class Verdict(NamedTuple):
    symptom: str  # what shrinking must keep
    detail: str = ""
    firings: Mapping[str, tuple[int, int]] = {}  # of each rule and pass: all, and those checked
    seconds: float = 0  # of processor time

    @property
    def is_fault(self):
        return self.symptom not in ("passed", "invalid")


def judge(case, effort=1):
    start = time.process_time()
    with firings.recorded(record := firings.Record(case.seed, effort)):
        verdict = _verdict(case)
    if verdict.symptom == "wrong result" and record.fuel.ran_out and effort == 1:
        closer = judge(case, CLOSER_LOOK)
        verdict = closer if closer.is_fault else verdict
    counts = {name: (record.fired[name], record.checked[name]) for name in firings.NAMES}
    return verdict._replace(firings=counts, seconds=time.process_time() - start)


def _verdict(case):
    route = ROUTES[case.route]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", message=".*a fault in Stridewise's compiler")
            route.check(_write(case) if case.source is None else case.source, case.seed)
    except InvalidProgramError as error:
        return Verdict("invalid", str(error))
    except WrongResultError as error:
        return Verdict("wrong result", str(error))
    except firings.WrongRewriteError as error:
        return Verdict(error.symptom, error.detail)
    except Exception as error:
        while error.__cause__ and error.__cause__.__traceback__:
            error = error.__cause__
        frame = traceback.extract_tb(error.__traceback__)[-1]
        symptom = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
        return Verdict(symptom, "".join(traceback.format_exception(error, limit=-6)))
    return Verdict("passed")


def _run_xla_alone(case):
    with contextlib.suppress(Exception), firings.recorded(firings.Record(case.seed, 1)):
        on_xlas_shards(_write(case) if case.source is None else case.source, case.seed)
    return Verdict("passed")


def _serve(connection, parents_end):
    parents_end.close()
    os.setsid()  # Ctrl-C at the terminal is for the campaign alone
    gc.freeze()  # or each full collection would walk all of JAX
    gc.set_threshold(20_000)
    with contextlib.suppress(EOFError):
        while True:
            job, *arguments = connection.recv()
            connection.send(job(*arguments))


def _write(case):
    with mutated(case.mutations):
        return ROUTES[case.route].write(case.seed)


class Worker:
    """It is forked, so this process must never start JAX's threads."""

    def __init__(self, patience):
        self._patience, self._process, self._jobs = patience, None, 0

    def judge(self, case):
        verdict = self._ask(judge, case)
        is_suspect = verdict.symptom == "crash" and ROUTES[case.route].check is on_shards
        if is_suspect and self._ask(_run_xla_alone, case).symptom == "crash":
            return Verdict("invalid", "XLA crashes on it without us")
        return verdict

    def source_of(self, case):
        return self._ask(_write, case) if case.source is None else case.source

    def _ask(self, *job):
        if self._jobs == LIFETIME:
            self.close()
        if not self._process:
            with _FORKING:
                self._connection, end = multiprocessing.Pipe()
                self._process = _Process(target=_serve, args=(end, self._connection))
                self._process.start()
                end.close()
        self._jobs += 1
        self._connection.send(job)
        if not self._connection.poll(self._patience):
            self.close()
            return Verdict("hang", f"no answer in {self._patience} s", seconds=self._patience)
        try:
            return self._connection.recv()
        except EOFError:
            self._process.join()
            code = self._process.exitcode
            self.close()
            return Verdict("crash", signal.strsignal(-code) if code < 0 else f"exit status {code}")

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process, self._jobs = None, 0
