"""A region as one call of a kernel for the CPU."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from stridewise.analysis.work_bound import work_bound
from stridewise.ir import U8, Block, Builder, ops
from stridewise.pipeline import emission, progress
from stridewise.pipeline.bids import Bid
from stridewise.pipeline.options import Options
from stridewise.pipeline.regions import Candidate
from stridewise.runtime import cache
from stridewise.schedule import data
from stridewise.transform.partition import Region
from stridewise.xla.scopes import setting

if TYPE_CHECKING:
    from stridewise.runtime.bridge import Order

# A call counts as long if its operands and results have this many bytes: with a loop, and without.
LONG_LOOP, LONG_PASS = 2 << 20, 64 << 20
LONG_WORK = 1 << 26  # operations on elements: milliseconds as a rule, and about a second at worst
BALLAST = 512  # the bytes of `ballast_for`'s array; a larger one would slow a loop of XLA's
# Flops from which XLA runs a program in the background, counting each loop once.
XLAS_LONG_WORK = 1000
NESTED = "stridewise.nested"  # marks a function that is not called from the program's top level

# What tuning chose, under the name that `Options.schedules` gives. The key of a region maps to its
# schedule as text, and the key of a contested op to the side that runs it.
_schedules: dict[str, Mapping[str, str]] = {"": {}}


def name_schedules(schedules: Mapping[str, str]) -> str:
    """A name under which options can ask for these schedules in place of the cost model's."""
    name = cache.key_of(*(part for pair in sorted(schedules.items()) for part in pair))[:16]
    _schedules[name] = schedules
    return name


def tuned_choices(options: Options) -> Mapping[str, str]:
    return _schedules.get(options.schedules, {})


class KernelMaker:
    """Decides on a region and compiles it. Tuning and profiling each put a subclass in force."""

    def consider(self, bids: Iterable[Bid]) -> None:
        """Receive the bids of the ops that lose to XLA alone, before any region is made."""

    def make(
        self, key: str, candidate: Candidate, region: Region, options: Options
    ) -> Order | None:
        """Begin to compile a region's kernel, or return None if XLA is to run the region."""
        if text := tuned_choices(options).get(key):
            tuned = Candidate(
                candidate.function, candidate.target, candidate.aliases, data.from_text(text)
            )
            return self.load(cache.key_of(key, text), tuned, region)
        if options.fallback and candidate.reason_to_decline(region):
            return None
        return self.load(key, candidate, region)

    def load(self, key: str, candidate: Candidate, region: Region) -> Order:
        from stridewise.runtime import bridge  # brings in JAX, which `explain FILE` does not need

        def llvm() -> str:
            plan = candidate.plan
            progress.now("making loops")
            text = self.llvm(candidate)
            progress.now(f"LLVM is compiling {sum(len(x.nests) for x in plan.groups())} loop nests")
            return text

        return bridge.order_kernel(key, llvm)

    def llvm(self, candidate: Candidate) -> str:
        return emission.emit(candidate.plan, candidate.target)

    def in_force(self) -> contextlib.AbstractContextManager[None]:
        """Make this the maker of all that this thread lowers within the block."""
        return setting(_maker, self)


_maker = contextvars.ContextVar[KernelMaker]("maker")


def maker() -> KernelMaker:
    return _maker.get(KernelMaker())


def ballast_for(function: Block) -> list[Block]:
    """An operand that no kernel reads, which makes XLA run a long call in the background.

    XLA runs a program of under 1,000 flops on the caller's thread, and counts none for our calls.
    Python could then neither go on meanwhile, nor take a Ctrl-C.
    """
    if not _may_be_long(function):
        return []
    b = Builder()  # 1,536 flops, which take nanoseconds
    numbers = b(ops.iota, shape=(BALLAST,), dtype=U8, axis=0)
    mixed = b(ops.xor, b(ops.multiply, numbers, numbers), numbers)
    return [b.finish([b(ops.multiply, mixed, mixed)])]


def _may_be_long(function: Block) -> bool:
    """Whether a call may dwarf the 0.1 ms that it can cost to hand it to another thread.

    We cannot tell how often a loop of XLA's repeats a call. In such a loop, a call counts as long
    if XLA would have counted the same work as long.
    """
    size = sum(value.tile.nbytes for value in (*function.arguments, *function.results))
    loops = any(op.kind is ops.while_ for op in function.walk())
    if size >= (LONG_LOOP if loops else LONG_PASS):
        return True
    work = work_bound(function)
    return work >= LONG_WORK or (work >= XLAS_LONG_WORK and _may_repeat(function))


def _may_repeat(function: Block) -> bool:
    """Whether a region lies in a loop of XLA's, or in a function that such a loop may call."""
    outer = next(op.origin.outermost for op in reversed(function.ops) if op.origin).parent
    while outer.name not in ("func.func", "stablehlo.while"):
        outer = outer.parent
    return outer.name == "stablehlo.while" or NESTED in outer.attributes
