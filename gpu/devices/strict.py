"""`strict-host`: the host device, but refusing what would fail on a GPU.

Its arrays are not NumPy's and have no buffer, so handing one to MPI, converting one implicitly
or mixing one with a host array is a TypeError, as with CuPy and an MPI that is not CUDA-aware.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from shardcheck.gpu.devices.base import Array
from shardcheck.gpu.devices.host import HostDevice
from shardcheck.gpu.devices.sources import Kernel, Out
from shardcheck.schema.dtypes import HostArray

# All that a strict array offers. A test holds each name to cupy.ndarray.
ATTRIBUTES = ("T", "dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides")
METHODS = ("astype", "copy", "reshape", "transpose", "view")
OPERATORS = (
    *("__add__", "__sub__", "__mul__", "__truediv__", "__radd__", "__rsub__", "__rmul__"),
    *("__iadd__", "__isub__", "__imul__", "__itruediv__", "__neg__"),
    *("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"),
    *("__getitem__", "__setitem__", "__len__", "__bool__"),
)


class StrictArray:
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, memory: HostArray) -> None:
        self.memory = memory

    def __getattr__(self, name: str) -> Any:
        if name in ATTRIBUTES:
            return _wrap(getattr(self.memory, name)) if name == "T" else getattr(self.memory, name)
        raise AttributeError(f"a strict-host array has no attribute {name!r}")

    @property
    def flags(self) -> SimpleNamespace:
        flags = self.memory.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("implicit conversion of a device array to a NumPy array")

    def __dlpack_device__(self) -> NoReturn:
        # The first thing that mpi4py asks of a buffer.
        raise TypeError("a device buffer was handed to MPI, which is not CUDA-aware")

    __dlpack__ = __dlpack_device__


def _unwrap(value: Any) -> Any:
    if isinstance(value, StrictArray):
        return value.memory
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(item) for item in value)
    return value


def _wrap(value: Any) -> Any:
    # CuPy has no scalars: where NumPy returns one, it returns a 0-D array.
    return StrictArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: _unwrap(value) for name, value in kwargs.items()}
        return _wrap(function(*_unwrap(args), **keywords))

    return call


for _name in (*METHODS, *OPERATORS):
    setattr(StrictArray, _name, _on_device(getattr(np.ndarray, _name)))


class _StrictNamespace:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _on_device(getattr(np, name))


class StrictHostDevice(HostDevice):
    name = "strict-host"
    xp = _StrictNamespace()

    def from_host(self, array: HostArray) -> Array:
        return StrictArray(super().from_host(array))

    def to_host(self, array: Array) -> HostArray:
        return super().to_host(_unwrap(array))

    def view(
        self, storage: Array, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Array:
        return StrictArray(super().view(_unwrap(storage), offset, shape, strides))

    def locate(self, array: Array) -> tuple[int, int]:
        return super().locate(_unwrap(array))

    def extend(self, array: Array, size: int) -> Array:
        return StrictArray(HostDevice().extend(_unwrap(array), size))

    def outgoing(self, array: Array) -> HostArray:
        return super().outgoing(_unwrap(array)).copy()

    def incoming(self, array: Array) -> tuple[HostArray, Callable[[], None]]:
        target, _ = super().incoming(_unwrap(array))
        staging = np.empty_like(target)
        return staging, lambda: np.copyto(target, staging)

    def launch(self, kernel: Kernel, blocks: int, threads: int, *args: Any) -> None:
        plain = (Out(_unwrap(a.array), a.whole) if isinstance(a, Out) else _unwrap(a) for a in args)
        super().launch(kernel, blocks, threads, *plain)
