"""Compares a device's PTX instructions with the models that the host device runs in their place."""

import functools

import numpy as np

from shardcheck.gpu.devices.base import Device
from shardcheck.gpu.devices.sources import HALF_TYPES, SELF_TEST, Kernel, Module, Out
from shardcheck.schema.dtypes import DTYPES, DType, HostArray

LANES = 32
# The words of Results in self_test.cu.
_INSTRUCTIONS = ("mma.sync",) * 4 + ("fma as a sum", "fma as a product", "lop3")


def registers(dtype: DType, seed: int) -> HostArray:
    """Each lane's Fragments. Every sum of products is exact in float32, whatever its order."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(-255, 256, (LANES, 8)), rng.integers(-63, 64, (LANES, 4))
    a = a * 2.0 ** rng.integers(-4, 1, a.shape)
    c = rng.integers(-999, 1000, (LANES, 4)).astype(np.float32)
    return np.hstack([x.view(np.int32) for x in (a.astype(dtype), b.astype(dtype), c)])


def run_instructions(
    device: Device, dtype: str, given: HostArray, module: Module = SELF_TEST
) -> list[HostArray]:
    """Each lane's Results, from the instructions and from their models."""
    results = [device.xp.empty((LANES, len(_INSTRUCTIONS)), dtype=np.int32) for _ in range(2)]
    kernel = Kernel(module, f"run_instructions<{HALF_TYPES[dtype]}>")
    device.launch(kernel, 1, LANES, device.from_host(given), *map(Out, results))
    return list(map(device.to_host, results))


@functools.cache
def require_modelled_instructions(device: Device, module: Module = SELF_TEST) -> None:
    for seed, dtype in enumerate([*HALF_TYPES] * 4):
        real, modelled = run_instructions(device, dtype, registers(DTYPES[dtype], seed), module)
        for lane, word in np.argwhere(real != modelled):
            raise RuntimeError(
                f"self-test: {_INSTRUCTIONS[word]} on {dtype} gives lane {lane} the bits "
                f"{real.view(np.uint32)[lane, word]:#x} on {device.name}, but "
                f"{modelled.view(np.uint32)[lane, word]:#x} in the model that the kernels assume"
            )
