"""Running a tile kernel on the emulator, and looking at what it was compiled to."""

from collections import Counter

import numpy as np

from stridewise import gpu, grids
from stridewise.options import Options
from stridewise.runtime import nvidia
from stridewise.tile import devices
from stridewise.tile.kernels import full_grid


def aligned(array, skew=0):
    """A copy that starts so many elements after a multiple of 256 bytes."""
    raw = np.zeros(array.nbytes + 512, np.uint8)
    start = -raw.ctypes.data % 256 + skew * array.itemsize
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def emulated(kernel, grid, args):
    """Runs it, with no bank conflict. Gives the bytes of global memory that it used and moved."""
    specialization, binding = kernel.specialize(args)
    traffic = Counter()
    specialization.for_gpus.emulate(full_grid(grid), binding.words, devices.spans(binding), traffic)
    assert traffic["bank conflicts"] == 0
    return traffic


def interpreted(kernel, grid, args):
    specialization, binding = kernel.specialize(args)
    grids.interpret_grid(specialization.function, full_grid(grid), binding.words)


def lowered(kernel, args, arch="sm_90"):
    specialization, binding = kernel.specialize(args)
    options = Options(target="cuda", warp_broadcast="never", arch=arch)
    return specialization.for_gpus.variant(binding.words, options).kernel


def census(kernel, args):
    """How often each op occurs. An access counts also as, for example, `load global 16`."""
    found = Counter()
    for op in lowered(kernel, args).function.walk():
        found[op.kind.name] += 1
        if op.kind.name in ("load_run", "store_run"):
            space = "shared" if op["space"] == "shared" else "global"
            size = sum(x.dtype.itemsize for x in op.operands[2:])
            found.update([name := f"{op.kind.name[:-4]} {space}", f"{name} {size}"])
    return found


def assembled(kernel, args, arch="sm_90"):
    return nvidia.assemble(gpu.ptx(lowered(kernel, args, arch)), arch)
