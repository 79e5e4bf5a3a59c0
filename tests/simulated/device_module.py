"""What `torch.cuda` is to a GPU."""

import contextlib
import ctypes
import functools
import struct
import types

import torch


class DeviceModule(types.ModuleType):
    Stream, Event = torch.Stream, torch.Event

    def __init__(self, name, library):
        super().__init__(f"torch.{name}")
        self._library = library
        library.generator_state.restype = ctypes.POINTER(ctypes.c_uint64 * 2)
        self.random = self  # Trainer asks `torch.mlu.random` for the generator's state.
        self._initialized = True  # Without it, `checkpoint` does not keep the device's random state.
        self.amp = types.SimpleNamespace(GradScaler=functools.partial(torch.amp.GradScaler, name))
        self.cnpx = None  # DeepSpeed's profiler marks.

    def is_available(self):
        return True

    is_initialized = is_available

    def is_bf16_supported(self):
        return True

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self):
        return False

    # Devices

    def device_count(self):
        return self._library.device_count()

    def current_device(self):
        return self._library.current_device()

    def set_device(self, device):
        self._library.set_device(self._index(device))

    def _index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index

    @contextlib.contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def get_device_properties(self, device=None):
        return types.SimpleNamespace(name="simulated", total_memory=2**34)

    def get_device_name(self, device=None):
        return self.get_device_properties(device).name

    # Streams. There is one, and it is never behind.

    def current_stream(self, device=None):
        return torch.accelerator.current_stream(self._index(device))

    default_stream = current_stream

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        pass

    # Memory is not counted.

    def memory_allocated(self, device=None):
        return 0

    max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated
    empty_cache = reset_peak_memory_stats = synchronize

    def memory_stats(self, device=None):
        return {}

    # Random numbers

    def _seed_and_offset(self, device=None):
        return self._library.generator_state(self._index(device)).contents

    def manual_seed(self, seed, device=None):
        self._seed_and_offset(device)[:] = seed, 0

    def manual_seed_all(self, seed):
        for index in range(self.device_count()):
            self.manual_seed(seed, index)

    def initial_seed(self):
        return self._seed_and_offset()[0]

    def get_rng_state(self, device=None):
        return torch.tensor(list(bytes(self._seed_and_offset(device))), dtype=torch.uint8, device="cpu")

    def set_rng_state(self, state, device=None):
        if not state.is_cpu or state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        self._seed_and_offset(device)[:] = struct.unpack("QQ", bytes(state.tolist()))

    def get_rng_state_all(self):
        return [self.get_rng_state(index) for index in range(self.device_count())]

    def set_rng_state_all(self, states):
        for index, state in enumerate(states):
            self.set_rng_state(state, index)
