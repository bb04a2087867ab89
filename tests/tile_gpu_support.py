"""Running a tile kernel on the emulator or a GPU, and looking at what it was compiled to."""

import ctypes
from collections import Counter

import numpy as np

from stridewise.pipeline.options import Options
from stridewise.pipeline.ptx import to_ptx
from stridewise.runtime import nvidia
from stridewise.runtime.driver import Queue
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


def on_the_gpu(kernel, grid, args):
    specialization, binding = kernel.specialize(args)
    launch_on_copies(specialization.for_gpus, None, full_grid(grid), binding)


def launch_on_copies(kernel, stream, grid, binding, target=None):
    """As `devices.launch`, for host arrays, which go to GPU 0 and back at the same alignment."""
    regions = []
    for start, size, *_ in sorted(span for span in devices.spans(binding) if span.size):
        if regions and start < regions[-1].stop:
            regions[-1] = range(regions[-1].start, max(regions[-1].stop, start + size))
        else:
            regions.append(range(start - start % 16, start + size))

    def bytes_at(start, size):
        return np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8)

    with Queue.open(0, 0) as queue:
        shifts = {x: queue.upload(bytes_at(x.start, len(x))) - x.start for x in regions}

        def moved(address):
            return address + next((shift for x, shift in shifts.items() if address in x), 0)

        arrays = [(x.address, x.dtype.itemsize) for _, _, x, _ in binding.arrays]
        places = {address // size: moved(address) // size for address, size in arrays}
        for table in binding.tables:
            rows = np.array([[places[place], *sizes] for place, *sizes in table.tolist()])
            places[table.ctypes.data // 8] = queue.upload(rows) // 8
        kernel.launch(queue, grid, [places.get(word, word) for word in binding.words])
        for start, size, writeable, _ in devices.spans(binding):
            if writeable and size:
                queue.download(moved(start), bytes_at(start, size))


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
    return nvidia.assemble(to_ptx(lowered(kernel, args, arch)), arch)
