"""The ways through the compiler. Each takes a program's source and a seed, and raises on a fault.

The seed chooses what the source does not say: the machine, the schedule, and what is donated.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tile_support
from gpu_support import TARGET, searched_by, small_gpu
from support import fenced, interpret_nests, read, scheduled_for, stablehlo, verified
from tile_rules import define

import stridewise as sw
import stridewise.tile as ct
from fuzz import firings, prelude
from fuzz.equivalence import described, differing, inaccurate, is_inexact
from fuzz.gpu_schedules import random_gpu_search
from fuzz.guards import GuardedKernel
from fuzz.samples import Inputs
from fuzz.schedules import random_search
from stridewise.ir import interpret, ops
from stridewise.pipeline import bids, cpu, gpu, tile_cpu, tile_gpu
from stridewise.pipeline.options import Options
from stridewise.pipeline.regions import Candidate
from stridewise.schedule import fitting
from stridewise.schedule.cost import Time
from stridewise.schedule.data import from_text, to_text
from stridewise.schedule.gpu.search import GpuSearch
from stridewise.schedule.planner import schedule_of
from stridewise.schedule.search import Search
from stridewise.target import CPU_RATES, Target
from stridewise.tile.jax import InputOutput, cutile_call
from stridewise.tile.kernels import full_grid
from stridewise.transform.partition import obstacle
from stridewise.transform.tiles.batching import Batch
from stridewise.xla.executables import Runnable
from stridewise.xla.preparation import prepare


class InvalidProgramError(Exception):
    """The program is wrong, and not the compiler. Shrinking makes many such."""


class WrongResultError(Exception):
    pass


def random_target(seed):
    """With caches so small, and threads so cheap, that a few hundred elements count as many."""
    pick = random.Random(seed).choice
    return Target(
        vector_bytes=pick([16, 32, 32, 64]),
        converts_f16=pick([False, cpu.host_target().converts_f16]),
        has_fma=seed % 2 == 0 and cpu.host_target().has_fma,
        permuted_bytes=min(cpu.host_target().permuted_bytes, (64, 64, 32, 0)[seed // 2 % 4]),
        has_extremes=seed % 7 == 0,
        scales_floats=seed % 4 == 0 and cpu.host_target().scales_floats,
        threads=pick([1, 2, 3, 8]),
        cache=pick([256, 2048, 1 << 20]),
        shared_cache=pick([512, 4096, 1 << 22]),
        rates=CPU_RATES._replace(row=0, tile=0, jump=0, fork=1, wake=0),
        calls=10**12,
        least_outlined=(200, 20, 0)[seed % 3],
        least_called=0,
        reduction_block=pick([4, 32, 4096]),
        streaming_from=pick([0, 1 << 30]),
    )


def random_schedule(function, target, seed, aliases=cpu.NO_ALIASES):
    """Mostly drawn at random, and else by the cost model. It has been through its text."""
    search = random_search(seed) if seed % 5 else Search
    with firings.unwatched():
        plan = cpu.plan(function, target, aliases=aliases, schedule=search)
    return from_text(to_text(schedule_of(plan)))


@contextlib.contextmanager
def _validating(*errors):
    try:
        yield
    except errors as error:
        raise InvalidProgramError(f"{type(error).__name__}: {error}") from error


def load(source):
    with _validating(Exception):
        return define(source, {name: getattr(prelude, name) for name in prelude.__all__})


def require_same(results, wanted):
    """Exactly, except for the signs of zero and of NaN."""
    for k, pair in enumerate(zip(results, wanted, strict=True)):
        got, want = map(np.asarray, pair)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise TypeError(f"result {k} is {got.dtype}{list(got.shape)}")
        if (wrong := differing(got, want)).any():
            raise WrongResultError(described(k, wrong, got, want))


def require_near(results, wanted, truths=None):
    """To within a few roundings, or else about as near the `truths` as `wanted` is.

    A lane adds up to 512 numbers in turn. If they are equal, their roundings all lean one way.
    """
    for k, pair in enumerate(zip(results, wanted, strict=True)):
        got, want = map(np.asarray, pair)
        if truths:
            wrong = inaccurate(got, want, truth := np.asarray(truths[k]))
        else:
            wrong = (
                inaccurate(got, want, scale=1.0 + abs(want)) if is_inexact(want) else got != want
            )
        if wrong.any():
            exact = f". In float64 it is {truth[wrong][0]}" if truths else ""
            raise WrongResultError(described(k, wrong, got, want) + exact)


class Program:
    """A JAX program, with a list of arguments for each of its run-time offsets."""

    def __init__(self, source):
        self.is_wide = "int64" in source or "float64" in source
        with self.types(), _validating(Exception):
            names = load(source)
            self.python = lambda *arguments: list(names["program"](*arguments))
            self.calls = [[*names["arrays"], np.array(k, np.int32)] for k in names["offsets"]]
            self.text = stablehlo(self.python, *self.calls[0])
        firings.current.inputs = Inputs([*map(np.asarray, self.calls[0])])

    def types(self):
        return jax.enable_x64(self.is_wide)

    @functools.cached_property
    def function(self):
        return read(self.text)

    def interpret(self, *arguments):
        return interpret(self.function, *arguments)

    def take_liberties(self, *, on_gpu):
        """`sw.jit` takes XLA's, and so must the function that the interpreter judges it by."""
        with firings.unwatched():
            self.function = read(self.text, functools.partial(prepare, on_gpu=on_gpu))

    def agrees_with_interpreter(self, run):
        for arguments in self.calls:
            require_same(run(*arguments), self.interpret(*arguments))

    def agrees_with_xla(self, run):
        """XLA's fusions sometimes read what they have written. JAX op by op then decides."""
        xla = Runnable(self.text, "fuzz", "main", ours=False)
        for arguments in self.calls:
            results = run(*arguments)
            with _validating(sw.Error):  # XLA cannot run every program that it compiles
                wanted = xla(*arguments)
            try:
                require_same(results, wanted)
            except WrongResultError:
                with self.types(), jax.disable_jit():
                    wanted = self.python(*map(jnp.array, arguments))
                self._excuse_lost_nans(results, wanted, arguments)
                self._excuse_dilated_windows(results, arguments)
                require_same(results, wanted)

    def _excuse_lost_nans(self, results, wanted, arguments):
        """XLA's largest `min` and `max` may drop a NaN, which the interpreter keeps, as we do."""
        kinds = {
            op.kind for x in self.function.walk() if x.kind is ops.reduce for op in x.regions[0].ops
        }
        pairs = zip(results, wanted, strict=True)
        if kinds & {ops.minimum, ops.maximum} and any(
            np.isnan(x).sum() > np.isnan(y).sum() for x, y in pairs
        ):
            require_same(results, self.interpret(*arguments))
            raise InvalidProgramError("XLA drops a NaN in a reduction")

    def _excuse_dilated_windows(self, results, arguments):
        """The oldest XLA sums some windows wrongly if there are gaps between the elements."""
        windows = (op for op in self.function.walk() if op.kind is ops.reduce_window)
        if jax.__version_info__ < (0, 11) and any(any(op["gaps"]) for op in windows):
            require_same(results, self.interpret(*arguments))
            raise InvalidProgramError("XLA is wrong on a dilated window")

    def jitted(self, seed, **options):
        donated = random.Random(seed).choice([(), (), (0,), (0, 1)])
        jitted = sw.jit(self.python, donate_argnums=donated, **options)

        def run(*arguments):
            with self.types():
                return jitted(*map(jnp.array, arguments))

        return run


def on_guarded_cpu(source, seed):
    program, rng = Program(source), random.Random(seed)
    function, aliases = program.function, {}
    for k, argument in enumerate(function.arguments):
        alike = [j for j, result in enumerate(function.results) if result.type == argument.type]
        if (free := sorted({*alike} - {*aliases.values()})) and rng.random() < 0.4:
            aliases |= {k: rng.choice(free)} if argument.tile.size else {}
    schedule = random_schedule(function, target := random_target(seed), seed, aliases)
    llvm = cpu.llvm(function, target, verified, aliases, schedule)
    kernel = GuardedKernel(llvm, [result.tile for result in function.results], aliases)

    def run(*arguments):
        require_same(results := kernel(*arguments, at_end=True), kernel(*arguments, at_end=False))
        return results

    program.agrees_with_interpreter(run)


def with_the_same_bits(source, seed):
    """On any number of threads, even if every new plan that rounds alike is taken for cheaper."""
    program, rng, results = Program(source), np.random.default_rng(seed), []
    arguments = [
        (x * rng.uniform(0.9, 1.1, x.shape)).astype(x.dtype) if is_inexact(x) else x
        for x in map(np.asarray, program.calls[0])
    ]
    for threads in 2, int(rng.choice([1, 7, 64])):
        target = dataclasses.replace(random_target(seed), threads=threads)
        with firings.unwatched(), mock.patch.object(fitting, "WORTHWHILE", 100):
            llvm = cpu.llvm(program.function, target, verified)
        kernel = GuardedKernel(llvm, [result.tile for result in program.function.results], {})
        results.append(kernel(*arguments, at_end=True))
    require_same(*results)


def through_passes(source, seed):
    """Nothing is scheduled or compiled, so this way is quick."""
    program = Program(source)
    for_gpu = seed % 3 == 0 and not any(obstacle(op, on_gpu=True) for op in program.function.ops)
    target = gpu.TARGET if for_gpu else random_target(seed)
    simplified = cpu.searching(program.function, target, verified).stager.function
    program.agrees_with_interpreter(functools.partial(interpret, simplified))


def as_interpreted_nests(source, seed):
    program = Program(source)
    schedule = random_schedule(program.function, target := random_target(seed), seed)
    run = functools.partial(interpret_nests, program.function, target, schedule=schedule)
    program.agrees_with_interpreter(run)


def under_jit(source, seed):
    """With the front end, partitioning and real threads, which the interpreter cannot judge."""
    program = Program(source)
    with scheduled_for(random_target(seed)):
        program.agrees_with_xla(program.jitted(seed, fallback="by_xla" in source))


def on_real_threads(source, seed):
    """For programs that XLA cannot judge: it reorders any combiner, and is slow on long chains."""
    (program := Program(source)).take_liberties(on_gpu=False)
    with scheduled_for(random_target(seed)):
        program.agrees_with_interpreter(program.jitted(seed, fallback=False))


def as_shipped(source, seed):
    program = Program(source)
    program.agrees_with_xla(program.jitted(seed))


def with_xlas_nans(source, seed):
    """Only XLA with the whole program in sight knows which NaNs its simplifier drops."""
    program = Program(source)
    ours = program.jitted(seed, fallback="by_xla" in source)
    for arguments in program.calls:
        with program.types(), mock.patch.object(Candidate, "reason_to_decline", lambda *_: ""):
            require_near(ours(*arguments), jax.jit(program.python)(*arguments))


def with_xlas_products(source, seed):
    """Dense products stay with XLA, as only far larger ones would by their price."""
    with mock.patch.object(bids, "time_of_product", lambda *_: Time(1e12, 0, 0)):
        with_xlas_nans(source, seed)


def through_liberties(source, seed):
    """Only the firings are checked. Nothing is compiled, so any release's rules can be tried."""
    text, release = Program(source).text, random.Random(seed).choice(("0.10.2", "0.12.2"))
    with mock.patch("jaxlib.__version__", release):
        verified("prepare", read(text, functools.partial(prepare, on_gpu=seed % 2)))


def against_float64(source, seed):
    """The program must take its type of float from its arguments."""
    program = Program(source)
    ours, xla = program.jitted(seed, fallback=False), jax.jit(program.python)
    for arguments in program.calls:
        with jax.enable_x64(True):
            truths = xla(*(x.astype(float) if is_inexact(x) else x for x in arguments))
        require_near(ours(*arguments), xla(*arguments), truths)


def on_emulator(source, seed):
    program, pick = Program(source), random.Random(seed).choice
    program.take_liberties(on_gpu=True)
    options = {"target": TARGET, "warp_broadcast": pick(("always", "never"))}
    search = random_gpu_search(seed) if seed % 5 else GpuSearch
    with small_gpu(pick((1, 1, 64, 1 << 18)), pick((4096, 4096, 40))), searched_by(search):
        program.agrees_with_interpreter(program.jitted(seed, fallback=False, **options))


def through_opt(source, _):
    program = Program(source)
    optimized = read(sw.optimize(program.text))
    program.agrees_with_interpreter(functools.partial(interpret, optimized))


def through_opt_on_xla(source, _):
    program = Program(source)
    program.agrees_with_xla(Runnable(sw.optimize(program.text), "fuzz", "main", ours=False))


class Launch:
    """A tile kernel. Unless its source says what is `expected`, the interpreter does."""

    def __init__(self, source):
        self._source, names = source, load(source)
        with _validating(Exception):
            self.kernel, self.grid = ct.kernel(names["kernel"]), names["grid"]
            self.expected = names["expected"] if "expected" in names else names["arguments"]
            self.arguments = names["arguments"]
            self.function = self.kernel.specialize(self.arguments)[0].function
        firings.current.inputs = self._inputs()
        if "expected" not in names:
            tile_support.interpret(self.grid, self.kernel, self.expected)

    def _inputs(self):
        """For the last block, on arrays of its own. They end as those of `as_one_block` do."""
        arguments, grid = load(self._source)["arguments"], full_grid(self.grid)
        pairs = zip(
            self.kernel.specialize(arguments)[1].words, self.function.arguments, strict=True
        )
        words = [np.array([word % (1 << 64)], np.uint64).view(x.dtype)[0] for word, x in pairs]
        place, status = [n - 1 for n in grid], np.zeros(1, np.int64)
        ops.BLOCK.set((*place, *grid))
        words += np.int64(status.ctypes.data), *np.int32([*grid, *place])
        arrays = [x for x in arguments if isinstance(x, np.ndarray)]
        return Inputs([*map(np.asarray, words)], [*arrays, status])

    def check(self, run, place=lambda array: array):
        arguments = load(self._source)["arguments"]
        arguments = [place(x) if isinstance(x, np.ndarray) else x for x in arguments]
        run(self.grid, self.kernel, arguments)
        require_same(arguments, self.expected)


def interpreted(source, _):
    Launch(source).check(tile_support.interpret)


def kernel_through_passes(source, seed):
    """Only the firings are checked, and the IR after each pass. Nothing is compiled."""
    function = Launch(source).function
    if seed % 2:
        tile_cpu.nests(function, random_target(seed), verified)
    else:
        tile_gpu.compile_kernel(function, {}, Options(target="emulator"), verified)


def launched_on_guarded_cpu(source, seed):
    launch = Launch(source)
    target = random_target(seed) if seed % 2 else cpu.host_target()
    with scheduled_for(target):
        runs, batch = [functools.partial(ct.launch, None)], Batch(seed % 5 // 4, 2 << seed % 6)
        if tile_support.can_batch(launch.kernel, launch.arguments, batch.axis):
            runs.append(functools.partial(tile_support.launch_in_batches, batch))
        for run, at_end in itertools.product(runs, (True, False)):
            launch.check(run, functools.partial(fenced, at_end=at_end))


def called_from_jax(source, _):
    def run(grid, kernel, arguments):
        arrays = [x for x in arguments if isinstance(x, np.ndarray)]
        with jax.enable_x64(True):
            given = [
                InputOutput(jnp.array(x)) if isinstance(x, np.ndarray) else x for x in arguments
            ]
            results = jax.tree.leaves(cutile_call(grid, kernel, given))
        for array, result in zip(arrays, results, strict=True):
            array[...] = result

    launch = Launch(source)
    firings.current.inputs = Inputs()  # JAX's arrays have other strides, and so other words
    launch.check(run)


def launched_on_emulator(source, _):
    with mock.patch.dict(os.environ, STRIDEWISE_TARGET="emulator"):
        Launch(source).check(functools.partial(ct.launch, None))
