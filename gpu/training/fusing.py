"""Arrays that lie side by side, so that one collective can reduce them all."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardcheck.gpu.devices import Array, device_of, get_device, resolve_device
from shardcheck.schema.dtypes import DTYPES, dtype_name
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import integers

# In bytes. CUDA's allocations have it, and the host device follows, so that both pad alike.
ALIGNMENT = 256


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def fused_zeros(shapes: Sequence[Sequence[int]], dtype: Any, device: str = "host") -> list[Array]:
    """Views of one allocation, each starting where the padded one before it ends."""
    xp, kind = get_device(resolve_device(device)).xp, DTYPES[dtype_name(dtype)]
    sides = [integers(shape, "shape") for shape in shapes]
    rooms = (padded(math.prod(shape) * kind.itemsize) // kind.itemsize for shape in sides)
    *starts, end = itertools.accumulate(rooms, initial=0)
    storage = xp.zeros(end, dtype=kind)
    return [
        storage[start : start + math.prod(shape)].reshape(shape)
        for start, shape in zip(starts, sides, strict=True)
    ]


def fused_view(arrays: Mapping[str, Array]) -> Array:
    """One flat view from the first array's start to the last one's end. Nothing is copied."""
    (leader, first), *_ = arrays.items()
    device = device_of(first, leader)
    for name, array in arrays.items():
        if device_of(array, name) is not device or array.dtype != first.dtype:
            raise InputError(
                f"fused tensors differ in dtype or device: {leader} is {first.dtype} on "
                f"{device.name}, {name} is {array.dtype} on {device_of(array).name}"
            )
        if not array.flags.c_contiguous or not getattr(array.flags, "writeable", True):
            raise InputError(f"the fused tensor {name} is not C-contiguous, or is read-only")
    # An empty array takes no room, and its address means nothing.
    filled = [(name, array, *device.locate(array)) for name, array in arrays.items() if array.size]
    for (before, array, home, start), (name, _, other, address) in itertools.pairwise(filled):
        # Between two allocations, the padding would be the allocator's own memory.
        if other != home or address != start + padded(array.nbytes):
            gap = "is in another allocation" if other != home else f"is {address - start} bytes on"
            raise InputError(
                f"fused tensors are not adjacent: {name} must start {padded(array.nbytes)} bytes "
                f"after {before} does, but {gap}. Make them with fused_zeros"
            )
    if not filled:
        return first.reshape(-1)
    (_, head, _, start), (_, tail, _, address) = filled[0], filled[-1]
    return device.extend(head, address + tail.nbytes - start)
