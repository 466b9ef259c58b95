"""Checks on the arrays of the MoE ops. Each error names its argument."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from shardcheck.gpu.devices import Array, Device, device_of
from shardcheck.gpu.devices.sources import HALF_TYPES, Kernel, Module
from shardcheck.schema.dtypes import DTYPES, DType
from shardcheck.schema.errors import InputError

# Of K. Two groups of 64 rows share a byte of local scales.
DEPTH_UNIT = 128
# Kernels count a tile's rows times a matrix's side in 32 bits.
LONGEST_SIDE = 2**24
_LOAD_BYTES = 16


def shape_of(
    array: Any, name: str, dtypes: Collection[str], sides: Sequence[int | str]
) -> tuple[int, ...]:
    """A side given as a name may have any length. Only `shape` and `dtype` are read."""
    if array is None:
        raise InputError(f"{name} is required")
    try:
        shape, dtype = tuple(array.shape), np.dtype(array.dtype)
    except (AttributeError, TypeError):
        raise InputError(f"{name} must be an array, not {type(array).__name__}") from None
    if not any(dtype == DTYPES[name] for name in dtypes):
        raise InputError(f"{name} must be {' or '.join(dtypes)}, not {dtype}")
    pairs = zip(sides, shape, strict=False)
    if len(shape) != len(sides) or any(isinstance(n, int) and n != side for n, side in pairs):
        wanted = ", ".join(map(str, sides))
        raise InputError(f"{name} must have the shape [{wanted}], not {list(shape)}")
    return shape


def require_format_sides(name: str, depth: int, width: int) -> None:
    if depth % DEPTH_UNIT or not 0 < depth <= LONGEST_SIDE:
        raise InputError(f"{name} has K = {depth}, which must be a multiple of 128 up to 2^24")
    if width % 8 or not 0 < width <= LONGEST_SIDE:
        raise InputError(f"{name} has N = {width}, which must be a multiple of 8 up to 2^24")


def common_device(arrays: Mapping[str, Array]) -> Device:
    """Of those that are given."""
    homes = {name: device_of(array, name) for name, array in arrays.items() if array is not None}
    first, device = next(iter(homes.items()))
    for name, home in homes.items():
        if home is not device:
            raise InputError(f"{name} is on {home.name}, but {first} is on {device.name}")
        device.require_usable(arrays[name], name)
    return device


def loadable(device: Device, array: Array) -> Array:
    """The array, or a copy if kernels could not load it 16 bytes at a time."""
    fits = array.flags.c_contiguous and device.locate(array)[1] % _LOAD_BYTES == 0
    return array if fits else array.copy(order="C")


def kernel_for(module: Module, name: str, like: Array) -> Kernel:
    return _kernel(module, name, like.dtype)


@functools.cache
def _kernel(module: Module, name: str, dtype: DType) -> Kernel:
    return Kernel(module, name.format(HALF_TYPES[dtype.name]))
