"""An XLA FFI target that runs Python on a call's buffers. The emulator is entered by it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import jax

from stridewise.runtime import bridge
from stridewise.runtime.native import words

TARGET = "stridewise_emulator"

_OPERANDS, _RESULTS = 7, 12  # words of XLA_FFI_CallFrame
_callbacks: dict[str, Callable[[list[int], list[int]], None]] = {}


def register(key: str, callback: Callable[[list[int], list[int]], None]) -> None:
    """The callback gets the addresses of the operands and of the results. It may raise."""
    _handler()
    _callbacks[key] = callback


def _execute(address: int) -> Any:
    frame = words(address)
    if bridge.answer_handshake(frame, state_type=0):
        return None
    operands, results = (
        [words(buffer)[3] for buffer in words(frame[start + 2])[: frame[start]]]
        for start in (_OPERANDS, _RESULTS)
    )
    try:
        _callbacks[bridge.key_in(frame)](operands, results)
    except Exception as error:
        return bridge.error(frame, f"the emulator faulted: {error}")
    return None


@functools.cache
def _handler() -> Any:
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_execute)
    capsule: Any = jax.ffi.pycapsule
    jax.ffi.register_ffi_target(TARGET, capsule(handler))
    return handler
