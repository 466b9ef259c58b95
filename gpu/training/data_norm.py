"""Paddle's data_norm. A summary is a [3, C] array: each channel's size, sum and square sum."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from shardcheck.gpu.agreement import agreeing
from shardcheck.gpu.collectives.reducing import all_reduce
from shardcheck.gpu.devices import Array, Device, device_of
from shardcheck.gpu.devices.sources import DATA_NORM, REAL_TYPES, Kernel, Out
from shardcheck.gpu.training.rings import resolve_ring
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import number

# As in data_norm.cu.
_WIDTH, _MOST_LANES = 32, 32
_ROWS_A_LANE = 8


class Normalised(NamedTuple):
    y: Array
    means: Array
    scales: Array


class DataNormStep(NamedTuple):
    dx: Array
    # The batch's own summary; with sync_stats, the sum of all ranks'.
    statistics: Array
    summary: Array


def data_norm(x: Array, summary: Array) -> Normalised:
    """(x - sum / size) * sqrt(size / square_sum), for x of [N, C]."""
    device, (x, summary) = _checked(x=x, summary=summary)
    xp, (rows, channels) = device.xp, _sizes(x)
    (means, scales), y = _means_and_scales(device, summary), xp.empty(x.shape, dtype=x.dtype)
    device.launch_over(_kernel("normalise", x), x.size, x, means, scales, rows, channels, Out(y))
    return Normalised(y, means, scales)


def data_norm_backward(
    x: Array,
    dy: Array,
    summary: Array,
    *,
    epsilon: float = 1e-5,
    decay: float = 0.9999999,
    sync_stats: bool = False,
    ring_id: int = 0,
) -> DataNormStep:
    """The gradient of x, and the next summary: summary * decay + statistics.

    An empty batch has statistics of zero, so it weighs nothing among the ranks.
    """
    group = resolve_ring(ring_id) if sync_stats else None
    with agreeing(group, "data_norm_backward") if group else nullcontext() as call:
        device, (x, dy, summary) = _checked(x=x, dy=dy, summary=summary)
        # Both are float32 even for float64 data, as in Paddle.
        epsilon32, decay32 = map(np.float32, require_constants(epsilon, decay))
        if call:
            call.same(channels=x.shape[1], dtype=x.dtype, epsilon=epsilon32, decay=decay32)
        # Here, so that a rank that cannot build the kernels tells the others.
        means, scales = _means_and_scales(device, summary)
    xp, (rows, channels) = device.xp, _sizes(x)
    dx, statistics, updated = (xp.empty(a.shape, dtype=x.dtype) for a in (x, summary, summary))
    device.launch_over(_kernel("input_gradient", x), x.size, dy, scales, rows, channels, Out(dx))
    if channels:
        blocks, lanes = -(-x.shape[1] // _WIDTH), min(1 + len(x) // _ROWS_A_LANE, _MOST_LANES)
        arguments = x, means, rows, channels, epsilon32, Out(statistics)
        device.launch(_kernel("batch_statistics", x), blocks, lanes * _WIDTH, *arguments)
    if group:
        all_reduce(group, statistics, out=statistics)
    count, update = np.int64(summary.size), _kernel("decayed_update", x)
    device.launch_over(update, summary.size, summary, statistics, count, decay32, Out(updated))
    return DataNormStep(dx, statistics, updated)


def require_constants(epsilon: float, decay: float) -> tuple[float, float]:
    # 0.001 as a float32 is a little above 0.001.
    most = float(np.float32(0.001))
    return number(epsilon, "epsilon", 0, most), number(decay, "decay", 0, 1)


def _means_and_scales(device: Device, summary: Array) -> tuple[Array, Array]:
    xp, channels = device.xp, summary.shape[1]
    means, scales = (xp.empty(channels, dtype=summary.dtype) for _ in range(2))
    kernel = _kernel("means_and_scales", summary)
    device.launch_over(kernel, channels, summary, np.int64(channels), Out(means), Out(scales))
    return means, scales


def _checked(**arrays: Array) -> tuple[Device, list[Array]]:
    x, device = arrays["x"], device_of(arrays["x"])
    if x.ndim != 2 or x.dtype.name not in REAL_TYPES:
        raise InputError(f"x must be [N, C] of float32 or float64, not {x.dtype}{list(x.shape)}")
    for name, array in arrays.items():
        shape = (3, x.shape[1]) if name == "summary" else x.shape
        home = device_of(array, name)
        if (home, array.dtype, array.shape) != (device, x.dtype, shape):
            raise InputError(
                f"{name} must be {x.dtype}{list(shape)} on {device.name}, "
                f"not {array.dtype}{list(array.shape)} on {home.name}"
            )
        device.require_usable(array, name)
    return device, [device.xp.ascontiguousarray(array) for array in arrays.values()]


def _sizes(x: Array) -> tuple[Any, Any]:
    return np.int64(x.shape[0]), np.int64(x.shape[1])


def _kernel(name: str, like: Array) -> Kernel:
    return Kernel(DATA_NORM, f"{name}<{REAL_TYPES[like.dtype.name]}>")
