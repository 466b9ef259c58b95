"""The `host` device: NumPy arrays, and the CUDA sources built for the CPU."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardcheck.gpu.devices.base import Array, Device, as_bytes
from shardcheck.gpu.devices.host_build import load_module
from shardcheck.gpu.devices.sources import Kernel
from shardcheck.schema.dtypes import HostArray


class HostDevice(Device):
    name = "host"
    xp: Any = np

    def from_host(self, array: HostArray) -> Array:
        return np.array(array, order="C")

    def to_host(self, array: Array) -> HostArray:
        return np.array(array, order="C")

    def view(
        self, storage: Array, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Array:
        size = storage.itemsize
        steps = [stride * size for stride in strides]
        return np.ndarray(tuple(shape), storage.dtype, storage.view(np.uint8), offset * size, steps)

    def locate(self, array: Array) -> tuple[int, int]:
        owner = array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        return id(owner), array.ctypes.data

    def outgoing(self, array: Array) -> HostArray:
        return np.asarray(as_bytes(array))

    def incoming(self, array: Array) -> tuple[HostArray, Callable[[], None]]:
        return as_bytes(array), lambda: None

    def launch(self, kernel: Kernel, blocks: int, threads: int, *args: Any) -> None:
        values = [_parameter(kernel, arg) for arg in args]
        addresses = (ctypes.c_void_p * len(args))(*(value.ctypes.data for value in values))
        sizes = (ctypes.c_size_t * len(args))(*(value.itemsize for value in values))
        error = load_module(kernel.module)[kernel.name](
            blocks, threads, len(args), addresses, sizes
        )
        if error:
            raise RuntimeError(f"kernel {kernel.name}: {error.decode()}")


def _parameter(kernel: Kernel, arg: Any) -> HostArray:
    """The bytes that the kernel receives: a scalar's own, or an array's address."""
    if isinstance(arg, np.generic):
        return np.array(arg)
    if isinstance(arg, np.ndarray) and arg.flags.c_contiguous:
        return np.array(arg.ctypes.data, np.uintp)
    raise TypeError(f"kernel {kernel.name} takes C-contiguous arrays and NumPy scalars")
