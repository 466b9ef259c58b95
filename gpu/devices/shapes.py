"""Arrays with a shape and no data, on which the simulator can time a reduction of any size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardcheck.gpu.devices.base import Array
from shardcheck.gpu.devices.host import HostDevice
from shardcheck.schema.dtypes import HostArray

_ONE_ELEMENT = bytearray(32)


class Hollow(np.ndarray[Any, Any]):
    """All its strides are 0, and writing to it does nothing."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def hollow(shape: int | Sequence[int], dtype: Any) -> Hollow:
    sides = (shape,) if isinstance(shape, int) else tuple(shape)
    return Hollow(sides, dtype, _ONE_ELEMENT, 0, (0,) * len(sides))


class _Namespace:
    empty = staticmethod(hollow)

    def empty_like(self, array: Array) -> Hollow:
        return hollow(array.shape, array.dtype)

    def add(self, left: Array, right: Array, out: Array) -> None:
        pass


class ShapesDevice(HostDevice):
    """Enough for the sums of `all_reduce`."""

    name = "shapes"
    xp = _Namespace()

    def outgoing(self, array: Array) -> HostArray:
        return hollow(array.nbytes, np.uint8)

    def incoming(self, array: Array) -> tuple[HostArray, Callable[[], None]]:
        return self.outgoing(array), lambda: None


SHAPES = ShapesDevice()
