"""A GPU's kernel as PTX, by way of the cache on disk."""

from __future__ import annotations

from stridewise.backend import cuda
from stridewise.ir import to_text
from stridewise.ir.ops import Kernel
from stridewise.runtime import cache, nvidia


def kernel_key(kernel: Kernel, *parts: object) -> str:
    return cache.key_of(to_text(kernel.function), repr((kernel.grid, kernel.block, parts)))


def to_ptx(kernel: Kernel, written: int = 0, *, emulated: bool = False) -> str:
    """The emulator gets the same text as a GPU, except that it can do without libdevice."""
    libdevice = nvidia.libdevice_digest()
    link = bool(libdevice) or not emulated

    def make() -> bytes:
        return nvidia.compile_ptx(cuda.to_llvm(kernel, written), link=link).encode()

    return cache.cached(kernel_key(kernel, "ptx", written, libdevice, link), make).decode()
