"""Which of our targets serves the platform that a program's arrays are on."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from stridewise.errors import UnsupportedError
from stridewise.pipeline.options import Options
from stridewise.runtime import native, nvidia


def on_platforms(options: Options, platforms: Sequence[str]) -> Options | None:
    """The options with their target settled, or None if XLA is to run all of the program."""
    if reason := native.obstacle():
        if not options.fallback:
            raise UnsupportedError(f"{reason}. With fallback=True, XLA runs the program.")
        _warn_once(f"{reason}. XLA runs the program instead.")
        return None
    platform = " and ".join(platforms)
    target = platform if options.target == "auto" else options.target
    missing, arch = [], gpu_architecture() if target == "cuda" else None
    if target not in ("cpu", "cuda", "emulator"):
        missing.append(f"Stridewise has no code for {platform}")
    elif platform != ("cuda" if target == "cuda" else "cpu"):
        no_gpu = "JAX finds no NVIDIA GPU, for which it needs a driver and 'jax[cuda13]'"
        missing.append(f"the arrays are on {platform}" if arch or target != "cuda" else no_gpu)
    elif arch and not nvidia.is_supported(arch):
        missing.append(f"the GPU is {arch}, which is older than {nvidia.OLDEST}")
    if target == "cuda" and not nvidia.find(nvidia.LIBDEVICE):
        missing.append(f"NVIDIA's libdevice was not found; {nvidia.INSTALL}")
    if not missing:
        return dataclasses.replace(options, target=target, arch=arch or options.arch)
    if options.fallback and options.target == "auto":
        return None
    raise UnsupportedError(f'target="{options.target}": {", and ".join(missing)}')


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def gpu_architecture() -> str | None:
    """Of the first NVIDIA GPU that JAX has, if any."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return f"sm_{device.compute_capability.replace('.', '')}"


def is_on_gpu(array: Any) -> bool:
    return isinstance(array, jax.Array) and all(d.platform != "cpu" for d in array.devices())
