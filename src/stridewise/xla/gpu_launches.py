"""A kernel's launch as a custom call: XLA's own call of PTX, or a callback to the emulator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.backend import cuda
from stridewise.emulator.interpreter import emulate
from stridewise.errors import UnsupportedError
from stridewise.ir import Op, Tile
from stridewise.ir.ops import Kernel
from stridewise.pipeline import ptx

PTX_CALL = "__gpu$xla.gpu.ptx"
MOST_POINTERS = 512  # a kernel has 4 kB of parameters


def ptx_call(launch: Op) -> dict[str, str | int]:
    """The fields that XLA's `KernelCall::Parse` reads."""
    kernel, pointers = launch["kernel"], len(launch.operands) + launch["written"]
    if pointers > MOST_POINTERS:
        raise UnsupportedError(f"a kernel takes {MOST_POINTERS} arrays at most, not {pointers}")
    fields: dict[str, str | int] = {"name": cuda.ENTRY, "kernel_type": "ptx"}
    fields["shared_mem_bytes"] = kernel.shared_bytes
    for name, extents in ("grid", kernel.grid), ("block", kernel.block):
        fields |= {f"{name}_{axis}": extent for axis, extent in zip("xyz", extents, strict=True)}
    return fields | {"kernel_data": ptx.to_ptx(kernel, launch["written"])}


def emulated_call(launch: Op) -> str:
    """Registers a launch with the emulator, and gives its key."""
    from stridewise.runtime import callbacks  # brings in JAX

    tiles = [operand.tile for operand in launch.operands]
    key = ptx.kernel_key(launch["kernel"], "emulated", tiles)
    callbacks.register(key, functools.partial(_emulate, launch["kernel"], tiles))
    return key


def _emulate(
    kernel: Kernel, tiles: Sequence[Tile], operands: list[int], results: list[int]
) -> None:
    addresses, buffers = [*operands[: len(operands) - len(results)], *results], []
    for k, (tile, address) in enumerate(zip(tiles, addresses, strict=True)):
        memory: Any = (ctypes.c_char * tile.nbytes).from_address(address)
        buffers.append(np.frombuffer(memory, tile.dtype))
        buffers[-1].flags.writeable = k >= len(operands) - len(results)
    emulate(kernel, buffers)
