"""A stand-in for `cuda.bindings.driver` whose GPUs are the emulator, and arrays on those."""

import contextlib
import ctypes
import enum
import types

import numpy as np

from stridewise.emulator.launches import Geometry, Program
from stridewise.emulator.memory import Span
from stridewise.tile import buffers


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_READY = 600


OK = CUresult.CUDA_SUCCESS
GLOBAL, RELAXED = 0, 2  # a thread's modes while graphs are captured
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


def by_interface(array, **entries):
    """The same memory, with nothing but `__cuda_array_interface__`."""
    interface = array.host.__array_interface__ | entries
    return types.SimpleNamespace(__cuda_array_interface__=interface)


def torch_stand_in():
    """As PyTorch does, it exports only tensors that are on the current GPU."""
    current = [0]

    class Tensor(DeviceArray):
        is_cuda = True

        def __dlpack__(self, *, stream=None):
            if self.device != current[-1]:
                raise BufferError("the tensor is not on the current GPU")
            return super().__dlpack__(stream=stream)

    @contextlib.contextmanager
    def device(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    return types.SimpleNamespace(Tensor=Tensor, cuda=types.SimpleNamespace(device=device))


class Driver:
    """It holds its callers to the documented rules. A launch runs when its stream is waited for."""

    CUdevice_attribute = types.SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=75,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=76,
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE=38,
    )
    CUfunction_attribute = types.SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
    CUpointer_attribute = types.SimpleNamespace(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9)
    CUstreamCaptureMode = types.SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=RELAXED)
    CUevent_flags = types.SimpleNamespace(CU_EVENT_DISABLE_TIMING=2)
    CUstream = int

    def __init__(self, capabilities):
        self.capabilities = capabilities
        self.is_ready, self.contexts, self.memory = False, [], {}
        self.modules, self.launches, self.queued, self.filled = [], [], {}, []
        self.owners, self.stream_contexts, self.events = {}, {}, []
        self.captures, self.mode = {}, GLOBAL  # the actions of each stream that is capturing

    def array(self, host, device=0):
        host = host.copy()
        self.memory[host.ctypes.data], self.owners[host.ctypes.data] = host, device
        return DeviceArray(host, device)

    @contextlib.contextmanager
    def capturing(self, stream):
        """Gives a function that replays the graph."""
        actions = self.captures[stream] = []
        yield lambda: [action() for action in actions]
        del self.captures[stream]

    def _later(self, stream, action):
        assert self.contexts
        self.captures.get(stream, self.queued.setdefault(stream, [])).append(action)
        return (OK,)

    def cuStreamIsCapturing(self, stream):
        assert self.contexts
        return OK, int(stream in self.captures)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, old = mode, self.mode
        return OK, old

    def cuStreamGetCtx(self, stream):
        return OK, self.stream_contexts.get(stream, self.contexts[-1])

    def cuEventCreate(self, flags):
        self.events.append(types.SimpleNamespace(number=object(), pending=0, stream=None))
        return OK, self.events[-1]

    def cuEventRecord(self, event, stream):
        assert event in self.events and stream not in self.captures
        event.pending, event.stream = event.pending + 1, stream
        return self._later(stream, lambda: setattr(event, "pending", event.pending - 1))

    def cuEventQuery(self, event):
        assert event in self.events and (self.mode == RELAXED or not self.captures)
        return (CUresult.CUDA_ERROR_NOT_READY if event.pending else OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        assert event in self.events and stream not in self.captures
        return self._later(stream, lambda: self.cuStreamSynchronize(event.stream))

    def cuEventDestroy(self, event):
        self.events.remove(event)
        return (OK,)

    def cuPointerGetAttribute(self, attribute, address):
        assert self.is_ready and attribute == 9
        for start, host in self.memory.items():
            if start <= address < start + host.nbytes:
                return OK, self.owners[start]
        return CUresult.CUDA_ERROR_INVALID_VALUE, None

    def cuStreamSynchronize(self, stream):
        assert stream not in self.captures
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

    def cuModuleUnload(self, module):
        assert module.context == self.contexts[-1]
        del module.program  # so a launch that is still queued fails
        self.modules = [other for other in self.modules if other is not module]
        return (OK,)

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
        if self.cuStreamGetCtx(stream)[1] != function.context:
            return (CUresult.CUDA_ERROR_INVALID_HANDLE,)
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
        assert stream not in self.captures  # a replay would read the host's memory anew
        data = ctypes.string_at(source, size)
        return self._later(stream, lambda: ctypes.memmove(to, data, size))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        return self._later(stream, lambda: ctypes.memmove(to, source, size))
