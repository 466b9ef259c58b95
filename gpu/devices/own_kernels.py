"""A user's CUDA kernel, on whichever device its arrays are."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardcheck.gpu.devices import device_of
from shardcheck.gpu.devices.sources import Kernel, Module, Out
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import integer


@dataclass(frozen=True)
class CudaKernel:
    """`outputs` are the places of the arrays that it must write whole, and may not read first."""

    source: str
    name: str
    outputs: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) or not isinstance(self.name, str):
            raise InputError("a CudaKernel takes its source and its name as text")

    def __call__(self, blocks: int, threads: int, *args: Any) -> None:
        """Takes C-contiguous arrays, and NumPy scalars of the parameters' exact types."""
        for arg in args:
            if isinstance(arg, int | float) and not isinstance(arg, np.generic):
                raise InputError(f"give {arg!r} to {self.name} as a NumPy scalar, such as np.int32")
        arrays = [arg for arg in args if not isinstance(arg, np.generic)]
        if not arrays:
            raise InputError(f"{self.name} needs an array, which decides its device")
        marked = [Out(arg) if i in self.outputs else arg for i, arg in enumerate(args)]
        grid = integer(blocks, "blocks", 1, 2**31 - 1), integer(threads, "threads", 1, 1024)
        device_of(arrays[0]).launch(_kernel(self.source, self.name), *grid, *marked)


@functools.cache
def _kernel(source: str, name: str) -> Kernel:
    return Kernel(Module(Path("kernel.cu"), (name,), source), name)
