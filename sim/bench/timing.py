"""Times calls side by side, so that a change in the machine's speed meets all of them."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardcheck.gpu.devices import Device

# A sample repeats its call until it lasts this long, which hides the cost of synchronising.
_SAMPLE_SECONDS = 0.005
_FEWEST_SAMPLES, _MOST_SAMPLES, _POINT_SECONDS = 5, 50, 0.5
# Far more than any cache holds.
_COPY_BYTES = {"cuda": 2**30}
_HOST_COPY_BYTES = 2**27


class Timing(NamedTuple):
    # Of one call.
    median: float
    # The interquartile range over the median.
    spread: float
    samples: int
    # What the last timed call returned.
    result: Any


def time_calls(device: Device, calls: Mapping[str, Callable[[], Any]]) -> dict[str, Timing]:
    results = {}

    def sample(name: str, repeats: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            results[name] = calls[name]()
        device.synchronize()
        return (time.perf_counter() - start) / repeats

    # The first call builds kernels and fills memory pools.
    warm = {name: min(sample(name, 1), sample(name, 1)) for name in calls}
    repeats = {name: max(1, int(_SAMPLE_SECONDS / seconds)) for name, seconds in warm.items()}
    one_round = sum(repeats[name] * seconds for name, seconds in warm.items())
    rounds = int(np.clip(_POINT_SECONDS / one_round, _FEWEST_SAMPLES, _MOST_SAMPLES))
    samples = [[sample(name, repeats[name]) for name in calls] for _ in range(rounds)]
    quartiles = np.percentile(samples, [25, 50, 75], axis=0).T.tolist()
    return {
        name: Timing(median, (high - low) / median, rounds, results[name])
        for name, (low, median, high) in zip(calls, quartiles, strict=True)
    }


def memory_bandwidth(device: Device) -> float:
    """Bytes read and written each second by a large copy."""
    xp, size = device.xp, _COPY_BYTES.get(device.name, _HOST_COPY_BYTES)
    source, target = (xp.ones(size // 8, dtype=np.int64) for _ in range(2))
    return 2 * size / time_calls(device, {"copy": lambda: xp.copyto(target, source)})["copy"].median
