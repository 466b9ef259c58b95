"""Where arrays live and kernels run: `cuda`, `host`, and `strict-host` for tests."""

import functools
import sys

import numpy as np

from shardcheck.gpu.devices.base import Array, Device
from shardcheck.gpu.devices.cuda import CudaDevice, why_no_gpu
from shardcheck.gpu.devices.host import HostDevice
from shardcheck.gpu.devices.shapes import SHAPES, Hollow
from shardcheck.gpu.devices.strict import StrictArray, StrictHostDevice
from shardcheck.schema.errors import InputError

__all__ = ["Array", "Device", "device_of", "get_device", "resolve_device"]

_DEVICES: dict[str, type[Device]] = {
    "cuda": CudaDevice,
    "host": HostDevice,
    "strict-host": StrictHostDevice,
}


def resolve_device(name: str) -> str:
    """The device that `name` stands for on this machine."""
    if name == "auto":
        return "host" if why_no_gpu() else "cuda"
    if name not in _DEVICES:
        raise InputError(f"unknown device {name!r}; choose from auto, {', '.join(_DEVICES)}")
    if name == "cuda" and (reason := why_no_gpu()):
        raise InputError(f"the cuda device needs a GPU, but {reason}")
    return name


@functools.cache
def get_device(name: str) -> Device:
    return _DEVICES[name]()


def device_of(array: object, name: str = "x") -> Device:
    if isinstance(array, np.ndarray):
        return SHAPES if type(array) is Hollow else get_device("host")
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return get_device("cuda")
    if isinstance(array, StrictArray):
        return get_device("strict-host")
    raise InputError(f"{name} must be a NumPy or CuPy array, not {type(array).__name__}")
