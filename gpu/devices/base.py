"""What the collectives need of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from shardcheck.gpu.devices.sources import Kernel
from shardcheck.schema.dtypes import HostArray

# A CuPy array on `cuda`, a NumPy array on `host`.
Array: TypeAlias = Any

# For a pointer parameter that may be absent.
NULL = np.uint64(0)

_BLOCK_THREADS = 256
_MAX_BLOCKS = 65_535


class Device(ABC):
    name: str
    # The array library. Call it as `xp.name(...)`: a test holds every such call to CuPy.
    xp: Any
    # Neighbouring threads of a GPU should read neighbouring elements; a CPU wants long loops.
    columns_per_thread = 1

    @property
    @abstractmethod
    def blocks_to_fill(self) -> int:
        """How many blocks of work keep the device evenly busy."""

    @abstractmethod
    def hardware(self) -> str:
        """The processor's name."""

    @abstractmethod
    def from_host(self, array: HostArray) -> Array:
        """A C-ordered copy on this device."""

    @abstractmethod
    def to_host(self, array: Array) -> HostArray:
        """A C-ordered copy on the host, complete on return."""

    @abstractmethod
    def view(
        self, storage: Array, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Array:
        """A view of 1-D `storage`; offset and strides count elements."""

    @abstractmethod
    def locate(self, array: Array) -> tuple[int, int]:
        """Which allocation an array lies in, and the address of its first element."""

    def extend(self, array: Array, size: int) -> Array:
        """A flat view of `size` bytes from the start of an array; its allocation must hold them."""
        xp = self.xp
        longer = xp.lib.stride_tricks.as_strided(as_bytes(array), shape=(size,), strides=(1,))
        return longer.view(array.dtype)

    @abstractmethod
    def outgoing(self, array: Array) -> HostArray:
        """The bytes of a C-contiguous array, where MPI may read them."""

    @abstractmethod
    def incoming(self, array: Array) -> tuple[HostArray, Callable[[], None]]:
        """Where MPI may write a C-contiguous array's bytes, and what to call once it has."""

    def direct(self, comm: Any) -> Callable[[Array], Any] | None:
        """Where `comm` can reach this device's memory unstaged, what makes an array its buffer."""
        return None

    @abstractmethod
    def launch(self, kernel: Kernel, blocks: int, threads: int, *args: Any) -> None:
        """Runs a kernel. Arguments are C-contiguous arrays, `Out`s of those, and NumPy scalars."""

    def launch_over(self, kernel: Kernel, items: int, *args: Any) -> None:
        """Runs a kernel whose threads stride over `items` work items."""
        if items:
            blocks = min(-(-items // _BLOCK_THREADS), _MAX_BLOCKS)
            self.launch(kernel, blocks, min(items, _BLOCK_THREADS), *args)

    def require_usable(self, array: Array, name: str) -> None:  # noqa: B027
        """Refuses an array of this kind that kernels launched now could not reach."""

    def stream_scope(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes scopes that put work on the stream that is current now, and drain it on exit."""
        return nullcontext

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all work on this device."""


def as_bytes(array: Array) -> Array:
    """A flat byte view. MPI has no bfloat16, so every message travels as bytes."""
    if not array.flags.c_contiguous:
        raise ValueError("only a C-contiguous array can be sent or received")
    return array.reshape(-1).view(np.uint8)
