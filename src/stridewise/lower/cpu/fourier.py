"""An FFT as loops over the tiles of its sweeps, by the method that `schedule/fourier.py` chose.

    for each item:
      for each sweep:
        for each tile: turn it in, mirror, transform, twist, mirror, and turn it out

A sweep has only those of these steps that it needs. Each is a call of a subroutine.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from stridewise import index as ix
from stridewise.index import Expr
from stridewise.ir import Value, ops
from stridewise.lower.cpu import fourier_tiles as tiles
from stridewise.lower.cpu.fourier_tiles import Rows, Tile
from stridewise.lower.cpu.memory import Homes, Memory
from stridewise.lower.cpu.subroutines import Subroutines
from stridewise.lower.cpu.writing import Writer
from stridewise.schedule.fourier import Method, Sweep
from stridewise.stages.fourier import Form, Side, Transform
from stridewise.stages.stage import Routine
from stridewise.stages.terms import Array


def emit_transform(
    routine: Routine, memory: Memory, homes: Homes, subroutines: Subroutines
) -> None:
    _TransformEmitter(routine, memory, subroutines).emit(homes)


class _TransformEmitter(Writer):
    def __init__(self, routine: Routine, memory: Memory, subroutines: Subroutines) -> None:
        super().__init__(memory)
        self.routine, self.frame = routine, memory.frame
        # A butterfly's code is written out in full, and LLVM's other passes find nothing in it.
        self.call = functools.partial(subroutines.call, is_light=True)
        transform: Transform = routine.attributes["transform"]
        self.method: Method = routine.attributes["method"]
        self.dtype, self.inverse = transform.dtype, transform.inverse
        # The first sweep with butterflies applies this factor. It also undoes the doubling of a
        # real transform's results by the pass that mirrors them.
        self.scale = (0.5 if transform.is_real else 1) / (transform.length if self.inverse else 1)

    def emit(self, homes: Homes) -> None:
        routine, method, sweeps = self.routine, self.method, self.method.sweeps
        operand, result = (
            [self._advanced([self.memory.buffer(x, homes)], start)[0] for x, start in starts]
            for starts in routine.attributes["starts"]
        )
        shape = (*method.items, 1 if sweeps[1:] else sweeps[0].tasks)
        with self._tasks(math.prod(shape), method.grain) as task:
            *item, number = map(self.frame.fix, ix.unflatten(task, shape))
            source, sink = (
                self._advanced(buffers, ix.total(zip(item, side.outer, strict=True)))
                for buffers, side in ((operand, sweeps[0].source), (result, sweeps[-1].sink))
            )
            if sweeps[1:]:
                self._in_turn(source, sink)
            else:
                self._task(sweeps[0], source, sink, number)

    def _advanced(self, buffers: Sequence[Value], offset: Expr) -> tuple[Value, ...]:
        return tuple(self.b(ops.advance, x, self.frame.scalars.address(offset)) for x in buffers)

    @contextlib.contextmanager
    def _buffer(self, size: int) -> Iterator[Value]:
        yield self.memory.allocate(array := Array((size,), self.dtype))
        self.memory.release([array])

    @contextlib.contextmanager
    def _tasks(self, count: int, grain: int) -> Iterator[Expr]:
        """A loop whose trips go to different threads, unless the grain is 0."""
        with self.tasks(count, grain > 0, grain) as number:
            yield self.frame.bind(number.value, 0, count - 1) if count > 1 else ix.ZERO

    def _in_turn(self, source: Sequence[Value], sink: Sequence[Value]) -> None:
        """Take one line through all the sweeps, with spare arrays between them."""
        with contextlib.ExitStack() as stack:
            ends = [source]
            for sweep in self.method.sweeps[1:]:
                size = sweep.length * sweep.source.point
                ends.append([stack.enter_context(self._buffer(size)) for _ in range(2)])
            for sweep, old, new in zip(self.method.sweeps, ends, (*ends[1:], sink), strict=True):
                with self._tasks(sweep.tasks, sweep.grain) as number:
                    self._task(sweep, old, new, number)

    def _task(self, sweep: Sweep, old: Sequence[Value], new: Sequence[Value], number: Expr) -> None:
        """If tiles do not divide the lines, the last one overlaps the one before, in its task."""
        frame, start = self.frame, number * sweep.size
        stop = start + 1
        if sweep.lines % sweep.size:
            stop = ix.select(ix.less(number, sweep.tasks - 1), stop, ix.const(sweep.lines))
        with frame.loop(start, stop, sweep.size) as line:
            line = frame.fix(ix.minimum(line, sweep.lines - sweep.size))
            first = line.constant if line.is_constant else frame.scalars.integer(line)
            tile = Tile(sweep.length, sweep.size, sweep.width)

            def rows(buffers: Sequence[Value], side: Side) -> Rows:
                buffers = self._advanced(buffers, line * side.line * bool(sweep.radices))
                return Rows(buffers, side.form, side.point // side.form.step)

            source, sink = rows(old, sweep.source), rows(new, sweep.sink)
            if sweep.radices:
                self._tile(sweep, tile, source, sink, first)
            else:
                self.call(tiles.mirror_along, tile, source, sink, self.inverse, first)

    def _tile(self, sweep: Sweep, tile: Tile, source: Rows, sink: Rows, first: Value | int) -> None:
        def as_forward(rows: Rows) -> Rows:
            return rows.swapped() if self.inverse else rows

        b, call, turns_out = self.b, self.call, sweep.turns(sweep.sink)
        before, after = (sweep.mirrors and self.inverse == x for x in (True, False))
        gap = tiles.work_places(tile, sweep.radices, self.dtype.itemsize)
        ahead = (
            *self._upcoming(sweep, sweep.source, source, is_written=False),
            *self._upcoming(sweep, sweep.sink, sink, is_written=True),
        )
        with (
            self._buffer(sweep.radices[0] * gap) as work,
            self._buffer((tile.length + 1) * 2 * tile.size) as buffer,
        ):
            spare = tiles.in_buffer(b, buffer, tile)
            if sweep.turns(sweep.source):
                self._turn(tile, source, sweep.source, tile.length + before, spare, inwards=True)
                is_real = source.form is Form.REAL
                source = Rows(spare.buffers[:1], Form.REAL, spare.pitch) if is_real else spare
            if before:
                call(tiles.mirror, tile, source, spare, True)
                source = spare
            ends = as_forward(source), as_forward(spare if turns_out or after else sink)
            scale, self.scale = b.constant(self.scale, self.dtype), 1
            call(tiles.transform, tile, sweep.radices, *ends, work, scale, ahead)
            if sweep.twists:
                call(tiles.twist, tile, as_forward(spare), first, sweep.lines)
            if after:
                call(tiles.mirror, tile, spare, spare if turns_out else sink, False)
            if turns_out:
                self._turn(tile, sink, sweep.sink, tile.length + after, spare, inwards=False)

    @staticmethod
    def _upcoming(
        sweep: Sweep, side: Side, rows: Rows, *, is_written: bool
    ) -> list[tiles.Upcoming]:
        """Lines that are turned are fetched as one run of memory."""
        each, start = side.form.step, sweep.ahead(side)
        pitch = each * sweep.size if sweep.turns(side) else side.point
        return [tiles.Upcoming(x, start, pitch, each, is_written) for x in rows.buffers if start]

    def _turn(
        self, tile: Tile, lines: Rows, side: Side, points: int, rows: Rows, *, inwards: bool
    ) -> None:
        """Move a tile between lines and rows. Pairs become rows of real and imaginary parts."""
        each = side.form.step
        for line, row in zip(lines.buffers, rows.buffers, strict=False):
            ends = (line, side.line), (row, rows.pitch // each)
            self.call(tiles.turn, tile, each * points, *ends, inwards)
