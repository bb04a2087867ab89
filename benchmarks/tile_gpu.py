"""On a real GPU: check the tile kernels at both sizes, and time them beside PyTorch and Triton.

    python benchmarks/tile_gpu.py [NAME ...]
    compute-sanitizer --tool memcheck python benchmarks/tile_gpu.py --check
    compute-sanitizer --tool racecheck python benchmarks/tile_gpu.py --check

It needs the cuda extra and PyTorch with CUDA. PyTorch's matmul is cuBLAS's, and the kernels of
`torch.compile` are Triton's. Each side is captured in a CUDA graph, so Python's share of a launch
is not timed, and L2 is overwritten before each run.
"""

import argparse
import os
import statistics

import numpy as np
from kernels.stencil import TAPS
from run import row, table
from tile_gpu_cases import NAMES, assert_right, case_of

import stridewise.tile as ct

RUNS = 30
BEYOND_L2 = 256 << 20  # bytes


def peers(torch):
    """By a kernel's name: the same result in PyTorch, from the kernel's arguments."""
    functional = torch.nn.functional

    def stencil(src, _, border, *__):
        padded, (m, n) = functional.pad(src, (1, 1, 1, 1), value=border), src.shape
        return sum(w * padded[1 + i : 1 + i + m, 1 + j : 1 + j + n] for i, j, w in TAPS)

    def histogram(samples, counts, low, width, _):
        bins = (samples - low) // width
        inside = (bins >= 0) & (bins < len(counts))
        return counts.index_add(0, bins * inside, inside.to(counts.dtype))

    return {
        "attention": lambda q, k, v, _, scale, *rest: functional.scaled_dot_product_attention(
            q, k, v, is_causal=rest[-1], scale=scale
        ),
        "histogram": histogram,
        "layernorm": lambda x, weight, bias, _, __, eps, ___: functional.layer_norm(
            x, x.shape[1:], weight, bias, eps
        ),
        "matmul": lambda a, b, *_: a @ b,
        "matmul_f16": lambda a, b, *_: a @ b,
        "prefix_sum": lambda x, *_: x.cumsum(1, dtype=torch.int32),
        "softmax": lambda x, *_: x.softmax(1),
        "stencil": stencil,
        "transpose": lambda src, *_: src.T.contiguous(),
        "vadd": lambda a, b, *_: a + b,
    }


def launcher(torch, case):
    """A function that launches the kernel on the current stream, and its arguments on the GPU."""
    args = [
        torch.tensor(x, device="cuda") if isinstance(x, np.ndarray) else x for x in case["args"]
    ]
    return lambda: ct.launch(torch.cuda.current_stream(), case["grid"], case["kernel"], args), args


def microseconds(torch, call):
    for _ in range(3):
        call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        call()
    spoiler = torch.empty(BEYOND_L2, dtype=torch.uint8, device="cuda")
    for _ in range(RUNS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        spoiler.zero_()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1e3 * start.elapsed_time(stop))
    return statistics.median(times)


def check(torch, name, size):
    case = case_of(name, size)
    launch, args = launcher(torch, case)
    launch()
    assert_right(case, [args[k].cpu().numpy() for k in case["outputs"]])


def race(torch, name):
    launch, args = launcher(torch, case_of(name))
    ours, peer = microseconds(torch, launch), peers(torch).get(name)
    if peer is None:
        return f"{ours:.1f}", "", "", ""
    others = [microseconds(torch, lambda f=f: f(*args)) for f in (peer, torch.compile(peer))]
    return *(f"{time:.1f}" for time in (ours, *others)), f"{min(others) / ours:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--check", action="store_true", help="only check the results")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no kernel {', '.join(sorted(unknown))}")
    if options.check:  # or else a stray access would land in PyTorch's pool, unnoticed
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    try:
        import torch
    except ImportError:
        parser.exit(1, "this needs PyTorch\n")
    if not torch.cuda.is_available():
        parser.exit(1, "this needs a GPU\n")

    for name in options.names or NAMES:
        for size in "small", "full":
            check(torch, name, size)
        print(f"{name} is right")
    if not options.check:
        print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
        table("microseconds", "stridewise", "PyTorch", "torch.compile", "our speed, of the best")
        for name in options.names or NAMES:
            row(name, *race(torch, name))


if __name__ == "__main__":
    main()
