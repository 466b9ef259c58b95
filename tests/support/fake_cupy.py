"""Stands in for CuPy, with streams that do nothing until they are synchronised.

It shows that CudaDevice's own logic is right. It says nothing about a real GPU.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np


class Stream:
    def __init__(self, cupy):
        self.cupy, self.queued = cupy, []

    def __enter__(self):
        self.cupy.streams.append(self)

    def __exit__(self, *_):
        self.cupy.streams.pop()

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


class FakeCupy:
    def __init__(self):
        cupy = self
        self.streams = [Stream(self)]
        self.pinned = []

        class Array(np.ndarray):
            def get(self, out, blocking):
                cupy.require_pinned(out)
                cupy.streams[-1].queued.append(lambda: np.copyto(out, self))
                if blocking:
                    cupy.streams[-1].synchronize()

            def set(self, array):
                cupy.require_pinned(array)
                cupy.streams[-1].queued.append(lambda: np.copyto(self, array))

        self.ndarray = Array
        self.cuda = SimpleNamespace(
            alloc_pinned_memory=self.alloc_pinned_memory,
            get_current_stream=lambda: self.streams[-1],
            Device=lambda number: nullcontext(),
            runtime=SimpleNamespace(getDevice=lambda: 0),
        )

    def alloc_pinned_memory(self, size):
        # The real pool rounds sizes up.
        self.pinned.append(np.zeros(size + 512, np.uint8))
        return self.pinned[-1]

    def require_pinned(self, array):
        assert any(np.shares_memory(array, block) for block in self.pinned)
