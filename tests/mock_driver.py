"""A stand-in for `cuda.bindings.driver` whose GPUs are the emulator, and arrays on those."""

import ctypes
import enum
import types

import numpy as np

from stridewise.emulator.launches import Geometry, Program
from stridewise.emulator.memory import Span
from stridewise.tile import buffers

CUresult = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_VALUE": 1})
OK = CUresult.CUDA_SUCCESS
CUDA = 2  # among DLPack's kinds of device


class DeviceArray:
    def __init__(self, host, device):
        self.host, self.device, self.streams = host, device, []

    def __dlpack_device__(self):
        return CUDA, self.device

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        capsule = self.host.__dlpack__()
        tensor = buffers._Tensor.from_address(buffers._capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = CUDA, self.device
        return capsule


class Driver:
    """It holds its callers to the documented rules. A launch runs when its stream is waited for."""

    CUdevice_attribute = types.SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=75,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=76,
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE=38,
    )
    CUfunction_attribute = types.SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
    CUstream = int

    def __init__(self, capabilities):
        self.capabilities = capabilities
        self.is_ready, self.contexts, self.memory = False, [], {}
        self.modules, self.launches, self.queued, self.filled = [], [], {}, []

    def array(self, host, device=0):
        host = host.copy()
        self.memory[host.ctypes.data] = host
        return DeviceArray(host, device)

    def _later(self, stream, action):
        assert self.contexts
        self.queued.setdefault(stream, []).append(action)
        return (OK,)

    def cuStreamSynchronize(self, stream):
        for action in self.queued.pop(stream, ()):
            action()
        return (OK,)

    def cuInit(self, flags):
        self.is_ready = flags == 0
        return (OK,)

    def cuDeviceGet(self, ordinal):
        assert self.is_ready
        return OK if ordinal < len(self.capabilities) else CUresult(1), ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, 4096 if attribute == 38 else self.capabilities[device][attribute - 75]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, f"context {device}"

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        ptx, context = image[:-1].decode(), self.contexts[-1]
        self.modules.append(types.SimpleNamespace(ptx=ptx, context=context, shared=48 << 10))
        return OK, self.modules[-1]

    def cuModuleGetFunction(self, module, name):
        module.program = Program(module.ptx, name.decode())
        return OK, module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        function.shared = value
        return (OK,)

    def cuLaunchKernel(self, function, *rest):
        *sizes, shared, stream, parameters, extra = rest
        assert (function.context, extra) == (self.contexts[-1], 0) and shared <= function.shared
        listing = function.program.listing
        pointers = (ctypes.c_void_p * len(listing.parameters)).from_address(parameters)
        words = [
            int.from_bytes(ctypes.string_at(pointer, listing.sizes[name]), "little")
            for pointer, name in zip(pointers, listing.parameters, strict=True)
        ]

        def run():
            memory = [Span(at, x.nbytes, True) for at, x in self.memory.items()]
            function.program.launch(Geometry(sizes[:3], sizes[3:], shared), words, memory)

        self.launches.append((function.context, stream))
        return self._later(stream, run)

    def cuMemAllocAsync(self, size, stream):
        return OK, self.array(np.full(size, 0xEE, np.uint8)).host.ctypes.data

    def cuMemFreeAsync(self, address, stream):
        return self._later(stream, lambda: self.memory.pop(address))

    def cuMemsetD8Async(self, to, value, size, stream):
        self.filled.append(size)
        return self._later(stream, lambda: ctypes.memset(to, value, size))

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        data = ctypes.string_at(source, size)
        return self._later(stream, lambda: ctypes.memmove(to, data, size))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        return self._later(stream, lambda: ctypes.memmove(to, source, size))
